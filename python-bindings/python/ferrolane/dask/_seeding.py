"""Starting centres. A `RandomState` gives the numbers that it would give on one machine."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ._graph import Lazy, call, each, fetch, keep, lazy
from ._passes import model_of
from ._samples import Block, Floats

_Place = tuple[int, int]
"""A block, and a row of it."""


def distinct_rows(blocks: Sequence[Lazy], count: int, random: np.random.RandomState) -> Floats:
    """As `random.choice` without replacement: it draws again for each repeat."""
    chosen: dict[_Place, Floats] = {}
    while len(chosen) < count:
        taken: list[list[int]] = [[] for _ in blocks]
        for index, row in chosen:
            taken[index].append(row)
        shares = [call(_weights_without, *pair) for pair in zip(blocks, taken, strict=True)]
        totals = np.array(fetch(each(np.sum, shares)))
        if not totals.any():
            raise ValueError(
                f"init='random' needs {count} rows that have a weight, but X has {len(chosen)}"
            )
        chosen.update(_draw(blocks, shares, totals, random.random_sample(count - len(chosen))))
    return np.array(list(chosen.values()))


def plus_plus(
    blocks: Sequence[Lazy], count: int, random: np.random.RandomState, dtype: np.dtype[Any]
) -> Floats:
    """Greedy k-means++. Each row's share, its weight times squared distance, stays with it."""
    centers, trials = [distinct_rows(blocks, 1, random)[0]], 2 + int(math.log(count))
    shares: Sequence[Lazy] = [None] * len(blocks)
    totals = None
    while len(centers) < count:
        newest = lazy(model_of(centers[-1][None].astype(dtype)))
        shares = keep([call(_lowered, *pair, newest) for pair in zip(blocks, shares, strict=True)])
        if totals is None:
            totals = np.array(fetch(each(np.sum, shares)))
        drawn = _draw(blocks, shares, totals, random.uniform(size=trials))
        candidates = np.array([values for _, values in drawn])
        model = lazy(model_of(candidates.astype(dtype)))
        parts = [call(_potentials, *pair, model) for pair in zip(blocks, shares, strict=True)]
        potentials = np.array(fetch(parts))
        best = potentials.sum(axis=0).argmin()
        centers.append(candidates[best])
        totals = potentials[:, best]
    return np.array(centers)


def _draw(
    blocks: Sequence[Lazy], shares: Sequence[Lazy], totals: Floats, uniform: Floats
) -> list[tuple[_Place, Floats]]:
    """A row for each number, in proportion to `shares`, whose blocks sum to `totals`."""
    indices, rests = _reach(totals, uniform * totals.sum())
    asked = {int(index): np.flatnonzero(indices == index) for index in np.unique(indices)}
    answers = fetch([call(_rows_at, blocks[i], shares[i], rests[at]) for i, at in asked.items()])
    drawn = {}
    for (index, draws), (rows, values) in zip(asked.items(), answers, strict=True):
        for draw, row, value in zip(draws, rows, values, strict=True):
            drawn[draw] = (index, int(row)), value
    return [drawn[draw] for draw in sorted(drawn)]


def _reach(shares: Floats, targets: Floats) -> tuple[NDArray[np.intp], Floats]:
    """Where the running sum passes each target, and how much of the target was left there."""
    ends = np.cumsum(shares)
    # Rounding can put a target past the end, which belongs to the last one with a share.
    indices = np.minimum(ends.searchsorted(targets, "right"), ends.searchsorted(ends[-1]))
    return indices, targets - np.where(indices > 0, ends[indices - 1], 0.0)


def _rows_at(block: Block, shares: Floats, targets: Floats) -> tuple[NDArray[np.intp], Floats]:
    rows = _reach(shares, targets)[0]
    return rows, block.x[rows].astype(np.float64)


def _weights_without(block: Block, rows: list[int]) -> Floats:
    weights = block.shares()
    weights[rows] = 0
    return weights


def _shares_with_each(block: Block, shares: Floats | None, model: Any) -> Floats:
    """`[row][centre]`: the shares if that centre of `model` were added."""
    new: Floats = np.square(np.asarray(model.transform(block.x)), dtype=np.float64)
    if block.weights is not None:
        new *= block.weights[:, None]
    return new if shares is None else np.minimum(new, shares[:, None], out=new)


def _lowered(block: Block, shares: Floats | None, model: Any) -> Floats:
    return _shares_with_each(block, shares, model)[:, 0]


def _potentials(block: Block, shares: Floats, model: Any) -> Floats:
    potentials: Floats = _shares_with_each(block, shares, model).sum(axis=0)
    return potentials
