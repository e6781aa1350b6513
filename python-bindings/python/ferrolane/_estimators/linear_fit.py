"""Fitting LinearRegression, Ridge and RidgeClassifier."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from sklearn.preprocessing import LabelBinarizer
from sklearn.utils import check_array, check_consistent_length, column_or_1d, compute_sample_weight

from .. import _compat
from .._arrays.csr import Csr
from .._arrays.device import to_host
from .._arrays.frames import REAL
from .._arrays.inputs import FLOAT64, aligned
from .._config import context
from .._ferrolane import Settings, declines_linear_fit, fit_linear, fit_linear_sparse
from .._handover import HandOver, Reason
from .fitting import fit_or_leave_as_it_was, refuse_if_hooks_are_missing, require_y

# The tolerance of LSQR where LinearRegression has no `tol`.
LSQR_TOL = 1e-6

Shape = tuple[int, int]

Problem = tuple[bool, list[float], float | None]
"""Whether there is an intercept, the penalties, and the cut-off for singular values."""

Solution = tuple[NDArray[np.float64], NDArray[np.float64], tuple[int, NDArray[np.float64]] | None]
"""The coefficients, the intercepts, and the rank and singular values if they were found."""

Solve = Callable[[Problem, bool, Settings | None], Solution]
"""A native fit with its rows bound. The flag says whether the result is kept in float64."""


def least_squares(self: Any, X: Any, y: Any, sample_weight: Any = None) -> Any:
    refuse_what_is_not_covered(self, X, y)
    _refuse_if_slower(self, X, y, "lstsq", 0.0)
    fit_or_leave_as_it_was(self, X, _least_squares, y, sample_weight)
    return self


def ridge(self: Any, X: Any, y: Any, sample_weight: Any = None) -> Any:
    _refuse_ridge(self, X, y)
    fit_or_leave_as_it_was(self, X, _ridge, y, sample_weight)
    return self


def ridge_classifier(self: Any, X: Any, y: Any, sample_weight: Any = None) -> Any:
    _refuse_ridge(self, X, y)
    fit_or_leave_as_it_was(self, X, _ridge_classifier, y, sample_weight)
    return self


def _refuse_ridge(self: Any, X: Any, y: Any) -> None:
    refuse_what_is_not_covered(self, X, y)
    if sparse.issparse(X):
        _refuse_other_sparse_solvers(self)
    else:
        refuse_iterative_solver(self)
    _refuse_if_slower(self, X, y, self.solver, self.alpha)


def refuse_what_is_not_covered(self: Any, X: Any, y: Any) -> None:
    refuse_bad_targets(self, X, y)
    if self.positive is not False and self.positive is not np.False_:
        raise HandOver(Reason.POSITIVE)


def refuse_bad_targets(self: Any, X: Any, y: Any) -> None:
    refuse_if_hooks_are_missing()
    if sparse.issparse(y):
        raise HandOver(Reason.SPARSE_TARGET)
    require_y(self, X, y)


def refuse_iterative_solver(self: Any) -> None:
    if not (isinstance(self.solver, str) and self.solver in ("auto", "cholesky", "svd")):
        raise HandOver(Reason.SOLVER)


def _refuse_other_sparse_solvers(self: Any) -> None:
    is_covered = isinstance(self.solver, str) and self.solver in ("auto", "sparse_cg")
    if not is_covered or self.max_iter is not None:
        raise HandOver(Reason.SPARSE_SOLVER)


def _refuse_if_slower(self: Any, X: Any, y: Any, solver: str, alpha: Any) -> None:
    """Hand plain arrays over before any check, since scikit-learn would repeat them all."""
    is_plain = type(X) is type(y) is np.ndarray and type(alpha) in (int, float)
    if is_plain and X.ndim == 2 and X.size and y.ndim in (1, 2) and abs(alpha) < 1e300:
        problem = self.fit_intercept is not False, [float(alpha)], None
        targets, double = math.prod(y.shape[1:]), X.dtype.char != "f"
        if declines_linear_fit(X.shape, targets, solver, problem, double, context.get()):
            raise HandOver(Reason.FASTER_FIT)


def _least_squares(
    self: Any, piece: Any, shape: Shape, dtype: np.dtype[Any], y: Any, sample_weight: Any
) -> None:
    y, weights = (
        checked_targets(self, y, shape[0], dtype),
        weights_for_fit(sample_weight, shape[0], True),
    )
    solve = _solver(self, piece, y, weights, "lstsq")
    # LSQR gives float64, which scikit-learn rounds only when it sets an intercept.
    dtype = FLOAT64 if isinstance(piece, Csr) and not self.fit_intercept else dtype
    solve_least_squares(self, solve, shape, dtype, y.shape[1:])


def _ridge(
    self: Any, piece: Any, shape: Shape, dtype: np.dtype[Any], y: Any, sample_weight: Any
) -> None:
    y, weights = (
        checked_targets(self, y, shape[0], dtype),
        weights_for_fit(sample_weight, shape[0], False),
    )
    solve = _solver(self, piece, y, weights, self.solver)
    solve_ridge(self, solve, shape, dtype, y.shape[1:])
    if isinstance(piece, Csr):
        self.solver_ = "sparse_cg"


def _ridge_classifier(
    self: Any, piece: Any, shape: Shape, dtype: np.dtype[Any], y: Any, sample_weight: Any
) -> None:
    """A ridge fit to a column of -1 and 1 for each class, or for the second of two."""
    y = to_host(y, keeps_type=True)
    y = check_array(y, ensure_2d=False, dtype=None, input_name="y", estimator=self)
    check_consistent_length(np.empty((shape[0], 0)), y)
    binarizer = self._label_binarizer = LabelBinarizer(pos_label=1, neg_label=-1)
    signs = binarizer.fit_transform(y)
    # In older versions it is a property.
    if not hasattr(type(self), "classes_"):
        self.classes_ = binarizer.classes_
    if not binarizer.y_type_.startswith("multilabel"):
        y = column_or_1d(y, warn=True)
    weights = weights_for_fit(sample_weight, shape[0], False)
    if self.class_weight:
        weights = compute_sample_weight(self.class_weight, y) * (1 if weights is None else weights)
    _ridge(self, piece, shape, dtype, signs, weights)


def _solver(self: Any, piece: Any, y: NDArray[Any], weights: Any, stock_solver: str) -> Solve:
    if isinstance(piece, Csr):
        return partial(fit_linear_sparse, piece, y, weights, getattr(self, "tol", LSQR_TOL))
    return partial(_solve_unless_slower, piece, y, weights, stock_solver)


def _solve_unless_slower(*arguments: Any) -> Solution:
    solution = fit_linear(*arguments)
    if solution is None:
        raise HandOver(Reason.FASTER_FIT)
    return solution


def solve_least_squares(
    self: Any, solve: Solve, shape: Shape, dtype: np.dtype[Any], y_row: tuple[int, ...]
) -> None:
    """Set the fitted attributes, given X's shape and type and the shape of one row of y."""
    epsilon = float(np.finfo(dtype).eps)
    cutoff = self.tol if _compat.VERSION >= (1, 9) else max(shape) * epsilon
    # LAPACK puts the unit roundoff in place of a cut-off that is out of range.
    problem = bool(self.fit_intercept), [0.0], cutoff if 0 < cutoff < 1 else epsilon / 2
    coef, intercept, spectrum = solve(problem, dtype is FLOAT64, context.get())
    if spectrum is not None:
        self.rank_, self.singular_ = spectrum[0], spectrum[1].astype(dtype)
    self.coef_ = coef.astype(dtype, copy=False).reshape(*y_row, shape[1])
    set_intercept(self, intercept.astype(dtype), y_row)


