"""Ferrolane's allocator under PyTorch and CuPy, beside their own and RMM's.

It needs a GPU with no other user, PyTorch, CuPy and a C compiler. RMM's rows need `rmm`.
"""

import argparse
import itertools
import multiprocessing
import subprocess
import tempfile
import time
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor
from importlib.util import find_spec
from pathlib import Path

import allocator_cases as cases
from allocator_cases import FITS, GIB, MIB, OWN, PRESETS, RMM

SHARE, TURNS, PAUSE_SECONDS, HEADROOM = 0.6, 6, 0.05, 2 * GIB
FIT_CALLS = 9


def start_workers(count: int) -> list[ProcessPoolExecutor]:
    """A process can install only one allocator. They all start together, as that is slow."""
    workers = [ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) for _ in range(count)]
    for ready in [worker.submit(cases.prepare) for worker in workers]:
        ready.result()
    return workers


def row(cells: Iterable[str]) -> None:
    print("|", " | ".join(cells), "|", flush=True)


def heading(*names: str) -> None:
    print()
    row(names)
    row(["---"] + ["---:"] * (len(names) - 1))


def measure(side: str, worker: ProcessPoolExecutor, steps: int, library: str) -> list[str]:
    free = worker.submit(cases.free_memory).result()
    worker.submit(cases.install, side).result()
    seconds, least_free, idle_free = worker.submit(cases.train, steps).result()
    cells = [f"{seconds * 1e3:.1f} ms"]
    cells += [f"{(free - left) / GIB:.2f} GiB" for left in (least_free, idle_free)]
    for size, calls in [(4 * MIB, 1000), (128 * MIB, 50)]:
        cells.append(f"{worker.submit(cases.ten_operations, size, calls).result() * 1e3:.3f} ms")
    for on_default_stream in (True, False):
        times = [
            worker.submit(cases.churn, side, library, live, on_default_stream, 10_000).result()
            for live in (100, 10_000)
            if side != OWN
        ]
        cells.append("; ".join(f"{nanoseconds:,.0f}" for nanoseconds in times))
    return cells


def share(side: str, pair: list[ProcessPoolExecutor]) -> str:
    """Two processes take turns, with pauses far shorter than the idle time."""
    for worker in pair:
        worker.submit(cases.install, side, HEADROOM).result()
    times = []
    for turn in range(TURNS):
        seconds = pair[turn % 2].submit(cases.take_turn, SHARE).result()
        if seconds is None:
            return f"out of memory in turn {turn + 1}"
        times.append(seconds)
        time.sleep(PAUSE_SECONDS)
    return f"all {TURNS} turns succeed, in {min(times):.2f} to {max(times):.2f} s each"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=25, help="the training steps to time")
    known = [OWN, *PRESETS, *(RMM if find_spec("rmm") else ())]
    parser.add_argument("--time", nargs="*", choices=known, default=known, help="the rows to time")
    options = parser.parse_args()
    steps, sides = options.steps, options.time
    sharing = [side for side in ("elastic", OWN, "RMM pool") if side in known]
    workers = start_workers(len(sides) + 2 * len(sharing) + 1)

    heading(
        *("Allocator", "PyTorch: a step", "Peak", "Held when idle"),
        *("CuPy: ten operations on 4 MiB", "On 128 MiB"),
        *("C hook, ns: 100; 10,000 live blocks", "On a side stream"),
    )
    with tempfile.TemporaryDirectory() as folder:
        library, source = f"{folder}/churn.so", Path(__file__).with_name("hook_churn.c")
        subprocess.run(["cc", "-O2", "-shared", "-fPIC", "-o", library, source], check=True)
        for side in sides:
            with workers.pop() as worker:
                row([side, *measure(side, worker, steps, library)])

    heading("Fit of 1,000,000 x 128", "Preset", "Time", "Held after it", "Driver allocations")
    with workers.pop() as worker:
        for name, preset in itertools.product(FITS, PRESETS):
            seconds, held, asked = worker.submit(cases.repeat_fit, preset, name, FIT_CALLS).result()
            cells = f"{seconds * 1e3:.1f} ms", f"{held / MIB:,.0f} MiB", f"{asked / FIT_CALLS:g}"
            row([name, preset, *cells])

    heading("Allocator", f"Two processes that each need {SHARE:.0%} of the GPU")
    for side in sharing:
        with workers.pop() as first, workers.pop() as second:
            row([side, share(side, [first, second])])


if __name__ == "__main__":
    main()
