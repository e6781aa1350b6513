"""`RandomState.choice` among rows whose weights stay on the workers."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from .._arrays.inputs import Floats
from ._graph import Lazy, call, each, fetch
from ._samples import Block


def distinct_rows(
    blocks: Sequence[Lazy], first_rows: Sequence[int], random: np.random.RandomState, count: int
) -> list[int]:
    """The rows that `random.choice` draws by weight without replacement, from the same numbers."""
    chosen: dict[tuple[int, int], None] = {}
    # As in NumPy, there is another round for the draws that repeated a row.
    while len(chosen) < count:
        taken: list[list[int]] = [[] for _ in blocks]
        for index, row in chosen:
            taken[index].append(row)
        weights = [call(_weights_without, *pair) for pair in zip(blocks, taken, strict=True)]
        totals = np.array(fetch(each(np.sum, weights)))
        if not totals.any():
            raise ValueError(
                f"init='random' needs {count} rows that have a weight, but X has {len(chosen)}"
            )
        indices, rests = _reach(totals, random.random_sample(count - len(chosen)) * totals.sum())
        asked = np.unique(indices)
        answers = fetch([call(_reach, weights[i], rests[indices == i]) for i in asked])
        rows = np.empty_like(indices)
        for index, (found, _) in zip(asked, answers, strict=True):
            rows[indices == index] = found
        chosen |= dict.fromkeys(zip(indices.tolist(), rows.tolist(), strict=True))
    return [first_rows[index] + row for index, row in chosen]


def _reach(weights: Floats, targets: Floats) -> tuple[NDArray[np.intp], Floats]:
    """Where the running sum passes each target, and how much of the target was left there."""
    ends = np.cumsum(weights)
    # Rounding can put a target past the end, which belongs to the last one with a weight.
    indices = np.minimum(ends.searchsorted(targets, "right"), ends.searchsorted(ends[-1]))
    return indices, targets - np.where(indices > 0, ends[indices - 1], 0.0)


def _weights_without(block: Block, rows: list[int]) -> Floats:
    weights = block.shares()
    weights[rows] = 0
    return weights
