"""LogisticRegression and its search, against scikit-learn and a float64 objective."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from joblib import parallel_config
from models import assert_same_attributes, natively, outcome
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, special
from sklearn import linear_model
from sklearn.datasets import load_breast_cancer, load_wine, make_classification
from sklearn.exceptions import ConvergenceWarning
from sparse_forms import FORMS as SPARSE_FORMS
from threadpoolctl import threadpool_info, threadpool_limits

import ferrolane
from ferrolane._compat import VERSION
from ferrolane._estimators.logistic import Problem
from ferrolane._ferrolane import with_logistic_loss

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")

FORMS = {
    "array": np.asarray,
    "columns": np.asfortranarray,
    "pandas": lambda X: pd.DataFrame(X).add_prefix("x"),
    "polars": lambda X: pytest.importorskip("polars").DataFrame(X),
    "lists": np.ndarray.tolist,
    "integers": lambda X: X.astype("i2"),
    "csr": sparse.csr_matrix,
    "csc": sparse.csc_array,
}


def data(classes, rows=400, features=9):
    options = {"n_informative": 6, "n_classes": classes, "random_state": 0}
    X, y = make_classification(rows, features, **options)
    return X.round() / 2, y


def both(X, y, weights=None, name="LogisticRegression", **params):
    with natively():
        ours = getattr(ferrolane, name)(**params).fit(X, y, weights)
    return ours, getattr(linear_model, name)(**params).fit(X, y, weights)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("classes", [2, 5])
def test_a_fit_takes_scikit_learns_steps(form, classes):
    X, y = data(classes)
    assert_same_attributes(*both(FORMS[form](X), y), 1e-6)


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("class_weight", [None, "balanced", {1: 4.0}])
@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("params", [{"C": 0.05}, {"C": np.inf, "fit_intercept": False}])
def test_weights_and_penalties(classes, class_weight, is_weighted, params, rng):
    X, y = data(classes)
    weights = rng.integers(0, 4, len(y)) / 2 if is_weighted else None
    given = None if weights is None else weights.copy()
    assert_same_attributes(*both(X, y, given, class_weight=class_weight, **params), 1e-6)
    assert_array_equal(given, weights)


@pytest.mark.parametrize(
    "convert",
    [
        lambda y: y > 0,
        lambda y: 7 - 5 * y,
        lambda y: (9 * y).astype("u1"),
        lambda y: y.astype("f4"),
        lambda y: np.array(["z", "é", "a"])[y],
        lambda y: pd.Series(np.array(["z", "b", "a"], object)[y]),
        lambda y: pd.Series(y).map({0: "z", 1: "b", 2: "a"}).astype("category"),
        lambda y: pd.Series(y, dtype="Int64"),
        lambda y: pytest.importorskip("polars").Series(y).cast(str),
        lambda y: y.tolist(),
    ],
)
def test_labels_of_any_kind(convert):
    X, y = data(3)
    ours, stock = both(X, convert(y))
    assert_same_attributes(ours, stock, 1e-6)
    assert_array_equal(ours.predict(X), stock.predict(X), strict=True)


@pytest.mark.parametrize("form", SPARSE_FORMS)
def test_any_sparse_form_gives_the_dense_fit(form):
    X, y = data(3)
    dense = ferrolane.LogisticRegression().fit(X * 2, y)
    model = ferrolane.LogisticRegression().fit(SPARSE_FORMS[form](X * 2), y)
    assert_allclose(model.coef_, dense.coef_, atol=5e-3)


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("classes", [2, 4])
def test_float32_has_scikit_learns_types(convert, classes):
    X, y = data(classes)
    ours, stock = both(convert(X.astype("f4")), y)
    ours.n_iter_[:] = stock.n_iter_
    assert_same_attributes(ours, stock, 5e-3)


@pytest.mark.parametrize("load", [load_breast_cancer, load_wine])
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_on_unscaled_data_the_loss_is_as_low(load):
    X, y = load(return_X_y=True)

    def objective(model):
        scores = X @ model.coef_.T + model.intercept_
        scores = scores * [0, 1] if len(model.coef_) == 1 else scores
        return (model.coef_**2).sum() / 2 - special.log_softmax(scores, 1)[range(len(y)), y].sum()

    assert_allclose(*map(objective, both(X, y, max_iter=20_000, tol=1e-5)), rtol=1e-3)


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("fit_intercept", [False, True])
def test_a_warm_start_goes_on_and_a_stopped_fit_warns_as_stock(classes, fit_intercept):
    (X, y), models, messages = data(classes), [], []
    for module in (ferrolane, linear_model):
        model = module.LogisticRegression(warm_start=True, max_iter=3, fit_intercept=fit_intercept)
        with pytest.warns(ConvergenceWarning) as caught:
            models.append(model.fit(X, y).fit(X[::2], y[::2]))
        messages.append([str(each.message) for each in caught.list if "lbfgs" in str(each)])
    assert_same_attributes(*models, 1e-9)
    assert messages[0] == messages[1]


CHANGING = [
    {"penalty": None, "C": 3},
    {"penalty": "l2"},
    {"penalty": "l1"},
    {"l1_ratio": 0.5, "solver": "lbfgs"},
    {"l1_ratio": None},
    {"n_jobs": 1},
    {"dual": True},
    {"C": 2, "alpha": 3},
    {"alpha": 0},
    {"alpha": 30},
    {"intercept_scaling": 2},
    {"multi_class": "multinomial"},
    {"multi_class": "ovr"},
    {"solver": "newton-cg"},
    {"C": -1},
    {"class_weight": {5: 1}},
    {"max_iter": 0},
]


@pytest.mark.parametrize("params", CHANGING, ids=str)
@pytest.mark.parametrize("classes", [2, 3])
def test_each_versions_parameters_act_warn_and_fail_as_in_stock(params, classes):
    if params.keys() - linear_model.LogisticRegression().get_params().keys():
        pytest.skip(f"scikit-learn {VERSION} lacks the parameter")
    X, y = data(classes)
    (ours, warned), (stock, expected) = (
        outcome(lambda module=module: module.LogisticRegression(**params).fit(X, y))
        for module in (ferrolane, linear_model)
    )
    assert warned == expected
    if isinstance(stock, tuple):
        assert ours == stock
    else:
        assert_same_attributes(ours, stock, 1e-6)
        assert_allclose(ours.predict_proba(X), stock.predict_proba(X), atol=1e-5)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda X, y: (np.where(X > 1, np.nan, X), y),
        lambda X, y: (sparse.csr_array(np.where(X > 1, np.inf, X)), y),
        lambda X, y: (X, None),
        lambda X, y: (X, y[1:]),
        lambda X, y: (X, 0 * y),
        lambda X, y: (X, y + 0.5),
        lambda X, y: (X, np.where(y, np.nan, 0)),
        lambda X, y: (X, np.c_[y, y]),
        lambda X, y: (X, y.astype(object)),
        lambda X, y: (X, np.where(y, "a", None)),
        lambda X, y: (X, y, y[1:]),
    ],
)
def test_bad_input_gets_scikit_learns_error_and_changes_nothing(spoil):
    X, y = data(2)
    ours, stock = both(X, y)
    before = dict(vars(ours))
    found, expected = (outcome(lambda m=m: m.fit(*spoil(X, y)))[0] for m in (ours, stock))
    assert isinstance(expected, tuple)
    assert found == expected
    assert ours.coef_ is before["coef_"]


def test_a_column_of_labels_and_too_many_classes_warn_as_in_stock():
    X, y = data(2, 30)
    for labels in (y[:, None], np.arange(30)):
        ours, stock = (
            outcome(lambda m=m, y=labels: m.LogisticRegression().fit(X, y))[1]
            for m in (ferrolane, linear_model)
        )
        assert set(ours) == set(stock)


def test_fits_that_overlap_leave_blas_its_threads():
    X, y = data(3)
    with threadpool_limits(2, "blas"), ThreadPoolExecutor(4) as pool:
        before = threadpool_info()
        models = pool.map(lambda _: ferrolane.LogisticRegression().fit(X, y), range(24))
        assert len({model.coef_.tobytes() for model in models}) == 1
        assert threadpool_info() == before


def test_the_loss_cannot_be_called_after_its_fit_or_on_another_thread():
    problem = Problem(np.ones((2, 1)), np.uint32([0, 1]), None, 2, True)
    kept, (value, _) = with_logistic_loss(problem, lambda f: (f, f(np.zeros(2))), True, None)
    assert value == pytest.approx(2 * np.log(2))
    with pytest.raises(RuntimeError, match="ended"):
        kept(np.zeros(2))
    with ThreadPoolExecutor(1) as pool, pytest.raises(RuntimeError, match="another thread"):
        with_logistic_loss(problem, lambda f: pool.submit(f, np.zeros(2)).result(), True, None)
    with pytest.raises(ValueError, match="3 parameters, but 2"):
        with_logistic_loss(problem, lambda f: f(np.zeros(3)), True, None)


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_matrix])
def test_the_search_has_native_passes_and_stocks_results(classes, convert, monkeypatch):
    X, y = data(classes)
    params = {"cv": 3, "class_weight": "balanced"}
    stock = linear_model.LogisticRegressionCV(**params).fit(convert(X), y)
    monkeypatch.delattr(linear_model._linear_loss.LinearModelLoss, "weight_intercept_raw")
    with natively():
        ours = ferrolane.LogisticRegressionCV(**params).fit(convert(X), y)
        assert_allclose(ours.predict_proba(X), stock.predict_proba(X), atol=1e-6)
    assert_allclose(ours.coef_, stock.coef_, atol=1e-6)
    assert_array_equal(ours.n_iter_, stock.n_iter_)


@pytest.mark.long
def test_the_search_runs_in_other_processes():
    X, y = data(2)
    ours, stock = both(X, y, name="LogisticRegressionCV", cv=2, n_jobs=2)
    assert_allclose(ours.coef_, stock.coef_, atol=1e-6)


def test_a_search_in_other_threads_does_not_report_an_earlier_route():
    X, y = data(2)
    with ferrolane.profile() as profile, parallel_config(backend="threading"):
        ferrolane.LogisticRegression().fit(X, y)
        ferrolane.LogisticRegressionCV(cv=2, n_jobs=2, refit=False).fit(X, y)
    search = profile.calls[-1]
    assert search.method == "LogisticRegressionCV.fit"
    assert search.reason == "the work ran in joblib's workers"
