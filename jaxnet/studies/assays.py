"""How each kind of memory is tested: its load, its trial, and what counts as retrieval."""

import abc
import dataclasses
import warnings
from collections.abc import Callable
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxnet import theory
from jaxnet.core.checks import as_count, as_number, check_choice
from jaxnet.core.errors import InputError
from jaxnet.memories.base import AbstractMemory
from jaxnet.memories.hopfield import Hopfield
from jaxnet.memories.patterns import RandomPatterns, as_spins, check_pattern_shape, random_patterns
from jaxnet.memories.polynomial import PolynomialMemory
from jaxnet.memories.random_table import generator_for
from jaxnet.memories.recall import recall
from jaxnet.memories.rules import RULES, diluted_rule
from jaxnet.memories.sparse_coding import SparseMemory, sparse_patterns
from jaxnet.studies import predictions
from jaxnet.studies.predictions import Prediction, Predictions

Update = Literal["sequential", "random", "parallel"]
Rule = str | Callable[[Array], Any]
Overlaps = Float[Array | np.ndarray, " trials"]

_DILUTED_STEPS = 50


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
    pilot_samples: ClassVar[int] = 1  # at each load that a search for the transition tries
    exponents: ClassVar[tuple[float, ...]] = ()  # the powers of 1/N in which to extrapolate
    discontinuous: ClassVar[bool] = False  # if so, the curves of all sizes cross at the limit
    skewed: ClassVar[bool] = False  # whether the fraction retrieved may fall with a long tail
    exact: ClassVar[bool] = False  # in integers, so that padding and batching change nothing
    measurement: ClassVar[int] = 1  # raised whenever finished cells would no longer be right

    @abc.abstractmethod
    def overlaps(self, key: PRNGKeyArray, size: int, count: Any, room: int) -> Overlaps:
        """Store `count` patterns, padded to `room`, and return each trial's final overlap."""

    def predictions(self, size: int, criterion: float) -> Predictions:
        """The loads that theories give for the transition, the closest first."""
        return {}

    @property
    def load(self) -> str:
        return "P/N"

    def unit(self, size: int) -> int:
        """The number of patterns at a load of one."""
        return size

    def most(self, size: int) -> int:
        """The number of patterns at which a search for the transition gives up."""
        return round(8 * self.unit(size) * max(self._predicted_loads(size, self.criterion)))

    def first_guess(self, size: int, criterion: float) -> float:
        """The load near which that search starts."""
        return min(1, *self._predicted_loads(size, criterion))

    def known_loads(self, size: int, criterion: float) -> np.ndarray | None:
        """Loads that show the transition, if it can be placed without a search."""
        return None

    def easy_loads(self) -> list[float]:
        """Loads well below the transition, which show the overlap there, beside any theory."""
        return []

    def least_bytes(self, size: int, count: int) -> int:
        """Memory that a cell is sure to need."""
        return 8 * self.trials * (size + count)

    def check(self, size: int, loads: list[float], criterion: float) -> None:  # noqa: B027
        """Refuse a request that this memory can't meet. `loads` is sorted, and may be empty."""

    def _predicted_loads(self, size: int, criterion: float) -> list[float]:
        loads = [each.load for each in self.predictions(size, criterion).values() if each.load > 0]
        return loads or [each.load for each in self.predictions(size, self.criterion).values()]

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
    discontinuous = exact = True

    def overlaps(self, key: PRNGKeyArray, size: int, count: Any, room: int) -> Overlaps:
        patterns, cues, key = draw_cues(key, size, count, room, self.trials)
        return self._recalled(Hopfield(patterns, count=count), cues, key)

    def predictions(self, size: int, criterion: float) -> Predictions:
        return predictions.hebb(size, criterion, self.update)

    def most(self, size: int) -> int:
        return 5 * size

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
    skewed = True  # a rule that forgets old patterns keeps its newest at any load
    measurement = 2  # the first version cued only the oldest patterns

    def overlaps(self, key: PRNGKeyArray, size: int, count: Any, room: int) -> Overlaps:
        draw, ages, key = jax.random.split(key, 3)
        patterns, cued = self._draw(draw, size, room), of_all_ages(ages, count, self.trials)
        memory, cues = Hopfield(patterns, self.rule, count=count), np.asarray(patterns[cued])
        states = np.asarray(recall(memory, cues, update=self.update, key=key).states)
        # Zero weights keep any state, so a bit counts only if a field holds it.
        overlaps = np.mean(cues * states * (_fields(memory, states) != 0), axis=-1)
        return np.where(np.diff(cued, prepend=-1) > 0, overlaps, np.nan)

    def predictions(self, size: int, criterion: float) -> Predictions:
        if self.rule == "storkey":
            return predictions.storkey(size, criterion)
        return {"upper_bound": Prediction(1.0)}

    def least_bytes(self, size: int, count: int) -> int:
        return 8 * size * (size + count)

    def _draw(self, key: PRNGKeyArray, size: int, count: int) -> Any:
        return RandomPatterns(key, count, size)


