"""Fitting and scoring linear models, from statistics of each block."""

import math
import warnings
from collections.abc import Callable
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
from sklearn.exceptions import UndefinedMetricWarning

from .._arrays.inputs import Floats, aligned
from .._config import context
from .._estimators.linear_fit import LSQR_TOL, Problem, Solution, refuse_what_is_not_covered
from .._estimators.reductions import Moments
from .._ferrolane import Settings, linear_statistics, merge_statistics, solve_statistics
from . import _sparse_linear
from ._graph import call, each, keep, merged, total
from ._samples import Block, Census, census, merge_censuses, read, require_some
from ._summaries import Summed, merge_summed, summed_up

# A deviation below this share of the mean is what rounding makes of a constant target.
_NO_DEVIATION = 1e-20


class _Factor(NamedTuple):
    statistics: Floats | None
    """None if any block is sparse."""
    census: Census


_Errors = tuple[Floats, Summed]
"""Each target's weighted squared error, and its moments."""


def fit(self: Any, X: Any, y: Any, sample_weight: Any, set_attributes: Callable[..., None]) -> None:
    refuse_what_is_not_covered(self, X, y)
    samples = read(self, X, y, sample_weight, reset=True)
    factors = each(_factor, samples.blocks, bool(self.fit_intercept))
    # The problem depends on the blocks' types, so the statistics wait on a worker for it.
    [factor] = keep([merged(_merge_factors, factors)])
    found: Census = call(attrgetter("census"), factor).compute()
    require_some(found.rows, found.weight)
    shape = found.rows, samples.x.header.shape[1]

    def solve(problem: Problem, double: bool, _: Settings | None) -> Solution:
        if found.is_sparse:
            tol, targets = getattr(self, "tol", LSQR_TOL), math.prod(samples.y_row)
            return _sparse_linear.solve(samples.blocks, problem, tol, targets)
        solution: Solution = call(_solve, factor, problem, double).compute()
        return solution

    set_attributes(self, solve, shape, found.dtype, samples.y_row)
    if found.is_sparse and hasattr(self, "solver_"):
        self.solver_ = "sparse_cg"


def _factor(block: Block, intercept: bool) -> _Factor:
    assert block.y is not None
    if block.is_sparse:
        return _Factor(None, census(block))
    weights = block.native_weights()
    statistics = linear_statistics(block.x, block.y, weights, intercept, context.get())
    return _Factor(statistics, census(block))


def _merge_factors(a: _Factor, b: _Factor) -> _Factor:
    statistics = None
    if a.statistics is not None and b.statistics is not None:
        statistics = merge_statistics(aligned(a.statistics), aligned(b.statistics))
    return _Factor(statistics, merge_censuses(a.census, b.census))


def _solve(factor: _Factor, problem: Problem, double: bool) -> Solution:
    assert factor.statistics is not None
    return solve_statistics(aligned(factor.statistics), problem, double, context.get())


def score(self: Any, model: Any, X: Any, y: Any, sample_weight: Any) -> float:
    """R², with scikit-learn's rules for a constant target and for a single row."""
    if y is None:
        raise ValueError("score needs y, but it is None")
    samples = read(self, X, y, sample_weight, reset=False)
    found, fitted = math.prod(samples.y_row), len(np.atleast_2d(model.coef_))
    if found != fitted:
        raise ValueError(f"y has {found} target(s), but the model was fitted with {fitted}")
    errors, (moments, seen) = total(_merge_errors, each(_errors, samples.blocks, model, fitted))
    require_some(seen.rows, seen.weight)
    if seen.rows < 2:
        warnings.warn("R^2 needs at least two rows", UndefinedMetricWarning, stacklevel=3)
        return math.nan
    unexplained = (errors != 0).astype(np.float64)
    varies = np.sqrt(moments.variance) > _NO_DEVIATION * abs(moments.mean)
    np.divide(errors, seen.weight * moments.variance, out=unexplained, where=varies)
    return float(1 - unexplained.mean())


def _errors(block: Block, model: Any, targets: int) -> _Errors:
    assert block.y is not None
    y, weights = block.y.reshape(-1, targets), block.shares()
    predicted = model.predict(block.x).reshape(y.shape) if len(y) else y
    return weights @ (y - predicted) ** 2, summed_up(Block(y, None, block.weights), Moments)


def _merge_errors(a: _Errors, b: _Errors) -> _Errors:
    return a[0] + b[0], merge_summed(a[1], b[1])
