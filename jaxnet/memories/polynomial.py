"""Dense associative memories, whose energy is a higher power of the overlaps."""

from typing import Any

import equinox as eqx
from jaxtyping import Array, ArrayLike, Int8

from jaxnet.core.checks import as_count
from jaxnet.core.errors import InputError
from jaxnet.memories.base import Memory, as_patterns, as_stored_count
from jaxnet.memories.patterns import RandomPatterns

HIGHEST_DEGREE = 32  # beyond it, powers of the overlaps leave the range of float32


class PolynomialMemory(Memory):
    """A dense associative memory of +-1 patterns, shaped (P, N), with the energy

        E = -(N / k) sum_mu m_mu^k,    m_mu = (1/N) sum_i xi_i^mu s_i.

    At zero temperature each spin takes the sign of lower energy. Degree k = 2 moves as the Hebb
    rule does; capacity grows as N^(k - 1). `count` stores only the first patterns.

    >>> patterns = jn.random_patterns(jax.random.key(0), 100, 100)
    >>> out = jn.recall(jn.PolynomialMemory(patterns, degree=3), patterns[0])
    >>> float(out.overlaps[0])
    1.0
    """

    patterns: Int8[Array, "P N"] | RandomPatterns
    degree: int = eqx.field(static=True)

    def __init__(
        self, patterns: ArrayLike | RandomPatterns, degree: int = 3, *, count: Any = None
    ) -> None:
        self.degree = as_count("degree", degree, minimum=2)
        if self.degree > HIGHEST_DEGREE:
            raise InputError(f"`degree` must be at most {HIGHEST_DEGREE}, not {degree}.")
        self.patterns = as_patterns(patterns)
        self.shape = (self.patterns.shape[0], self.patterns.shape[1])
        self.count = as_stored_count(count, self.shape[0])
