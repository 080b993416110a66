import dataclasses
import functools
import json

import jax
import numpy as np
import pytest
import xarray as xr
from scipy.optimize import lsq_linear

import jaxnet as jn
from jaxnet.cli.main import main
from jaxnet.tuning import regression
from jaxnet.tuning.retention import judge

N = 64
ANGLES = 2 * np.pi * np.arange(N) / N
NOISE = np.random.default_rng(0).normal(size=(N, N)) / N
tune = functools.partial(jn.tune_drift, progress=False)


@pytest.fixture(scope="module")
def target():
    return jn.slow_manifold(jn.ring(N))


def dense_ring(change=0.0, **options):
    matrix = np.asarray(jn.ring(N).weights.as_matrix(), float)
    return jn.RateNetwork(matrix + change, **{"bias": 1.0, **options})


def plain_drift(net, starts, positions=ANGLES):
    """The rms speed from 10 to 20 tau, by Euler steps in NumPy."""
    matrix, rates = np.asarray(net.weights.as_matrix(), float), np.asarray(starts, float)
    scale, phases = np.asarray(getattr(net.gain, "scale", 1), float), []
    for _ in range(2):
        for _ in range(100):
            drive = scale * (rates @ matrix.T + np.asarray(net.bias))
            rates = rates + 0.1 * (1 / (1 + np.exp(-drive)) - rates)
        phases.append(rates @ np.exp(1j * np.asarray(positions, float)))
    return np.sqrt(np.mean(np.angle(phases[1] / phases[0]) ** 2)) / 10


def test_weights_remove_the_drift_and_the_report_matches_plain_numpy(target):
    net = dense_ring(NOISE)
    tuned = tune(net, target)
    starts = target.at(tuned.coordinates)
    assert tuned.before == pytest.approx(plain_drift(net, starts), rel=0.01)
    assert tuned.after == pytest.approx(plain_drift(tuned.model, starts), rel=0.02)
    assert tuned.ok and tuned.reduction > 1000 and tuned.position_error < 1e-3
    assert tuned.amplitude == pytest.approx(1, abs=1e-3)
    assert tuned.eigenvalue == pytest.approx(-0.765, abs=0.01)
    assert len(jn.plot.tuning(tuned, log=True).lines) == 2


@pytest.mark.slow
def test_cells_remove_the_drift_and_leave_the_synapses_alone(target):
    net = jn.ring(N).perturbed(weights=NOISE)
    tuned = tune(net, target, "cells")
    assert plain_drift(tuned.model, target.at(tuned.coordinates)) < tuned.before / 50
    change = np.asarray(tuned.model.weights.as_matrix() - net.weights.as_matrix())
    slope = np.asarray(net.weights.slopes()[0].as_matrix())
    np.testing.assert_allclose(change, slope * (change * slope).sum() / (slope**2).sum(), atol=1e-6)


