"""LogisticRegression, Lasso and ElasticNet on dask collections, against scikit-learn."""

import numpy as np
import pandas as pd
import pytest
from models import assert_same_attributes
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import linear_model

da = pytest.importorskip("dask.array")
dd = pytest.importorskip("dask.dataframe")
ours = pytest.importorskip("ferrolane.dask")

UNEVEN = (0, 1, 150, 0, 49, 100)

pytestmark = pytest.mark.usefixtures("dask_on_one_thread")


def spread(X, convert=np.asarray):
    return da.from_array(X, chunks=(UNEVEN, -1)).map_blocks(convert, meta=X[:0, :0])


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize(("classes", "class_weight"), [(2, None), (2, {"a": 3}), (4, "balanced")])
def test_logistic_regression(classes, class_weight, convert, rng):
    X, weights = rng.normal(size=(300, 5)), rng.random(300) * (np.arange(300) > 0)
    y = np.array([*"zabc"])[(X[:, :classes] + rng.normal(size=(300, classes))).argmax(1)]
    blocks, labels = spread(X, convert), da.from_array(y, chunks=77)
    model = ours.LogisticRegression(class_weight=class_weight).fit(blocks, labels, weights)
    stock = linear_model.LogisticRegression(class_weight=class_weight).fit(X, y, weights)
    assert_same_attributes(model, stock, 1e-7)
    assert_array_equal(model.predict(blocks).compute(), stock.predict(X))
    for method in ("decision_function", "predict_proba", "predict_log_proba"):
        expected = getattr(stock, method)(X)
        assert_allclose(getattr(model, method)(blocks).compute(), expected, atol=1e-6)
        assert_allclose(getattr(model, method)(X), expected, atol=1e-6)
    y[:9] = "?"
    assert model.score(blocks, y, weights) == pytest.approx(stock.score(X, y, weights))
    assert model.score(X, y) == stock.score(X, y)


def test_a_frame_with_a_column_of_names(rng):
    frame = pd.DataFrame(rng.normal(size=(200, 2)), columns=["p", "q"])
    frame["kind"] = np.where(frame.p > rng.normal(size=200), "yes", "no")
    parts = dd.from_pandas(frame, 3)
    model = ours.LogisticRegression().fit(parts[["p", "q"]], parts.kind)
    stock = linear_model.LogisticRegression().fit(frame[["p", "q"]], frame.kind)
    assert_same_attributes(model, stock, 1e-7)
    assert_array_equal(model.predict(parts[["p", "q"]]).compute(), stock.predict(frame[["p", "q"]]))


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("name", ["Lasso", "ElasticNet"])
@pytest.mark.parametrize(("y_row", "fit_intercept"), [((), True), ((2,), True), ((), False)])
def test_coordinate_descent(name, y_row, fit_intercept, convert, rng):
    X, weights = rng.normal(1, size=(300, 8)), rng.random(300) * (np.arange(300) > 0)
    y, params = X @ rng.normal(size=(8, *y_row)), {"alpha": 0.3, "fit_intercept": fit_intercept}
    model = getattr(ours, name)(**params).fit(spread(X, convert), y, weights)
    stock = getattr(linear_model, name)(**params).fit(X, y, weights)
    assert_same_attributes(model, stock, 1e-9)
    assert model.score(spread(X), y) == pytest.approx(stock.score(X, y))


@pytest.mark.parametrize(
    ("model", "y", "words"),
    [
        (lambda: ours.LogisticRegression(), np.zeros(300), "only one class"),
        (lambda: ours.LogisticRegression(), np.arange(300) / 7, "Unknown label type"),
        (lambda: ours.LogisticRegression(), np.arange(299) % 2, "300 rows, but y has 299"),
        (lambda: ours.LogisticRegression(solver="saga"), np.arange(300) % 2, "not L-BFGS"),
        (lambda: ours.Lasso(0), np.zeros(300), "penalty is 0"),
    ],
)
def test_what_cannot_be_fitted_gets_a_clear_error(model, y, words, rng):
    model = model()
    with pytest.raises(ValueError, match=words):
        model.fit(spread(rng.normal(size=(300, 2))), y)
    assert not hasattr(model, "n_features_in_")
