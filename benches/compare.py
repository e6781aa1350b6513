"""Time predict from Python beside scikit-learn and bare NumPy, and check the answers."""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from sklearn import cluster, linear_model

import ferrolane

SHAPES = "1x100,1000x100,976563x128"
CLUSTERS = 8

# BLAS and OpenMP threads spin for a while after their last call, and would slow the next library.
SETTLE_SECONDS = 0.3


def median_seconds(call: Callable[[], object]) -> float:
    time.sleep(SETTLE_SECONDS)
    call()
    times: list[float] = []
    while len(times) < 9 or (sum(times) < 0.3 and len(times) < 20_000):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def pairs(sample: Any) -> dict[str, tuple[Any, Any]]:
    """Each stock model, and ours with the same fitted attributes."""
    stock = {
        "linear": linear_model.LinearRegression().fit(sample, np.asarray(sample).sum(axis=1)),
        f"k={CLUSTERS}": cluster.KMeans(CLUSTERS, random_state=0).fit(sample),
    }
    ours = [getattr(ferrolane, type(model).__name__)() for model in stock.values()]
    for mine, theirs in zip(ours, stock.values(), strict=True):
        vars(mine).update(vars(theirs))
    return dict(zip(stock, zip(stock.values(), ours, strict=True), strict=True))


def check(model: Any, X: Any) -> None:
    step = max(1, len(X) // 2000)
    answers, rows = model.predict(X)[::step], np.asarray(X)[::step].astype(np.float64)
    if hasattr(model, "coef_"):
        np.testing.assert_allclose(answers, rows @ model.coef_ + model.intercept_, atol=1e-3)
    else:
        distances = ((rows[:, None] - model.cluster_centers_) ** 2).sum(axis=2)
        np.testing.assert_array_equal(answers, distances.argmin(axis=1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", default=SHAPES, help="ROWSxFEATURES, comma-separated")
    rng = np.random.default_rng(0)
    header = ("shape", "model", "scikit-learn", "X @ w", "Ferrolane", "speed-up", "DataFrame")
    line = "{:>14} {:>7} {:>13} {:>10} {:>10} {:>9} {:>10}"
    shapes = parser.parse_args().shape.split(",")
    print(ferrolane.get_config(), "float32, median microseconds")
    print(line.format(*header))
    for shape in shapes:
        rows, features = map(int, shape.split("x"))
        X = rng.standard_normal((rows, features), np.float32)
        frame = pd.DataFrame(np.asfortranarray(X))
        for name, (stock, ours) in pairs(rng.standard_normal((2000, features), np.float32)).items():
            check(ours, X)
            check(ours, frame)
            calls = [
                partial(stock.predict, X),
                partial(np.matmul, X, X[0]),
                partial(ours.predict, X),
                partial(ours.predict, frame),
            ]
            theirs, bare, mine, on_frame = (median_seconds(call) * 1e6 for call in calls)
            cells = (
                f"{theirs:.1f}",
                f"{bare:.1f}",
                f"{mine:.1f}",
                f"{theirs / mine:.1f}x",
                f"{on_frame:.1f}",
            )
            print(line.format(shape, name, *cells), flush=True)


if __name__ == "__main__":
    main()