@dataclasses.dataclass(frozen=True, kw_only=True)
class CustomRule(NamedRule):
    """Any function from patterns to weights. It may have to learn them, which is slow."""

    sizes = (50, 100)
    samples = 4

    def predictions(self, size: int, criterion: float) -> Predictions:
        return predictions.gardner(criterion)


@dataclasses.dataclass(frozen=True, kw_only=True)
class GivenPatterns(NamedRule):
    """Any rule on a user's patterns. Each sample stores its own choice of them, in random order."""

    given_patterns: np.ndarray
    samples = 16
    pilot_samples = 4  # real patterns differ more from one choice to the next

    @property
    def sizes(self) -> tuple[int, ...]:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self.given_patterns.shape[1:]

    def predictions(self, size: int, criterion: float) -> Predictions:
        return {}  # every theory assumes random patterns

    def most(self, size: int) -> int:
        return min(len(self.given_patterns), 16 * size)

    def first_guess(self, size: int, criterion: float) -> float:
        return 0.1

    def easy_loads(self) -> list[float]:
        return [4**power / self.sizes[0] for power in range(10)]

    def least_bytes(self, size: int, count: int) -> int:
        return 8 * size * (count + (self.trials if self.rule == "hebb" else size))

    def check(self, size: int, loads: list[float], criterion: float) -> None:
        available, neurons = self.given_patterns.shape
        if size != neurons:
            raise InputError(f"The patterns have {neurons} neurons, not {size}. Leave `sizes` out.")
        if loads and round(loads[-1] * size) > available:
            raise InputError(
                f"A load of {loads[-1]:g} takes {round(loads[-1] * size)} patterns, but only "
                f"{available} were given. Use at most {available / size:.4g}."
            )
        if criterion < 1:
            consensus = np.sign(self.given_patterns.sum(0)).astype(np.int8)
            passing = np.mean((self.given_patterns * consensus).mean(1) > criterion)
            if passing > 0.1:
                warnings.warn(
                    f"The patterns are so alike that their average passes a criterion of "
                    f"{criterion:g} for {passing:.0%} of them, with nothing stored. Raise it.",
                    stacklevel=2,
                )

    def _draw(self, key: PRNGKeyArray, size: int, count: int) -> np.ndarray:
        order = generator_for(key).permutation(len(self.given_patterns))
        return self.given_patterns[np.resize(order, count)]  # what repeats is only padding


