"""The interface of a network, its coordinates, and the built-in rate models."""
