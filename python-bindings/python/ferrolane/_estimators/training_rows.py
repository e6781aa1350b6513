"""The native index of a neighbours model's training rows, kept outside the estimator.

A new fit, or another array or metric, always makes a new index. An edit in place is found by
hashes, of which a small call checks only some: docs/neighbors.md has the rule.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._arrays.frames import REAL
from .._config import context
from .._ferrolane import Searcher, defaults, find_not_finite
from .._handover import HandOver, Reason
from .distances import is_cosine, packed, refuse_sparse
from .watching import watch

# Estimates in microseconds: for a call of scikit-learn's, for each training row that a native scan
# passes over, and for each that is put in a native tree.
_STOCK_CALL, _SCANNED_ROW, _INDEXED_ROW = 400, 0.012, 0.2


@dataclass
class TrainingRows:
    source: NDArray[Any]
    """The rows that scikit-learn would search."""
    owner: object
    """The estimator's tree if it has one, and otherwise its `_fit_X`."""
    fit: object
    """An object that each fit makes anew."""
    layout: object
    is_cosine: bool
    estimator_ref: object
    native: tuple[Searcher, NDArray[Any]] | None = None
    """The searcher, and the rows as it reads them."""
    handed_over: float = 0.0
    """The estimated time that scikit-learn's tree has spent on these rows."""

    def searcher(self, queries: int) -> tuple[Searcher, NDArray[Any]]:
        """As `native`, for the values that the rows have now."""
        settings, source = context.get(), self.source.ravel("K").view(np.uint8)
        if self.native is None or not self.native[0].matches(source, queries, settings):
            self.native, rows = None, packed(self.source)
            if any(find_not_finite(rows, settings)):
                raise HandOver(Reason.NOT_FINITE)
            self.native = Searcher(rows, source, self.is_cosine, settings), rows
        return self.native

    def refuse_if_tree_is_faster(self, queries: int) -> None:
        """scikit-learn's tree answers until the time that it has taken would have built ours."""
        if self.native and self.native[0].is_indexed:
            return
        (rows, features), (device, threads) = self.source.shape, defaults(context.get())
        stock = _STOCK_CALL + queries * min(
            0.0015 * rows * features, 1.5 * 1.35 ** min(features, 40)
        )
        scanning = _SCANNED_ROW * rows * (1 + queries / 12) * (1 + features // 16)
        indexing = _INDEXED_ROW * rows * (1 + features // 16) / threads
        is_faster = stock < scanning and self.handed_over + stock < indexing
        if is_faster and not device.startswith("gpu"):
            self.handed_over += stock
            raise HandOver(Reason.FASTER_TREE)


_entries: dict[int, TrainingRows] = {}


def training_rows(estimator: Any) -> TrainingRows:
    source: Any = getattr(estimator, "_fit_X", None)
    refuse_sparse(source)
    if not isinstance(source, np.ndarray) or source.dtype.char not in REAL:
        raise HandOver(Reason.MODEL_TYPE)
    owner = source
    if estimator._fit_method != "brute":
        owner, source = estimator._tree, np.asarray(estimator._tree.data)
    if source.ndim != 2 or not source.size or len(source) != estimator.n_samples_fit_:
        raise HandOver(Reason.MODEL_SHAPE)
    fit = estimator.effective_metric_params_
    cosine, key = is_cosine(estimator.effective_metric_, fit), id(estimator)
    layout, entry = (source.shape, source.strides, source.dtype, cosine), _entries.get(key)
    if not (entry and entry.owner is owner and entry.fit is fit and entry.layout == layout):
        if owner is not source and (cosine or not _is_euclidean(owner)):
            raise HandOver(Reason.METRIC)
        watcher = watch(estimator, _entries)
        entry = _entries[key] = TrainingRows(source, owner, fit, layout, cosine, watcher)
    return entry


def _is_euclidean(tree: Any) -> bool:
    """A model that was fitted on another model has that one's tree, whatever its own metric is."""
    return any(type(part).__name__ == "EuclideanDistance64" for part in tree.__getstate__())
