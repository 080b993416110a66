"""Lyapunov exponents: how fast nearby trajectories part or meet."""

from typing import Any

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, PyTree

from jaxnet.analysis.field import FlatField, flat_field
from jaxnet.core.checks import as_count, checked_scalar, fail_if, readable, refuse_if
from jaxnet.core.errors import InputError
from jaxnet.core.limits import require_memory
from jaxnet.core.precision import epsilon
from jaxnet.core.tracing import without_gradient
from jaxnet.networks.base import Network, as_network
from jaxnet.networks.driven import driven
from jaxnet.simulation.simulate import simulate

# Directions are made orthogonal again after growing or shrinking by about e to this power.
_GROWTH = 3


def lyapunov(
    net: Network,
    initial: PyTree,
    duration: ArrayLike,
    k: int = 1,
    *,
    input: Any = None,
    transient: ArrayLike | None = None,
    dt: ArrayLike | None = None,
) -> Array:
    """The `k` leading Lyapunov exponents, largest first, as rates per unit time or per step.

    A positive one means chaos. Their error falls as `1 / duration`, or as its root under chaos.
    It works under `jit` and `vmap`, and has no gradient.

    Args:
        net: Any network.
        initial: (..., N), or a pytree of such arrays. The result is (..., k).
        duration: How long to run, the transient included.
        k: How many to find. Each costs about as much as two runs.
        input: A constant input.
        transient: How much of the run to leave out; by default its first fifth.
        dt: Fixed steps, as in `simulate`. They are quicker for a gain with a kink.

    >>> tent = jn.Discrete(lambda input, x: 1.9 * jnp.minimum(x, 1 - x))
    >>> round(float(jn.lyapunov(tent, [0.3], 100)[0]), 4)  # log(1.9)
    0.6419
    """
    field, initial = flat_field("initial", driven(net, input), initial)
    if as_count("k", k) > field.size:
        raise InputError(f"`k` can be at most the number of variables, {field.size}, not {k}.")
    duration = checked_scalar("duration", duration)
    transient = duration / 5 if transient is None else transient
    transient = checked_scalar("transient", transient, or_zero=True)
    late = readable(transient) >= readable(duration)
    transient = refuse_if(transient, late, "`transient` must be shorter than `duration`")
    numbers = int(np.prod(field.batch(initial))) * field.size * (k + 1)
    require_memory(160 * numbers, f"Following {k:,} directions", "Ask for fewer, or fewer trials.")
    dt = None if dt is None else checked_scalar("dt", dt)
    exponents, failed = _exponents(*without_gradient((field, initial, transient, duration, dt, k)))
    return fail_if(exponents, failed, "The run failed. `simulate` from the same state tells why.")


@eqx.filter_jit
def _exponents(
    field: FlatField, initial: PyTree, transient: Array, duration: Array, dt: Any, k: int
) -> tuple[Array, Array]:
    rows, is_discrete = field.pack(initial), as_network(field.net).is_discrete
    options: dict[str, Any] = {"throw": False, "adjoint": diffrax.ForwardMode(), "dt": dt}
    if dt is None and not is_discrete:
        options["tolerance"] = 1e-5  # far below the error of any finite average
    if is_discrete:
        transient, duration = jnp.floor(transient), jnp.round(duration)

    def advance(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        rows, directions, logs, time, span, failed = carry
        end = jnp.where(time < transient, transient, duration)
        taken = 1 if is_discrete else jnp.minimum(span, end - time)

        def run(rows: Array) -> tuple[Array, Array]:
            states = field.unpack(rows)
            out = simulate(field.net, states, taken, times=[0], observe=lambda _: 0.0, **options)
            return field.pack(out.final), out.ok

        def carried(direction: Array) -> Any:
            return jax.jvp(run, (rows,), (direction,), has_aux=True)

        rows, images, ok = jax.vmap(carried, 2, (None, 2, None))(directions)
        directions, triangle = jnp.linalg.qr(images)
        growth = jnp.log(jnp.abs(jnp.diagonal(triangle, axis1=1, axis2=2)))
        logs += jnp.where(time < transient, 0, growth)
        span *= jnp.clip(_GROWTH * (taken / span) / jnp.abs(growth).max(), 0.1, 2)
        time = jnp.where(taken >= end - time, end, time + taken)
        span = jnp.maximum(span, 8 * epsilon() * duration)
        return rows, directions, logs, time, span, failed | ~ok.all()

    random = np.linalg.qr(np.random.default_rng(0).normal(size=(field.size, k)))[0]
    directions = jnp.broadcast_to(jnp.asarray(random, float), (len(rows), field.size, k))
    logs, failed = jnp.zeros((len(rows), k)), jnp.array(False)
    start = rows, directions, logs, 0 * duration, 1 / field.rate(rows), failed
    *_, logs, _, _, failed = lax.while_loop(lambda c: (c[3] < duration) & ~c[5], advance, start)
    exponents = -jnp.sort(-logs) / (duration - transient)
    return exponents.reshape(*field.batch(initial), k), failed
