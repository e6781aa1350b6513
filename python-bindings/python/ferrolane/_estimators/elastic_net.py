"""Lasso and ElasticNet: a native pass for the Gram matrix, and scikit-learn's sweeps on it.

The sweeps take no time that grows with the rows. Their stopping rule, screening, random draws and
warnings change between versions, and are the installed version's in this way.
"""

from collections.abc import Iterable, Iterator
from numbers import Number, Real
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from sklearn.utils import check_random_state

from .. import _compat
from .._arrays.inputs import Floats, result_type
from .._config import context
from .._ferrolane import defaults
from .._handover import HandOver, Reason
from . import versions
from .fitting import fit_or_leave_as_it_was
from .gram import MOST_FEATURES, Gram, refuse_if_too_wide
from .linear_fit import checked_targets, refuse_bad_targets, set_intercept, weights_for_fit
from .models import suits_gpu

# On one thread, a Gram matrix of this many features takes as long as scikit-learn's copy of the
# rows and its first few sweeps.
_FEATURES_PER_THREAD = 128


class Solution(NamedTuple):
    coef: Floats
    dual_gap: float
    iterations: int


def fit(self: Any, X: Any, y: Any, sample_weight: Any = None, check_input: Any = True) -> Any:
    refuse_what_is_not_covered(self, X, y)
    if not check_input and isinstance(X, np.ndarray) and not X.flags.f_contiguous:
        raise HandOver(Reason.PARAMETER)
    fit_or_leave_as_it_was(self, X, _fit, y, sample_weight, X)
    return self


def refuse_what_is_not_covered(self: Any, X: Any, y: Any) -> None:
    refuse_bad_targets(self, X, y)
    if _compat.descend_on_gram() is None:
        raise HandOver(Reason.HOOK)
    if not getattr(self.path, "__module__", "").startswith("sklearn."):
        raise HandOver(Reason.OVERRIDDEN)
    has_no_penalty = isinstance(alpha := getattr(self, "alpha", None), Real) and not alpha
    has_no_penalty |= versions.warns_without_l1(self)
    if has_no_penalty or not isinstance(self.precompute, bool | np.bool_ | str):
        raise HandOver(Reason.DESCENT_OPTION)


def numbers_per_entry(self: Any) -> int:
    """How large a sparse Gram matrix may be. An intercept makes scikit-learn's sweeps dense."""
    return 8 if self.fit_intercept else 1


def descent_weights(sample_weight: Any, rows: int) -> Floats | None:
    """A single number weighs all rows alike, and so changes nothing."""
    return (
        None if isinstance(sample_weight, Number) else weights_for_fit(sample_weight, rows, False)
    )


def _fit(
    self: Any,
    piece: Any,
    shape: tuple[int, int],
    dtype: np.dtype[Any],
    y: Any,
    sample_weight: Any,
    X: Any,
) -> None:
    widest = _FEATURES_PER_THREAD * defaults(context.get())[1]
    if shape[1] > widest and (self.precompute or suits_gpu(X)):
        widest = MOST_FEATURES
    refuse_if_too_wide(piece, shape, widest, numbers_per_entry(self))
    y, weights = checked_targets(self, y, shape[0], dtype), descent_weights(sample_weight, shape[0])
    solve(self, Gram.of(piece, y, weights), result_type(X, dtype), y.shape[1:])


def solve(self: Any, gram: Gram, dtype: np.dtype[Any], y_row: tuple[int, ...]) -> None:
    """Set the fitted attributes of a Lasso or an ElasticNet, given the shape of one row of y."""
    gram = gram.for_fit(self.fit_intercept)
    starts = np.zeros_like(gram.correlations)
    if self.warm_start and hasattr(self, "coef_"):
        if type(self.coef_) is not np.ndarray or np.atleast_2d(self.coef_).shape != starts.shape:
            raise HandOver(Reason.MODEL_SHAPE)
        starts[:] = self.coef_
    solutions = [
        next(descend(self, gram, target, start, [self.alpha], self.l1_ratio))
        for target, start in enumerate(starts)
    ]
    set_attributes(self, gram, solutions, dtype, y_row)


def descend(
    self: Any, gram: Gram, target: int, start: Floats, alphas: Iterable[float], l1_ratio: float
) -> Iterator[Solution]:
    """The solution for each alpha in turn, each of which starts from the last."""
    # scikit-learn scales the weights to add up to the number of rows.
    rows, scale = gram.rows, gram.rows / gram.weight
    matrix, correlations = gram.matrix * scale, gram.correlations[target] * scale
    # The sweeps read nothing of y but its norm.
    y = np.sqrt(gram.target_squares[[target]] * scale)
    sweeps, random, coef = _compat.descend_on_gram(), check_random_state(self.random_state), start
    options = self.max_iter, self.tol, random, self.selection == "random", self.positive
    for alpha in alphas:
        penalties = alpha * l1_ratio * rows, alpha * (1 - l1_ratio) * rows
        coef, gap, _, iterations = sweeps(
            coef.copy(), *penalties, matrix, correlations, y, *options
        )
        yield Solution(coef, gap / rows, iterations)


def set_attributes(
    self: Any, gram: Gram, solutions: list[Solution], dtype: np.dtype[Any], y_row: tuple[int, ...]
) -> None:
    coefs, gaps, iterations = zip(*solutions, strict=True)
    coef: NDArray[Any] = np.array(coefs)
    with np.errstate(over="ignore"):
        intercept, coef = gram.intercepts(coef).astype(dtype), coef.astype(dtype)
    if not (np.isfinite(coef).all() and np.isfinite(intercept).all()):
        raise HandOver(Reason.NO_STATISTIC)
    which = 0 if len(solutions) == 1 else slice(None)
    self.coef_, self.dual_gap_ = coef[which], np.array(gaps, dtype)[which]
    self.n_iter_ = list(iterations)[which]
    set_intercept(self, intercept, y_row)
