"""OneHotEncoder's and OrdinalEncoder's `transform` of a few rows, or of a pandas frame.

Each value is looked up in `categories_` as it is now. Whatever would raise or warn is handed over.
"""

import math
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from sklearn import get_config

from .._arrays.few_rows import Table, read_distinct
from .._handover import HandOver, Reason
from .models import gives_arrays

_UNKNOWN = -1

# With more rows than this, a dictionary of the categories is faster than searching their list.
_SEARCHED_ROWS = 2

# scikit-learn's binary search is faster for more categories than this, unless they are objects.
_MOST_CATEGORIES = 2000


class Entries(NamedTuple):
    """Results that have a few places for entries in each row. A zero stands for no entry."""

    columns: NDArray[Any]
    values: NDArray[Any]
    width: int

    def dense(self) -> NDArray[Any]:
        out, is_entry = (
            np.zeros((len(self.values), self.width), self.values.dtype),
            self.values != 0,
        )
        out[is_entry.nonzero()[0], self.columns[is_entry]] = self.values[is_entry]
        return out

    def sparse(self) -> Any:
        is_entry, pointers = self.values != 0, np.zeros(len(self.values) + 1, np.int32)
        is_entry.sum(axis=1).cumsum(out=pointers[1:])
        is_array = get_config().get("sparse_interface") == "sparray"
        arrays = self.values[is_entry], self.columns[is_entry].astype(np.int32), pointers
        shape = len(self.values), self.width
        return (sparse.csr_array if is_array else sparse.csr_matrix)(arrays, shape)


def _codes(column: NDArray[Any], categories: NDArray[Any]) -> list[int]:
    """Each value's place among the categories, or `_UNKNOWN`."""
    if not {column.dtype.kind, categories.dtype.kind} <= set("OUbiuf"):
        raise HandOver(Reason.TABLE)
    if categories.dtype != object and max(len(categories), len(column)) > _MOST_CATEGORIES:
        raise HandOver(Reason.TABLE)
    values, known = column.tolist(), categories.tolist()
    usual = {int, float, bool} if type(known[0]) in (int, float, bool) else {str}
    # scikit-learn cannot look for numbers among names.
    if str in usual and column.dtype.kind not in "OU":
        raise HandOver(Reason.TABLE)
    if not set(map(type, values)) <= {*usual, float, type(None)}:
        raise HandOver(Reason.TABLE)
    if len(values) <= _SEARCHED_ROWS:
        codes = [known.index(value) if value in known else _UNKNOWN for value in values]
    else:
        places = {category: place for place, category in enumerate(known)}
        codes = [places.get(value, _UNKNOWN) for value in values]
    for row in range(len(codes)) if _UNKNOWN in codes else ():
        if codes[row] != _UNKNOWN:
            continue
        if (value := values[row]) != value and known[-1] != known[-1]:
            codes[row] = len(known) - 1
        # NumPy may find a larger integer equal to a float where Python does not.
        elif type(value) not in usual or (type(value) is not str and not abs(value) < 2**53):
            raise HandOver(Reason.TABLE)
    return codes


def _all_codes(self: Any, table: Table, allows_unknown: bool) -> NDArray[np.intp]:
    table.require_features_of(self)
    if getattr(self, "_infrequent_enabled", True) or len(self.categories_) != len(table.columns):
        raise HandOver(Reason.TABLE)
    # scikit-learn cannot look for an array of numbers among objects.
    is_numeric = not any(column.dtype.kind in "OU" for column in table.columns)
    if is_numeric and any(each.dtype == object for each in self.categories_):
        raise HandOver(Reason.TABLE)
    codes = list(map(_codes, table.columns, self.categories_))
    if not allows_unknown and any(_UNKNOWN in each for each in codes):
        raise HandOver(Reason.TABLE)
    if table.inverses is not None:
        return np.stack(list(map(np.take, codes, table.inverses)), axis=1)
    return np.array(codes).T


def one_hot(self: Any, table: Table) -> Entries:
    is_silent = self.handle_unknown in ("ignore", "infrequent_if_exist") and self.drop is None
    codes = _all_codes(self, table, is_silent)
    is_entry = codes != _UNKNOWN
    if self._drop_idx_after_grouping is not None:
        places = [math.inf if each is None else each for each in self._drop_idx_after_grouping]
        is_entry, codes = is_entry & (codes != places), codes - (codes > places)
    *firsts, width = accumulate(self._n_features_outs, initial=0)
    return Entries(codes + firsts, is_entry.astype(self.dtype, order="C"), width)


def ordinal(self: Any, table: Table) -> NDArray[Any]:
    has_code = self.handle_unknown == "use_encoded_value"
    codes = _all_codes(self, table, has_code)
    out = codes.astype(self.dtype, order="C")
    for feature, code in self._missing_indices.items():
        out[codes[:, feature] == code, feature] = self.encoded_missing_value
    if has_code:
        out[codes == _UNKNOWN] = self.unknown_value
    return out


def transform_one_hot(self: Any, X: Any) -> Any:
    if self.sparse_output and not gives_arrays(self, get_config()["transform_output"]):
        raise HandOver(Reason.TABLE)
    entries = one_hot(self, read_distinct(X))
    return entries.sparse() if self.sparse_output else entries.dense()


def transform_ordinal(self: Any, X: Any) -> Any:
    return ordinal(self, read_distinct(X))
