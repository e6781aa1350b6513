"""Silhouettes and nearest rows from `sklearn.metrics`, which are imported before `install()`."""

import inspect
import pickle

import numpy as np
import pandas as pd
import pytest
from models import natively, squared_distances
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn.metrics import (
    pairwise_distances_argmin,
    pairwise_distances_argmin_min,
    silhouette_samples,
    silhouette_score,
)

import ferrolane
from ferrolane._handover import Reason

pytestmark = pytest.mark.usefixtures("installed")


def stock(function, *args, **kwargs):
    ferrolane.uninstall()
    try:
        with ferrolane.profile() as profile:
            return function(*args, **kwargs)
    finally:
        assert not profile.calls
        ferrolane.install()


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize(("dtype", "tolerance"), [("f4", 1e-5), ("f8", 1e-10), ("i4", 1e-10)])
@pytest.mark.parametrize("offset", [0, 1e4])
def test_silhouettes_are_those_of_the_matrix_of_distances(metric, dtype, tolerance, offset, rng):
    labels = rng.choice(["a", "b", "c", "-1"], 300)
    X = (30 * rng.normal(size=(300, 9)) + 40 * (labels == "a")[:, None] + offset).astype(dtype)
    rows = X.astype(float) / (
        np.linalg.norm(X.astype(float), axis=1)[:, None] if metric == "cosine" else 1
    )
    distances = cdist(rows, rows, "sqeuclidean" if metric == "cosine" else metric)
    with natively():
        found = silhouette_samples(X, labels, metric=metric)
    assert found.dtype == stock(silhouette_samples, X, labels, metric=metric).dtype
    assert_allclose(
        found, silhouette_samples(distances, labels, metric="precomputed"), atol=tolerance
    )


@pytest.mark.parametrize(("dtype", "outlier"), [("f4", -3.4e38), ("f4", 1e23), ("f8", 1e200)])
@pytest.mark.parametrize("place", [0, 2, 4])
def test_an_outlier_leaves_the_other_silhouettes_alone(dtype, outlier, place):
    X = np.insert(np.array([0, 1, 10, 11], dtype), place, outlier)[:, None]
    scores = silhouette_samples(X, np.insert([0, 0, 1, 1], place, 2))
    assert_allclose(np.delete(scores, place), [19 / 21, 17 / 19, 17 / 19, 19 / 21], rtol=1e-6)


@pytest.mark.parametrize(
    ("convert", "features", "is_native"),
    [(np.float32, 1536, True), (np.float32, 1537, False), (pd.DataFrame, 769, False)],
)
def test_wide_rows_go_to_scikit_learn_on_the_cpu(convert, features, is_native, rng):
    X, labels = convert(rng.normal(size=(20, features))), np.arange(20) % 3
    with ferrolane.config_context(device="cpu"), ferrolane.profile() as profile:
        found = silhouette_samples(X, labels)
    assert (profile.calls[0].reason != Reason.WIDE_ROWS) == is_native
    assert_allclose(found, stock(silhouette_samples, X, labels), atol=1e-5)


def test_a_lone_row_scores_zero():
    assert silhouette_samples([[0], [2], [10]], [4, 4, 9]).tolist() == [0.8, 0.75, 0]
    assert silhouette_score(np.ones((4, 2)), [0, 0, 1, 1]) == 0


@pytest.mark.parametrize("metric", ["euclidean", "manhattan"])
def test_a_sample_takes_scikit_learns_rows(metric, rng):
    X, labels = rng.normal(size=(400, 5)), rng.integers(3, size=400)
    randoms = [np.random.RandomState(3), np.random.RandomState(3)]
    found = silhouette_score(X, labels, metric=metric, sample_size=90, random_state=randoms[0])
    expected = stock(
        silhouette_score, X, labels, metric=metric, sample_size=90, random_state=randoms[1]
    )
    assert type(found) in (float, type(expected))
    assert found == pytest.approx(expected, abs=1e-12)
    assert randoms[0].rand() == randoms[1].rand()


@pytest.mark.parametrize("rows", [1, 5, 400])
@pytest.mark.parametrize("features", [2, 30])
def test_the_nearest_row_is_exact_far_from_zero(rows, features, rng):
    X, Y = ((np.round(rng.normal(size=(n, features))) + 1e6).astype("f4") for n in (300, rows))
    squares = squared_distances(X, Y)
    with natively():
        indices, distances = pairwise_distances_argmin_min(X, Y)
        assert_array_equal(pairwise_distances_argmin(X, Y, axis=0), squares.argmin(axis=0))
    assert_array_equal(indices, squares.argmin(axis=1), strict=True)
    assert_array_equal(distances, np.sqrt(squares.min(axis=1)), strict=True)


@pytest.mark.parametrize("convert", [np.float32, sparse.csr_array])
def test_the_nearest_row_by_cosine_is_scikit_learns(convert, rng):
    X, Y = map(convert, rng.normal(size=(2, 200, 6)))
    found = pairwise_distances_argmin_min(X, Y, metric="cosine")
    expected = stock(pairwise_distances_argmin_min, X, Y, metric="cosine")
    assert [each.dtype for each in found] == [each.dtype for each in expected]
    assert_allclose(found, expected, atol=1e-6)


@pytest.mark.parametrize(
    "call",
    [
        lambda: silhouette_score([[0], [1], [2]], [0, 0, 0]),
        lambda: silhouette_score([[0], [1], [2]], [0, 1, 2]),
        lambda: silhouette_score([[0], [1], [np.nan]], [0, 1, 1]),
        lambda: silhouette_samples([[0], [1], [2]], [0, 1]),
        lambda: silhouette_score([[0], [1], [2]], [0, 1, 1], sample_size=0),
        lambda: pairwise_distances_argmin([[0]], [[0, 1]]),
        lambda: pairwise_distances_argmin([[0]], [[0]], axis=2),
    ],
)
def test_bad_input_gets_scikit_learns_error(call):
    with pytest.raises(ValueError, match=r"\w") as ours:
        call()
    with pytest.raises(ours.type) as theirs:
        stock(call)
    assert str(ours.value) == str(theirs.value)


def test_the_functions_stay_the_same_objects():
    assert pickle.loads(pickle.dumps(silhouette_score)) is silhouette_score
    assert "sample_size" in inspect.signature(silhouette_score).parameters
