"""Each library's best way to run a workload, as a call that takes no arguments."""

import warnings
from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np
from reference import to_numpy
from sklearn import cluster, linear_model
from sklearn.exceptions import ConvergenceWarning
from timing import Call
from workloads import CUPY, FAISS, INTELEX, ITERATIONS, NUMPY, OURS, SKLEARN, TORCH, Workload

import ferrolane

# The distance matrix of PyTorch and CuPy is made this many elements at a time.
SCORES_AT_A_TIME = 1 << 30

# A mini-batch, as in the codebook script.
BATCH_ROWS = 4096


def _estimators(linear: Any, kmeans: Any, work: Workload, X: Any, vectors: Any) -> Call:
    """`vectors` is the centres or the coefficients. A linear fit should find the latter."""
    if work.method == "fit":
        if work.k:
            init = "k-means++" if work.seeded else vectors
            model = kmeans(work.k, init=init, n_init=1, max_iter=ITERATIONS, tol=0, random_state=0)
            return partial(model.fit, X)
        return partial(linear().fit, X, X @ vectors[0] + 1)
    if work.k:
        # Each centre is its own cluster, so the fit keeps it.
        model = kmeans(work.k, init=vectors, n_init=1, max_iter=1)
        # A grid repeats its centres on purpose.
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            model.fit(np.tile(vectors, (2, 1)))
        model.cluster_centers_ = vectors
    else:
        # These rows have a mean of zero, so the fit loses no digits in centring them.
        identity = np.eye(work.features, dtype=vectors.dtype)
        basis = np.vstack([identity, -identity])
        model = linear().fit(basis, basis @ vectors[0] + 1)
    return partial(model.predict, X)


def _minibatch(cls: Any, work: Workload, X: Any) -> Call:
    return partial(cls(work.k, batch_size=BATCH_ROWS, random_state=0).fit, X)


def _ours(work: Workload, X: Any, vectors: Any) -> Call:
    if work.minibatch:
        return _minibatch(ferrolane.MiniBatchKMeans, work, X)
    if work.data == "resident":
        torch = import_module("torch")
        X = torch.as_tensor(X, device="cuda").to(getattr(torch, work.tensor_dtype or "float32"))
    return _estimators(ferrolane.LinearRegression, ferrolane.KMeans, work, X, vectors)


def _stock(work: Workload, X: Any, vectors: Any) -> Call | None:
    if work.data in ("resident", "forced"):
        return None
    if work.minibatch:
        return _minibatch(cluster.MiniBatchKMeans, work, X)
    return _estimators(linear_model.LinearRegression, cluster.KMeans, work, X, vectors)


def _intelex(work: Workload, X: Any, vectors: Any) -> Call | None:
    if work.data in ("resident", "forced") or work.minibatch:
        return None
    linear, kmeans = import_module("sklearnex.linear_model"), import_module("sklearnex.cluster")
    return _estimators(linear.LinearRegression, kmeans.KMeans, work, X, vectors)


def _numpy(work: Workload, X: Any, vectors: Any) -> Call | None:
    is_product = (work.method, work.k, work.data) == ("predict", 0, "array")
    return (lambda: X @ vectors[0] + 1) if is_product else None


def _faiss(work: Workload, X: Any, vectors: Any) -> Call | None:
    if (work.method, work.data) != ("predict", "array") or not work.k:
        return None
    index = import_module("faiss").IndexFlatL2(work.features)
    index.add(vectors)
    return lambda: index.search(X, 1)[1][:, 0]


def _on_gpu(library: str, work: Workload, X: Any, vectors: Any) -> Call | None:
    """In full float32, since TF32 gives wrong labels. The model stays on the card."""
    if work.method != "predict" or work.data not in ("array", "resident", "forced"):
        return None
    xp = import_module(library)
    if not xp.cuda.is_available():
        return None
    is_torch = library == "torch"
    upload = partial(xp.as_tensor, device="cuda") if is_torch else xp.asarray
    vectors, rows = upload(vectors), SCORES_AT_A_TIME // max(work.k, 1)
    norms, one = (vectors * vectors).sum(1), upload(np.ones(1, np.float32))

    def labels(x: Any) -> Any:
        scores = xp.addmm(norms, x, vectors.T, alpha=-2) if is_torch else x @ (-2 * vectors.T)
        return (scores if is_torch else xp.add(scores, norms, out=scores)).argmin(1)

    def compute(x: Any) -> Any:
        if not work.k:
            return xp.addmv(one, x, vectors[0]) if is_torch else x @ vectors[0] + one
        parts = [labels(x[first : first + rows]) for first in range(0, len(x), rows)]
        return parts[0] if len(parts) == 1 else xp.concatenate(parts)

    if work.data != "resident":
        return lambda: to_numpy(compute(upload(X)))
    there, wait = upload(X), xp.cuda.synchronize if is_torch else xp.cuda.Device().synchronize
    return lambda: (compute(there), wait())[0]


_PEERS: dict[str, tuple[str, Callable[[Workload, Any, Any], Call | None]]] = {
    OURS: ("ferrolane", _ours),
    NUMPY: ("numpy", _numpy),
    SKLEARN: ("sklearn", _stock),
    INTELEX: ("sklearnex", _intelex),
    FAISS: ("faiss", _faiss),
    TORCH: ("torch", partial(_on_gpu, "torch")),
    CUPY: ("cupy", partial(_on_gpu, "cupy")),
}

INSTALLED = {name: prepare for name, (module, prepare) in _PEERS.items() if find_spec(module)}
