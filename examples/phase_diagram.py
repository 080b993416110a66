"""The phases of the Hopfield network, with simulated retrieval laid over the theory."""

import jax
import matplotlib.pyplot as plt
import numpy as np

import jaxnet as jn

SIZE, TRIALS = 1500, 8


def final_overlap(load, temperature, key):
    draw, noise = jax.random.split(key)
    patterns = jn.RandomPatterns(draw, round(0.2 * SIZE), SIZE)
    memory = jn.Hopfield(patterns, count=round(load * SIZE))  # one compilation serves every load
    out = jn.recall(memory, patterns[:TRIALS], temperature=temperature, key=noise, max_sweeps=60)
    return {"overlap": np.diagonal(out.overlaps).mean()}


grid = {"load": np.linspace(0.01, 0.19, 10), "temperature": np.linspace(0.05, 1.05, 11)}
cells = jn.sweep(final_overlap, grid).to_dataframe().reset_index()

ax = jn.plot.phase_diagram()
points = ax.scatter("load", "temperature", c="overlap", data=cells, vmin=0, vmax=1, cmap="cividis")
plt.colorbar(points, label=f"overlap after 60 sweeps, N = {SIZE:,}")
plt.savefig("phase_diagram.png", dpi=150)
