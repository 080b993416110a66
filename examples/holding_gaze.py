"""An integrator holds the eye still between saccades, but only if its feedback is finely tuned."""

import matplotlib.pyplot as plt
import numpy as np

import jaxnet as jn

times = np.linspace(0, 12, 601)
line = jn.slow_manifold(jn.integrator())
positions = np.linspace(-1, 1, 101)
figure, (gaze, speed) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")

for mistuning, colour in [(-0.01, "#0072B2"), (0.0, "#222222"), (0.01, "#D55E00")]:
    net = jn.integrator(mistuning=mistuning)
    commands = jn.saccades(net, [1, 4, 7, 10], [0.3, 0.3, -0.7, -0.4], duration=0.1)
    run = jn.simulate(net, net.tuning_curves(0.0), times[-1], commands, times=times)
    gaze.plot(times, net.eye_position(run.states), color=colour, label=f"{mistuning:+.0%}")

    both = jn.measure_drift(line, np.linspace(-0.8, 0.8, 9), net=net)
    speed.plot(positions, jn.drift(line, positions, net=net), color=colour)
    speed.errorbar(both.coordinates, both.measured, both.error, fmt="o", color=colour, ms=4)

print(f"1% of mistuning gives a time constant of {jn.theory.integrator_time_constant(0.01):g} s")
gaze.set(xlabel="time (s)", ylabel="eye position", title="Four saccades")
gaze.legend(title="mistuning", frameon=False)
speed.set(xlabel="eye position", ylabel="drift (per s)", title="Predicted (lines) and measured")
figure.savefig("holding_gaze.png", dpi=150)