@dataclasses.dataclass(frozen=True, kw_only=True)
class CustomMemory(Assay):
    """Any memory of random +-1 patterns, which may forget the old ones."""

    maker: Callable[[Array, PRNGKeyArray], AbstractMemory]

    memory = "Your own memory"
    trial = "start on a pattern and settle"
    criterion = 0.8
    sizes = (100, 200)
    skewed = True

    def overlaps(self, key: PRNGKeyArray, size: int, count: Any, room: int) -> Overlaps:
        draw, ages, rule, key = jax.random.split(key, 4)
        patterns, cued = random_patterns(draw, count, size), of_all_ages(ages, count, self.trials)
        memory, cues = self.maker(patterns, rule), patterns[cued]
        overlaps = np.asarray(recall(memory, cues, update=self.update, key=key).overlaps)
        return np.where(np.diff(cued, prepend=-1) > 0, overlaps[np.arange(len(cued)), cued], np.nan)

    def most(self, size: int) -> int:
        return size**2

    def first_guess(self, size: int, criterion: float) -> float:
        return 0.1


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

    def predictions(self, size: int, criterion: float) -> Predictions:
        return predictions.polynomial(size, criterion, self.degree)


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

    def predictions(self, size: int, criterion: float) -> Predictions:
        return predictions.sparse(criterion, self.coding_level, self.threshold)

    def easy_loads(self) -> list[float]:
        capacity = float(theory.sparse_capacity(self.coding_level, self.threshold))
        return [0.5 * capacity, 0.8 * capacity]

    def check(self, size: int, loads: list[float], criterion: float) -> None:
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
    trial = f"start on a pattern and take {_DILUTED_STEPS} steps"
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
        return self._recalled(memory, cues, key, max_sweeps=_DILUTED_STEPS)

    def predictions(self, size: int, criterion: float) -> Predictions:
        return predictions.diluted(size, criterion, _DILUTED_STEPS)

    def known_loads(self, size: int, criterion: float) -> np.ndarray:
        return np.array([0.2, 0.3, 0.4, 0.5, 0.55, 0.6, 0.65, 0.8])

    def least_bytes(self, size: int, count: int) -> int:
        return 8 * size * (self.inputs + self.trials)

    def check(self, size: int, loads: list[float], criterion: float) -> None:
        if self.inputs >= size:
            raise InputError(f"`inputs` must be below the {size} neurons, not {self.inputs}.")


def choose_assay(
    *,
    rule: Rule,
    memory: Any,
    patterns: Any,
    degree: int | None,
    coding_level: float | None,
    threshold: float | None,
    inputs: int | None,
    trials: int | None,
    update: str | None,
) -> Assay:
    """The assay for the kind of memory that these options describe."""
    check_rule(rule)
    if memory is not None and not isinstance(memory, Callable):
        raise InputError("`memory` must be a function, as in `memory(patterns, key)`.")
    kinds = {"memory": memory, "degree": degree, "coding_level": coding_level, "inputs": inputs}
    given = ["rule"] * (rule != "hebb") + [name for name in kinds if kinds[name] is not None]
    if len(given) > 1:
        raise InputError(f"`{given[0]}` and `{given[1]}` choose different memories. Give one.")
    if patterns is not None and given and given != ["rule"]:
        raise InputError(f"`patterns` are stored by a `rule`, and don't go with `{given[0]}`.")
    if threshold is not None and coding_level is None:
        raise InputError("Only sparse memories have a `threshold`. Give a `coding_level` too.")

    shared: dict[str, Any] = {} if trials is None else {"trials": as_count("trials", trials)}
    if update is not None:
        check_choice("update", update, ("sequential", "random", "parallel"))
        shared["update"] = update
    if patterns is not None:
        spins = np.asarray(as_spins("patterns", patterns))
        check_pattern_shape(spins.shape)
        return GivenPatterns(rule=rule, given_patterns=spins, **shared)
    if memory is not None:
        return CustomMemory(maker=memory, **shared)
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
    """Patterns, the first of them as cues, and a fresh key: for rules that ignore their order."""
    draw, key = jax.random.split(key)
    patterns = RandomPatterns(draw, room, size)
    return patterns, patterns[np.arange(trials) % count], key


def of_all_ages(key: PRNGKeyArray, count: int, trials: int) -> np.ndarray:
    """Evenly spaced indices from a random start, so that every pattern is as likely to be cued."""
    return (np.arange(trials) * count + generator_for(key).integers(count)) // trials


def _fields(memory: Hopfield, states: np.ndarray) -> np.ndarray:
    """The field on each neuron, or a multiple of it. Under the Hebb rule it is exact."""
    if memory.matrix is not None:
        return np.asarray(memory.matrix.apply(states))
    stored = np.asarray(memory.patterns, float)[: int(memory.count)]
    return states @ stored.T @ stored - len(stored) * states


@jax.jit
def _cued_overlaps(overlaps: Float[Array, "trials P"], count: Array) -> Overlaps:
    """Each trial's overlap with its own pattern. A trial that repeats a pattern is NaN."""
    trial = jnp.arange(len(overlaps))
    return jnp.where(trial < count, overlaps[trial, trial % count], jnp.nan)
