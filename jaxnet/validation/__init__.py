"""Every pairing of a theory with a simulation, as one table of cases."""
