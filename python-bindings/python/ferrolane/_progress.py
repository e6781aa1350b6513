"""The progress bar of a long fit. tqdm draws it, in a terminal or in a notebook."""

import warnings
from contextvars import ContextVar, Token
from time import perf_counter
from typing import Any

from ._config import shows_progress

DELAY = 0.25
"""A fit that takes fewer seconds than this shows no bar."""

_current: ContextVar["Bar | None"] = ContextVar("ferrolane_progress", default=None)


class Bar:
    """Within a `with` block, `update` draws on this bar, if the settings ask for one."""

    def __init__(self, title: str) -> None:
        self._title = title
        self._token: Token[Bar | None] | None = None
        self._drawn: Any = None

    def __enter__(self) -> None:
        if shows_progress():
            self._token, self._due = _current.set(self), perf_counter() + DELAY

    def __exit__(self, *_: object) -> None:
        if self._token is not None:
            _current.reset(self._token)
        if self._drawn is not None:
            self._drawn.close()

    def _show(self, unit: str, done: int, total: int) -> None:
        if perf_counter() < self._due:
            return
        if self._drawn is not None:
            if self._drawn.unit == f" {unit}" and self._drawn.n <= done:
                self._drawn.update(done - self._drawn.n)
                return
            self._drawn.close()
        try:
            from tqdm.auto import tqdm
        except ImportError:
            advice = (
                "The progress bar needs tqdm; install it with: pip install 'ferrolane[progress]'"
            )
            warnings.warn(advice, stacklevel=1)
            self._due = float("inf")
            return
        self._drawn = tqdm(
            desc=self._title, unit=f" {unit}", initial=done, total=total, leave=False
        )


def update(unit: str, done: int, total: int) -> None:
    """Report that this thread's fit has `done` of a `total` of some `unit`, such as steps."""
    if (bar := _current.get()) is not None:
        bar._show(unit, done, total)
