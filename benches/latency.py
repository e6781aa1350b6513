"""The latency of fitted models, beside scikit-learn, intelex and ONNX Runtime.

The exit status is 1 if an answer of Ferrolane's differs from scikit-learn's by more than rounding.
"""

import argparse
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np
import real_data
from numpy.typing import NDArray
from results_table import duration
from sklearn import base, compose, decomposition, ensemble, linear_model, pipeline, preprocessing
from workloads import INTELEX, OURS, SKLEARN

import ferrolane

ONNX = "ONNX Runtime"
NUMBERS = ["month", "day", "distance", "sched_dep_time", "dep_time", "dep_delay", "sched_arr_time"]
CATEGORIES = ["carrier", "origin", "dest"]
TRAINING_ROWS = 20_000

# An answer differs if a probability is further than this from scikit-learn's. It is above the
# rounding of float32 results, and far below the effect of one other leaf.
TOLERANCE = 1e-6

# Threads of the peers spin for this long after a call, which would slow the next side.
SETTLE_SECONDS = 0.2

Predict = Callable[[Any], NDArray[Any]]


class Served(NamedTuple):
    name: str
    make: Callable[[], Any]
    reads_frames: bool = False


def scaled_logistic() -> Any:
    steps = preprocessing.StandardScaler(), decomposition.PCA(6), linear_model.LogisticRegression()
    return pipeline.make_pipeline(*steps)


def tabular() -> Any:
    encoder = preprocessing.OneHotEncoder(handle_unknown="ignore")
    parts = (preprocessing.StandardScaler(), NUMBERS), (encoder, CATEGORIES)
    front = compose.make_column_transformer(*parts)
    return pipeline.make_pipeline(front, linear_model.LogisticRegression())


MODELS = [
    Served("forest", lambda: ensemble.RandomForestClassifier(random_state=0)),
    Served(
        "boosting",
        lambda: ensemble.HistGradientBoostingClassifier(early_stopping=False, random_state=0),
    ),
    Served("pipeline", scaled_logistic),
    Served("frame", tabular, reads_frames=True),
]


def flights(served: Served) -> tuple[Any, Any]:
    table = real_data.flights().sample(frac=1, random_state=0)
    X = table[NUMBERS + CATEGORIES] if served.reads_frames else table[NUMBERS].to_numpy(float)
    return X if served.reads_frames else np.ascontiguousarray(X), table["arr_delay"] > 15


def noise(served: Served) -> tuple[Any, Any]:
    rng = np.random.default_rng(0)
    shape = (976_563, 128) if served.name == "pipeline" else (500_000, 32)
    X = rng.standard_normal((shape[0] + TRAINING_ROWS, shape[1]), np.float32)
    return X, X[:, 0] * X[:, 1] + X[:, 2:8].sum(axis=1) > rng.normal(size=len(X))


def in_onnx(model: Any, X: Any) -> Predict:
    """As users convert a model: for float32, with plain arrays of probabilities."""
    is_frame = hasattr(X, "columns")

    def inputs(X: Any) -> dict[str, Any]:
        if not is_frame:
            return {"X": X.astype(np.float32, copy=False)}
        return {name: X[name].to_numpy("f4" if name in NUMBERS else object)[:, None] for name in X}

    types = import_module("skl2onnx.common.data_types")
    declared = [
        (
            name,
            (types.StringTensorType if x.dtype == object else types.FloatTensorType)(
                [None, x.shape[1]]
            ),
        )
        for name, x in inputs(X[:1]).items()
    ]
    options = {id(model[-1] if isinstance(model, pipeline.Pipeline) else model): {"zipmap": False}}
    graph = import_module("skl2onnx").convert_sklearn(
        model, initial_types=declared, options=options
    )
    session = import_module("onnxruntime").InferenceSession(graph.SerializeToString())
    return lambda X: session.run(["probabilities"], inputs(X))[0]


@contextmanager
def predictor(side: str, served: Served, model: Any, data: tuple[Any, Any]) -> Iterator[Predict]:
    """intelex serves only what it has fitted itself, so its forest has other trees."""
    if side == ONNX:
        yield in_onnx(model, data[0])
    elif side == INTELEX:
        sklearnex = import_module("sklearnex")
        sklearnex.patch_sklearn(verbose=False)
        try:
            yield served.make().fit(*data).predict_proba
        finally:
            sklearnex.unpatch_sklearn()
    else:
        (ferrolane.install if side == OURS else ferrolane.uninstall)()
        try:
            yield model.predict_proba
        finally:
            ferrolane.uninstall()


