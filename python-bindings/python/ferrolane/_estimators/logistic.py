"""Fitting LogisticRegression: SciPy's L-BFGS-B as scikit-learn calls it, over native passes."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import optimize
from threadpoolctl import ThreadpoolController

from .. import _compat
from .._arrays.inputs import FLOAT64, Floats, result_type
from .._config import context
from .._ferrolane import with_logistic_loss
from .._handover import HandOver, Reason
from . import versions
from .fitting import fit_or_leave_as_it_was, in_float64, refuse_if_hooks_are_missing, require_y
from .labels import Labels, encoded, row_weights

Loss = Callable[[Floats], tuple[float, Floats]]
"""The weighted sum of losses and its gradient. The parameters run through the scores fastest, and
end with the intercepts."""


class Problem(NamedTuple):
    x: Any
    labels: Labels
    weights: Floats | None
    classes: int
    double: bool

    @property
    def total_weight(self) -> float:
        return float(len(self.labels) if self.weights is None else self.weights.sum())


class Objective(NamedTuple):
    """The mean loss with its penalty, which is what scikit-learn minimises."""

    classes: int
    fit_intercept: bool
    total_weight: float
    strength: float
    """The factor of half the coefficients' squared norm."""

    @property
    def scores(self) -> int:
        return 1 if self.classes == 2 else self.classes

    def minimum(self, loss: Loss, start: NDArray[Any], **settings: Any) -> Any:
        """SciPy's result, given the `settings` of its `minimize`."""
        no_intercepts = np.zeros(0 if self.fit_intercept else self.scores)

        def evaluate(point: Floats) -> tuple[float, Floats]:
            parameters = np.concatenate([point, no_intercepts])
            (value, gradient), coef = loss(parameters), parameters[: -self.scores]
            gradient = gradient[: len(point)] / self.total_weight
            gradient[: len(coef)] += self.strength * coef
            return value / self.total_weight + self.strength * float(coef @ coef) / 2, gradient

        with _one_blas_thread():
            return optimize.minimize(evaluate, start.astype(float), **settings)


@cache
def _blas_libraries() -> list[Any]:
    return list(ThreadpoolController().select(user_api="blas").lib_controllers)


@contextmanager
def _one_blas_thread() -> Iterator[None]:
    """The optimiser would wake BLAS's threads, which would then spin on the cores of the next pass.

    A fit restores only the counts that it has lowered, so fits that overlap leave none at 1.
    """
    lowered = [(each, count) for each in _blas_libraries() if (count := each.num_threads or 1) > 1]
    try:
        for library, _ in lowered:
            library.set_num_threads(1)
        yield
    finally:
        for library, count in lowered:
            library.set_num_threads(count)


def fit(self: Any, stock: Any, /, X: Any, y: Any, sample_weight: Any = None) -> Any:
    refuse_what_is_not_covered(self, X, y)
    fit_or_leave_as_it_was(self, X, _fit, stock, y, sample_weight, X)
    return self


def refuse_what_is_not_covered(self: Any, X: Any, y: Any) -> None:
    refuse_if_hooks_are_missing()
    if _compat.check_optimize_result is None:
        raise HandOver(Reason.HOOK)
    if hasattr(self, "_skl_callbacks"):
        raise HandOver(Reason.CALLBACKS)
    if not versions.uses_lbfgs(self):
        raise HandOver(Reason.LOGISTIC_SOLVER)
    require_y(self, X, y)


def _fit(
    self: Any,
    piece: Any,
    shape: tuple[int, int],
    dtype: np.dtype[Any],
    stock: Any,
    y: Any,
    sample_weight: Any,
    X: Any,
) -> None:
    dtype = fitted_type(result_type(X, dtype))
    classes, labels = encoded(self, y, shape[0])
    weights = in_float64(row_weights(self, classes, labels, sample_weight, dtype))
    problem = Problem(piece, labels, weights, len(classes), dtype is FLOAT64)

    def with_loss(optimise: Callable[[Loss], Any]) -> Any:
        return with_logistic_loss(problem, optimise, False, context.get())

    solve(self, stock, with_loss, classes, problem.total_weight, shape[1], dtype)


def fitted_type(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return dtype if versions.LOGISTIC_KEEPS_FLOAT32 else FLOAT64


def solve(
    self: Any,
    stock: Any,
    with_loss: Callable[[Callable[[Loss], Any]], Any],
    classes: NDArray[Any],
    total_weight: float,
    features: int,
    dtype: np.dtype[Any],
) -> None:
    """Set the fitted attributes. `with_loss` calls its argument with the loss of all the rows."""
    if len(classes) < 2:
        raise HandOver(Reason.ONE_CLASS)
    if not 0 < total_weight < np.inf:
        raise HandOver(Reason.ZERO_WEIGHTS)
    if getattr(self, "multi_class", None) == "ovr" and len(classes) > 2:
        raise HandOver(Reason.LOGISTIC_SOLVER)
    if versions.logistic_link(self, len(classes)) is None:
        raise HandOver(Reason.LOGISTIC_SOLVER)
    strength = versions.logistic_alpha(self) / total_weight
    objective = Objective(len(classes), bool(self.fit_intercept), total_weight, strength)
    start = _start(self, objective.scores, features)
    if versions.may_be_warned_of(self):
        _check_parameters_in_stock(self, stock, len(classes))

    options = {"maxiter": self.max_iter, "maxls": 50, "gtol": self.tol}
    options |= {"ftol": 64 * np.finfo(float).eps, **versions.lbfgs_printing(self.verbose)}
    settings = {"method": "L-BFGS-B", "jac": True, "options": options}
    result = with_loss(lambda loss: objective.minimum(loss, start, **settings))
    advice = _compat.logistic_advice()
    iterations = _compat.check_optimize_result("lbfgs", result, self.max_iter, advice)

    by_feature = result.x.reshape(-1, objective.scores)
    intercept = by_feature[-1] if self.fit_intercept else np.zeros(objective.scores)
    if versions.CENTRES_INTERCEPTS and objective.scores > 1:
        intercept = intercept - intercept.mean()
    self.classes_, self.n_iter_ = classes, np.array([iterations], np.int32)
    self.coef_ = np.array(by_feature[:features].T, dtype, order="C")
    self.intercept_ = intercept.astype(dtype)
    if versions.NAMES_SOLVER:
        self.solver_ = "lbfgs"


def _start(self: Any, scores: int, features: int) -> Floats:
    start = np.zeros((features + bool(self.fit_intercept), scores))
    if self.warm_start and getattr(self, "coef_", None) is not None:
        intercept: Any = np.zeros(scores)
        intercept = getattr(self, "intercept_", None) if self.fit_intercept else intercept
        shapes = [each.shape for each in (self.coef_, intercept) if isinstance(each, np.ndarray)]
        if shapes != [(scores, features), (scores,)]:
            raise HandOver(Reason.MODEL_SHAPE)
        start[:features], start[features:] = self.coef_.T, intercept
    return start.ravel()


def _check_parameters_in_stock(self: Any, stock: Any, classes: int) -> None:
    """Have scikit-learn warn of the parameters, or refuse them, on rows that need no iteration."""
    twin, y = copy.copy(self), np.arange(min(classes, 3))
    twin.class_weight, twin.warm_start, twin.verbose, twin.tol, twin.max_iter = None, False, 0, 1, 1
    stock(twin, np.zeros((len(y), 1)), y)
