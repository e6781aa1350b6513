"""Trees, forests and boosting, against scikit-learn's bits."""

import copy
import pickle
from functools import cache
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from models import assert_identical, natively, on_stock, outcome
from numpy.testing import assert_array_equal
from scipy import sparse
from sklearn import ensemble, tree
from sklearn.base import clone, is_classifier
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LinearRegression

import ferrolane
from ferrolane._handover import Reason

pytestmark = pytest.mark.usefixtures("installed")

FAMILIES = {
    "DecisionTree": (tree, {}),
    "ExtraTree": (tree, {}),
    "RandomForest": (ensemble, {"n_estimators": 7}),
    "ExtraTrees": (ensemble, {"n_estimators": 7, "max_depth": 4}),
    "GradientBoosting": (ensemble, {"n_estimators": 9}),
    "HistGradientBoosting": (ensemble, {"max_iter": 9}),
}
METHODS = ["predict", "predict_proba", "decision_function", "apply", "predict_log_proba"]

# Few rows walk the stored trees, and many the compact ones.
SIZES = [1, 20, 2500]


def unfitted(family, task, **params):
    module, own = FAMILIES[family]
    return getattr(module, family + task)(random_state=0, **own | params)


def rows(count, seed=0, has_nan=False):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(count, 5))
    return np.where(rng.random(X.shape) < 0.1 * has_nan, np.nan, X)


@cache
def fitted(family, classes, has_nan=False):
    X = rows(400, 1, has_nan)
    y = np.nansum(X, axis=1) + 3 * np.isnan(X[:, 0])
    if not classes:
        return unfitted(family, "Regressor").fit(X, y)
    return unfitted(family, "Classifier").fit(X, np.array([*"zebra"])[y.astype(int) % classes])


def assert_as_stock(model, X):
    for method in (name for name in METHODS if hasattr(model, name)):
        with np.errstate(divide="ignore"):
            expected = on_stock(lambda method=method: getattr(model, method)(X))
            with natively():
                assert_identical(getattr(model, method)(X), expected)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("classes", [0, 2, 5])
@pytest.mark.parametrize("size", SIZES)
def test_every_method_has_scikit_learns_bits(family, classes, size):
    assert_as_stock(fitted(family, classes), rows(size))


@pytest.mark.parametrize("family", sorted(FAMILIES.keys() - {"GradientBoosting"}))
@pytest.mark.parametrize("saw_nan", [False, True])
@pytest.mark.parametrize("size", SIZES[1:])
def test_missing_values(family, saw_nan, size):
    for classes in (0, 3):
        assert_as_stock(fitted(family, classes, saw_nan), rows(size, 2, True))


FORMS = {
    "float32": lambda X: X.astype("f4"),
    "float16": lambda X: X.astype("f2"),
    "integers": lambda X: X.astype("i8"),
    "columns": np.asfortranarray,
    "reversed": lambda X: X[::-1, ::-1],
    "frame": pd.DataFrame,
    "lists": np.ndarray.tolist,
    "csr": lambda X: sparse.csr_matrix(X.round()),
    "coo": lambda X: sparse.coo_array(X.round()),
}


@pytest.mark.parametrize("family", ["RandomForest", "GradientBoosting", "HistGradientBoosting"])
@pytest.mark.parametrize("form", FORMS)
def test_input_of_any_form(family, form):
    model = fitted(family, 2)
    for X in (FORMS[form](rows(size)) for size in (3, 900)):
        if sparse.issparse(X) and family[0] == "H":
            with pytest.raises(TypeError, match=r"[Ss]parse"):
                model.predict(X)
        else:
            assert_identical(model.predict_proba(X), on_stock(lambda X=X: model.predict_proba(X)))


@pytest.mark.parametrize("family", ["DecisionTree", "RandomForest"])
@pytest.mark.parametrize("task", ["Classifier", "Regressor"])
@pytest.mark.parametrize("columns", [[0, 1, 2], [0]])
@pytest.mark.filterwarnings("ignore")
def test_several_outputs_and_a_single_class(family, task, columns):
    X = rows(300)
    y = np.c_[np.zeros(300), X[:, 0] > 0, X[:, 1].round()][:, columns]
    model = unfitted(family, task).fit(X, y)
    for size in SIZES:
        assert_as_stock(model, rows(size, 3))


