"""Ctrl-C ends calls that would otherwise take minutes, and short calls do not lose it."""

import _thread
import operator
import signal
import sys
import weakref
from contextlib import suppress
from functools import partial
from itertools import count, product

import numpy as np
import pytest
from scipy import sparse

import ferrolane
from ferrolane import _ferrolane

PROGRAM = """
import os, signal, threading, time
import numpy as np
from ferrolane import PCA, KMeans, LinearRegression, Ridge, StandardScaler

rng = np.random.default_rng(0)
normal = lambda *shape: rng.standard_normal(shape, np.float32)
repeated = lambda rows, features: np.broadcast_to(normal(features), (rows, features))
{}
sent = []
send = lambda: (sent.append(time.monotonic()), os.kill(os.getpid(), signal.SIGINT))
threading.Timer({}, send).start()
try:
    call()
except KeyboardInterrupt:
    print(time.monotonic() - sent[0], LinearRegression().fit([[1], [2], [3]], [3, 5, 7]).coef_[0])
"""

CALLS = {
    "predict": """
model, X = KMeans(), repeated(10**8, 200)
model.cluster_centers_ = normal(5000, 200)
call = lambda: model.predict(X)
""",
    "the pass of a linear fit": """
X = repeated(10**7, 3000)
call = lambda: LinearRegression().fit(X, X[:, 0])
""",
    "its factorisation": """
X = normal(3000, 3000).astype(float)
call = lambda: Ridge(np.arange(1, 61)).fit(X, X[:, :60])
""",
    "the pass of a scaler": """
call = lambda: StandardScaler().fit(repeated(10**9, 200))
""",
    "a covariance matrix": """
call = lambda: PCA().fit(repeated(10**8, 500))
""",
    "sparse iterations": """
from scipy import sparse
X = sparse.diags_array(np.geomspace(1, 1e-7, 10**6), format="csr")
call = lambda: Ridge(0, tol=0).fit(X, np.arange(10**6))
""",
    "a logistic pass": """
from ferrolane import LogisticRegression
X, y = normal(300_000, 200), np.arange(300_000) % 3000
call = lambda: LogisticRegression(tol=0).fit(X, y)
""",
    "a forest": """
import ferrolane
from sklearn.ensemble import RandomForestRegressor
ferrolane.install()
model = RandomForestRegressor().fit(normal(500, 2), normal(500))
model.estimators_ *= 50
call = lambda: model.predict(repeated(10**7, 2))
""",
    "neighbours": """
from ferrolane import NearestNeighbors
call = NearestNeighbors().fit(normal(300_000, 40)).kneighbors
""",
    "DBSCAN": """
from ferrolane import DBSCAN
X = normal(400_000, 3)
call = lambda: DBSCAN(9).fit(X)
""",
    "silhouettes": """
import ferrolane
from sklearn.metrics import silhouette_score
ferrolane.install()
X = normal(1_000_000, 9)
call = lambda: silhouette_score(X, X[:, 0] > 0)
""",
    "seeding": """
X = normal(200_000, 50)
call = lambda: KMeans(20_000).fit(X)
""",
}


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.sampled(3)
def test_ctrl_c_ends_a_long_call_and_the_next_one_works(name, python):
    done = python("-c", PROGRAM.format(CALLS[name], 2.0 if "fact" in name else 0.3))
    assert done.returncode == 0, done.stderr
    delay, slope = map(float, done.stdout.split())
    # Far above the usual tenth of a second, so that a busy machine passes too.
    assert delay < 3
    assert slope == pytest.approx(2)


MANY_TARGETS = """
import signal, time
import numpy as np, ferrolane

rng, heard = np.random.default_rng(0), []
X, Y = rng.normal(size=(600, 4000)), rng.random((600, 8000))
X[1] = X[0]
signal.signal(signal.SIGALRM, lambda *_: heard.append(time.thread_time()))
signal.setitimer(signal.ITIMER_REAL, 0.02, 0.02)
with ferrolane.profile() as profile:
    ferrolane.LinearRegression().fit(X, Y)
signal.setitimer(signal.ITIMER_REAL, 0)
print(profile.calls[0].route, np.diff(heard).max())
"""


@pytest.mark.long
def test_signals_are_heard_throughout_a_wide_fit_with_many_targets(python):
    done = python("-c", MANY_TARGETS, FERROLANE_DEVICE="cpu")
    route, longest_deafness = done.stdout.split()
    assert route == "cpu"
    # This is the main thread's own CPU time, which a busy machine does not lengthen.
    assert float(longest_deafness) < 1


