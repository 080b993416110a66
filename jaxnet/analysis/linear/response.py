"""The exact response of a linear network to its inputs."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Complex, Float

from jaxnet.analysis.linear.propagation import generator_of, propagate, slope_of
from jaxnet.analysis.linearisation import Linearisation, linearize, rounding_of, stored_jacobian
from jaxnet.core.checks import (
    as_entries,
    as_floats,
    as_positive,
    check_neurons,
    fail_if,
    is_concrete,
)
from jaxnet.core.devices import few_threads
from jaxnet.core.errors import InputError
from jaxnet.core.limits import require_memory
from jaxnet.core.precision import epsilon
from jaxnet.core.tracing import is_transformed, on_host
from jaxnet.networks.base import as_network
from jaxnet.networks.linear import linear_network
from jaxnet.networks.rate import RateNetwork
from jaxnet.numerics.arnoldi import rightmost
from jaxnet.numerics.gmres import solve
from jaxnet.numerics.leading import DENSE_SIZE
from jaxnet.numerics.rows import linearised
from jaxnet.numerics.stability import MARGINAL, STABLE, classify
from jaxnet.simulation.inputs import as_inputs, functions_of
from jaxnet.weights.base import Dense, Sparse
from jaxnet.weights.matrices import Diagonal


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
    if functions_of(inputs):
        raise InputError(
            "The exact solution needs an input that is constant between jumps: an array, a "
            "`Pulse` or a `Sampled`. For a function of time, use `simulate`."
        )

    def by_squaring(levels: int) -> tuple[Array, Array]:
        _require_room(net, levels + 4, "The exact solution")
        return propagate(net, initial, times, inputs, levels)

    if _is_large(net):
        states, fits = propagate(net, initial, times, inputs, None)
    elif is_transformed():
        states, fits = by_squaring(32)
    else:
        # Sixteen squarings are enough for most runs, and take less memory.
        states, fits = by_squaring(16)
        if not fits:
            states, fits = by_squaring(48)
    states = fail_if(states, ~fits, "The `times` are too far apart for so fast a network.")
    overflow = "The activity grows beyond the range of floats. Use shorter times or weaker weights."
    return fail_if(states, ~jnp.isfinite(states).all(), overflow)


def impulse_response(net: RateNetwork, pattern: ArrayLike, times: ArrayLike) -> Array:
    """The response (..., T, N) to the input `pattern * delta(t)`: `exp(A t) pattern / tau`.

    >>> print(np.round(jn.impulse_response(jn.feedforward_chain(2, 3), [1, 0], 1).tolist(), 3))
    [0.368 1.104]
    """
    kick = _as_currents(net, "pattern", pattern) / net.tau
    return exact_solution(net.perturbed(bias=-net.bias), kick, times)


def steady_state(net: RateNetwork, input: ArrayLike) -> Float[Array, "... N"]:
    """Where a stable linear network settles under a constant input: `(I - W)^-1 (bias + input)`.

    >>> jn.steady_state(jn.feedforward_chain(3, 2), [1, 0, 0]).tolist()
    [1.0, 2.0, 4.0]
    """
    input = _as_currents(net, "input", input)
    if not _is_large(net):
        _require_room(net, 4, "The steady state")
    remedy = "`exact_solution` follows it over any finite time."
    state = _if_stable(net, _settle(net, input), "steady state", remedy)
    return fail_if(state, ~jnp.isfinite(state).all(), f"No steady state was found. {remedy}")


@few_threads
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

    pattern = _as_currents(net, "pattern", pattern)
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
        resonant = system.resonates(shifts)
    else:
        response = _oscillate(net, pattern, frequencies)
        response = _if_stable(net, response, "frequency response", "", or_marginal=True)
        resonant = ~jnp.isfinite(response).all()
    message = "The network has a mode that never decays at one of the `frequencies`; leave it out."
    return fail_if(response, resonant, message)


def _as_activity(net: Any, name: str, value: ArrayLike) -> Array:
    if not as_network(net).is_linear:
        raise InputError(
            "This needs a network from `jn.linear_network`. Use `simulate` for others."
        )
    check_neurons(name, activity := as_floats(name, value), net.size)
    return activity


def _as_currents(net: Any, name: str, value: ArrayLike) -> Array:
    if as_network(net).is_linear and net.input_weights is not None:
        value = net.currents(as_floats(name, value))
    return _as_activity(net, name, value)


def _require_room(net: RateNetwork, matrices: float, what: str) -> None:
    needed = matrices * net.size**2 * jnp.result_type(float).itemsize
    require_memory(needed, f"{what} of {net.size:,} neurons", "`simulate` needs no dense matrix.")


@few_threads
def _if_stable(net: Any, result: Array, what: str, remedy: str, or_marginal: bool = False) -> Array:
    if is_concrete(net):
        with jax.ensure_compile_time_eval():
            system = linearize(net)
            if system.stability != "marginal" or not or_marginal:
                system.require_stable(what, remedy)
        return result
    verdict, is_sure = _traced_verdict(lax.stop_gradient(net))
    unsure = f"Under `jit`, a search could not tell that the network is stable. {remedy}"
    result = fail_if(result, ~is_sure, f"{unsure} Outside `jit` there are surer methods.")
    fails = verdict > (MARGINAL if or_marginal else STABLE)
    return fail_if(result, fails, f"The network is not stable, so it has no {what}. {remedy}")


def _traced_verdict(net: RateNetwork) -> tuple[Array, Array]:
    """The verdict that is given outside `jit`, and whether it could be reached."""
    precision = epsilon()

    def verdict(net: RateNetwork) -> int:
        rounding = rounding_of(net, net.size, precision)
        return Linearisation(stored_jacobian(net), rounding).leading(1).verdict

    if not _is_large(net) or isinstance(net.weights, Sparse | Diagonal):
        net = linear_network(net.weights if _is_large(net) else net.weights.as_matrix(), net.tau)
        return on_host(verdict, np.int32(0), net), jnp.array(True)

    # Only products are to be had: with A, its transpose, and their mean, which bounds all growth.
    rest = jnp.zeros((3, net.size))
    _, forward, backward = linearised(functools.partial(slope_of, net), rest)
    share = jnp.array([[1], [0], [0.5]])
    found = rightmost(lambda rows: share * forward(rows) + (1 - share) * backward(rows), rest, 1e-3)
    (right, left, bound), radius = found.value.real, found.radius[0]
    margin = 16 * precision * jnp.maximum(radius, 1 / net.tau.min())
    is_bounded = found.converged[2] & (bound < -margin)
    agree = found.converged[:2].all() & (jnp.abs(right - left) <= 0.01 * jnp.abs(right) + margin)
    # Among strong oscillations, a short search can settle on a mode that is not the first.
    is_sure = is_bounded | agree & ((found.frequency[0] < 0.5 * radius) | (right > margin))
    return jnp.where(is_bounded, STABLE, classify(right, margin)), is_sure


def _is_large(net: RateNetwork) -> bool:
    """Whether the weights' structure is worth more than a dense method's speed."""
    return net.size > DENSE_SIZE and not isinstance(net.weights, Dense)


@jax.jit
def _settle(net: RateNetwork, input: Array) -> Array:
    drives = (input + net.bias).reshape(-1, net.size)
    if _is_large(net):
        # Without tau, a slow neuron's error counts for as much as any other's.
        return solve(lambda rows: rows - net.weights.apply(rows), drives).reshape(input.shape)
    return jnp.linalg.solve(-generator_of(net).T, (drives / net.tau).T).T.reshape(input.shape)


@jax.jit
def _oscillate(net: RateNetwork, pattern: Array, frequencies: Array) -> Array:
    drives, matrix = (pattern / net.tau).reshape(-1, net.size).T + 0j, generator_of(net).T

    def respond(frequency: Array) -> Array:
        shifted = 1j * frequency * jnp.eye(net.size) - matrix
        return jnp.linalg.solve(shifted, drives).T.reshape(pattern.shape)

    return jnp.moveaxis(lax.map(respond, frequencies), 0, -2)
