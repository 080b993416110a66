"""The engine behind `recall`, which knows a memory only by its fields and its costs."""
