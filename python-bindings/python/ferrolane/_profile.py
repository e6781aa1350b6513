"""Records of where calls ran, for `profile()` and for the log."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from . import _ferrolane

logger = logging.getLogger("ferrolane")


@dataclass(frozen=True)
class Call:
    """One finished call."""

    method: str
    """Such as "KMeans.predict"."""
    route: str
    """One of "cpu", "gpu", "cpu+gpu" and "sklearn"."""
    reason: str
    seconds: float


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


class Summary:
    """Counts and times by method, route and reason, in memory that does not grow with the calls."""

    def __init__(self, calls: Iterable[Call] = ()) -> None:
        self.totals: dict[tuple[str, str, str], tuple[int, float]] = {}
        for call in calls:
            self.add(call)

    def add(self, call: Call) -> None:
        key = (call.method, call.route, call.reason)
        count, seconds = self.totals.get(key, (0, 0.0))
        self.totals[key] = (count + 1, seconds + call.seconds)

    def __str__(self) -> str:
        by_time = sorted(self.totals.items(), key=lambda item: -item[1][1])
        rows = [
            (method, str(count), format_seconds(seconds), route, reason)
            for (method, route, reason), (count, seconds) in by_time
        ]
        total = sum(count for count, _ in self.totals.values())
        stock = sum(count for key, (count, _) in self.totals.items() if key[1] == "sklearn")
        table = format_table([("method", "calls", "time", "route", "reason"), *rows], "<>><<")
        return f"{table}\n{total - stock} of {total} calls were native."


class Profile:
    """The calls made within `profile()`. Print it for a table."""

    def __init__(self) -> None:
        self.calls: list[Call] = []

    def __repr__(self) -> str:
        return str(Summary(self.calls))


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
