"""Fitting RidgeCV by exact leave-one-out errors, in two passes.

The first makes the Gram matrix. In the basis of its eigenvectors every alpha has a diagonal system,
so the second gives each row's leverage and prediction under many alphas at once. A row's error when
it is left out is its residual over one minus its leverage.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from sklearn import get_config
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.metrics import check_scoring

from .._arrays.csr import Csr
from .._arrays.device import to_host
from .._arrays.inputs import FLOAT32, FLOAT64, Floats, Rows, fill
from .._config import context
from .._ferrolane import DeviceArray, Model, eigenpairs
from .._handover import HandOver, Reason
from . import versions
from .fitting import fit_or_leave_as_it_was
from .gram import MOST_FEATURES, Gram, refuse_if_too_wide
from .linear_fit import checked_targets, refuse_bad_targets, set_intercept, weights_for_fit
from .models import Fitted

# The least penalised eigenvalue must be this share of the greatest, whose rounding it inherits.
_LEAST_EIGENVALUE = 1e-9

# A pass gives each row at most this many numbers, or one for each feature if that is more.
_OUTPUTS = 32

# Sparse rows are turned into this many coordinates at a time.
_COORDINATES_AT_ONCE = 1 << 18


class _Spectrum(NamedTuple):
    gram: Gram
    values: Floats
    vectors: Floats
    """One in each row."""

    def coordinates(self, alphas: Floats) -> Floats:
        """The coefficients in the basis of the vectors: alphas by targets by vectors."""
        return self.gram.correlations @ self.vectors.T / (self.values + alphas[:, None, None])


class _Predicted(RegressorMixin, BaseEstimator):
    """Shows a scorer predictions that are already made."""

    def predict(self, X: Any) -> Any:
        return X

    decision_function = predict


def fit(self: Any, X: Any, y: Any, sample_weight: Any = None) -> Any:
    refuse_bad_targets(self, X, y)
    is_routed = sample_weight is not None and get_config()["enable_metadata_routing"]
    # scikit-learn 1.6 has this older name for `store_cv_results`, and warns of it.
    has_old_option = getattr(self, "store_cv_values", "deprecated") != "deprecated"
    if is_routed or has_old_option or (sparse.issparse(X) and self.gcv_mode == "svd"):
        raise HandOver(Reason.SEARCH_OPTION)
    if self.cv is not None:
        raise HandOver(Reason.GRID_SEARCH)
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
    alphas = given = np.atleast_1d(self.alphas)
    is_list = alphas.ndim == 1 and alphas.size and alphas.dtype.kind in "iuf"
    if not (is_list and alphas.min() > 0 and alphas.max() < np.inf):
        raise HandOver(Reason.PARAMETER)
    refuse_if_too_wide(piece, shape, min(MOST_FEATURES, shape[0] / 2), np.inf)
    y = checked_targets(self, y, shape[0], FLOAT64)
    alphas, weights = alphas.astype(float), weights_for_fit(sample_weight, shape[0], False)
    gram = Gram.of(piece, y, weights).for_fit(self.fit_intercept)
    spectrum = _Spectrum(gram, *eigenpairs(gram.matrix, context.get()))
    if spectrum.values[-1] + alphas.min() < _LEAST_EIGENVALUE * spectrum.values[0]:
        raise HandOver(Reason.RIDGE_RANGE)

    targets, scores, stored = len(gram.target_squares), [], []
    is_per_target = self.alpha_per_target and y.ndim > 1
    for errors in _left_out_errors(self, piece, y, weights, spectrum, alphas):
        results, score = _results_and_score(self, errors, y, weights, is_per_target)
        scores.append(score)
        stored += [results] if self.store_cv_results else []
    best = _first_best(scores)
    by_target = np.broadcast_to(best, targets)
    coordinates = gram.correlations @ spectrum.vectors.T
    coef = coordinates / (spectrum.values + alphas[by_target, None]) @ spectrum.vectors

    # scikit-learn keeps float32 only for input that has a single type, which a frame has not.
    is_single = dtype is FLOAT32 and hasattr(X, "dtype") and versions.RIDGE_CV_KEEPS_FLOAT32
    dtype = FLOAT32 if is_single else FLOAT64
    self.alpha_ = (alphas if versions.RIDGE_CV_CONVERTS_ALPHA else given)[best]
    self.alpha_ = self.alpha_.flat[0] if targets == 1 else self.alpha_
    self.best_score_ = np.array(scores)[best, range(targets)] if is_per_target else scores[best]
    self.coef_, intercept = coef.astype(dtype), gram.intercepts(coef).astype(dtype)
    self.coef_ = self.coef_[0] if targets == 1 else self.coef_
    set_intercept(self, intercept, y.shape[1:])
    if self.store_cv_results:
        self.cv_results_ = np.stack(stored, axis=-1, dtype=dtype)


def _first_best(scores: list[Any]) -> Any:
    """No score beats NaN, and NaN beats none."""
    values = np.array(scores)
    return np.where(np.isnan(values[0]), 0, np.fmax(values, -np.inf).argmax(axis=0))[()]


def _left_out_errors(
    self: Any,
    piece: Any,
    y: NDArray[Any],
    weights: Floats | None,
    spectrum: _Spectrum,
    alphas: Floats,
) -> Iterator[Floats]:
    """For each alpha, each target less its prediction by a fit without its row, shaped as y."""
    gram, targets = spectrum.gram, len(spectrum.gram.target_squares)
    centred = y.reshape(gram.rows, targets) - gram.mean[gram.features :]
    at_once = max(1, max(_OUTPUTS, gram.features) // (1 + targets))
    for some in np.split(alphas, range(at_once, len(alphas), at_once)):
        coordinates = spectrum.coordinates(some).reshape(-1, gram.features)
        factors = np.concatenate([1 / (spectrum.values + some[:, None]), coordinates])
        sums = _sums(self, piece, spectrum, factors, len(some))
        predictions = sums[:, len(some) :].reshape(gram.rows, len(some), targets)
        for place in range(len(some)):
            leverage = sums[:, place] + bool(self.fit_intercept) / gram.weight
            rest = 1 - (leverage if weights is None else weights * leverage)
            yield ((centred - predictions[:, place]) / rest[:, None]).reshape(y.shape)


def _sums(self: Any, piece: Any, spectrum: _Spectrum, factors: Floats, leverages: int) -> Floats:
    """What `Model.leave_one_out` gives for the rows, on the host."""
    (gram, _, vectors), mean = spectrum, spectrum.gram.mean[: spectrum.gram.features]
    if not isinstance(piece, Csr):
        native = Model.leave_one_out(vectors, mean, factors, leverages)
        rows = Rows((piece,), gram.rows, FLOAT64, piece if type(piece) is DeviceArray else None)
        fitted = Fitted(native, gram.features, True, (len(factors),))
        scores = fill(self, fitted, rows, fitted.shape, FLOAT64, True, is_final=False)
        return np.asarray(to_host(scores))
    sums, height = np.empty((gram.rows, len(factors))), max(64, _COORDINATES_AT_ONCE // len(mean))
    by_feature, at_mean = np.ascontiguousarray(vectors.T), vectors @ mean
    for first in range(0, gram.rows, height):
        out, z = sums[first : first + height], piece.in_scipy[first : first + height] @ by_feature
        z -= at_mean
        out[:, leverages:] = z @ factors[leverages:].T
        out[:, :leverages] = np.square(z, out=z) @ factors[:leverages].T
    return sums


def _results_and_score(
    self: Any, errors: Floats, y: NDArray[Any], weights: Floats | None, is_per_target: bool
) -> tuple[Floats, Any]:
    """What `cv_results_` has for one alpha, and its score."""
    if self.scoring is None:
        squares = errors**2 if weights is None else (errors.T**2 * weights).T
        return squares, -squares.mean(axis=0 if is_per_target else None)
    scorer, predictions = check_scoring(self, self.scoring), y - errors
    routed = {} if weights is None else {"sample_weight": weights}
    if not is_per_target:
        return predictions, scorer(_Predicted(), predictions, y, **routed)
    columns = zip(predictions.T, y.T, strict=True)
    return predictions, np.array([scorer(_Predicted(), *each, **routed) for each in columns])
