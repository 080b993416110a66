"""What a case is, and how its tolerance is set."""

import dataclasses
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import PRNGKeyArray
from numpy.typing import ArrayLike
from scipy.special import stdtrit

# The chance that sampling alone takes one point past its tolerance.
FALSE_ALARM = 1e-7
# What float32 and the solver may cost a whole run: a hundred times the tolerance of one step.
ACCURACY = 1e-4


@dataclasses.dataclass(frozen=True)
class Setting:
    """The seed and the sizes of a run. Each case names its own stream of random numbers."""

    seed: int = 0
    full: bool = False

    def size(self, default: int, *, full: int) -> int:
        return full if self.full else default

    def rng(self, stream: str) -> np.random.Generator:
        return np.random.default_rng([self.seed, zlib.crc32(stream.encode())])

    def keys(self, stream: str, count: int) -> list[PRNGKeyArray]:
        return [jax.random.key(seed) for seed in self.rng(stream).integers(2**31, size=count)]

    def key(self, stream: str) -> PRNGKeyArray:
        return self.keys(stream, 1)[0]


class Evidence(NamedTuple):
    """A prediction and its measurement, at one or more values of `x`."""

    x: np.ndarray
    predicted: np.ndarray
    measured: np.ndarray
    error: np.ndarray
    tolerance: np.ndarray


class Case(NamedTuple):
    """One row of the table. `allows_for` says what its tolerance has, beside sampling error."""

    compare: Callable[[Setting], Evidence]
    quantity: str
    against: str
    equation: str
    allows_for: str

    @property
    def name(self) -> str:
        return self.compare.__name__


def case(
    quantity: str, *, against: str, equation: str, allows_for: str = "the solver's error"
) -> Callable[[Callable[[Setting], Evidence]], Case]:
    """Make a function a row of the table."""
    return lambda compare: Case(compare, quantity, against, equation, allows_for)


def exact(x: Any, predicted: Any, measured: Any, allowance: Any = None) -> Evidence:
    """A measurement without sampling error. By default it must match to `ACCURACY`."""
    allowance = ACCURACY * np.abs(predicted).max() if allowance is None else allowance
    return estimated(x, predicted, measured, 0.0, allowance)


def sampled(x: Any, predicted: Any, samples: Any, allowance: Any) -> Evidence:
    """The mean of independent samples, (samples, points), whose scatter gives the error."""
    samples = np.asarray(samples, float)
    error = samples.std(axis=0, ddof=1) / np.sqrt(len(samples))
    return estimated(x, predicted, samples.mean(axis=0), error, allowance, samples=len(samples))


def estimated(
    x: Any, predicted: Any, measured: Any, error: Any, allowance: Any, *, samples: float = np.inf
) -> Evidence:
    """A measurement with a standard error, itself estimated from so many `samples`.

    `allowance` is for what the theory leaves out, such as finite size, and for the solver.
    """
    sigmas = stdtrit(samples - 1, 1 - FALSE_ALARM / 2)
    parts: list[ArrayLike] = [x, predicted, measured, error, sigmas * np.asarray(error) + allowance]
    return Evidence(*np.broadcast_arrays(*(np.asarray(part, float).ravel() for part in parts)))
