"""The settings, for the process or for a block of code."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NotRequired, TypedDict

import threadpoolctl

from . import _ferrolane
from ._text import parse_switch

context: ContextVar[_ferrolane.Settings | None] = ContextVar("ferrolane", default=None)

_progress_here: ContextVar[bool | None] = ContextVar("ferrolane_shows_progress", default=None)
_progress_everywhere: bool | None = None


class Config(TypedDict):
    device: str
    threads: int
    progress: NotRequired[bool]


def shows_progress() -> bool:
    for setting in (_progress_here.get(), _progress_everywhere):
        if setting is not None:
            return setting
    return parse_switch("FERROLANE_PROGRESS", os.environ.get("FERROLANE_PROGRESS", ""))


def get_config() -> Config:
    """The device and the thread count that a call would use here, and `progress` if that is on."""
    device, threads = _ferrolane.defaults(context.get())
    config: Config = {"device": device, "threads": threads}
    if shows_progress():
        config["progress"] = True
    return config


def set_config(
    *, device: str | None = None, threads: int | None = None, progress: bool | None = None
) -> None:
    """Change the settings of the whole process. A `config_context` still comes first.

    `device` is "auto", "cpu", "gpu" or "gpu:N". `progress` shows a bar during long fits. None
    leaves a setting as it is.
    """
    global _progress_everywhere
    from ._patching.inheritance import pass_on

    shown = _checked_progress(progress, _progress_everywhere)
    _ferrolane.set_defaults(_ferrolane.Settings(device, threads, None))
    _progress_everywhere = shown
    pass_on(device=device, threads=threads, progress=progress)


@contextmanager
def config_context(
    *, device: str | None = None, threads: int | None = None, progress: bool | None = None
) -> Iterator[None]:
    """Change the settings of this thread or task, within a `with` block."""
    shown = _checked_progress(progress, _progress_here.get())
    token = context.set(_ferrolane.Settings(device, threads, context.get()))
    progress_token = _progress_here.set(shown)
    try:
        yield
    finally:
        _progress_here.reset(progress_token)
        context.reset(token)


def _checked_progress(progress: bool | None, otherwise: bool | None) -> bool | None:
    if progress not in (None, False, True):
        raise ValueError(f"progress is {progress!r}; use True or False")
    return otherwise if progress is None else bool(progress)


class _Controller(threadpoolctl.LibController):
    """Puts our threads under `threadpool_limits`, beside OpenMP's, whose variable we follow too."""

    user_api = "openmp"
    internal_api = "ferrolane"
    filename_prefixes = ("_ferrolane",)
    check_symbols = ("ferrolane_get_num_threads",)

    def get_num_threads(self) -> int:
        return int(self.dynlib.ferrolane_get_num_threads())

    def set_num_threads(self, num_threads: int) -> None:
        self.dynlib.ferrolane_set_num_threads(num_threads)

    def get_version(self) -> str:
        return _ferrolane.__version__


threadpoolctl.register(_Controller)