HANDLER_THAT_PREDICTS = """
import signal
import numpy as np, ferrolane

rng, answers = np.random.default_rng(0), []
X, rows = np.tile(rng.normal(size=(40, 200_000)), (2, 1)), rng.normal(size=(50_000, 20))
model = ferrolane.LinearRegression().fit(rows, rows[:, 0])
arm = lambda: signal.setitimer(signal.ITIMER_REAL, 0.02)
signal.signal(signal.SIGALRM, lambda *_: (answers.append(model.predict(rows)), arm()))
arm()
while len(answers) < 5:
    ferrolane.LinearRegression().fit(X, X[:, 0])
signal.signal(signal.SIGALRM, signal.SIG_IGN)
print(np.allclose(answers, rows[:, 0]))
"""


def test_a_signal_handler_may_predict_during_a_fit(python):
    done = python("-c", HANDLER_THAT_PREDICTS, FERROLANE_THREADS="3")
    assert done.stdout == "True\n", done.stderr


def is_native(function):
    owner = getattr(function, "__self__", None)
    return _ferrolane.__name__ in (function.__module__, type(owner).__module__)


def run_with_ctrl_c_at(work, number):
    """Run `work` with Ctrl-C pending at its `number`-th native call. Return the calls' names."""
    names = []

    def on_event(_frame, event, function):
        if event == "c_call" and is_native(function):
            names.append(function.__name__)
            if len(names) == number:
                # Python would handle the signal right after a plain call, but not after unpacking.
                [_] = map(_thread.interrupt_main, [signal.SIGINT])

    sys.setprofile(on_event)
    try:
        work()
    finally:
        sys.setprofile(None)
    return names


SHORT_CALLS = {
    "k-means++": lambda X: ferrolane.KMeans(3, random_state=0).fit(X).predict(X),
    "random rows": lambda X: ferrolane.KMeans(3, init="random", n_init=1, random_state=0).fit(X),
    "given centres": lambda X: ferrolane.KMeans(3, init=np.eye(3, 4)).fit(X),
    "mini-batches": lambda X: ferrolane.MiniBatchKMeans(3, max_iter=2, random_state=0).fit(X),
    "ridge": lambda X: ferrolane.Ridge().fit(X, np.arange(40)).predict(X),
    "logistic": lambda X: ferrolane.LogisticRegression().fit(X, np.arange(40) % 2).predict(X),
    "scaler": lambda X: ferrolane.MaxAbsScaler().fit_transform(X),
    "normalizer": lambda X: ferrolane.Normalizer().fit_transform(X),
    "SVD": lambda X: ferrolane.TruncatedSVD(random_state=0).fit_transform(X),
}
DENSE_CALLS = {
    "neighbours": lambda X: ferrolane.NearestNeighbors().fit(X).kneighbors(X),
    "DBSCAN": lambda X: ferrolane.DBSCAN().fit(X),
}


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize(
    ("name", "index_type"),
    [*product(SHORT_CALLS, [None, "i4", "i8"]), *product(DENSE_CALLS, [None])],
)
def test_no_native_call_loses_ctrl_c(name, index_type, dtype, rng):
    X = rng.random((40, 4), dtype)
    if index_type:
        X = sparse.csr_array(X)
        X.indices, X.indptr = X.indices.astype(index_type), X.indptr.astype(index_type)
    work = partial((SHORT_CALLS | DENSE_CALLS)[name], X)
    # This finishes the lazy imports, which an interrupt could leave half done.
    work()
    for number in count(1):
        with suppress(KeyboardInterrupt):
            names = run_with_ctrl_c_at(work, number)
            break
    # The first run to finish must be the one whose calls ended before the signal was due.
    assert 0 < len(names) < number


@pytest.mark.parametrize("name", ["Ridge", "KNeighborsRegressor"])
def test_dropping_a_model_does_not_lose_ctrl_c(name, rng):
    X = rng.random((40, 4))
    models = [getattr(ferrolane, name)().fit(X, X[:, 0])]
    models[0].predict(X)
    watcher = weakref.ref(models[0])
    # No Python code runs between the two calls, so the signal is pending as the model goes.
    with pytest.raises(KeyboardInterrupt):
        list(map(operator.call, [_thread.interrupt_main, models.clear]))
    assert watcher() is None
