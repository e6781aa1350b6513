"""Reporting each finished call of a covered method to the profiles and to the log."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from time import perf_counter

from . import _ferrolane
from ._text import format_seconds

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
    """The time that it took, less that of the calls recorded within it."""


Call.__module__ = "ferrolane"

observers: list[Callable[[Call], None]] = []


class _ThisThread(threading.local):
    recorded_seconds = 0.0


_this_thread = _ThisThread()


def unrecorded_time() -> float:
    """A clock for this thread that leaves out its recorded calls, so nested calls count once."""
    return perf_counter() - _this_thread.recorded_seconds


def start_if_observed() -> float | None:
    """The `start` for `record`, or None if no profile and no log would hear of the call."""
    return unrecorded_time() if observers or logger.isEnabledFor(logging.INFO) else None


def record(method: str, route: str, reason: str, start: float) -> None:
    """Report a call that has just finished. `start` is the `unrecorded_time()` when it began."""
    seconds = unrecorded_time() - start
    _this_thread.recorded_seconds += seconds
    call = Call(method, route, reason, seconds)
    for observer in tuple(observers):
        observer(call)
    level = logging.INFO if route == "sklearn" else logging.DEBUG
    if logger.isEnabledFor(level):
        logger.log(level, "%s took %s on %s: %s", method, format_seconds(seconds), route, reason)


@contextmanager
def observing(observer: Callable[[Call], None]) -> Iterator[None]:
    observers.append(observer)
    try:
        yield
    finally:
        observers.remove(observer)


if (_level := _ferrolane.log_level()) is not None:
    _handler = logging.StreamHandler()
    _handler.setFormatter(logging.Formatter("ferrolane: %(message)s"))
    logger.addHandler(_handler)
    logger.setLevel(_level)
