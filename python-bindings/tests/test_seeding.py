"""`kmeans_plusplus`, and the estimators that seed through it or through KMeans."""

import numpy as np
import pytest
import scipy.sparse
from models import natively
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import cluster, mixture
from sklearn.datasets import load_digits, load_wine
from test_kmeans_fit import tie_free

import ferrolane


def stock_and_ours(call):
    expected = call()
    ferrolane.install()
    try:
        with ferrolane.profile() as profile:
            return expected, call(), profile.calls
    finally:
        ferrolane.uninstall()


@pytest.mark.parametrize("load", [load_wine, load_digits])
@pytest.mark.parametrize(("clusters", "trials"), [(1, None), (5, 1), (60, None), (30, 13)])
@pytest.mark.parametrize("weighted", [False, True])
def test_the_same_seed_picks_scikit_learns_rows(load, clusters, trials, weighted, rng):
    X = tie_free(load)
    weights = rng.integers(0, 3, len(X)) if weighted else None

    def seed():
        random = np.random.RandomState(1)
        settings = {"sample_weight": weights, "random_state": random, "n_local_trials": trials}
        return *cluster.kmeans_plusplus(X, clusters, **settings), random.rand()

    expected, found, [call] = stock_and_ours(seed)
    assert call.route != "sklearn"
    for ours, theirs in zip(found, expected, strict=True):
        assert_array_equal(ours, theirs, strict=True)


@pytest.mark.usefixtures("installed")
def test_float32_far_from_the_origin_picks_the_rows_of_float64(rng):
    X = (rng.normal(size=(2000, 40)) + 1e4).astype("f4")
    with natively():
        centers, rows = cluster.kmeans_plusplus(X, 30, random_state=0)
        expected = cluster.kmeans_plusplus(X - X.astype("f8").mean(axis=0), 30, random_state=0)[1]
    assert_array_equal(rows, expected)
    assert_array_equal(centers, X[rows], strict=True)


@pytest.mark.parametrize(
    ("X", "clusters", "settings"),
    [
        (np.eye(3), 4, {}),
        (np.eye(3), 0, {}),
        (np.eye(3), 2.0, {}),
        (np.ones(3), 1, {}),
        (np.diag([1, np.nan, 1]), 2, {}),
        (np.eye(3), 2, {"x_squared_norms": np.ones(2)}),
        (np.eye(3), 2, {"sample_weight": np.ones(2)}),
        (np.eye(3), 2, {"sample_weight": np.array([1, -1, 1])}),
        (np.eye(3), 2, {"n_local_trials": 0}),
        (np.eye(3), 2, {"random_state": "seven"}),
    ],
)
def test_bad_input_gets_scikit_learns_error(X, clusters, settings):
    def refusal():
        with pytest.raises(ValueError) as error:
            cluster.kmeans_plusplus(X, clusters, **settings)
        return error.type, str(error.value)

    expected, found, _ = stock_and_ours(refusal)
    assert found == expected


@pytest.mark.parametrize("convert", [scipy.sparse.csc_array, lambda X: X.astype(int)])
def test_other_input_is_scikit_learns(convert):
    X = convert(load_digits().data)
    expected, found, [call] = stock_and_ours(lambda: cluster.kmeans_plusplus(X, 9, random_state=0))
    assert call.route == "sklearn"
    assert_array_equal(found[0], expected[0], strict=True)


@pytest.mark.parametrize("cls", [mixture.GaussianMixture, mixture.BayesianGaussianMixture])
def test_mixtures_start_natively_and_end_the_same(cls):
    X, model = tie_free(load_wine), cls(n_components=3, random_state=0)
    expected, found, [call] = stock_and_ours(lambda: model.fit(X).means_)
    assert (call.method, call.route != "sklearn") == ("KMeans.fit", True)
    assert_allclose(found, expected, rtol=1e-9)


def test_a_mixture_that_is_imported_later_seeds_natively(python):
    script = """
import numpy, ferrolane, sklearn.mixture
with ferrolane.profile() as profile:
    sklearn.mixture.GaussianMixture(2, init_params="k-means++").fit(numpy.eye(5))
print(*[(call.method, call.route) for call in profile.calls])
"""
    assert python("-m", "ferrolane", "-c", script).stdout == "('kmeans_plusplus', 'cpu')\n"
