"""A Pipeline's predictions. Each run of native steps is one native call, a block of rows at a time.

Nothing is kept between calls, so a step that is replaced, refitted or edited counts at once. If
anything is amiss in a run, its steps are called one by one, and so raise their own errors.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from sklearn import get_config
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.exceptions import NotFittedError
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import check_is_fitted

from .._arrays import frames
from .._arrays.device import to_host
from .._arrays.inputs import FLOAT32, read, run_stage
from .._calls import record, start_if_observed
from .._ferrolane import Model, last_call
from .._handover import HandOver
from .._patching.chains import place_of
from .._patching.proxies import native_method
from .linear import Predicted
from .models import Stage, gives_arrays

Planner = Callable[[Any, np.dtype[Any]], list[Stage]]
"""Gives what a step's method does to rows of a type, or hands over."""

_ITER = Pipeline._iter
_SCORES = ClassifierMixin.score, RegressorMixin.score


class _Fused(NamedTuple):
    result: Any
    steps: int


def steps_of(pipeline: Any) -> list[Any] | None:
    """The steps that do something, or None if scikit-learn must go through them itself."""
    if type(pipeline)._iter is not _ITER or "_iter" in pipeline.__dict__:
        return None
    try:
        steps = [step for _, step in pipeline.steps if step is not None and step != "passthrough"]
        # scikit-learn's check takes ten times as long as a prediction.
        if "n_features_in_" not in vars(steps[-1]) or hasattr(steps[-1], "__sklearn_is_fitted__"):
            check_is_fitted(pipeline)
    except (NotFittedError, IndexError, TypeError, ValueError):
        return None
    return steps


def _call(method: str, self: Any, stock: Callable[..., Any], /, *args: Any, **params: Any) -> Any:
    if params or len(args) != 1 or (steps := steps_of(self)) is None:
        return stock(self, *args, **params)
    return _through(self, steps, method, args[0])


def _through(self: Any, steps: list[Any], method: str, X: Any) -> Any:
    """`method` of the last step, on the results of the `transform` of those before it."""
    while steps:
        if len(steps) > 1 and (fused := _fused(self, steps, method, X)):
            X, steps = fused.result, steps[fused.steps :]
        else:
            X, steps = getattr(steps[0], "transform" if len(steps) > 1 else method)(X), steps[1:]
    return X


def _planners(steps: list[Any], method: str) -> list[Planner]:
    """The planners of the longest leading run of steps that can be fused."""
    planners: list[Planner] = []
    usual, last = get_config()["transform_output"], len(steps) - 1
    for index, step in enumerate(steps):
        name = method if index == last else "transform"
        native = native_method(step, name)
        if native is None or native.stage is None:
            break
        # A step that was fitted with names would warn of the array that it is given.
        if index and "feature_names_in_" in step.__dict__:
            break
        if name == "transform" and not gives_arrays(step, usual):
            break
        planners.append(native.stage)
    return planners


def _fused(self: Any, steps: list[Any], method: str, X: Any) -> _Fused | None:
    start = start_if_observed()
    planners = _planners(steps, method)
    if len(planners) < 2 or (type(X) is not np.ndarray and sparse.issparse(X)):
        return None
    # The first step warns of missing or unexpected names, and must do so only once.
    is_named = type(X) is not np.ndarray and _is_named(X)
    if is_named != ("feature_names_in_" in steps[0].__dict__):
        return None
    stages: list[Stage] = []
    try:
        rows = read(steps[0], X, getattr(steps[0], "n_features_in_", 0), None, None)
        dtype, taken = rows.dtype, 0
        # scikit-learn's steps differ in the type that they make of these.
        if dtype.char == "e" or (dtype == FLOAT32 and frames.is_polars(X)):
            return None
        for step, plan in zip(steps, planners, strict=False):
            try:
                more = plan(step, dtype)
            except HandOver:
                break
            if more[0].features != getattr(step, "n_features_in_", more[0].features):
                break
            stages += more
            dtype, taken = more[-1].dtype, taken + 1
        if taken < 2:
            return None
        result = run_stage(steps[0], chained(stages), rows)
    except (HandOver, TypeError, ValueError):
        return None
    if start is not None:
        record(f"{type(self).__name__}.{method}", *(last_call() or ("", "")), start)
    return _Fused(result, taken)


def _is_named(X: Any) -> bool:
    return isinstance(next(iter(getattr(X, "columns", ())), None), str)


def chained(stages: list[Stage]) -> Stage:
    first, last = stages[0], stages[-1]
    native = Model.chain([(stage.native, stage.double) for stage in stages])
    return Stage(native, first.features, first.double, last.shape, last.dtype, last.finish)


def score(self: Any, stock: Callable[..., Any], /, *args: Any, **params: Any) -> Any:
    is_plain = len(args) == 2 and params.keys() <= {"sample_weight"}
    steps = steps_of(self) if is_plain and not get_config()["enable_metadata_routing"] else None
    if steps is None:
        return stock(self, *args, **params)
    (X, y), last, weights = args, steps[-1], params.get("sample_weight")
    params = {} if weights is None else params
    own = getattr(type(last), "score", None)
    if (place := place_of(own)) is not None:
        own = getattr(place.below(last), "__func__", None)
    if own in _SCORES and "score" not in vars(last):
        predicted = to_host(_through(self, steps, "predict", X), keeps_type=True)
        return own(Predicted(), predicted, to_host(y, keeps_type=True), to_host(weights))
    return last.score(_through(self, steps[:-1], "transform", X), y, **params)


predict, transform = partial(_call, "predict"), partial(_call, "transform")
predict_proba = partial(_call, "predict_proba")
predict_log_proba = partial(_call, "predict_log_proba")
decision_function = partial(_call, "decision_function")
