"""Whole experiments, each of which returns an `xarray.Dataset`."""
