"""The passes of KMeans over one block, and how their results merge. These run on the workers."""

from hashlib import sha256
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .. import KMeans
from .._arrays.csr import as_csr
from .._arrays.inputs import Floats, aligned
from .._config import context
from .._estimators.reductions import Moments
from .._ferrolane import sum_by_label, sum_by_label_sparse
from ._samples import Block
from ._summaries import summed_up

Labels = NDArray[np.int32]


def model_of(centers: NDArray[Any]) -> Any:
    """An ordinary estimator, which routes each call by its worker's settings."""
    model = KMeans(len(centers))
    model.cluster_centers_, model._n_features_out, model._n_threads = centers, len(centers), 1
    return model


def _labels(block: Block, model: Any) -> Labels:
    labels: Labels = model.predict(block.x)
    return labels


class Step(NamedTuple):
    sums: Floats
    """For each cluster, its rows' weighted offsets from the origin, and then their weight."""
    digest: bytes
    """A hash of the labels. It shows whether any has changed, though none is kept."""


def step(block: Block, model: Any, origin: Floats, moves: dict[int, int] | None = None) -> Step:
    """`moves` gives some rows another label than their nearest centre's."""
    labels, clusters = _labels(block, model), model.n_clusters
    for row, cluster in (moves or {}).items():
        labels[row] = cluster
    weights = block.native_weights()
    summed = labels, weights, clusters, aligned(origin), context.get()
    sums = (
        sum_by_label_sparse(as_csr(block.x), *summed)
        if block.is_sparse
        else sum_by_label(block.x, *summed)
    )
    return Step(sums.reshape(clusters, -1), sha256(labels.data).digest())


def merge_steps(a: Step, b: Step) -> Step:
    return Step(a.sums + b.sums, sha256(a.digest + b.digest).digest())


class Farthest(NamedTuple):
    wanted: int
    rows: list[tuple[float, int, int]]
    """The negated squared distance, the block and the row of at most `wanted` rows, in order."""
    is_apart: bool
    """Whether any row is farther from its centre than rounding explains."""


def farthest(block: Block, index: int, model: Any, count: int, rounding: Floats) -> Farthest:
    labels = _labels(block, model)
    distances = _own_distances(block, model, labels)
    order = np.argsort(-distances, kind="stable")[:count]
    rows = [(-float(distances[row]), index, int(row)) for row in order]
    return Farthest(count, rows, bool((distances > rounding[labels]).any()))


def _own_distances(block: Block, model: Any, labels: Labels) -> Floats:
    """Each row's squared distance to the centre of its label."""
    distances = np.empty(block.rows)
    if not block.is_sparse:
        offsets = block.x - model.cluster_centers_[labels]
        return np.einsum("ij,ij->i", offsets, offsets, out=distances)
    for cluster in np.unique(labels):
        rows, alone = np.flatnonzero(labels == cluster), model_of(model.cluster_centers_[[cluster]])
        distances[rows] = np.square(alone.transform(block.x[rows])[:, 0])
    return distances


def merge_farthest(a: Farthest, b: Farthest) -> Farthest:
    return Farthest(a.wanted, sorted(a.rows + b.rows)[: a.wanted], a.is_apart or b.is_apart)


def inertia(block: Block, model: Any) -> float:
    # scikit-learn's checks refuse a block with no rows, or with no weight.
    if not block.rows or (block.weights is not None and not block.weights.any()):
        return 0.0
    return -float(model.score(block.x, sample_weight=block.weights))


def sizes(block: Block, model: Any) -> NDArray[np.intp]:
    return np.bincount(_labels(block, model), minlength=model.n_clusters)


def pairs(block: Block, first: Any, second: Any) -> NDArray[np.int64]:
    """For each label by `first`, its rows' greatest label by `second`, and the negated least."""
    keys, values = _labels(block, first), _labels(block, second).astype(np.int64)
    extremes = np.full((2, first.n_clusters), -first.n_clusters, np.int64)
    np.maximum.at(extremes[0], keys, values)
    np.maximum.at(extremes[1], keys, -values)
    return extremes


def moments(block: Block) -> Moments:
    found: Moments = summed_up(Block(block.x, None, None), Moments).summary
    return found


def rows_at(block: Block, rows: list[int]) -> tuple[list[int], Floats]:
    values = block.x[rows].astype(np.float64)
    return rows, values.toarray() if block.is_sparse else values


def rows_reached(
    block: Block, potentials: Floats, targets: list[float]
) -> tuple[list[int], Floats]:
    """The first row at which the running sum of `potentials` reaches each target, or the last."""
    return rows_at(block, np.cumsum(potentials)[:-1].searchsorted(targets).tolist())


def trial_potentials(block: Block, potentials: Floats | None, model: Any) -> Floats:
    """Each row's potential if each centre of `model` were added, as `[centre, row]`."""
    distances = np.asarray(model.transform(block.x)).T
    new: Floats = np.square(distances, dtype=np.float64, order="C")
    if block.weights is not None:
        new *= block.weights
    return new if potentials is None else np.minimum(new, potentials, out=new)