@pytest.mark.parametrize(
    ("family", "task", "params"),
    [
        ("GradientBoosting", "Regressor", {"init": "zero", "max_depth": 9}),
        ("GradientBoosting", "Regressor", {"loss": "quantile", "alpha": 0.2}),
        ("GradientBoosting", "Classifier", {"loss": "exponential", "learning_rate": 0.37}),
        ("HistGradientBoosting", "Regressor", {"loss": "poisson", "max_leaf_nodes": 200}),
        ("HistGradientBoosting", "Regressor", {"min_samples_leaf": 999}),
        ("HistGradientBoosting", "Classifier", {"early_stopping": True, "scoring": "accuracy"}),
    ],
)
def test_losses_starts_and_sizes(family, task, params):
    X, model = rows(900), unfitted(family, task, **params)
    model.fit(X, X[:, 0] > X[:, 1] if is_classifier(model) else np.exp(X[:, 0]))
    assert_as_stock(model, X)
    assert_as_stock(model, X[:2])


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("size", SIZES)
def test_categories_known_unknown_and_missing(family, size, rng):
    if "categorical_features" not in (model := unfitted(family, "Regressor")).get_params():
        pytest.skip("this scikit-learn has no categories for these trees")

    def frame(count, kinds):
        codes = rng.integers(-1, kinds, count)
        names = pd.Categorical.from_codes(codes, [f"k{kind}" for kind in range(kinds)])
        return pd.DataFrame({"x": rng.normal(size=count), "kind": names}), codes % 3

    X, y = frame(3000, 40)
    model.set_params(categorical_features="from_dtype").fit(X, y + X.x)
    X = frame(size, 45)[0]
    with ferrolane.profile() as profile:
        assert_identical(model.predict(X), on_stock(lambda: model.predict(X)))
    assert profile.calls[-1].route != "sklearn"


def column(*values):
    return np.array(values, float)[:, None]


@pytest.mark.parametrize("repeats", [1, 200])
def test_values_beside_a_threshold(repeats):
    def predicted(model, x, y, *given):
        return model.fit(column(*x), y).predict(column(*given * repeats))[: len(given)].tolist()

    model, large = tree.DecisionTreeClassifier(), (2**24 + 2, 2**24 + 4)
    assert predicted(model, (1, 2), [0, 1], 1.5, 1.5 + 1e-9, 1.5 + 2e-7) == [0, 0, 1]
    assert predicted(model, large, [0, 1], *large) == [0, 1]
    assert predicted(model, (0, 1, np.nan), [0, 1, 0], np.nan) == [0]
    assert predicted(model, (0, 1, np.nan), [0, 1, 1], np.nan) == [1]
    model = ensemble.GradientBoostingRegressor(n_estimators=1, init="zero")
    assert predicted(model, (0, 1), [10, 30], 0, 1) == [1, 3]
    model = ensemble.HistGradientBoostingRegressor(max_iter=1, min_samples_leaf=1)
    assert predicted(model, (0, 1), [10, 30], 0, 0.5, 0.5 + 1e-12, np.inf) == [19, 19, 21, 21]
    assert predicted(model, (0, np.nan), [10, 30], -np.inf, np.inf, np.nan) == [19, 19, 21]
    assert predicted(model, (0, np.nan), [10, 30], 1e308, np.nan) == [19, 21]


def test_at_a_score_of_zero_the_two_boosters_differ():
    X, y = column(0, 0), [0, 1]
    assert ensemble.GradientBoostingClassifier().fit(X, y).predict(X).tolist() == [1, 1]
    assert ensemble.HistGradientBoostingClassifier().fit(X, y).predict(X).tolist() == [0, 0]


def test_a_very_deep_and_very_wide_tree():
    X = np.eye(1500, dtype="f4")
    model = tree.DecisionTreeRegressor().fit(X, 1.05 ** np.arange(1500) % 1e30)
    assert model.get_depth() > 100
    assert_as_stock(model, X)


@pytest.mark.parametrize("family", ["DecisionTree", "HistGradientBoosting"])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.filterwarnings("ignore:overflow")
def test_rows_that_are_wider_than_their_walks(family, dtype, rng):
    X = rng.normal(size=(600, 300)).astype(dtype)
    model = unfitted(family, "Regressor", max_depth=3).fit(X[:90], X[:90, 7])
    assert_as_stock(model, X)

    def predicted():
        return model.predict(X).tolist()

    for value in (np.nan, np.inf, 1e39):
        X[400:, 7] = value
        assert outcome(predicted)[0] == on_stock(lambda: outcome(predicted))[0]


@pytest.mark.parametrize("repeats", [1, 200])
def test_large_integers_are_rounded_once(repeats):
    model = tree.DecisionTreeClassifier().fit([[2**60], [2**60 + 2**37]], [0, 1])
    assert model.predict(np.full((repeats, 1), 2**60 + 2**36 + 1)).all()


def test_a_wrapper_on_the_members_class_is_not_skipped():
    cls, forest = tree.DecisionTreeClassifier, fitted("RandomForest", 2)
    with mock.patch.object(cls, "predict_proba", autospec=True, wraps=cls.predict_proba) as wrapper:
        wrapper.return_value = np.ones((1, 2))
        assert forest.predict_proba(rows(1)).tolist() == [[1, 1]]
    assert wrapper.call_count == len(forest.estimators_)


