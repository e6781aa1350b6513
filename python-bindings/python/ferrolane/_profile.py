"""Records of where calls ran, for `profile()` and for the log."""

import logging
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from . import _ferrolane

logger = logging.getLogger("ferrolane")

MAX_ROWS = 124
"""Reasons can quote sizes, so past this many rows a summary has one more for each route."""

Key = tuple[str, str, str]
"""A method, a route and a reason."""


@dataclass(frozen=True)
class Call:
    """One finished call."""

    method: str
    """Such as "KMeans.predict"."""
    route: str
    """One of "cpu", "gpu", "cpu+gpu" and "sklearn"."""
    reason: str
    seconds: float


Call.__module__ = "ferrolane"

observers: list[Callable[[Call], None]] = []


def record(call: Call) -> None:
    for observer in tuple(observers):
        observer(call)
    level = logging.INFO if call.route == "sklearn" else logging.DEBUG
    time = format_seconds(call.seconds)
    logger.log(level, "%s took %s on %s: %s", call.method, time, call.route, call.reason)


@contextmanager
def observing(observer: Callable[[Call], None]) -> Iterator[None]:
    observers.append(observer)
    try:
        yield
    finally:
        observers.remove(observer)


def row_for(key: Key, rows: Collection[Key]) -> Key:
    return key if key in rows or len(rows) < MAX_ROWS else ("(others)", key[1], "")


@dataclass(slots=True)
class _Total:
    calls: int = 0
    seconds: float = 0.0


class Summary:
    """Counts and times by method, route and reason, in memory that does not grow with the calls."""

    def __init__(self, calls: Iterable[Call] = ()) -> None:
        self._totals: dict[Key, _Total] = {}
        for call in calls:
            self.add(call)

    def add(self, call: Call) -> None:
        self.add_many((call.method, call.route, call.reason), 1, call.seconds)

    def add_many(self, key: Key, calls: int, seconds: float) -> None:
        # No lock, which a fork could inherit while held: the GIL does not change hands in a `+=`.
        total = self._totals.setdefault(row_for(key, self._totals), _Total())
        total.calls += calls
        total.seconds += seconds

    def __str__(self) -> str:
        by_time = sorted(self._totals.copy().items(), key=lambda item: -item[1].seconds)
        rows = [
            (method, str(row.calls), format_seconds(row.seconds), route, reason)
            for (method, route, reason), row in by_time
        ]
        total = sum(row.calls for _, row in by_time)
        stock = sum(row.calls for key, row in by_time if key[1] == "sklearn")
        table = format_table([("method", "calls", "time", "route", "reason"), *rows], "<>><<")
        return f"{table}\n{total - stock} of {total} calls were native."


class Profile:
    """The calls made within `profile()`. Print it for a table."""

    def __init__(self) -> None:
        self.calls: list[Call] = []

    def __repr__(self) -> str:
        return str(Summary(self.calls))


Profile.__module__ = "ferrolane"


@contextmanager
def profile() -> Iterator[Profile]:
    """Record every call that finishes within a `with` block, on any thread of this process."""
    result = Profile()
    with observing(result.calls.append):
        yield result


def format_seconds(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.2f} s"
    return f"{seconds * 1e3:.1f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.0f} us"


def format_table(rows: Sequence[Sequence[str]], alignments: str) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    formats = [f"{side}{width}" for side, width in zip(alignments, widths, strict=True)]
    return "\n".join("  ".join(map(format, row, formats)).rstrip() for row in rows)


if (_level := _ferrolane.log_level()) is not None:
    _handler = logging.StreamHandler()
    _handler.setFormatter(logging.Formatter("ferrolane: %(message)s"))
    logger.addHandler(_handler)
    logger.setLevel(_level)
