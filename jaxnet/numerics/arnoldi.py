"""The rightmost eigenvalue of many operators at a time, from their products alone."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxnet.core.precision import epsilon, full_precision
from jaxnet.numerics.rows import Operator, norm, probe_like, unit

_DEPTH = 16  # vectors between restarts; each is orthogonalised against all before it
_WHOLE_SPACE = 40  # up to this size one cycle spans everything, and is exact


class Mode(NamedTuple):
    value: Array  # (B,), complex
    vector: Array  # (B, n), a real unit vector of the mode
    radius: Array  # (B,), the largest eigenvalue's magnitude, roughly
    frequency: Array  # (B,), the largest imaginary part, roughly
    converged: Array  # (B,)


def rightmost(
    operator: Operator,
    like: Array,
    tolerance: float | Array,
    seed: Array | int = 0,
    most_restarts: int = 200,
) -> Mode:
    """Restarted Arnoldi on each row of arrays like `like`, (B, n). It has no gradient.

    `tolerance` is relative to the eigenvalue, or to its distance from the next if that is larger.
    Another `seed` starts from another vector, which a repeated eigenvalue needs. A slow mode can
    hide among much faster oscillations, which `frequency` reveals.
    """
    size = like.shape[-1]
    depth = size if size <= _WHOLE_SPACE else _DEPTH
    probes = jnp.roll(_probes(like, depth), 7 * seed)

    def restart(carry: tuple[Mode, Array]) -> tuple[Mode, Array]:
        old, count = carry
        basis, hessenberg = _arnoldi(operator, old.vector, probes, depth)
        # On a GPU the default is cuSOLVER, which launches its kernels for one matrix at a time.
        values, mixtures = lax.linalg.eig(
            hessenberg[:, :-1],
            compute_left_eigenvectors=False,
            implementation=lax.linalg.EigImplementation.LAPACK,
        )
        order = jnp.argsort(-values.real, axis=-1)
        values = jnp.take_along_axis(values, order, axis=-1)
        mixture = jnp.take_along_axis(mixtures, order[:, None, :1], axis=-1)[..., 0]
        value, radius = values[:, 0], jnp.maximum(old.radius, jnp.abs(values).max(axis=-1))
        frequency = jnp.maximum(old.frequency, values.imag.max(axis=-1))
        spacing = (value - values[:, min(1, size - 1)]).real
        residual = jnp.abs(hessenberg[:, -1, -1] * mixture[:, -1]) * (depth < size)
        # Rounding in the products leaves a residual of some tens of epsilons of the largest mode.
        allowed = tolerance * jnp.maximum(jnp.abs(value.real), spacing) + 30 * epsilon() * radius
        vector = jnp.einsum("bj,bjn->bn", mixture.real, basis[:, :-1], precision=full_precision())
        return Mode(value, unit(vector), radius, frequency, residual <= allowed), count + 1

    def unfinished(carry: tuple[Mode, Array]) -> Array:
        mode, count = carry
        return jnp.any(~mode.converged & jnp.isfinite(mode.value)) & (count < most_restarts)

    nothing = jnp.zeros(len(like), like.dtype)
    vector = jnp.broadcast_to(unit(probes[:size]), like.shape)
    first = Mode(nothing + 0j, vector, nothing, nothing, nothing > 0), jnp.array(0)
    return lax.while_loop(unfinished, restart, first)[0]


def ritz_values(operator: Operator, like: Array, count: int) -> Array:
    """Estimates of each row's outermost eigenvalues, (B, <= count), from one cycle."""
    count = min(count, like.shape[-1])
    hessenberg = _arnoldi(operator, unit(probe_like(like)), _probes(like, count), count)[1]
    return jnp.linalg.eigvals(hessenberg[:, :-1])


def _probes(like: Array, depth: int) -> Array:
    """One long vector, each window of which is a direction with a share in every mode."""
    return probe_like(jnp.zeros((1, like.shape[-1] + depth + 1), like.dtype))[0]


def _arnoldi(operator: Operator, start: Array, probes: Array, depth: int) -> tuple[Array, Array]:
    """An orthonormal basis, (B, depth + 1, n), and the operator in it, (B, depth + 1, depth)."""
    rows, size = start.shape

    def extend(index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        basis, hessenberg = carry

        def project_out(carry: tuple[Array, ...]) -> tuple[Array, ...]:
            image, removed, perturbation, _ = carry
            overlaps = jnp.einsum("bjn,bn->bj", basis, image, precision=full_precision())
            rest = image - jnp.einsum("bj,bjn->bn", overlaps, basis, precision=full_precision())
            # What is left after much has cancelled is not yet orthogonal. 0.7 is the usual test.
            again = (jnp.any(norm(rest) < 0.7 * norm(image)) | perturbation.any()) & (
                index + 1 < size
            )
            return rest + perturbation, removed + overlaps, jnp.zeros_like(perturbation), again

        image = operator(basis[:, index])
        # When the basis already holds the whole image, this perturbation gives it a new direction.
        perturbation = unit(lax.dynamic_slice_in_dim(probes, index + 1, size))
        perturbation *= 0.1 * epsilon() * (norm(image) + epsilon())
        first = image, jnp.zeros_like(hessenberg[..., 0]), perturbation, jnp.array(True)
        image, overlaps, *_ = lax.while_loop(lambda carry: carry[3], project_out, first)
        column = overlaps.at[:, index + 1].set(norm(image)[:, 0])
        return basis.at[:, index + 1].set(unit(image)), hessenberg.at[..., index].set(column)

    basis = jnp.zeros((rows, depth + 1, size), start.dtype).at[:, 0].set(start)
    return lax.fori_loop(
        0, depth, extend, (basis, jnp.zeros((rows, depth + 1, depth), start.dtype))
    )