@pytest.mark.parametrize("size", SIZES)
def test_pruning_edits_and_warm_starts_count_at_once(size):
    X, model = rows(size), copy.deepcopy(fitted("RandomForest", 0))
    model.predict(X)
    model.estimators_[0].tree_.children_left[1] = -1
    model.estimators_[1].tree_.value[:] *= 2
    model.estimators_[2].tree_.threshold[0] = np.nan
    del model.estimators_[-1]
    assert_as_stock(model, X)
    model.set_params(warm_start=True, n_estimators=9).fit(rows(50), np.arange(50))
    assert_as_stock(pickle.loads(pickle.dumps(model)), X)
    model = copy.deepcopy(fitted("GradientBoosting", 2))
    model.predict(X)
    model.learning_rate, model.estimators_ = 0.5, model.estimators_[:4]
    model.init_.class_prior_[:] = 0.1, 0.9
    assert_as_stock(model, X)


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize(
    ("field", "value", "words"),
    [
        ("children_left", 10**6, "child is out of range"),
        ("children_left", -7, "child is out of range"),
        ("children_left", 0, "cycle"),
        ("feature", 5, "feature is out of range"),
        ("feature", -2, "feature is out of range"),
    ],
)
def test_a_damaged_tree_is_an_error(field, value, words, size):
    model = copy.deepcopy(fitted("RandomForest", 2))
    damaged = model.estimators_[3].tree_
    damaged.threshold[0], getattr(damaged, field)[0] = np.inf, value
    with pytest.raises(ValueError, match=f"tree 3 is damaged.*{words}"):
        model.predict(rows(size))


@pytest.mark.parametrize("family", ["RandomForest", "HistGradientBoosting"])
def test_random_damage_never_crashes_or_hangs(family, rng):
    outcomes = set()
    for _ in range(60):
        model = copy.deepcopy(fitted(family, 0))
        member = model._predictors[0][0] if family[0] == "H" else model.estimators_[0].tree_
        data = (member.nodes if family[0] == "H" else member.__getstate__()["nodes"]).view("u1")
        data[rng.integers(0, min(len(data), 900), 9)] = rng.integers(0, 3, 9) ** 5
        try:
            outcomes.add(len(model.predict(rows(rng.choice([5, 2500])))) > 0)
        except ValueError as error:
            outcomes.add(str(error)[:17])
    assert outcomes == {True, "tree 0 is damaged"}


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("size", SIZES[1:])
@pytest.mark.filterwarnings("ignore:overflow")
def test_bad_input_gets_scikit_learns_error(family, size):
    def result(X):
        try:
            return fitted(family, 2).predict(X).tolist()
        except ValueError as error:
            return str(error)

    X = rows(size)
    for bad in [X[:, :4], X[0], X[:0], *(X * [1, 1, x, 1, 1] for x in (np.nan, np.inf, 1e39))]:
        assert result(bad) == on_stock(lambda bad=bad: result(bad))
    with pytest.raises(NotFittedError):
        clone(fitted(family, 2)).predict(X)


def test_unchecked_input_and_meta_estimators():
    X, model = rows(200, 4, True).astype("f4"), fitted("DecisionTree", 3)
    X[0, 0] = np.inf
    with natively():
        assert_array_equal(model.predict(X, False), on_stock(lambda: model.predict(X, False)))
    X, y = rows(200), np.arange(200) % 3
    for meta in (ensemble.AdaBoostClassifier(), ensemble.BaggingClassifier()):
        meta.set_params(random_state=0, n_estimators=3)
        expected = on_stock(lambda meta=meta: meta.fit(X, y).predict_proba(X))
        assert_identical(meta.fit(X, y).predict_proba(X), expected)


def test_a_shallow_tree_is_handed_wide_rows_that_it_would_have_to_gather():
    X = np.random.default_rng(0).random((2000, 100), "f4")
    stump = tree.DecisionTreeRegressor(max_depth=1).fit(X, X[:, 0])
    with ferrolane.profile() as profile:
        assert_array_equal(stump.predict(np.asfortranarray(X)), stump.predict(X))
    assert [call.reason == Reason.NOT_ROW_MAJOR for call in profile.calls] == [True, False]


def test_what_is_handed_over():
    class Own(tree.DecisionTreeRegressor):
        def predict(self, X, check_input=True):
            return np.ones(len(X))

    X, forest = rows(50), copy.deepcopy(fitted("RandomForest", 0))
    forest.estimators_[1] = Own().fit(X, X[:, 0])
    boosted = unfitted("GradientBoosting", "Regressor", init=LinearRegression()).fit(X, X[:, 0])
    for model, reason in ((forest, Reason.TREES), (boosted, Reason.BOOSTING_INIT)):
        with ferrolane.profile() as profile:
            model.predict(X)
        assert (profile.calls[-1].route, profile.calls[-1].reason) == ("sklearn", reason)
