"""Dask collections whose blocks have other types, columns or lengths than they declare."""

import numpy as np
import pytest
from dask_cases import (
    NAMES,
    array_declaring,
    assert_same_fit,
    clustered_rows,
    linear_targets,
    pair,
    spread,
)
from numpy.testing import assert_allclose

import ferrolane

dd = pytest.importorskip("dask.dataframe")
pd = pytest.importorskip("pandas")

pytestmark = pytest.mark.usefixtures("dask_on_one_thread")


@pytest.fixture
def X(rng):
    return clustered_rows(rng)


@pytest.fixture
def y(rng, X):
    return linear_targets(rng, X)


def frame_of(partitions, meta):
    return dd.from_map(lambda i: partitions[i], range(len(partitions)), meta=meta.iloc[:0])


def declaring(dtype, blocks, kind):
    """A collection of these blocks that declares `dtype`, and the blocks joined in memory."""
    if kind == "array":
        return array_declaring(dtype, blocks), np.concatenate(blocks)
    parts = [pd.Series(b) if b.ndim == 1 else pd.DataFrame(b).add_prefix("x") for b in blocks]
    return frame_of(parts, parts[0][:0].astype(dtype)), pd.concat(parts)


def test_floats_in_a_frame_that_declares_integers():
    X = dd.from_pandas(pd.DataFrame({"a": range(4)}), 2).clip(0.5, 2.5)
    assert_allclose(ferrolane.dask.LinearRegression().fit(X, 2 * X.compute().a).coef_, [2])


@pytest.mark.parametrize(
    ("declared", "real"),
    [
        ("i8", "f8 f8"),
        ("?", "f8 f8"),
        ("f4", "f8 f8"),
        ("f8", "f4 f4"),
        ("i8", "i8 f8"),
        ("f4", "f4 f8"),
        ("i2", "i2 f4"),
        ("u1", "i8 O"),
    ],
)
@pytest.mark.parametrize("kind", ["array", "frame"])
@pytest.mark.parametrize("name", NAMES)
def test_blocks_keep_their_own_types(name, kind, declared, real, X, y):
    def lazy_and_whole(values):
        halves = zip(np.split(values, 2), real.split(), strict=True)
        return declaring(declared, [half.astype(dtype) for half, dtype in halves], kind)

    lazy, whole = zip(*map(lazy_and_whole, (10 * X, y, 1 + abs(y))), strict=True)
    (ours, theirs), tolerance = pair(name), 1e-4 if real.endswith("f4") else 1e-9
    assert_same_fit(ours.fit(*lazy), theirs.fit(*whole), tolerance)
    assert ours.score(*lazy) == pytest.approx(theirs.score(*whole), rel=tolerance)
    for method in ["predict", "transform"] if name == "KMeans" else ["predict"]:
        found = getattr(ours, method)(lazy[0]).compute()
        assert_allclose(found, getattr(theirs, method)(whole[0]), tolerance, tolerance)


def test_a_float32_model_predicts_float64_blocks_in_float64(X, y):
    model = ferrolane.dask.Ridge().fit(X.astype("f4"), y)
    found = model.predict(array_declaring("f4", np.split(X, 2))).compute()
    assert found.dtype == np.float64
    assert_allclose(found, model.predict(X), atol=1e-12)


@pytest.mark.parametrize("name", NAMES)
def test_missing_values_are_found_where_integers_are_declared(name, X, y):
    model, X = pair(name)[0].fit(X, y), array_declaring(int, [X[1:], np.nan * X[:1]])
    for use in (model.fit, model.score, lambda X, _: model.predict(X).compute()):
        with pytest.raises(ValueError, match="X contains NaN"):
            use(X, y)


OTHER_COLUMNS = {
    "one reordered": lambda f: [f[:300], f[300:][list("badc")]],
    "all reordered": lambda f: [f[:300][list("badc")], f[300:][list("badc")]],
    "renamed": lambda f: [f[:300], f[300:].rename(columns={"a": "e"})],
    "missing": lambda f: [f[:300], f[300:][list("abc")]],
}


@pytest.mark.parametrize("case", OTHER_COLUMNS)
@pytest.mark.parametrize("name", NAMES)
def test_partitions_with_other_columns_are_refused(name, case, X):
    frame = pd.DataFrame(X, columns=list("abcd"))
    model, parts = pair(name)[0].fit(frame, X), frame_of(OTHER_COLUMNS[case](frame), frame)
    uses = [model.fit, model.score, lambda X, _: model.predict(X).compute()]
    if name == "KMeans":
        uses.append(lambda X, _: model.transform(X).compute())
    for use in uses:
        with pytest.raises(ValueError, match=r"partition of X has the columns .* declares \['a'"):
            use(parts, X)
    for use in [] if name == "KMeans" else [model.fit, model.score]:
        with pytest.raises(ValueError, match="partition of y has the columns"):
            use(dd.from_pandas(frame, 2), parts)


def test_reordered_partitions_fit_once_they_are_put_in_order(X):
    frame, columns = pd.DataFrame(X, columns=list("abcd")), list("abcd")
    parts = frame_of(OTHER_COLUMNS["one reordered"](frame), frame)
    parts = parts.map_partitions(lambda part: part[columns])
    model = ferrolane.dask.LinearRegression().fit(parts, 3 * frame.a)
    assert_allclose(model.coef_, [3, 0, 0, 0], atol=1e-12)
    assert_allclose(model.predict(parts).compute(), 3 * frame.a)


@pytest.mark.parametrize("name", NAMES)
def test_an_empty_partition_may_have_any_columns(name, X, y):
    frame, (ours, theirs) = pd.DataFrame(X.astype("f4"), columns=list("abcd")), pair(name)
    parts = frame_of([pd.DataFrame(), frame, frame[:0][["d", "a"]].astype(str)], frame)
    assert_same_fit(ours.fit(parts, y), theirs.fit(frame, y), 1e-4)
    assert_allclose(ours.predict(parts).compute(), theirs.predict(frame), atol=1e-4)


def test_blocks_of_another_shape_are_refused(X, y):
    model = ferrolane.dask.Ridge().fit(X, y)
    narrow = spread(X, 300).map_blocks(lambda block: block[:, :2], meta=X[:0])
    wide = spread(abs(y), 300).map_blocks(lambda block: np.c_[block, block], meta=y[:0])
    long = array_declaring(float, [y[:310], y[310:]], [300, 300])
    hidden = array_declaring(float, [y[:10], y], [0, 600])
    for use in (model.fit, model.score):
        for message, given in {
            r"block of X has the shape \(300, 2\)": (narrow, y),
            r"block of y has the shape \(300, 2\)": (spread(X), wide),
            r"block of sample_weight has the shape \(300, 2\)": (spread(X), y, wide),
            "block of y has (310|290) rows, but 300": (spread(X, 200), long),
            "block of X has 300 rows, but (310|290)": (spread(X, 300), long),
            "X has 600 rows, but y has 610": (spread(X, 300), hidden),
        }.items():
            with pytest.raises(ValueError, match=message):
                use(*given)


def test_blocks_that_still_pair_may_have_other_lengths(X, y):
    lazy = [array_declaring(float, np.split(values, [400]), [300, 300]) for values in (X, y)]
    ours, theirs = pair("Ridge")
    assert_same_fit(ours.fit(*lazy), theirs.fit(X, y))
