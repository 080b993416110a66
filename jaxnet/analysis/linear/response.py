"""A linear network's exact response. Time moves by exponentials, never by eigenvectors."""

import functools
import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Complex, Float

from jaxnet.analysis.krylov import solve
from jaxnet.analysis.linear.operators import Exponential
from jaxnet.analysis.linear.system import DENSE_SIZE, linearize
from jaxnet.checks import as_floats, as_positive, check_neurons, fail_if, is_concrete
from jaxnet.dynamics.inputs import as_inputs, edges_of, has_function, input_at
from jaxnet.dynamics.tracing import is_transformed
from jaxnet.errors import InputError
from jaxnet.limits import require_memory
from jaxnet.networks.linear import is_linear
from jaxnet.networks.rate import RateNetwork, Steered
from jaxnet.weights.matrices import Dense, as_entries
from jaxnet.weights.products import matmul

Advance = Callable[[Array, Array, Array], Array]  # (state, drive, span) -> the state after it


def exact_solution(
    net: RateNetwork, initial: ArrayLike, times: ArrayLike, inputs: Any = None
) -> Float[Array, "... T N"]:
    """What `simulate` approximates, for a linear network: right for any `W`, and differentiable.

        r(t) = exp(A t) r(0) + integral of exp(A (t - s)) (bias + input(s)) / tau ds

    Args:
        net: A linear network, for which `A = (W - I) / tau`.
        initial: (..., N), the state at time zero.
        times: (T,), in any order. One number gives (..., N).
        inputs: An array (..., N), a `Pulse`, a `Sampled`, or a sum of them.

    >>> net = jn.linear_network([[1, 2], [0, 1]])  # singular and defective
    >>> jn.exact_solution(net, [1, -1], 3, inputs=[0.5, 1]).round(4).tolist()
    [5.5, 2.0]
    """
    initial = _as_activity(net, "initial", initial)
    times = as_positive("times", as_entries("times", times, 0, 1), or_zero=True)
    inputs = as_inputs(inputs)
    if has_function(inputs):
        raise InputError(
            "The exact solution needs an input that is constant between jumps: an array, a "
            "`Pulse` or a `Sampled`. For a function of time, use `simulate`."
        )

    def by_squaring(levels: int) -> tuple[Array, Array]:
        _require_room(net, levels + 4, "The exact solution")
        return _solve(net, initial, times, inputs, levels, 0)

    if _is_large(net) and is_concrete(net, times):
        with jax.ensure_compile_time_eval():
            steps = float(times.max()) / (8 * Exponential(linearize(net).operator).step)
        states, fits = _solve(
            net, initial, times, inputs, 0, 2 ** math.ceil(math.log2(steps + 1.5))
        )
    elif is_transformed():
        states, fits = by_squaring(32)
    else:
        # Sixteen squarings are enough for most runs, and take less memory.
        states, fits = by_squaring(16)
        if not fits:
            states, fits = by_squaring(48)
    states = fail_if(states, ~fits, "The times are too long for the network's fastest rates.")
    overflow = "The activity grows beyond the range of floats. Use shorter times or weaker weights."
    return fail_if(states, ~jnp.isfinite(states).all(), overflow)


def impulse_response(net: RateNetwork, pattern: ArrayLike, times: ArrayLike) -> Array:
    """The response (..., T, N) to the input `pattern * delta(t)`: `exp(A t) pattern / tau`.

    >>> print(np.round(jn.impulse_response(jn.feedforward_chain(2, 3), [1, 0], 1).tolist(), 3))
    [0.368 1.104]
    """
    return exact_solution(net, _as_activity(net, "pattern", pattern) / net.tau, times, -net.bias)


def steady_state(net: RateNetwork, input: ArrayLike) -> Float[Array, "... N"]:
    """Where a stable linear network settles under a constant input: `(I - W)^-1 (bias + input)`.

    >>> jn.steady_state(jn.feedforward_chain(3, 2), [1, 0, 0]).tolist()
    [1.0, 2.0, 4.0]
    """
    input = _as_activity(net, "input", input)
    if not (_is_large(net) and is_concrete(net)):
        _require_room(net, 4, "The steady state")
    remedy = "`exact_solution` follows it over any finite time."
    state = _if_stable(net, _settle(net, input), "steady state", remedy)
    return fail_if(state, ~jnp.isfinite(state).all(), f"No steady state was found. {remedy}")


