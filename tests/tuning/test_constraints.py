import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxnet as jn

N = 6
RANDOM = np.random.default_rng(0)
START, GOAL = RANDOM.normal(size=(2, N, N)).astype(np.float32)
SIGNS = np.array([1, 1, 1, -1, -1, -1])
ALLOWED = RANDOM.random((N, N)) < 0.8
RULES = {
    "dale": jn.Dale(SIGNS),
    "mask": jn.Mask(ALLOWED),
    "symmetric": jn.Symmetric(),
    "hollow": jn.ZeroDiagonal(),
}


def nearest(matrix, names):
    """Entry by entry: the value closest to the matrix that the named rules allow."""
    result = np.zeros((N, N))
    for i, j in itertools.product(range(N), repeat=2):
        tied = [(i, j), (j, i)] if "symmetric" in names else [(i, j)]
        value = np.mean([matrix[place] for place in tied])
        broken = [
            ("dale" in names and value * SIGNS[b] < 0)
            or ("mask" in names and not ALLOWED[a, b])
            or ("hollow" in names and a == b)
            for a, b in tied
        ]
        result[i, j] = 0 if any(broken) else value
    return result


def distance(weights, key):
    matrix = weights if isinstance(weights, jax.Array) else weights.as_matrix()
    return jnp.sum((matrix - GOAL) ** 2)


def fit(weights, names, loss=distance, **options):
    constraints = [RULES[name] for name in names]
    return jn.fit(weights, loss, constraints=constraints, progress=False, **options)


@pytest.mark.parametrize(
    "names", [("dale",), ("symmetric",), ("mask", "hollow"), tuple(RULES)], ids="+".join
)
def test_rules_hold_exactly_at_every_step_and_the_best_legal_matrix_is_found(names):
    def watched(matrix, key):
        legal = {
            "dale": (matrix * SIGNS >= 0).all(),
            "mask": (jnp.where(ALLOWED, 0, matrix) == 0).all(),
            "symmetric": (matrix == matrix.T).all(),
            "hollow": (jnp.diag(matrix) == 0).all(),
        }
        obeyed = jnp.array([legal[name] for name in names]).all()
        return distance(matrix, key) + jnp.where(obeyed, 0, jnp.nan)

    fitted = fit(jnp.asarray(START), names, watched, steps=3000)
    assert fitted.ok
    np.testing.assert_allclose(fitted.model, nearest(GOAL, names), atol=1e-3)


def kernel_blocks():
    return jn.Blocks([[jn.Harmonics(3, [1, 1]), jn.Circulant(START[0, :3])]] * 2)


STRUCTURES = {
    "sparse": (lambda: jn.Sparse(START * (ALLOWED & ALLOWED.T)), tuple(RULES), jn.Sparse),
    "diagonal": (lambda: jn.Diagonal(START[0]), ("dale", "mask", "symmetric"), jn.Diagonal),
    "kernel": (lambda: jn.Circulant(START[0]), ("symmetric", "hollow"), jn.Circulant),
    "torus": (lambda: jn.Circulant(START[:2, :3]), ("symmetric", "hollow"), jn.Circulant),
    "kernel blocks": (kernel_blocks, ("dale", "hollow"), jn.Blocks),
    "dense blocks": (
        lambda: jn.Blocks([[START[:2, :2], START[:2, 2:]], [START[2:, :2], START[2:, 2:]]]),
        ("symmetric", "mask"),
        jn.Blocks,
    ),
    "absent block": (
        lambda: jn.Blocks([[START[:2, :2], START[:2, 2:]], [START[2:, :2], None]]),
        ("dale",),
        jn.Blocks,
    ),
    "sum": (lambda: jn.Harmonics(N, [1, 1]) + START, tuple(RULES), jn.Dense),
}


@pytest.mark.parametrize("structure", STRUCTURES)
def test_structured_weights_are_projected_like_their_matrix(structure):
    build, names, kind = STRUCTURES[structure]
    model = fit(build(), names, steps=1, optimizer=optax.sgd(0.0)).model
    assert type(model) is kind
    expected = nearest(np.asarray(build().as_matrix()), names)
    np.testing.assert_allclose(model.as_matrix(), expected, atol=1e-6)
    assert (model.as_matrix()[expected == 0] == 0).all()


@pytest.mark.parametrize(
    ("weights", "name", "message"),
    [
        (lambda: jn.LowRank(START, START), "dale", "LowRank"),
        (lambda: jn.Circulant(START[0]), "dale", "all round the ring"),
        (lambda: jn.Circulant(START[0]), "mask", "all round the ring"),
        (lambda: jn.Sparse(np.triu(START)), "symmetric", "wiring"),
        (lambda: jn.Dense(START[:4, :4]), "dale", "fits none"),
    ],
)
def test_a_rule_that_the_structure_cannot_hold_is_refused(weights, name, message):
    with pytest.raises(jn.InputError, match=message):
        fit(weights(), [name])


@pytest.mark.parametrize(
    "build",
    [
        lambda: jn.Dale([1, 2]),
        lambda: jn.Dale([True, False]),
        lambda: jn.Dale([[1, -1]]),
        lambda: jn.Mask([[0.5, 1]]),
        lambda: jn.Mask([1, 0]),
    ],
)
def test_bad_rules_are_refused(build):
    with pytest.raises(jn.InputError):
        build()
