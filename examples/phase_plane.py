"""Switch a memory on and off in 20,000 balanced neurons, and follow it in the phase plane."""

import jax
import matplotlib.pyplot as plt
import numpy as np

import jaxnet as jn

pattern = jn.sparse_patterns(jax.random.key(0), 1, 10_000, coding_level=0.1, exact=1)
net = jn.ei_memory(pattern)
cues = jn.Pulse(net.cue(2.0), start=100, stop=150) + jn.Pulse(net.cue(-8.0), start=400, stop=450)
run = jn.simulate(
    net,
    net.state(),
    700,
    cues,
    times=np.arange(0, 700, 0.5),
    observe=lambda state: (net.mean_rate(state), net.overlaps(state)[0]),
)
rates, overlaps = run.states

field = jn.theory.EIMeanField()
figure, (course, plane, diagram) = plt.subplots(1, 3, figsize=(13, 4), layout="constrained")
course.plot(run.times, overlaps)
course.set(xlabel="time (ms)", ylabel="overlap m", title="On at 100 ms, off at 400 ms")
course.spines[["top", "right"]].set_visible(False)
jn.plot.phase_plane(field, rates, overlaps, ax=plane).set_title(
    "The full network on its mean field"
)
jn.plot.bifurcation(field, ax=diagram).set_title("Fixed points")
figure.savefig("phase_plane.png", dpi=150)
