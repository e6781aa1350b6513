"""Means and variances that merge without cancelling."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ._samples import Floats


class Moments(NamedTuple):
    """Of each column. An overflow shows as a value that is not finite."""

    rows: int
    weight: float
    mean: Floats
    squares: Floats
    """The weighted sum of squared differences from the mean."""


def moments(values: NDArray[Any], weights: Floats) -> Moments:
    weight = float(weights.sum())
    if not weight:
        return Moments(len(values), 0.0, np.zeros(values.shape[1]), np.zeros(values.shape[1]))
    # Taken about a row that counts, so that a constant column has no variance at all.
    origin = values[weights.argmax()].astype(np.float64)
    with np.errstate(over="ignore", invalid="ignore"):
        offsets = values - origin
        offsets -= (shift := weights @ offsets / weight)
        return Moments(len(values), weight, origin + shift, weights @ np.square(offsets, offsets))


def merge_moments(a: Moments, b: Moments) -> Moments:
    rows, weight = a.rows + b.rows, a.weight + b.weight
    if not (a.weight and b.weight):
        return (a if a.weight else b)._replace(rows=rows)
    with np.errstate(over="ignore", invalid="ignore"):
        gap, share = b.mean - a.mean, b.weight / weight
        squares = a.squares + b.squares + gap**2 * a.weight * share
        return Moments(rows, weight, a.mean + gap * share, squares)
