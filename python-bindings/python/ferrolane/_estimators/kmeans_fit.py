"""Fitting KMeans. Random numbers are drawn here, just as scikit-learn draws them."""

import sys
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.random import RandomState
from numpy.typing import NDArray
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_array, check_random_state

from .. import _compat
from .._arrays.csr import Csr
from .._arrays.device import to_host
from .._arrays.inputs import FLOAT64
from .._config import context
from .._ferrolane import MAX_CLUSTERS, DeviceArray, check_sparse, fit_kmeans, fit_kmeans_sparse
from .._handover import HandOver, Reason
from . import kmeans
from .draws import RowDraws, plus_plus_draws
from .fitting import (
    checked_weights,
    fit_or_leave_as_it_was,
    in_float64,
    refuse_if_hooks_are_missing,
)

# Up to this many values, X is copied to break ties as scikit-learn does when a cluster is empty.
# That covers the 200,000 rows that KBinsDiscretizer samples.
_SMALL_INPUT = 1 << 18

# Centres of this many values repay looking for the empty columns of sparse input.
_LARGE_CENTERS = 1 << 15

# scikit-learn's lines, which programs may be reading, and one of ours for the seeding.
_VERBOSE = {
    "seeded": "Seeding: {0} of {clusters} centers chosen.",
    "started": "Initialization complete",
    "iteration": "Iteration {0}, inertia {1}{stop}",
    "settled": "Converged at iteration {0}: strict convergence.",
    "within": "Converged at iteration {0}: center shift {1} within tolerance {limit}.",
}


class Job(NamedTuple):
    """The settings of a native fit."""

    starts: list[Any]
    """For each run: its centres, its rows, or a first row and the uniform draws of k-means++."""
    clusters: int
    max_iter: int
    tol: float
    double: bool
    """Whether the centres are kept in float64."""
    say: Callable[[str, int, list[float]], None] | None
    """Gets the events that `verbose` prints."""


def job_of(self: Any, starts: list[Any], dtype: np.dtype[Any]) -> Job:
    max_iter = min(int(self.max_iter), sys.maxsize)
    say = partial(_say, self) if self.verbose else None
    return Job(starts, self.n_clusters, max_iter, self.tol, dtype is FLOAT64, say)


def _say(self: Any, event: str, iteration: int, numbers: list[float]) -> None:
    stop, limit = (
        "" if self._algorithm == "elkan" else ".",
        numbers[-1] if numbers and self.tol else 0,
    )
    print(
        _VERBOSE[event].format(
            iteration, *numbers, stop=stop, limit=limit, clusters=self.n_clusters
        )
    )


def refuse_what_is_not_covered(self: Any) -> None:
    refuse_if_hooks_are_missing()
    hooks = ("_check_params_vs_input", "_validate_center_shape")
    if not _compat.openmp_threads or not all(hasattr(self, hook) for hook in hooks):
        raise HandOver(Reason.HOOK)
    if callable(self.init):
        raise HandOver(Reason.CALLABLE_INIT)


def fit(self: Any, X: Any, y: Any = None, sample_weight: Any = None) -> Any:
    refuse_what_is_not_covered(self)
    fit_or_leave_as_it_was(self, X, _fit, to_host(sample_weight))
    # The first labels usually show every cluster, and counting them all can take longer than a fit.
    distinct = np.count_nonzero(np.bincount(self.labels_[: 100 * int(self.n_clusters)]))
    if distinct < self.n_clusters:
        distinct = np.count_nonzero(np.bincount(self.labels_))
    warn_if_too_few(self, int(distinct))
    return self


def warn_if_too_few(self: Any, distinct: int) -> None:
    """Warn in scikit-learn's words and from its line, since warning filters match on both."""

    def warn(self: Any) -> None:
        warnings.warn(
            f"Number of distinct clusters ({distinct}) found smaller than n_clusters "
            f"({self.n_clusters}). Possibly due to duplicate points in X.",
            ConvergenceWarning,
            stacklevel=2,
        )

    if distinct < self.n_clusters:
        # Stock's warning is attributed to this decorator, which is the caller of its `fit`.
        _compat.fit_context(prefer_skip_nested_validation=True)(warn)(self)


