"""KMeans fits, against scikit-learn's."""

import os
import re
import signal
import threading
import warnings

import numpy as np
import pandas as pd
import pytest
from models import natively
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import cluster
from sklearn.datasets import load_digits, load_iris, load_wine
from sklearn.exceptions import ConvergenceWarning
from sklearn.preprocessing import KBinsDiscretizer

import ferrolane


def tie_free(load):
    X = load().data
    return X if load is load_wine else X + np.random.default_rng(0).normal(0, 1e-6, X.shape)


@pytest.mark.parametrize("load", [load_wine, load_iris, load_digits])
@pytest.mark.parametrize(
    ("settings", "weighted"),
    [
        ({}, False),
        ({"n_init": 3, "tol": 0}, True),
        ({"init": "random", "n_init": 2, "max_iter": 5}, True),
        ({"algorithm": "elkan", "tol": 0.01}, False),
    ],
)
@pytest.mark.sampled(5)
def test_the_same_seed_gives_scikit_learns_clustering(load, settings, weighted):
    X = tie_free(load)
    weights = np.random.default_rng(1).random(len(X)) if weighted else None
    for seed in range(10):
        generators = np.random.RandomState(seed), np.random.RandomState(seed)
        stock = cluster.KMeans(random_state=generators[0], **settings).fit(X, sample_weight=weights)
        with natively():
            ours = ferrolane.KMeans(random_state=generators[1], **settings).fit(
                X, sample_weight=weights
            )
        assert_array_equal(ours.labels_, stock.labels_, strict=True)
        assert (ours.n_iter_, ours.inertia_) == (stock.n_iter_, pytest.approx(stock.inertia_, 1e-9))
        assert_allclose(ours.cluster_centers_, stock.cluster_centers_, atol=1e-9, strict=True)
        assert vars(ours).keys() == vars(stock).keys()
        assert generators[0].rand() == generators[1].rand()


@pytest.mark.parametrize("dtype", ["f4", "f8", "i2"])
def test_frames_and_types_fit_in_place_and_stock_can_use_the_result(dtype, rng):
    X = rng.integers(0, 999, (3000, 4)).astype(dtype)
    frame, before = pd.DataFrame({f"x{j}": X[:, j] for j in range(4)}), X.copy()
    with natively():
        model = ferrolane.KMeans(5, random_state=0, copy_x=False).fit(X)
        framed = ferrolane.KMeans(5, random_state=0).set_output(transform="pandas")
        assert_allclose(framed.fit_transform(frame), model.transform(X), rtol=1e-6)
        assert_array_equal(framed.fit_predict(frame), model.labels_)
    assert_array_equal(X, before)
    assert list(framed.feature_names_in_) == list(frame)
    assert model.cluster_centers_.dtype == (dtype if dtype == "f4" else "f8")
    assert_array_equal(cluster.KMeans.predict(model, X), model.labels_)


def test_fewer_distinct_rows_than_centres_warns():
    with natively(), pytest.warns(ConvergenceWarning, match=r"distinct clusters \(2\)"):
        model = ferrolane.KMeans(4, random_state=0).fit([[0.0], [1.0]] * 5)
    assert set(model.cluster_centers_.flat) == {0, 1}


@pytest.mark.parametrize(
    ("settings", "X", "weights"),
    [
        ({"n_clusters": 8}, np.ones((2, 3)), None),
        ({"max_iter": 0}, np.eye(3), None),
        ({"init": np.ones((2, 2))}, np.eye(3), None),
        ({}, np.full((3, 3), np.nan), None),
        ({}, np.eye(3), [1, 2]),
        ({}, np.ones(3), None),
    ],
)
def test_a_bad_fit_gets_scikit_learns_error_and_keeps_the_last_one(settings, X, weights):
    with pytest.raises(ValueError) as stock:
        cluster.KMeans(2).set_params(**settings).fit(X, sample_weight=weights)
    model = ferrolane.KMeans(2).fit([[0.0], [1.0]])
    with pytest.raises(stock.type, match=re.escape(str(stock.value))):
        model.set_params(**settings).fit(X, sample_weight=weights)
    assert_array_equal(model.predict([[0.0], [1.0]]), model.labels_)


