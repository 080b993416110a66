"""Sparser patterns fit in greater numbers, unless silent neurons sometimes fire."""

import matplotlib.pyplot as plt

import jaxnet as jn

data = jn.sparse_capacity([0.1, 0.05, 0.025], backgrounds=[0, 0.05], size=1000, samples=1)
print(data["capacity"].mean("sample").to_pandas())

jn.plot.sparse_capacity(data)
plt.savefig("sparse_capacity.png", dpi=150)
