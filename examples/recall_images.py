"""Recall corrupted images. They are correlated, which defeats the Hebb rule but not all rules."""

import jax
import matplotlib.pyplot as plt
import numpy as np

import jaxnet as jn

SIDE = 48
y, x = np.mgrid[-1 : 1 : SIDE * 1j, -1 : 1 : SIDE * 1j]
radius, angle = np.hypot(x, y), np.arctan2(x, -y)
drawings = [
    abs(radius - 0.6) < 0.2,  # ring
    (np.minimum(abs(x), abs(y)) < 0.22) & (radius < 0.9),  # cross
    radius < 0.6 + 0.25 * np.cos(5 * angle),  # flower
    (y < 0.7) & (y > 2 * abs(x) - 0.85),  # triangle
    (np.sin(11 * radius - angle) > 0) & (radius < 0.9),  # spiral
    x**2 + (1.2 * y - 0.35 + np.sqrt(0.7 * abs(x))) ** 2 < 0.55,  # heart
]
patterns = np.where(drawings, 1, -1).reshape(len(drawings), -1)

cues = jn.corrupt(jax.random.key(0), patterns, 0.3)
rows = {"stored": patterns, "cue, 30% wrong": cues}
for rule in ("hebb", "pseudoinverse"):
    out = jn.recall(jn.Hopfield(patterns, rule), cues)
    rows[f"recalled, {rule}"] = out.states
    print(f"{rule}: overlaps with the stored images {np.diagonal(out.overlaps).round(2)}")

figure, axes = plt.subplots(len(rows), figsize=(7, 5.6), layout="constrained")
for ax, (title, states) in zip(axes, rows.items(), strict=True):
    jn.plot.images(states, (SIDE, SIDE), ax).set_title(title, loc="left", fontsize="medium")
figure.savefig("recall_images.png", dpi=150)
