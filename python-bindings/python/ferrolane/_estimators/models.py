"""Native copies of fitted attributes, kept outside the estimator and checked on each call."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from .._arrays.device import is_on_gpu
from .._config import context
from .._ferrolane import Model, defaults, may_use_gpu
from .._handover import HandOver, Reason
from .watching import watch

# From this many rows a GPU may beat BLAS with a large model.
_ROWS_FOR_GPU = 1000

_ARRAYS = np.ndarray, np.memmap


@dataclass(frozen=True, slots=True)
class Fitted:
    native: Model
    features: int
    double: bool
    shape: tuple[int, ...]
    """The shape of one row's predictions or distances."""


class Stage(NamedTuple):
    """What one method does to rows of one type, in the form that a pipeline can chain."""

    native: Model
    features: int
    double: bool
    """Whether it computes in float64."""
    shape: tuple[int, ...]
    """The shape of one row's native results."""
    dtype: np.dtype[Any]
    """Their type."""
    finish: Callable[[Any], Any] | None = None
    """Makes the method's results from those, on the host. Only a last stage has one."""


@dataclass(frozen=True, slots=True)
class _Entry:
    fitted: Fitted
    scalar: object
    """The second attribute, if it is a number. The native model compares arrays itself."""
    estimator_ref: object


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
        _entries[key] = _Entry(fitted, scalar, watch(estimator, _entries))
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


def gives_arrays(step: Any, usual: str) -> bool:
    """Whether `set_output` leaves a transform alone, given scikit-learn's `usual` setting."""
    own = step.__dict__.get("_sklearn_output_config")
    return bool((own.get("transform", usual) if own else usual) == "default")


def require_floats(attribute: Any, dimensions: tuple[int, ...]) -> None:
    if type(attribute) not in _ARRAYS or attribute.dtype.char not in "fd":
        raise HandOver(Reason.MODEL_TYPE)
    if attribute.ndim not in dimensions or not attribute.size:
        raise HandOver(Reason.MODEL_SHAPE)
