"""Time logistic regression, the lasso and the cross-validated fits, and check their results."""

import argparse
import sys
import warnings
from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np
import real_data
import sparse_rows
import timing
from numpy.typing import NDArray
from results_table import Line, medians, print_table, verdict
from sklearn import linear_model, metrics
from workloads import INTELEX, OURS, SKLEARN

import ferrolane

Data = tuple[Any, NDArray[Any]]

PARAMS: dict[str, dict[str, Any]] = {"Lasso": {"alpha": 0.01}}


@cache
def noise(classes: int) -> Data:
    """The target is linear in a quarter of the features, with noise. With classes it picks one."""
    rng = np.random.default_rng(0)
    X = rng.standard_normal((500_000, 128), np.float32)
    scores = X[:, :32] @ rng.standard_normal((32, max(classes, 1)), np.float32) / 3
    scores += rng.gumbel(size=scores.shape)
    return X, scores.argmax(axis=1) if classes else scores[:, 0]


@cache
def patches(classes: int) -> Data:
    """How bright a patch's last value is, from its other pixels. They are strongly correlated."""
    values = real_data.patches()[::4]
    X, y = values[:, :-3], values[:, -1]
    X = (X - X.mean(axis=0)) / X.std(axis=0)
    return X, np.quantile(y, np.arange(1, classes) / classes).searchsorted(y) if classes else y


def table(classes: int) -> Data:
    X, y = sparse_rows.table()
    return X, y > 15 if classes else y


def text(_: int) -> Data:
    return sparse_rows.text()


class Row(NamedTuple):
    estimator: str
    data: Callable[[int], Data]
    classes: int
    targets: tuple[float | None, float | None]
    """On two cores, over the faster of scikit-learn and intelex; and with a GPU, over the first."""
    method: str = "fit"

    @property
    def params(self) -> dict[str, Any]:
        return PARAMS.get(self.estimator, {})


ROWS = [
    Row("LogisticRegression", noise, 2, (2, 50)),
    Row("LogisticRegression", noise, 10, (2, 100)),
    Row("LogisticRegression", noise, 2, (2, 10), "predict_proba"),
    Row("LogisticRegression", patches, 2, (2, None)),
    Row("LogisticRegression", patches, 5, (2, None)),
    Row("LogisticRegression", table, 2, (2, None)),
    Row("LogisticRegression", text, 2, (2, None)),
    Row("Lasso", noise, 0, (None, 100)),
    Row("LassoCV", noise, 0, (10, 100)),
    Row("LassoCV", patches, 0, (10, None)),
    Row("RidgeCV", noise, 0, (None, 20)),
]


def agrees(row: Row, ours: Any, stock: Any, X: Any, y: Any) -> bool:
    """Float32 fits stop at different points, so they are compared by what they predict."""
    if row.method != "fit":
        return bool(np.allclose(ours, stock, atol=1e-5))
    if row.classes:
        # A fit that `max_iter` stops is short of the minimum, by an amount that rounding changes.
        losses = [metrics.log_loss(y, model.predict_proba(X)) for model in (ours, stock)]
        return bool(losses[0] < losses[1] * (1.05 if stock.n_iter_ == stock.max_iter else 1.001))
    return bool(abs(ours.score(X[::9], y[::9]) - stock.score(X[::9], y[::9])) < 2e-3)


def run(row: Row, sides: list[str], has_gpu: bool, arguments: Any) -> Line:
    X, y = row.data(row.classes)
    modules = {OURS: ferrolane, SKLEARN: linear_model}
    modules |= {INTELEX: import_module("sklearnex.linear_model")} if INTELEX in sides else {}
    models = {
        side: getattr(module, row.estimator)(**row.params)
        for side, module in modules.items()
        if hasattr(module, row.estimator)
    }
    calls: dict[str, timing.Call] = {side: partial(m.fit, X, y) for side, m in models.items()}
    if row.method != "fit":
        calls = {side: partial(getattr(fit(), row.method), X) for side, fit in calls.items()}
        vars(models[OURS]).update(vars(models[SKLEARN]))
    timings = timing.measure(calls, set(calls) - {OURS}, arguments.seconds, arguments.calls)
    peer = min(set(calls) - {OURS}, key=lambda side: timings[side].median)
    result = verdict(timings[peer].median / timings[OURS].median, row.targets[has_gpu], peer)
    name = f"{row.estimator} {row.method}, {row.data.__name__} {X.shape[0]:,} x {X.shape[1]:,}"
    name += f", {row.classes} classes" if row.classes else ""
    is_right = agrees(row, timings[OURS].result, timings[SKLEARN].result, X, y)
    return Line([name, *medians(timings, sides), result], is_right)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=0.5, help="of timing for the slowest side")
    parser.add_argument("--calls", type=int, help="the timed calls of each side")
    parser.add_argument("--only", nargs="+", help="names of estimators or of data sets")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    # This also starts CUDA, which is no part of a warm call.
    has_gpu = ferrolane.info().card is not None
    sides = [OURS, SKLEARN] + [INTELEX] * (not has_gpu and bool(find_spec("sklearnex")))
    workloads = (
        (f"{row.estimator} on {row.data.__name__}", partial(run, row, sides, has_gpu, arguments))
        for row in ROWS
        if not arguments.only or {row.estimator, row.data.__name__} & set(arguments.only)
    )
    return print_table(sides, workloads)


if __name__ == "__main__":
    sys.exit(main())
