"""Predict, transform and score for KMeans."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from .. import _compat
from .._arrays.csr import Csr
from .._arrays.device import to_host
from .._arrays.inputs import (
    FITS_FLOAT32,
    FLOAT32,
    FLOAT64,
    Rows,
    as_rows,
    fill,
    finite_or_handed_over,
    map_sparse,
    raise_unless_assume_finite,
    read,
    read_sparse,
)
from .._config import context
from .._ferrolane import Model, NotFinite
from .._handover import HandOver, Reason
from .fitting import checked_weights, in_float64
from .models import Fitted, Stage, cached, require_floats

_LABEL = np.dtype(np.int32)
_FLOATS = [np.float64, np.float32]


def _build(centers: Any, _: None) -> Fitted:
    require_floats(centers, (2,))
    try:
        native = Model.kmeans(centers)
    except ValueError:
        is_finite = np.isfinite(centers).all()
        reason = Reason.TOO_MANY_CENTERS if is_finite else Reason.CENTERS_NOT_FINITE
        raise HandOver(reason) from None
    return Fitted(native, centers.shape[1], centers.dtype.char == "d", centers.shape[:1])


def _prepare(self: Any, X: Any) -> tuple[Fitted, NDArray[Any] | Rows | Csr, bool]:
    fitted = cached(self, getattr(self, "cluster_centers_", None), None, _build)
    is_sparse = type(X) is not np.ndarray and sparse.issparse(X)
    features = fitted.features
    rows = read_sparse(self, X, features) if is_sparse else read(self, X, features, _FLOATS)
    return fitted, rows, fitted.double or rows.dtype.char not in FITS_FLOAT32


def predict_stage(self: Any, dtype: np.dtype[Any]) -> list[Stage]:
    fitted = cached(self, getattr(self, "cluster_centers_", None), None, _build)
    double = fitted.double or dtype.char not in FITS_FLOAT32
    return [Stage(fitted.native, fitted.features, double, (), _LABEL)]


def predict(self: Any, X: Any) -> Any:
    fitted, rows, double = _prepare(self, X)
    if isinstance(rows, Csr):
        return map_sparse(self, fitted, rows, (), double)
    return fill(self, fitted, rows, (), _LABEL, double)


def transform(self: Any, X: Any) -> Any:
    fitted, rows, double = _prepare(self, X)
    # scikit-learn converts every other type to float64.
    double = double or rows.dtype.char != "f"
    if isinstance(rows, Csr):
        return map_sparse(self, fitted, rows, fitted.shape, double, True)
    return fill(self, fitted, rows, fitted.shape, FLOAT64 if double else FLOAT32, double, True)


def score(self: Any, X: Any, y: Any = None, sample_weight: Any = None) -> float:
    if sample_weight is not None and _compat.check_sample_weight is None:
        raise HandOver(Reason.HOOK)
    fitted, given, double = _prepare(self, X)
    if isinstance(given, Csr):
        weights = in_float64(checked_weights(to_host(sample_weight), given.shape[0], FLOAT64))
        with finite_or_handed_over(self, given.dtype):
            return fitted.native.score_sparse(given, weights, context.get())
    rows = as_rows(given)
    if sample_weight is not None:
        sample_weight = in_float64(checked_weights(to_host(sample_weight), rows.length, FLOAT64))
    scores = []
    for piece, run in rows.runs():
        weights = None if sample_weight is None else sample_weight[run]
        try:
            scores.append(fitted.native.score(piece, weights, double, context.get(), False))
        except NotFinite as error:
            raise_unless_assume_finite(error, self, rows.dtype)
            scores.append(fitted.native.score(piece, weights, double, context.get(), True))
    return math.fsum(scores)
