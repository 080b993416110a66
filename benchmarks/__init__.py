"""Speed, memory and long accuracy runs. Start them with `python -m benchmarks`."""
