"""Time predict and fit from Python beside scikit-learn, and check the answers."""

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

PREDICT_SHAPES = ["1x100", "1000x100", "976563x128"]
FIT_SHAPES = ["500000x128x8", "200000x128x256"]
CLUSTERS = 8

# BLAS and OpenMP threads spin for a while after their last call, and would slow the next library.
SETTLE_SECONDS = 0.3


def median_seconds(call: Callable[[], object], calls: int = 9) -> float:
    time.sleep(SETTLE_SECONDS)
    call()
    times: list[float] = []
    while len(times) < calls or (sum(times) < 0.3 and len(times) < 20_000):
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


def compare_fits(shapes: list[str]) -> None:
    print("KMeans fit, 20 iterations from given centres, median of 3 in milliseconds")
    line = "{:>14} {:>7} {:>13} {:>10} {:>9}  {}"
    print(line.format("shape", "k", "scikit-learn", "Ferrolane", "speed-up", "route"))
    for shape in shapes:
        rows, features, k = map(int, shape.split("x"))
        X = np.random.default_rng(0).standard_normal((rows, features), np.float32)
        models = [
            cls(k, init=X[:k], max_iter=20, tol=0) for cls in (cluster.KMeans, ferrolane.KMeans)
        ]
        with ferrolane.profile() as profile:
            theirs, mine = (median_seconds(partial(model.fit, X), 3) * 1e3 for model in models)
        np.testing.assert_allclose(models[1].inertia_, models[0].inertia_, rtol=1e-3)
        cells = f"{theirs:.0f}", f"{mine:.0f}", f"{theirs / mine:.1f}x", profile.calls[-1].route
        print(line.format(f"{rows}x{features}", k, *cells), flush=True)


def compare_predictions(shapes: list[str]) -> None:
    rng = np.random.default_rng(0)
    header = ("shape", "model", "scikit-learn", "X @ w", "Ferrolane", "speed-up", "DataFrame")
    line = "{:>14} {:>7} {:>13} {:>10} {:>10} {:>9} {:>10}"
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--predict", nargs="*", default=PREDICT_SHAPES, metavar="ROWSxFEATURES")
    parser.add_argument("--fit", nargs="*", default=FIT_SHAPES, metavar="ROWSxFEATURESxK")
    arguments = parser.parse_args()
    compare_predictions(arguments.predict)
    compare_fits(arguments.fit)


if __name__ == "__main__":
    main()
