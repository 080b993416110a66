"""Weights made ready for a loop, so that their set-up isn't repeated at every step."""

from typing import Any, TypeVar

import equinox as eqx
import jax
from jaxtyping import Array

from jaxnet.numerics.rotation import Lattice
from jaxnet.weights.base import AbstractWeights, is_weights
from jaxnet.weights.products import Product

Model = TypeVar("Model")


def prepared(model: Model, trials: int = 1) -> Model:
    """`model` with each of its weights set up to multiply `trials` vectors at a time.

    Call it inside `jit`, just before the loop: the result holds closures and can't leave.
    """

    def prepare(weights: AbstractWeights, slopes: tuple[AbstractWeights, ...] = ()) -> _Prepared:
        return _Prepared(weights, weights.product(trials), tuple(map(prepare, slopes)))

    return jax.tree.map(
        lambda node: prepare(node, node.slopes()) if is_weights(node) else node,
        model,
        is_leaf=is_weights,
    )


class _Prepared(AbstractWeights):
    source: AbstractWeights
    function: Product = eqx.field(static=True)
    prepared_slopes: tuple[AbstractWeights, ...]

    def __getattr__(self, name: str) -> Any:
        # A user's vector field may read `kernel` or `matrix`.
        return getattr(object.__getattribute__(self, "source"), name)

    @property
    def shape(self) -> tuple[int, int]:
        return self.source.shape

    @property
    def T(self) -> AbstractWeights:
        return self.source.T

    def product(self, trials: int) -> Product:
        return self.function

    def scaled(self, factor: Array) -> AbstractWeights:
        return self.source.scaled(factor)

    def slopes(self) -> tuple[AbstractWeights, ...]:
        return self.prepared_slopes

    def lattices(self) -> list[Lattice]:
        return self.source.lattices()

    def _matrix(self) -> Array:
        return self.source._matrix()
