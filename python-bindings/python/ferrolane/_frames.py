"""pandas and polars frames as NumPy views of their columns."""

import sys
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

Columns = tuple[NDArray[Any], ...]

REAL = frozenset("?bBhHiIlLqQefd")
"""NumPy's letters for the types that are read as they are."""

_POLARS_REAL = {"Boolean", "Float32", "Float64"} | {
    f"{sign}Int{bits}" for sign in ("", "U") for bits in (8, 16, 32, 64)
}

# A polars frame that is stored in pieces is joined this many bytes at a time.
_JOINED_BYTES = 32 << 20


def pieces(X: Any) -> tuple[Iterable[Columns], np.dtype[Any]] | None:
    """Runs of rows and their common type, or None if X is not a frame of plain real columns."""
    pandas, polars = sys.modules.get("pandas"), sys.modules.get("polars")
    if pandas and isinstance(X, pandas.DataFrame):
        return _pandas(X)
    if polars and isinstance(X, polars.DataFrame):
        return _polars(X)
    return None


def is_named_as(X: Any, names: object) -> bool:
    """Whether a frame plainly has these `feature_names_in_`, or with None has no names."""
    pandas = sys.modules.get("pandas")
    if not (pandas and isinstance(X, pandas.DataFrame)):
        found = X.columns
    elif names is None:
        return isinstance(X.columns, pandas.RangeIndex)
    else:
        found = X.columns.tolist() if X.columns.is_unique else None
    is_same = isinstance(names, np.ndarray) and found == names.tolist()
    return is_same and set(map(type, found)) == {str}


def _common_type(columns: Iterable[object]) -> np.dtype[Any] | None:
    dtypes = {column.dtype if isinstance(column, np.ndarray) else None for column in columns}
    real = [dtype for dtype in dtypes if dtype is not None and dtype.char in REAL]
    return np.result_type(*real) if real and len(real) == len(dtypes) else None


def _pandas(X: Any) -> tuple[Iterable[Columns], np.dtype[Any]] | None:
    # The public way makes a Series of each column, which can cost more than the prediction.
    blocks: Any = getattr(getattr(X, "_mgr", None), "blocks", ())
    if len(blocks) == 1 and isinstance(blocks[0].dtype, np.dtype):
        columns = (X.to_numpy(),)
    elif hasattr(X, "_iter_column_arrays"):
        columns = tuple(X._iter_column_arrays())
    else:
        columns = tuple(column.values for _, column in X.items())
    dtype = _common_type(columns)
    return None if dtype is None else ([columns], dtype)


def _polars(X: Any) -> tuple[Iterable[Columns], np.dtype[Any]] | None:
    def arrays(frame: Any) -> Columns:
        return tuple(column.to_numpy() for column in frame.get_columns())

    def joined() -> Iterator[Columns]:
        return map(arrays, X.iter_slices(max(1, _JOINED_BYTES // (8 * X.width))))

    # A null becomes NaN, which needs a float, so such frames go the general way.
    columns = X.get_columns()
    if any(column.null_count() or str(column.dtype) not in _POLARS_REAL for column in columns):
        return None
    is_whole = all(column.n_chunks() == 1 for column in columns)
    first = arrays(X if is_whole else X.head(1))
    dtype = _common_type(first)
    return None if dtype is None else ([first] if is_whole else joined(), dtype)
