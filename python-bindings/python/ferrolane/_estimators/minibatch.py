"""Fitting MiniBatchKMeans.

The loop is here, since each step draws from scikit-learn's generator. Its rules for stopping and
for when to reassign centres are scikit-learn's own methods. The arithmetic is native.
"""

import contextlib
import math
from typing import Any, NamedTuple

import numpy as np
from numpy.random import RandomState
from numpy.typing import NDArray
from sklearn.utils import check_random_state

from .. import _compat, _progress
from .._arrays.csr import Csr
from .._arrays.device import to_host
from .._config import context
from .._ferrolane import (
    MAX_CLUSTERS,
    MiniBatches,
    NotFinite,
    check_sparse,
    column_spreads,
    find_not_finite,
    label_rows,
    label_rows_sparse,
    minibatch_step_sparse,
)
from .._handover import HandOver, Reason
from .draws import RowDraws
from .fitting import checked_weights, fit_or_leave_as_it_was, in_float64
from .kmeans_fit import given_centers, refuse_what_is_not_covered
from .reductions import Moments
from .seeding import rows_at, seeds

_HOOKS = ("_random_reassign", "_mini_batch_convergence")

# A random row of column-major input takes about this many times as long to read as one in order.
_GATHER_COST = 4


class _Samples(NamedTuple):
    """Finite rows, and their weights if they have any."""

    piece: Any
    rows: int
    features: int
    dtype: np.dtype[Any]
    weights: NDArray[Any] | None

    def take(self, rows: Any, *, weighted: bool = True) -> "_Samples":
        values = self.piece.take(rows) if isinstance(self.piece, Csr) else self.dense(rows)
        weights = self.weights[rows] if weighted and self.weights is not None else None
        return _Samples(values, len(rows), self.features, self.dtype, weights)

    def dense(self, rows: Any) -> NDArray[Any]:
        return rows_at(self.piece, rows, self.features, self.dtype)

    def variances(self) -> Any:
        if isinstance(self.piece, Csr):
            return column_spreads(self.piece, None, context.get())[1]
        return Moments.of(self.piece).variance

    def is_by_column(self) -> bool:
        first = self.piece[0] if isinstance(self.piece, tuple) else self.piece
        if not isinstance(first, np.ndarray) or self.features == 1:
            return False
        return first.ndim == 1 or abs(first.strides[0]) < abs(first.strides[1])

    def draws(self) -> RowDraws:
        return RowDraws(self.rows, self.weights, self.dtype)

    def labels_and_inertia(self, centers: NDArray[Any]) -> tuple[NDArray[np.int32], float]:
        label = label_rows_sparse if isinstance(self.piece, Csr) else label_rows
        return label(self.piece, in_float64(self.weights), centers, context.get())


class _Batches:
    """Draws random batches. It copies column-major rows once enough are drawn to repay that."""

    def __init__(self, samples: _Samples, size: int, fewest: int) -> None:
        self.samples, self._size, self._draws = samples, size, samples.draws()
        repays_after = samples.rows // (_GATHER_COST * size)
        self._until_copy = 0 if fewest >= repays_after else repays_after
        self._may_copy = samples.is_by_column()

    def draw(self, random: RandomState) -> _Samples:
        if self._may_copy and self._until_copy == 0:
            with contextlib.suppress(MemoryError):
                self.samples = self.samples.take(np.arange(self.samples.rows))
        self._until_copy -= 1
        if _compat.DRAWS_BY_WEIGHT:
            rows = self._draws.with_replacement(random, self._size)
            return self.samples.take(rows, weighted=False)
        return self.samples.take(random.randint(0, self.samples.rows, self._size))


def fit(self: Any, X: Any, y: Any = None, sample_weight: Any = None) -> Any:
    _refuse_early(self, X)
    fit_or_leave_as_it_was(self, X, _fit, to_host(sample_weight))
    return self


def partial_fit(self: Any, X: Any, y: Any = None, sample_weight: Any = None) -> Any:
    _refuse_early(self, X)
    is_first = not hasattr(self, "cluster_centers_")
    fit_or_leave_as_it_was(self, X, _partial_fit, to_host(sample_weight), reset=is_first)
    return self


