"""Which cells does a connectome amplify?  Usage: python connectome.py [EDGE_LIST]

The edge list needs a `type` column, as the C. elegans tables of OpenWorm have. With no file, a
made-up one is written first.
"""

import sys

import numpy as np
import pandas as pd

import jaxnet as jn

path = sys.argv[1] if len(sys.argv) > 1 else "made_up_connectome.csv"
if len(sys.argv) == 1:
    random = np.random.default_rng(0)
    cells = [f"{kind}{number:02}" for kind in ("AS", "DA", "DB", "DD") for number in range(20)]
    edges = {"pre": cells, "post": cells, "type": ["chemical", "electrical"], "synapses": [1, 2, 9]}
    table = pd.DataFrame({name: random.choice(values, 3000) for name, values in edges.items()})
    table.to_csv(path, index=False)

# Counts have no sign, so name the cells that inhibit: here, the DD motor neurons.
loaded = jn.load_weights(path, where={"type": "chemical"}, inhibitory="DD*")
net = jn.linear_network(jn.rescale(loaded.weights, 0.9))
data = jn.analyze(net, labels=loaded.labels)

print(f"Peak gain {float(data['peak_gain']):.3g}, from a state led by:")
print(abs(data["amplified_state"]).to_series().nlargest(5).to_string(header=False))
jn.plot.analysis(data)[0].figure.savefig("connectome.png", dpi=150)
