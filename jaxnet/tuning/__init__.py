"""Training by gradient: `fit`, its losses and its constraints."""
