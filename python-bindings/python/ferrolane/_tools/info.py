"""What Ferrolane finds on this machine."""

from dataclasses import asdict, dataclass
from typing import Any

from .. import _ferrolane
from .._config import context
from .._patching.install import enabled
from .._registry import ESTIMATORS


@dataclass(frozen=True, kw_only=True)
class Info:
    """The machine and the settings. `card` and `driver` are None if `why_no_gpu` is not."""

    version: str
    enabled: bool
    device: str
    threads: int
    simd: str
    allocator: str
    estimators: tuple[str, ...] = tuple(ESTIMATORS)
    """The names of the classes that have accelerated methods."""
    card: str | None = None
    driver: str | None = None
    why_no_gpu: str | None = None

    def __str__(self) -> str:
        facts = {name: value for name, value in asdict(self).items() if value is not None}
        facts["estimators"] = ", ".join(self.estimators)
        return "\n".join(f"{name.replace('_', ' '):<12}{value}" for name, value in facts.items())


Info.__module__ = "ferrolane"


def info() -> Info:
    """Describe the machine and the settings. This starts CUDA, unless the device is "cpu"."""
    machine: dict[str, Any] = _ferrolane.describe(context.get())
    machine["device"], machine["threads"] = _ferrolane.defaults(context.get())
    return Info(version=_ferrolane.__version__, enabled=enabled(), **machine)