def fit_transform(self: Any, X: Any, y: Any = None, sample_weight: Any = None) -> Any:
    refuse_what_is_not_covered(self)
    self.fit(X, sample_weight=sample_weight)
    try:
        return kmeans.transform(self, X)
    except HandOver:
        # Handing the whole call over would fit again.
        return self._transform(self._check_test_data(X))


def _fit(
    self: Any, piece: Any, shape: tuple[int, int], dtype: np.dtype[Any], sample_weight: Any
) -> None:
    rows, features = shape
    if rows >= self.n_clusters > MAX_CLUSTERS:
        raise ValueError(f"n_clusters is {self.n_clusters}, but must be from 1 to {MAX_CLUSTERS}")
    # These checks read only the shape, but for the variance, which the native fit measures.
    self._check_params_vs_input(np.zeros((min(rows, self.n_clusters), 1)))
    weights = checked_weights(sample_weight, rows, dtype)
    choose = RowDraws(rows, weights, dtype).distinct
    starts = given_centers(self, features, dtype) or random_starts(self, choose)
    job = job_of(self, starts, dtype)
    if isinstance(piece, Csr):
        clustered = _fit_sparse(piece, in_float64(weights), job, isinstance(self.init, str))
    else:
        is_small = rows * features <= _SMALL_INPUT and not isinstance(piece, DeviceArray)
        farthest = partial(_farthest_rows, piece, dtype) if is_small else None
        clustered = fit_kmeans(piece, in_float64(weights), job, farthest, context.get())
    set_attributes(self, clustered, dtype)


def _fit_sparse(csr: Csr, weights: Any, job: Job, starts_at_rows: bool) -> tuple[Any, ...]:
    """Every step reads and writes whole centres, so columns that will stay zero are left out."""
    features = csr.shape[1]
    is_mostly_empty = len(csr.data) < features and job.clusters * features >= _LARGE_CENTERS
    if not (starts_at_rows and is_mostly_empty):
        return fit_kmeans_sparse(csr, weights, job, context.get())
    centers = np.zeros((job.clusters, features), csr.data.dtype)
    check_sparse(csr, context.get())
    narrow, used = csr.without_empty_columns()
    # The tolerance is a share of the mean variance of all the columns.
    job = job._replace(tol=job.tol * len(used) / features)
    centers[:, used], *rest = fit_kmeans_sparse(narrow, weights, job, context.get())
    return centers, *rest


def set_attributes(self: Any, clustered: tuple[Any, ...], dtype: np.dtype[Any]) -> None:
    centers, self.labels_, self.inertia_, self.n_iter_, self._tol = clustered
    self.cluster_centers_ = centers.astype(dtype, copy=False)
    self._n_features_out = self.n_clusters
    self._n_threads = _compat.openmp_threads()


def _farthest_rows(
    piece: Any, dtype: np.dtype[Any], centers: NDArray[Any], labels: NDArray[Any], count: int
) -> list[int]:
    """The rows that scikit-learn gives to `count` empty clusters.

    Among ties, its choice is made by the rounding of centred data, and then by `np.argpartition`,
    whose order depends on the CPU. So only the same steps give the same rows.
    """
    X = np.array(np.column_stack(piece) if isinstance(piece, tuple) else piece, dtype, order="C")
    with np.errstate(all="ignore"):
        mean = X.mean(axis=0)
        centred = (centers - mean).astype(dtype)
        distances = np.square(X - mean - centred[labels]).sum(axis=1)
    rows: list[int] = np.argpartition(distances, -count)[::-1][:count].tolist()
    return rows


def given_centers(self: Any, features: int, dtype: np.dtype[Any]) -> list[Any]:
    """The one start that `init` gives as an array, or no start if it names a method."""
    if isinstance(self.init, str):
        return []
    centers = check_array(to_host(self.init), dtype=dtype)
    self._validate_center_shape(np.empty((0, features)), centers)
    return [np.asarray(centers)]


def random_starts(self: Any, choose: Callable[[RandomState, int], list[int]]) -> list[Any]:
    """A start for each run. `choose` draws a number of distinct rows by their weights."""
    random, k = check_random_state(self.random_state), int(self.n_clusters)
    if self.init == "random":
        return [choose(random, k) for _ in range(self._n_init)]
    return [(choose(random, 1)[0], plus_plus_draws(random, k)) for _ in range(self._n_init)]
