"""Normalizer, and the function `normalize`."""

from typing import Any

import numpy as np
from scipy import sparse

from .._arrays.csr import as_csr, read_csr
from .._arrays.inputs import (
    FLOAT64,
    Rows,
    float_type,
    read_any_width,
    read_array,
    read_for_fit,
    require_finite,
)
from .._ferrolane import Model
from .._handover import HandOver, Reason
from . import sparse_scaling
from .fitting import all_or_nothing
from .models import Stage
from .scalers import map_rows, refuse_in_place, scaled_type


def call_on_host(self: Any, stock: object, /, X: Any, y: Any = None) -> Any:
    """Check X and record its features. There is nothing to learn."""

    def check(self: Any) -> None:
        piece, _, dtype = read_for_fit(self, X, "numeric")
        require_finite(piece, self, dtype, allow_nan=False)

    all_or_nothing(self, check)
    return self


def transform(self: Any, X: Any, copy: Any = None) -> Any:
    _refuse_early(X, self.norm, self.copy if copy is None else copy)
    if type(X) is not np.ndarray and sparse.issparse(X):
        return sparse_scaling.scaled(X, read_csr(self, X), self.norm)
    return _normalize(self, self.norm, *read_any_width(self, X, "numeric"))


def normalize(
    X: Any, norm: Any = "l2", *, axis: Any = 1, copy: Any = True, return_norm: Any = False
) -> Any:
    _refuse_early(X, norm, copy)
    is_array_like = not np.isscalar(X) and (hasattr(X, "__len__") or hasattr(X, "shape"))
    if not is_array_like or (type(axis), type(copy), type(return_norm)) != (int, bool, bool):
        raise HandOver(Reason.PARAMETER)
    if axis != 1 or return_norm:
        raise HandOver(Reason.NORM_OPTION)
    if sparse.issparse(X):
        return sparse_scaling.scaled(X, as_csr(X, "the normalize function"), norm)
    floats = [np.float64, np.float32, np.float16]
    rows, features = read_array(X, floats, accept_sparse=True, estimator="the normalize function")
    return _normalize(None, norm, rows, features)


def _refuse_early(X: Any, norm: Any, copy: Any) -> None:
    """Hand over before X is checked, since scikit-learn would repeat the check's warnings."""
    if not isinstance(norm, str) or norm not in ("l1", "l2", "max"):
        raise HandOver(Reason.PARAMETER)
    if isinstance(X, np.ndarray) and X.dtype.char == "e":
        raise HandOver(Reason.HALF)
    refuse_in_place(X, copy)
    if type(X) is not np.ndarray and sparse.issparse(X):
        sparse_scaling.refuse_what_is_not_covered(None, X)


def _normalize(estimator: Any, norm: str, rows: Rows, features: int) -> Any:
    return map_rows(estimator, _stage(norm, features, scaled_type(rows.on_gpu, rows.dtype)), rows)


def _stage(norm: str, features: int, dtype: np.dtype[Any]) -> Stage:
    native = Model.normalize(norm, features, dtype is FLOAT64)
    return Stage(native, features, dtype is FLOAT64, (features,), dtype)


def stage(self: Any, dtype: np.dtype[Any]) -> list[Stage]:
    _refuse_early(None, self.norm, self.copy)
    if not hasattr(self, "n_features_in_"):
        raise HandOver(Reason.MODEL_SHAPE)
    return [_stage(self.norm, self.n_features_in_, float_type(dtype))]
