"""Fitting KMeans. Random numbers are drawn here, just as scikit-learn draws them."""

import math
import sys
import warnings
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_array, check_random_state

from . import _compat, _kmeans
from ._config import context
from ._device import is_on_gpu
from ._ferrolane import NotFinite, fit_kmeans
from ._handover import HandOver, Reason
from ._inputs import FLOAT32, FLOAT64, read_for_fit, tolerate

# scikit-learn's lines, which programs may be reading.
_VERBOSE = {
    "started": "Initialization complete",
    "iteration": "Iteration {0}, inertia {1}{stop}",
    "settled": "Converged at iteration {0}: strict convergence.",
    "within": "Converged at iteration {0}: center shift {1} within tolerance {limit}.",
}


def _say(self: Any, event: str, iteration: int, numbers: list[float]) -> None:
    stop, limit = (
        "" if self._algorithm == "elkan" else ".",
        numbers[-1] if numbers and self.tol else 0,
    )
    print(_VERBOSE[event].format(iteration, *numbers, stop=stop, limit=limit))


def _refuse_what_is_not_covered(self: Any, X: Any) -> None:
    hooks = (_compat.check_sample_weight, _compat.fit_context, _compat.openmp_threads)
    if (
        not all(hooks)
        or not hasattr(self, "_check_params_vs_input")
        or not hasattr(self, "_validate_center_shape")
    ):
        raise HandOver(Reason.HOOK)
    if sparse.issparse(X):
        raise HandOver(Reason.SPARSE)
    if callable(self.init):
        raise HandOver(Reason.CALLABLE_INIT)
    if not isinstance(X, np.ndarray) and is_on_gpu(X):
        raise HandOver(Reason.FIT_ON_GPU)


def fit(self: Any, X: Any, y: Any = None, sample_weight: Any = None) -> Any:
    _refuse_what_is_not_covered(self, X)
    before = dict(vars(self))
    try:
        _compat.fit_context(prefer_skip_nested_validation=True)(_fit)(self, X, sample_weight)
    except BaseException:
        # Bad input, or Ctrl-C, leaves an earlier fit as it was.
        vars(self).clear()
        vars(self).update(before)
        raise
    distinct = np.count_nonzero(np.bincount(self.labels_))
    if distinct < self.n_clusters:
        # scikit-learn's words, since warning filters match on them.
        warnings.warn(
            f"Number of distinct clusters ({distinct}) found smaller than n_clusters "
            f"({self.n_clusters}). Possibly due to duplicate points in X.",
            ConvergenceWarning,
            stacklevel=3,
        )
    return self


def fit_transform(self: Any, X: Any, y: Any = None, sample_weight: Any = None) -> Any:
    _refuse_what_is_not_covered(self, X)
    self.fit(X, sample_weight=sample_weight)
    try:
        return _kmeans.transform(self, X)
    except HandOver:
        # Handing the whole call over would fit again.
        return self._transform(self._check_test_data(X))


def _fit(self: Any, X: Any, sample_weight: Any) -> None:
    piece, (rows, features), given_type = read_for_fit(self, X, [np.float64, np.float32])
    dtype = FLOAT32 if given_type.char == "f" else FLOAT64
    # These checks read only the shape, but for the variance, which the native fit measures.
    self._check_params_vs_input(np.zeros((min(rows, self.n_clusters), 1)))
    weights = _compat.check_sample_weight(sample_weight, np.empty((rows, 0)), dtype=dtype)
    starts = _starts(self, weights, features)
    exact_weights = None if sample_weight is None else np.require(weights, np.float64, ["C", "A"])
    limits = self.n_clusters, min(int(self.max_iter), sys.maxsize), self.tol
    say = partial(_say, self) if self.verbose else None
    try:
        result = fit_kmeans(
            piece, exact_weights, starts, limits, dtype is FLOAT64, say, context.get()
        )
    except NotFinite as error:
        tolerate(error, self, dtype)
        raise HandOver(Reason.DTYPE) from None
    centers, self.labels_, self.inertia_, self.n_iter_, self._tol = result
    self.cluster_centers_ = centers.reshape(-1, features).astype(dtype)
    self._n_features_out = self.n_clusters
    self._n_threads = _compat.openmp_threads()


def _starts(self: Any, weights: NDArray[Any], features: int) -> list[Any]:
    random, rows, k = check_random_state(self.random_state), len(weights), int(self.n_clusters)
    if not isinstance(self.init, str):
        centers = check_array(self.init, dtype=weights.dtype)
        self._validate_center_shape(np.empty((0, features)), centers)
        return [centers]
    chances, runs = weights / weights.sum(), range(self._n_init)
    if self.init == "random":
        return [random.choice(rows, size=k, replace=False, p=chances).tolist() for _ in runs]
    draws = (k - 1) * (2 + int(math.log(k)))
    return [(random.choice(rows, p=chances), random.uniform(size=draws)) for _ in runs]
