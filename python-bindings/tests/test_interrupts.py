"""Ctrl-C in calls that would otherwise take minutes."""

import pytest

PROGRAM = """
import os, signal, threading, time
import numpy as np
from ferrolane import KMeans, LinearRegression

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
X = normal(3000, 3000)
call = lambda: LinearRegression().fit(X, X[:, 0])
""",
    "seeding": """
X = normal(200_000, 50)
call = lambda: KMeans(20_000).fit(X)
""",
}


@pytest.mark.parametrize("name", CALLS)
def test_ctrl_c_ends_a_long_call_and_the_next_one_works(name, python):
    done = python("-c", PROGRAM.format(CALLS[name], 1.0 if "fact" in name else 0.3))
    assert done.returncode == 0, done.stderr
    delay, slope = map(float, done.stdout.split())
    # Far above the usual tenth of a second, so that a busy machine passes too.
    assert delay < 3
    assert slope == pytest.approx(2)