def frequency_response(
    net: RateNetwork, pattern: ArrayLike, frequencies: ArrayLike
) -> Complex[Array, "... F N"]:
    """Each neuron's complex amplitude under the input `pattern * exp(i omega t)`.

        (i omega tau + I - W)^-1 pattern

    `frequencies`, (F,), are in radians per unit time. The identity as `pattern` gives the whole
    transfer matrix. An integrator has a response at every frequency but zero.

    >>> jn.frequency_response(jn.linear_network([[0.0]]), [1], [0, 1]).tolist()
    [[(1+0j)], [(0.5-0.5j)]]
    """
    from jaxnet.analysis.linear.pseudospectra import solve_shifted  # imports SciPy's optimisers

    pattern = _as_activity(net, "pattern", pattern)
    frequencies = as_entries("frequencies", frequencies, 1)
    _require_room(net, 8 + 8 * len(frequencies) * pattern.size / net.size**2, "The response")
    if is_concrete(net, pattern, frequencies):
        # One Schur form serves every frequency, but it has no derivative.
        system = linearize(net)
        (triangle, basis), shifts = system.schur, 1j * np.asarray(frequencies, float)
        if system.stability == "unstable":
            system.require_stable("frequency response")
        drives = (np.asarray(pattern) / np.asarray(net.tau)).reshape(-1, net.size) @ basis.conj()
        columns = drives.repeat(len(shifts), axis=0).T
        with np.errstate(all="ignore"):
            columns = basis @ solve_shifted(triangle, np.tile(shifts, len(drives)), columns)
        response = jnp.asarray(columns.T.reshape(*pattern.shape[:-1], len(shifts), net.size))
        resonant = np.abs(shifts[:, None] - system.eigenvalues).min() <= system.tolerance
    else:
        response = _oscillate(net, pattern, frequencies)
        response = _if_stable(net, response, "frequency response", "", or_marginal=True)
        resonant = ~jnp.isfinite(response).all()
    message = "The network has a mode that never decays at one of the `frequencies`; leave it out."
    return fail_if(response, resonant, message)


def _as_activity(net: Any, name: str, value: ArrayLike) -> Array:
    if not is_linear(net):
        raise InputError(
            "This needs a network from `jn.linear_network`. Use `simulate` for others."
        )
    check_neurons(name, activity := as_floats(name, value), net.size)
    return activity


def _require_room(net: RateNetwork, matrices: float, what: str) -> None:
    needed = matrices * net.size**2 * jnp.result_type(float).itemsize
    require_memory(needed, f"{what} of {net.size:,} neurons", "`simulate` needs no dense matrix.")


def _if_stable(net: Any, result: Array, what: str, remedy: str, or_marginal: bool = False) -> Array:
    if is_concrete(net):
        with jax.ensure_compile_time_eval():
            system = linearize(net)
            if system.stability != "marginal" or not or_marginal:
                system.require_stable(what, remedy)
        return result
    eigenvalues = jnp.linalg.eigvals(lax.stop_gradient(_generator(net)))
    rounding = 16 * jnp.finfo(result.dtype).eps * jnp.abs(eigenvalues).max()
    fails = (
        eigenvalues.real.max() > rounding if or_marginal else eigenvalues.real.max() >= -rounding
    )
    return fail_if(result, fails, f"The network is not stable, so it has no {what}. {remedy}")


def _generator(net: RateNetwork) -> Array:
    """The transpose of A, which acts on rows of activity from the right."""
    return (net.weights.as_matrix().T - jnp.eye(net.size)) / net.tau


def _slope(net: RateNetwork, state: Array) -> Array:
    return (net.weights.apply(state) - state) / net.tau


def _is_large(net: RateNetwork) -> bool:
    """Whether the weights' structure is worth more than a dense method's speed."""
    return net.size > DENSE_SIZE and not isinstance(net.weights, Dense)


@jax.jit
def _settle(net: RateNetwork, input: Array) -> Array:
    drives = ((input + net.bias) / net.tau).reshape(-1, net.size)
    if _is_large(net):
        return solve(functools.partial(_slope, net), -drives).reshape(input.shape)
    return jnp.linalg.solve(-_generator(net).T, drives.T).T.reshape(input.shape)


@jax.jit
def _oscillate(net: RateNetwork, pattern: Array, frequencies: Array) -> Array:
    drives, matrix = (pattern / net.tau).reshape(-1, net.size).T + 0j, _generator(net).T

    def respond(frequency: Array) -> Array:
        shifted = 1j * frequency * jnp.eye(net.size) - matrix
        return jnp.linalg.solve(shifted, drives).T.reshape(pattern.shape)

    return jnp.moveaxis(lax.map(respond, frequencies), 0, -2)


