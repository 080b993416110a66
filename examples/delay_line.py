"""A feedforward chain holds a pulse for many time constants, although every mode decays in one."""

import matplotlib.pyplot as plt
import numpy as np

import jaxnet as jn

n = 30
net = jn.feedforward_chain(n, weight=1)
print("Slowest time constant:", jn.modes(net).time_constants[0])

times = np.linspace(0, 50, 251)
rates = np.asarray(jn.impulse_response(net, np.eye(n)[0], times))
theory = jn.theory.chain_response(n, 1, times)

figure, (each, total) = plt.subplots(1, 2, figsize=(10, 3.8), layout="constrained")
for k, colour in zip((2, 8, 16, 29), plt.cm.viridis(np.linspace(0, 0.85, 4)), strict=True):
    each.plot(times, theory[:, k], color=colour, label=f"neuron {k}")
    each.plot(times[::5], rates[::5, k], "o", color=colour, markersize=3)
each.set(xlabel="time (τ)", ylabel="rate", title="Neuron k peaks at time k")
each.legend(frameon=False)

total.plot(times, rates.sum(axis=1), label="sum over the chain")
total.plot(times, np.exp(-times), "--", label="one neuron alone")
total.set(xlabel="time (τ)", ylabel="rate", title="The sum remembers the pulse")
total.legend(frameon=False)
figure.savefig("delay_line.png", dpi=150)
