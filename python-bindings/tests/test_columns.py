"""ColumnTransformer and the encoders, against scikit-learn."""

import numpy as np
import pandas as pd
import pytest
from models import assert_identical, import_polars, natively, on_stock, outcome
from scipy import sparse
from sklearn.compose import ColumnTransformer, make_column_selector, make_column_transformer
from sklearn.ensemble import RandomForestClassifier
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import (
    FunctionTransformer,
    MinMaxScaler,
    OneHotEncoder,
    OrdinalEncoder,
    StandardScaler,
)

pytestmark = pytest.mark.usefixtures("installed")


def table(count, seed=0):
    rng = np.random.default_rng(seed)
    columns = {
        "size": np.where(rng.random(count) < 0.2, np.nan, rng.normal(size=count)),
        "count": rng.integers(0, 4, count),
        "town": rng.choice(np.array(["Oslo", "Lima", "Pune", np.nan], object), count),
        "kind": pd.Categorical(rng.choice([*"abcdefghij"], count)),
        "flag": rng.random(count) < 0.5,
        "when": pd.to_datetime(rng.integers(0, 10**9, count), unit="s"),
    }
    return pd.DataFrame(columns)


def in_polars(frame):
    polars = import_polars()
    columns = {name: frame[name].tolist() for name in frame}
    columns["town"] = [each if isinstance(each, str) else None for each in columns["town"]]
    return polars.DataFrame(columns, schema_overrides={"town": polars.String})


ENCODERS = [
    lambda: OneHotEncoder(),
    lambda: OneHotEncoder(handle_unknown="ignore", sparse_output=False, dtype=np.int8),
    lambda: OneHotEncoder(drop="first"),
    lambda: OneHotEncoder(drop="if_binary", dtype=np.float32),
    lambda: OrdinalEncoder(),
    lambda: OrdinalEncoder(encoded_missing_value=-2, dtype=int),
    lambda: OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=np.nan),
]
NAMES = ["town", "kind", "count", "flag"]


@pytest.mark.parametrize("encoder", ENCODERS)
@pytest.mark.parametrize("convert", [lambda X: X, lambda X: X.to_numpy(), lambda X: X[["count"]]])
@pytest.mark.parametrize("size", [1, 50, 3000])
def test_an_encoder_alone(encoder, convert, size):
    model = encoder().fit(convert(table(300)[NAMES]))
    X = convert(table(size, 1)[NAMES])
    expected = on_stock(lambda: model.transform(X))
    if isinstance(X, np.ndarray):
        assert_identical(model.transform(X), expected)
    else:
        with natively():
            assert_identical(model.transform(X), expected)


ODD = ["Rome", "", None, np.nan, pd.NA, 1, 1.0, 2.5, True, np.inf, "1", b"Oslo", 2**70]


@pytest.mark.parametrize("encoder", [*ENCODERS, lambda: OneHotEncoder(max_categories=2)])
@pytest.mark.parametrize("name", ["town", "kind", "count", "size", "flag"])
@pytest.mark.parametrize("dtype", [None, object])
def test_odd_values_give_scikit_learns_results_errors_and_warnings(encoder, name, dtype):
    model = encoder().fit(table(300)[[name]].round())

    def result(X):
        found = model.transform(X)
        return str(found.toarray() if sparse.issparse(found) else found)

    for value in ODD:
        X = pd.DataFrame({name: pd.Series([value], dtype=dtype)})
        assert outcome(lambda X=X: result(X)) == on_stock(lambda X=X: outcome(lambda: result(X)))


@pytest.mark.parametrize("encoder", ENCODERS)
@pytest.mark.parametrize("name", ["town", "kind", "count", "size", "flag"])
@pytest.mark.parametrize("dtype", [None, object, "category", "string"])
@pytest.mark.sampled(3)
def test_an_odd_value_in_a_long_frame_gives_what_scikit_learn_does(encoder, name, dtype):
    usual = table(1500)[[name]].round()
    # scikit-learn cannot sort pandas' NA among strings.
    usual = usual.dropna() if dtype == "string" else usual
    model = encoder().fit(usual if dtype is None else usual.astype(dtype))

    def result(X):
        found = model.transform(X)
        return (found.toarray() if sparse.issparse(found) else found).tobytes()

    for value in ODD:
        X = pd.DataFrame({name: pd.Series([*usual[name], value], dtype=dtype)})
        assert outcome(lambda X=X: result(X)) == on_stock(lambda X=X: outcome(lambda: result(X)))


