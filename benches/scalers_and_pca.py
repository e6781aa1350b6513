"""Time the scalers and PCA beside scikit-learn, intelex and PyTorch, and check the answers."""

import argparse
import sys
from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np
import real_data
import timing
from numpy.typing import NDArray
from results_table import Line, medians, print_table, verdict
from sklearn import decomposition, preprocessing
from workloads import INTELEX, OURS, SKLEARN, TORCH

import ferrolane

# Results are compared on this many rows, to this share of their largest value.
CHECKED_ROWS = 2000
TOLERANCE = 1e-3

RESIDENT, TORCH_RESIDENT = f"{OURS}, resident", f"{TORCH}, resident"


class Row(NamedTuple):
    estimator: str
    method: str
    data: str
    make: Callable[[], NDArray[Any]]
    components: int | None = None
    targets: tuple[float, float] | None = None
    """How many times faster than scikit-learn it should be: on two cores, and beside a GPU."""


def _noise(rows: int, features: int) -> NDArray[Any]:
    """The features' scales differ, so that the leading components are distinct."""
    values = np.random.default_rng(0).standard_normal((rows, features), np.float32)
    return values * np.geomspace(30, 1, features, dtype=np.float32)


ROWS = [
    Row("StandardScaler", "fit", "noise", partial(_noise, 500_000, 128), targets=(8, 80)),
    Row("StandardScaler", "transform", "noise", partial(_noise, 976_563, 128), targets=(1.7, 8)),
    Row("StandardScaler", "fit_transform", "table", real_data.table),
    Row("MinMaxScaler", "fit_transform", "patches", real_data.patches),
    Row("Normalizer", "transform", "embeddings", real_data.embeddings),
    Row("PCA", "fit_transform", "noise", partial(_noise, 195_313, 128), 32, (1.3, 6)),
    Row("PCA", "fit_transform", "noise", partial(_noise, 100_000, 1024), 256, (1.3, 15)),
    Row("PCA", "transform", "noise", partial(_noise, 976_563, 128), 32, (1.5, 6)),
    Row("PCA", "fit_transform", "table", real_data.table, 5),
    Row("PCA", "fit_transform", "patches", real_data.patches, 32),
]


def classes(estimator: str) -> dict[str, Any]:
    stock = decomposition if estimator == "PCA" else preprocessing
    found = {OURS: getattr(ferrolane, estimator), SKLEARN: getattr(stock, estimator)}
    if estimator == "PCA" and find_spec("sklearnex"):
        found[INTELEX] = import_module("sklearnex.decomposition").PCA
    return found


def in_torch(row: Row, fitted: Any) -> Callable[[Any], Any] | None:
    """The same call on a tensor, by the usual formulas in the tensor's type."""
    torch = import_module("torch")
    if row.estimator not in ("StandardScaler", "PCA"):
        return None
    if row.method == "transform":
        names = ("mean_", "components_" if row.components else "scale_")
        mean, other = (torch.as_tensor(getattr(fitted, name)).float().cuda() for name in names)
        return lambda x: (x - mean) @ other.T if row.components else (x - mean) / other

    def scale(x: Any) -> Any:
        deviation, mean = torch.std_mean(x, 0, correction=0)
        return deviation if row.method == "fit" else (x - mean) / deviation

    def project(x: Any) -> Any:
        centred = x - x.mean(0)
        return centred @ torch.linalg.eigh(centred.T @ centred)[1].flip(1)[:, : row.components]

    return project if row.components else scale


def gpu_calls(row: Row, model: Any, X: NDArray[Any]) -> dict[str, timing.Call]:
    """PyTorch from NumPy and back, and both sides on a tensor that is on the GPU already."""
    torch = import_module("torch")
    there, theirs = torch.as_tensor(X, device="cuda"), in_torch(row, model)
    calls: dict[str, timing.Call] = {RESIDENT: partial(getattr(model, row.method), there)}
    if theirs:
        calls[TORCH] = lambda: theirs(torch.as_tensor(X, device="cuda")).cpu().numpy()
        calls[TORCH_RESIDENT] = lambda: (theirs(there), torch.cuda.synchronize())
    return calls


def is_right(row: Row, model: Any, X: NDArray[Any]) -> bool:
    """Whether `model` is near scikit-learn's exact fit of X in float64."""
    params = {"n_components": row.components, "svd_solver": "covariance_eigh"}
    exact = classes(row.estimator)[SKLEARN](**params if row.components else {}).fit(X.astype(float))
    sample = X[:: -(-len(X) // CHECKED_ROWS)]
    found, expected = model.transform(sample), exact.transform(sample.astype(float))
    if row.components:
        # Components of nearly equal variance may turn within their plane, which keeps lengths.
        found, expected = np.linalg.norm(found, axis=1), np.linalg.norm(expected, axis=1)
    return bool(abs(found - expected).max() <= TOLERANCE * abs(expected).max())


def run(row: Row, sides: list[str], seconds: float) -> Line:
    X, params = row.make(), {"n_components": row.components} if row.components else {}
    models = {name: cls(**params) for name, cls in classes(row.estimator).items()}
    if row.method == "transform":
        models = {name: model.fit(X) for name, model in models.items()}
    calls: dict[str, timing.Call] = {
        name: partial(getattr(model, row.method), X) for name, model in models.items()
    }
    spinning, has_gpu = set(calls), RESIDENT in sides
    if has_gpu:
        calls |= gpu_calls(row, models[OURS], X)
    timings = timing.measure(calls, spinning, seconds, None)
    speed_up = timings[SKLEARN].median / timings[OURS].median
    result = verdict(speed_up, row.targets[has_gpu] if row.targets else None, SKLEARN)
    name = f"{row.estimator} {row.method}, {row.data} {len(X):,} x {X.shape[1]:,}"
    name += f" to {row.components}" if row.components else ""
    return Line([name, *medians(timings, sides), result], is_right(row, models[OURS], X))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=0.5, help="of timing for the slowest side")
    arguments = parser.parse_args()
    sides = list(classes("PCA"))
    if find_spec("torch") and import_module("torch").cuda.is_available():
        # Starting CUDA is no part of a warm call.
        ferrolane.info()
        sides += [TORCH, RESIDENT, TORCH_RESIDENT]
    workloads = (
        (f"{row.estimator} on {row.data}", partial(run, row, sides, arguments.seconds))
        for row in ROWS
    )
    return print_table(sides, workloads)


if __name__ == "__main__":
    sys.exit(main())
