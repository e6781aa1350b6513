"""A few rows of any types as an array for each column, with little cost for the call.

A long pandas frame comes down to a few rows too, if only its distinct values matter.
"""

import sys
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._handover import HandOver, Reason
from .frames import is_polars

# For more rows, scikit-learn's cost for a call no longer matters.
MOST_ROWS = 1000


class _Categories(np.ndarray[Any, Any]):
    """The values of a categorical column of numbers."""


class Table(NamedTuple):
    columns: list[NDArray[Any]]
    names: list[str] | None
    """None if X has no names that scikit-learn would record."""
    inverses: list[NDArray[np.intp]] | None = None
    """If present, a column has only its distinct values, and these give each row's place in it."""

    def take(self, indices: list[int]) -> "Table":
        names = self.names and [self.names[index] for index in indices]
        return Table([self.columns[index] for index in indices], names)

    def require_features_of(self, estimator: Any) -> None:
        """Hand over unless the columns are plainly those that it was fitted with."""
        fitted = getattr(estimator, "feature_names_in_", None)
        is_named_so = self.names == (None if fitted is None else fitted.tolist())
        if not is_named_so or len(self.columns) != getattr(estimator, "n_features_in_", None):
            raise HandOver(Reason.TABLE)

    def numbers(self) -> NDArray[Any]:
        """The columns side by side, in their common type."""
        if any(type(each) is _Categories or each.dtype.kind not in "iuf" for each in self.columns):
            raise HandOver(Reason.TABLE)
        return np.array(self.columns).T


def read_table(X: Any) -> Table:
    """Frames, arrays and lists of rows. Anything unusual is handed over."""
    pandas = sys.modules.get("pandas")
    if type(X) is list and 0 < len(X) <= MOST_ROWS and type(X[0]) is list:
        X = np.array(X, object) if any(type(value) is str for value in X[0]) else None
    is_pandas = pandas is not None and type(X) is pandas.DataFrame
    if not (is_pandas or is_polars(X) or type(X) is np.ndarray) or len(shape := X.shape) != 2:
        raise HandOver(Reason.TABLE)
    if shape[0] > MOST_ROWS:
        raise HandOver(Reason.MANY_ROWS)
    if 0 in shape:
        raise HandOver(Reason.TABLE)
    if type(X) is np.ndarray:
        return Table([*X.T], None)
    if not is_pandas:
        return Table([_of_polars(column) for column in X.get_columns()], X.columns)
    arrays, names = _arrays_and_names(X)
    return Table([_of_pandas(each, pandas) for each in arrays], names)


def read_distinct(X: Any) -> Table:
    """Like `read_table`, but a longer pandas frame is read too, as its columns' distinct values."""
    pandas = sys.modules.get("pandas")
    if pandas is None or type(X) is not pandas.DataFrame or len(X) <= MOST_ROWS:
        return read_table(X)
    if not 0 < X.size < 2**31:
        raise HandOver(Reason.TABLE)
    (arrays, names), columns, inverses = _arrays_and_names(X), [], []
    for array in arrays:
        # Among objects, pandas would merge None with NaN, and 1 with True.
        if array.dtype == object and pandas.api.types.infer_dtype(array, skipna=False) != "string":
            raise HandOver(Reason.TABLE)
        if not _is_text_or_categorical(array, pandas) and not _is_factorizable(array):
            raise HandOver(Reason.TABLE)
        inverse, distinct = pandas.factorize(array, use_na_sentinel=False)
        columns.append(_of_pandas(distinct, pandas))
        inverses.append(inverse)
    return Table(columns, names, inverses)


def _is_factorizable(array: Any) -> bool:
    return (
        type(array) is np.ndarray and array.dtype.char in "O?bBhHiIlLqQfd" and array.dtype.isnative
    )


def _arrays_and_names(X: Any) -> tuple[Iterable[Any], list[str] | None]:
    """The columns of a pandas frame, and their names if scikit-learn would record them."""
    names = X.columns.tolist()
    kinds = set(map(type, names))
    if len(set(names)) != len(names) or (str in kinds and len(kinds) > 1):
        raise HandOver(Reason.TABLE)
    if not hasattr(X, "_iter_column_arrays"):
        raise HandOver(Reason.TABLE)
    return X._iter_column_arrays(), names if str in kinds else None


# No step reads a column of this type, so one that is not dropped hands the call over.
_UNREAD = "V1"


def _is_text_or_categorical(column: Any, pandas: Any) -> bool:
    return isinstance(column.dtype, pandas.StringDtype | pandas.CategoricalDtype)


def _of_pandas(column: Any, pandas: Any) -> NDArray[Any]:
    if type(column) is np.ndarray:
        return column
    is_plain = _is_text_or_categorical(column, pandas)
    values = np.asarray(column) if is_plain else np.zeros(len(column), _UNREAD)
    # pandas does not join categories of numbers as it does numbers, so only encoders take them.
    return values.view(_Categories) if values.dtype.kind in "iuf" else values


def _of_polars(column: Any) -> NDArray[Any]:
    values: NDArray[Any] = column.to_numpy()
    # What scikit-learn makes of float32, or of a null among integers, depends on the other columns.
    is_plain = values.dtype.char != "f" and (values.dtype.kind != "f" or column.dtype.is_float())
    return values if is_plain and values.ndim == 1 else np.zeros(len(column), _UNREAD)
