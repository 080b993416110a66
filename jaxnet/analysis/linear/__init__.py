"""Analysis of a linear network, or of any network linearised at a state."""
