import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxnet as jn


class Spring(eqx.Module):
    rest: jax.Array
    stiffness: float = 1.0
    label: str = eqx.field(static=True, default="spring")


def fit(*args, **options):
    return jn.fit(*args, progress=False, **options)


def stretch(model, key):
    return model.stiffness * jnp.sum((model.rest - 1) ** 2) / 2


def rest(model):
    return model.rest


def test_steps_are_those_of_plain_gradient_descent(dtype):
    fitted = fit(Spring(jnp.zeros(2)), stretch, rest, steps=20, optimizer=optax.sgd(0.1))
    np.testing.assert_allclose(fitted.losses, 0.81 ** np.arange(20), rtol=1e-5)
    np.testing.assert_allclose(fitted.model.rest, 1 - 0.9**20, rtol=1e-6)
    assert fitted.ok and fitted.model.stiffness == 1.0
    assert fitted.model.rest.dtype == fitted.losses.dtype == dtype


def test_a_long_run_keeps_every_loss_and_draws_a_new_key_each_step():
    def draw(model, key):
        return jax.random.uniform(key) + (model - jax.lax.stop_gradient(model)).sum()

    key = jax.random.key(3)
    losses = fit(jnp.zeros(1), draw, steps=10_000, key=key).losses
    expected = jax.vmap(lambda step: jax.random.uniform(jax.random.fold_in(key, step)))
    np.testing.assert_array_equal(losses, expected(jnp.arange(10_000)))


def test_a_python_float_is_trained():
    fitted = fit(Spring(jnp.zeros(2)), stretch, lambda m: m.stiffness, 1, optax.sgd(0.25))
    assert fitted.model.stiffness == 0.75


def test_an_optimiser_with_a_line_search_works():
    fitted = fit(Spring(jnp.zeros(2)), stretch, rest, steps=3, optimizer=optax.lbfgs())
    np.testing.assert_allclose(fitted.model.rest, 1, atol=1e-5)


def test_a_kernel_stays_a_kernel_and_positions_are_left_alone():
    net = jn.RateNetwork(jn.Circulant(np.zeros(4)), positions=np.arange(4))
    wanted = jn.Circulant([0.1, 0.2, 0.3, 0.4]).as_matrix()

    def loss(model, key):
        return jnp.sum((model.weights.as_matrix() - wanted) ** 2) + model.positions.sum()

    model = fit(net, loss, steps=300).model
    np.testing.assert_allclose(model.weights.kernel, [0.1, 0.2, 0.3, 0.4], atol=1e-4)
    np.testing.assert_array_equal(model.positions, np.arange(4))


def test_a_second_fit_sees_the_data_that_the_loss_now_reads():
    data = {}

    def loss(model, key):
        return jnp.sum((model - data["goal"]) ** 2) / 2

    optimizer = optax.sgd(1.0)
    for last in (1.0, 2.0):
        data["goal"] = np.append(np.linspace(0, 1, 4999), last)
        assert fit(jnp.zeros(5000), loss, steps=1, optimizer=optimizer).model[-1] == last


def test_new_data_rates_and_step_counts_compile_nothing(caplog):
    def compiles(goal, rate, steps):
        def loss(model, key):
            return jnp.sum(jnp.cosh(model - goal))

        caplog.clear()
        with jax.log_compiles():
            fit(jnp.zeros(2), loss, steps=steps, optimizer=optax.adam(rate))
        return caplog.text.count("compilation of jit(_run)")

    assert compiles(np.ones(2), 0.1, 5) == 1
    assert compiles(np.arange(2.0), 0.2, 50) == 0


@pytest.mark.parametrize(
    "loss",
    [
        lambda x, key: x + 0 * jnp.log(x),
        lambda x, key: eqx.error_if(x, x < 0, "It blew up."),
    ],
    ids=["nan", "raises"],
)
@pytest.mark.parametrize("steps", [8, 100])
def test_a_failing_loss_stops_the_run_with_the_last_good_model(loss, steps):
    with pytest.warns(RuntimeWarning, match=f"at step 8 of {steps}.*learning rate"):
        fitted = fit(jnp.array(7.5), loss, steps=steps, optimizer=optax.sgd(1.0))
    assert not fitted.ok and fitted.model == 0.5 and len(fitted.message) < 300
    np.testing.assert_array_equal(fitted.losses, 7.5 - np.arange(8))


def test_a_loss_that_starts_non_finite_is_an_error():
    with pytest.raises(jn.SolveError, match="at the start"):
        fit(jnp.array(-1.0), lambda x, key: jnp.log(x))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss": lambda m, key: m.rest}, "one real number"),
        ({"loss": 3}, "must be a function"),
        ({"trainable": lambda m: m.label}, "static field"),
        ({"trainable": lambda m: m.rest[0]}, "stored fields"),
        ({"trainable": lambda m: m.missing}, "missing"),
        ({"trainable": lambda m: None}, "nothing to train"),
        ({"steps": 0}, "steps"),
        ({"optimizer": optax.adam}, "optax optimiser"),
        ({"constraints": [jn.Symmetric]}, "constraints"),
        ({"constraints": jn.Symmetric()}, "fits none"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(jn.InputError, match=message):
        fit(Spring(jnp.zeros(2)), **{"loss": stretch, **options})


def test_time_constants_are_trained_only_on_request():
    model = {
        "net": jn.linear_network([[0.5]], tau=2.0),
        "tau_a": jnp.ones(()),
        "taut": jnp.ones(()),
    }

    def loss(model, key):
        return model["net"].vector_field(jnp.ones(1))[0] ** 2 + model["tau_a"] + model["taut"]

    fitted = jn.fit(model, loss, steps=5, progress=False).model
    assert (fitted["net"].tau, fitted["tau_a"]) == (2, 1) and fitted["taut"] < 1
    assert jn.fit(model, loss, lambda m: m["net"].tau, 5, progress=False).model["net"].tau > 2


def test_a_loss_without_a_gradient_is_refused_unless_it_is_already_zero():
    patterns = np.array([[1, -1, 1, -1]])

    def missed(weights, key):
        return (
            1
            - jn.recall(
                jn.Hopfield(patterns, weights), patterns, "parallel", max_sweeps=1
            ).overlaps.mean()
        )

    with pytest.raises(jn.SolveError, match="its gradient is"):
        jn.fit(-jnp.eye(4), missed, steps=3, progress=False)
    assert jn.fit(jnp.eye(4), missed, steps=3, progress=False).ok
