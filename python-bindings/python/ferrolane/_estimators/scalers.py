"""StandardScaler, MinMaxScaler and MaxAbsScaler.

A fit is one native pass for each column's statistics. The attributes are derived from those in
NumPy, by scikit-learn's formulas and in its types, so that they have the same bits.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from .. import _compat
from .._arrays.csr import Csr, as_csr
from .._arrays.device import is_on_gpu, to_host
from .._arrays.inputs import (
    FLOAT64,
    Rows,
    fill,
    float_type,
    read,
    read_for_fit,
    read_results,
    read_sparse,
    require_finite,
    result_type,
)
from .._ferrolane import Model
from .._handover import HandOver, Reason
from . import sparse_scaling
from .fitting import all_or_nothing, checked_weights, in_float64, refuse_if_hooks_are_missing
from .models import Stage, require_floats
from .reductions import Extremes, Moments

_FLOATS = [np.float64, np.float32, np.float16]


class Batch(NamedTuple):
    """The rows that a summary is of."""

    rows: int
    dtype: np.dtype[Any]
    is_weighted: bool


Update = Callable[[Any, Any, Batch], None]
"""Given a scaler, a summary and its batch, adds the batch to the scaler's fit."""


# `_registry._scaler` finds these functions as "<method>_<kind>" and "stage_<kind>".
def fit_standard(self: Any, X: Any, y: Any = None, sample_weight: Any = None) -> Any:
    return _fit(self, X, Moments, update_standard, sample_weight, starts_afresh=True)


def partial_fit_standard(self: Any, X: Any, y: Any = None, sample_weight: Any = None) -> Any:
    return _fit(self, X, Moments, update_standard, sample_weight)


def fit_min_max(self: Any, X: Any, y: Any = None) -> Any:
    return _fit(self, X, Extremes, update_min_max, starts_afresh=True)


def partial_fit_min_max(self: Any, X: Any, y: Any = None) -> Any:
    return _fit(self, X, Extremes, update_min_max)


def fit_max_abs(self: Any, X: Any, y: Any = None) -> Any:
    return _fit(self, X, Extremes, update_max_abs, starts_afresh=True)


def partial_fit_max_abs(self: Any, X: Any, y: Any = None) -> Any:
    return _fit(self, X, Extremes, update_max_abs)


def _fit(
    self: Any,
    X: Any,
    kind: type[Moments] | type[Extremes],
    update: Update,
    sample_weight: Any = None,
    starts_afresh: bool = False,
) -> Any:
    refuse_if_hooks_are_missing()
    _refuse_early(self, X)
    if hasattr(self, "_skl_callbacks"):
        raise HandOver(Reason.CALLBACKS)

    def fit(self: Any) -> None:
        if starts_afresh:
            self._reset()
        is_first = not hasattr(self, "n_samples_seen_")
        piece, (rows, _), given = read_for_fit(self, X, _FLOATS, is_first, allow_nan=True)
        dtype = scaled_type(X, given)
        weights = _weights(sample_weight, rows, dtype)
        if isinstance(piece, Csr):
            summary = sparse_scaling.summarise(kind, piece, weights)
        elif not (summary := kind.of(piece, weights)).is_finite:
            require_finite(piece, self, dtype, allow_nan=True)
        update(self, summary, Batch(rows, dtype, sample_weight is not None))

    # scikit-learn checks the parameters only in a scaler's first fit, and tells that by this name.
    fit.__name__ = "partial_fit"
    all_or_nothing(self, fit)
    return self


def _refuse_early(self: Any, X: Any) -> None:
    """Hand over before X is checked, since scikit-learn would repeat the check's warnings."""
    if isinstance(X, np.ndarray) and X.dtype.char == "e":
        raise HandOver(Reason.HALF)
    if not (getattr(self, "with_mean", True) or getattr(self, "with_std", True)):
        raise HandOver(Reason.NO_SCALING)
    if type(X) is not np.ndarray and sparse.issparse(X):
        sparse_scaling.refuse_what_is_not_covered(self, X)


def scaled_type(X: Any, given: np.dtype[Any]) -> np.dtype[Any]:
    """The type of the results. scikit-learn would keep float16, and compute in it."""
    if given.char == "e" and not is_on_gpu(X):
        raise HandOver(Reason.HALF)
    return result_type(X, given)


