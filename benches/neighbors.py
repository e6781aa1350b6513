"""Time neighbours, DBSCAN and silhouettes beside the peers, and check the answers."""

import argparse
import sys
from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np
import real_data
import timing
from numpy.typing import NDArray
from results_table import Line, duration, medians, print_table, verdict
from scipy.spatial.distance import cdist
from sklearn import cluster, metrics, neighbors
from sklearn.datasets import make_blobs
from workloads import FAISS, INTELEX, OURS, SKLEARN, TORCH

import ferrolane

NEIGHBORS = 10

# Neighbours are checked in float64 for this many queries.
CHECKED_QUERIES = 24

# PyTorch's matrix of distances is made this many values at a time.
TORCH_VALUES = 1 << 29

Array = NDArray[Any]
Calls = dict[str, timing.Call]


def noise(rows: int, features: int) -> Array:
    return np.random.default_rng(0).standard_normal((rows, features), np.float32)


def blobs(rows: int, features: int) -> Array:
    return np.asarray(make_blobs(rows, features, centers=30, random_state=0)[0], np.float32)


class Row(NamedTuple):
    call: str
    data: str
    make: Callable[[], Array]
    size: float
    """The queries, which are the training rows if 0; or `eps`; or the number of clusters."""
    target: tuple[float, tuple[str, ...]]
    """How many times faster it should be than the fastest of some peers."""


EITHER = SKLEARN, INTELEX

TWO_CORES = [
    Row("kneighbors", "patches", real_data.patches, 10_000, (2, EITHER)),
    Row("kneighbors", "table", real_data.table, 10_000, (2, EITHER)),
    Row("kneighbors", "embeddings", real_data.embeddings, 5000, (1.3, EITHER)),
    Row("kneighbors", "noise", partial(noise, 1_000_001, 128), 1, (1, (SKLEARN,))),
    Row("kneighbors", "noise", partial(noise, 1_010_000, 3), 10_000, (1, (SKLEARN,))),
    Row("DBSCAN", "table", lambda: real_data.table()[:100_000], 0.5, (2, EITHER)),
    Row("silhouette", "blobs", partial(blobs, 30_000, 32), 8, (8, (SKLEARN,))),
]

GPU_MACHINE = [
    Row("kneighbors", "noise", partial(noise, 32_000, 128), 0, (3, (TORCH,))),
    Row("kneighbors", "noise", partial(noise, 1_010_000, 128), 10_000, (4, (TORCH,))),
    Row("kneighbors", "patches", real_data.patches, 10_000, (4, (TORCH,))),
    Row("kneighbors", "noise", partial(noise, 1_000_001, 128), 1, (10, (SKLEARN,))),
    Row("kneighbors", "noise", partial(noise, 1_010_000, 3), 10_000, (1, (SKLEARN,))),
    Row("DBSCAN", "blobs", partial(blobs, 200_000, 32), 5.5, (100, (SKLEARN,))),
    Row("DBSCAN", "blobs", partial(blobs, 200_000, 3), 0.3, (10, (SKLEARN,))),
    Row("silhouette", "blobs", partial(blobs, 30_000, 32), 8, (200, (SKLEARN,))),
]