def _refuse_early(self: Any, X: Any) -> None:
    refuse_what_is_not_covered(self)
    if not all(hasattr(self, hook) for hook in _HOOKS):
        raise HandOver(Reason.HOOK)


def _checked(
    self: Any, piece: Any, shape: tuple[int, int], dtype: np.dtype[Any], sample_weight: Any
) -> _Samples:
    """Raises or hands over before any random number is drawn."""
    # Centres that are too large are refused here, and not after a pass over the rows.
    np.empty((min(self.n_clusters, shape[0]), shape[1]))
    if isinstance(piece, Csr):
        check_sparse(piece, context.get())
    elif any(found := find_not_finite(piece, context.get())):
        raise NotFinite(found[0])
    if self.n_clusters > MAX_CLUSTERS:
        raise HandOver(Reason.TOO_MANY_CENTERS)
    weights = checked_weights(sample_weight, shape[0], dtype)
    if weights is not None and (weights.min() < 0 or not weights.any()):
        raise HandOver(Reason.NEGATIVE_WEIGHT if weights.any() else Reason.ZERO_WEIGHTS)
    return _Samples(piece, *shape, dtype, weights)


def _prepare(self: Any, samples: _Samples) -> NDArray[Any] | None:
    """Set what a first fit derives from the parameters. Return any centres that `init` gives."""
    # These checks read only the number of rows, but for the variance.
    self._check_params_vs_input(np.broadcast_to(0.0, (samples.rows, 1)))
    if self.tol:
        self._tol = samples.variances().mean() * self.tol
    self._n_threads = _compat.openmp_threads()
    self._counts = np.zeros(self.n_clusters, samples.dtype)
    self._n_since_last_reassign = 0
    return next(iter(given_centers(self, samples.features, samples.dtype)), None)


def _fit(self: Any, *checked_input: Any) -> None:
    samples = _checked(self, *checked_input)
    given, random = _prepare(self, samples), check_random_state(self.random_state)
    centers = _best_start(self, samples, given, random)

    self._ewa_inertia = self._ewa_inertia_min = None
    self._no_improvement = 0
    most_steps = int(self.max_iter) * samples.rows // int(self._batch_size)
    # No fit ends before this many steps, unless by its tolerance.
    fewest_steps = min(most_steps, self.max_no_improvement or most_steps)
    native, batches = MiniBatches(), _Batches(samples, int(self._batch_size), fewest_steps)
    for step in range(most_steps):
        batch = batches.draw(random)
        before = centers.copy() if self._tol > 0 else None
        inertia = _step(self, native, batch, centers, random)
        shift = 0 if before is None else np.square(centers - before).sum()
        self.n_steps_ = step + 1
        _progress.update("steps", step + 1, most_steps)
        if self._mini_batch_convergence(step, most_steps, samples.rows, shift, inertia):
            break

    self.n_iter_ = math.ceil(self.n_steps_ * int(self._batch_size) / samples.rows)
    _finish(self, batches.samples, centers)
    if not self.compute_labels:
        weight = samples.dtype.type(
            samples.rows if samples.weights is None else samples.weights.sum()
        )
        # After a single step there is no average, and this raises as scikit-learn does.
        self.inertia_ = self._ewa_inertia * (weight if _compat.DRAWS_BY_WEIGHT else samples.rows)


def _partial_fit(self: Any, *checked_input: Any) -> None:
    samples = _checked(self, *checked_input)
    random = getattr(self, "_random_state", check_random_state(self.random_state))
    if hasattr(self, "cluster_centers_"):
        # The step works on copies, so that an error leaves the model as it was.
        centers, self._counts = _copy_of_model(self, samples)
    else:
        centers = _start(self, samples, _prepare(self, samples), random)
    batch = samples.take(np.arange(samples.rows))
    _step(self, MiniBatches(), batch, centers, random)
    self._random_state, self.n_steps_ = random, getattr(self, "n_steps_", 0) + 1
    _finish(self, batch, centers)


