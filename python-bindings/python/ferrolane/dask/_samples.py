"""X, y and the weights, checked and brought together block by block."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from sklearn.utils import assert_all_finite
from sklearn.utils.validation import validate_data

from .._arrays.inputs import FLOAT32, FLOAT64, Floats, aligned
from ._graph import Lazy, call
from ._tables import Table, cut_like, features, measured, table, wrong_length


@dataclass(frozen=True)
class Block:
    """Checked rows, which may be none. The type of `x` may differ from block to block."""

    x: Any
    """An array, or a SciPy CSR matrix or array."""
    y: Floats | None
    weights: Floats | None

    @property
    def rows(self) -> int:
        return int(self.x.shape[0])

    @property
    def is_sparse(self) -> bool:
        return bool(sparse.issparse(self.x))

    def shares(self) -> Floats:
        """A new array of each row's weight."""
        return np.ones(self.rows) if self.weights is None else self.weights.copy()

    def native_weights(self) -> Floats | None:
        return None if self.weights is None else aligned(self.weights)

    def __sizeof__(self) -> int:
        # Dask reads this to decide what to spill, and to move tasks to the data.
        x = (self.x.data, self.x.indices, self.x.indptr) if self.is_sparse else (self.x,)
        return sum(part.nbytes for part in (*x, self.y, self.weights) if part is not None)


class Samples(NamedTuple):
    blocks: list[Lazy]
    """Each is a `Block`."""
    x: Table
    """Its lengths are known if y or weights were cut to match."""
    y_row: tuple[int, ...]


class Census(NamedTuple):
    """What some blocks really hold."""

    rows: int
    weight: float
    x_dtypes: frozenset[np.dtype[Any]]
    """The types of the blocks that have rows."""
    is_sparse: bool
    """Whether any block is."""

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of fitted attributes: float32 if the blocks, joined, would be."""
        return FLOAT32 if np.result_type(*self.x_dtypes).char == "f" else FLOAT64


def census(block: Block) -> Census:
    x_dtypes = frozenset([block.x.dtype] if block.rows else [])
    return Census(block.rows, float(block.shares().sum()), x_dtypes, block.is_sparse)


def merge_censuses(a: Census, b: Census) -> Census:
    x_dtypes, is_sparse = a.x_dtypes | b.x_dtypes, a.is_sparse or b.is_sparse
    return Census(a.rows + b.rows, a.weight + b.weight, x_dtypes, is_sparse)


def read_x(estimator: Any, X: Any, reset: bool, is_alone: bool) -> Table:
    """This records the estimator's features, or checks them."""
    x = table(X, "X", is_alone)
    if x.header.ndim != 2 or not x.header.shape[1]:
        raise ValueError(
            f"X has rows of shape {x.header.shape[1:]}, but needs 2 dimensions and at least 1 "
            "feature: use X[:, None] or X.to_frame() for a single feature"
        )
    validate_data(estimator, x.header, reset=reset, skip_check_array=True)
    return x


def read(
    estimator: Any, X: Any, y: Any, sample_weight: Any, reset: bool, allow_nan: bool = False
) -> Samples:
    weight = float(sample_weight) if isinstance(sample_weight, Real) else None
    given = {"y": y, "sample_weight": sample_weight if weight is None else None}
    others = {name: table(data, name) for name, data in given.items() if data is not None}
    x = read_x(estimator, X, reset, not others)
    if "sample_weight" in others and others["sample_weight"].header.ndim != 1:
        raise ValueError("sample_weight has 2 dimensions, but must be 1D or a number")
    cut: dict[str, Sequence[Any]] = {
        "y": [None] * len(x.blocks),
        "sample_weight": [weight] * len(x.blocks),
    }
    if others:
        x, *sources = measured([x, *others.values()])
        cut |= {name: cut_like(t, x, name) for name, t in zip(others, sources, strict=True)}
    parts = zip(x.blocks, cut["y"], cut["sample_weight"], strict=True)
    y_row = () if y is None else others["y"].header.shape[1:]
    return Samples([call(_checked, *part, allow_nan) for part in parts], x, y_row)


def _checked(x: Any, y: Floats | None, weights: Any, allow_nan: bool) -> Block:
    x = features(x)
    if isinstance(weights, float):
        weights = np.full(x.shape[0], weights)
    for name, values in {"X": x, "y": y, "sample_weight": weights}.items():
        if values is None:
            continue
        if values.shape[0] != x.shape[0]:
            raise wrong_length("X", x.shape[0], len(values))
        assert_all_finite(values, allow_nan=allow_nan and name == "X", input_name=name)
    if weights is not None and (weights < 0).any():
        raise ValueError("sample_weight has negative values, which ferrolane.dask does not support")
    return Block(x, y, weights)


def require_some(rows: float, weight: float) -> None:
    if not rows:
        raise ValueError("X has no rows, but at least 1 is needed")
    if not weight:
        raise ValueError("sample_weight is all zero, but at least 1 row must have a weight")
