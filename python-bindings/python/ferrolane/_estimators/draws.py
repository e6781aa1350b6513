"""Random rows and starting centres, from the same random numbers as scikit-learn's."""

import math
from functools import cached_property
from typing import Any

import numpy as np
from numpy.random import RandomState
from numpy.typing import NDArray


class RowDraws:
    """What `RandomState.choice` draws in proportion to weights, without its passes over them."""

    def __init__(self, rows: int, weights: NDArray[Any] | None, dtype: np.dtype[Any]) -> None:
        """`weights` have been checked, and are of `dtype`. None is a weight of 1 for each row."""
        self._rows, self._weights, self._dtype = rows, weights, dtype

    def _shares(self) -> NDArray[Any]:
        weights = np.ones(self._rows, self._dtype) if self._weights is None else self._weights
        shares: NDArray[Any] = weights / weights.sum()
        return shares

    @cached_property
    def _running_shares(self) -> NDArray[np.float64]:
        shares = self._shares()
        sums: NDArray[np.float64] = shares.cumsum(dtype=np.float64)
        if not (shares.min() >= 0 and 0 < sums[-1] < np.inf):
            # NumPy refuses these, and its error is the one that scikit-learn raises.
            RandomState(0).choice(self._rows, p=shares)
        sums /= sums[-1]
        return sums

    def with_replacement(self, random: RandomState, count: int) -> NDArray[np.intp]:
        if self._weights is not None:
            return self._running_shares.searchsorted(random.random_sample(count), side="right")
        uniform = random.random_sample(count)
        scaled = uniform * self._rows
        rows = scaled.astype(np.intp)
        # Near the border of two rows, the rounding of NumPy's running sum decides between them.
        in_doubt = np.abs(scaled - np.rint(scaled)) <= self._rows**2 * 2.0**-51
        if in_doubt.any():
            rows[in_doubt] = self._running_shares.searchsorted(uniform[in_doubt], side="right")
        return rows

    def distinct(self, random: RandomState, count: int) -> list[int]:
        if count == 1:
            return [int(self.with_replacement(random, 1)[0])]
        return [int(row) for row in random.choice(self._rows, count, False, self._shares())]


def plus_plus_draws(random: RandomState, clusters: int, trials: int | None = None) -> NDArray[Any]:
    """A uniform number for each candidate of each centre but the first."""
    return random.uniform(size=(clusters - 1) * (trials or 2 + int(math.log(clusters))))
