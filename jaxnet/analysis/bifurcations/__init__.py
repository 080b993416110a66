"""Following fixed points through a parameter, and locating where their stability changes."""
