"""A memory held by excitatory neurons, in the balance of strong excitation and inhibition."""

import math
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, PRNGKeyArray

from jaxnet.core.checks import (
    as_count,
    as_floats,
    as_key,
    as_real,
    as_scalar,
    check_neurons,
    is_concrete,
    readable,
    refuse_if,
)
from jaxnet.core.errors import InputError
from jaxnet.core.limits import require_memory
from jaxnet.networks.rate import RateNetwork
from jaxnet.weights.base import AbstractWeights, Dense
from jaxnet.weights.blocks import Blocks
from jaxnet.weights.matrices import LowRank
from jaxnet.weights.products import project


class EICouplings(NamedTuple):
    """The magnitudes of the mean weights (`ei` is from I to E), and the external drives."""

    ee: ArrayLike
    ei: ArrayLike
    ie: ArrayLike
    ii: ArrayLike
    drive_e: ArrayLike
    drive_i: ArrayLike

    @classmethod
    def balanced(cls, n: int, inhibition: Any = 50.0, drive: Any = 3.0) -> "EICouplings":
        """Couplings under which excitatory neurons settle with the input `drive - inhibition v_E`.

        The fixed points are then the same at any `n`, with `v_I = v_E + 0.1`.

        >>> [round(value, 6) for value in jn.EICouplings.balanced(10_000)]
        [1.0, 1.5, 1.0, 0.99, 0.18, 0.1]
        """
        root = math.sqrt(as_count("n", n))
        ei = 1 + inhibition / root
        return cls(1.0, ei, 1.0, 1 - 1 / root, 0.1 * ei + drive / root, 0.1)


class EIGain(eqx.Module):
    """Logistic for the first half of the neurons, and threshold-linear for the second."""

    def __call__(self, drive: Array) -> Array:
        excitatory, inhibitory = jnp.split(drive, 2, axis=-1)
        return jnp.concatenate([jax.nn.sigmoid(excitatory), jax.nn.relu(inhibitory)], axis=-1)


class EIMemory(RateNetwork):
    """The `RateNetwork` that `ei_memory` builds: n excitatory neurons, then any inhibitory ones.

    Attributes:
        patterns: (P, n) of 0 and 1.
    """

    patterns: Array

    def __init__(self, patterns: Array, weights: Any, gain: Any, bias: Any, tau: Any) -> None:
        self.patterns = patterns
        super().__init__(weights, gain, bias, tau)

    @property
    def stiff_modes(self) -> Array | None:
        """The two population means, which move sqrt(n) times faster than all else."""
        n = self.patterns.shape[-1]
        if self.size == n:
            return None
        return as_floats("modes", np.repeat(np.eye(2), n, axis=1) / math.sqrt(n))

    def state(
        self,
        rate: ArrayLike = 0.1,
        overlap: ArrayLike = 0.0,
        *,
        memory: int = 0,
        inhibitory_rate: ArrayLike = 0.2,
    ) -> Array:
        """The state with this excitatory rate and overlap with one memory: (...) -> (..., N)."""
        given = {"rate": rate, "overlap": overlap, "inhibitory_rate": inhibitory_rate}
        levels = [as_floats(name, value) for name, value in given.items()]
        shapes = [level.shape for level in levels]
        try:
            np.broadcast_shapes(*shapes)
        except ValueError:
            raise InputError(
                f"The shapes of {', '.join(given)} don't broadcast: {shapes}."
            ) from None
        return _state(self._pattern(memory), *levels, size=self.size)

    def cue(self, amplitude: ArrayLike, memory: int = 0) -> Array:
        """An input of `amplitude` to the neurons of one memory: (...) -> (..., N)."""
        pattern = self._pattern(memory)
        padded = jnp.pad(pattern, (0, self.size - len(pattern)))
        return as_floats("amplitude", amplitude)[..., None] * padded

    def mean_rate(self, states: ArrayLike) -> Array:
        """v_E, the mean rate of the excitatory neurons: (..., N) -> (...)."""
        return _mean(self._excitatory(states))

    def overlaps(self, states: ArrayLike) -> Array:
        """The mean rate of each memory's neurons, less that of the others: (..., N) -> (..., P)."""
        return _overlaps(self.patterns, self._excitatory(states))

    def _excitatory(self, states: ArrayLike) -> Array:
        check_neurons("states", states, self.size)
        return jnp.asarray(states, float)[..., : self.patterns.shape[-1]]

    def _pattern(self, memory: int) -> Array:
        count = len(self.patterns)
        if as_count("memory", memory, minimum=0) >= count:
            raise InputError(f"`memory` must be below the number stored, {count}, not {memory}.")
        return jax.lax.stop_gradient(self.patterns[memory])


