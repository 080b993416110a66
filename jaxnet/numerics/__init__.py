"""Numerical methods that know nothing of networks."""
