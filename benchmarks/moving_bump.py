"""One task in four libraries: a Gaussian ring that follows a moving cue, by Euler steps.

Each builder returns `final(speeds) -> states`, ready for `jit` and `grad`.
"""

from collections.abc import Callable

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

import jaxnet as jn
from jaxnet.core.precision import full_precision

SIZE, STEPS, DT, HARMONICS = 1024, 1000, 0.1, 12
ANGLES = np.arange(SIZE, dtype=np.float32) * np.float32(2 * np.pi / SIZE)
Final = Callable[[Array], Array]


def speeds_for(trials: int) -> Array:
    return jnp.linspace(0.01, 0.05, trials)


def starts_for(trials: int) -> np.ndarray:
    return np.linspace(0.1, 6.1, trials, dtype=np.float32)


def with_jaxnet(trials: int, **options: bool) -> Final:
    net, silent, starts = jn.gaussian_ring(SIZE), jnp.zeros(SIZE), starts_for(trials)

    def final(speeds: Array) -> Array:
        def cue(t: Array) -> Array:
            return 10 * jn.cue(net, starts + speeds * t, width=0.5**0.5)

        duration, solver = STEPS * DT, diffrax.Euler()
        return jn.simulate(
            net, silent, duration, cue, times=[duration], dt=DT, solver=solver, **options
        ).final

    return final


def _euler_step(voltages: Array, centres: Array, wrap: Callable[[Array], Array]) -> Array:
    """The step that an expert would write, with the weights as 25 Fourier modes."""
    distance = np.minimum(ANGLES, 2 * np.pi - ANGLES).astype(float)
    spectrum = np.fft.rfft(4 * np.exp(-2 * distance**2) / np.sqrt(np.pi / 2)).real / SIZE
    numbers = np.arange(-HARMONICS, HARMONICS + 1)
    phases = np.outer(numbers, ANGLES.astype(float))
    modes = np.float32(np.cos(phases) + np.sin(phases))
    weighted = np.float32(spectrum[np.abs(numbers), None] * modes)
    rates = voltages**2 / (1 + 8.1 * jnp.sum(voltages**2, axis=-1, keepdims=True))
    recurrent = jnp.matmul(
        jnp.matmul(rates, modes.T, precision=full_precision()), weighted, precision=full_precision()
    )
    cue = 10 * jnp.exp(-(wrap(ANGLES - centres[:, None]) ** 2))
    return voltages + DT * (recurrent + cue - voltages)


def with_plain_jax(trials: int) -> Final:
    """With the same cheap wrap of angles as `jn.cue`, so that it shows the library's overhead."""

    def wrap(angle: Array) -> Array:
        return angle - 2 * np.pi * jnp.round(angle / (2 * np.pi))

    def final(speeds: Array) -> Array:
        def step(voltages: Array, t: Array) -> tuple[Array, None]:
            return _euler_step(voltages, starts_for(trials) + speeds * t, wrap), None

        return jax.lax.scan(step, jnp.zeros((trials, SIZE)), DT * jnp.arange(STEPS))[0]

    return final


def with_brainpy(trials: int) -> Final:
    """BrainPy has no ring of its own, so this is the expert's step in its loop."""
    import brainpy.math as bm

    def final(speeds: Array) -> Array:
        voltages = bm.Variable(jnp.zeros((trials, SIZE)))

        def step(t: Array) -> None:
            centres = starts_for(trials) + speeds * t
            voltages.value = _euler_step(
                voltages.value, centres, lambda d: (d + np.pi) % (2 * np.pi) - np.pi
            )

        bm.for_loop(step, DT * jnp.arange(STEPS))
        return voltages.value

    return final


def with_canns(trials: int) -> Final:
    """canns in its low-rank mode. It has no batch axis, so its state is threaded through `vmap`."""
    import brainpy.math as bm
    from canns.models.basic import CANN1D

    bm.set_dt(DT)
    model, silent = CANN1D(num=SIZE), jnp.zeros(SIZE)
    model.x = bm.asarray(ANGLES)  # its own grid holds both ends of the circle
    model.conn_mat = model.make_conn()
    model.set_accl_mode("fast", k=2 * HARMONICS + 1)

    def reset() -> None:
        for variable in (model.u, model.r, model.inp):
            variable.value = silent

    def trial(start: Array, speed: Array) -> Array:
        reset()
        bm.for_loop(
            lambda t: model.update(model.get_stimulus_by_pos(start + speed * t)),
            DT * jnp.arange(STEPS),
        )
        voltages = model.u.value
        reset()
        return voltages

    def final(speeds: Array) -> Array:
        with jax.default_matmul_precision(full_precision()):
            return jax.vmap(trial)(starts_for(trials), speeds)

    return final
