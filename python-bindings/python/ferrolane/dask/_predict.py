"""Lazy predictions: each block goes through an ordinary estimator on its worker."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._config import config_context
from ._graph import as_array, each
from ._samples import read_x
from ._tables import Table, numbers


def lazily(estimator: Any, model: Any, method: str, X: Any) -> Any:
    """`model.method` of each block, once X's columns have been checked against `estimator`'s."""
    x, dtype = read_x(estimator, X, reset=False, is_alone=True)
    return over(x, x.lengths, dtype, model, method)


def over(x: Table, lengths: Sequence[float], dtype: np.dtype[Any], model: Any, method: str) -> Any:
    # One row shows the result's shape and type, and must not start CUDA on the client.
    with config_context(device="cpu"):
        empty = np.asarray(getattr(model, method)(np.zeros((1, x.header.shape[1]), dtype)))[:0]
    results = each(_apply, x.blocks, dtype, model, method, empty)
    return as_array(results, lengths, empty.shape[1:], empty.dtype)


def _apply(
    block: Any, dtype: np.dtype[Any], model: Any, method: str, empty: NDArray[Any]
) -> NDArray[Any]:
    x = numbers(block, "X", dtype)
    return np.asarray(getattr(model, method)(x)) if len(x) else empty
