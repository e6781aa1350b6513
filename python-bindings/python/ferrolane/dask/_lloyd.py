"""The passes that the native Lloyd's algorithm and k-means++ ask for, each as a task graph.

`solvers/lloyd/passes.rs` defines them, and `remote_passes.rs` in the bindings makes the calls.
"""

import operator
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable
from itertools import accumulate
from typing import Any

import numpy as np

from .._arrays.inputs import Floats
from .._estimators.reductions import Moments
from . import _passes
from ._graph import Lazy, call, each, fetch, keep, lazy, total
from ._passes import model_of


class BlockPasses:
    """The rows of one fit, in blocks of which none is empty."""

    def __init__(self, blocks: list[Lazy], lengths: list[int], dtype: np.dtype[Any]) -> None:
        self.blocks, self.dtype = blocks, dtype
        self.first_rows = list(accumulate(lengths[:-1], initial=0))
        self._digest = b""
        """A hash of the last step's labels."""
        self._potentials: list[Lazy] = []
        """For each block, its rows' potentials in k-means++."""
        self._trials: list[Lazy] = []
        """The same with each candidate added. Keeping them spares reading the blocks again."""
        self._located: dict[int, Floats] = {}
        """The values of the rows last fetched."""
        self._totals: Floats | None = None
        """Each block's total potential with each of the rows last drawn."""

    def rows_at(self, rows: list[int]) -> Floats:
        places = [(bisect_right(self.first_rows, row) - 1, row) for row in rows]
        wanted = _by_block((i, row - self.first_rows[i]) for i, row in places)
        if not self._located.keys() >= set(rows):
            parts = fetch([call(_passes.rows_at, self.blocks[i], wanted[i]) for i in wanted])
            self._located = {
                self.first_rows[index] + row: value
                for index, (numbers, values) in zip(wanted, parts, strict=True)
                for row, value in zip(numbers, values, strict=True)
            }
        return np.array([self._located[row] for row in rows])

    def spread(self) -> list[tuple[float, float]]:
        moments: Moments = total(Moments.merged, each(_passes.moments, self.blocks))
        return list(zip(moments.mean, moments.variance, strict=True))

    def step(self, centers: Floats, origin: list[float]) -> tuple[Floats, bool]:
        parts = each(_passes.step, self.blocks, model_of(centers), np.array(origin))
        before, (sums, self._digest) = self._digest, total(_passes.merge_steps, parts)
        return np.array(sums), self._digest == before

    def relocate(
        self, centers: Floats, origin: list[float], empty: list[int], rounding: list[float]
    ) -> Floats | None:
        model, limits = lazy(model_of(centers)), lazy(np.array(rounding))
        parts = [
            call(_passes.farthest, block, index, model, len(empty), limits)
            for index, block in enumerate(self.blocks)
        ]
        farthest = total(_passes.merge_farthest, parts)
        if not farthest.is_apart:
            return None
        moves: list[dict[int, int]] = [{} for _ in self.blocks]
        for cluster, (_, index, row) in zip(empty, farthest.rows, strict=True):
            moves[index][row] = cluster
        parts = [
            call(_passes.step, block, model, np.array(origin), own)
            for block, own in zip(self.blocks, moves, strict=True)
        ]
        return np.array(total(_passes.merge_steps, parts).sums)

    def inertia(self, centers: Floats) -> float:
        return float(total(operator.add, each(_passes.inertia, self.blocks, model_of(centers))))

    def is_same_clustering(self, new: Floats, best: Floats) -> bool:
        parts = each(_passes.pairs, self.blocks, model_of(new), model_of(best))
        greatest, negated_least = total(np.maximum, parts)
        return not (greatest > -negated_least).any()

    def start_seeding(self) -> None:
        self._potentials, self._totals = [None] * len(self.blocks), None

    def potentials(self, candidates: Floats) -> Floats:
        """Only the first centre is not drawn, and so needs a round trip of its own."""
        if self._totals is not None:
            return self._totals
        self._trials = keep(self._trials_of(lazy(model_of(candidates.astype(self.dtype)))))
        return np.array(fetch(self._trial_totals()))

    def keep(self, candidate: int) -> None:
        self._potentials = [call(np.take, trials, candidate, 0) for trials in self._trials]

    def locate(self, draws: list[tuple[int, float]]) -> list[int]:
        """One graph finds the drawn rows and tries each as a centre, in one round trip."""
        parts = {
            index: call(_passes.rows_reached, self.blocks[index], self._potentials[index], targets)
            for index, targets in _by_block(draws).items()
        }
        drawn = call(_in_order, parts, [index for index, _ in draws])
        model = call(_model_of_drawn, drawn, self.dtype)
        drawn, *self._trials = keep([drawn, *self._trials_of(model)])
        found, *totals = fetch([drawn, *self._trial_totals()])
        rows = [self.first_rows[index] + row for index, row, _ in found]
        self._located = {row: values for row, (*_, values) in zip(rows, found, strict=True)}
        self._totals = np.array(totals)
        return rows

    def _trials_of(self, model: Lazy) -> list[Lazy]:
        pairs = zip(self.blocks, self._potentials, strict=True)
        return [call(_passes.trial_potentials, *pair, model) for pair in pairs]

    def _trial_totals(self) -> list[Lazy]:
        return [call(np.sum, trials, 1) for trials in self._trials]


_Drawn = list[tuple[int, int, Floats]]
"""The block, the row in it, and the values of each draw."""


def _in_order(parts: dict[int, tuple[list[int], Floats]], blocks: list[int]) -> _Drawn:
    remaining = {index: zip(*part, strict=True) for index, part in parts.items()}
    return [(index, *next(remaining[index])) for index in blocks]


def _model_of_drawn(drawn: _Drawn, dtype: np.dtype[Any]) -> Any:
    return model_of(np.array([values for *_, values in drawn], dtype))


def _by_block(pairs: Iterable[tuple[int, Any]]) -> dict[int, list[Any]]:
    grouped = defaultdict(list)
    for index, value in pairs:
        grouped[index].append(value)
    return grouped
