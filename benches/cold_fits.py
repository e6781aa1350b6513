"""Time one large KMeans fit in a fresh process, with and without the driver's cache of kernels."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile

import numpy as np
from inputs import make_input
from workloads import ITERATIONS, Workload

# Prints the seconds of the fit, and its route.
SCRIPT = f"""
import sys, time
import numpy as np
import ferrolane
X = np.load(sys.argv[1])
model = ferrolane.KMeans(int(sys.argv[2]), max_iter={ITERATIONS}, tol=0, random_state=0)
with ferrolane.profile() as profile:
    start = time.perf_counter()
    model.fit(X)
    seconds = time.perf_counter() - start
print(seconds, profile.calls[-1].route)
"""


def fit(rows_file: str, k: int, device: str, cache: str) -> tuple[float, str]:
    env = os.environ | {"FERROLANE_DEVICE": device, "CUDA_CACHE_PATH": cache}
    command = [sys.executable, "-c", SCRIPT, rows_file, str(k)]
    seconds, route = subprocess.check_output(command, env=env, text=True).split()
    return float(seconds), route


def one_round(rows_file: str, k: int) -> list[tuple[float, str]]:
    """The first fit of each pair fills the cache that the second finds."""
    times = []
    for device, fits in [("auto", 2), ("gpu", 2), ("cpu", 1)]:
        with tempfile.TemporaryDirectory() as cache:
            times += [fit(rows_file, k, device, cache) for _ in range(fits)]
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-k", nargs="+", type=int, default=[256, 1024])
    parser.add_argument("--rounds", type=int, default=3, help="each figure is their median")
    arguments = parser.parse_args()
    print("| k | `auto`, empty cache | cached | `gpu`, empty cache | cached | `cpu` |")
    print("|---:" * 6 + "|")
    with tempfile.NamedTemporaryFile(suffix=".npy") as file:
        np.save(file.name, make_input(Workload("fit", 1_000_000, 128, 1))[0])
        for k in arguments.k:
            rounds = [one_round(file.name, k) for _ in range(arguments.rounds)]
            medians = map(statistics.median_low, zip(*rounds, strict=True))
            cells = [f"{seconds * 1e3:,.0f} ms ({route})" for seconds, route in medians]
            print(f"| {k:,} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
