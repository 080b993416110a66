import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse

import jaxnet as jn

KEY = jax.random.key(0)
PATTERNS = np.array([[1, -1, 1, -1], [1, 1, -1, -1]])
BINARY = (PATTERNS + 1) // 2


def recall(cues=PATTERNS, **options):
    return jn.recall(jn.Hopfield(PATTERNS), cues, **options)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jn.Hopfield(BINARY), r"2.0 \* patterns - 1"),
        (lambda: jn.Hopfield(jnp.asarray(255 - 254 * BINARY, jnp.uint8)), "holds 255"),
        (lambda: jn.Hopfield(PATTERNS + 256), "holds 257"),
        (lambda: jn.Hopfield([[1, np.nan]]), r"nan at index \[0, 1\]"),
        (lambda: jn.Hopfield([[1, 1], [1]]), "rectangular"),
        (lambda: jn.Hopfield("digits.csv"), "real numbers"),
        (lambda: jn.Hopfield(PATTERNS[0]), r"pattern\[None\]"),
        (lambda: jn.Hopfield(PATTERNS[:0]), "at least one pattern"),
        (lambda: jn.Hopfield(PATTERNS, "oja"), "'pseudoinverse'"),
        (lambda: jn.Hopfield(PATTERNS, np.eye(3)), r"shape \(4, 4\)"),
        (lambda: jn.Hopfield(PATTERNS, lambda _: np.full((4, 4), np.inf)), "finite"),
        (lambda: jn.Hopfield(PATTERNS, count=3), "only 2 patterns"),
        (lambda: jn.Hopfield(PATTERNS, count=0), "at least 1"),
        (lambda: jn.Hopfield(PATTERNS, jn.diluted_rule(KEY, inputs=4)), "below the 4 neurons"),
        (lambda: jn.PolynomialMemory(PATTERNS, 1), "at least 2"),
        (lambda: jn.PolynomialMemory(PATTERNS, 33), "at most 32"),
        (lambda: jn.SparseMemory(PATTERNS, threshold=0.5), "patterns > 0"),
        (lambda: jn.SparseMemory(scipy.sparse.csr_array(2 * BINARY), threshold=0.5), "holds 2"),
        (lambda: jn.SparseMemory(BINARY, threshold=0.5, background=1.5), "between 0 and 1"),
        (lambda: jn.recall(jn.SparseMemory(BINARY, threshold=0.5), PATTERNS), "only 0 and 1"),
        (lambda: jn.random_patterns(KEY, 0, 10), "`count`"),
        (lambda: jn.random_patterns(0, 2, 10), "jax.random.key"),
        (lambda: jn.corrupt(KEY, PATTERNS, 15), "between 0 and 1"),
        (lambda: jn.corrupt(KEY, PATTERNS, np.zeros(3)), "broadcast"),
        (lambda: jn.recall(PATTERNS, PATTERNS), "binary memory"),
        (lambda: recall(PATTERNS.T), r"\(\.\.\., 4\)"),
        (lambda: recall(BINARY), r"2.0 \* cues - 1"),
        (lambda: recall(PATTERNS[:0]), "no cue"),
        (lambda: recall(update="async"), "'sequential'"),
        (lambda: recall(update="random"), "needs one random key"),
        (lambda: recall(temperature=0.5, max_sweeps=3), "needs one random key"),
        (lambda: recall(temperature=0.5, key=KEY), "max_sweeps"),
        (lambda: recall(temperature=-1.0), "zero or positive"),
        (lambda: recall(temperature=[0.1, 0.2]), "one number"),
        (lambda: recall(max_sweeps=2.5), "integer"),
        (lambda: recall(record=True), "'overlaps'"),
        (lambda: jax.jit(lambda cues: recall(cues, record="energy"))(PATTERNS), "max_sweeps"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises(jn.InputError, match=message):
        call()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jn.random_patterns(KEY, 10**6, 10**7), "RandomPatterns"),
        (lambda: jn.Hopfield(np.ones((1, 10**6)), "storkey"), "Hebb rule needs none"),
        (lambda: recall(record="states", max_sweeps=10**12), "record fewer"),
    ],
)
def test_what_cannot_fit_is_refused(monkeypatch, call, message):
    monkeypatch.setattr("jaxnet.core.limits.free_bytes", lambda: 2**33)
    with pytest.raises(jn.TooLargeError, match=message):
        call()
