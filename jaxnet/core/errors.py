"""The errors that jaxnet raises. Each message names the cause and what to change."""


class JaxnetError(Exception):
    """The base of every error that jaxnet raises on purpose."""


class InputError(JaxnetError, ValueError):
    """An argument or a file can't be used as it is."""


class SolveError(JaxnetError, RuntimeError):
    """A computation has no trustworthy answer: it blew up, or did not converge."""


class TooLargeError(JaxnetError, MemoryError):
    """A request would not fit in memory."""
