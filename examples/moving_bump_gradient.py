"""Bumps trail behind moving cues. One gradient says how the lag depends on every parameter."""

import equinox as eqx
import jax.numpy as jnp
import matplotlib.pyplot as plt

import jaxnet as jn

net = jn.gaussian_ring(256)
speeds = jnp.linspace(0.05, 0.5, 16)
duration = 30.0


def lags(net):
    run = jn.simulate(
        net, jn.bump(net, 0.0), duration, lambda t: 0.2 * jn.cue(net, speeds * t, 0.7), dt=0.1
    )
    return (speeds * duration - jn.decode_angle(run.final) + jnp.pi) % (2 * jnp.pi) - jnp.pi


gradient = eqx.filter_grad(lambda net: lags(net).mean())(net)
print(f"d(mean lag)/d(tau) = {gradient.tau:.4f}")
print(f"d(mean lag)/d(inhibition) = {gradient.gain.inhibition:.4f}")

# The gradient has the network's shape, so a step down it is a new network.
step = -0.05 / jnp.abs(gradient.weights.sines).max() * gradient.weights.sines
skewed = net.perturbed(weights=jn.Harmonics(net.size, 0 * step, step))

figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.5), layout="constrained")
for model, label in ((net, "symmetric weights"), (skewed, "after one gradient step")):
    left.plot(net.positions - jnp.pi, jnp.fft.fftshift(model.weights.kernel))
    right.plot(speeds, lags(model), "o", label=label)
left.set(xlabel="angle between neurons (rad)", ylabel="weight")
right.set(xlabel="speed of the cue (rad / τ)", ylabel="lag of the bump (rad)")
right.legend(frameon=False)
figure.savefig("moving_bump_gradient.png", dpi=130)
