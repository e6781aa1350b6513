"""A hand-over names its own cause, and the change that it suggests makes the call native."""

import re
from pathlib import Path

import numpy as np
import pytest
import sklearn
from models import kmeans, linear, natively
from scipy import sparse
from sklearn.linear_model._base import LinearModel

import ferrolane
from ferrolane import PCA, KMeans, LinearRegression, MaxAbsScaler, Ridge, _compat
from ferrolane._estimators import kmeans as _kmeans
from ferrolane._estimators import linear as _linear
from ferrolane._estimators import linear_fit as _linear_fit
from ferrolane._handover import HandOver, Reason

X = np.random.default_rng(0).random((20, 2))
y = X.sum(axis=1)
ONES = np.ones(len(X))


def first_rows(X, n_clusters, random_state):
    return X[:n_clusters]


def fit_assuming_finite(X):
    with sklearn.config_context(assume_finite=True):
        KMeans(2, init="random", n_init=1).fit(X)


class OverridesPrivate(LinearRegression):
    def _decision_function(self, X):
        return 2 * super()._decision_function(X)


class OverridesPublic(LinearRegression):
    def predict(self, X):
        return 2 * super().predict(X)


class Doubles(LinearModel):
    def predict(self, X):
        return 2 * super().predict(X)


class DoublesInBase(LinearRegression, Doubles):
    pass


# Each reason has a call, an argument that causes the hand-over, and the argument that it suggests.
REMEDIES = {
    Reason.POSITIVE: (lambda flag: Ridge(positive=flag).fit(X, y), True, False),
    Reason.SOLVER: (lambda name: Ridge(solver=name).fit(X, y), "lsqr", "svd"),
    Reason.PENALTY: (lambda alpha: Ridge(np.array([alpha])).fit(X, y), -0.01, 0.0),
    Reason.CALLABLE_INIT: (lambda init: KMeans(2, init=init).fit(X), first_rows, X[:2]),
    Reason.SPARSE: (lambda X: PCA(1).fit(X), sparse.csr_array(X), X),
    Reason.SPARSE_SCALING: (
        lambda X: MaxAbsScaler().partial_fit(X),
        sparse.csc_array(X),
        sparse.csr_array(X),
    ),
    Reason.SPARSE_SOLVER: (lambda n: Ridge(max_iter=n).fit(sparse.csr_array(X), y), 50, None),
    Reason.DTYPE: (linear(np.ones(2)).predict, X.astype(np.longdouble), X),
    Reason.NOT_FINITE: (fit_assuming_finite, np.r_[X, [[np.nan, 0]]], X),
    Reason.MODEL_TYPE: (lambda dtype: linear(np.ones(2, dtype)).predict(X), int, float),
    Reason.MODEL_SHAPE: (lambda bias: linear(np.ones(2), bias).predict(X), ONES, ONES[:1]),
    Reason.CENTERS_NOT_FINITE: (lambda c: kmeans(c).predict(X), np.r_[X, [[np.inf, 0]]], X),
    Reason.OVERRIDDEN: (
        lambda cls: linear(np.ones(2), cls=cls).predict(X),
        OverridesPrivate,
        OverridesPublic,
    ),
    Reason.WRAPPED: (
        lambda cls: linear(np.ones(2), cls=cls).predict(X),
        DoublesInBase,
        OverridesPublic,
    ),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("reason", REMEDIES, ids=lambda reason: reason.name)
def test_the_suggested_change_makes_the_call_native(reason):
    call, cause, remedy = REMEDIES[reason]
    with ferrolane.profile() as profile:
        call(cause)
    assert [(call.route, call.reason) for call in profile.calls] == [("sklearn", reason)]
    with natively():
        call(remedy)


@pytest.mark.parametrize(
    ("reason", "native_call"),
    [
        (Reason.SPARSE_TARGET, lambda: _linear_fit.ridge(Ridge(), X, sparse.csr_array(X))),
        (Reason.NEGATIVE_WEIGHT, lambda: _linear_fit.ridge(Ridge(), X, y, -ONES)),
        (Reason.MODEL_TYPE, lambda: _linear.predict(Ridge(), X)),
        (Reason.MODEL_SHAPE, lambda: _kmeans.predict(kmeans(np.empty((0, 2))), X)),
    ],
)
def test_the_reasons_for_calls_that_scikit_learn_refuses(reason, native_call):
    with pytest.raises(HandOver) as raised:
        native_call()
    assert raised.value.reason is reason


def test_the_manual_lists_exactly_these_reasons():
    page = (Path(__file__).parents[2] / "docs" / "compatibility.md").read_text()
    section = page.partition("## What goes to scikit-learn")[2].partition("\n## ")[0]
    assert re.findall(r"^\| `(.*?)` \|", section, re.MULTILINE) == list(Reason)
    assert [reason for reason in Reason if reason.count("; ") != 1] == []


def test_the_suggested_versions_end_at_the_newest_known():
    assert Reason.HOOK.endswith("to {}.{}".format(*_compat.NEWEST_KNOWN))