def ei_memory(
    patterns: Any,
    strength: ArrayLike = 8.0,
    *,
    reduced: bool = False,
    couplings: EICouplings | None = None,
    tau: ArrayLike = 10.0,
    inhibitory_tau: ArrayLike = 5.0,
    disorder: ArrayLike = 0.0,
    key: PRNGKeyArray | None = None,
) -> EIMemory:
    """A balanced network of n excitatory and n inhibitory neurons that stores 0/1 patterns.

        tau_E dv_Ei/dt = -v_Ei + sigmoid(sqrt(n) (w_EE v_E - w_EI v_I + h_E) + stored_i + random_i)
        tau_I dv_Ii/dt = -v_Ii +    relu(sqrt(n) (w_IE v_E - w_II v_I + h_I))

        stored_i = strength * sum over patterns of  pattern_i overlap
        random_i = disorder / sqrt(n) * sum over j of  z_ij v_Ej

    `v_E` and `v_I` are the population means, and time is in milliseconds. The full network is
    stiff, and `simulate` gives it a solver to suit. `jn.theory.EIMeanField` is its mean field.

    Args:
        patterns: (P, n) or (n,), of 0 and 1, such as `sparse_patterns` makes.
        strength: The weight of the memories, beta.
        reduced: Eliminate the inhibitory neurons by holding them at their steady rate. That leaves
            n neurons, the same fixed points, and no stiffness.
        couplings: The w and h; by default `EICouplings.balanced(n)`.
        tau: The excitatory time constant.
        inhibitory_tau: The inhibitory one.
        disorder: The size of the fixed standard normal weights z, which are a dense matrix.
        key: Draws z.

    >>> net = jn.ei_memory(np.arange(400) < 40)
    >>> run = jn.simulate(net, net.state(), 300, jn.Pulse(net.cue(2.0), start=20, stop=70))
    >>> round(float(net.overlaps(run.final)[0]), 3)
    0.953
    """
    patterns = _as_patterns(patterns)
    n = patterns.shape[1]
    couplings = _as_couplings(EICouplings.balanced(n) if couplings is None else couplings)
    strength = as_real("strength", strength)
    tau = as_scalar("tau", tau)
    inhibitory_tau = as_scalar("inhibitory_tau", inhibitory_tau)
    if reduced:
        tau = refuse_if(
            tau,
            readable(couplings.drive_i) < 0,
            "With a negative `drive_i` the inhibitory neurons can fall silent, which the reduced "
            "network can't follow. Use the full one",
        )
    build = _reduced if reduced else _full
    weights, bias, taus = build(
        _stored(patterns, strength), _random(n, disorder, key), couplings, tau, inhibitory_tau
    )
    return EIMemory(patterns, weights, jax.nn.sigmoid if reduced else EIGain(), bias, taus)


def _full(
    stored: LowRank, random: Dense | None, couplings: EICouplings, *taus: Array
) -> tuple[AbstractWeights, Array, Array]:
    n = stored.shape[0]
    ee, ei, ie, ii, drive_e, drive_i = (math.sqrt(n) * value for value in couplings)
    weights = Blocks(
        [
            [_with_mean(stored, random, ee), _mean_of(n, -ei)],
            [_mean_of(n, ie), _mean_of(n, -ii)],
        ]
    )
    return weights, jnp.repeat(jnp.array([drive_e, drive_i]), n), jnp.repeat(jnp.array(taus), n)


