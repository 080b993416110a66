"""How each kind of memory is tested: its load, its trial, and what counts as retrieval."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxnet import theory
from jaxnet.checks import as_count, as_number, check_choice
from jaxnet.dynamics.recall import recall
from jaxnet.errors import InputError
from jaxnet.networks.hopfield import Hopfield
from jaxnet.networks.patterns import RandomPatterns
from jaxnet.networks.polynomial import PolynomialMemory
from jaxnet.networks.rules import RULES, diluted_rule
from jaxnet.networks.sparse_coding import SparseMemory, sparse_patterns

Update = Literal["sequential", "random", "parallel"]
Rule = str | Callable[[Array], Any]
Overlaps = Float[Array | np.ndarray, " trials"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Assay(abc.ABC):
    """One way to test one kind of memory. Its fields are the settings that its numbers obey."""

    trials: int = 64
    update: Update = "sequential"

    memory: ClassVar[str]
    trial: ClassVar[str]
    criterion: ClassVar[float]  # the final overlap to exceed; 1 asks for the exact pattern
    sizes: ClassVar[tuple[int, ...]]
    samples: ClassVar[int] = 8
    exponents: ClassVar[tuple[float, ...]] = ()  # the powers of 1/N in which to extrapolate

    @abc.abstractmethod
    def overlaps(self, key: PRNGKeyArray, size: int, count: Any, room: int) -> Overlaps:
        """Store `count` patterns, padded to `room`, and return each trial's final overlap."""

    @abc.abstractmethod
    def predictions(self, size: int, criterion: float) -> dict[str, float]:
        """The loads that theories give for the transition, the closest first."""

    @property
    def load(self) -> str:
        return "P/N"

    def unit(self, size: int) -> int:
        """The number of patterns at a load of one."""
        return size

    def most(self, size: int) -> int:
        """The number of patterns at which a search for the transition gives up."""
        return round(8 * self.unit(size) * max(self.predictions(size, self.criterion).values()))

    def known_loads(self, size: int, criterion: float) -> np.ndarray | None:
        """Loads that show the transition, if it can be placed without a search."""
        return None

    def easy_loads(self) -> list[float]:
        """Loads well below the transition, at which a theory of the overlap can be tested."""
        return []

    def least_bytes(self, size: int, count: int) -> int:
        """Memory that a cell is sure to need."""
        return 8 * self.trials * (size + count)

    def check_size(self, size: int) -> None:  # noqa: B027
        """Refuse a number of neurons that this memory can't have."""

    def _recalled(self, memory: Any, cues: Any, key: PRNGKeyArray, **options: Any) -> Overlaps:
        out = recall(memory, cues, update=self.update, key=key, **options)
        return _cued_overlaps(out.overlaps, memory.count)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Hebb(Assay):
    memory = "Hopfield network, Hebb rule"
    trial = "start on a pattern and settle"
    criterion = 0.8
    sizes = (1000, 1500, 2000, 3000)
    samples = 16
    exponents = (1 / 2, 2 / 3)

    def overlaps(self, key: PRNGKeyArray, size: int, count: Any, room: int) -> Overlaps:
        patterns, cues, key = draw_cues(key, size, count, room, self.trials)
        return self._recalled(Hopfield(patterns, count=count), cues, key)

    def predictions(self, size: int, criterion: float) -> dict[str, float]:
        if criterion == 1:
            return {"signal_to_noise": float(theory.dense_half_count(size, 2)) / size}
        return {
            "replica": float(theory.hopfield_capacity()),
            "signal_to_noise": theory.signal_to_noise_capacity(),
        }

    def known_loads(self, size: int, criterion: float) -> np.ndarray | None:
        if criterion != self.criterion:
            return None
        # Only where to look first: more loads are added if these miss the transition.
        middle, width = 0.1433 + 2.2 * size ** (-2 / 3), 0.59 / np.sqrt(size)
        return middle + width * np.linspace(-1, 1, 5)

    def easy_loads(self) -> list[float]:
        return [0.1, 0.12]


