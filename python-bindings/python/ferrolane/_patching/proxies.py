"""Methods that try the native route, and otherwise pass the call on to what they cover."""

import inspect
import logging
import threading
from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple

from .. import _compat, _ferrolane
from .._arrays.device import is_on_gpu
from .._calls import logger, observers, record, unrecorded_time
from .._handover import HandOver, Reason
from .._registry import ESTIMATORS, Conditional, ForDeviceArrays, InPython, Method, WithStock
from . import conditional
from .chains import ABSENT, Function, Guard, Place, definitions, place_of, stock_owner
from .signatures import resembling

_attached: set[type] = set()
"""The classes whose proxies are in force. Any other proxy only passes calls on."""


def attach(cls: type) -> None:
    """Put proxies on one of the registry's classes, wherever they are missing."""
    for name, method in _methods(cls).items():
        native, place = _native(method), Place(cls, name, vars(cls).get(name, ABSENT))
        if isinstance(method, Conditional):
            conditional.attach(cls, name, native)
        elif not _needs_proxy(place):
            continue
        elif isinstance(method, ForDeviceArrays):
            _put(place, _for_device_arrays(place, native))
        elif isinstance(method, WithStock):
            _put_dispatcher(place, _given_stock(place, native), method)
        elif name not in ("transform", "fit_transform"):
            _put_dispatcher(place, native, method)
        elif _compat.wrap_method_output is not None:
            _put_dispatcher(place, _compat.wrap_method_output(native, "transform"), method)
    _attached.add(cls)


def prepare(cls: type) -> None:
    """Import what `attach` needs, so that it can then run under a lock."""
    for method in _methods(cls).values():
        _native(method)


def detach(cls: type) -> None:
    """Take the proxies off a class. One that another tool has wrapped stays, but does nothing."""
    for name in _methods(cls).keys() & vars(cls).keys():
        while place := place_of(vars(cls).get(name)):
            if place.cls is cls and place.replaced is not ABSENT:
                setattr(cls, name, place.replaced)
            else:
                delattr(cls, name)
    conditional.detach(cls)
    _attached.discard(cls)


def _methods(cls: type) -> dict[str, Method]:
    return ESTIMATORS[cls.__name__].methods if cls.__name__ in ESTIMATORS else {}


@cache
def _native(method: Method) -> Function:
    function: Function = getattr(
        import_module(f"ferrolane._estimators.{method.module}"), method.function
    )
    return function


def _is_foreign(link: object, cls: type, name: str) -> bool:
    return link is not ABSENT and stock_owner(link, cls, name) is None


def _needs_proxy(place: Place) -> bool:
    cls, name, link = place
    if link is ABSENT:
        inherited = next(definitions(cls, cls, name), ABSENT)
        if place_of(inherited):
            # Lasso shares ElasticNet's proxies, as it shares its methods. Our own subclasses
            # cannot, since they stay accelerated after `uninstall()`.
            return not cls.__module__.startswith("sklearn.")
        if _is_foreign(inherited, cls, name):
            return cls not in _attached
        return inherited is not ABSENT
    if place_of(link):
        return False
    if not _is_foreign(link, cls, name):
        return True
    if cls in _attached:
        # It came after our proxy, and so calls that if it wants to.
        return False
    # A function cannot stand in for a mock, or for anything else that is not bound as a method is.
    is_bound_otherwise = issubclass(type(link), staticmethod | classmethod | property)
    return hasattr(type(link), "__get__") and not is_bound_otherwise


def _put(place: Place, proxy: Function) -> Function:
    cls, name, replaced = place
    method: Any = getattr(cls, name, None)
    covered = _methods(cls)[name]
    is_inherited = replaced is ABSENT and not isinstance(covered, ForDeviceArrays)
    if is_inherited and _is_foreign(inspect.unwrap(method), cls, name):
        # A base class's mock will be gone before this proxy is, and routing reads the signature.
        method = _native(covered)
    proxy = resembling(proxy, method, cls, name)
    place.mark(proxy)
    setattr(cls, name, proxy)
    return proxy


class NativeMethod(NamedTuple):
    """What a pipeline needs to know of a proxy."""

    proxy: Function
    cls: type
    obstacle: Callable[[Any], Reason | None]
    stage: Function | None


