"""KMeans on sparse rows, against differences in float64 and against scikit-learn."""

import numpy as np
import pytest
from models import kmeans, natively, squared_distances
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import cluster
from sklearn.exceptions import ConvergenceWarning
from sparse_forms import one_hot, random_sparse, unsorted_and_repeated

import ferrolane


@pytest.mark.parametrize("k", [1, 3, 8, 45])
@pytest.mark.parametrize("offset", [0, 1.7e9])
@pytest.mark.parametrize("convert", [sparse.csr_array, unsorted_and_repeated])
def test_labels_distances_and_scores_are_exact_beside_a_large_column(k, offset, convert, rng):
    X, centers = random_sparse(rng, 200, 30), random_sparse(rng, k + 2, 30, 0.6)[:k]
    X[:, 4] += offset
    centers[:, 4] += offset
    X[0] = centers[-1]
    expected, model, weights = squared_distances(X, centers), kmeans(centers), rng.random(200)
    with natively():
        assert_array_equal(model.predict(convert(X)), expected.argmin(axis=1))
        assert_allclose(model.transform(convert(X)), np.sqrt(expected), rtol=1e-11, atol=1e-6)
        score = model.score(convert(X), sample_weight=weights)
    assert_allclose(score, -weights @ expected.min(axis=1), rtol=1e-12)


def test_the_first_centre_wins_a_tie(rng):
    X, centers = one_hot(rng, 300, [4, 5, 9]), one_hot(rng, 20, [4, 5, 9])
    found = kmeans(centers).predict(sparse.csr_array(X))
    assert_array_equal(found, squared_distances(X, centers).argmin(axis=1))


@pytest.mark.parametrize("scale", [1e-150, 1e150])
def test_labels_at_any_scale_and_beside_a_centre_whose_squares_overflow(scale, rng):
    X, centers = random_sparse(rng, 50, 9, 0.5), rng.normal(size=(5, 9))
    model = kmeans(np.vstack([np.full(9, 1e200), centers * scale]))
    expected = 1 + squared_distances(X, centers).argmin(axis=1)
    assert_array_equal(model.predict(sparse.csr_array(X * scale)), expected)


@pytest.mark.parametrize("init", ["k-means++", "random"])
@pytest.mark.parametrize(("rows", "features", "k"), [(300, 20, 4), (5000, 400, 12), (60, 900, 25)])
@pytest.mark.parametrize("weighted", [False, True])
def test_the_same_seed_gives_scikit_learns_clustering(init, rows, features, k, weighted, rng):
    X = sparse.csr_array(abs(random_sparse(rng, rows, features, 10 / features)))
    weights = rng.random(rows) if weighted else None
    params = {"init": init, "n_init": 2, "max_iter": 15, "random_state": 1}
    stock = cluster.KMeans(k, **params).fit(X, sample_weight=weights)
    with natively():
        ours = ferrolane.KMeans(k, **params).fit(X, sample_weight=weights)
    assert vars(ours).keys() == vars(stock).keys()
    assert_array_equal(ours.labels_, stock.labels_)
    assert_allclose(ours.cluster_centers_, stock.cluster_centers_, atol=1e-12)
    assert_allclose([ours.inertia_, ours._tol], [stock.inertia_, stock._tol], rtol=1e-12)
    assert ours.n_iter_ == stock.n_iter_


def test_a_fit_beside_a_large_column_is_that_of_the_dense_copy(rng):
    X = random_sparse(rng, 400, 10, 0.5) + 1.7e9 * np.eye(10)[2]
    ours, dense = (ferrolane.KMeans(5, random_state=0).fit(x) for x in (sparse.csr_array(X), X))
    assert_array_equal(ours.labels_, dense.labels_)
    assert_allclose(ours.cluster_centers_, dense.cluster_centers_, rtol=1e-15, atol=1e-12)
    assert_allclose(ours.inertia_, dense.inertia_, rtol=1e-10)


def test_empty_clusters_take_the_farthest_rows(rng):
    X = sparse.csr_array(random_sparse(rng, 80, 6, 0.6))
    init = np.vstack([X[:3].toarray(), np.full(6, 99.0)])
    ours, stock = (package.KMeans(4, init=init).fit(X) for package in (ferrolane, cluster))
    assert_allclose(ours.cluster_centers_, stock.cluster_centers_, atol=1e-12)


def test_fewer_distinct_rows_than_clusters():
    X = sparse.csr_array(np.tile([[0.1, 0, 0.7], [0, 0.3, 0], [0, 0, 0]], (30, 1)))
    with pytest.warns(ConvergenceWarning, match=r"distinct clusters \(3\)"):
        model = ferrolane.KMeans(5, random_state=0).fit(X)
    assert (model.n_iter_ < 5, model.inertia_ < 1e-25) == (True, True)


def test_kmeans_plusplus_chooses_scikit_learns_rows(rng):
    X, weights = sparse.csr_array(random_sparse(rng, 9000, 60)), rng.random(9000)
    expected = cluster.kmeans_plusplus(X, 9, sample_weight=weights, random_state=3)
    ferrolane.install()
    try:
        with natively():
            found = cluster.kmeans_plusplus(X, 9, sample_weight=weights, random_state=3)
    finally:
        ferrolane.uninstall()
    assert_array_equal(found[1], expected[1])
    assert_array_equal(found[0], expected[0])


def test_mostly_empty_columns_change_nothing(rng):
    X = sparse.csr_array(abs(random_sparse(rng, 200, 40)))
    X = sparse.csr_array((X.data, X.indices * 250, X.indptr), (200, 10_000))
    ours, stock = (each.KMeans(5, tol=30, random_state=0).fit(X) for each in (ferrolane, cluster))
    assert_allclose(ours.cluster_centers_, stock.cluster_centers_, atol=1e-12)
    assert_allclose([ours._tol, ours.n_iter_], [stock._tol, stock.n_iter_])
    assert_array_equal(ours.labels_, ours.predict(X))


@pytest.mark.parametrize("features", [15, 3000])
@pytest.mark.parametrize("params", [{}, {"tol": 1e-3, "n_init": 2}, {"reassignment_ratio": 0.6}])
def test_mini_batches_follow_scikit_learns_steps(features, params, rng):
    X = abs(random_sparse(rng, 900, features, 8 / features))
    X[:, 0] = rng.random(900)
    X, weights = sparse.csr_array(X), rng.random(900)
    params = params | {"batch_size": 100, "max_iter": 4, "random_state": 2}
    stock, ours = cluster.MiniBatchKMeans(7, **params), ferrolane.MiniBatchKMeans(7, **params)
    for method in ("fit", "partial_fit"):
        getattr(stock, method)(X, sample_weight=weights)
        with natively():
            getattr(ours, method)(X, sample_weight=weights)
        assert ours.n_steps_ == stock.n_steps_
        assert_array_equal(ours.labels_, stock.labels_)
        assert_allclose(ours.cluster_centers_, stock.cluster_centers_, atol=1e-12)
        assert_allclose(ours.inertia_, stock.inertia_, rtol=1e-10)
