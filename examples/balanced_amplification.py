"""An imbalance between excitation and inhibition grows into a large, brief, shared response."""

import matplotlib.pyplot as plt
import numpy as np

import jaxnet as jn

net = jn.balanced_pair(weight=4, inhibition=1.1)
print("Time constants of the modes:", jn.modes(net).time_constants.round(3))
print(gain := jn.transient_gain(net))

figure, (rates, gains, spectrum) = plt.subplots(1, 3, figsize=(13, 3.8), layout="constrained")
times = np.linspace(0, 5, 200)
run = jn.simulate(net, [1, 0], 5, times=np.linspace(0, 5, 26))
theory = jn.theory.balanced_response(4, 1.1, times)
for unit, (name, colour) in enumerate([("excitatory", "#D55E00"), ("inhibitory", "#0072B2")]):
    rates.plot(times, theory[:, unit], color=colour, label=f"{name}, theory")
    rates.plot(run.times, run.states[:, unit], "o", color=colour, markersize=4, label="simulation")
rates.set(xlabel="time (τ)", ylabel="rate")
rates.legend(frameon=False)

jn.plot.transient_gain(gain, gains)
jn.plot.pseudospectrum(jn.pseudospectrum(net), spectrum)
figure.savefig("balanced_amplification.png", dpi=150)
