"""Users' matrices and patterns in; networks out and in."""
