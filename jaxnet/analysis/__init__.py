"""Bumps, fixed points, spectra, manifolds, null vectors and drift."""
