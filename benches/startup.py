"""Time what a warm benchmark hides: the import, one-shot scripts, and calls that are far apart."""

import argparse
import json
import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

# Prints the seconds of the import, and of each call. The data and the pauses are not timed.
SCRIPT = """
import sys, time
import numpy as np
from sklearn import cluster, linear_model
ours, rows, k, calls, pause = map(int, sys.argv[1:])
X = np.tile(np.random.default_rng(0).standard_normal((min(rows, 10_007), 128), np.float32),
            (max(1, rows // 10_007), 1))
start = time.perf_counter()
if ours:
    import ferrolane
    ferrolane.install()
times = [time.perf_counter() - start]
for call in range(calls):
    time.sleep(pause if call else 0)
    start = time.perf_counter()
    model = cluster.KMeans(k, init=X[:k], max_iter=5) if k else linear_model.LinearRegression()
    model.fit(X, X[:, 0]).predict(X)
    times.append(time.perf_counter() - start)
print(times)
"""

ONE_SHOT = [(100, 0), (100, 8), (50_000, 0), (50_000, 8), (500_000, 8), (500_000, 256)]
PAUSE_SECONDS = 15


def run(ours: bool, rows: int, k: int, calls: int = 1) -> list[float]:
    command = [sys.executable, "-c", SCRIPT, *map(str, [int(ours), rows, k, calls, PAUSE_SECONDS])]
    return list(json.loads(subprocess.run(command, capture_output=True, check=True).stdout))


def report(what: str, stock: float, ours: float) -> None:
    print(f"| {what} | {stock * 1e3:,.1f} ms | {ours * 1e3:,.1f} ms |", flush=True)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    print("| A fit and a predict, 128 features | scikit-learn | Ferrolane |\n|---|---:|---:|")
    imports = []
    for rows, k in ONE_SHOT:
        runs = [run(False, rows, k) + run(True, rows, k) for _ in range(3 if rows < 1000 else 1)]
        _, stock, imported, ours = map(statistics.median, zip(*runs, strict=True))
        imports.append(imported)
        report(f"In a fresh process, {rows:,} rows, {f'k={k}' if k else 'linear'}", stock, ours)

    def slowest_of_eight(ours: bool) -> float:
        with ThreadPoolExecutor(8) as pool:
            return max(times[1] for times in pool.map(lambda _: run(ours, 100, 8), range(8)))

    report("The slowest of eight at once, 100 rows, k=8", *map(slowest_of_eight, (False, True)))
    apart = (max(run(ours, 200_000, 256, 3)[2:]) for ours in (False, True))
    report(f"{PAUSE_SECONDS} s after the last, 200,000 rows, k=256", *apart)
    print(f"\nImporting and installing takes {statistics.median(imports) * 1e3:.0f} ms.")


if __name__ == "__main__":
    main()
