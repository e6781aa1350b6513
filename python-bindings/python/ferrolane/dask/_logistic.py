"""Fitting and scoring LogisticRegression. The optimiser runs on the client, and each of its passes
is a round of tasks over blocks that the workers hold."""

import inspect
import operator
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.linear_model import LogisticRegression
from sklearn.utils import assert_all_finite, column_or_1d
from sklearn.utils.multiclass import check_classification_targets

from .._arrays.csr import as_csr
from .._arrays.inputs import FLOAT64, Floats, aligned
from .._config import context
from .._estimators import logistic
from .._estimators.labels import class_totals, weight_of_classes
from .._ferrolane import with_logistic_loss
from ._graph import each, keep, lazy, total
from ._samples import Block, census, merge_censuses, read, require_some
from ._tables import Table, is_distributed, table


def fit(self: Any, X: Any, y: Any, sample_weight: Any) -> None:
    logistic.refuse_what_is_not_covered(self, X, y)
    labels = _labels(y)
    classes = total(_union, each(np.unique, labels.blocks))
    # Repeating them keeps scikit-learn from warning that they look like a regression's targets.
    check_classification_targets(classes.repeat(3))
    samples = read(self, X, _numbered(labels, classes), sample_weight, reset=True)
    blocks = keep(samples.blocks)
    if self.class_weight is not None:
        totals = total(operator.add, each(_class_totals, blocks, len(classes)))
        factors = weight_of_classes(self.class_weight, classes, totals)
        blocks = keep(each(_weighted, blocks, factors))
    found = total(merge_censuses, each(census, blocks))
    require_some(found.rows, found.weight)
    dtype = logistic.fitted_type(found.dtype)

    def loss(parameters: Floats) -> tuple[float, Floats]:
        sums = total(operator.add, each(_sums, blocks, parameters, len(classes), dtype is FLOAT64))
        return sums[-1], sums[:-1]

    stock, features = inspect.unwrap(LogisticRegression.fit), samples.x.header.shape[1]
    logistic.solve(self, stock, lambda run: run(loss), classes, found.weight, features, dtype)


def _labels(y: Any) -> Table:
    """y in its own type, in blocks of one dimension."""
    if not is_distributed(y):
        values = _as_labels(column_or_1d(y, warn=True))
        return Table([lazy(values)], [len(values)], values[:0])
    given = table(y, "y")
    return given._replace(blocks=each(_as_labels, given.blocks))


def _as_labels(block: Any) -> NDArray[Any]:
    values: NDArray[Any] = column_or_1d(block)
    assert_all_finite(values, input_name="y")
    return values


def _union(a: NDArray[Any], b: NDArray[Any]) -> NDArray[Any]:
    # A block with no rows has no type of its own.
    return np.union1d(a, b) if a.size and b.size else a if a.size else b


def _numbered(labels: Table, classes: NDArray[Any]) -> Table:
    return labels._replace(blocks=each(_numbers, labels.blocks, classes), header=np.empty(0))


def _numbers(values: NDArray[Any], classes: NDArray[Any]) -> NDArray[np.intp]:
    """The number of each value's class, or -1 if it is none of them."""
    if not values.size:
        return np.empty(0, np.intp)
    places = classes.searchsorted(values).clip(max=len(classes) - 1)
    return np.where(classes[places] == values, places, -1)


def _classes_of(block: Block) -> NDArray[np.uint32]:
    assert block.y is not None
    return block.y.astype(np.uint32)


def _class_totals(block: Block, classes: int) -> Floats:
    return class_totals(_classes_of(block), block.weights, classes)


def _weighted(block: Block, factors: Floats) -> Block:
    return replace(block, weights=block.shares() * factors[_classes_of(block)])


def _sums(block: Block, parameters: Floats, classes: int, double: bool) -> Floats:
    """The gradient, and then the loss."""
    if not block.rows:
        return np.zeros(len(parameters) + 1)
    x = as_csr(block.x) if block.is_sparse else block.x
    problem = logistic.Problem(x, _classes_of(block), block.native_weights(), classes, double)
    at = aligned(parameters)
    value, gradient = with_logistic_loss(problem, lambda loss: loss(at), True, context.get())
    return np.append(gradient, value)


def score(self: Any, model: Any, X: Any, y: Any, sample_weight: Any) -> float:
    """The weighted accuracy of `model`, whose `classes_` this overwrites."""
    if y is None:
        raise ValueError("score needs y, but it is None")
    samples = read(self, X, _numbered(_labels(y), model.classes_), sample_weight, reset=False)
    model.classes_ = np.arange(len(model.classes_))
    rows, weight, right = total(operator.add, each(_matches, samples.blocks, model))
    require_some(rows, weight)
    return float(right / weight)


def _matches(block: Block, model: Any) -> Floats:
    weights = block.shares()
    right = weights @ (model.predict(block.x) == block.y) if block.rows else 0
    return np.array([block.rows, weights.sum(), right])