FRONTS = {
    "sparse": lambda: make_column_transformer(
        (make_pipeline(SimpleImputer(), StandardScaler()), ["size", "count"]),
        (OneHotEncoder(handle_unknown="ignore"), ["town", "kind"]),
        sparse_threshold=1,
    ),
    "dense": lambda: make_column_transformer(
        (OneHotEncoder(), ["kind", "flag"]),
        (make_pipeline(SimpleImputer(strategy="median"), MinMaxScaler()), [0]),
        ("drop", ["when"]),
        (OrdinalEncoder(encoded_missing_value=-1), ["town"]),
        (StandardScaler(), []),
        remainder="passthrough",
        sparse_threshold=0,
    ),
    "names": lambda: make_column_transformer(
        (make_pipeline(SimpleImputer(strategy="most_frequent"), OneHotEncoder()), ["kind"]),
        (StandardScaler(), slice(1, 2)),
    ),
}


@pytest.mark.parametrize("front", FRONTS)
@pytest.mark.parametrize("convert", [lambda X: X, in_polars])
@pytest.mark.parametrize("size", [1, 60])
@pytest.mark.parametrize("last", [LogisticRegression, RandomForestClassifier])
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_tabular_pipeline(front, convert, size, last):
    train, X = table(300), convert(table(size, 1))
    pipeline = make_pipeline(FRONTS[front](), last()).fit(convert(train), train["count"] > 1)
    expected = on_stock(lambda: (pipeline[0].transform(X), pipeline.predict_proba(X)))
    with natively():
        assert_identical(pipeline[0].transform(X), expected[0])
        np.testing.assert_allclose(pipeline.predict_proba(X), expected[1], 1e-12, 1e-12)


@pytest.mark.parametrize("front", FRONTS)
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_names_are_checked_and_may_come_in_any_order(front):
    model, X = FRONTS[front]().fit(table(300)), table(2, 1)

    def result(X):
        found = model.transform(X)
        return str(found.toarray() if sparse.issparse(found) else found)

    given = [X.iloc[:, ::-1], X.assign(more=1), X.drop(columns="when"), X.drop(columns="kind")]
    given += [X.to_numpy(), X.set_axis(range(6), axis=1), X[:0], X.assign(size=np.inf)]
    given += [X.assign(count="x"), X.astype({"count": "Int64"}), pd.concat([X, X.kind], axis=1)]
    for each in given:
        assert outcome(lambda X=each: result(X)) == on_stock(
            lambda X=each: outcome(lambda: result(X))
        )


@pytest.mark.parametrize(
    "model",
    [
        make_column_transformer((FunctionTransformer(np.exp), ["count"])),
        make_column_transformer((StandardScaler(), make_column_selector(dtype_include="number"))),
        make_column_transformer((StandardScaler(), ["size"])).set_output(transform="pandas"),
        make_column_transformer(("passthrough", ["town", "count"])),
        ColumnTransformer([("s", StandardScaler(), ["size"])], transformer_weights={"s": 3}),
    ],
)
@pytest.mark.parametrize("size", [2, 1001])
def test_other_options_give_scikit_learns_results(model, size):
    model, X = model.fit(table(300)), table(size, 1)
    found, expected = model.transform(X), on_stock(lambda: model.transform(X))
    assert type(found) is type(expected)
    pd.testing.assert_frame_equal(pd.DataFrame(found), pd.DataFrame(expected), check_exact=True)


def test_an_edit_of_the_categories_counts_at_once():
    model = OrdinalEncoder().fit([["a"], ["b"]])
    assert model.transform([["b"]]) == 1
    model.categories_[0][:] = "b", "c"
    with natively():
        assert model.transform([["b"]]) == 0


NUMBERED = pd.DataFrame({name: pd.Categorical([1, 2]) for name in "ab"})


@pytest.mark.parametrize(
    ("model", "fitted", "given"),
    [
        (make_column_transformer(("passthrough", ["a", "b"])), NUMBERED, NUMBERED),
        (OrdinalEncoder(), np.array([[1], [2]], object), np.array([[1]])),
        (OrdinalEncoder(), np.arange(5000)[:, None], np.array([[4321]])),
        (ENCODERS[1](), np.array([[2.0**53]]), np.array([[2**53 + 1]])),
    ],
)
def test_numbers_as_categories(model, fitted, given):
    def result():
        return repr(model.fit(fitted).transform(given))

    assert outcome(result) == on_stock(lambda: outcome(result))
