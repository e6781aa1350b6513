"""The centred Gram matrix of features and targets. It merges, so folds and Dask share it."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from .._arrays.csr import Csr
from .._arrays.inputs import Floats
from .._config import context
from .._ferrolane import centred_gram
from .._handover import HandOver, Reason

# A few matrices of this side, in float64, take about a gigabyte.
MOST_FEATURES = 4096


@dataclass(frozen=True)
class Gram:
    """Weighted means, and weighted sums of products of the deviations from them."""

    rows: int
    weight: float
    mean: Floats
    """Of each feature, and then of each target."""
    products: Floats
    """For each feature, and then each target, the sums with each feature."""
    target_squares: Floats

    @classmethod
    def of(cls, piece: Any, y: NDArray[Any], weights: Floats | None, first: int = 0) -> Self:
        """The Gram matrix of `len(y)` rows. In dense input they start at row `first`."""
        weight, (mean, products, squares) = centred_gram(piece, first, y, weights, context.get())
        return cls(len(y), weight, mean, products.reshape(len(mean), -1), squares)

    @property
    def features(self) -> int:
        return int(self.products.shape[1])

    @property
    def matrix(self) -> Floats:
        return self.products[: self.features]

    @property
    def correlations(self) -> Floats:
        """Targets by features."""
        return self.products[self.features :]

    def merged(self, other: Self) -> Self:
        """By the pairwise update of Chan, Golub and LeVeque."""
        weight, gap = self.weight + other.weight, other.mean - self.mean
        both = replace(
            self,
            rows=self.rows + other.rows,
            weight=weight,
            mean=self.mean + gap * (other.weight / weight),
            products=self.products + other.products,
            target_squares=self.target_squares + other.target_squares,
        )
        return both._plus_products_of(gap, self.weight * (other.weight / weight))

    def for_fit(self, fit_intercept: bool) -> Self:
        """With no intercept, the sums about zero. Overflow hands the fit over."""
        gram = self
        if not fit_intercept:
            gram = replace(self._plus_products_of(self.mean, self.weight), mean=0 * self.mean)
        if not np.isfinite([gram.products.sum(), *gram.target_squares]).all():
            raise HandOver(Reason.NO_STATISTIC)
        return gram

    def _plus_products_of(self, row: Floats, weight: float) -> Self:
        with np.errstate(over="ignore", invalid="ignore"):
            products = self.products + weight * np.outer(row, row[: self.features])
            squares = self.target_squares + weight * row[self.features :] ** 2
        return replace(self, products=products, target_squares=squares)

    def intercepts(self, coef: Floats) -> Floats:
        """The intercept for each row of `coef`. Several targets need a row each."""
        return self.mean[self.features :] - coef @ self.mean[: self.features]


def refuse_if_too_wide(
    piece: Any, shape: tuple[int, int], widest_dense: float, numbers_per_entry: float
) -> None:
    """scikit-learn's sweeps over the rows win if the Gram matrix is about as large as they are."""
    rows, features = shape
    if isinstance(piece, Csr):
        entries = int(piece.indptr[-1]) if len(piece.indptr) else 0
        is_narrow = features**2 <= numbers_per_entry * (entries + rows) and entries <= 256 * rows
    else:
        is_narrow = features <= widest_dense
    if not is_narrow or features >= rows or features > MOST_FEATURES:
        raise HandOver(Reason.FASTER_FIT)