@dataclasses.dataclass(frozen=True, kw_only=True)
class NamedRule(Assay):
    """Rules that aim to make every pattern a fixed point."""

    rule: Rule
    memory = "Hopfield network"
    trial = "start on a pattern and settle"
    criterion = 1.0
    sizes = (100, 200, 400)

    def overlaps(self, key: PRNGKeyArray, size: int, count: Any, room: int) -> Overlaps:
        patterns, cues, key = draw_cues(key, size, count, room, self.trials)
        memory = Hopfield(patterns, self.rule, count=count)
        # Weights that are not symmetric may never settle.
        states = recall(memory, cues, update=self.update, key=key, max_sweeps=50).states
        # Zero weights keep any state, so a bit counts only if a field holds it.
        held = np.asarray(memory.weights.apply(states)) != 0
        overlaps = np.mean(np.asarray(cues) * np.asarray(states) * held, axis=-1)
        return np.where(np.arange(self.trials) < count, overlaps, np.nan)

    def predictions(self, size: int, criterion: float) -> dict[str, float]:
        if self.rule == "storkey":
            return {"asymptote": float(theory.storkey_capacity(size)) / size}
        return {"upper_bound": 1.0}

    def least_bytes(self, size: int, count: int) -> int:
        return 8 * size * (size + count)


@dataclasses.dataclass(frozen=True, kw_only=True)
class CustomRule(NamedRule):
    """Any function from patterns to weights. It may have to learn them, which is slow."""

    sizes = (50, 100)
    samples = 4

    def predictions(self, size: int, criterion: float) -> dict[str, float]:
        return {"upper_bound": float(theory.gardner_capacity())}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Polynomial(Assay):
    degree: int
    memory = "Dense memory"
    trial = "start on a pattern and update each neuron once"
    criterion = 1.0
    sizes = (50, 100, 200)

    @property
    def load(self) -> str:
        return f"P/N^{self.degree - 1}"

    def unit(self, size: int) -> int:
        return size ** (self.degree - 1)

    def overlaps(self, key: PRNGKeyArray, size: int, count: Any, room: int) -> Overlaps:
        patterns, cues, key = draw_cues(key, size, count, room, self.trials)
        memory = PolynomialMemory(patterns, self.degree, count=count)
        return self._recalled(memory, cues, key, max_sweeps=1)

    def predictions(self, size: int, criterion: float) -> dict[str, float]:
        return {
            "signal_to_noise": float(theory.dense_half_count(size, self.degree) / self.unit(size)),
            "asymptote": float(theory.dense_capacity(size, self.degree) / self.unit(size)),
        }


@dataclasses.dataclass(frozen=True, kw_only=True)
class SparseCoding(Assay):
    coding_level: float
    threshold: float
    trials: int = 16
    memory = "Sparse memory"
    trial = "start on a pattern and settle"
    criterion = 0.7
    sizes = (2000, 4000)
    samples = 4

    def overlaps(self, key: PRNGKeyArray, size: int, count: Any, room: int) -> Overlaps:
        draw, key = jax.random.split(key)
        level = self.coding_level
        patterns = sparse_patterns(draw, room, size, coding_level=level, exact=self.trials)
        memory = SparseMemory(patterns, threshold=self.threshold, coding_level=level, count=count)
        cues = patterns[np.arange(self.trials) % count].toarray()
        return self._recalled(memory, cues, key)

    def predictions(self, size: int, criterion: float) -> dict[str, float]:
        return {"replica": float(theory.sparse_capacity(self.coding_level, self.threshold))}

    def easy_loads(self) -> list[float]:
        capacity = float(theory.sparse_capacity(self.coding_level, self.threshold))
        return [0.5 * capacity, 0.8 * capacity]

    def check_size(self, size: int) -> None:
        check_coding_level(self.coding_level, size)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Diluted(Assay):
    """The overlap never settles, and falls smoothly with the load, so the test is that it lasts.

    Where the overlap just vanishes it decays as 1 / sqrt(t), and 0.2 is left after 50 steps.
    Chance overlaps between patterns lower the capacity by a term in sqrt(P / N).
    """

    inputs: int
    trials: int = 16
    update: Update = "parallel"
    memory = "Diluted network"
    trial = "start on a pattern and take 50 steps"
    criterion = 0.2
    sizes = (5000, 10_000, 20_000)
    samples = 2
    exponents = (1 / 2,)

    @property
    def load(self) -> str:
        return "P/K"

    def unit(self, size: int) -> int:
        return self.inputs

    def overlaps(self, key: PRNGKeyArray, size: int, count: Any, room: int) -> Overlaps:
        patterns, cues, key = draw_cues(key, size, count, room, self.trials)
        wiring, key = jax.random.split(key)
        memory = Hopfield(patterns, diluted_rule(wiring, inputs=self.inputs), count=count)
        return self._recalled(memory, cues, key, max_sweeps=50)

    def predictions(self, size: int, criterion: float) -> dict[str, float]:
        return {"signal_to_noise": theory.signal_to_noise_capacity()}

    def known_loads(self, size: int, criterion: float) -> np.ndarray:
        return np.array([0.2, 0.3, 0.4, 0.5, 0.55, 0.6, 0.65, 0.8])

    def least_bytes(self, size: int, count: int) -> int:
        return 8 * size * (self.inputs + self.trials)

    def check_size(self, size: int) -> None:
        if self.inputs >= size:
            raise InputError(f"`inputs` must be below the {size} neurons, not {self.inputs}.")


