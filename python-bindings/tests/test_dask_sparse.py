"""Dask arrays of sparse blocks, against scikit-learn on the whole matrix or its dense copy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import cluster, decomposition, linear_model, preprocessing
from sparse_forms import FORMS, one_hot, random_sparse, raw

dask = pytest.importorskip("dask")
da = pytest.importorskip("dask.array")
ours = pytest.importorskip("ferrolane.dask")

UNEVEN = (0, 1, 150, 0, 49, 100)

pytestmark = pytest.mark.usefixtures("dask_on_one_thread")


def spread(dense, convert=sparse.csr_matrix, columns=-1, meta=None):
    """Unless `meta` is given, the array declares that its blocks are dense."""
    blocks = da.from_array(dense, chunks=(UNEVEN, columns))
    return blocks.map_blocks(convert, meta=dense[:0, :0] if meta is None else meta)


def some_dense(block):
    return block if len(block) == 49 else sparse.csc_array(block)


@pytest.mark.parametrize("name", ["csr_matrix", "unsorted and repeated", "csc", "coo", "lil"])
@pytest.mark.parametrize("columns", [-1, 4])
def test_any_format_and_any_cut(name, columns, rng):
    X, y = random_sparse(rng, 300, 9), rng.normal(size=300)
    blocks = spread(X, lambda b: FORMS[name](b) if len(b) else b, columns)
    model, stock = ours.Ridge().fit(blocks, y), linear_model.Ridge().fit(X, y)
    assert_allclose(model.coef_, stock.coef_, atol=1e-13)
    assert_allclose(model.predict(blocks).compute(), stock.predict(X), atol=1e-13)
    assert_allclose(model.score(blocks, y), stock.score(X, y), atol=1e-13)
    assert model.solver_ == "sparse_cg"


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("convert", [sparse.csr_array, some_dense])
def test_dependent_columns_get_the_least_norm(intercept, convert, rng):
    X = np.hstack([one_hot(rng, 300, [3, 7]) * np.arange(1, 11), np.zeros((300, 1))])
    y, weights = rng.normal(size=(300, 2)), rng.random(300) * (np.arange(300) > 150)
    model = ours.LinearRegression(fit_intercept=intercept).fit(spread(X, convert), y, weights)
    X_mean, y_mean = (np.average(each, 0, weights) * intercept for each in (X, y))
    roots = np.sqrt(weights)[:, None]
    expected = np.linalg.lstsq((X - X_mean) * roots, (y - y_mean) * roots, rcond=1e-10)[0]
    assert_allclose(model.coef_, expected.T, atol=1e-11)
    assert_allclose(model.intercept_, y_mean - X_mean @ expected, atol=1e-11)


@pytest.mark.parametrize(("features", "tolerance"), [(30, 1e-10), (2500, 1e-4)])
def test_timestamps_and_constants_drown_no_other_column(features, tolerance, rng):
    X, y = random_sparse(rng, 300, features, 6 / features), rng.normal(size=(300, 2))
    X[:, 0], X[:, 1] = 1.7e9 + 1e4 * rng.random(300), 8.31
    model = ours.Ridge(np.array([0.5, 3.0])).fit(spread(X), y)
    stock = linear_model.Ridge(np.array([0.5, 3.0]), solver="svd").fit(X, y)
    assert_allclose(model.coef_, stock.coef_, atol=tolerance)


@pytest.mark.parametrize("init", ["k-means++", "random", "far"])
def test_kmeans_gives_scikit_learns_clustering(init, rng):
    X, weights = abs(random_sparse(rng, 300, 12, 0.4)), rng.random(300)
    init = np.vstack([X[:3], np.full(12, 99.0)]) if init == "far" else init
    params = {"init": init, "n_init": 1, "max_iter": 5, "random_state": 1}
    model = ours.KMeans(4, **params).fit(spread(X), sample_weight=weights)
    stock = cluster.KMeans(4, **params).fit(sparse.csr_array(X), sample_weight=weights)
    assert_allclose(model.cluster_centers_, stock.cluster_centers_, atol=1e-12)
    assert_array_equal(model.labels_.compute(), stock.labels_)
    assert_allclose(model.transform(spread(X)).compute(), stock.transform(X), atol=1e-7)
    assert_allclose([model.inertia_, model.score(spread(X))], [stock.inertia_, stock.score(X)])


@pytest.mark.parametrize(
    ("name", "params"), [("MaxAbsScaler", {}), ("StandardScaler", {"with_mean": False})]
)
def test_a_scaler_keeps_the_blocks_sparse(name, params, rng):
    X = random_sparse(rng, 300, 9)
    blocks = spread(X, meta=sparse.csr_matrix((0, 0)))
    model = getattr(ours, name)(**params)
    scaled = model.fit_transform(blocks)
    expected = getattr(preprocessing, name)(**params).fit_transform(X)
    assert isinstance(scaled._meta, sparse.csr_matrix)
    assert_allclose(scaled.compute().toarray(), expected, rtol=1e-13)
    assert_allclose(model.inverse_transform(scaled).compute().toarray(), X, rtol=1e-13)


@pytest.mark.parametrize("name", ["StandardScaler", "MinMaxScaler", "PCA"])
def test_what_would_fill_in_the_zeros_is_refused(name, rng):
    with pytest.raises(TypeError, match="needs dense blocks"):
        getattr(ours, name)().fit(spread(random_sparse(rng, 300, 9)))


@pytest.mark.parametrize("convert", [sparse.csr_array, np.asarray])
def test_truncated_svd_agrees_with_scikit_learn(convert, rng):
    X = abs(random_sparse(rng, 300, 40))
    model = ours.TruncatedSVD(5, random_state=0)
    found = model.fit_transform(spread(X, convert)).compute()
    algorithm = "arpack" if convert is np.asarray else "randomized"
    stock = decomposition.TruncatedSVD(5, algorithm=algorithm, random_state=0)
    assert_allclose(found, stock.fit_transform(convert(X)), atol=1e-9)
    for name in ("components_", "singular_values_", "explained_variance_ratio_"):
        assert_allclose(getattr(model, name), getattr(stock, name), atol=1e-9)


def test_truncated_svd_of_low_rank_and_beside_a_large_column(rng):
    X = one_hot(rng, 300, [3, 3])
    model = ours.TruncatedSVD(6).fit(spread(X))
    assert_allclose(model.singular_values_, np.linalg.svd(X, compute_uv=False), atol=1e-9)
    assert_allclose(model.components_ @ model.components_.T, np.eye(6), atol=1e-12)
    X[:, 0] = 1.7e9
    with pytest.raises(ValueError, match="span too many digits"):
        model.fit(spread(X))


@pytest.mark.parametrize("name", ["Ridge", "KMeans", "TruncatedSVD", "MaxAbsScaler"])
def test_a_malformed_block_is_refused(name):
    block = dask.delayed(raw)([1, 2], [0, 1 << 30], [0, 1, 2], (2, 3))
    with pytest.raises(ValueError, match="an entry in column 1073741824"):
        getattr(ours, name)().fit(da.from_delayed(block, (2, 3), float), np.zeros(2))
