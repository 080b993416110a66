"""Tune the fly's head-direction circuit, as measured, until it holds any heading.

Every synapse count and sign is kept. Each cell learns only its input gain, output gain and bias.

    python fly_compass.py connectivity_matrix_drosophila_janelia.npy

The matrix is in `connectivity_matrices/` of
https://github.com/Dominic-DallOsto/insect-navigation-sinusoidal-optimality
(Vilimelis Aceituno, Dall'Osto and Pisokas, eLife 2024), and comes from the Janelia hemibrain
(Scheffer et al. 2020).
"""

import sys

import diffrax
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax

import jaxnet as jn

if len(sys.argv) < 2:
    print(__doc__)
    sys.exit()

EPG, DELTA7 = slice(60, 110), slice(110, 152)  # the compass cells, and the inhibitory ones
synapses = jn.load_weights(sys.argv[1], rows="pre", inhibitory=DELTA7).weights.as_matrix() / 500

# EPG cells are listed by glomerulus, L1..L9 and then R9..R1. These tile 16 wedges of the ring.
cells = [2, 2, 3, 3, 3, 3, 3, 4, 2, 2, 4, 3, 3, 3, 3, 3, 2, 2]
wedge = np.repeat(np.r_[2 * np.arange(9), 1 - 2 * np.arange(9, 0, -1)] % 16, cells)
angle = wedge * np.pi / 8
readout = np.exp(1j * angle) / (16 * np.bincount(wedge)[wedge])


def circuit(cell):
    weights = 6 * jnp.exp(cell["input"])[:, None] * synapses * jnp.exp(cell["output"])
    return jn.RateNetwork(weights, bias=3 * cell["bias"] - 1.5 - 0.2 * weights.sum(axis=1))


def remember(net, headings, strength, delay, **options):
    """Cue each heading for 10 tau, then leave the circuit alone. Returns the EPG rates."""
    cue = jnp.zeros((len(headings), 152))
    cue = cue.at[:, EPG].set(strength * jnp.cos(angle - headings[:, None]))
    times = np.linspace(10, 10 + delay, 11)[1:]
    run = jn.simulate(
        net, jnp.zeros(152), times[-1], jn.Pulse(cue, stop=10), times=times, **options
    )
    return run.states[..., EPG]


def holding_loss(delay):
    def loss(cell, key):
        turn, strength = jax.random.uniform(key, (2, 32, 1))
        headings = (jnp.arange(32) + turn[0, 0]) * np.pi / 16
        euler = {"dt": 0.5, "solver": diffrax.Euler(), "throw": False}
        rates = remember(circuit(cell), headings, 2 + 4 * strength, delay, **euler)
        bump = (rates * readout).sum(-1) * jnp.exp(-1j * headings[:, None]) / 0.172
        profile = 0.8 * jnp.exp(2 * jnp.cos(angle - headings[:, None]) - 2)
        # The heading's error, then the bump's size and shape, without which it would fade.
        held = jnp.mean(bump.imag**2 + 0.1 * (bump.real - 1) ** 2)
        return held + 0.3 * jnp.mean((rates[:, -1] - profile) ** 2)

    return loss


# Short delays come first: a circuit that can't hold a bump briefly gives no useful gradient.
cell = dict(
    zip(
        ["input", "output", "bias"],
        0.1 * jax.random.normal(jax.random.key(0), (3, 152)),
        strict=True,
    )
)
for delay, steps, first, last in [
    (5, 300, 0.02, 0.018),
    (20, 700, 0.018, 0.005),
    (50, 500, 0.005, 2e-4),
]:
    rate = optax.linear_schedule(first, last, steps)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(rate, b2=0.99))
    cell = jn.fit(cell, holding_loss(delay), steps=steps, optimizer=optimizer).model

headings = np.random.default_rng(0).uniform(-np.pi, np.pi, 128)
untuned = jn.RateNetwork(7.36 * synapses, bias=-3.5)  # the best single gain and bias
ax = plt.subplots(figsize=(5, 4.5), layout="constrained")[1]
for label, net, colour in [("untuned", untuned, "#D55E00"), ("tuned", circuit(cell), "#0072B2")]:
    held = np.angle(np.asarray(remember(net, headings, 4.0, 100)[:, -1]) @ readout)
    error = np.degrees(np.sqrt(np.mean(np.angle(np.exp(1j * (held - headings))) ** 2)))
    print(f"{label}: rms error of {error:.2f} degrees after 100 tau")
    ax.plot(*np.degrees([headings, held]), ".", color=colour, label=f"{label}: {error:.1f}° rms")
ax.set(xlabel="cued heading (degrees)", ylabel="heading after 100 τ (degrees)")
ax.legend(frameon=False)
plt.savefig("fly_compass.png", dpi=150)
