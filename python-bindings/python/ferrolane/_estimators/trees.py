"""Prediction by trees, forests and boosting.

Each `Plan`, such as `_means`, gives a model's ensemble, and the step from its native sums to a
method's results.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from sklearn.utils.validation import validate_data

from .._arrays.device import is_on_gpu
from .._arrays.inputs import (
    FITS_FLOAT32,
    FLOAT32,
    FLOAT64,
    Rows,
    as_rows,
    finite_or_handed_over,
    read,
    read_sparse,
    run_stage,
)
from .._config import context
from .._ferrolane import check_sparse
from .._handover import HandOver, Reason
from . import tree_models
from .models import Stage
from .tree_models import Ensemble, has_categories

Finish = Callable[[NDArray[np.float64]], Any]
Plan = Callable[[Any], tuple[Ensemble, Finish | None]]
"""Gives a model's ensemble, and the function from its sums to the method's results."""

# Sparse rows are made dense this many values at a time.
_DENSE_VALUES = 8 << 20

# That is repaid for few values, or if a row has no more features than steps down the trees. Few
# rows take more steps than this down one.
_FEW_VALUES, _USUAL_DEPTH = 1 << 17, 20

# Gathering this many values of a row takes as long as a step of scikit-learn's.
_GATHERED_PER_STEP = 16

# With nothing to check, scikit-learn takes many wider rows down a single tree as fast.
_MOST_UNCHECKED_FEATURES = 32


def _attribute(self: Any, name: str) -> Any:
    if (value := getattr(self, name, None)) is None:
        raise HandOver(Reason.TREES)
    return value


def _means(self: Any) -> tuple[Ensemble, Finish | None]:
    return tree_models.mean_of_leaves(self, _attribute(self, "n_outputs_"), "predict"), None


def _probabilities(self: Any) -> tuple[Ensemble, Finish | None]:
    outputs, classes = _attribute(self, "n_outputs_"), _attribute(self, "n_classes_")
    if outputs == 1:
        ensemble = tree_models.mean_of_leaves(self, int(classes), "predict_proba")
        return ensemble, _by_row if classes == 1 else None
    most = int(max(classes))

    def by_output(sums: NDArray[np.float64]) -> list[NDArray[np.float64]]:
        return [sums[:, most * index :][:, :count].copy() for index, count in enumerate(classes)]

    return tree_models.mean_of_leaves(self, outputs * most, "predict_proba"), by_output


def _by_row(sums: NDArray[np.float64]) -> NDArray[np.float64]:
    """A row's only sum has no axis of its own."""
    return sums.reshape(len(sums), -1)


def _likeliest(self: Any) -> tuple[Ensemble, Finish | None]:
    (ensemble, by_output), classes = _probabilities(self), _attribute(self, "classes_")
    if self.n_outputs_ == 1 or by_output is None:
        return ensemble, lambda sums: classes.take(_by_row(sums).argmax(axis=1), 0)

    def labels(sums: NDArray[np.float64]) -> NDArray[Any]:
        out = np.empty((len(sums), len(classes)), classes[0].dtype)
        for column, names, shares in zip(out.T, classes, by_output(sums), strict=True):
            column[:] = names.take(shares.argmax(axis=1), 0)
        return out

    return ensemble, labels


def _leaves(self: Any) -> tuple[Ensemble, Finish | None]:
    shape = (len(self.estimators_),) if hasattr(self, "estimators_") else ()
    return tree_models.leaf_numbers(self), lambda sums: sums.astype(np.intp).reshape(-1, *shape)


def _is_histogram(self: Any) -> bool:
    return hasattr(self, "_predictors")


def _scores(self: Any) -> tuple[Ensemble, Finish | None]:
    make = tree_models.histogram_scores if _is_histogram(self) else tree_models.boosted_scores
    return make(self), None


def _boosted_values(self: Any) -> tuple[Ensemble, Finish | None]:
    ensemble, link = _scores(self)[0], self._loss.link
    return ensemble, None if type(link).__name__ == "IdentityLink" else link.inverse


def _boosted_probabilities(self: Any) -> tuple[Ensemble, Finish | None]:
    return _scores(self)[0], self._loss.predict_proba


def _boosted_labels(self: Any) -> tuple[Ensemble, Finish | None]:
    ensemble, classes = _scores(self)[0], self.classes_
    if ensemble.outputs > 1:
        return ensemble, lambda scores: classes[scores.argmax(axis=1)]
    # At a score of 0, only GradientBoosting picks the second class.
    wins = np.greater if _is_histogram(self) else np.greater_equal
    return ensemble, lambda scores: classes[wins(scores, 0).view(np.uint8)]


def _planned(plan: Plan, self: Any, dtype: np.dtype[Any], is_checked: bool = True) -> Stage:
    ensemble, finish = plan(self)
    if not is_checked:
        ensemble = ensemble._replace(rounds=False, allows_nan=True)
    shape = (outputs,) if (outputs := ensemble.outputs) > 1 else ()
    double = dtype.char not in FITS_FLOAT32
    return Stage(ensemble.native(), ensemble.features, double, shape, FLOAT64, finish)


