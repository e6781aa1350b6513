"""Time Ferrolane from Python beside whichever peers are installed, and check the answers."""

import argparse
import json
import sys
import time
from pathlib import Path
from typing import Any

import timing
import workloads
from data_cache import Unavailable
from inputs import make_input
from peers import INSTALLED
from reference import count_wrong
from results_table import duration
from workloads import FAISS, FASTER, INTELEX, NUMPY, OURS, SKLEARN, Workload

import ferrolane

SPINNING = {SKLEARN, NUMPY, INTELEX, FAISS}


def select(todo: list[Workload], parts: list[str]) -> list[Workload]:
    """The workloads with any of `parts` in their name, and those that they are held to."""
    named = [work for work in todo if any(part in str(work) for part in parts)]
    baselines = [work.within[0] for work in named if work.within]
    return [work for work in todo if work in named or work in baselines]


def targets(work: Workload, warm: dict[str, float]) -> dict[str, float]:
    """The workload's targets over the peers that ran, each under that peer's name."""
    goals = dict(work.targets)
    if FASTER in goals:
        goals[min(warm.keys() & {SKLEARN, INTELEX}, key=warm.__getitem__)] = goals[FASTER]
    return {name: goal for name, goal in goals.items() if name in warm}


def run(work: Workload, names: list[str], seconds: float, calls: int | None) -> dict[str, Any]:
    X, vectors = make_input(work)
    prepared = {name: INSTALLED[name](work, X, vectors) for name in names}
    sides = {name: call for name, call in prepared.items() if call}
    # The set-up, and the check of the previous workload, ran on BLAS and OpenMP threads.
    time.sleep(timing.SETTLE_SECONDS)
    with ferrolane.config_context(device="gpu" if work.data == "forced" else None):
        timings = timing.measure(sides, SPINNING, seconds, calls)
        with ferrolane.profile() as profile:
            sides[OURS]()
    checked, wrong = count_wrong(work, X, vectors, {name: t.result for name, t in timings.items()})
    warm = {name: t.median for name, t in timings.items()}
    return {
        "workload": str(work),
        "first": {name: t.first for name, t in timings.items()},
        "warm": warm,
        "calls": len(timings[OURS].warm),
        "route": profile.calls[-1].route,
        "checked": checked,
        "wrong": wrong,
        "targets": targets(work, warm),
    }


def verdict(row: dict[str, Any]) -> str:
    parts = []
    for name, goal in row["targets"].items():
        ratio = row["warm"][name] / row["warm"][OURS]
        parts.append(
            f"{ratio:.3g}x {name} (target {goal:.3g}x{'' if ratio >= goal else ', missed'})"
        )
    if "within" in row:
        ratio, most = row["within"]
        parts.append(f"{ratio:.3g}x the plain time (at most {most}x{', missed' * (ratio > most)})")
    return "; ".join(parts)


def mistakes(row: dict[str, Any]) -> str:
    counts = [f"{name} {count:,}" for name, count in row["wrong"].items() if count]
    return f"{', '.join(counts) or 0} of {row['checked']:,}"


def table(rows: list[dict[str, Any]]) -> str:
    """Markdown. A side that is not named under "Wrong" agrees with float64 wherever checked."""
    names = list(dict.fromkeys(name for row in rows for name in row["warm"]))
    notes = ["Route", "Wrong", "Against the target"]
    lines = [["Workload", *names, "Ferrolane's first call", "Timed calls", *notes]]
    lines.append(["---", *["---:"] * (len(names) + 2), *["---"] * len(notes)])
    for row in rows:
        times = [duration(row["warm"][name]) if name in row["warm"] else "" for name in names]
        figures = [*times, duration(row["first"][OURS]), f"{row['calls']:,}"]
        lines.append([row["workload"], *figures, row["route"], mistakes(row), verdict(row)])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def main() -> int:
    has_gpu = ferrolane.info().why_no_gpu is None
    groups = workloads.with_a_gpu() if has_gpu else workloads.without_a_gpu()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--groups", nargs="+", choices=groups, default=list(groups))
    parser.add_argument("--peers", nargs="*", choices=INSTALLED, default=list(INSTALLED))
    parser.add_argument("--only", nargs="+", default=[""], help="parts of workloads' names")
    parser.add_argument("--seconds", type=float, default=0.5, help="of timing for the slowest side")
    parser.add_argument("--calls", type=int, help="timed calls of each side, in place of --seconds")
    parser.add_argument("--json", type=Path, help="write the results here, as they come")
    parser.add_argument("--chart", type=Path, help="draw the speed-ups here; needs matplotlib")
    arguments = parser.parse_args()

    todo = select([work for group in arguments.groups for work in groups[group]], arguments.only)
    if not todo:
        parser.error(f"no workload of these groups has any of {arguments.only} in its name")
    names = list(dict.fromkeys([OURS, SKLEARN, *arguments.peers]))
    rows: list[dict[str, Any]] = []
    skipped = []
    for number, work in enumerate(todo, 1):
        try:
            row = run(work, [OURS] if work.alone else names, arguments.seconds, arguments.calls)
        except Unavailable as error:
            skipped.append(f"Skipped {work}: {error}")
            continue
        rows.append(row)
        if work.within:
            plain = {done["workload"]: done for done in rows}[str(work.within[0])]["warm"][OURS]
            row["within"] = row["warm"][OURS] / plain, work.within[1]
        ours = f"{duration(row['warm'][OURS])} on {row['route']}"
        print(f"[{number}/{len(todo)}] {work}: {ours}. {verdict(row)}", file=sys.stderr, flush=True)
        if arguments.json:
            arguments.json.write_text(json.dumps(rows))
    print(ferrolane.info(), table(rows), *skipped, sep="\n\n")
    if arguments.chart:
        import charts

        charts.speed_ups(rows, arguments.chart)
    return any(row["wrong"][OURS] for row in rows)


if __name__ == "__main__":
    sys.exit(main())
