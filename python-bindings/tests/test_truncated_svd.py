"""TruncatedSVD: scikit-learn's result for sparse rows, and that of a float64 SVD for dense ones."""

import numpy as np
import pandas as pd
import pytest
from models import natively
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import decomposition
from sparse_forms import one_hot, random_sparse

import ferrolane
from ferrolane._handover import Reason

ATTRIBUTES = ["components_", "singular_values_", "explained_variance_", "explained_variance_ratio_"]


def assert_same(ours, stock, tolerance):
    assert vars(ours).keys() == vars(stock).keys()
    for name in ATTRIBUTES:
        found, expected = getattr(ours, name), getattr(stock, name)
        assert_allclose(found, expected, atol=tolerance * abs(expected).max(), strict=True)


@pytest.mark.parametrize("shape", [(700, 90), (90, 1300), (40, 40), (300, 9), (8, 50)])
@pytest.mark.parametrize("n_iter", [0, 5])
@pytest.mark.parametrize(("dtype", "tolerance"), [("f8", 1e-9), ("f4", 2e-3)])
def test_sparse_rows_give_scikit_learns_result_from_its_draws(shape, n_iter, dtype, tolerance, rng):
    X = sparse.csr_array(random_sparse(rng, *shape) * np.geomspace(9, 1, shape[1]), dtype=dtype)
    randoms = np.random.RandomState(4), np.random.RandomState(4)
    stock = decomposition.TruncatedSVD(6, n_iter=n_iter, random_state=randoms[0])
    ours = ferrolane.TruncatedSVD(6, n_iter=n_iter, random_state=randoms[1])
    expected = stock.fit_transform(X)
    with natively():
        results = ours.fit_transform(X), ours.transform(X), ours.transform(X.toarray())
    assert_same(ours, stock, tolerance)
    for found in results:
        assert_allclose(found, expected, atol=tolerance * abs(expected).max(), strict=True)
    assert randoms[0].random() == randoms[1].random()


@pytest.mark.parametrize("convert", [np.asarray, pd.DataFrame])
def test_dense_rows_give_the_exact_decomposition(convert, rng):
    X = rng.normal(size=(3000, 20)) * np.geomspace(30, 1, 20) + 5
    stock = decomposition.TruncatedSVD(7, n_oversamples=13).fit(convert(X))
    with natively():
        ours = ferrolane.TruncatedSVD(7).fit(convert(X))
    assert_same(ours, stock, 1e-9)
    assert_allclose(ours.singular_values_, np.linalg.svd(X, compute_uv=False)[:7], rtol=1e-10)


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
def test_the_ratios_are_not_sorted(convert):
    model = ferrolane.TruncatedSVD().fit(convert([[10, 1], [10, -1]] * 2))
    assert_allclose(model.explained_variance_ratio_, [0, 1], atol=1e-12)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("kind", ["one-hot", "few columns", "graded", "tiny", "huge"])
def test_hard_matrices_get_orthonormal_components_and_their_singular_values(kind, transposed, rng):
    noise = random_sparse(rng, 200, 24, 0.5)
    X = {
        "one-hot": one_hot(rng, 200, [3] * 8),
        "few columns": noise * (np.arange(24) < 3),
        "graded": noise * np.geomspace(1, 1e-13, 24),
        "tiny": noise * 1e-150,
        "huge": noise * 1e150,
    }[kind]
    X = X.T if transposed else X
    model = ferrolane.TruncatedSVD(20, random_state=0).fit(sparse.csr_array(X))
    expected = np.linalg.svd(X, compute_uv=False)[:20]
    assert_allclose(model.singular_values_, expected, atol=1e-12 * expected[0])
    assert_allclose(model.components_ @ model.components_.T, np.eye(20), atol=1e-11)


def test_what_is_handed_over(rng):
    X = rng.normal(size=(300, 6))
    cases = [
        (Reason.PCA_SOLVER, {"algorithm": "arpack"}, sparse.csr_array(X)),
        (Reason.PARAMETER, {"n_components": 5}, sparse.csr_array(X[:3])),
        (Reason.FASTER_FIT, {}, X.T),
        (Reason.SVD_RANGE, {}, X + 1e7),
    ]
    for reason, params, given in cases:
        with ferrolane.profile() as profile:
            ours = ferrolane.TruncatedSVD(random_state=0, **params).fit(given)
        assert [call.reason for call in profile.calls] == [reason]
        stock = decomposition.TruncatedSVD(random_state=0, **params).fit(given)
        assert_array_equal(ours.components_, stock.components_)


def test_frames_come_out_when_they_are_asked_for(rng):
    model = ferrolane.TruncatedSVD().set_output(transform="pandas")
    with natively():
        found = model.fit_transform(sparse.csr_array(random_sparse(rng, 30, 9)))
    assert list(found.columns) == ["truncatedsvd0", "truncatedsvd1"]


@pytest.mark.parametrize("size", [1e7, 1.7e9, 1.7e12, 1.7e18])
@pytest.mark.parametrize("convert", [np.float32, sparse.csr_array])
def test_a_timestamp_drowns_no_singular_value(size, convert, rng):
    X = random_sparse(rng, 400, 30, 0.3) * 0.8 ** np.arange(30)
    X[:, 17] = size * (1 + 0.01 * rng.random(400))
    ours, stock = (
        package.TruncatedSVD(4, random_state=np.random.RandomState(0)).fit(convert(X))
        for package in (ferrolane, decomposition)
    )
    assert_allclose(ours.singular_values_, stock.singular_values_, rtol=1e-6)
