"""RidgeCV, against scikit-learn and against fits that really leave a row out."""

import numpy as np
import pandas as pd
import pytest
from models import assert_same_attributes, natively
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn import linear_model

import ferrolane
from ferrolane._handover import Reason


def both(X, y, weights=None, **params):
    with natively():
        ours = ferrolane.RidgeCV(**params).fit(X, y, weights)
    return ours, linear_model.RidgeCV(**params).fit(X, y, weights)


@pytest.mark.parametrize("convert", [np.asarray, pd.DataFrame, sparse.csr_matrix])
@pytest.mark.parametrize("y_row", [(), (1,), (3,)])
@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize(
    "params",
    [
        {},
        {"alphas": np.geomspace(1e-3, 1e3, 40), "fit_intercept": False},
        {"scoring": "neg_mean_absolute_error"},
        {"alphas": 3},
        {"alpha_per_target": True},
    ],
)
def test_the_search_is_scikit_learns(params, is_weighted, y_row, convert, rng):
    X, weights = rng.normal(1, size=(90, 7)), rng.random(90) + 0.1 if is_weighted else None
    y = X @ rng.normal(size=(7, *y_row)) + rng.normal(2, 3, (90, *y_row))
    assert_same_attributes(*both(convert(X), y, weights, store_cv_results=True, **params), 1e-9)


@pytest.mark.parametrize("scoring", [None, "r2"])
def test_each_target_may_have_its_own_alpha(scoring, rng):
    X = rng.normal(size=(60, 9))
    y = X[:, :3] + rng.normal(size=(60, 3)) * [0.01, 1, 99]
    ours, stock = both(X, y, alpha_per_target=True, scoring=scoring)
    assert len(set(ours.alpha_)) > 1
    assert_allclose(ours.alpha_, stock.alpha_)
    assert_allclose(ours.best_score_, stock.best_score_, rtol=1e-9)
    assert_allclose(ours.coef_, stock.coef_, atol=1e-9)


@pytest.mark.parametrize("dtype", ["i8", "f4", "f8"])
def test_a_small_case_in_any_type(dtype):
    ours, stock = both(np.array([[0], [1], [2], [4]], dtype), [0, 1, 1, 3])
    assert (ours.alpha_, round(ours.best_score_, 5)) == (0.1, -0.32886)
    assert_same_attributes(ours, stock, 1e-6)


def test_errors_are_those_of_leaving_each_row_out_far_from_zero(rng):
    X = np.c_[rng.integers(0, 99, (30, 2)), np.eye(3)[np.arange(30) % 3]]
    y = X[:, 0] + rng.normal(size=30)
    with natively():
        model = ferrolane.RidgeCV([2.0], store_cv_results=True).fit(X + 1e9, y)
    fits = (linear_model.Ridge(2.0).fit(np.delete(X, i, 0), np.delete(y, i)) for i in range(30))
    errors = [fit.predict(X[[i]])[0] - y[i] for i, fit in enumerate(fits)]
    assert_allclose(model.cv_results_[:, 0], np.square(errors), atol=1e-5)


def test_what_is_handed_over(rng):
    X = rng.normal(size=(50, 2))
    with ferrolane.profile() as profile:
        ferrolane.RidgeCV(cv=2).fit(X, X[:, 0])
        ferrolane.RidgeCV().fit(X * [1, 1e9], X[:, 0])
    assert [call.reason for call in profile.calls] == [Reason.GRID_SEARCH, Reason.RIDGE_RANGE]


@pytest.mark.skipif(
    "store_cv_values" not in linear_model.RidgeCV().get_params(), reason="needs scikit-learn 1.6"
)
def test_the_older_name_for_storing_the_results(rng):
    X, y = rng.normal(size=(50, 3)), rng.normal(size=50)
    with pytest.warns(FutureWarning, match="store_cv_values"):
        assert ferrolane.RidgeCV(store_cv_values=True).fit(X, y).cv_results_.shape == (50, 3)
