"""LinearRegression and Ridge fits, beside scikit-learn's and beside more precise solutions."""

import itertools

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import datasets, linear_model

import ferrolane
from ferrolane import _compat
from ferrolane._handover import Reason

NAMES = ["LinearRegression", "Ridge"]


def both(name, **params):
    return getattr(ferrolane, name)(**params), getattr(linear_model, name)(**params)


def reference(X, y, weights, alpha=0.0):
    """The float64 SVD solution, refined in extended precision so that it is no one's equal."""
    X, y, weights = (np.asarray(array, np.longdouble) for array in (X, y, weights))
    x_mean, y_mean = weights @ X / weights.sum(), weights @ y / weights.sum()
    A, b = (X - x_mean) * np.sqrt(weights)[:, None], (y - y_mean) * np.sqrt(weights)
    rank = min(X.shape[1], np.count_nonzero(weights) - 1)
    U, s, Vt = np.linalg.svd(A.astype(float), full_matrices=False)
    U, s, Vt = U[:, :rank], s[:rank], Vt[:rank]
    coef = np.zeros(X.shape[1], np.longdouble)
    for _ in range(6):
        coef += Vt.T @ ((s * (U.T @ (b - A @ coef)) - alpha * (Vt @ coef)) / (s * s + alpha))
    return coef


def problem(rng, shape, condition, offset, dtype):
    rank = min(shape)
    left, right = (np.linalg.qr(rng.normal(size=(side, rank)))[0] for side in shape)
    X = ((left * np.geomspace(1, 1 / condition, rank)) @ right.T + offset).astype(dtype)
    y = X @ (right @ rng.normal(size=rank)) + rng.normal(0, 0.01 / condition, len(X))
    return X, y.astype(dtype)


@pytest.mark.parametrize("power", range(13))
@pytest.mark.parametrize("name", NAMES)
def test_the_error_is_within_ten_times_scikit_learns(name, power):
    condition, rng = 10.0**power, np.random.default_rng(power)
    alpha = 0.0 if name == "LinearRegression" else condition**-2
    params = {"alpha": alpha, "solver": "svd"} if alpha else {"tol": 0}
    if not alpha and _compat.VERSION < (1, 9):
        pytest.skip("tol sets the cut-off from scikit-learn 1.9 on")
    dtypes = ["f8", "f4"] if power <= 4 else ["f8"]
    for shape, offset, weighted, dtype in itertools.product(
        [(600, 12), (12, 60)], [0, 100], [False, True], dtypes
    ):
        errors = []
        # One problem's error is partly luck, so the worst of a few are compared.
        for _ in range(3):
            X, y = problem(rng, shape, condition, offset if dtype == "f8" else offset / 100, dtype)
            weights = np.resize([1, 0, 2.5, 4], len(X)) if weighted else np.ones(len(X))
            exact = reference(X, y, weights, alpha)
            fits = [m.fit(X, y, weights if weighted else None) for m in both(name, **params)]
            errors.append([np.linalg.norm(m.coef_ - exact) / np.linalg.norm(exact) for m in fits])
        ours, theirs = np.max(errors, axis=0)
        assert ours <= max(10 * theirs, 1e-12), (shape, offset, weighted, dtype)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("dtype", ["f4", "f8", "i4", "?"])
@pytest.mark.parametrize("targets", [(), (1,), (3,)])
@pytest.mark.parametrize("intercept", [True, False])
def test_the_attributes_are_scikit_learns(name, dtype, targets, intercept, rng):
    X, y = rng.integers(0, 3, (60, 4)).astype(dtype), rng.normal(size=(60, *targets))
    with ferrolane.profile() as profile:
        ours, theirs = (model.fit(X, y) for model in both(name, fit_intercept=intercept))
    assert profile.calls[0].route != "sklearn"
    assert vars(ours).keys() == vars(theirs).keys()
    for key, expected in vars(theirs).items():
        found = getattr(ours, key)
        # The rank's type depends on SciPy's version.
        expected = int(expected) if key == "rank_" else expected
        assert (type(found), np.shape(found)) == (type(expected), np.shape(expected)), key
        assert np.asarray(found).dtype == np.asarray(expected).dtype, key
        if np.asarray(expected).dtype.kind == "f":
            assert_allclose(found, expected, rtol=1e-4, atol=1e-5)
        else:
            assert found == expected
    assert ours.predict(X).shape == theirs.predict(X).shape


@pytest.mark.parametrize("name", NAMES)
def test_real_data_in_a_frame_of_mixed_types(name):
    X, y = datasets.load_diabetes(return_X_y=True, as_frame=True, scaled=False)
    X = X.astype({"age": "i2", "bmi": "f4"}).assign(male=X.sex == 1, female=X.sex == 2)
    ours, theirs = (model.fit(X, y) for model in both(name))
    assert_allclose(ours.coef_, theirs.coef_, rtol=1e-7)
    assert_array_equal(ours.feature_names_in_, theirs.feature_names_in_)


