"""Fitting LassoCV and ElasticNetCV. A fold's path and its errors both follow from Gram matrices."""

from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn import get_config
from sklearn.model_selection import check_cv
from sklearn.utils import column_or_1d

from .._arrays.csr import Csr
from .._arrays.device import to_host
from .._arrays.inputs import FLOAT32, FLOAT64, Floats, result_type
from .._config import context
from .._ferrolane import check_sparse
from .._handover import HandOver, Reason
from . import versions
from .elastic_net import (
    descend,
    descent_weights,
    numbers_per_entry,
    refuse_what_is_not_covered,
    set_attributes,
)
from .fitting import fit_or_leave_as_it_was
from .folds import Fold, Samples, summarise
from .gram import MOST_FEATURES, Gram, refuse_if_too_wide
from .linear_fit import checked_targets

# A squared error under this share of its terms has lost too many digits, and comes from the rows.
_LEAST_ERROR = 1e-8

# Those rows are read this many values at a time.
_VALUES_AT_ONCE = 1 << 22


def fit(self: Any, X: Any, y: Any, sample_weight: Any = None) -> Any:
    refuse_what_is_not_covered(self, X, y)
    is_routed = sample_weight is not None and get_config()["enable_metadata_routing"]
    if is_routed or self.verbose or versions.alphas_of(self) is None:
        raise HandOver(Reason.SEARCH_OPTION)
    fit_or_leave_as_it_was(self, X, _fit, y, sample_weight, X)
    return self


def _fit(
    self: Any,
    piece: Any,
    shape: tuple[int, int],
    dtype: np.dtype[Any],
    y: Any,
    sample_weight: Any,
    X: Any,
) -> None:
    refuse_if_too_wide(piece, shape, MOST_FEATURES, numbers_per_entry(self))
    y, weights = checked_targets(self, y, shape[0], dtype), descent_weights(sample_weight, shape[0])
    l1_ratios, alphas = np.atleast_1d(getattr(self, "l1_ratio", 1)), versions.alphas_of(self)
    if y.shape[1:] not in ((), (1,)) or not _are_valid(l1_ratios, alphas):
        raise HandOver(Reason.PARAMETER)
    # The draws would come in another order, and a rising grid would be walked the other way.
    shares_draws = len(l1_ratios) > 1 and isinstance(self.random_state, np.random.RandomState)
    if (shares_draws and self.selection == "random") or self.eps > 1:
        raise HandOver(Reason.SEARCH_OPTION)
    if not np.all(alphas):
        raise HandOver(Reason.DESCENT_OPTION)
    if isinstance(piece, Csr):
        check_sparse(piece, context.get())
    y = y if y.ndim == 1 else column_or_1d(y, warn=True)
    samples, cv = Samples(piece, shape, dtype is FLOAT64, y, weights), check_cv(self.cv)
    # scikit-learn's own splitters only count the rows.
    counts_rows = type(cv).__module__.startswith("sklearn.")
    whole, folds = summarise(samples, cv, np.empty((shape[0], 0)) if counts_rows else _as_array(X))
    whole, dtype = whole.for_fit(self.fit_intercept), result_type(X, dtype)

    grids = np.array([_grid(self, whole, alphas, l1_ratio) for l1_ratio in l1_ratios])
    paths = list(zip(grids, l1_ratios, strict=True))
    by_fold = [[_errors(self, samples, fold, *path) for path in paths] for fold in folds]
    if not by_fold:
        raise HandOver(Reason.PARAMETER)
    errors = np.moveaxis(np.array(by_fold), 0, -1)
    ratio, place = np.unravel_index(errors.mean(axis=2).argmin(), grids.shape)

    self.mse_path_ = errors.squeeze().astype(dtype if y.dtype == FLOAT32 else FLOAT64)
    self.alphas_ = grids if isinstance(alphas, Integral) and len(grids) > 1 else grids[0]
    self.alpha_ = grids[ratio, place]
    if hasattr(self, "l1_ratio"):
        self.l1_ratio_ = l1_ratios[ratio]
    last = descend(self, whole, 0, np.zeros(shape[1]), [self.alpha_], l1_ratios[ratio])
    set_attributes(self, whole, list(last), dtype, ())


def _are_valid(l1_ratios: NDArray[Any], alphas: Any) -> bool:
    def is_list_within(values: NDArray[Any], most: float) -> bool:
        is_list = values.ndim == 1 and values.size > 0 and values.dtype.kind in "iuf"
        return is_list and bool(values.min() >= 0 and float(values.max()) <= most)

    if not is_list_within(l1_ratios, 1):
        return False
    is_count = isinstance(alphas, Integral)
    return bool(l1_ratios.all()) if is_count else is_list_within(np.asarray(alphas), 1e300)


def _as_array(X: Any) -> Any:
    return X if hasattr(X, "tocsr") else np.asarray(to_host(X))


def _grid(self: Any, whole: Gram, alphas: Any, l1_ratio: float) -> NDArray[Any]:
    """The alphas, falling. A made grid starts at the least for which every coefficient is 0."""
    if not isinstance(alphas, Integral):
        return np.sort(alphas)[::-1]
    is_one_sided = self.positive and versions.POSITIVE_CHANGES_GRID
    strongest = (whole.correlations if is_one_sided else abs(whole.correlations)).max()
    greatest, least = strongest / (whole.weight * l1_ratio), np.finfo(float).resolution
    if greatest <= least:
        return np.full(int(alphas), least)
    return np.geomspace(greatest, greatest * self.eps, int(alphas))


def _errors(self: Any, samples: Samples, fold: Fold, alphas: Floats, l1_ratio: float) -> Floats:
    """The mean squared error on the fold's test rows, for each alpha."""
    train, test = fold.train.for_fit(self.fit_intercept), fold.test
    path = descend(self, train, 0, np.zeros(train.features), alphas, l1_ratio)
    coef = np.array([solution.coef for solution in path])
    squares = test.target_squares + np.einsum("ij,ij->i", coef @ test.matrix, coef)
    squares -= 2 * coef @ test.correlations[0]
    gap = test.mean - train.mean
    errors: Floats = squares / test.weight + (gap[-1] - coef @ gap[:-1]) ** 2
    terms = test.target_squares + (abs(coef) @ np.sqrt(abs(test.matrix.diagonal()))) ** 2
    if (is_lost := errors < _LEAST_ERROR * terms / test.weight).any():
        errors[is_lost] = _errors_of_rows(samples, fold, coef[is_lost], train) / test.weight
    return errors


def _errors_of_rows(samples: Samples, fold: Fold, coef: Floats, train: Gram) -> Floats:
    rows, total = np.arange(samples.shape[0])[fold.test_rows], np.zeros(len(coef))
    height = max(1, _VALUES_AT_ONCE // max(coef.shape))
    for some in np.split(rows, range(height, len(rows), height)):
        x = samples.take(some)
        predicted = (x.in_scipy if isinstance(x, Csr) else x) @ coef.T + train.intercepts(coef)
        weights = np.ones(len(some)) if samples.weights is None else samples.weights[some]
        total += weights @ (samples.y[some, None] - predicted) ** 2
    return total
