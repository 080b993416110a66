"""Argument checks, errors, limits, results, progress, precision and tracing."""
