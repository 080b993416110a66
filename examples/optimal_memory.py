"""Learned weights store patterns with the largest margin that Gardner's theory allows."""

import jax
import matplotlib.pyplot as plt
import numpy as np

import jaxnet as jn

loads = np.array([0.25, 0.5, 0.75, 1.0, 1.25, 1.5])
patterns = jn.random_patterns(jax.random.key(0), 300, 200)

ax = plt.subplots(figsize=(5.5, 4), layout="constrained")[1]
fine = np.linspace(0.2, 2, 100)
ax.plot(fine, [jn.theory.gardner_margin(load) for load in fine], "k", lw=1.2, label="Gardner")
for label, rule, colour in [
    ("margin rule", jn.margin_rule, "#0072B2"),
    ("Hebb", "hebb", "#D55E00"),
]:
    stored = [patterns[: round(200 * load)] for load in loads]
    smallest = np.array([jn.margins(jn.Hopfield(each, rule), each).min(axis=0) for each in stored])
    error = smallest.std(axis=1) / np.sqrt(200)
    ax.errorbar(loads, smallest.mean(axis=1), error, fmt="o", color=colour, label=label)
ax.axhline(0, color="grey", lw=0.5)
ax.set(xlabel="load P/N", ylabel="a neuron's smallest margin")
ax.legend(frameon=False)
plt.savefig("optimal_memory.png", dpi=150)
