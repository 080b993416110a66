"""`simulate`, with its inputs, noise and steps."""
