"""Prints a benchmark's Markdown table a line at a time, as each workload finishes."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from data_cache import Unavailable
from timing import Timing


class Line(NamedTuple):
    cells: list[str]
    is_right: bool
    """Whether Ferrolane's result passed the benchmark's check."""


def duration(seconds: float) -> str:
    value, unit = (seconds * 1e6, "µs") if seconds < 1e-3 else (seconds * 1e3, "ms")
    return f"{value:,.0f} {unit}" if value >= 99.5 else f"{value:#.3g} {unit}"


def medians(timings: Mapping[str, Timing], sides: Sequence[str]) -> list[str]:
    """A cell for each side, which is empty if that side was not timed."""
    return [duration(timings[side].median) if side in timings else "" for side in sides]


def verdict(speed_up: float, target: float | None, peer: str = "") -> str:
    text = f"{speed_up:.3g}x {peer}".rstrip()
    return f"{text} (target {target}x{', missed' * (speed_up < target)})" if target else text


def print_table(columns: list[str], workloads: Iterable[tuple[str, Callable[[], Line]]]) -> bool:
    """Runs each workload, or names it if its data is missing. True if any result was wrong."""
    print(f"| Workload | {' | '.join(columns)} | Result |\n| --- |{' ---: |' * len(columns)} --- |")
    any_wrong = False
    for name, run in workloads:
        try:
            cells, is_right = run()
        except Unavailable as error:
            print(f"Skipped {name}: {error}", flush=True)
            continue
        print(f"| {' | '.join(cells)} |{'' if is_right else ' WRONG'}", flush=True)
        any_wrong |= not is_right
    return any_wrong
