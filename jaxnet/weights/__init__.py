"""How a weight matrix acts, without building it where it has structure."""