@pytest.mark.parametrize("shape", [(4, 10), (100, 10_000)])
def test_wide_data(shape, rng):
    X, y = rng.normal(size=shape), rng.normal(size=(shape[0], 2))
    for ours, theirs in both("LinearRegression"), both("Ridge", alpha=np.array([0.5, 300])):
        assert_allclose(ours.fit(X, y).coef_, theirs.fit(X, y).coef_, atol=1e-13)
        assert_allclose(ours.intercept_, theirs.intercept_, atol=1e-12)
    singular = [model.fit(X, y).singular_ for model in both("LinearRegression")]
    assert_allclose(*singular, atol=1e-11)


def test_wide_data_of_mixed_scales_still_predicts_well(rng):
    times, stamped = np.linspace(0, 10, 12), rng.normal(size=(20, 300))
    stamped[:, 0] = 1.7e12 + 3e10 * rng.random(20)
    cases = [(times[:, None] ** np.arange(1, 13), np.sin(times)), (stamped, rng.normal(size=20))]
    for X, y in cases:
        ours, theirs = (model.fit(X, y) for model in both("Ridge", solver="svd"))
        assert_allclose(ours.predict(X), theirs.predict(X), atol=1e-2)
    X, y = rng.normal(size=(20, 30)) * np.resize([1e5] + [1] * 29, 30), rng.normal(size=20)
    assert_allclose(ferrolane.LinearRegression().fit(X, y).predict(X), y, atol=1e-9)


def test_ridge_with_no_penalty_keeps_small_features_beside_a_huge_and_dependent_ones(rng):
    X = np.c_[1.7e18 + 3e16 * rng.random(99), rng.normal(size=99), np.eye(3)[np.arange(99) % 3]]
    model = ferrolane.Ridge(0).fit(X, X[:, 1])
    assert_allclose(model.predict(X), X[:, 1], atol=1e-6)
    assert model.solver_ == "svd"


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_the_rank_is_that_of_the_installed_scikit_learn(dtype, rng):
    X = (rng.normal(size=(50, 2)) * [1e7, 1]).astype(dtype)
    has_tol = "tol" in linear_model.LinearRegression().get_params()
    for params in [{}, {"tol": 0}, {"tol": 1e-9}, {"tol": 3}] if has_tol else [{}]:
        ours, theirs = both("LinearRegression", **params)
        assert ours.fit(X, X[:, 1]).rank_ == theirs.fit(X, X[:, 1]).rank_


@pytest.mark.parametrize("name", NAMES)
def test_input_is_never_changed(name, rng):
    given = [rng.normal(5, 1, (30, 3)), rng.normal(5, 1, 30), rng.random(30)]
    before = [array.tobytes() for array in given]
    getattr(ferrolane, name)(copy_X=False).fit(*given)
    assert [array.tobytes() for array in given] == before


@pytest.mark.parametrize("name", NAMES)
def test_bad_input_gets_scikit_learns_error_and_keeps_the_earlier_fit(name):
    X, y = np.eye(3), np.arange(3.0)
    cases = [
        (X * np.nan, y),
        (X, y + np.inf),
        (X, y[:2]),
        (X, None),
        (X, np.ones((3, 1, 1))),
        (X, ["a", "b", "c"]),
        (X[0], y),
        (X[:0], y[:0]),
        (X, y, y[:2]),
        (X, y, y * np.nan),
    ]
    ours, theirs = both(name)
    coef = ours.fit(pd.DataFrame({"a": y}), y).coef_
    for case in cases:
        with pytest.raises(ValueError) as expected:
            theirs.fit(*case)
        with pytest.raises(ValueError) as found:
            ours.fit(*case)
        assert str(found.value)[:30] == str(expected.value)[:30]
        assert ours.coef_ is coef
        assert list(ours.feature_names_in_) == ["a"]


def test_what_is_not_covered_goes_to_scikit_learn(rng):
    X, y = rng.random((20, 3)), rng.random(20)
    cases = {
        Reason.POSITIVE: (ferrolane.LinearRegression(positive=True), X),
        Reason.SOLVER: (ferrolane.Ridge(solver="lsqr"), X),
        Reason.SPARSE_SOLVER: (ferrolane.Ridge(solver="lsqr"), sparse.csr_array(X)),
        Reason.PENALTY: (ferrolane.Ridge(np.array([-0.01])), X),
    }
    for reason, (model, given) in cases.items():
        with ferrolane.profile() as profile:
            assert model.fit(given, y).coef_.shape == (3,)
        assert [(call.route, call.reason) for call in profile.calls] == [("sklearn", reason)]
