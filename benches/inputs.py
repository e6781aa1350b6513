"""Makes the rows of a workload, and the centres or coefficients that go with them."""

from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from importlib import import_module
from typing import Any

import numpy as np
import real_data
from workloads import Workload

# Maps four standard deviations either side of 0 onto the range of a byte.
BYTE_SCALE, BYTE_OFFSET = 32, 128


@lru_cache(maxsize=3)
def _normal(rows: int, features: int) -> Any:
    X = np.empty((rows, features), np.float32)
    with ThreadPoolExecutor() as pool:
        for seed, part in enumerate(np.array_split(X, 64), 1):
            pool.submit(np.random.default_rng(seed).standard_normal, out=part, dtype=np.float32)
    return X


def _normal_vectors(work: Workload) -> Any:
    """The workload's centres, or its one row of coefficients, as noise."""
    return np.random.default_rng(0).standard_normal((max(work.k, 1), work.features), np.float32)


def _real(work: Workload) -> tuple[Any, Any]:
    X = real_data.DENSE[work.source]()
    if X.shape != (work.rows, work.features):
        raise ValueError(f"The workload is {work}, but its data has the shape {X.shape}.")
    if not work.k:
        return X, _normal_vectors(work)
    if work.method == "predict":
        return X, real_data.centers(work.source, X, work.k)
    # The first rows of real data are too much alike to start a fit from.
    return X, X[np.random.default_rng(0).choice(len(X), work.k, replace=False)]


def _one_hot(work: Workload) -> tuple[Any, Any]:
    """A row whose 1 is in none of the first k columns is equally far from every centre."""
    identity = np.eye(work.features)
    columns = np.random.default_rng(0).integers(work.features, size=work.rows)
    return identity[columns], identity[: work.k]


def _rounded_to(dtype: str, X: Any, centers: Any) -> tuple[Any, Any]:
    """Float32 rows that `dtype` holds exactly, so that the reference sees what the GPU is given."""
    torch = import_module("torch")
    rows = torch.as_tensor(X)
    if dtype == "uint8":
        rows = (rows * BYTE_SCALE + BYTE_OFFSET).clip(0, 255).round()
        centers = centers * BYTE_SCALE + BYTE_OFFSET
    return rows.to(getattr(torch, dtype)).float().numpy(), centers


def make_input(work: Workload) -> tuple[Any, Any]:
    """The rows, and the centres to predict with or start from, or one row of coefficients."""
    if work.source == "one-hot":
        return _one_hot(work)
    if work.source != "noise":
        return _real(work)
    X = _normal(work.rows, work.features)
    if work.method == "fit" and work.k:
        return X, X[: work.k]
    vectors = _normal_vectors(work)
    if work.tensor_dtype:
        return _rounded_to(work.tensor_dtype, X, vectors)
    if work.data == "frame":
        import pandas as pd

        return pd.DataFrame(np.asfortranarray(X), copy=False), vectors
    if work.data == "grid":
        return X.round(), np.resize(vectors[::2].round(), vectors.shape)
    if work.data == "binary":
        return (X > 0).astype("f4"), (vectors > 0).astype("f4")
    if work.data == "unscaled":
        scales = np.geomspace(1, 1e6, work.features, dtype="f4")
        return (X + 5) * scales, (vectors + 5) * scales
    return (X.astype(float), vectors.astype(float)) if work.data == "float64" else (X, vectors)
