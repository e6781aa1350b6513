"""MiniBatchKMeans, against scikit-learn's."""

import os
import pickle
import re
import signal
import threading

import numpy as np
import pandas as pd
import pytest
from models import natively, squared_distances
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import cluster
from sklearn.datasets import load_digits, load_wine
from test_kmeans_fit import tie_free

import ferrolane
from ferrolane._estimators.draws import RowDraws


def pair(seed=0, **settings):
    classes = ferrolane.MiniBatchKMeans, cluster.MiniBatchKMeans
    return [cls(random_state=np.random.RandomState(seed), **settings) for cls in classes]


def assert_same(ours, stock):
    assert vars(ours).keys() == vars(stock).keys()
    assert ours.random_state.rand() == stock.random_state.rand()
    for name, expected in vars(stock).items():
        if isinstance(expected, np.ndarray | float | int | np.number) and name != "init":
            assert_allclose(vars(ours)[name], expected, rtol=1e-9, atol=1e-9, err_msg=name)
    assert ours.cluster_centers_.dtype == stock.cluster_centers_.dtype


@pytest.mark.parametrize("load", [load_wine, load_digits])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"n_clusters": 12, "batch_size": 64, "reassignment_ratio": 0.5, "max_iter": 3},
        {"init": "random", "batch_size": 50, "tol": 0.01, "max_no_improvement": None},
        {"n_init": 3, "init_size": 30, "batch_size": 100, "compute_labels": False},
    ],
)
def test_the_same_seed_gives_scikit_learns_clustering(load, weighted, settings, rng):
    X = tie_free(load)
    weights = rng.random(len(X)) + 0.1 if weighted else None
    for seed in range(3):
        ours, stock = pair(seed, **settings)
        with natively():
            ours.fit(X, sample_weight=weights)
        assert_same(ours, stock.fit(X, sample_weight=weights))
        assert ours.score(X) == pytest.approx(stock.score(X), 1e-9)


def test_at_most_half_of_a_batch_is_reassigned(rng):
    X = rng.normal(size=(20_000, 5))
    ours, stock = pair(n_clusters=90, batch_size=41, reassignment_ratio=0.3, max_iter=1)
    with natively():
        ours.fit(X)
    assert_same(ours, stock.fit(X))


@pytest.mark.parametrize("weighted", [False, True])
def test_partial_fit_follows_scikit_learns_and_either_can_carry_on(weighted, rng):
    ours, stock = pair(n_clusters=12, reassignment_ratio=0.2)
    for index, batch in enumerate(np.array_split(tie_free(load_digits), 9)):
        weights = rng.random(len(batch)) if weighted else None
        stock.partial_fit(batch, sample_weight=weights)
        if index % 3 == 2:
            cluster.MiniBatchKMeans.partial_fit(ours, batch, sample_weight=weights)
        else:
            with natively():
                ours.partial_fit(batch, sample_weight=weights)
        assert_same(ours, stock)
        ours = pickle.loads(pickle.dumps(ours))


@pytest.mark.parametrize("dtype", ["f4", "f8", "u1"])
def test_frames_and_types_get_exact_labels(dtype):
    X = load_digits().data.astype(dtype)
    frame = pd.DataFrame(X).add_prefix("pixel ")
    with natively():
        model = ferrolane.MiniBatchKMeans(10, random_state=0).fit(X)
        framed = ferrolane.MiniBatchKMeans(10, random_state=0)
        assert_allclose(framed.fit_transform(frame), model.transform(X), rtol=1e-5)
    squared = squared_distances(X, model.cluster_centers_)
    assert_array_equal(model.labels_, squared.argmin(axis=1))
    assert model.inertia_ == pytest.approx(squared.min(axis=1).sum(), 1e-12)
    assert model.cluster_centers_.dtype == (dtype if dtype == "f4" else "f8")
    assert list(framed.feature_names_in_) == list(frame)