def choose_assay(
    *,
    rule: Rule,
    degree: int | None,
    coding_level: float | None,
    threshold: float | None,
    inputs: int | None,
    trials: int | None,
    update: str | None,
) -> Assay:
    """The assay for the kind of memory that these options describe."""
    check_rule(rule)
    kinds = {"degree": degree, "coding_level": coding_level, "inputs": inputs}
    given = ["rule"] * (rule != "hebb") + [name for name in kinds if kinds[name] is not None]
    if len(given) > 1:
        raise InputError(f"`{given[0]}` and `{given[1]}` choose different memories. Give one.")
    if threshold is not None and coding_level is None:
        raise InputError("Only sparse memories have a `threshold`. Give a `coding_level` too.")

    shared: dict[str, Any] = {} if trials is None else {"trials": as_count("trials", trials)}
    if update is not None:
        check_choice("update", update, ("sequential", "random", "parallel"))
        shared["update"] = update
    if degree is not None:
        return Polynomial(degree=as_count("degree", degree, minimum=2), **shared)
    if inputs is not None:
        return Diluted(inputs=as_count("inputs", inputs), **shared)
    if coding_level is not None:
        level = as_number("coding_level", coding_level)
        best = theory.sparse_threshold(level) if threshold is None else threshold
        return SparseCoding(coding_level=level, threshold=float(best), **shared)
    if callable(rule):
        return CustomRule(rule=rule, **shared)
    return Hebb(**shared) if rule == "hebb" else NamedRule(rule=rule, **shared)


def check_rule(rule: Rule) -> None:
    if not callable(rule):
        check_choice("rule", rule, ("hebb", *RULES))


def check_load(load: float, size: int, unit: int) -> None:
    if round(load * unit) < 1:
        raise InputError(
            f"A load of {load:g} stores no pattern at N = {size}. Use at least {1 / unit:.3g}."
        )


def check_coding_level(level: float, size: int) -> float:
    if not 1 <= round(as_number("coding_level", level) * size) < size:
        raise InputError(
            f"A coding level of {level:g} must turn on some of the {size} neurons, and not all."
        )
    return float(level)


def room_for(count: int) -> int:
    """The number of patterns to pad `count` to, so that nearby loads share a compiled program."""
    step = max(64, 2 ** count.bit_length() // 4)
    return -(-count // step) * step


def draw_cues(
    key: PRNGKeyArray, size: int, count: Any, room: int, trials: int
) -> tuple[RandomPatterns, Array, PRNGKeyArray]:
    """Patterns, the first of them as cues, and a fresh key."""
    draw, key = jax.random.split(key)
    patterns = RandomPatterns(draw, room, size)
    return patterns, patterns[np.arange(trials) % count], key


@jax.jit
def _cued_overlaps(overlaps: Float[Array, "trials P"], count: Array) -> Overlaps:
    """Each trial's overlap with its own pattern. A trial that repeats a pattern is NaN."""
    trial = jnp.arange(len(overlaps))
    return jnp.where(trial < count, overlaps[trial, trial % count], jnp.nan)