def in_torch(train: Array, queries: Array) -> timing.Call:
    """The training rows are on the GPU already. The queries and results cross the bus."""
    torch = import_module("torch")
    there = torch.as_tensor(train, device="cuda")
    squares, height = there.square().sum(1), max(1, TORCH_VALUES // len(train))

    def call() -> Any:
        parts = torch.as_tensor(queries, device="cuda").split(height)
        scores = (torch.addmm(squares, part, there.T, alpha=-2) for part in parts)
        found = [each.topk(NEIGHBORS, largest=False) for each in scores]
        return [torch.cat(column).cpu() for column in zip(*found, strict=True)]

    return call


def kneighbors(row: Row, X: Array, sides: list[str]) -> tuple[Calls, Callable[[Any], bool]]:
    """The queries are held out of the training rows. The fit is not timed."""
    is_query = np.random.default_rng(1).permutation(len(X)) < row.size
    train, queries = (X[~is_query], X[is_query]) if row.size else (X, X)
    classes = {OURS: ferrolane.NearestNeighbors, SKLEARN: neighbors.NearestNeighbors}
    if INTELEX in sides:
        classes[INTELEX] = import_module("sklearnex.neighbors").NearestNeighbors
    calls: Calls = {
        side: partial(cls(n_neighbors=NEIGHBORS).fit(train).kneighbors, queries)
        for side, cls in classes.items()
        if side in sides
    }
    if FAISS in sides:
        index = import_module("faiss").IndexFlatL2(X.shape[1])
        index.add(train.astype(np.float32))
        calls[FAISS] = partial(index.search, queries.astype(np.float32), NEIGHBORS)
    if TORCH in sides:
        calls[TORCH] = in_torch(train, queries)

    def is_right(results: Any) -> bool:
        step = -(-len(queries) // CHECKED_QUERIES)
        exact = np.sort(cdist(queries[::step], train))[:, :NEIGHBORS]
        distances, indices = (each[::step] for each in results[OURS])
        theirs = np.linalg.norm(train[indices].astype(float) - queries[::step, None], axis=2)
        return all(np.allclose(each, exact, rtol=1e-12, atol=0) for each in (distances, theirs))

    return calls, is_right


def dbscan(row: Row, X: Array, sides: list[str]) -> tuple[Calls, Callable[[Any], bool]]:
    classes = {OURS: ferrolane.DBSCAN, SKLEARN: cluster.DBSCAN}
    if INTELEX in sides:
        classes[INTELEX] = import_module("sklearnex.cluster").DBSCAN
    calls: Calls = {side: partial(cls(row.size).fit_predict, X) for side, cls in classes.items()}
    return calls, lambda results: np.array_equal(results[OURS], results[SKLEARN])


def silhouette(row: Row, X: Array, sides: list[str]) -> tuple[Calls, Callable[[Any], bool]]:
    labels = cluster.KMeans(int(row.size), random_state=0).fit_predict(X)

    def accelerated() -> Any:
        ferrolane.install()
        try:
            return metrics.silhouette_score(X, labels)
        finally:
            ferrolane.uninstall()

    calls: Calls = {OURS: accelerated, SKLEARN: partial(metrics.silhouette_score, X, labels)}
    return calls, lambda results: bool(abs(results[OURS] - results[SKLEARN]) < 1e-5)


WORKLOADS = {"kneighbors": kneighbors, "DBSCAN": dbscan, "silhouette": silhouette}


def run(row: Row, sides: list[str], arguments: argparse.Namespace) -> Line:
    X, (target, peers) = row.make(), row.target
    # On a GPU machine, only the peers that a target names are timed.
    timed = [OURS, *peers] if TORCH in sides else sides
    calls, is_right = WORKLOADS[row.call](row, X, timed)
    timings = timing.measure(calls, set(calls) - {OURS, TORCH}, arguments.seconds, arguments.calls)
    peer = min((side for side in peers if side in timings), key=lambda side: timings[side].median)
    result = verdict(timings[peer].median / timings[OURS].median, target, peer)
    size = {"kneighbors": f"{int(row.size) or len(X):,} queries", "DBSCAN": f"eps {row.size}"}
    name = f"{row.call}, {row.data} {len(X):,} x {X.shape[1]:,}"
    name += f", {size[row.call]}" if row.call in size else ""
    cells = [name, duration(timings[OURS].first), *medians(timings, sides), result]
    return Line(cells, is_right({side: each.result for side, each in timings.items()}))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=0.5, help="of timing for the slowest side")
    parser.add_argument("--calls", type=int, help="the timed calls of each side")
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    arguments, sides = parser.parse_args(), [OURS, SKLEARN]
    has_gpu = bool(find_spec("torch") and import_module("torch").cuda.is_available())
    if has_gpu:
        # Starting CUDA is no part of a warm call.
        ferrolane.info()
        sides.append(TORCH)
    else:
        sides += [
            side for side, name in ((INTELEX, "sklearnex"), (FAISS, "faiss")) if find_spec(name)
        ]
    workloads = (
        (f"{row.call} on {row.data}", partial(run, row, sides, arguments))
        for row in (GPU_MACHINE if has_gpu else TWO_CORES)
        if row.call in arguments.only
    )
    return print_table([f"{OURS}, first call", *sides], workloads)


if __name__ == "__main__":
    sys.exit(main())
