"""How networks move: `simulate` for rates and `recall` for spins."""
