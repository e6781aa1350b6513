"""The progress bar."""

import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from sklearn import cluster

import ferrolane
from ferrolane import _progress

tqdm = pytest.importorskip("tqdm.auto")

SCRIPT = """
import numpy as np, ferrolane._progress
from sklearn.cluster import MiniBatchKMeans
ferrolane._progress.DELAY = 0
MiniBatchKMeans(3, random_state=0).fit(np.eye(9))
"""


@pytest.fixture
def at_once(monkeypatch):
    monkeypatch.setattr(_progress, "DELAY", 0)


def long_kmeans(X):
    return ferrolane.KMeans(200, max_iter=10, random_state=0).fit(X).labels_


@pytest.mark.usefixtures("at_once", "installed")
@pytest.mark.parametrize(
    ("title", "fit"),
    [
        ("KMeans", long_kmeans),
        ("MiniBatchKMeans", lambda X: ferrolane.MiniBatchKMeans(random_state=0).fit(X).labels_),
        ("kmeans_plusplus", lambda X: cluster.kmeans_plusplus(X, 400, random_state=0)[1]),
        (
            "LinearRegression",
            lambda X: ferrolane.LinearRegression().fit(X.reshape(-1, 1280), X[:3000, 0]).coef_,
        ),
    ],
)
def test_a_long_fit_draws_a_bar_only_if_asked(title, fit, rng, capsys):
    X = rng.random((60_000, 64))
    with ferrolane.config_context(device="cpu", threads=1):
        expected = fit(X)
        assert capsys.readouterr() == ("", "")
        with ferrolane.config_context(progress=True):
            assert ferrolane.get_config()["progress"]
            assert_array_equal(fit(X), expected)
    out, err = capsys.readouterr()
    assert (out, f"{title}: " in err, "%|" in err) == ("", True, True)
    assert not tqdm.tqdm._instances


def test_a_short_fit_draws_nothing(monkeypatch, capsys):
    monkeypatch.setattr(_progress, "DELAY", 60)
    with ferrolane.config_context(progress=True):
        ferrolane.MiniBatchKMeans(2).fit(np.eye(9))
    assert capsys.readouterr() == ("", "")


@pytest.mark.usefixtures("at_once")
def test_without_tqdm_a_fit_warns_once_and_goes_on(monkeypatch):
    monkeypatch.setitem(sys.modules, "tqdm.auto", None)
    with ferrolane.config_context(progress=True), pytest.warns(match="needs tqdm") as caught:
        assert ferrolane.MiniBatchKMeans(2).fit(np.eye(9)).n_steps_ > 1
    assert len(caught) == 1


@pytest.mark.parametrize(
    ("flags", "variables"), [(["--progress"], {}), ([], {"FERROLANE_PROGRESS": "1"})]
)
def test_the_flag_and_the_variable(flags, variables, python):
    done = python("-m", "ferrolane", *flags, "-c", SCRIPT, **variables)
    assert (done.returncode, done.stdout) == (0, "")
    assert "MiniBatchKMeans: " in done.stderr