def latencies(predict: Predict, X: Any, rows: int, callers: int, calls: int) -> NDArray[Any]:
    """Each caller makes `calls` calls, each on other rows."""
    starts = np.arange(callers * calls) * rows % (len(X) - rows + 1)
    batches = [X[start : start + rows] for start in starts]

    def timed(batch: Any) -> float:
        start = time.perf_counter()
        predict(batch)
        return time.perf_counter() - start

    time.sleep(SETTLE_SECONDS)
    timed(batches[-1])
    with ThreadPoolExecutor(callers) as pool:
        shares = [batches[caller::callers] for caller in range(callers)]
        return np.concatenate(list(pool.map(lambda share: [*map(timed, share)], shares)))


def run(served: Served, sides: list[str], arguments: argparse.Namespace) -> bool:
    """Print its lines of the table. The result is whether Ferrolane's answers are right."""
    X, y = (noise if arguments.noise else flights)(served)
    data, X = (X[:TRAINING_ROWS], y[:TRAINING_ROWS]), X[TRAINING_ROWS:]
    model, sizes = base.clone(served.make()).fit(*data), [*arguments.rows] or [1, len(X)]
    expected, cells, differing = model.predict_proba(X[: max(sizes)]), {}, {}
    cases = [(rows, callers) for rows in sizes for callers in arguments.callers]
    for side in sides:
        try:
            with predictor(side, served, model, data) as predict:
                gaps = abs(predict(X[: max(sizes)]) - expected).max(axis=1)
                differing[side] = np.count_nonzero(gaps > TOLERANCE)
                for rows, callers in cases:
                    if served.name == "forest":
                        # scikit-learn gains from all cores only in a large batch.
                        model.n_jobs = -1 if rows > 1000 else None
                    calls = max(1, (arguments.calls if rows <= 1000 else 5) // callers)
                    times = np.percentile(latencies(predict, X, rows, callers, calls), [50, 99])
                    cells[side, rows, callers] = " / ".join(map(duration, times))
        except (RuntimeError, TypeError, ValueError) as error:
            if side in (OURS, SKLEARN):
                raise
            print(f"{side} cannot serve {served.name}: {str(error)[:200]}", file=sys.stderr)
    for rows, callers in cases:
        line = [
            served.name,
            f"{rows:,}",
            callers,
            *(cells.get((s, rows, callers), "") for s in sides),
        ]
        print("|", " | ".join(map(str, line)), "|", flush=True)
    counts = (f"{differing[side]:,}" if side in differing else "" for side in sides)
    print(
        f"| {served.name} | answers that differ, of {len(expected):,} | |", " | ".join(counts), "|"
    )
    return not differing[OURS]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    names = [served.name for served in MODELS]
    parser.add_argument("--models", nargs="+", choices=names, default=names)
    parser.add_argument(
        "--rows", type=int, nargs="*", default=[1, 100, 100_000], help="none: 1 and all"
    )
    parser.add_argument("--callers", type=int, nargs="+", default=[1, 8], help="threads that call")
    parser.add_argument("--calls", type=int, default=400, help="of each side, for up to 1,000 rows")
    parser.add_argument("--noise", action="store_true", help="larger generated data, not flights")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    # Starting CUDA is no part of a warm call.
    ferrolane.info()
    sides = [OURS, SKLEARN]
    sides += [
        side for side, name in ((INTELEX, "sklearnex"), (ONNX, "skl2onnx")) if find_spec(name)
    ]
    print(f"| Model | Rows | Callers | {' | '.join(sides)} |")
    print(f"| --- | ---: | ---: |{' ---: |' * len(sides)}")
    chosen = [each for each in MODELS if each.name in arguments.models]
    chosen = [each for each in chosen if not (each.reads_frames and arguments.noise)]
    outcomes = [run(served, sides, arguments) for served in chosen]
    return not all(outcomes)


if __name__ == "__main__":
    sys.exit(main())
