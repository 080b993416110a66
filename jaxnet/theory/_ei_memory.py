"""The mean field of the excitatory-inhibitory memory: two variables, the rate and the overlap."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.integrate import solve_ivp
from scipy.special import expit

from jaxnet.core.errors import InputError
from jaxnet.theory._numerics import Floats, density, peak, root, together, within

# Stands for an infinite strength, which a root finder can't bracket with.
_NEVER = 1e12


class EIFixedPoints(NamedTuple):
    """Fixed points of the mean field, one for each entry. Eigenvalues are in units of 1 / tau_E."""

    strength: Floats
    rate: Floats
    overlap: Floats
    eigenvalues: np.ndarray  # (..., 2), the largest real part first

    @property
    def stable(self) -> Any:
        return np.real(self.eigenvalues[..., 0]) < 0


def ei_reduction(n: int, couplings: Any) -> tuple[float, float]:
    """The `inhibition` and `drive` that remain when the inhibitory neurons are eliminated.

        k = n w_EI / (1 + sqrt(n) w_II)
        inhibition = k w_IE - sqrt(n) w_EE,   drive = sqrt(n) h_E - k h_I

    `couplings` is (w_EE, w_EI, w_IE, w_II, h_E, h_I), as in `jn.EICouplings`.

    >>> np.round(jn.theory.ei_reduction(10_000, (1, 1.5, 1, 0.99, 0.18, 0.1)), 9).tolist()
    [50.0, 3.0]
    """
    values, size = within("couplings", couplings, -np.inf), one_number("n", n, 1)
    if values.shape != (6,):
        raise InputError("`couplings` must be six numbers: w_EE, w_EI, w_IE, w_II, h_E and h_I.")
    ee, ei, ie, ii, drive_e, drive_i = values
    loop = size * ei / (1 + np.sqrt(size) * ii)
    return float(loop * ie - np.sqrt(size) * ee), float(np.sqrt(size) * drive_e - loop * drive_i)


def smoothed_gain(drive: ArrayLike, spread: float) -> Floats:
    """The mean rate of logistic neurons whose inputs are Gaussian: `<sigmoid(drive + spread z)>`.

    >>> jn.theory.smoothed_gain([0.0, 2.0], spread=2.0).round(4).tolist()
    [0.5, 0.7752]
    """
    return _smoothed(within("drive", drive, -np.inf), one_number("spread", spread, 0, 100))


@dataclasses.dataclass(frozen=True)
class EIMeanField:
    """The dynamics of the mean excitatory rate v and the overlap m, with inhibition eliminated.

        tau_E dv/dt = -v + f phi_1 + (1 - f) phi_0       phi_0 = Phi(drive - inhibition v)
        tau_E dm/dt = -m + phi_1 - phi_0                 phi_1 = Phi(... + strength m + cue)

    f is the coding level, and Phi the logistic gain smoothed by a Gaussian of width `spread`.
    The defaults are those of `jn.ei_memory`.

    >>> points = jn.theory.EIMeanField().fixed_points()
    >>> points.overlap.round(4).tolist(), points.stable.tolist()
    ([0.0, 0.125, 0.9532], [True, False, True])
    """

    strength: float = 8.0
    coding_level: float = 0.1
    inhibition: float = 50.0
    drive: float = 3.0
    spread: float = 0.0

    def __post_init__(self) -> None:
        one_number("strength", self.strength, 0, 1e4)
        one_number("coding_level", self.coding_level, 0, 1, strict=True)
        one_number("inhibition", self.inhibition, 0, strict=True)
        one_number("drive", self.drive, -np.inf)
        one_number("spread", self.spread, 0, 100)

    def flow(self, rate: ArrayLike, overlap: ArrayLike, cue: float = 0.0) -> tuple[Floats, Floats]:
        """`tau_E` times dv/dt and dm/dt."""
        rate, overlap = together(
            rate=within("rate", rate, -np.inf), overlap=within("overlap", overlap, -np.inf)
        )
        mean, contrast = self._response(rate, self.strength * overlap + cue)
        return mean - rate, contrast - overlap

    def trajectory(
        self, rate: float, overlap: float, times: ArrayLike, cue: float = 0.0
    ) -> tuple[Floats, Floats]:
        """v and m at `times`, in units of `tau_E`, from the given values at time zero."""
        times = within("times", times, 0)
        start = one_number("rate", rate, -np.inf), one_number("overlap", overlap, -np.inf)
        span = 0, max(times.max(initial=0), 1e-9)
        options: Any = {"method": "LSODA", "dense_output": True, "rtol": 1e-10, "atol": 1e-12}
        path = solve_ivp(lambda _, y: self.flow(y[0], y[1], cue), span, start, **options).sol
        rates, overlaps = path(times.ravel()).reshape(2, *times.shape)
        return rates, overlaps

    def rate_nullcline(self, overlap: ArrayLike) -> Floats:
        """The one rate at which dv/dt = 0, for each overlap."""
        return self._settled(self.strength * within("overlap", overlap, -np.inf))[0]

    def overlap_nullcline(self) -> tuple[Floats, Floats]:
        """The rates and overlaps of the loop on which dm/dt = 0, as it also is along m = 0.

        There is no loop, and they are empty, if the memory is too weak.
        """
        if self.strength * self._slope(0.0) <= 1 + 1e-6:
            return np.empty(0), np.empty(0)

        def surplus(middle: Any, overlap: Any) -> Floats:
            half = self.strength * overlap / 2
            return (self._gain(middle + half) - self._gain(middle - half)) / overlap - 1

        turn = np.linspace(0, 2 * np.pi, 400, endpoint=False) + np.pi / 400
        overlap = root(lambda m: surplus(0.0, m), 1e-8, 1.001) * np.cos(turn)
        farthest = self.strength + 10 * self.spread + 40
        middle = np.sign(np.sin(turn)) * root(surplus, 0.0, farthest, overlap)
        rate = (self.drive - middle + self.strength * overlap / 2) / self.inhibition
        return np.append(rate, rate[0]), np.append(overlap, overlap[0])

    def fixed_points(self) -> EIFixedPoints:
        """Every fixed point, in order of overlap."""
        boosts = np.unique(np.append(self._boosts(self.strength), self._folds()))
        excess = self._strength_for(boosts) - self.strength
        crossed = np.flatnonzero((excess[:-1] > 0) != (excess[1:] > 0))
        found = root(
            lambda boost: self._strength_for(boost) - self.strength,
            boosts[crossed],
            boosts[crossed + 1],
        )
        return self._points(np.sort(np.append(found, 0.0)), self.strength)

    def branches(self, strongest: float = 15.0) -> tuple[EIFixedPoints, EIFixedPoints]:
        """The bifurcation diagram: the background, and the curve of all other fixed points.

        Both cover the strengths up to `strongest`.
        """
        strongest = one_number("strongest", strongest, 0, 1e4, strict=True)
        strengths, boosts = np.linspace(0, strongest, 400), self._boosts(strongest)
        needed = self._strength_for(boosts)
        reached = np.flatnonzero(needed <= strongest)
        inside = slice(max(reached[0] - 1, 0), reached[-1] + 2) if reached.size else slice(0)
        return self._points(0 * strengths, strengths), self._points(boosts[inside], needed[inside])

    def bistable_range(self) -> tuple[float, float]:
        """The strength at which the memory appears, and that at which the background gives way.

        They are equal where the memory grows smoothly out of the background.

        >>> np.round(jn.theory.EIMeanField().bistable_range(), 4).tolist()
        [5.7657, 10.8017]
        """
        folds = self._folds()
        strengths = self._strength_for(np.append(folds[folds > 0], 0.0))
        strengths[strengths >= _NEVER] = np.inf
        return float(strengths.min()), float(strengths[-1])

    def _gain(self, drive: Any) -> Floats:
        return _smoothed(drive, self.spread)

    def _slope(self, drive: Any) -> Floats:
        return _smoothed(drive, self.spread, slope=True)

    def _response(self, rate: Any, boost: Any) -> tuple[Floats, Floats]:
        """The mean of the gain, and its contrast, if the memory's neurons receive `boost` more."""
        common = self.drive - self.inhibition * rate
        outside, inside = self._gain(common), self._gain(common + boost)
        return outside + self.coding_level * (inside - outside), inside - outside

    def _settled(self, boost: Any) -> tuple[Floats, Floats]:
        rate = root(lambda rate, boost: self._response(rate, boost)[0] - rate, -0.1, 1.1, boost)
        return rate, self._response(rate, boost)[1]

    def _strength_for(self, boost: Any) -> Floats:
        """Each boost is a fixed point at just one strength, so it traces out all the branches."""
        rate, overlap = self._settled(boost)
        with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
            at_zero = 1 / self._slope(self.drive - self.inhibition * rate)
            strength = np.where(np.abs(boost) < 1e-6, at_zero, np.abs(boost / overlap))
        return np.minimum(strength, _NEVER)

    def _boosts(self, largest: float) -> Floats:
        # Closely spaced near zero, where the gain bends. An overlap is at most 1.
        return np.sinh(np.linspace(-1, 1, 601) * np.arcsinh(largest + 1))

    def _folds(self) -> Floats:
        """The boosts at which the curve of fixed points turns back in strength."""
        boosts = self._boosts(abs(self.drive) + self.inhibition + 10 * self.spread + 40)
        strengths = self._strength_for(boosts)
        rises = np.sign(np.diff(strengths))
        turns = np.flatnonzero(rises[:-1] * rises[1:] < 0)
        bracket = boosts[turns], boosts[turns + 1], boosts[turns + 2]
        return peak(lambda boost, sign: sign * self._strength_for(boost), bracket, rises[turns])[0]

    def _points(self, boost: Floats, strength: Any) -> EIFixedPoints:
        rate, overlap = self._settled(boost)
        common, f = self.drive - self.inhibition * rate, self.coding_level
        outside, inside = self._slope(common), self._slope(common + boost)
        jacobian = [
            [-1 - self.inhibition * (f * inside + (1 - f) * outside), f * strength * inside],
            [-self.inhibition * (inside - outside), strength * inside - 1],
        ]
        eigenvalues = np.linalg.eigvals(np.moveaxis(np.array(jacobian), (0, 1), (-2, -1)))
        return EIFixedPoints(strength + 0 * rate, rate, overlap, np.sort(eigenvalues)[..., ::-1])


def one_number(name: str, value: Any, low: float, high: float = np.inf, **strict: bool) -> float:
    array = within(name, value, low, high, **strict)
    if array.ndim:
        raise InputError(f"`{name}` must be one number, not an array of shape {array.shape}.")
    return float(array)


def normal_grid(spread: float) -> tuple[Floats, Floats]:
    """Points z and weights that average a logistic function of `spread * z` to rounding."""
    half = int(np.ceil(16 * max(1, spread)))
    z = np.linspace(-8, 8, 2 * half + 1)
    return z, density(z) / density(z).sum()


def _smoothed(drive: Any, spread: float, *, slope: bool = False) -> Floats:
    z, weights = normal_grid(spread) if spread else (np.zeros(1), np.ones(1))
    inputs = np.asarray(drive)[..., None] + spread * z
    return (expit(inputs) * expit(-inputs) if slope else expit(inputs)) @ weights