@eqx.filter_jit
def _solve(
    net: RateNetwork, initial: Array, times: Array, inputs: Any, levels: int, steps: int
) -> tuple[Array, Array]:
    """Go from each jump of the input to the next, by `levels` squarings or in `steps` steps."""
    single, times = times.ndim == 0, jnp.atleast_1d(times)
    last = lax.stop_gradient(times.max())
    advance, fits = _by_squaring(net, last, levels) if levels else _by_steps(net, last, steps)

    def drive_at(time: Array) -> Array:
        input = input_at(inputs, time, time, 1)
        if isinstance(input, Steered):
            raise InputError("A `Velocity` changes the weights, so use `simulate` for it.")
        try:
            return jnp.broadcast_arrays((input + net.bias) / net.tau, initial)[0]
        except (TypeError, ValueError):
            raise InputError(
                f"An input {input.shape} doesn't fit states {initial.shape}."
            ) from None

    # Steps cost in proportion to the span, so they pass through every time just once.
    stops = [jnp.zeros(1), *edges_of(inputs), *([] if levels else [lax.stop_gradient(times)])]
    edges = jnp.concatenate([jnp.ravel(stop) for stop in stops])
    edges = jnp.sort(jnp.where(edges < 0, 0, jnp.where(edges > last, last, edges)))
    drives = jax.vmap(drive_at)(edges)

    def cross(state: Array, piece: tuple[Array, Array]) -> tuple[Array, Array]:
        return (state := advance(state, *piece)), state

    states = jnp.broadcast_to(initial, drives.shape[1:])[None]
    if len(edges) > 1:
        later = lax.scan(cross, states[0], (drives[:-1], jnp.diff(edges)))[1]
        states = jnp.concatenate([states, later])
    piece = jnp.searchsorted(edges, times, side="right", method="compare_all") - 1
    spans = (times - edges[piece]).reshape(-1, *[1] * (drives.ndim - 1))
    states = advance(states[piece], drives[piece], spans)
    return (states[0] if single else jnp.moveaxis(states, 0, -2)), fits


def _series(
    slope: Callable[[Array], Array], first: Array, span: Array, reach: float = 0.25
) -> Array:
    """`(exp(A span) - I) A^-1 first`, to rounding while `|A| span` is within `reach`."""
    rounding = jnp.finfo(first.dtype).eps
    degree = next(n for n in range(2, 40) if reach**n / math.factorial(n + 1) < rounding / 2)

    def horner(total: Array, order: Array) -> tuple[Array, None]:
        return first + slope(total) * (span / order), None

    return span * lax.scan(horner, first, jnp.arange(degree, 1, -1, dtype=first.dtype))[0]


def _by_steps(net: RateNetwork, last: Array, steps: int) -> tuple[Advance, Array]:
    """Taylor series on spans of at most `last / steps`, which needs only products with `W`."""
    slope = functools.partial(_slope, net)

    @jax.checkpoint
    def advance(state: Array, drive: Array, span: Array) -> Array:
        count = jnp.ceil(lax.stop_gradient(span) * steps / (last + 1e-20)).clip(1, steps)

        def step(state: Array) -> Array:
            return state + _series(slope, slope(state) + drive, span / count, reach=2.5)

        @jax.checkpoint
        def maybe_step(state: Array, index: Array) -> tuple[Array, None]:
            return lax.cond(index < count.max(), step, lambda state: state, state), None

        return lax.scan(maybe_step, state, jnp.arange(steps))[0]

    return advance, jnp.array(True)


def _by_squaring(net: RateNetwork, last: Array, levels: int) -> tuple[Advance, Array]:
    """Write a span in binary, and apply `exp(A step 2^k)` for each digit k that is set."""
    generator, identity = _generator(net), jnp.eye(net.size)
    sizes = jnp.abs(lax.stop_gradient(generator))
    norm = jnp.minimum(jnp.linalg.norm(sizes), jnp.sqrt(sizes.sum(0).max() * sizes.sum(1).max()))
    # A power of two splits any span without rounding.
    step = jnp.ldexp(1.0, -2 - jnp.frexp(jnp.maximum(norm, 1 / (last + 1e-20)))[1])
    strides = step * np.ldexp(1.0, np.arange(levels)).astype(step.dtype)

    def slope(rows: Array) -> Array:
        return matmul(rows, generator)

    # An exponential is held as `kept * I + change`. Near I, that keeps the digits of slow modes;
    # once everything has decayed, `kept` turns to zero, which keeps the digits of what is left.
    def square(power: tuple[Array, Array], needed: Array) -> tuple[Any, Any]:
        def doubled() -> tuple[Array, Array]:
            kept, change = power[0], jnp.where(needed, power[1], 0)  # no overflow under vmap
            change = 2 * kept * change + matmul(change, change)
            decayed = jnp.abs(jnp.diagonal(change) + kept).max() < 0.25
            return jnp.where(decayed, 0, kept), change + jnp.where(decayed, kept, 0) * identity

        return lax.cond(needed, doubled, lambda: power), power

    first = jnp.ones_like(step), _series(slope, generator, step)
    powers = lax.scan(square, first, 2 * strides <= last)[1]

    def advance(state: Array, drive: Array, span: Array) -> Array:
        whole = lax.stop_gradient(jnp.floor(span / step) * step)
        state += _series(slope, slope(state) + drive, span - whole)

        def stride(carry: tuple[Array, Array], level: Any) -> tuple[Any, None]:
            length, (kept, change) = level

            def move() -> tuple[Array, Array]:
                state, added = carry  # `added` is what the drive adds over this stride
                chosen = jnp.floor(whole / length) % 2 == 1
                moved = kept * state + (matmul(jnp.where(chosen, state, 0), change) + added)
                return jnp.where(chosen, moved, state), (1 + kept) * added + matmul(added, change)

            return lax.cond(length <= whole.max(), move, lambda: carry), None

        return lax.scan(stride, (state, _series(slope, drive, step)), (strides, powers))[0][0]

    return advance, last < 2 * strides[-1]
