"""The searches of the neighbours models. Their predictions and graphs are made from these."""

from collections.abc import Callable
from itertools import pairwise
from numbers import Integral, Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._arrays.device import like, to_host
from .._arrays.inputs import FLOAT32, FLOAT64, as_rows, read
from .._config import context
from .._handover import HandOver, Reason
from .distances import finite, packed, refuse_sparse
from .models import declared_rows
from .training_rows import TrainingRows, training_rows


def kneighbors(
    self: Any, X: Any = None, n_neighbors: Any = None, return_distance: Any = True
) -> Any:
    train = training_rows(self)
    count = self.n_neighbors if n_neighbors is None else n_neighbors
    if not isinstance(count, Integral) or not 1 <= int(count) <= len(train.source) - (X is None):
        raise HandOver(Reason.PARAMETER)
    queries, length, dtype = _queries(self, train, X)
    searcher, rows = train.searcher(length)
    distances, indices = searcher.nearest(rows, queries, int(count), context.get())
    found = like(X, indices.reshape(length, -1))
    if not return_distance:
        return found
    return like(X, distances.astype(dtype, copy=False).reshape(length, -1)), found


def radius_neighbors(
    self: Any,
    X: Any = None,
    radius: Any = None,
    return_distance: Any = True,
    sort_results: Any = False,
) -> Any:
    train = training_rows(self)
    radius = self.radius if radius is None else radius
    is_valid = isinstance(radius, Real) and float(radius) >= 0
    if not is_valid or (sort_results and not return_distance):
        raise HandOver(Reason.PARAMETER)
    queries, length, dtype = _queries(self, train, X)
    searcher, rows = train.searcher(length)
    found = searcher.within(rows, queries, float(radius), bool(sort_results), context.get())
    distances, indices, pointers = found
    if not return_distance:
        return _split(indices, pointers)
    return _split(distances.astype(dtype, copy=False), pointers), _split(indices, pointers)


def _queries(self: Any, train: TrainingRows, X: Any) -> tuple[NDArray[Any] | None, int, Any]:
    """X, checked and packed; the number of queries; and the type of scikit-learn's distances."""
    refuse_sparse(X)
    host = X if X is None or type(X) is np.ndarray else to_host(X, keeps_type=True)
    # This comes before X is checked, since scikit-learn would repeat the check's warnings.
    if self._fit_method != "brute" and host is X:
        train.refuse_if_tree_is_faster(len(train.source) if X is None else declared_rows(X) or 1)
    if X is None:
        return None, len(train.source), _distance_type(train, train.source)
    rows = as_rows(read(self, host, train.source.shape[1], "numeric"))
    pieces: list[Any] = [
        np.column_stack(each) if type(each) is tuple else each for each in rows.pieces
    ]
    joined = pieces[0] if len(pieces) == 1 else np.concatenate(pieces)
    return finite(packed(joined), self), len(joined), _distance_type(train, joined)


def _distance_type(train: TrainingRows, queries: NDArray[Any]) -> Any:
    """Only cosine distances between float32 rows are float32."""
    is_single = train.is_cosine and train.source.dtype == queries.dtype == FLOAT32
    return FLOAT32 if is_single else FLOAT64


def _split(values: NDArray[Any], pointers: NDArray[np.intp]) -> NDArray[np.object_]:
    runs = (values[start:stop] for start, stop in pairwise(pointers.tolist()))
    return np.fromiter(runs, object, len(pointers) - 1)


def call_on_host(self: Any, stock: Callable[..., Any], /, X: Any, *args: Any, **kwargs: Any) -> Any:
    """The model keeps its training rows on the host, where a pickle needs them."""
    on_host = {name: to_host(value) for name, value in kwargs.items()}
    return stock(self, to_host(X, keeps_type=True), *map(to_host, args), **on_host)


def predict_on_gpu(
    self: Any, stock: Callable[..., Any], /, X: Any, *args: Any, **kwargs: Any
) -> Any:
    """scikit-learn's votes and means cannot read arrays on the GPU."""
    return like(X, call_on_host(self, stock, X, *args, **kwargs))