def solve_ridge(
    self: Any, solve: Solve, shape: Shape, dtype: np.dtype[Any], y_row: tuple[int, ...]
) -> None:
    """As `solve_least_squares`, with penalties."""
    alphas, targets = np.asarray(to_host(self.alpha), np.float64).ravel(), math.prod(y_row)
    if len(alphas) not in (1, targets):
        # scikit-learn's words, which its tests match.
        raise ValueError(
            "Number of targets and number of penalties do not correspond: "
            f"{len(alphas)} != {targets}"
        )
    if not (np.isfinite(alphas) & (alphas >= 0)).all():
        raise HandOver(Reason.PENALTY)
    problem = bool(self.fit_intercept), alphas.tolist(), None
    coef, intercept, spectrum = solve(problem, dtype is FLOAT64, context.get())
    is_singular = spectrum is not None and spectrum[0] < min(shape)
    self.solver_ = "svd" if self.solver == "svd" or is_singular else "cholesky"
    self.n_iter_ = None
    self.coef_ = coef.astype(dtype, copy=False).reshape((targets, -1) if targets > 1 else -1)
    set_intercept(self, intercept.astype(dtype), y_row)


def set_intercept(self: Any, intercept: NDArray[Any], y_row: tuple[int, ...]) -> None:
    self.intercept_ = (intercept if y_row else intercept[0]) if self.fit_intercept else 0.0


def checked_targets(self: Any, y: Any, rows: int, dtype: np.dtype[Any]) -> NDArray[Any]:
    """y, checked. Its values must be in the range of `dtype`, which is that of the result."""
    is_plain = type(y) is np.ndarray and y.dtype.char in REAL and y.ndim in (1, 2) and y.size
    # scikit-learn would accept it as it is, after a search for frames that can outlast the fit.
    if is_plain and len(y) == rows and _is_in_range(y, dtype):
        return np.asarray(y)
    y = check_array(to_host(y), ensure_2d=False, dtype=None, input_name="y", estimator=self)
    if y.dtype.char not in REAL:
        y = check_array(y, ensure_2d=False, dtype=np.float64, input_name="y", estimator=self)
    if y.shape[:1] != (rows,):
        check_consistent_length(np.empty((rows, 0)), y)
    if not _is_in_range(y, dtype):
        check_array(y, ensure_2d=False, dtype=dtype)
    return np.asarray(y)


def _is_in_range(y: NDArray[Any], dtype: np.dtype[Any]) -> bool:
    largest = float(np.finfo(dtype).max)
    return -largest <= float(y.min()) and float(y.max()) <= largest


def weights_for_fit(
    sample_weight: Any, rows: int, must_not_be_negative: bool
) -> NDArray[Any] | None:
    if sample_weight is None:
        return None
    weights = _compat.check_sample_weight(
        to_host(sample_weight),
        np.empty((rows, 0)),
        dtype=np.float64,
        ensure_non_negative=must_not_be_negative,
    )
    if weights.min() < 0:
        raise HandOver(Reason.NEGATIVE_WEIGHT)
    if not weights.any():
        raise HandOver(Reason.ZERO_WEIGHTS)
    return aligned(weights)