def _weights(sample_weight: Any, rows: int, dtype: np.dtype[Any]) -> NDArray[np.float64] | None:
    weights = checked_weights(to_host(sample_weight), rows, dtype)
    if weights is not None and weights.min() < 0:
        raise HandOver(Reason.NEGATIVE_WEIGHT)
    return in_float64(weights)


def _require_statistics(summary: Moments | Extremes) -> None:
    if not (summary.is_finite and summary.has_every_column()):
        raise HandOver(Reason.NO_STATISTIC)


def update_standard(self: Any, moments: Moments, batch: Batch) -> None:
    _refuse_early(self, None)
    had_integers = np.asarray(getattr(self, "n_samples_seen_", 0)).dtype.kind == "i"
    if hasattr(self, "scale_"):
        features = len(moments.state)
        variance = _per_feature(self.var_, features) if self.with_std else 0.0
        before = Moments.given(self.n_samples_seen_, _per_feature(self.mean_, features), variance)
        moments = before.merged(moments)
    _require_statistics(moments)
    counts, self.mean_ = moments.weight, moments.mean
    self.n_samples_seen_ = counts[0] if counts.min() == counts.max() else counts
    if _compat.VERSION < (1, 8) and had_integers and not batch.is_weighted:
        self.n_samples_seen_ = self.n_samples_seen_.astype(np.int64)
    self.var_ = self.scale_ = None
    if self.with_std:
        self.var_, error = moments.variance, counts * np.finfo(np.float64).eps
        # This bounds what rounding can make of a constant column's variance.
        is_constant = self.var_ <= error * self.var_ + (error * self.mean_) ** 2
        self.scale_ = np.where(is_constant, 1.0, np.sqrt(self.var_))


def update_min_max(self: Any, extremes: Extremes, batch: Batch) -> None:
    rows, dtype, _ = batch
    if self.feature_range[0] >= self.feature_range[1]:
        raise HandOver(Reason.PARAMETER)
    _require_statistics(extremes)
    low, high = self.feature_range[:2]
    if _compat.VERSION >= (1, 8):
        low, high = np.asarray(low, dtype), np.asarray(high, dtype)
    least, greatest = extremes.min.astype(dtype), extremes.max.astype(dtype)
    if hasattr(self, "n_samples_seen_"):
        least, greatest = np.minimum(self.data_min_, least), np.maximum(self.data_max_, greatest)
    self.n_samples_seen_ = getattr(self, "n_samples_seen_", 0) + rows
    self.data_min_, self.data_max_, self.data_range_ = least, greatest, greatest - least
    self.scale_ = (high - low) / _unless_negligible(self.data_range_)
    self.min_ = low - least * self.scale_


def update_max_abs(self: Any, extremes: Extremes, batch: Batch) -> None:
    rows, dtype, _ = batch
    _require_statistics(extremes)
    greatest = np.maximum(abs(extremes.min), abs(extremes.max)).astype(dtype)
    if hasattr(self, "n_samples_seen_"):
        greatest = np.maximum(self.max_abs_, greatest)
    self.n_samples_seen_ = getattr(self, "n_samples_seen_", 0) + rows
    self.max_abs_, self.scale_ = greatest, _unless_negligible(greatest)


def _unless_negligible(sizes: NDArray[Any]) -> NDArray[Any]:
    return np.where(sizes < 10 * np.finfo(sizes.dtype).eps, sizes.dtype.type(1), sizes)


def _per_feature(attribute: Any, features: int | None = None) -> NDArray[Any]:
    require_floats(attribute, (1,))
    if features is not None and features != len(attribute):
        raise HandOver(Reason.MODEL_SHAPE)
    checked: NDArray[Any] = attribute
    return checked


