"""Bumps and slow manifolds, and the drift and diffusion along them."""
