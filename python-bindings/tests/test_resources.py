"""Calls in a process that is short of address space, and on a thread that is short of stack."""

import pytest

SETUP = """
import numpy as np, ferrolane
# A class imports its part of scikit-learn on first use, which must not happen under a limit.
ferrolane.KMeans, ferrolane.LinearRegression, ferrolane.Ridge, ferrolane.StandardScaler
rng = np.random.default_rng(0)
normal = lambda *shape: rng.standard_normal(shape)

def ridge(X, targets=1, **params):
    y = normal(len(X), targets)
    return lambda: ferrolane.Ridge(**params).fit(X, y).coef_

def least_squares(X):
    model = ferrolane.LinearRegression()
    model.tol = 0  # scikit-learn 1.6 has no such parameter.
    return lambda: model.fit(X, X[:, 0]).coef_

def kmeans(X, k):
    return lambda: ferrolane.KMeans(k, init=X[:k], max_iter=2).fit(X).cluster_centers_

def fresh(method, X, centres):
    def call():
        model = ferrolane.KMeans()
        model.cluster_centers_ = centres
        return getattr(model, method)(X)
    return call
"""

UNDER_LIMITS = """
import resource
small = ridge(normal(9, 2))
call, expected = {}, small()
outcomes = ""
for spare in 0, 4, 9, 15, 22, 30, 45, 60, 90, 130, 200, 4000:
    used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + (spare + 2) * 2**20, -1))
    try:
        result = call()
        outcomes += "+"
    except MemoryError:
        outcomes += "-"
    assert (small() == expected).all()
    resource.setrlimit(resource.RLIMIT_AS, (-1, -1))
    if outcomes.endswith("++"):
        break
assert np.isfinite(result).all()
print(outcomes)
"""

LARGE = [
    "ridge(normal(8000, 700))",
    "ridge(normal(2000, 100), 3000)",
    "ridge(np.tile(normal(20, 200_000) * 1e9, (2, 1)), 2, solver='svd')",
    "least_squares(normal(40_000, 20).repeat(10, axis=1) + 1e-9 * normal(40_000, 200))",
    "kmeans(normal(1000, 5000), 400)",
    "kmeans(normal(3_000_000, 2), 3)",
    "(lambda X: lambda: ferrolane.StandardScaler().fit_transform(X))(normal(30, 100_000))",
    "fresh('predict', normal(100, 1000), normal(3000, 1000))",
    "fresh('transform', normal(100, 30_000), normal(100, 30_000))",
    "fresh('transform', normal(30_000, 100).T, normal(2, 30_000))",
    "fresh('predict', normal(400_000, 20).T, normal(2, 400_000))",
]


# The stacks of many threads take much of the room, whatever the number of cores.
@pytest.mark.parametrize("threads", ["2", "16"])
@pytest.mark.parametrize("call", LARGE)
@pytest.mark.sampled(4)
def test_a_lack_of_memory_is_a_memory_error_and_the_next_call_works(call, threads, python):
    script = SETUP + UNDER_LIMITS.format(call)
    done = python("-c", script, FERROLANE_DEVICE="cpu", FERROLANE_THREADS=threads)
    assert done.returncode == 0, done.stderr[-1000:]
    assert done.stdout.startswith("-")
    assert done.stdout.endswith("+\n")


ON_A_SMALL_STACK = """
import threading
X = normal(3000, 200)
calls = [
    ridge(X),
    ridge(X.T),
    least_squares(X[:300, :40]),
    least_squares(X[:, :20].repeat(2, axis=1)),
    kmeans(X, 5),
    kmeans(X, 200),
    fresh("predict", X, normal(2000, 200)),
    fresh("transform", X, X[:50]),
]
expected, found = [call() for call in calls], []
threading.stack_size(64 * 1024)
thread = threading.Thread(target=lambda: found.extend(call() for call in calls))
thread.start()
thread.join()
print(len(found), all(map(np.array_equal, found, expected)))
"""


def test_a_thread_with_a_small_stack_gets_the_same_results(python):
    done = python("-c", SETUP + ON_A_SMALL_STACK, FERROLANE_DEVICE="cpu")
    assert (done.returncode, done.stdout) == (0, "8 True\n"), done.stderr[-1000:]


ON_ONE_THREAD = """
import os
count = lambda: len(os.listdir("/proc/self/task"))
ferrolane.set_config(threads=1)
X = normal(300, 20).repeat(2, axis=1)
calls = [ridge(X, alpha=0), least_squares(X + 1e-9 * normal(300, 40)), ridge(X.T * 1e9)]
# The first fit imports libraries that start threads of their own.
ridge(normal(9, 2))()
before = count()
[call() for call in calls]
print(count() - before)
"""


def test_fits_on_one_thread_start_no_other(python):
    done = python("-c", SETUP + ON_ONE_THREAD, FERROLANE_DEVICE="cpu")
    assert (done.returncode, done.stdout) == (0, "0\n"), done.stderr[-1000:]
