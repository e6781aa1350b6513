"""Native copies of fitted attributes, kept outside the estimator and checked on each call."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._arrays.device import is_on_gpu
from .._config import context
from .._ferrolane import Model, defaults, may_use_gpu
from .._handover import HandOver, Reason

# From this many rows a GPU may beat BLAS with a large model.
_ROWS_FOR_GPU = 1000


@dataclass(frozen=True, slots=True)
class Fitted:
    native: Model
    features: int
    double: bool
    shape: tuple[int, ...]
    """The shape of one row's predictions or distances."""


@dataclass(frozen=True, slots=True)
class _Entry:
    fitted: Fitted
    scalar: object
    """The second attribute, if it is a number. The native model compares arrays itself."""
    keep_watching: object


_entries: dict[int, _Entry] = {}


def cached(
    estimator: object, first: object, second: object, build: Callable[[Any, Any], Fitted]
) -> Fitted:
    """`build(first, second)`, unless these attributes are as they were at the last call."""
    key = id(estimator)
    scalar = np.ndarray if isinstance(second, np.ndarray) and second.ndim else second
    entry = _entries.get(key)
    if (
        entry
        and entry.scalar is scalar
        and entry.fitted.native.matches(first, second, context.get())
    ):
        return entry.fitted
    fitted = build(first, second)
    # An array with no dimensions can change and is not compared, so it is not cached.
    if not isinstance(scalar, np.ndarray):
        forget = _entries.pop
        _entries[key] = _Entry(fitted, scalar, weakref.ref(estimator, lambda _: forget(key, None)))
    return fitted


def declared_rows(X: Any) -> int | None:
    """The number of rows, if X tells it without being read."""
    shape = getattr(X, "shape", (len(X),) if type(X) is list else ())
    return shape[0] if shape else None


def suits_gpu(X: Any) -> bool:
    """Whether the product of X with a large model may run on a GPU."""
    if is_on_gpu(X):
        return True
    settings = context.get()
    is_for_gpu = (declared_rows(X) or 0) >= _ROWS_FOR_GPU or defaults(settings)[0].startswith("gpu")
    return is_for_gpu and may_use_gpu(settings)


def require_floats(attribute: object, dimensions: tuple[int, ...]) -> None:
    if not (
        type(attribute) in (np.ndarray, np.memmap)
        and isinstance(attribute, np.ndarray)
        and attribute.dtype.char in "fd"
    ):
        raise HandOver(Reason.MODEL_TYPE)
    if attribute.ndim not in dimensions or not attribute.size:
        raise HandOver(Reason.MODEL_SHAPE)
