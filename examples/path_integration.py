"""A ring keeps track of head direction in the dark, by integrating the head's angular velocity."""

import jax
import matplotlib.pyplot as plt
import numpy as np

import jaxnet as jn

net = jn.ring(128, tau=0.02)  # seconds
times = np.linspace(0, 8, 201)
white = np.random.default_rng(3).normal(size=len(times))
turning = 0.8 * np.convolve(white, np.hanning(21), "same")  # radians per second
heading = np.r_[0, np.cumsum(turning[:-1] * np.diff(times))]
velocity = jn.Velocity(jn.Sampled(times, turning))

start = jn.bump(net, 0.0)
clean = jn.simulate(net, start, times[-1], velocity, times=times)
noise, trials = 0.01, np.tile(start, (40, 1))
noisy = jn.simulate(
    net, trials, times[-1], velocity, noise, jax.random.key(0), times, observe=jn.decode_angle
)
largest = np.abs(np.unwrap(jn.decode_angle(clean.states)) - heading).max()
print(f"Largest error without noise: {largest:.1e} rad")

figure, (top, bottom) = plt.subplots(2, 1, figsize=(8, 6), sharex=True, layout="constrained")
jn.plot.bump(clean, ax=top)
top.plot(times, np.angle(np.exp(1j * heading)), ".", color="#D55E00", ms=3, label="true heading")
top.set(xlabel="", title="The bump follows the head")
top.legend()

spread = np.sqrt(2 * jn.diffusion(jn.slow_manifold(net), 0.0, noise) * times)
bottom.plot(times, (np.unwrap(noisy.states) - heading).T, color="#0072B2", lw=0.4)
bottom.plot(times, spread, "k", times, -spread, "k")[0].set_label("predicted standard deviation")
bottom.set(xlabel="time (s)", ylabel="error (rad)", title="With noise, the error diffuses")
bottom.legend()
figure.savefig("path_integration.png", dpi=150)
