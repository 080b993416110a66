"""The `jaxnet` command, a thin skin on the experiments."""
