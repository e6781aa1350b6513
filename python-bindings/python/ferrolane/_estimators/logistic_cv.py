"""LogisticRegressionCV: scikit-learn's own search, in which each optimisation has native passes.

The search's options and results change in every version, but all of them call SciPy's `minimize`
through the name `optimize`. So the search runs in a copy of its module that has another object
under that name. scikit-learn's module itself is not changed.
"""

import inspect
from collections.abc import Callable
from contextlib import suppress
from types import FunctionType, SimpleNamespace
from typing import Any

import numpy as np
from scipy import optimize, sparse

from .._arrays.csr import as_csr
from .._arrays.device import to_host
from .._config import context
from .._ferrolane import NotFinite, forget_last_call, with_logistic_loss
from .._handover import HandOver, Reason
from .fitting import all_or_nothing, in_float64, refuse_if_hooks_are_missing
from .logistic import Objective, Problem


def fit(self: Any, stock: Any, /, X: Any, y: Any, sample_weight: Any = None, **params: Any) -> Any:
    refuse_if_hooks_are_missing()
    if not isinstance(self.solver, str) or self.solver not in ("lbfgs", "auto"):
        raise HandOver(Reason.LOGISTIC_SOLVER)
    search = _with_native_passes(inspect.unwrap(stock))
    X, y = (to_host(each, keeps_type=True) for each in (X, y))
    # If joblib's workers run every pass, an earlier call's route must not be reported for this one.
    forget_last_call()
    return all_or_nothing(self, lambda self: search(self, X, y, to_host(sample_weight), **params))


def _with_native_passes(method: FunctionType) -> Callable[..., Any]:
    module = method.__globals__
    if module.get("optimize") is not optimize:
        raise HandOver(Reason.HOOK)
    namespace = {**module, "optimize": SimpleNamespace(minimize=_minimize)}

    def moved(old: FunctionType) -> FunctionType:
        new = FunctionType(old.__code__, namespace, old.__name__, old.__defaults__, old.__closure__)
        new.__kwdefaults__ = old.__kwdefaults__
        return new

    for name, value in module.items():
        if type(value) is FunctionType and value.__globals__ is module:
            namespace[name] = moved(value)
    return moved(method)


def _minimize(function: Any, start: Any, *, args: tuple[Any, ...], **settings: Any) -> Any:
    """`function` is a method of scikit-learn's `LinearModelLoss`, and `args` are its arguments."""
    (X, y, weights, *_, strength, _), stock = args, function.__self__
    classes = stock.base_loss.n_classes
    if classes > 2 or not stock.base_loss.is_multiclass:
        x = as_csr(X) if sparse.issparse(X) else np.asarray(X)
        problem = Problem(x, y.astype(np.uint32), in_float64(weights), classes, X.dtype.char != "f")
        objective = Objective(classes, stock.fit_intercept, problem.total_weight, float(strength))
        with suppress(NotFinite):
            return with_logistic_loss(
                problem,
                lambda loss: objective.minimum(loss, start, **settings),
                False,
                context.get(),
            )
    return optimize.minimize(function, start, args=args, **settings)
