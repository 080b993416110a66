"""The stiff excitatory-inhibitory memory, and the conductance-based network."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import diffrax
import jax
import jax.numpy as jnp
import numpy as np

import jaxnet as jn
from benchmarks.harness import Figure, Job, Rival
from jaxnet.core.precision import full_precision

Call = Callable[[], Any]


def pattern(n: int) -> np.ndarray:
    return np.arange(n) < n // 10


def one_second(n: int, trials: int, solver: Any = None) -> Call:
    net = jn.ei_memory(pattern(n))
    starts = net.state(0.1, np.linspace(0.3, 0.9, trials))
    return lambda: jn.simulate(net, starts, 1000.0, times=[1000.0], solver=solver).final


def one_second_by_hand(n: int, trials: int, *, order: int) -> Call:
    """Euler's or Heun's loop, at half of the longest stable step.

    Both end in the right place, but only Heun's follows the path there about as closely as jaxnet.
    """
    ee, ei, ie, ii, drive_e, drive_i = np.sqrt(n) * np.array(jn.EICouplings.balanced(n))
    eta, steps = jnp.asarray(pattern(n), float), round(200 * (1 + ii))
    starts = jnp.split(jn.ei_memory(eta).state(0.1, np.linspace(0.3, 0.9, trials)), 2, axis=1)

    def euler(rates: Any) -> Any:
        e, i = rates
        mean_e, mean_i, overlap = e.mean(), i.mean(), (e * (eta - 0.1)).mean() / 0.09
        to_e = jax.nn.sigmoid(ee * mean_e - ei * mean_i + drive_e + 8 * overlap * eta)
        to_i = jax.nn.relu(ie * mean_e - ii * mean_i + drive_i)
        return [e + 100 / steps * (to_e - e), i + 200 / steps * (to_i - i)]

    def step(_: Any, rates: Any) -> Any:
        if order == 1:
            return euler(rates)
        return jax.tree.map(lambda start, twice: (start + twice) / 2, rates, euler(euler(rates)))

    run = jax.jit(jax.vmap(lambda rates: jnp.hstack(jax.lax.fori_loop(0, steps, step, rates))))
    return lambda: run(starts)


@functools.cache
def reference_state() -> tuple[float, float]:
    net, final = jn.ei_memory(pattern(10_000)), one_second(10_000, 1)()[0]
    return float(net.mean_rate(final)), float(net.overlaps(final)[0])


def conductance_inputs(n: int, trials: int) -> tuple[Any, Any, Any]:
    rng = np.random.default_rng(0)
    weights = (rng.random((n, n)) < 0.1) * (40 / n)
    arrays = weights, np.resize([0.0, -90.0, -90.0], n), rng.uniform(-65, -45, (trials, n))
    return jax.tree.map(jnp.asarray, arrays)


def conductances(n: int, trials: int) -> Call:
    weights, reversal, voltages = conductance_inputs(n, trials)
    net = jn.ConductanceNetwork(weights, reversal, bias=20.0)
    options: Any = {"times": [100.0], "dt": 0.5, "solver": diffrax.Euler()}
    return lambda: jn.simulate(net, net.state(voltages), 100.0, **options).final.voltage


def conductances_by_hand(n: int, trials: int) -> Call:
    @jax.jit
    def run(weights: Any, reversal: Any, voltages: Any) -> Any:
        def step(_: Any, state: Any) -> Any:
            v, g = state
            total, pull = (
                jnp.matmul(x, weights.T, precision=full_precision()) for x in (g, g * reversal)
            )
            opening = jax.nn.sigmoid((v + 50) / 5)
            return v + 0.05 * (-45 - v + pull - total * v), g + 0.1 * (opening - g)

        return jax.lax.fori_loop(0, 200, step, (voltages, jax.nn.sigmoid((voltages + 50) / 5)))[0]

    return functools.partial(run, *conductance_inputs(n, trials))


def jobs(full: bool) -> Iterator[Job | Figure]:
    for n, trials in [(10_000, 1), (1000, 16)] + [(100_000, 1)] * full:
        by_hand = functools.partial(one_second_by_hand, n, trials)
        rivals = {
            "plain JAX, Heun": Rival(functools.partial(by_hand, order=2), goal=2),
            "plain JAX, Euler (first order)": Rival(functools.partial(by_hand, order=1)),
            "Tsit5": Rival(functools.partial(one_second, n, trials, diffrax.Tsit5())),
        }
        yield Job(
            f"One second of the full E-I memory, n {n:,}, batch of {trials}",
            functools.partial(one_second, n, trials),
            rivals,
            tolerance=1e-3,
            within_seconds=5 if n == 10_000 else None,
        )
    for index, (name, value) in enumerate({"rate": 0.127849, "overlap": 0.953164}.items()):
        yield Figure(
            f"The full E-I memory's {name} after one second",
            lambda index=index: reference_state()[index],
            at_least=value - 1e-6,
            at_most=value + 1e-6,
        )
    for n, trials in [(1000, 1), (1000, 32)]:
        yield Job(
            f"200 Euler steps of a conductance-based network, N {n:,}, batch of {trials}",
            functools.partial(conductances, n, trials),
            {"plain JAX": Rival(functools.partial(conductances_by_hand, n, trials))},
            tolerance=1e-4,
        )
