"""Time Ferrolane from Python beside whichever peers are installed, and check the answers."""

import argparse
import json
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import workloads
from peers import INSTALLED, Call, to_numpy
from workloads import OURS, SKLEARN, Workload

import ferrolane

# BLAS and OpenMP threads spin for up to 0.2 s after a call, and would slow the next library.
SETTLE_SECONDS = 0.25
SPINNING = {workloads.SKLEARN, workloads.NUMPY, workloads.INTELEX, workloads.FAISS}

# Where there is a GPU, `auto` gets this long to warm it and to try its routes.
SETTLING_CALLS, SETTLING_SECONDS = 20, 0.5

# A call that takes longer than this is made once, unless it may have compiled a GPU kernel.
SLOW_SECONDS = 1.0
COMPILING = {workloads.TORCH, workloads.CUPY}


@lru_cache(maxsize=3)
def normal(rows: int, features: int) -> Any:
    X = np.empty((rows, features), np.float32)
    with ThreadPoolExecutor() as pool:
        for seed, part in enumerate(np.array_split(X, 64), 1):
            pool.submit(np.random.default_rng(seed).standard_normal, out=part, dtype=np.float32)
    return X


def make_input(work: Workload) -> tuple[Any, Any]:
    X = normal(work.rows, work.features)
    vectors = np.random.default_rng(0).standard_normal((max(work.k, 1), work.features), np.float32)
    if work.data == "frame":
        import pandas as pd

        return pd.DataFrame(np.asfortranarray(X), copy=False), vectors
    if work.data == "grid":
        return X.round(), np.resize(vectors[::2].round(), vectors.shape)
    if work.data == "binary":
        return (X > 0).astype("f4"), (vectors > 0).astype("f4")
    if work.data == "unscaled":
        scales = np.geomspace(1, 1e6, work.features, dtype="f4")
        return (X + 5) * scales, (vectors + 5) * scales
    return (X.astype(float), vectors.astype(float)) if work.data == "float64" else (X, vectors)


def measure(call: Call, seconds: float, untimed: int, repeats: bool) -> tuple[float, float, Any]:
    """The first call's time, the median of later ones, and a result."""
    start = time.perf_counter()
    result = call()
    first = time.perf_counter() - start
    while untimed and time.perf_counter() - start < SETTLING_SECONDS:
        untimed -= 1
        call()
    times: list[float] = []
    spent = 0.0
    repeats = repeats or first < SLOW_SECONDS
    while repeats and (spent < seconds or len(times) < (5 if spent < 0.5 else 2)):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
        spent += times[-1]
    return first, statistics.median(times or [first]), result


def is_right(work: Workload, X: Any, vectors: Any, result: Any) -> bool:
    """Whether evenly spread rows agree with float64."""
    if work.method == "fit":
        if not work.k:
            return bool(np.allclose(result.coef_, vectors[0], atol=1e-3))
        vectors, result = result.cluster_centers_, result.labels_
    step = max(1, work.rows // 2000, work.rows * vectors.size // 10**7)
    rows, found = np.asarray(X)[::step].astype(float), to_numpy(result)[::step]
    if not work.k:
        return bool(np.allclose(found, np.einsum("ij,j", rows, vectors[0]) + 1, atol=1e-2))
    return bool((found == ((rows[:, None] - vectors) ** 2).sum(axis=2).argmin(axis=1)).all())


def run(work: Workload, names: list[str], seconds: float) -> dict[str, Any]:
    X, vectors = make_input(work)
    row: dict[str, Any] = {"workload": str(work), "first": {}, "warm": {}, "wrong": []}
    for name in names:
        call = INSTALLED[name](work, X, vectors)
        if call is None:
            continue
        if name == OURS and work.method == "fit":
            # Its targets came from BLAS.
            time.sleep(SETTLE_SECONDS)
        with ferrolane.config_context(device="gpu" if work.data == "forced" else None):
            settles = name == OURS and ferrolane.memory.snapshot() is not None
            untimed = SETTLING_CALLS if settles else 0
            row["first"][name], row["warm"][name], result = measure(
                call, seconds, untimed, name in COMPILING
            )
            if name == OURS:
                with ferrolane.profile() as profile:
                    call()
                row["route"] = profile.calls[-1].route
        finished = time.perf_counter()
        if not is_right(work, X, vectors, result):
            row["wrong"].append(name)
        if name in SPINNING:
            time.sleep(max(0, finished + SETTLE_SECONDS - time.perf_counter()))
    row["targets"] = {name: goal for name, goal in work.targets.items() if name in row["warm"]}
    return row


def duration(seconds: float) -> str:
    value, unit = (seconds * 1e6, "µs") if seconds < 1e-3 else (seconds * 1e3, "ms")
    return f"{value:,.0f} {unit}" if value >= 99.5 else f"{value:#.3g} {unit}"


def verdict(row: dict[str, Any]) -> str:
    parts = []
    for name, goal in row["targets"].items():
        ratio = row["warm"][name] / row["warm"][OURS]
        parts.append(
            f"{ratio:.3g}x {name} (target {goal:.3g}x{'' if ratio >= goal else ', missed'})"
        )
    if "within" in row:
        ratio, most = row["within"]
        parts.append(f"{ratio:.2g}x the plain time (at most {most}x{', missed' * (ratio > most)})")
    return "; ".join(parts)


def table(rows: list[dict[str, Any]]) -> str:
    """Markdown. A star marks an answer that disagrees with float64."""
    names = list(dict.fromkeys(name for row in rows for name in row["warm"]))
    lines = [["Workload", *names, "Ferrolane's first call", "Route", "Against the target"]]
    lines.append(["---", *["---:"] * (len(names) + 1), "---", "---"])
    for row in rows:
        warm = {name: duration(t) + "*" * (name in row["wrong"]) for name, t in row["warm"].items()}
        cells = [warm.get(name, "") for name in names]
        first = duration(row["first"][OURS])
        lines.append([row["workload"], *cells, first, row["route"], verdict(row)])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def main() -> int:
    has_gpu = ferrolane.info().why_no_gpu is None
    groups = workloads.with_a_gpu() if has_gpu else workloads.without_a_gpu()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--groups", nargs="+", choices=groups, default=list(groups))
    parser.add_argument("--peers", nargs="*", choices=INSTALLED, default=list(INSTALLED))
    parser.add_argument("--seconds", type=float, default=0.3, help="of timing for each figure")
    parser.add_argument("--json", type=Path, help="write the results here, as they come")
    parser.add_argument("--chart", type=Path, help="draw the speed-ups here; needs matplotlib")
    arguments = parser.parse_args()

    todo = [work for group in arguments.groups for work in groups[group]]
    names, rows = list(dict.fromkeys([OURS, SKLEARN, *arguments.peers])), []
    for number, work in enumerate(todo, 1):
        rows.append(row := run(work, names, arguments.seconds))
        if work.within:
            plain = rows[todo.index(work.within[0])]["warm"][OURS]
            row["within"] = row["warm"][OURS] / plain, work.within[1]
        ours = f"{duration(row['warm'][OURS])} on {row['route']}"
        print(f"[{number}/{len(todo)}] {work}: {ours}. {verdict(row)}", file=sys.stderr, flush=True)
        if arguments.json:
            arguments.json.write_text(json.dumps(rows))
    print(ferrolane.info(), table(rows), sep="\n\n")
    if arguments.chart:
        import charts

        charts.speed_ups(rows, arguments.chart)
    return any(OURS in row["wrong"] for row in rows)


if __name__ == "__main__":
    sys.exit(main())
