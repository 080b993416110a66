"""`fit`: gradient descent on any part of any model, in a compiled loop."""

import functools
import time
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from jaxnet.core.checks import as_count, as_key, is_concrete
from jaxnet.core.errors import InputError, SolveError
from jaxnet.core.progress import progress_bar
from jaxnet.core.results import Result
from jaxnet.core.tracing import Traced, trace
from jaxnet.tuning.constraints import Constraint
from jaxnet.tuning.parameters import annealed_adam, default_rates, trained_marks
from jaxnet.tuning.projection import Projection, constrain

Loss = Callable[[Any, PRNGKeyArray], Array]

# The compiled loop returns this often, to move the bar and to hear an interrupt.
_BURST_SECONDS = 0.25
_LONGEST_BURST = 4096


class Fit(Result):
    """What `fit` returns.

    Attributes:
        model: The trained model. Its loss is finite, even if the run stopped early.
        losses: The loss before each step that was taken.
        ok: Whether every step was taken.
        message: Why the run stopped early, or an empty string.
    """

    model: Any
    losses: Float[Array, " steps"]
    ok: bool = eqx.field(static=True)
    message: str = eqx.field(static=True)


def fit(
    model: Any,
    loss: Loss,
    trainable: Callable[[Any], Any] | None = None,
    steps: int = 1000,
    optimizer: Any = None,
    constraints: Constraint | Sequence[Constraint] = (),
    key: PRNGKeyArray | None = None,
    *,
    progress: bool = True,
) -> Fit:
    """Lower `loss(model, key)` by gradient descent on the chosen parts of a model.

    Structure survives: a kernel stays a kernel, and sparse weights keep their wiring. If the loss
    stops being finite, the run ends with a warning and returns the last model whose loss was. A
    loss with no gradient at all raises `SolveError`.

    Args:
        model: Any pytree: a network, a memory or your own module.
        loss: Maps the model and a fresh random key to one number.
        trainable: Picks what is trained, as in `lambda m: (m.weights, m.bias)`. By default, every
            floating-point array but the neurons' `positions` and the time constants, which are the
            fields with `tau` in their names, such as `tau_a`.
        steps: The number of updates.
        optimizer: Any optax optimiser. The default is Adam, with a rate that falls along a cosine
            from 0.01, or from 0.5 / N for weights that join every pair of N > 50 neurons.
        constraints: `Dale`, `Mask`, `Symmetric` or `ZeroDiagonal`. Together they hold exactly, from
            the start and after every step.
        key: The source of the loss's keys; by default `jax.random.key(0)`.
        progress: Whether to draw a bar on stderr.

    >>> loss = jn.FixedPointLoss(jnp.array([0.5, 0.75]))
    >>> net = jn.RateNetwork(np.zeros((2, 2)), bias=np.zeros(2))
    >>> fitted = jn.fit(net, loss, lambda m: m.bias, steps=1000, progress=False)
    >>> round(float(fitted.model.bias[1]), 2)  # log(3)
    1.1
    """
    steps = as_count("steps", steps)
    key = jax.random.key(0) if key is None else as_key(key, "`fit`")
    if not is_concrete(model, loss, key):
        raise InputError("`fit` compiles its own loop: call it outside `jit`, `vmap` and `grad`.")
    if optimizer is not None and not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise InputError(
            f"`optimizer` must be an optax optimiser, such as `optax.adam(1e-3)`, "
            f"not {optimizer!r:.60}."
        )
    if not callable(loss):
        raise InputError(f"`loss` must be a function of (model, key), not {loss!r:.60}.")
    model, marks = trained_marks(model, trainable)
    model, marks, projection = constrain(model, marks, constraints)
    trained, frozen = eqx.partition(model, marks)
    if optimizer is None:
        optimizer = annealed_adam(default_rates, steps)
    problem = _Problem(loss, frozen, projection, optax.with_extra_args_support(optimizer), key)
    # Traced, a new loss or optimiser that does the same operations needs no new compilation.
    state = _call(trace(problem.start, trained, reusable=True), trained)
    step = trace(problem.step, state, reusable=True)

    with progress_bar("Fitting", steps, show=progress) as advance:
        trained, losses, failure = _descend(step, state, steps, advance)
    if not len(losses):
        raise SolveError(f"Nothing was trained, because at the start {failure}.")
    message = ""
    if failure:
        message = (
            f"`fit` stopped: at step {len(losses)} of {steps}, {failure}. The model returned is "
            "the last one with a finite loss. Lower the learning rate, or clip the gradient."
        )
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return Fit(eqx.combine(trained, frozen), jnp.asarray(losses[:steps]), not failure, message)


