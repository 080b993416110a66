"""Whole studies that return an `xarray.Dataset`."""
