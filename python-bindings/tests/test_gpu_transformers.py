"""The scalers, Normalizer and PCA on device arrays."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import decomposition, preprocessing
from test_gpu import LIBRARIES, jax_takes_only_what_it_needs, with_cupy, with_torch  # noqa: F401

import ferrolane
from ferrolane._arrays.device import to_host

pytestmark = pytest.mark.gpu

SCALERS = ["StandardScaler", "MinMaxScaler", "MaxAbsScaler"]
ON_GPU = {("gpu", "the input is on the GPU")}


def routes(profile):
    return {(call.route, call.reason) for call in profile.calls}


@pytest.mark.parametrize("upload", LIBRARIES)
@pytest.mark.parametrize("name", SCALERS)
def test_a_scaler_stays_on_the_device_and_gives_scikit_learns_bits(name, upload, rng):
    X = rng.normal(50, 9, (7000, 45)).astype("f4")
    X[rng.random(X.shape) < 0.1] = np.nan
    given, ours = upload(X), getattr(ferrolane, name)()
    with ferrolane.profile() as profile:
        ours.fit(upload(X[:100])).partial_fit(upload(X[100:]))
        results = [ours.transform(given), ours.inverse_transform(given)]
    assert routes(profile) == ON_GPU
    assert {type(result) for result in results} == {type(given)}
    stock = getattr(preprocessing, name)().fit(X)
    assert_allclose(ours.scale_, stock.scale_, rtol=1e-12)
    vars(stock).update(vars(ours))
    assert all("float32" in str(result.dtype) for result in results)
    assert_array_equal(to_host(results[0]), stock.transform(X))
    assert_array_equal(to_host(results[1]), stock.inverse_transform(X))


def test_weights_integers_half_precision_and_strides(rng):
    import torch

    X, weights = rng.integers(-99, 99, (3000, 6)), rng.integers(0, 3, 3000).astype("f4")
    expected = preprocessing.StandardScaler().fit_transform(X, sample_weight=weights)
    on_torch = with_torch(X)
    cases = [
        (on_torch, "f8"),
        (on_torch.half(), "f4"),
        (on_torch.to(torch.bfloat16), "f4"),
        (on_torch.double().T.contiguous().T, "f8"),
        (with_cupy(X[:, ::-1].astype("f4"))[:, ::-1], "f4"),
    ]
    for given, dtype in cases:
        scaler = ferrolane.StandardScaler(copy=False)
        result = scaler.fit_transform(given, sample_weight=with_torch(weights))
        assert np.dtype(dtype).name in str(result.dtype)
        assert_allclose(to_host(result), expected, atol=1e-6)
        assert_array_equal(to_host(given), X)


@pytest.mark.parametrize("norm", ["l1", "l2", "max"])
def test_rows_are_normalised_on_the_device(norm, rng):
    X = rng.normal(size=(999, 300)).astype("f4")
    X[5] = 0
    expected = preprocessing.normalize(X.astype(float), norm)
    result = ferrolane.Normalizer(norm).fit_transform(with_cupy(X))
    assert_allclose(result.get(), expected, rtol=1e-7)
    ferrolane.install()
    try:
        result = preprocessing.normalize(with_torch(X), norm)
    finally:
        ferrolane.uninstall()
    assert_allclose(result.cpu().numpy(), expected, rtol=1e-7)


@pytest.mark.parametrize("whiten", [False, True])
@pytest.mark.parametrize(
    ("rows", "features", "count"), [(9000, 20, 5), (2000, 400, 200), (30, 50, 4)]
)
def test_pca_stays_on_the_device(rows, features, count, whiten, rng):
    X = rng.normal(size=(rows, features)) * np.geomspace(30, 1, features) + 1e4
    stock = decomposition.PCA(count, whiten=whiten, svd_solver="full")
    expected, ours = stock.fit_transform(X), ferrolane.PCA(count, whiten=whiten)
    with ferrolane.profile() as profile:
        results = [ours.fit_transform(with_torch(X)), ours.transform(with_cupy(X))]
        restored = ours.inverse_transform(results[0])
    assert routes(profile) == ON_GPU
    assert_allclose(ours.explained_variance_, stock.explained_variance_, rtol=1e-9)
    for result in results:
        assert_allclose(to_host(result), expected, atol=1e-7)
    assert_allclose(restored.cpu().numpy(), stock.inverse_transform(expected), rtol=1e-9)


@pytest.mark.parametrize("name", [*SCALERS, "PCA", "Normalizer"])
def test_bad_device_input_gets_scikit_learns_error_and_keeps_the_fit(name, rng):
    X = rng.normal(size=(50, 3))
    model = getattr(ferrolane, name)().fit(with_cupy(X))
    expected = model.transform(with_cupy(X)).get()
    cases = [
        (np.where(X > 1, np.inf, X), "contains infinity"),
        (X[0], "Expected 2D array"),
        (X[:0], "0 sample"),
    ]
    if name not in SCALERS:
        cases.append((np.where(X > 1, np.nan, X), "contains NaN"))
    for bad, message in cases:
        for method in (model.fit, model.transform):
            with pytest.raises(ValueError, match=message):
                method(with_cupy(bad))
    with pytest.raises(ValueError, match="X has 2 features"):
        model.transform(with_cupy(X[:, :2]))
    assert_array_equal(model.transform(with_cupy(X)).get(), expected)


def test_truncated_svd_stays_on_the_device(rng):
    X = rng.normal(size=(9000, 20)) * np.geomspace(30, 1, 20) + 3
    stock, ours = decomposition.TruncatedSVD(5, n_oversamples=15), ferrolane.TruncatedSVD(5)
    expected = stock.fit_transform(X)
    with ferrolane.profile() as profile:
        results = [ours.fit_transform(with_torch(X)), ours.transform(with_cupy(X))]
    assert routes(profile) == ON_GPU
    for result in results:
        assert_allclose(to_host(result), expected, atol=1e-7)
    restored = ours.inverse_transform(results[0]).cpu().numpy()
    assert_allclose(restored, stock.inverse_transform(expected), atol=1e-7)