@pytest.mark.parametrize("tol", [0, 0.05])
@pytest.mark.parametrize("algorithm", ["lloyd", "elkan"])
def test_verbose_prints_scikit_learns_lines(algorithm, tol, capsys):
    def printed(cls):
        cls(3, random_state=0, verbose=1, tol=tol, algorithm=algorithm).fit(tie_free(load_iris))
        return re.sub(
            r"\d+\.\d+", lambda number: f"{float(number[0]):.6g}", capsys.readouterr().out
        )

    seeding, started, rest = printed(ferrolane.KMeans).partition("Initialization")
    assert started + rest == printed(cluster.KMeans)
    assert seeding.endswith("Seeding: 3 of 3 centers chosen.\n")


def test_ctrl_c_ends_a_long_fit_and_leaves_everything_usable(rng):
    model, X = ferrolane.KMeans(500, n_init=1000, tol=0), rng.random((20_000, 30))
    threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        model.fit(X)
    assert not hasattr(model, "n_features_in_")
    assert ferrolane.KMeans(1).fit([[1.0], [3.0]]).inertia_ == 2


def test_repeated_rows_settle_though_their_means_round():
    for seed in range(30):
        rng = np.random.default_rng(seed)
        X = rng.normal(size=(4, 2))[rng.integers(4, size=100)]
        with pytest.warns(ConvergenceWarning):
            model = ferrolane.KMeans(6, init="random", n_init=1, random_state=seed).fit(X)
        assert model.n_iter_ < 10
        assert np.isfinite(model.cluster_centers_).all()


def test_a_heavy_outlier_is_relocated_without_spoiling_its_old_cluster():
    model = ferrolane.KMeans(2, init=[[0], [-5]], max_iter=1)
    model.fit([[1], [2], [3], [1e9]], sample_weight=[1, 1, 1, 1e20])
    assert_allclose(model.cluster_centers_, [[2], [1e9]], rtol=1e-15)


@pytest.mark.parametrize("wrap", [np.asarray, pd.DataFrame])
@pytest.mark.parametrize("dtype", ["f4", "f8", "i2"])
@pytest.mark.sampled(5)
def test_empty_clusters_take_scikit_learns_rows_among_ties(dtype, wrap, rng):
    for _ in range(40):
        rows, features, empty = rng.integers(8, 400), rng.integers(1, 4), rng.integers(1, 6)
        X = rng.integers(-3, 4, (rows, features)).astype(dtype)
        init = np.arange(empty + 1)[:, None] * np.full(features, 100)
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            stock = cluster.KMeans(len(init), init=init, max_iter=1).fit(X)
            with natively():
                ours = ferrolane.KMeans(len(init), init=init, max_iter=1).fit(wrap(X))
        assert_allclose(ours.cluster_centers_, stock.cluster_centers_, atol=1e-5)


def test_bins_of_round_numbers_are_scikit_learns(installed):
    X = np.array([[0], [0.5], [2], [3], [9], [10]])
    with natively():
        assert cluster.KMeans(5, init=[[1], [3], [5], [7], [9]]).fit(X).inertia_ == 0.125
        bins = KBinsDiscretizer(5, strategy="kmeans", encode="ordinal").fit_transform(X)
    assert bins.ravel().tolist() == [0, 0, 1, 2, 3, 4]


def test_rounding_about_a_distant_mean_does_not_pick_a_nearer_row():
    model = ferrolane.KMeans(3, init=[[0], [1e30], [-1e9]], max_iter=1)
    model.fit([[1], [50], [2], [3], [1e30]])
    assert model.cluster_centers_[2, 0] == 50


def test_ctrl_c_while_rows_are_chosen_for_empty_clusters(monkeypatch):
    monkeypatch.setattr(np, "argpartition", lambda *_: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        ferrolane.KMeans(2, init=[[0], [100]]).fit([[0], [1], [2]])


def test_parameters_may_be_any_integers(rng):
    model = ferrolane.KMeans(np.uint8(60), max_iter=10**30).fit(rng.random((200, 2)))
    assert len(set(model.labels_)) == 60
