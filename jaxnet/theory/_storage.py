"""What other ways of storing +-1 patterns can reach."""

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import gammaln, ndtri

from jaxnet.theory._numerics import Floats, density, root, tail, together, within


def gardner_capacity(margin: ArrayLike = 0.0) -> Floats:
    """The largest load at which some weights give every pattern at least this margin, k.

        1 / [(1 + k^2) H(-k) + k g(k)]

    A margin is a neuron's field times its bit, over the norm of its row of weights.

    >>> jn.theory.gardner_capacity([0.0, 1.0]).round(4)
    array([2.    , 0.5196])
    """
    margin = within("margin", margin, 0)
    return 1 / ((1 + margin**2) * tail(-margin) + margin * density(margin))


def gardner_margin(load: ArrayLike) -> Floats:
    """The largest margin that any weights reach at this load, or NaN above a load of 2.

    >>> round(float(jn.theory.gardner_margin(1.0)), 3)
    0.471
    """
    load = within("load", load, 0, strict=True)
    return root(lambda margin, a: gardner_capacity(margin) - a, 0.0, 2 / np.sqrt(load), load)[()]


def pseudoinverse_margin(load: ArrayLike) -> Floats:
    """The margin of every pattern under the pseudo-inverse rule: sqrt((1 - load) / load).

    >>> float(jn.theory.pseudoinverse_margin(0.5))
    1.0
    """
    load = within("load", load, 0, 1, strict=True)
    return np.sqrt((1 - load) / load)


def storkey_capacity(size: ArrayLike) -> Floats:
    """How many patterns Storkey's rule holds without error, as N grows: N / sqrt(2 ln N).

    >>> round(float(jn.theory.storkey_capacity(400)))
    116
    """
    size = within("size", size, 2)
    return size / np.sqrt(2 * np.log(size))


def dense_bit_error(size: ArrayLike, count: ArrayLike, degree: ArrayLike = 3) -> Floats:
    """The chance that one update flips a bit of a pattern, in a dense memory of degree k.

        H(sqrt(N^(k-1) / ((2k-3)!! P)))

    >>> round(float(jn.theory.dense_bit_error(size=100, count=600, degree=3)), 4)
    0.0092
    """
    size, count, degree = together(
        size=within("size", size, 2),
        count=within("count", count, 1),
        degree=within("degree", degree, 2),
    )
    return tail(np.sqrt(_signal_power(size, degree) / count))


def dense_capacity(size: ArrayLike, degree: ArrayLike = 3) -> Floats:
    """How many patterns a dense memory of degree k holds without error, as N grows.

        N^(k-1) / (2 (2k-3)!! ln N)

    Degree 2 is the Hopfield network.

    >>> round(float(jn.theory.dense_capacity(size=100, degree=3)))
    362
    """
    size, degree = together(size=within("size", size, 2), degree=within("degree", degree, 2))
    return _signal_power(size, degree) / (2 * np.log(size))


def dense_half_count(size: ArrayLike, degree: ArrayLike = 3) -> Floats:
    """The number of patterns at which half are fixed points: (1 - `dense_bit_error`)^N = 1/2.

    >>> round(float(jn.theory.dense_half_count(size=100, degree=3)))
    550
    """
    size, degree = together(size=within("size", size, 2), degree=within("degree", degree, 2))
    return _signal_power(size, degree) / ndtri(-np.expm1(-np.log(2) / size)) ** 2


def _signal_power(size: Floats, degree: Floats) -> Floats:
    """N^(k-1) / (2k-3)!!, the squared signal over the variance that one pattern adds."""
    log_double_factorial = (degree - 1) * np.log(2) + gammaln(degree - 0.5) - gammaln(0.5)
    return np.exp((degree - 1) * np.log(size) - log_double_factorial)
