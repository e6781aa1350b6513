"""Summaries of rows that merge, so that one fit, `partial_fit` and Dask all share them.

Each wraps the state of a native reduction, which is an array with a row for each feature.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np

from .._arrays.inputs import Floats, aligned
from .._config import context
from .._ferrolane import merge_states, reduce_rows


@dataclass(frozen=True)
class Summary:
    state: Floats
    reduction: ClassVar[str]

    @classmethod
    def of(cls, piece: Any, weights: Floats | None = None) -> Self:
        """The summary of at least one row."""
        return cls(reduce_rows(cls.reduction, piece, weights, context.get()))

    def merged(self, other: Self) -> Self:
        return type(self)(merge_states(self.reduction, aligned(self.state), aligned(other.state)))

    @cached_property
    def is_finite(self) -> bool:
        return bool(np.isfinite(self.state).all())

    def has_every_column(self) -> bool:
        """Whether each feature had a value that counts. Its row starts with their weight."""
        return bool(self.state[:, 0].all())


class _WithMeans(Summary):
    """Each feature's row starts with its weight, and its mean as a sum of two numbers."""

    @property
    def weight(self) -> Floats:
        return self.state[:, 0].copy()

    @property
    def mean(self) -> Floats:
        return self.state[:, 1] + self.state[:, 2]


class Moments(_WithMeans):
    """The mean and the variance of each column. NaN is skipped."""

    reduction = "moments"

    @classmethod
    def given(cls, weight: Any, mean: Any, variance: Any) -> Self:
        columns = np.broadcast_arrays(weight, mean, 0.0, variance * weight)
        return cls(np.stack(columns, axis=1, dtype=np.float64))

    @property
    def variance(self) -> Floats:
        return self.state[:, 3] / self.state[:, 0]


class Extremes(Summary):
    """The least and the greatest value of each column. NaN is skipped."""

    reduction = "extremes"

    @property
    def min(self) -> Floats:
        return self.state[:, 1]

    @property
    def max(self) -> Floats:
        return self.state[:, 2]


class Covariance(_WithMeans):
    """The means, and the sums of products of the deviations from them."""

    reduction = "covariance"

    @property
    def lower_triangle(self) -> Floats:
        """The sums, on and below the diagonal. The rest is zero."""
        return self.state[:, 3:]


class SingleCovariance(Covariance):
    """The same, from products in float32."""

    reduction = "covariance32"
