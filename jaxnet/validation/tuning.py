"""Gradients, and what descending them reaches."""

import jax
import numpy as np
import optax
from scipy.special import logit

import jaxnet as jn
from jaxnet import theory
from jaxnet.validation.cases import Evidence, Setting, case, exact, sampled
from jaxnet.validation.rings import STARTS, frozen_noise, motion, smooth_ring

_SIZE = 8


@case(
    "Gradient of a bump's final angle with respect to its initial state",
    against="neuron's angle",
    equation="gradient = v / (v . f'), the left null vector",
)
def gradient_of_angle(setting: Setting) -> Evidence:
    manifold = smooth_ring(setting)
    frame = manifold.frame(np.pi)

    def final_angle(start: jax.Array) -> jax.Array:
        return jn.decode_angle(jn.simulate(manifold.net, start, 20.0, times=[20.0], dt=0.25).final)

    return exact(manifold.net.positions, frame.left, jax.jit(jax.grad(final_angle))(frame.states))


@case(
    "Loss under plain gradient descent on a linear network's bias",
    against="step k",
    equation="loss(k) = loss(0) (1 - 2 rate / N)^(2 k)",
)
def learning_curve(setting: Setting) -> Evidence:
    weights, state = np.split(setting.rng("descent").normal(size=(_SIZE + 1, _SIZE)), [_SIZE])
    net, rate, steps = (
        jn.linear_network(weights).perturbed(bias=np.zeros(_SIZE)),
        0.3,
        np.arange(20),
    )
    loss, descent = jn.FixedPointLoss(state), optax.sgd(rate)
    fitted = jn.fit(net, loss, lambda net: net.bias, len(steps), descent, progress=False)
    first = np.mean((state @ weights.T - state) ** 2)
    return exact(steps, first * (1 - 2 * rate / _SIZE) ** (2 * steps), fitted.losses)


@case(
    "Bias learned to hold a given state",
    against="neuron",
    equation="bias = logit(f) - W f",
)
def learned_bias(setting: Setting) -> Evidence:
    rng = setting.rng("bias")
    weights, state = rng.normal(size=(_SIZE, _SIZE)) / _SIZE, rng.uniform(0.3, 0.7, _SIZE)
    net = jn.RateNetwork(weights, bias=np.zeros(_SIZE))
    fitted = jn.fit(net, jn.FixedPointLoss(state), lambda net: net.bias, progress=False)
    return exact(np.arange(_SIZE), logit(state) - weights @ state, fitted.model.bias)


@case(
    "Smallest margin of each neuron under the best weights",
    against="load P/N",
    equation="P/N = 1 / [(1 + k^2) H(-k) + k g(k)]",
    allows_for="corrections of order 1 / N: the effect of four patterns",
)
def gardner_margin(setting: Setting) -> Evidence:
    loads, size, rng = np.array([0.5, 1.5]), setting.size(200, full=1000), setting.rng("Gardner")
    sets = [rng.choice([-1.0, 1.0], (round(load * size), size)) for load in loads]
    margins = [np.min(jn.margins(jn.margin_rule(patterns), patterns), axis=0) for patterns in sets]
    predicted, lighter = theory.gardner_margin([loads, loads - 4 / size])
    return sampled(loads, predicted, np.transpose(margins), lighter - predicted)


@case(
    "Mean drift around a ring whose biases are disordered, over its rms",
    against="largest change in a bias",
    equation="biases keep the energy function, so the drift's mean around the ring is zero",
    allows_for="the second order, smaller by the largest change in a bias",
)
def no_circulation(setting: Setting) -> Evidence:
    manifold, largest = smooth_ring(setting), 0.02
    biases = setting.rng("circulation").uniform(-largest, largest, manifold.net.size)
    angles, speeds = motion(manifold.net, manifold.at(STARTS), biases)
    mean = np.interp(STARTS, angles, speeds, period=2 * np.pi).mean()
    return exact(largest, 0, mean / np.sqrt(np.mean(speeds**2)), largest)


@case(
    "Drift of a noisy ring after its weights are tuned, over the drift before",
    against="frozen noise",
    equation="regression cancels the noise on the manifold: (V + change) f = 0, so no drift",
    allows_for="rounding: a hundred units in the last place of the angle, each tau",
)
def tuned_drift(setting: Setting) -> Evidence:
    manifold, strength = smooth_ring(setting), 2.0
    net = manifold.net.perturbed(frozen_noise(setting.rng("tuning"), manifold.net.size, strength))
    tuned = jn.tune_drift(net, manifold, progress=False).model
    before, after = (np.linalg.norm(motion(ring, manifold.at(STARTS))[1]) for ring in (net, tuned))
    floor = 100 * np.finfo(np.float32).eps * np.sqrt(len(STARTS))
    return exact(strength, 0, after / before, floor / before)