def _stage(plan: Plan, self: Any, dtype: np.dtype[Any]) -> list[Stage]:
    if has_categories(self):
        raise HandOver(Reason.TREES)
    return [_planned(plan, self, dtype)]


def _predict(plan: Plan, self: Any, X: Any) -> Any:
    return _run(_planned(plan, self, FLOAT64), self, X)


def _predict_by_tree(plan: Plan, self: Any, X: Any, check_input: Any = True) -> Any:
    if check_input:
        return _predict(plan, self, X)
    stage = _planned(plan, self, FLOAT32, is_checked=False)
    is_plain = type(X) is np.ndarray and X.dtype == FLOAT32 and X.shape[1:] == (stage.features,)
    if not (is_plain and len(X)) or getattr(self, "_preprocessor", None) is not None:
        raise HandOver(Reason.UNCHECKED)
    if X.size > _FEW_VALUES and stage.features > _MOST_UNCHECKED_FEATURES:
        raise HandOver(Reason.UNCHECKED)
    return run_stage(self, stage, X)


def _run(stage: Stage, self: Any, X: Any) -> Any:
    is_histogram = _is_histogram(self)
    rows: NDArray[Any] | Rows
    if type(X) is not np.ndarray and sparse.issparse(X):
        rows = _densified(self, X, stage.features)
    elif has_categories(self):
        if not is_histogram:
            validate_data(self, X, reset=False, skip_check_array=True)
        rows = self._preprocess_X(X, reset=False)
    elif is_histogram or _is_worth_gathering(self, X, stage.features):
        rows = read(self, X, stage.features, FLOAT64 if is_histogram else FLOAT32, None)
    else:
        raise HandOver(Reason.NOT_ROW_MAJOR)
    # Rows that go from the host to ordinary trees on a GPU are rounded on their way.
    is_rounded = not is_histogram and getattr(rows, "on_gpu", None) is None
    if is_rounded or rows.dtype.char in FITS_FLOAT32:
        stage = stage._replace(double=False)
    # The error for a value that is too large names the type that the trees read.
    return run_stage(self, stage, rows, FLOAT32)


def _steps(self: Any) -> int:
    """About how many splits a row meets in all the trees."""
    members = tree_models.members_of(self)
    return len(members) * min(int(members[0].tree_.max_depth), _USUAL_DEPTH)


def _rows_in(X: Any) -> int:
    """0 for input that has no plain shape, whose check comes later."""
    shape = getattr(X, "shape", None)
    return shape[0] if isinstance(shape, tuple) and shape and type(shape[0]) is int else 0


def _is_worth_gathering(self: Any, X: Any, features: int) -> bool:
    """We gather rows from any other layout, where scikit-learn reads only what splits ask for."""
    if features <= _GATHERED_PER_STEP or _rows_in(X) * features <= _FEW_VALUES:
        return True
    is_by_rows = X.flags.c_contiguous if isinstance(X, np.ndarray) else is_on_gpu(X)
    return is_by_rows or features <= _GATHERED_PER_STEP * _steps(self)


def _densified(self: Any, X: Any, features: int) -> Rows:
    if _is_histogram(self) or has_categories(self):
        raise HandOver(Reason.SPARSE)
    if features > _steps(self) and X.shape[0] * features > _FEW_VALUES:
        raise HandOver(Reason.SPARSE)
    csr, height = read_sparse(self, X, features), max(1, _DENSE_VALUES // features)
    with finite_or_handed_over(self, FLOAT32):
        check_sparse(csr, context.get())
    rows, checked = csr.shape[0], X if X.format == "csr" else csr.in_scipy
    if rows <= height:
        return as_rows(checked.toarray())
    blocks = (checked[first : first + height].toarray() for first in range(0, rows, height))
    return Rows(blocks, rows, csr.dtype)


def boosted_apply(self: Any, X: Any) -> Any:
    """scikit-learn gives these as floats, and has its first tree check X."""
    stage = _planned(lambda self: (tree_models.leaf_numbers(self), None), self, FLOAT64)
    shape = self.estimators_.shape[: 2 if hasattr(self, "classes_") else 1]
    return _run(stage._replace(shape=shape), self.estimators_[0, 0], X)


# A single tree's methods also take `check_input`.
tree_values, tree_labels = partial(_predict_by_tree, _means), partial(_predict_by_tree, _likeliest)
tree_probabilities = partial(_predict_by_tree, _probabilities)
tree_apply, apply = partial(_predict_by_tree, _leaves), partial(_predict, _leaves)

# `_registry._trees` finds the stage of each function as "<function>_stage".
values, values_stage = partial(_predict, _means), partial(_stage, _means)
labels, labels_stage = partial(_predict, _likeliest), partial(_stage, _likeliest)
probabilities = partial(_predict, _probabilities)
probabilities_stage = partial(_stage, _probabilities)

scores, scores_stage = partial(_predict, _scores), partial(_stage, _scores)
boosted_values = partial(_predict, _boosted_values)
boosted_values_stage = partial(_stage, _boosted_values)
boosted_labels = partial(_predict, _boosted_labels)
boosted_labels_stage = partial(_stage, _boosted_labels)
boosted_probabilities = partial(_predict, _boosted_probabilities)
boosted_probabilities_stage = partial(_stage, _boosted_probabilities)