def _reduced(
    stored: LowRank, random: Dense | None, couplings: EICouplings, tau: Array, _: Array
) -> tuple[AbstractWeights, Array, Array]:
    ee, ei, ie, ii, drive_e, drive_i = (math.sqrt(stored.shape[0]) * value for value in couplings)
    loop = ei / (1 + ii)  # from the inhibitory neurons' input, through them, to the excitatory
    return _with_mean(stored, random, ee - loop * ie), jnp.asarray(drive_e - loop * drive_i), tau


def _with_mean(stored: LowRank, random: Dense | None, weight: Any) -> AbstractWeights:
    structured = stored + _mean_of(stored.shape[0], weight)
    return structured if random is None else structured + random


def _mean_of(n: int, weight: Any) -> LowRank:
    """Gives every neuron `weight` times the mean rate of the senders."""
    return LowRank(jnp.full((n, 1), weight / n), jnp.ones((n, 1)))


def _stored(patterns: Array, strength: Array) -> LowRank:
    return LowRank(strength * patterns.T, _readout(patterns).T)


def _random(n: int, disorder: ArrayLike, key: PRNGKeyArray | None) -> Dense | None:
    disorder = as_scalar("disorder", disorder, or_zero=True)
    if is_concrete(disorder) and float(disorder) == 0:
        return None
    key = as_key(key, "`disorder`")
    needed = 3 * n * n * disorder.dtype.itemsize
    require_memory(needed, f"Random weights among {n:,} neurons", "Use fewer, or no `disorder`.")
    return Dense(jax.random.normal(key, (n, n)) * (disorder / math.sqrt(n)))


@jax.jit
def _readout(patterns: Array) -> Array:
    # Each pattern's own coding level, so that uniform activity has no overlap with any.
    level = patterns.mean(axis=-1, keepdims=True)
    return (patterns - level) / (patterns.shape[-1] * level * (1 - level))


@jax.jit
def _mean(rates: Array) -> Array:
    return project(rates, jnp.ones((1, rates.shape[-1])))[..., 0] / rates.shape[-1]


@jax.jit
def _overlaps(patterns: Array, rates: Array) -> Array:
    # Patterns only name the memories, so `fit` must find no gradient in them.
    return project(rates, _readout(jax.lax.stop_gradient(patterns)))


@eqx.filter_jit
def _state(pattern: Array, rate: Array, overlap: Array, inhibitory: Array, *, size: int) -> Array:
    excitatory = rate[..., None] + overlap[..., None] * (pattern - pattern.mean())
    padded = jnp.pad(excitatory, [(0, 0)] * (excitatory.ndim - 1) + [(0, size - len(pattern))])
    return jnp.where(jnp.arange(size) < len(pattern), padded, inhibitory[..., None])


def _as_couplings(couplings: EICouplings) -> EICouplings:
    if not isinstance(couplings, EICouplings):
        raise InputError(f"`couplings` must be `jn.EICouplings(...)`, not {couplings!r:.60}.")
    return EICouplings._make(
        (as_real if "drive" in name else as_scalar)(name, value)
        for name, value in couplings._asdict().items()
    )


def _as_patterns(patterns: Any) -> Array:
    dense = patterns.toarray() if hasattr(patterns, "toarray") else patterns
    patterns = jnp.atleast_2d(as_floats("patterns", dense))
    if patterns.ndim != 2 or not patterns.size:
        raise InputError(f"`patterns` must have shape (P, n) or (n,), not {patterns.shape}.")
    values = readable(patterns)
    message = "`patterns` must hold 0 and 1. For +-1, pass `patterns > 0`"
    patterns = refuse_if(patterns, (values != 0) & (values != 1), message)
    flat = values.min(axis=1) == values.max(axis=1)
    return refuse_if(
        patterns,
        flat,
        "Each pattern needs both 0 and 1",
        lambda: f", but number {flat.argmax()} has only one",
    )
