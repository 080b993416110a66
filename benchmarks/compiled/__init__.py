"""jaxnet's main programs, compiled for an H100 with no card present and held to their budgets."""
