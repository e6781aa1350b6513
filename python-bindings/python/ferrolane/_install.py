"""Turning acceleration of scikit-learn's own classes on and off.

This module imports neither scikit-learn nor NumPy. Each package is patched when it is imported.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType

_CLASSES = {
    # Nothing to patch, but threadpoolctl must know of us before anything sets a limit.
    "sklearn": (),
    "sklearn.linear_model": ("LinearRegression", "Ridge", "RidgeCV", "Lasso", "ElasticNet"),
    "sklearn.cluster": ("KMeans", "MiniBatchKMeans"),
}

_patched: set[type] = set()

PROFILE_VARIABLE = "_FERROLANE_PROFILE_FOLDER"
"""Set for the workers of a program that runs under `--profile`."""


class _Watcher:
    """An import hook that patches the packages above once they have run."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _CLASSES:
            return None
        others = (
            finder
            for finder in sys.meta_path
            if finder is not self and hasattr(finder, "find_spec")
        )
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_patch(module: ModuleType) -> None:
                execute(module)
                if enabled():
                    _patch(module)

            spec.loader.exec_module = execute_and_patch  # type: ignore[method-assign]
        return spec


_watcher = _Watcher()


def _patch(module: ModuleType) -> None:
    from . import _config  # noqa: F401

    for name in _CLASSES.get(module.__name__, ()):
        from ._proxies import attach

        cls = getattr(module, name, None)
        if cls is not None and cls not in _patched:
            attach(cls)
            _patched.add(cls)


def install() -> None:
    """Accelerate scikit-learn's own classes, whether they are imported yet or not."""
    if not enabled():
        sys.meta_path.insert(0, _watcher)
    for name in _CLASSES:
        if name in sys.modules:
            _patch(sys.modules[name])


def uninstall() -> None:
    """Put scikit-learn's classes back as they were."""
    if enabled():
        sys.meta_path.remove(_watcher)
    while _patched:
        from ._proxies import detach

        detach(_patched.pop())


def enabled() -> bool:
    """Whether `install()` is in force."""
    return _watcher in sys.meta_path


def install_here_and_in_children() -> None:
    os.environ["FERROLANE_ENABLED"] = "1"
    install()


def install_if_enabled() -> None:
    """Runs at interpreter start, if FERROLANE_ENABLED is set."""
    value = os.environ["FERROLANE_ENABLED"]
    word = value.strip().strip("\"'").lower()
    if word in ("1", "true", "yes", "on"):
        install()
        if folder := os.environ.get(PROFILE_VARIABLE):
            from ._workers import count_calls_in

            count_calls_in(folder)
    elif word not in ("", "0", "false", "no", "off"):
        print(f"ferrolane: FERROLANE_ENABLED is {value!r}; use 1 or 0", file=sys.stderr)
