"""The function `kmeans_plusplus`, and the steps of it that MiniBatchKMeans shares."""

from numbers import Integral
from typing import Any

import numpy as np
from numpy.random import RandomState
from numpy.typing import NDArray
from scipy import sparse
from sklearn.utils import check_random_state

from .. import _progress
from .._arrays.csr import Csr, as_csr
from .._arrays.device import is_on_gpu, to_host
from .._arrays.inputs import FLOAT32, FLOAT64, read_array
from .._config import context
from .._ferrolane import (
    MAX_CLUSTERS,
    MAX_TRIALS,
    NotFinite,
    check_sparse,
    find_not_finite,
    seed_kmeans,
    seed_kmeans_sparse,
    take_rows,
)
from .._handover import HandOver, Reason
from .draws import RowDraws, plus_plus_draws
from .fitting import checked_weights, in_float64, refuse_if_hooks_are_missing


def kmeans_plusplus(
    X: Any,
    n_clusters: Any,
    *,
    sample_weight: Any = None,
    x_squared_norms: Any = None,
    random_state: Any = None,
    n_local_trials: Any = None,
) -> tuple[NDArray[Any], NDArray[Any]]:
    refuse_if_hooks_are_missing()
    piece, (rows, features), dtype = _read(X)
    trials = 1 if n_local_trials is None else n_local_trials
    if not (_is_count(n_clusters, rows) and _is_count(trials, np.inf)):
        raise HandOver(Reason.PARAMETER)
    if n_clusters > MAX_CLUSTERS or trials > MAX_TRIALS:
        raise HandOver(Reason.MANY_TRIALS if trials > MAX_TRIALS else Reason.TOO_MANY_CENTERS)
    if np.isscalar(sample_weight) or not _are_norms(to_host(x_squared_norms), rows):
        raise HandOver(Reason.PARAMETER)
    try:
        random = check_random_state(random_state)
    except ValueError:
        raise HandOver(Reason.PARAMETER) from None
    # No random number has been drawn yet, so scikit-learn can still take the call and raise.
    if random_state is np.random or not _is_finite(piece):
        raise HandOver(Reason.PARAMETER if random_state is np.random else Reason.NOT_FINITE)
    weights = checked_weights(to_host(sample_weight), rows, dtype)
    draws = RowDraws(rows, weights, dtype)
    with _progress.Bar("kmeans_plusplus"):
        chosen = seeds(piece, weights, draws, random, int(n_clusters), n_local_trials)
    return rows_at(piece, chosen, features, dtype), np.array(chosen)


def _read(X: Any) -> tuple[Any, tuple[int, int], np.dtype[Any]]:
    """X in one piece, with its shape and its float type."""
    if sparse.issparse(X) and X.format == "csr" and X.dtype in (FLOAT32, FLOAT64):
        csr = as_csr(X)
        return csr, csr.shape, csr.dtype
    is_float_array = type(X) in (np.ndarray, np.memmap) and X.dtype in (FLOAT32, FLOAT64)
    if not (is_float_array or is_on_gpu(X)):
        raise HandOver(Reason.NOT_FLOAT_ARRAY)
    rows, features = read_array(X, [np.float64, np.float32])
    dtype = FLOAT32 if rows.dtype.char == "f" else FLOAT64
    return next(iter(rows.pieces)), (rows.length, features), dtype


def _is_finite(piece: Any) -> bool:
    if not isinstance(piece, Csr):
        return not any(find_not_finite(piece, context.get()))
    try:
        check_sparse(piece, context.get())
    except NotFinite:
        return False
    return True


def _is_count(value: object, most: float) -> bool:
    return isinstance(value, Integral) and 1 <= int(value) <= most


def _are_norms(norms: Any, rows: int) -> bool:
    """Whether scikit-learn would accept them. Distances here come from differences instead."""
    if norms is None:
        return True
    values = np.asarray(norms)
    return (
        values.shape == (rows,) and values.dtype.kind in "fiu" and bool(np.isfinite(values).all())
    )


def seeds(
    piece: Any,
    weights: NDArray[Any] | None,
    draws: RowDraws,
    random: RandomState,
    clusters: int,
    trials: int | None = None,
) -> list[int]:
    """The rows that k-means++ chooses."""
    start = draws.distinct(random, 1)[0], plus_plus_draws(random, clusters, trials)
    seed = seed_kmeans_sparse if isinstance(piece, Csr) else seed_kmeans
    return seed(piece, in_float64(weights), start, clusters, context.get())


def rows_at(piece: Any, rows: Any, features: int, dtype: np.dtype[Any]) -> NDArray[Any]:
    """`X[rows]` as a NumPy array of `dtype`, wherever X is."""
    if isinstance(piece, Csr):
        return piece.dense_rows(rows)
    out = np.empty((len(rows), features), dtype)
    take_rows(piece, np.asarray(rows, np.uintp), out, dtype is FLOAT64, context.get())
    return out