def _copy_of_model(self: Any, samples: _Samples) -> tuple[NDArray[Any], NDArray[Any]]:
    centers, counts = self.cluster_centers_, getattr(self, "_counts", None)
    if not (isinstance(centers, np.ndarray) and isinstance(counts, np.ndarray)):
        raise HandOver(Reason.MODEL_TYPE)
    if not centers.dtype == counts.dtype == samples.dtype:
        raise HandOver(Reason.OTHER_TYPE)
    if counts.ndim != 1 or not counts.size or centers.shape != (len(counts), samples.features):
        raise HandOver(Reason.MODEL_SHAPE)
    if not np.isfinite(centers).all():
        raise HandOver(Reason.CENTERS_NOT_FINITE)
    return np.array(centers, order="C"), np.array(counts)


def _best_start(
    self: Any, samples: _Samples, given: NDArray[Any] | None, random: RandomState
) -> NDArray[Any]:
    """Of `n_init` starts, the first with the least inertia on a sample."""
    validation_rows = random.randint(0, samples.rows, self._init_size)
    if self._n_init == 1 and not self.verbose:
        return _start(self, samples, given, random)
    validation = samples.take(validation_rows)
    starts: list[tuple[float, NDArray[Any]]] = []
    for run in range(1, self._n_init + 1):
        if self.verbose:
            print(f"Init {run}/{self._n_init} with method {self.init if given is None else given}")
        centers = _start(self, samples, given, random)
        inertia = validation.labels_and_inertia(centers)[1]
        if self.verbose:
            print(f"Inertia for init {run}/{self._n_init}: {inertia}")
        starts = [min([*starts, (inertia, centers)], key=lambda start: start[0])]
    return starts[0][1]


def _start(
    self: Any, samples: _Samples, given: NDArray[Any] | None, random: RandomState
) -> NDArray[Any]:
    """Starting centres, which are chosen among `init_size` random rows."""
    if self._init_size < samples.rows:
        samples = samples.take(random.randint(0, samples.rows, self._init_size))
    if given is not None:
        return np.array(given, order="C")
    clusters, draws = int(self.n_clusters), samples.draws()
    if self.init == "random":
        chosen = draws.distinct(random, clusters)
    else:
        chosen = seeds(samples.piece, samples.weights, draws, random, clusters)
    return samples.dense(chosen)


def _step(
    self: Any, native: MiniBatches, batch: _Samples, centers: NDArray[Any], random: RandomState
) -> float:
    """Move `centers` and the counts in place, and return the batch's inertia before that."""
    is_due = self._random_reassign()
    model, weights = (centers, self._counts), in_float64(batch.weights)
    if isinstance(batch.piece, Csr):
        inertia = minibatch_step_sparse(batch.piece, model, weights, context.get())
    else:
        inertia = native.step((batch.piece, *model), weights, context.get())
    if is_due and self.reassignment_ratio > 0:
        _reassign(self, batch, centers, random)
    return inertia


def _reassign(self: Any, batch: _Samples, centers: NDArray[Any], random: RandomState) -> None:
    """Move the lightest centres, at most one for every two rows, to distinct rows of the batch."""
    counts = self._counts
    is_light = counts < self.reassignment_ratio * counts.max()
    if 2 * np.count_nonzero(is_light) > batch.rows:
        is_light[np.argsort(counts)[batch.rows // 2 :]] = False
    if moved := np.count_nonzero(is_light):
        rows = random.choice(batch.rows, moved, replace=False)
        if self.verbose:
            print(f"[MiniBatchKMeans] Reassigning {moved} cluster centers.")
        centers[is_light] = batch.dense(rows) if isinstance(batch.piece, Csr) else batch.piece[rows]
        # With less weight than the lightest that stays, a centre would be reassigned again at once.
        counts[is_light] = counts[~is_light].min()


def _finish(self: Any, samples: _Samples, centers: NDArray[Any]) -> None:
    self.cluster_centers_, self._n_features_out = centers, len(centers)
    if self.compute_labels:
        self.labels_, self.inertia_ = samples.labels_and_inertia(centers)