# The rows are copied at once, part of the way through, and never.
@pytest.mark.parametrize("batch_size", [500, 30, 2])
@pytest.mark.parametrize(
    "layout", [np.asfortranarray, lambda X: pd.DataFrame(dict(enumerate(X.T)))]
)
def test_column_major_input_gives_the_same_bits(layout, batch_size, rng):
    X, weights = rng.normal(size=(1500, 9)), rng.random(1500)
    ours, _ = pair(n_clusters=3, batch_size=batch_size)
    by_column, _ = pair(n_clusters=3, batch_size=batch_size)
    with natively():
        ours.fit(X, sample_weight=weights)
        by_column.fit(layout(X), sample_weight=weights)
    assert_array_equal(by_column.cluster_centers_, ours.cluster_centers_)
    assert_array_equal(by_column.labels_, ours.labels_)
    assert by_column.inertia_ == ours.inertia_


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize(("value", "word"), [(np.nan, "NaN"), (np.inf, "infinity")])
def test_the_last_value_of_many_is_checked(value, word, order):
    X = np.ones((700_001, 3), np.float32, order)
    X[-1, -1] = value
    with pytest.raises(ValueError, match=word):
        ferrolane.MiniBatchKMeans(2).fit(X)


def test_given_centres_are_not_changed():
    X = tie_free(load_wine)
    start = X[:3].copy()
    ours, stock = pair(n_clusters=3, init=start, n_init=1, batch_size=20)
    with natively():
        ours.fit(X)
    assert_array_equal(start, X[:3])
    assert_same(ours, stock.fit(X))


@pytest.mark.parametrize("method", ["fit", "partial_fit"])
@pytest.mark.parametrize(
    ("settings", "X", "weights"),
    [
        ({"n_clusters": 4}, np.eye(3), None),
        ({"batch_size": 0}, np.eye(3), None),
        ({"init": np.ones((2, 2)), "n_init": 1}, np.eye(3), None),
        ({}, np.diag([1, np.nan, 1]), None),
        ({}, np.diag([1, np.inf, 1]), None),
        ({}, np.ones((0, 3)), None),
        ({}, np.ones(3), None),
        ({}, np.eye(3), [1, 1]),
        ({}, np.eye(3), [1, np.nan, 1]),
    ],
)
def test_bad_input_gets_scikit_learns_error(method, settings, X, weights):
    messages = []
    for model in pair(**{"n_clusters": 2} | settings):
        with pytest.raises(ValueError) as error:
            getattr(model, method)(X, sample_weight=weights)
        messages.append(str(error.value))
    assert messages[0] == messages[1]


def test_a_bad_batch_leaves_the_model_as_it_was(rng):
    model = ferrolane.MiniBatchKMeans(2, random_state=0).partial_fit(rng.random((9, 2)))
    before = pickle.dumps(model)
    for batch in ([[0, np.nan]], [[0.0]]):
        with pytest.raises(ValueError, match=r"NaN|1 features"):
            model.partial_fit(batch)
    assert pickle.dumps(model) == before


def test_verbose_prints_scikit_learns_lines(capsys):
    def printed(model):
        model.fit(tie_free(load_wine))
        return re.sub(r"\d+\.\d+", lambda found: f"{float(found[0]):.6g}", capsys.readouterr().out)

    ours, stock = pair(verbose=1, n_init=2, batch_size=40, reassignment_ratio=0.4)
    assert printed(ours) == printed(stock)


def test_ctrl_c_ends_a_long_fit(rng):
    model = ferrolane.MiniBatchKMeans(50, max_iter=10**9, max_no_improvement=None)
    threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        model.fit(rng.random((5000, 9)))
    assert not hasattr(model, "n_steps_")


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("rows", [1, 7, 1000, 3_000_001])
def test_rows_are_drawn_as_numpy_draws_them(rows, dtype, rng):
    for weights in (None, rng.integers(1, 4, rows).astype(dtype)):
        shares = np.ones(rows, dtype) if weights is None else weights
        expected = np.random.RandomState(0).choice(rows, 20_000, p=shares / shares.sum())
        draws = RowDraws(rows, weights, np.dtype(dtype))
        assert_array_equal(draws.with_replacement(np.random.RandomState(0), 20_000), expected)
