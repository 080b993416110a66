from . import plot as plot
from . import theory as theory
from .errors import InputError as InputError
from .errors import JaxnetError as JaxnetError
from .errors import SolveError as SolveError
from .errors import TooLargeError as TooLargeError
