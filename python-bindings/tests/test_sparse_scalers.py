"""The scalers and Normalizer on CSR input."""

import pickle

import numpy as np
import pytest
from models import natively
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import preprocessing
from sparse_forms import FORMS, random_sparse, raw, unsorted_and_repeated

import ferrolane

SCALERS = {"StandardScaler": {"with_mean": False}, "MaxAbsScaler": {}}


def both(name):
    return [getattr(package, name)(**SCALERS[name]) for package in (ferrolane, preprocessing)]


@pytest.mark.parametrize("cls", [sparse.csr_array, sparse.csr_matrix])
@pytest.mark.parametrize("dtype", ["f4", "f8", "i4"])
@pytest.mark.parametrize("name", SCALERS)
def test_fits_agree_and_transforms_have_scikit_learns_bits(name, dtype, cls, rng):
    X, (ours, stock) = cls((50 * random_sparse(rng, 300, 20)).astype(dtype)), both(name)
    with natively():
        ours.fit(X[:100]).partial_fit(X[100:])
    stock.fit(X[:100]).partial_fit(X[100:])
    assert vars(ours).keys() == vars(stock).keys()
    for attribute in (each for each in vars(stock) if each.endswith("_")):
        found, expected = getattr(ours, attribute), getattr(stock, attribute)
        tolerance = 1e-4 if dtype == "f4" else 1e-12
        assert_allclose(found, expected, tolerance, tolerance, err_msg=attribute)
    vars(stock).update(vars(ours))
    for method in ("transform", "inverse_transform")[: 1 if dtype == "i4" else 2]:
        with natively():
            found = getattr(ours, method)(X)
        assert type(found) is cls
        assert not np.shares_memory(found.indices, X.indices)
        assert_array_equal(found.toarray(), getattr(stock, method)(X).toarray(), strict=True)


def test_weights_offsets_and_constant_columns(rng):
    X, weights = random_sparse(rng, 1000, 6), rng.random(1000) * (rng.random(1000) < 0.4)
    X[:, 0], X[:, 1] = 8.31, 1e12 * (weights > 0) + X[:, 1]
    ours = ferrolane.StandardScaler(with_mean=False)
    ours.fit(unsorted_and_repeated(X), sample_weight=weights)
    shifted = X - [8.31, 1e12, 0, 0, 0, 0]
    deviations = shifted - np.average(shifted, axis=0, weights=weights)
    assert_allclose(ours.var_, np.average(deviations**2, axis=0, weights=weights), 1e-11, 1e-30)
    assert_allclose(ours.mean_, np.average(X, axis=0, weights=weights), 1e-13)
    assert ours.scale_[0] == 1


@pytest.mark.parametrize("form", ["csr_matrix", "unsorted and repeated", "int64", "read-only"])
def test_any_csr_gives_the_dense_result_and_is_not_changed(form, rng):
    dense = random_sparse(rng, 60, 9)
    X = FORMS[form](dense)
    before = pickle.dumps(X)
    normalizers = [
        (ferrolane.Normalizer(n), preprocessing.Normalizer(n)) for n in ("l1", "l2", "max")
    ]
    for ours, stock in [*map(both, SCALERS), *normalizers]:
        with natively():
            found = ours.fit_transform(X)
        assert_allclose(found.toarray(), stock.fit_transform(dense), rtol=1e-13)
    assert pickle.dumps(X) == before


def test_only_a_norm_of_zero_leaves_a_row_as_it_is():
    X = raw([1e-30, 0], [0, 1], [0, 1, 2], (2, 2))
    assert_array_equal(ferrolane.Normalizer("max").transform(X).toarray(), [[1, 0], [0, 0]])


def test_nan_and_what_is_refused_are_scikit_learns():
    X = sparse.csr_array([[np.nan, 2], [4, 0]])
    assert_array_equal(ferrolane.MaxAbsScaler().fit_transform(X).toarray(), [[np.nan, 1], [1, 0]])
    with pytest.raises(ValueError, match="contains NaN"):
        ferrolane.Normalizer().transform(X)
    with pytest.raises(ValueError, match="Cannot center sparse"):
        ferrolane.StandardScaler().fit(X)
    with pytest.raises(TypeError, match="does not support sparse"):
        ferrolane.MinMaxScaler().fit(X)


def test_a_malformed_matrix_is_refused():
    X, fitted = raw([1, 2], [0, 3], [0, 1, 2], (2, 2)), ferrolane.MaxAbsScaler().fit(np.eye(2))
    calls = (
        fitted.fit,
        fitted.transform,
        both("StandardScaler")[0].fit,
        ferrolane.Normalizer().transform,
    )
    for call in calls:
        with pytest.raises(ValueError, match="X is not a valid CSR matrix"):
            call(X)


@pytest.mark.parametrize("columns", [[5, 2, 7], [5, 2, 5], [5, 2, 5 + 2**16]])
def test_unsorted_columns_add_up_only_if_they_repeat(columns):
    X = raw([3, 4, 12, 1, 2], [*columns, 5, 2], [0, 3, 5], (2, 70_000))
    for ours, stock in [*map(both, SCALERS), (ferrolane.Normalizer(), preprocessing.Normalizer())]:
        with natively():
            found = ours.fit_transform(X)
        assert_allclose(found.toarray(), stock.fit_transform(X.toarray()), rtol=1e-13)
