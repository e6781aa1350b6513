"""Removes an estimator's entry from a cache when the estimator is garbage-collected."""

import weakref
from functools import partial
from typing import Any


def watch(estimator: object, entries: dict[int, Any]) -> object:
    """A weak reference that removes `entries[id(estimator)]`. The caller must keep it alive."""
    # Python discards a Ctrl-C that it handles in a callback, so this one runs no Python code.
    # The dead reference that it is given becomes the default of `pop`.
    return weakref.ref(estimator, partial(entries.pop, id(estimator)))
