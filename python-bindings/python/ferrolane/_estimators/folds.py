"""The Gram matrices of the training rows and the test rows of each fold of a search."""

from collections.abc import Iterator
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from sklearn.model_selection import KFold

from .._arrays.csr import Csr
from .._arrays.inputs import Floats
from .._config import context
from .._ferrolane import take_rows
from .gram import Gram

Indices = NDArray[np.intp] | slice

# The test rows' matrices are all kept at once only if they have at most this many numbers.
_KEPT_NUMBERS = 64 << 20


class Samples(NamedTuple):
    piece: Any
    """X in one piece. If it is CSR, it has already been checked."""
    shape: tuple[int, int]
    double: bool
    y: NDArray[Any]
    weights: Floats | None

    def take(self, rows: Indices) -> Any:
        """A copy of some rows, on the host."""
        if isinstance(self.piece, Csr):
            return self.piece.take(rows)
        numbers = np.arange(self.shape[0], dtype=np.uintp)[rows]
        out = np.empty((len(numbers), self.shape[1]), "d" if self.double else "f")
        take_rows(self.piece, numbers, out, self.double, context.get())
        return out

    def gram(self, rows: Indices) -> Gram:
        y, weights = self.y[rows], None if self.weights is None else self.weights[rows]
        if not (len(y) if weights is None else weights.any()):
            raise ValueError("a fold has no training rows or no test rows that have a weight")
        if isinstance(rows, slice) and not isinstance(self.piece, Csr):
            return Gram.of(self.piece, y, weights, rows.start)
        return Gram.of(self.take(rows), y, weights)


class Fold(NamedTuple):
    train: Gram
    test: Gram
    test_rows: Indices


def summarise(samples: Samples, cv: Any, X: Any) -> tuple[Gram, Iterator[Fold]]:
    """The matrix of all the rows, and the folds. Folds that test each row once share one pass."""
    rows, features = samples.shape
    if type(cv) is KFold and not cv.shuffle and cv.n_splits <= rows:
        size, extra = divmod(rows, cv.n_splits)
        ends = [fold * size + min(fold, extra) for fold in range(cv.n_splits + 1)]
        tests: list[Indices] = list(map(slice, ends, ends[1:]))
        trains: Any = (np.delete(np.arange(rows), test) for test in tests)
        is_partition = True
    else:
        numbers = np.arange(rows)
        splits = [(numbers[train], numbers[test]) for train, test in cv.split(X, samples.y)]
        trains, tests = [train for train, _ in splits], [_as_run(test) for _, test in splits]
        is_partition = len(splits) > 1 and _are_all([test for _, test in splits], rows)
        is_partition = is_partition and all(_are_all(split, rows) for split in splits)
    if is_partition and len(tests) * features**2 <= _KEPT_NUMBERS:
        parts = [samples.gram(test) for test in tests]
        return reduce(Gram.merged, parts), map(Fold, _complements(parts, []), parts, tests)
    pairs = zip(trains, tests, strict=True)
    folds = (Fold(samples.gram(_as_run(train)), samples.gram(test), test) for train, test in pairs)
    return samples.gram(slice(0, rows)), folds


def _as_run(rows: NDArray[np.intp]) -> Indices:
    """Consecutive rows need no copy."""
    return slice(rows[0], rows[-1] + 1) if len(rows) and (np.diff(rows) == 1).all() else rows


def _are_all(groups: Any, rows: int) -> bool:
    """Whether the groups together have each row once."""
    if sum(map(len, groups)) != rows:
        return False
    is_there = np.zeros(rows, bool)
    for group in groups:
        is_there[group] = True
    return bool(is_there.all())


def _complements(parts: list[Gram], outside: list[Gram]) -> Iterator[Gram]:
    """For each part, the others merged with `outside`. Taking it from the whole could cancel."""
    if len(parts) == 1:
        yield outside[0]
        return
    first, second = parts[: len(parts) // 2], parts[len(parts) // 2 :]
    yield from _complements(first, [reduce(Gram.merged, outside + second)])
    yield from _complements(second, [reduce(Gram.merged, outside + first)])
