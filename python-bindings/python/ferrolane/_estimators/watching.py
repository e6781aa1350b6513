"""Ties the entries of a cache to the lives of their estimators."""

import weakref
from functools import partial
from typing import Any


def watch(estimator: object, entries: dict[int, Any]) -> object:
    """While the result is kept, the end of `estimator` removes its `id` from `entries`."""
    # Python discards a Ctrl-C that it handles in a callback, so this one runs no Python code.
    # The dead reference that it is given becomes the default of `pop`.
    return weakref.ref(estimator, partial(entries.pop, id(estimator)))