class _State(NamedTuple):
    trained: Any
    last_good: Any
    optimizer: Any
    step: Array  # how many models have had a finite loss
    finite: Array
    felt: Array  # whether any gradient so far was not zero


class _Problem(NamedTuple):
    loss: Loss
    frozen: Any
    projection: Projection
    optimizer: optax.GradientTransformationExtraArgs
    key: PRNGKeyArray

    def start(self, trained: Any) -> _State:
        trained = self.projection(trained)
        state = _State(
            trained, trained, self.optimizer.init(trained), jnp.int32(0), *jnp.array([True, False])
        )
        # A weak type would turn strong in the first burst, and compile the loop again.
        return jax.tree.map(lambda leaf: jnp.array(leaf, jnp.asarray(leaf).dtype), state)

    def step(self, state: _State) -> tuple[_State, Array]:
        objective = functools.partial(self.objective, jax.random.fold_in(self.key, state.step))
        value, gradient = jax.value_and_grad(objective)(state.trained)
        felt = jnp.stack([state.felt, *map(jnp.any, jax.tree.leaves(gradient))]).any()
        # An optimiser that rescales entries must not see directions that it can't take.
        gradient = self.projection.direction(gradient)
        updates, memory = self.optimizer.update(
            gradient, state.optimizer, state.trained, value=value, grad=gradient, value_fn=objective
        )
        moved = self.projection(optax.apply_updates(state.trained, updates))
        checked = jax.tree.leaves((value, state.trained))
        finite = jnp.stack([jnp.isfinite(array).all() for array in checked]).all()
        last_good = optax.tree.where(finite, state.trained, state.last_good)
        return _State(moved, last_good, memory, state.step + finite, finite, felt), value

    def objective(self, key: PRNGKeyArray, trained: Any) -> Array:
        value = self.loss(eqx.combine(trained, self.frozen), key)
        if not eqx.is_inexact_array(value) or value.shape or jnp.iscomplexobj(value):
            raise InputError(f"`loss` must return one real number, not {value!r:.80}.")
        return value


def _descend(
    step: Traced, state: _State, steps: int, advance: Callable[[int], None]
) -> tuple[Any, np.ndarray, str]:
    """The last good parameters, every finite loss, and what went wrong, if anything did."""
    losses, failure = [np.zeros(0, np.float32)], ""
    done, burst, longest = 0, 1, _LONGEST_BURST
    # One evaluation more than there are steps, so that the final model is checked too.
    while done <= steps and not failure:
        count, began = min(burst, steps + 1 - done), time.perf_counter()
        try:
            state, values = jax.block_until_ready(_run(step, state, np.asarray(count, np.int32)))
        except (eqx.EquinoxRuntimeError, jax.errors.JaxRuntimeError) as error:
            # A simulation inside the loss raised. Replay singly, to find the step at fault.
            failure = f"the loss raised an error ({_reason(error)})" if count == 1 else ""
            burst = longest = 1
            continue
        reached = int(state.step)
        losses.append(np.asarray(values)[: reached - done])
        advance(min(reached, steps) - done)
        done, failure = reached, "" if state.finite else "the loss or a parameter was not finite"
        burst = int(np.clip(count * _BURST_SECONDS / (time.perf_counter() - began), 1, longest))
    losses = np.concatenate(losses)
    if not failure and not state.felt and losses.any():
        raise SolveError(
            "Nothing was trained: the loss is not zero, but its gradient is, at every step. Steps, "
            "signs, rounding and `recall` have no gradient, and nor do neurons that are all silent "
            "or parameters that the loss never reads."
        )
    return state.last_good, losses, failure


def _reason(error: Exception) -> str:
    """The message inside a runtime error, without the traceback around it."""
    return str(error).rpartition("RuntimeError: ")[2].strip().partition("\n")[0].rstrip(".")


@jax.jit
def _call(function: Traced, argument: Any) -> Any:
    return function(argument)


@eqx.filter_jit
def _run(step: Traced, start: _State, count: Any) -> tuple[_State, Array]:
    """Take up to `count` steps, and return their losses in a buffer of fixed length."""

    def unfinished(carry: tuple[_State, Array]) -> Array:
        return carry[0].finite & (carry[0].step < start.step + count)

    def advance(carry: tuple[_State, Array]) -> tuple[_State, Array]:
        state, values = carry
        following, value = step(state)
        return following, values.at[state.step - start.step].set(value.astype(values.dtype))

    return lax.while_loop(unfinished, advance, (start, jnp.zeros(_LONGEST_BURST)))
