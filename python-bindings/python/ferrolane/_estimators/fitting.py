"""What the native fits share."""

import copy
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from sklearn.utils.validation import validate_data

from .. import _compat, _progress
from .._arrays.inputs import FLOAT32, FLOAT64, aligned, finite_or_handed_over, read_for_fit
from .._handover import HandOver, Reason

T = TypeVar("T")


def refuse_if_hooks_are_missing() -> None:
    if not (_compat.check_sample_weight and _compat.fit_context):
        raise HandOver(Reason.HOOK)


def require_y(self: Any, X: Any, y: Any) -> None:
    """Raises scikit-learn's error for a missing y, on a copy since it forgets feature names."""
    if y is None:
        validate_data(copy.copy(self), X, None)


def checked_weights(sample_weight: Any, rows: int, dtype: np.dtype[Any]) -> NDArray[Any] | None:
    """The weights as scikit-learn checks and rounds them, or None if there are none."""
    if sample_weight is None:
        return None
    no_columns = np.empty((rows, 0))
    weights: NDArray[Any] = _compat.check_sample_weight(sample_weight, no_columns, dtype=dtype)
    return weights


def in_float64(weights: NDArray[Any] | None) -> NDArray[np.float64] | None:
    """Weights in the form that the native module takes."""
    return None if weights is None else aligned(weights)


def fit_or_leave_as_it_was(
    self: Any, X: Any, fit: Callable[..., None], *arguments: Any, reset: bool = True
) -> None:
    """Call `fit(self, piece, shape, dtype, *arguments)` with X and the parameters checked."""

    def checked(self: Any) -> None:
        piece, shape, given_type = read_for_fit(self, X, [np.float64, np.float32], reset)
        dtype = FLOAT32 if given_type.char == "f" else FLOAT64
        with finite_or_handed_over(self, dtype):
            fit(self, piece, shape, dtype, *arguments)

    all_or_nothing(self, checked)


def all_or_nothing(self: Any, fit: Callable[[Any], T]) -> T:
    """Check the parameters and call `fit(self)`. If that raises, no attribute has changed."""
    before = dict(vars(self))
    try:
        with _progress.Bar(type(self).__name__):
            result: T = _compat.fit_context(prefer_skip_nested_validation=True)(fit)(self)
            return result
    except BaseException:
        vars(self).clear()
        vars(self).update(before)
        raise
