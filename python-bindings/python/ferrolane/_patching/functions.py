"""Stand-ins for scikit-learn's public functions, which try the native route first."""

import functools
import inspect
import pkgutil
from importlib import import_module
from types import CellType, FunctionType, ModuleType
from typing import Any

from .. import _ferrolane
from .._calls import record, start_if_observed
from .._handover import HandOver, Reason
from .._registry import Function
from .proxies import accepts

_attached: set[Function] = set()
"""The functions whose proxies are in force. Any other proxy only passes calls on."""

_cells: dict[Function, CellType] = {}


class FunctionProxy:
    """Takes a function's place: in its public package, or inside its check of the parameters."""

    def __init__(self, row: Function, replaced: Any) -> None:
        functools.update_wrapper(self, replaced, updated=())
        self._row, self._replaced = row, replaced
        # Without its cell, the proxy would skip the check that the native version relies on.
        self._covers_stock = _is_stock(replaced) and row.is_inner == (row in _cells)

    @functools.cached_property
    def _native(self) -> Any:
        # It is imported late, since it may need packages that are still importing this one.
        return getattr(
            import_module(f"ferrolane._estimators.{self._row.module}"), self._row.function
        )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._row not in _attached:
            return self._replaced(*args, **kwargs)
        start = start_if_observed()
        reason = Reason.WRAPPED
        if self._covers_stock:
            try:
                result = self._native(*args, **kwargs)
            except HandOver as handover:
                reason = handover.reason
            except TypeError:
                if accepts(self._native, args, kwargs):
                    raise
                reason = Reason.HOOK
            else:
                if start is not None:
                    record(self._row.name, *(_ferrolane.last_call() or ("", "")), start)
                return result
        # This is outside the handlers, so that scikit-learn's errors are not chained to ours.
        result = self._replaced(*args, **kwargs)
        if start is not None:
            record(self._row.name, "sklearn", reason.value, start)
        return result

    def __getattr__(self, name: str) -> Any:
        """Decorators leave attributes on a function, such as its parameters' constraints."""
        if name.startswith("__") or name == "_replaced":
            raise AttributeError(name)
        return getattr(self._replaced, name)

    def __reduce__(self) -> tuple[Any, ...]:
        # A pickle names scikit-learn's function, and so loads without Ferrolane.
        return pkgutil.resolve_name, (f"{self._row.package}:{self._row.name}",)

    def __repr__(self) -> str:
        return repr(self._replaced)


def _is_stock(function: object) -> bool:
    # A wrapper can copy a function's name and module, but has its own globals.
    if type(function) is not FunctionType:
        return False
    return str(function.__globals__.get("__name__")).startswith("sklearn.")


def _cell(row: Function, package: ModuleType) -> CellType | None:
    """Where scikit-learn's check of the parameters holds the function that it goes on to call.

    Every name for the public function leads there, even one that was imported before `install()`.
    """
    if row.is_inner and row not in _cells:
        # A wrapper of another tool's may be around the check.
        check = inspect.unwrap(getattr(package, row.name), stop=_is_stock)
        names = check.__code__.co_freevars if _is_stock(check) else ()
        if "func" in names:
            _cells[row] = check.__closure__[names.index("func")]
    return _cells.get(row)


def _occupant(row: Function, package: ModuleType) -> Any:
    cell = _cell(row, package)
    return cell.cell_contents if cell else getattr(package, row.name, None)


def _put(row: Function, package: ModuleType, function: Any) -> None:
    if cell := _cell(row, package):
        cell.cell_contents = function
    else:
        setattr(package, row.name, function)


def proxy_for(row: Function, package: ModuleType) -> FunctionProxy:
    return FunctionProxy(row, _occupant(row, package))


def attach(row: Function, package: ModuleType, proxy: FunctionProxy) -> None:
    """Put `proxy` in place, unless one is there or beneath a wrapper that came after it."""
    there = _occupant(row, package)
    if _is_stock(there) or not (row in _attached or isinstance(there, FunctionProxy)):
        _put(row, package, proxy)
    _attached.add(row)


def detach(row: Function, package: ModuleType) -> None:
    """Put the function back. A proxy that another tool has wrapped stays, but does nothing."""
    while isinstance(proxy := _occupant(row, package), FunctionProxy):
        _put(row, package, proxy._replaced)
    _attached.discard(row)
