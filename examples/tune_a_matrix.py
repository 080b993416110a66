"""From a weight file to a tuned network: find its ring, remove the drift, save it and reopen it.

The file is made here, from a noisy ring whose neurons are shuffled. Nothing else knows their order.
"""

import matplotlib.pyplot as plt
import numpy as np

import jaxnet as jn

random = np.random.default_rng(0)
order = random.permutation(128)
ring = np.asarray(jn.ring(128).weights.as_matrix())
np.savetxt(
    "weights.csv", ring[order][:, order] + random.normal(0, 2 / 128, (128, 128)), delimiter=","
)

net = jn.RateNetwork(jn.load_weights("weights.csv", rows="post").weights, bias=1.0)
manifold = jn.slow_manifold(net, starts=random.random((16, 128)))
tuned = jn.tune_drift(net, manifold)
print(tuned)
jn.save("tuned.jaxnet", tuned.model)

times = np.linspace(0, 1000, 101)
starts = manifold.at(np.linspace(-3, 3, 24))
axes = plt.subplots(1, 2, figsize=(9, 3.8), sharey=True, layout="constrained")[1]
for ax, title, model in zip(axes, ["before", "after"], [net, jn.load("tuned.jaxnet")], strict=True):
    positions = manifold.decode(jn.simulate(model, starts, 1000, times=times).states)
    ax.plot(times, np.unwrap(positions).T, color="#0072B2", lw=1)
    ax.set(title=f"{title} tuning", xlabel="time (τ)")
axes[0].set_ylabel("position on the ring (rad)")
plt.savefig("tune_a_matrix.png", dpi=150)
