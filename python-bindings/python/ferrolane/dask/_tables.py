"""Arrays and frames as runs of whole rows, and cutting one to match another."""

import math
import sys
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import dask.array
import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from sklearn.utils import check_array

from ._graph import Lazy, call, each, fetch, lazy


class Table(NamedTuple):
    blocks: list[Lazy]
    lengths: Sequence[float]
    """The rows in each block: NaN where only computing it would tell."""
    header: Any
    """An array or a pandas object with the same columns and no rows."""


def is_distributed(data: object) -> bool:
    frames = sys.modules.get("dask.dataframe")
    return isinstance(data, dask.array.Array) or (
        frames is not None and isinstance(data, frames.DataFrame | frames.Series)
    )


def table(data: Any, name: str, is_alone: bool = False) -> Table:
    """Computes nothing.

    Only a collection that `is_alone` is optimised. Optimised apart, X and y would each read their
    common source, and a shuffle in it could put their rows in different orders.
    """
    if not is_distributed(data):
        values = numbers(data, name)
        return Table([lazy(values)], [len(values)], values[:0])
    if not isinstance(data, dask.array.Array):
        blocks = data.to_delayed(optimize_graph=is_alone)
        return Table(blocks, [math.nan] * len(blocks), data._meta)
    if not isinstance(data._meta, np.ndarray):
        raise _not_dense(name, data._meta)
    if data.ndim not in (1, 2):
        raise ValueError(f"{name} has {data.ndim} dimensions, but a table has 1 or 2")
    if math.isnan(sum(data.shape[1:])):
        raise ValueError(f"{name} has an unknown number of columns: call compute_chunk_sizes()")
    grid = data.to_delayed(optimize_graph=is_alone).reshape(data.numblocks[0], -1)
    blocks = [row[0] if len(row) == 1 else call(_side_by_side, list(row), name) for row in grid]
    return Table(blocks, data.chunks[0], np.empty((0, *data.shape[1:]), data.dtype))


def numbers(block: Any, name: str, dtype: object = np.float64) -> NDArray[Any]:
    """A block as an array. It may be empty, and is not searched for NaN."""
    options = {"ensure_2d": False, "ensure_min_samples": 0, "ensure_all_finite": False}
    return np.asarray(check_array(_dense(block, name), dtype=dtype, input_name=name, **options))


def _dense(block: Any, name: str) -> Any:
    if sparse.issparse(block):
        raise _not_dense(name, block)
    return block


def _not_dense(name: str, block: object) -> TypeError:
    return TypeError(
        f"{name} holds {type(block).__name__}, but ferrolane.dask needs dense NumPy or pandas "
        "blocks: convert them with map_blocks"
    )


def _side_by_side(blocks: list[Any], name: str) -> NDArray[Any]:
    return np.hstack([_dense(block, name) for block in blocks])


def measured(tables: Sequence[Table]) -> list[Table]:
    """The tables with every length known. Those that need it are computed, in one pass."""
    counts = [each(_length, t.blocks) if math.isnan(sum(t.lengths)) else t.lengths for t in tables]
    if any(math.isnan(sum(t.lengths)) for t in tables):
        counts = fetch(counts)
    return [t._replace(lengths=lengths) for t, lengths in zip(tables, counts, strict=True)]


def _length(block: Any) -> int:
    return int(block.shape[0])


def cut_like(source: Table, model: Table, name: str) -> list[Lazy]:
    """The rows of `source` as float64, in blocks of `model`'s lengths. Both are measured."""
    edges, cuts = ([0, *accumulate(map(int, t.lengths))] for t in (source, model))
    if edges[-1] != cuts[-1]:
        raise ValueError(f"X has {cuts[-1]} rows, but {name} has {edges[-1]}")
    blocks = []
    for start, stop in pairwise(cuts):
        pieces, index = [], bisect_right(edges, start) - 1
        while start < stop:
            first, end = edges[index], min(stop, edges[index + 1])
            pieces.append(call(_slice, source.blocks[index], start - first, end - first, name))
            start, index = end, index + 1
        blocks.append(call(np.concatenate, pieces or [np.empty(source.header.shape)]))
    return blocks


def _slice(block: Any, start: int, stop: int, name: str) -> NDArray[Any]:
    return numbers(getattr(block, "iloc", _dense(block, name))[start:stop], name)
