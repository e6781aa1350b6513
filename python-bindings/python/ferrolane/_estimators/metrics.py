"""The functions of `sklearn.metrics` that measure distances between rows."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.metrics.pairwise import check_pairwise_arrays
from sklearn.preprocessing import LabelEncoder
from sklearn.utils import check_random_state, check_X_y

from .._arrays.device import is_on_gpu, like, to_host
from .._arrays.frames import REAL
from .._arrays.inputs import FITS_FLOAT32, FLOAT32, FLOAT64, finite_or_handed_over, refuse_array_api
from .._config import context
from .._ferrolane import Model, Searcher, silhouettes
from .._handover import HandOver, Reason
from .distances import finite, is_cosine, packed, refuse_sparse
from .models import suits_gpu

# On the CPU, differences of rows with more bytes than this are slower than scikit-learn's products.
_WIDEST_ROW = 6 << 10

# Up to this many rows, with this many queries for each, are searched as the centres of KMeans are.
_MOST_CENTRES, _QUERIES_PER_CENTRE = 4096, 8


def silhouette_samples(X: Any, labels: Any, *, metric: Any = "euclidean", **kwds: Any) -> Any:
    cosine = is_cosine(metric, kwds.keys() - {"n_jobs", "working_memory"})
    rows = _on_host(X)
    if not cosine and _row_bytes(rows) > _WIDEST_ROW and not suits_gpu(X):
        raise HandOver(Reason.WIDE_ROWS)
    rows, labels = check_X_y(rows, to_host(labels), accept_sparse=["csr"])
    dtype, rows = FLOAT32 if rows.dtype == FLOAT32 else FLOAT64, _finite(rows)
    encoder = LabelEncoder()
    numbers = encoder.fit_transform(labels).astype(np.uintp)
    if not 1 < len(encoder.classes_) < len(rows):
        raise HandOver(Reason.PARAMETER)
    return like(X, silhouettes(rows, numbers, cosine, context.get()).astype(dtype, copy=False))


def silhouette_score(
    X: Any,
    labels: Any,
    *,
    metric: Any = "euclidean",
    sample_size: Any = None,
    random_state: Any = None,
    **kwds: Any,
) -> float:
    is_cosine(metric, kwds.keys() - {"n_jobs", "working_memory"})
    rows, labels = _on_host(X), to_host(labels)
    if sample_size is None:
        return float(np.mean(silhouette_samples(rows, labels, metric=metric)))
    rows, labels = check_X_y(rows, labels, accept_sparse=["csc", "csr"])
    random = check_random_state(random_state)
    state, chosen = random.get_state(), random.permutation(rows.shape[0])[:sample_size]
    try:
        return float(np.mean(silhouette_samples(rows[chosen], labels[chosen], metric=metric)))
    except HandOver:
        random.set_state(state)
        raise


def pairwise_distances_argmin_min(
    X: Any, Y: Any, *, axis: Any = 1, metric: Any = "euclidean", metric_kwargs: Any = None
) -> tuple[Any, Any]:
    indices, distances = _nearest(X, Y, axis, is_cosine(metric, metric_kwargs), True)
    return like(X, indices), like(X, distances)


def pairwise_distances_argmin(
    X: Any, Y: Any, *, axis: Any = 1, metric: Any = "euclidean", metric_kwargs: Any = None
) -> Any:
    return like(X, _nearest(X, Y, axis, is_cosine(metric, metric_kwargs), False)[0])


def _nearest(X: Any, Y: Any, axis: int, cosine: bool, measures: bool) -> tuple[Any, Any]:
    """The index of each query's nearest row and, at least if it `measures`, the distance."""
    both, settings = check_pairwise_arrays(_on_host(X), _on_host(Y)), context.get()
    queries, rows = both[::-1] if axis == 0 else both
    rows = _finite(rows)
    if cosine or len(rows) > min(_MOST_CENTRES, len(queries) // _QUERIES_PER_CENTRE):
        searcher = Searcher(rows, np.empty(0, np.uint8), cosine, settings)
        distances, indices = searcher.nearest(rows, _finite(queries), 1, settings)
        return indices, distances.astype(rows.dtype if cosine else FLOAT64, copy=False)
    model, double = Model.kmeans(rows), rows.dtype == FLOAT64
    labels, squares = np.empty(len(queries), np.int32), np.empty(len(queries) * measures)
    with finite_or_handed_over(None, rows.dtype):
        model.fill(queries, labels, False, double, settings, False)
        if measures:
            model.fill_squared_distances(queries, squares, double, settings)
    return labels.astype(np.intp), np.sqrt(squares, out=squares)


def _on_host(X: Any) -> Any:
    refuse_sparse(X)
    if is_on_gpu(X):
        return to_host(X, keeps_type=True)
    refuse_array_api(X)
    return X


def _row_bytes(X: Any) -> int:
    """The size of a packed row, found without converting X. A frame counts as float64."""
    shape: Any = getattr(X, "shape", ())
    is_single = isinstance(X, np.ndarray) and X.dtype.char in FITS_FLOAT32
    return int(shape[1]) * (4 if is_single else 8) if len(shape) == 2 else 0


def _finite(X: NDArray[Any]) -> NDArray[Any]:
    """X, packed. scikit-learn has checked it, but may have assumed that it is finite."""
    refuse_sparse(X)
    if X.dtype.char not in REAL:
        raise HandOver(Reason.DTYPE)
    return finite(packed(X))