@pytest.mark.slow
def test_a_pruned_ring_is_tuned_under_dales_law():
    ring, kept = jn.ei_ring(N // 2), np.random.default_rng(0).random((N, N)) < 0.8
    signs = np.repeat([1, -1], N // 2)
    net = jn.RateNetwork(ring.weights.as_matrix() * kept / 0.8, bias=ring.bias)
    tuned = tune(net, jn.slow_manifold(ring), constraints=[jn.Dale(signs), jn.Mask(kept)])
    matrix = np.asarray(tuned.model.weights.matrix)
    assert (matrix * signs >= 0).all() and not matrix[~kept].any()
    assert tuned.reduction > 100


def test_symmetric_weights_are_tuned_through_the_simulation(target):
    tuned = tune(dense_ring(NOISE + NOISE.T), target, constraints=jn.Symmetric(), steps=300)
    np.testing.assert_array_equal(tuned.model.weights.matrix, tuned.model.weights.matrix.T)
    assert tuned.method == "simulation" and tuned.reduction > 10


def test_a_mistuned_integrator_holds_every_eye_position():
    tuned = tune(jn.integrator(mistuning=0.01), jn.slow_manifold(jn.integrator()))
    net, held = tuned.model, np.linspace(-1, 1, 7)
    final = jn.simulate(net, net.tuning_curves(held), 20, dt=0.02).final
    assert tuned.reduction > 300 and np.abs(net.eye_position(final) - held).max() < 0.005


def test_a_perfect_network_is_left_as_it_is(target):
    net = dense_ring()
    tuned = tune(net, target)
    assert tuned.model is net and tuned.method == "none" and tuned.reduction == 1


@pytest.mark.parametrize(
    ("net", "fault"),
    [
        (lambda: dense_ring(bias=-8.0), "left the target"),
        (lambda: dense_ring(bias=1 + 1.5 * np.cos(6 * ANGLES)), "31 trials ending at 6"),
        (lambda: dense_ring(0.2 * np.sin(ANGLES[:, None] - ANGLES) / N), "loses its position"),
    ],
)
def test_a_network_that_has_forgotten_is_faulted(target, net, fault):
    assert fault in judge(net(), [target], 0.3).fault()


def test_an_instability_too_slow_to_see_is_faulted(target):
    trial = judge(dense_ring(), [target], 0.3)
    uniform = np.full_like(trial.settled, 0.14054)  # the ring's unstable fixed point
    assert not trial.fault()
    assert "unstable" in dataclasses.replace(trial, settled=uniform).fault()


def test_a_failure_is_an_error_or_else_no_gain(target):
    hopeless = {"constraints": jn.Mask(np.eye(N)), "steps": 5}
    with pytest.raises(jn.SolveError, match="left the target"):
        tune(dense_ring(NOISE), target, **hopeless)
    tuned = tune(dense_ring(NOISE), target, throw=False, **hopeless)
    assert not tuned.ok and np.isnan(tuned.reduction) and np.isnan(tuned.after)


@pytest.mark.parametrize("kind", ["free", "sparse", "dale"])
def test_the_regression_matches_bounded_least_squares(kind, float64):
    random = np.random.default_rng(1)
    problem = regression.Regression(*random.random((3, 5, 8)))
    signs = np.array([1, 1, 1, 0, 0, -1, -1, -1])
    start = random.normal(size=(8, 8)) * (random.random((8, 8)) < 0.7 if kind == "sparse" else 1)
    weights = jn.Sparse(start) if kind == "sparse" else jn.Dense(start)
    solved = list(regression.solutions(weights, problem, [jn.Dale(signs)] * (kind == "dale")))
    for new, penalty in zip(solved[:3], problem.penalties, strict=False):
        for row, old, slope, shortfall in zip(
            new.as_matrix(), start, problem.slope.T, problem.shortfall.T, strict=True
        ):
            used, sign = old != 0, signs[old != 0] * (kind == "dale")
            system = np.vstack([slope[:, None] * problem.rates, np.sqrt(penalty) * np.eye(8)])
            wanted = system @ old + np.pad(slope * shortfall, (0, 8))
            bounds = np.where(sign > 0, 0, -np.inf), np.where(sign < 0, 0, np.inf)
            best = lsq_linear(system[:, used], wanted, bounds, "bvls", tol=1e-14).x
            np.testing.assert_allclose(row[used], best, atol=1e-6)
            assert not row[~used].any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"train": "biases"}, "`train` must be one of"),
        ({"target": []}, "slow_manifold"),
        ({"net": jn.Dense(np.eye(N))}, "must have a method `vector_field"),
        ({"net": jn.RateNetwork(np.eye(3))}, "64 neurons"),
        ({"constraints": jn.Dale([1, -1])}, "does not fit"),
        ({"constraints": jn.Symmetric(), "train": "cells"}, "for the weights"),
    ],
)
def test_bad_requests_are_refused(target, options, message):
    with pytest.raises(jn.InputError, match=message):
        tune(**{"net": dense_ring(), "target": target} | options)


@pytest.mark.slow
def test_the_command_saves_a_tuned_network(tmp_path, capsys, target):
    assert main(["tune", "--size", str(N), "--out", str(tmp_path), "--json"]) == 0
    before = json.loads(capsys.readouterr().out)[0]
    assert before["simulation"] == pytest.approx(before["theory"], rel=0.15)
    data = xr.load_dataset(tmp_path / "tune.nc")
    reopened = plain_drift(jn.load(tmp_path / "tuned.jaxnet"), target.at(data["angle"].values))
    assert reopened < before["simulation"] / 1000 and (tmp_path / "tune.png").stat().st_size


@pytest.mark.slow
def test_each_map_holds_its_positions():
    net = jn.multi_ring(jax.random.key(0), N, 2)
    targets = [jn.slow_manifold(jn.single_map(net, index)) for index in range(2)]
    loss = jn.ManifoldLoss(targets, trials=16)
    trained = jn.fit(net, loss, lambda net: net.weights, 400, progress=False).model
    regressed = tune(net, targets)
    for target, positions, held in zip(targets, net.positions, regressed.coordinates, strict=True):
        before, *afters = (
            plain_drift(model, target.at(held), positions)
            for model in (net, trained, regressed.model)
        )
        assert max(afters) < before / 5