class _Scaling(NamedTuple):
    """`(X - shift) / scale` if it `divides`, and otherwise `X * scale + shift`."""

    shift: Any
    scale: Any
    """One of the two may be None."""
    divides: bool
    clip: tuple[float, float] | None = None
    rounds_first: bool = False
    """Whether the shift and the scale are rounded to the type of the results."""

    @property
    def features(self) -> int:
        return len(self.scale if self.shift is None else self.shift)

    def stage(self, dtype: np.dtype[Any]) -> Stage:
        (shift, scale, divides, clip, rounds_first), features = self, self.features
        # These leave every number as it is, even a negative zero.
        shift = np.full(features, 0.0 if divides else -0.0) if shift is None else shift
        scale = np.ones(features) if scale is None else scale
        if len(scale) != features:
            raise HandOver(Reason.MODEL_SHAPE)
        if rounds_first and dtype is not FLOAT64:
            shift, scale = shift.astype(dtype, copy=False), scale.astype(dtype, copy=False)
        native = Model.rescale(divides, shift, scale, clip, dtype is FLOAT64)
        return Stage(native, features, dtype is FLOAT64, (features,), dtype)

    def inverse(self) -> "_Scaling":
        return self._replace(divides=not self.divides, clip=None)


def _standard(self: Any) -> _Scaling:
    if not (self.with_mean or self.with_std):
        raise HandOver(Reason.NO_SCALING)
    mean = _per_feature(getattr(self, "mean_", None)) if self.with_mean else None
    scale = _per_feature(getattr(self, "scale_", None)) if self.with_std else None
    return _Scaling(mean, scale, True, None, _compat.VERSION >= (1, 8))


def _min_max(self: Any) -> _Scaling:
    shift, scale = (_per_feature(getattr(self, name, None)) for name in ("min_", "scale_"))
    clip = (self.feature_range[0], self.feature_range[1]) if self.clip else None
    return _Scaling(shift, scale, False, clip)


def _max_abs(self: Any) -> _Scaling:
    clip = (-1.0, 1.0) if getattr(self, "clip", False) else None
    return _Scaling(None, _per_feature(getattr(self, "scale_", None)), True, clip)


def transform_standard(self: Any, X: Any, copy: Any = None) -> Any:
    return _rescale(self, X, _standard(self), False, copy)


def inverse_transform_standard(self: Any, X: Any, copy: Any = None) -> Any:
    return _rescale(self, X, _standard(self).inverse(), True, copy)


def transform_min_max(self: Any, X: Any) -> Any:
    return _rescale(self, X, _min_max(self), False)


def inverse_transform_min_max(self: Any, X: Any) -> Any:
    return _rescale(self, X, _min_max(self).inverse(), True)


def transform_max_abs(self: Any, X: Any) -> Any:
    return _rescale(self, X, _max_abs(self), False)


def inverse_transform_max_abs(self: Any, X: Any) -> Any:
    return _rescale(self, X, _max_abs(self).inverse(), True)


def _stages(scaling: Callable[[Any], _Scaling], self: Any, dtype: np.dtype[Any]) -> list[Stage]:
    refuse_in_place(None, self.copy)
    return [scaling(self).stage(float_type(dtype))]


stage_standard, stage_min_max = partial(_stages, _standard), partial(_stages, _min_max)
stage_max_abs = partial(_stages, _max_abs)


def _rescale(self: Any, X: Any, scaling: _Scaling, is_inverse: bool, copy: Any = None) -> Any:
    _refuse_early(self, X)
    refuse_in_place(X, self.copy if copy is None else copy)
    (_, scale, divides, clip, _), features = scaling, scaling.features
    if type(X) is not np.ndarray and sparse.issparse(X):
        csr = as_csr(X) if is_inverse else read_sparse(self, X, features)
        if csr.shape[1] != features:
            raise HandOver(Reason.MODEL_SHAPE)
        # For sparse input scikit-learn multiplies by the reciprocal, and clips each entry.
        result = sparse_scaling.scaled(X, csr, 1 / scale if divides else scale)
        if clip:
            np.clip(result.data, *clip, out=result.data)
        return result
    rows: NDArray[Any] | Rows
    if is_inverse:
        rows = read_results(X, features, _FLOATS)
    else:
        rows = read(self, X, features, _FLOATS, allow_nan=True)
    return map_rows(None if is_inverse else self, scaling.stage(scaled_type(X, rows.dtype)), rows)


def refuse_in_place(X: Any, copy: Any) -> None:
    """A device array is never overwritten, which scikit-learn's `copy=False` allows."""
    if not (copy or is_on_gpu(X)):
        raise HandOver(Reason.IN_PLACE)


def map_rows(self: Any, stage: Stage, rows: Any) -> Any:
    return fill(self, stage, rows, stage.shape, stage.dtype, stage.double, keeps_order=True)
