"""A call inside `jit` gives what it gives outside, and refuses what it refuses there."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from plain_spins import signs

import jaxnet as jn

KEY, PATTERNS = jax.random.key(0), signs(0, 4, 24).astype(np.float32)
RAMP = np.array([0.5, 1.25, 2.0], np.float32)


def decay(duration=2.0, tau=1.0, **options):
    return jn.simulate(jn.linear_network([[0.3]], tau=tau), jnp.ones(1), duration, **options).states


def overlaps(patterns=PATTERNS, cues=PATTERNS, count=None, **options):
    return jn.recall(jn.Hopfield(patterns, count=count), cues, **options).overlaps


# Each call, with a good value and a bad one, and what the refusal says.
CALLS = {
    "times": (lambda x: decay(times=x, dt=0.1), RAMP, RAMP[::-1], "in order"),
    "late times": (lambda x: decay(times=x), RAMP, 2 * RAMP, "in order"),
    "duration": (lambda x: decay(x, dt=0.1), 1.5, -1.5, "positive"),
    "dt": (lambda x: decay(dt=x), 0.07, -0.07, "positive"),
    "tau": (lambda x: decay(tau=x, dt=0.1), 3.0, 0.0, "positive"),
    "pulse": (lambda x: decay(inputs=jn.Pulse([1.0], 0.5, x)), 1.5, 0.25, "stop after"),
    "samples": (lambda x: decay(inputs=jn.Sampled(x, RAMP[:, None])), RAMP, -RAMP, "increase"),
    "cues": (lambda x: overlaps(cues=x), -PATTERNS, PATTERNS / 2, "must hold only"),
    "patterns": (overlaps, PATTERNS, PATTERNS.clip(0), "must hold only"),
    "count": (lambda x: overlaps(count=x), 3, 5, "`count`"),
    "temperature": (
        lambda x: overlaps(temperature=x, key=KEY, max_sweeps=2),
        0.8,
        -1.0,
        "positive",
    ),
    "fraction": (lambda x: jn.corrupt(KEY, PATTERNS, x), 0.25, 25.0, "between 0 and 1"),
    "margin rule": (jn.margin_rule, PATTERNS, 0.7 * PATTERNS, "must hold only"),
    "E-I patterns": (lambda x: jn.ei_memory(x).cue(1.0), PATTERNS.clip(0), PATTERNS, "0 and 1"),
}


@pytest.mark.parametrize("name", CALLS)
def test_jit_changes_no_answer_and_lifts_no_refusal(name):
    call, good, bad, message = CALLS[name]
    compiled = jax.jit(call)
    assert_allclose(compiled(good), call(good), atol=2e-5)
    with pytest.raises(jn.InputError, match=message):
        call(bad)
    with pytest.raises(Exception, match=message):
        jax.block_until_ready(compiled(bad))


def test_one_bad_member_of_a_vmap_is_refused():
    with pytest.raises(Exception, match="must hold only"):
        jax.block_until_ready(jax.vmap(overlaps)(np.stack([PATTERNS, 1.5 * PATTERNS])))


def pulsed(weights, tau, start, times, dt):
    net = jn.RateNetwork(weights, jnp.tanh, tau=tau)
    pulse = jn.Pulse(jnp.ones(3), start, start + tau)
    return jn.simulate(net, jnp.zeros(3), 4 * tau, pulse, times=times, dt=dt).states


COMPILED = jax.jit(pulsed)


@pytest.mark.parametrize("fixed", [False, True])
@given(seed=st.integers(0, 2**31), unit=st.integers(-4, 4))
def test_random_runs_agree_inside_and_outside(fixed, seed, unit):
    random, tau = np.random.default_rng(seed), 10.0**unit
    start, times = 2 * tau * random.random(), np.sort(4 * tau * random.random(5))
    arguments = random.normal(size=(3, 3)), tau, start, times, 0.01 * tau if fixed else None
    assert_allclose(COMPILED(*arguments), pulsed(*arguments), atol=1e-4)
