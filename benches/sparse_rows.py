"""Time calls on real sparse data beside scikit-learn and intelex, and check the answers."""

import argparse
import sys
from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np
import real_data
import timing
from results_table import Line, medians, print_table, verdict
from sklearn.compose import make_column_transformer
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from workloads import INTELEX, OURS, SKLEARN

import ferrolane

# A fit may be worse than scikit-learn's by this share of its loss.
TOLERANCE = 1e-6

PACKAGES = {
    "LinearRegression": "linear_model",
    "Ridge": "linear_model",
    "KMeans": "cluster",
    "MiniBatchKMeans": "cluster",
    "TruncatedSVD": "decomposition",
    "MaxAbsScaler": "preprocessing",
    "Normalizer": "preprocessing",
}


@cache
def table() -> tuple[Any, Any]:
    """The features of the `tabular` script, and the delays that it predicts."""
    numbers = ["dep_delay", "distance", "sched_dep_time", "sched_arr_time", "day"]
    categories = ["carrier", "origin", "dest", "month", "hour"]
    encode = make_column_transformer((StandardScaler(), numbers), (OneHotEncoder(), categories))
    flights = real_data.flights()
    return encode.fit_transform(flights), flights["arr_delay"].to_numpy()


@cache
def categories() -> tuple[Any, Any]:
    return real_data.table_categories(), real_data.flights()["arr_delay"].to_numpy()


@cache
def text() -> tuple[Any, Any]:
    return real_data.text(), real_data.reviews()[2].astype(float)


@cache
def corpus() -> tuple[Any, Any]:
    return real_data.corpus(), None


class Row(NamedTuple):
    estimator: str
    method: str
    data: Callable[[], tuple[Any, Any]]
    size: int | None = None
    """The number of clusters or of components."""
    target: float | None = None
    """How many times faster than scikit-learn it should be. Those of `ROWS` are for two cores."""


ROWS = [
    Row("LinearRegression", "fit", table, target=8),
    Row("Ridge", "fit", table, target=4),
    Row("Ridge", "predict", table),
    Row("LinearRegression", "fit", categories),
    Row("Ridge", "fit", categories),
    Row("Ridge", "fit", text),
    Row("Ridge", "predict", text),
    Row("KMeans", "fit", text, 30, 3),
    Row("KMeans", "predict", text, 30),
    Row("KMeans", "transform", text, 30),
    Row("KMeans", "fit", categories, 30),
    Row("MiniBatchKMeans", "fit", text, 30),
    Row("TruncatedSVD", "fit", text, 100, 2),
    Row("TruncatedSVD", "transform", text, 100),
    Row("MaxAbsScaler", "fit", text),
    Row("MaxAbsScaler", "transform", text),
    Row("Normalizer", "transform", text),
]

# The targets of these are for a machine with an H100 or H200 and 16 cores.
LARGE_ROWS = [
    Row("KMeans", "fit", corpus, 50, 30),
    Row("TruncatedSVD", "fit", corpus, 100, 10),
]


def models(row: Row, sides: list[str]) -> dict[str, Any]:
    package = PACKAGES[row.estimator]
    modules = {OURS: ferrolane, SKLEARN: import_module(f"sklearn.{package}")}
    # Its other estimators pass sparse input to scikit-learn.
    if INTELEX in sides and row.estimator == "KMeans":
        modules[INTELEX] = import_module(f"sklearnex.{package}")
    classes = {side: getattr(module, row.estimator) for side, module in modules.items()}
    if row.size is None:
        return {side: cls() for side, cls in classes.items()}
    return {side: cls(row.size, random_state=0) for side, cls in classes.items()}


def loss(model: Any, X: Any, y: Any) -> float:
    """What the fit minimises, from its attributes alone."""
    if hasattr(model, "coef_"):
        errors = X @ model.coef_ + model.intercept_ - y
        return float(errors @ errors + getattr(model, "alpha", 0) * model.coef_ @ model.coef_)
    if hasattr(model, "components_"):
        return float(X.data @ X.data - np.square(X @ model.components_.T).sum())
    scores = np.square(model.cluster_centers_).sum(axis=1) - 2 * (X @ model.cluster_centers_.T)
    return float(X.data @ X.data + scores.min(axis=1).sum())


def run(row: Row, sides: list[str], seconds: float) -> Line:
    """Ferrolane's fit counts as right if it is as good as scikit-learn's."""
    (X, y), each = row.data(), models(row, sides)
    if row.method != "fit":
        each = {side: model.fit(X, y) for side, model in each.items()}
    arguments = (X, y) if row.method == "fit" else (X,)
    calls: dict[str, timing.Call] = {
        side: partial(getattr(model, row.method), *arguments) for side, model in each.items()
    }
    timings = timing.measure(calls, set(calls), seconds, None)
    result = verdict(timings[SKLEARN].median / timings[OURS].median, row.target, SKLEARN)
    name = f"{row.estimator}{f'({row.size})' if row.size else ''} {row.method}"
    name += f", {row.data.__name__} {X.shape[0]:,} x {X.shape[1]:,}"
    cells, ours, stock = [name, *medians(timings, sides), result], each[OURS], each[SKLEARN]
    if PACKAGES[row.estimator] == "preprocessing":
        return Line(cells, abs(ours.transform(X) - stock.transform(X)).max() <= TOLERANCE)
    return Line(cells, loss(ours, X, y) <= (1 + TOLERANCE) * loss(stock, X, y))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=0.5, help="of timing for the slowest side")
    parser.add_argument("--only", nargs="+", choices=PACKAGES, default=list(PACKAGES))
    parser.add_argument("--intelex", action="store_true", help="time its KMeans too, for minutes")
    parser.add_argument("--large", action="store_true", help="time the rows for a GPU machine")
    arguments = parser.parse_args()
    sides = [OURS, SKLEARN, *([INTELEX] if arguments.intelex else [])]
    workloads = (
        (f"{row.estimator} on {row.data.__name__}", partial(run, row, sides, arguments.seconds))
        for row in (LARGE_ROWS if arguments.large else ROWS)
        if row.estimator in arguments.only
    )
    return print_table(sides, workloads)


if __name__ == "__main__":
    sys.exit(main())
