"""Everything that a saved model can name.

These names, and the names of the classes' fields, are the file format. Classes may move, and
entries may be added, but a file that uses an entry must always open.
"""

from typing import Any

import jax
import jax.numpy as jnp

from jaxnet.core.functions import PlainFunction
from jaxnet.memories import hopfield
from jaxnet.memories.patterns import RandomPatterns
from jaxnet.memories.polynomial import PolynomialMemory
from jaxnet.memories.sparse_coding import SparseMemory
from jaxnet.networks import gains
from jaxnet.networks.conductance import ConductanceNetwork, ConductanceState, Leak
from jaxnet.networks.coordinates import Angles, Line
from jaxnet.networks.discrete import Discrete
from jaxnet.networks.driven import Driven
from jaxnet.networks.ei_memory import EICouplings, EIGain, EIMemory
from jaxnet.networks.integrator import Integrator
from jaxnet.networks.linear import Cascade
from jaxnet.networks.rate import RateNetwork
from jaxnet.tuning.cell_gains import CellGain
from jaxnet.weights.base import Dense, Scaled, Sparse, Sum
from jaxnet.weights.blocks import Blocks
from jaxnet.weights.circulant import Circulant, Harmonics
from jaxnet.weights.matrices import Diagonal, LowRank

_WEIGHTS = {
    "Blocks": Blocks,
    "Circulant": Circulant,
    "Dense": Dense,
    "Diagonal": Diagonal,
    "Harmonics": Harmonics,
    "LowRank": LowRank,
    "Scaled": Scaled,
    "Sparse": Sparse,
    "Sum": Sum,
}

_MODELS = {
    "Angles": Angles,
    "Cascade": Cascade,
    "ConductanceNetwork": ConductanceNetwork,
    "ConductanceState": ConductanceState,
    "Discrete": Discrete,
    "Driven": Driven,
    "EICouplings": EICouplings,
    "EIMemory": EIMemory,
    "Hopfield": hopfield.Hopfield,
    "Integrator": Integrator,
    "Line": Line,
    "PolynomialMemory": PolynomialMemory,
    "RandomPatterns": RandomPatterns,
    "RateNetwork": RateNetwork,
    "SparseMemory": SparseMemory,
}

_PARTS = {
    "CellGain": CellGain,
    "DivisiveNormalisation": gains.DivisiveNormalisation,
    "EIGain": EIGain,
    "Leak": Leak,
    "PlainFunction": PlainFunction,
    "PlainGain": gains.PlainGain,
    "Tanh": hopfield.Tanh,
}

GAINS: dict[str, Any] = {
    "abs": jnp.abs,
    "celu": jax.nn.celu,
    "elu": jax.nn.elu,
    "erf": jax.lax.erf,
    "exp": jnp.exp,
    "gelu": jax.nn.gelu,
    "hard_sigmoid": jax.nn.hard_sigmoid,
    "hard_tanh": jax.nn.hard_tanh,
    "identity": jax.nn.identity,
    "leaky_relu": jax.nn.leaky_relu,
    "relu": jax.nn.relu,
    "relu6": jax.nn.relu6,
    "selu": jax.nn.selu,
    "sigmoid": jax.nn.sigmoid,
    "silu": jax.nn.silu,
    "soft_sign": jax.nn.soft_sign,
    "softmax": jax.nn.softmax,
    "softplus": jax.nn.softplus,
    "square": jnp.square,
    "tanh": jnp.tanh,
}

BUILT_IN: dict[str, Any] = _WEIGHTS | _MODELS | _PARTS | GAINS
