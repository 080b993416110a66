"""How many maps fit in one network? The place on a map is lost long before the map itself."""

import matplotlib.pyplot as plt
import numpy as np

import jaxnet as jn

n, counts = 1024, np.array([2, 3, 4, 8, 16, 24])
angles = np.linspace(-3, 3, 16)
clean = np.asarray(jn.bump(jn.ring(n), angles))


def recall_first_map(key, maps):
    net = jn.multi_ring(key, n, maps)
    cues = clean[:, np.rint(net.positions[0] * n / (2 * np.pi)).astype(int)]
    # As a plain matrix, every number of maps shares one compiled simulation.
    dense = jn.RateNetwork(net.weights.as_matrix(), bias=net.bias)
    run = jn.simulate(dense, cues, 100, times=[10, 11], dt=0.5)
    order = np.asarray(jn.order_parameter(run.final, net.positions))
    path = np.unwrap(jn.decode_angle(run.states, net.positions[0]))
    retrieved = (order[:, 0] > 0.7) & (order[:, 1:].max(axis=1) < 0.4)
    return {"retrieved": retrieved.mean(), "speed": np.sqrt(np.mean(np.diff(path) ** 2))}


draws = 3
data = jn.sweep(recall_first_map, {"maps": counts, "sample": range(draws)}, progress=False)
data = data.drop_vars("failure")
mean, error = data.mean("sample"), data.std("sample", ddof=1) / draws**0.5

figure, (kept, speed) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
kept.errorbar(counts, mean["retrieved"], error["retrieved"], fmt="o", capsize=2)
kept.set(xlabel="maps stored", ylabel="share of cues", title="Still on the cued map at 100 τ")
speed.errorbar(counts, mean["speed"], error["speed"], fmt="o", capsize=2)
few = np.linspace(1, 8, 50)
speed.plot(few, jn.theory.crosstalk_drift(n, few), "k", label="theory, for a few maps")
speed.set(xlabel="maps stored", ylabel="rms drift (rad/τ)", title=f"Cross-talk in {n} neurons")
speed.legend(frameon=False)
figure.savefig("how_many_maps.png", dpi=150)
