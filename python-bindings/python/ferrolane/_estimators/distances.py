"""What the calls on distances between rows share: their metrics, and the form of their input."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from .._arrays.inputs import FITS_FLOAT32, FLOAT32, FLOAT64, raise_unless_assume_finite
from .._config import context
from .._ferrolane import NotFinite, find_not_finite
from .._handover import HandOver, Reason


def is_cosine(metric: object, parameters: object = None) -> bool:
    """Whether `metric` is the cosine distance, or else the Euclidean. Any other is handed over."""
    if not isinstance(metric, str) or metric not in ("euclidean", "l2", "cosine") or parameters:
        raise HandOver(Reason.METRIC)
    return metric == "cosine"


def refuse_sparse(*matrices: object) -> None:
    if any(type(X) is not np.ndarray and sparse.issparse(X) for X in matrices):
        raise HandOver(Reason.SPARSE)


def packed(X: NDArray[Any]) -> NDArray[Any]:
    """X as gapless rows of the least float type that holds it. It is copied only if it must be."""
    dtype = FLOAT32 if X.dtype.char in FITS_FLOAT32 else FLOAT64
    is_packed = X.dtype == dtype and X.flags.c_contiguous and X.flags.aligned
    return X if is_packed else np.array(X, dtype, order="C")


def finite(rows: NDArray[Any], estimator: Any = None) -> NDArray[Any]:
    """`rows`, unless they have NaN or infinity. Under `assume_finite` such rows are handed over."""
    has_nan, has_infinity = find_not_finite(rows, context.get())
    if has_nan or has_infinity:
        raise_unless_assume_finite(NotFinite(has_nan), estimator, rows.dtype)
        raise HandOver(Reason.NOT_FINITE)
    return rows