def native_method(estimator: object, name: str) -> NativeMethod | None:
    """None unless calling this method would try the native route, with no one else's code first."""
    link = getattr(type(estimator), name, None)
    # A wrapper may have copied the attribute.
    native: NativeMethod | None = getattr(link, "_ferrolane_native", None)
    if type(native) is not NativeMethod or native.proxy is not link or name in estimator.__dict__:
        return None
    return native if native.cls in _attached and native.obstacle(estimator) is None else None


def _put_dispatcher(place: Place, native: Function, method: Method) -> None:
    obstacle = Guard(place, method.bypasses, native).obstacle
    route = _in_python if isinstance(method, InPython) else _ferrolane.last_call
    proxy: Any = _put(place, _dispatcher(place, native, obstacle, route))
    module = import_module(f"ferrolane._estimators.{method.module}")
    stage = getattr(module, method.stage) if method.stage else None
    proxy._ferrolane_native = NativeMethod(proxy, place.cls, obstacle, stage)


def _in_python() -> tuple[str, str]:
    return "cpu", "too small for a GPU"


def _given_stock(place: Place, native: Function) -> Function:
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        return native(self, place.below(self).__func__, *args, **kwargs)

    first, _, *rest = inspect.signature(native).parameters.values()
    call.__signature__ = inspect.Signature([first, *rest])  # type: ignore[attr-defined]
    return call


def _for_device_arrays(place: Place, native: Function) -> Function:
    guard = Guard(place, (), None)

    def proxy(self: Any = ABSENT, *args: Any, **kwargs: Any) -> Any:
        X = args[0] if args else kwargs.get("X")
        below = place.below(self)
        if place.cls in _attached and is_on_gpu(X) and guard.obstacle(self) is None:
            return native(self, below.__func__, *args, **kwargs)
        return below(*args, **kwargs)

    return proxy


# The route and the reason of a call whose native passes all ran on other threads or processes.
_RAN_ELSEWHERE = "cpu", "the work ran in joblib's workers"


class _ThisThread(threading.local):
    def __init__(self) -> None:
        self.unreported: set[tuple[int, str]] = set()
        """The estimator's `id` and the method, for each call that has been passed to a wrapper."""


_this_thread = _ThisThread()


def _dispatcher(
    place: Place,
    native: Function,
    obstacle: Callable[[Any], Reason | None],
    route: Callable[[], tuple[str, str] | None],
) -> Function:
    cls, name = place.cls, place.name

    def proxy(self: Any = ABSENT, *args: Any, **kwargs: Any) -> Any:
        if cls not in _attached:
            return place.below(self)(*args, **kwargs)
        # This is `start_if_observed`, written out to spare a one-row call the cost of another.
        start = unrecorded_time() if observers or logger.isEnabledFor(logging.INFO) else None
        if (reason := obstacle(self)) is None:
            try:
                # Unpacking the arguments would take a twentieth of a one-row call.
                if len(args) == 1 and not kwargs:
                    result = native(self, args[0])
                else:
                    result = native(self, *args, **kwargs)
            except HandOver as handover:
                reason = handover.reason
            except TypeError:
                if accepts(native, (self, *args), kwargs):
                    raise
                # scikit-learn refuses these arguments too, and in its own words.
                reason = Reason.HOOK
            else:
                if start is not None:
                    _report(self, name, *(route() or _RAN_ELSEWHERE), start)
                return result
        # Outside the handlers, so that scikit-learn's errors are not chained to ours.
        if start is None:
            return place.below(self)(*args, **kwargs)
        # A wrapper may lead to another proxy, which then reports the call with its true route.
        call, unreported = (id(self), name), _this_thread.unreported
        unreported.add(call)
        try:
            result = place.below(self)(*args, **kwargs)
            if call in unreported:
                _report(self, name, "sklearn", reason.value, start)
        finally:
            unreported.discard(call)
        return result

    return proxy


def accepts(function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except TypeError:
        return False
    return True


def _report(estimator: Any, name: str, route: str, reason: str, start: float) -> None:
    _this_thread.unreported.discard((id(estimator), name))
    record(f"{type(estimator).__name__}.{name}", route, reason, start)
