"""Fixed points, spectra and null vectors, and the linearisation that they share."""
