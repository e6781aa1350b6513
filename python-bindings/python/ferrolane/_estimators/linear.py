"""Prediction for linear models."""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from .._arrays.csr import read_transpose
from .._arrays.device import is_on_gpu, to_host
from .._arrays.inputs import (
    FITS_FLOAT32,
    FLOAT32,
    FLOAT64,
    fill,
    map_sparse,
    read,
    read_sparse,
    run_stage,
)
from .._config import context
from .._ferrolane import Model, NotFinite, multiply_by_column
from .._handover import HandOver, Reason
from .models import Fitted, Stage, cached, declared_rows, require_floats, suits_gpu

# Coefficients of this size no longer stay in a core's second-level cache.
_LARGE_BYTES = 512 << 10

# With those, the CPU wins only for fewer targets than this, and with this many rows for each.
_MANY_TARGETS = 32
_ROWS_PER_TARGET = 4

# Sparse input repays reading those if it has this many entries for each feature.
_ENTRIES_PER_FEATURE = 4

# With more targets than this, a product repays converting a CSC matrix to CSR.
_TARGETS_BY_COLUMN = 16

_LABEL = np.dtype(np.int32)


def build(coef: Any, intercept: Any) -> Fitted:
    require_floats(coef, (1, 2))
    by_target = np.atleast_2d(coef)
    if not isinstance(intercept, np.ndarray | np.generic | float | int):
        raise HandOver(Reason.MODEL_TYPE)
    dtype = np.result_type(coef, intercept)
    if dtype.char not in "fd":
        raise HandOver(Reason.MODEL_TYPE)
    if np.shape(intercept) not in ((), (1,), by_target.shape[:1]):
        raise HandOver(Reason.MODEL_SHAPE)
    sources: list[Any] = [coef, intercept] if np.ndim(intercept) else [coef]
    native = Model.linear(
        by_target, np.broadcast_to(np.asarray(intercept, dtype), len(by_target)), sources
    )
    return Fitted(native, coef.shape[-1], dtype.char == "d", coef.shape[:-1])


def _is_faster_in_blas(coef: NDArray[Any], X: Any) -> bool:
    """Whether a product with a large `coef` is better left to scikit-learn.

    A native call reads all of `coef` twice to follow edits, and then once for every few rows.
    """
    if sparse.issparse(X):
        return bool(X.nnz < _ENTRIES_PER_FEATURE * coef.shape[-1])
    if is_on_gpu(X) or (rows := declared_rows(X)) is None:
        return False
    targets = len(np.atleast_2d(coef))
    return (targets >= _MANY_TARGETS or rows < _ROWS_PER_TARGET * targets) and not suits_gpu(X)


def predict(self: Any, X: Any) -> Any:
    return apply(self, X, getattr(self, "coef_", None), getattr(self, "intercept_", None))


def predict_mean(self: Any, X: Any, return_std: Any = False) -> Any:
    if return_std:
        raise HandOver(Reason.RETURN_STD)
    return predict(self, X)


def apply(self: Any, X: Any, coef: Any, intercept: Any, link: str | None = None) -> Any:
    """`X @ coef.T + intercept`, for an estimator with those attributes.

    A classifier has a `link`: `scores`, or the name of a native step that follows them.
    """
    if type(coef) is np.ndarray and coef.nbytes >= _LARGE_BYTES and _is_faster_in_blas(coef, X):
        raise HandOver(Reason.LARGE_MODEL)
    fitted = cached(self, coef, intercept, build)
    if type(X) is not np.ndarray and sparse.issparse(X):
        stage = _stage(fitted, X.dtype, link)
        if link in (None, "scores"):
            return _apply_sparse(self, X, stage, coef, intercept)
        csr = read_sparse(self, X, stage.features)
        return map_sparse(self, stage, csr, stage.shape, stage.double)
    rows = read(self, X, fitted.features, "numeric")
    if link is None:
        # Making a stage would take a tenth of a one-row call.
        double = fitted.double or rows.dtype.char not in FITS_FLOAT32
        return fill(self, fitted, rows, fitted.shape, FLOAT64 if double else FLOAT32, double)
    return run_stage(self, _stage(fitted, rows.dtype, link), rows)


def _stage(fitted: Fitted, dtype: np.dtype[Any], link: str | None) -> Stage:
    native, shape, scores = fitted.native, fitted.shape, math.prod(fitted.shape)
    double = fitted.double or dtype.char not in FITS_FLOAT32
    dtype = _LABEL if link == "label" else FLOAT64 if double else FLOAT32
    if link == "scores":
        shape = shape if scores > 1 else ()
    elif link is not None:
        native, shape = native.with_link(link), () if link == "label" else (max(scores, 2),)
    return Stage(native, fitted.features, double, shape, dtype)


def stage_of(
    self: Any, dtype: np.dtype[Any], coef: Any, intercept: Any, link: str | None = None
) -> Stage:
    """What `apply` does to rows of a type."""
    if type(coef) is np.ndarray and coef.nbytes >= _LARGE_BYTES:
        raise HandOver(Reason.LARGE_MODEL)
    return _stage(cached(self, coef, intercept, build), dtype, link)


def predict_stage(self: Any, dtype: np.dtype[Any], link: str | None = None) -> list[Stage]:
    coef, intercept = getattr(self, "coef_", None), getattr(self, "intercept_", None)
    return [stage_of(self, dtype, coef, intercept, link)]


def _apply_sparse(self: Any, X: Any, fitted: Stage, coef: Any, intercept: Any) -> Any:
    double = fitted.double
    suits_columns = X.format == "csc" and math.prod(fitted.shape) <= _TARGETS_BY_COLUMN
    if suits_columns and X.shape[1] == fitted.features:
        transposed, by_feature = read_transpose(self, X), coef.T.astype(np.float64).ravel()
        # Bad input goes on to the conversion, whose errors speak of the matrix as it was given.
        with suppress(ValueError, NotFinite):
            product = multiply_by_column(transposed, by_feature, context.get())
            results = product.reshape(-1, *fitted.shape) + intercept
            return results.astype(FLOAT64 if double else FLOAT32, copy=False)
    return map_sparse(self, fitted, read_sparse(self, X, fitted.features), fitted.shape, double)


class Predicted:
    """Stands in for an estimator whose predictions are already made."""

    def predict(self, X: Any) -> Any:
        return X


def score_on_gpu(self: Any, stock: Callable[..., Any], /, X: Any, *args: Any, **kwargs: Any) -> Any:
    """scikit-learn's score, which calls `predict` but cannot read arrays on the GPU."""
    on_host = {name: to_host(value) for name, value in kwargs.items()}
    return stock(Predicted(), to_host(self.predict(X)), *map(to_host, args), **on_host)
