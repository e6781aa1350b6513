"""The scalers and Normalizer, against scikit-learn's and against float64 NumPy."""

import pickle
from fractions import Fraction

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import preprocessing

import ferrolane
from ferrolane._handover import Reason

pd = pytest.importorskip("pandas")

pytestmark = pytest.mark.filterwarnings("ignore:X does not have valid feature names")

SCALERS = ["StandardScaler", "MinMaxScaler", "MaxAbsScaler"]
SHAPES = [(1, 1), (3, 2), (5000, 3), (700, 9), (300, 131), (40_000, 20)]


def polars(X):
    return pytest.importorskip("polars").DataFrame(X, orient="row")


LAYOUTS = {
    "rows": np.ascontiguousarray,
    "columns": np.asfortranarray,
    "strided": lambda X: np.repeat(X, 2, axis=1)[::-1, ::2],
    "swapped": lambda X: X.astype(X.dtype.newbyteorder()),
    "list": np.ndarray.tolist,
    "pandas": pd.DataFrame,
    "mixed frame": lambda X: pd.DataFrame(X).astype({0: "f8"}),
    "polars": polars,
}


def pair(name, **params):
    return getattr(ferrolane, name)(**params), getattr(preprocessing, name)(**params)


def natively(call, *args):
    with ferrolane.profile() as profile:
        result = call(*args)
    assert {call.route for call in profile.calls} in ({"cpu"}, {"gpu"}, {"cpu", "gpu"})
    return result


def assert_same_bits(ours, theirs):
    assert (type(ours), ours.dtype, ours.shape) == (type(theirs), theirs.dtype, theirs.shape)
    assert ours.tobytes() == theirs.tobytes()


def assert_same_fit(ours, theirs):
    assert vars(ours).keys() == vars(theirs).keys()
    for name, value in vars(theirs).items():
        found = getattr(ours, name)
        assert type(found) is type(value), name
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "fi":
            assert (found.dtype, found.shape) == (value.dtype, value.shape), name
            tolerance = 1e-12 if isinstance(theirs, preprocessing.StandardScaler) else 0
            assert_allclose(found, value, tolerance, tolerance, err_msg=name)


def table(rng, shape, dtype, nan=False):
    X = (rng.normal(3, 2, shape) * 10.0 ** rng.integers(0, 3, shape[1])).astype(dtype)
    if nan and X.dtype.kind == "f":
        X[1:][rng.random(X[1:].shape) < 0.05] = np.nan
    return X


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", ["f4", "f8", "i2"])
@pytest.mark.parametrize("name", SCALERS)
@pytest.mark.sampled(5)
def test_fits_agree_and_transforms_have_the_same_bits(name, dtype, layout, rng):
    for index, shape in enumerate(SHAPES[: 4 if layout == "list" else None]):
        X = LAYOUTS[layout](table(rng, shape, dtype, nan=index % 2))
        ours, theirs = pair(name)
        assert_same_fit(natively(ours.fit, X), theirs.fit(X))
        vars(ours).update(vars(theirs))
        scaled = theirs.transform(X)
        assert_same_bits(natively(ours.transform, X), scaled)
        assert_same_bits(natively(ours.inverse_transform, scaled), theirs.inverse_transform(scaled))


@pytest.mark.parametrize(("fitted", "given"), [("f8", "f4"), ("f4", "f8"), ("f4", "f4")])
@pytest.mark.parametrize(
    ("name", "params"),
    [
        ("StandardScaler", {"with_mean": False}),
        ("StandardScaler", {"with_std": False}),
        ("MinMaxScaler", {"feature_range": (-0.3, 0.7), "clip": True}),
        ("MaxAbsScaler", {}),
    ],
)
def test_options_and_mixed_types(name, params, fitted, given, rng):
    X, rows = table(rng, (50, 9), fitted), table(rng, (99, 9), given, nan=True)
    rows[0] = -0.0
    ours, theirs = pair(name, **params)
    assert_same_fit(ours.fit(X), theirs.fit(X))
    vars(ours).update(vars(theirs))
    for method in "transform", "inverse_transform":
        assert_same_bits(natively(getattr(ours, method), rows), getattr(theirs, method)(rows))


@pytest.mark.parametrize("name", [*SCALERS, "Normalizer"])
def test_the_layout_is_kept_and_the_input_is_not_changed(name, rng):
    for order in "CF":
        X = np.array(table(rng, (30_000, 7), "f4"), order=order)
        before, found = X.copy(), pair(name)[0].fit_transform(X)
        assert found.flags[f"{order}_CONTIGUOUS"]
        assert_array_equal(X, before)


@pytest.mark.parametrize("name", SCALERS)
def test_partial_fits_go_on_from_the_attributes_and_fit_drops_them(name, rng):
    ours, theirs = pair(name)
    for rows, dtype, nan in (1, "f4", False), (300, "f8", True), (7, "f4", False):
        X = table(rng, (rows, 10), dtype, nan)
        assert_same_fit(natively(ours.partial_fit, X), theirs.partial_fit(X))
        vars(ours).update(pickle.loads(pickle.dumps(vars(theirs))))
    assert_same_fit(ours.fit(X[:, :3]), theirs.fit(X[:, :3]))


@pytest.mark.parametrize("layout", ["rows", "columns"])
def test_weights(layout, rng):
    X = LAYOUTS[layout](table(rng, (9000, 11), "f8", nan=True))
    weights = rng.choice([0, 0.5, 3], len(X))
    weights[2000:5000] = 0
    ours, theirs = pair("StandardScaler")
    assert_same_fit(natively(ours.fit, X, None, weights), theirs.fit(X, None, weights))


@pytest.mark.parametrize("layout", ["rows", "columns"])
def test_a_variance_keeps_its_digits_far_from_zero(layout, rng):
    X = LAYOUTS[layout](rng.normal(size=(20_000, 8)) + 1e12)
    values = [Fraction(x) for x in X[:, 5]]
    mean = sum(values) / len(values)
    exact = float(sum((x - mean) ** 2 for x in values) / len(values))
    assert ferrolane.StandardScaler().fit(X).var_[5] == pytest.approx(exact, rel=1e-13)


def test_no_bit_depends_on_the_thread_count(rng):
    X, states = rng.normal(size=(200_000, 30)), set()
    for threads in 1, 2, 5:
        with ferrolane.config_context(threads=threads):
            states.add(ferrolane.StandardScaler().fit(X).var_.tobytes())
    assert len(states) == 1


def test_constant_columns_and_small_units():
    X = np.c_[np.full(1000, 8.31), np.arange(1000) * 1e-20]
    scaler = ferrolane.StandardScaler().fit(X)
    assert scaler.scale_[0] == 1
    assert not scaler.transform(X)[:, 0].any()
    assert scaler.transform(X)[:, 1].std() == pytest.approx(1)
    assert_array_equal(
        ferrolane.MinMaxScaler((2, 4)).fit([[5], [5]]).transform([[5], [6]]), [[2], [4]]
    )
    assert_array_equal(ferrolane.Normalizer("max").transform([[-8, 2]]), [[-1, 0.25]])


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", ["f4", "f8", "i2"])
@pytest.mark.parametrize("norm", ["l1", "l2", "max"])
def test_normalizer(norm, dtype, layout, rng):
    ours, theirs = pair("Normalizer", norm=norm)
    for shape in SHAPES[:5]:
        X = table(rng, shape, dtype)
        X[0], X[-1] = 0, X[-1] * (1e-19 if dtype != "i2" else 1)
        X = LAYOUTS[layout](X)
        found, expected = natively(ours.transform, X), theirs.transform(X)
        assert found.dtype == expected.dtype
        assert_allclose(found, expected, 0 if norm == "max" else 8 * np.finfo(found.dtype).eps)


@pytest.mark.parametrize("name", [*SCALERS, "Normalizer"])
@pytest.mark.parametrize("layout", ["rows", "columns", "list"])
def test_bad_input_gives_scikit_learns_error_and_leaves_the_fit(name, layout, rng):
    X = table(rng, (200, 9), "f8")
    ours, theirs = (model.fit(X) for model in pair(name))
    expected = ours.transform(X)
    infinite = np.r_[X, [[np.nan] * 8 + [-np.inf]]]
    for method in {"fit", "partial_fit", "transform", "inverse_transform"} & set(dir(theirs)):
        for bad in infinite, X[:0], *([] if method == "fit" else [X[:, :5]]):
            errors = []
            for model in ours, pickle.loads(pickle.dumps(theirs)):
                with pytest.raises(ValueError) as error:
                    getattr(model, method)(LAYOUTS[layout](bad))
                errors.append(str(error.value))
            assert errors[0] == errors[1]
            assert_array_equal(ours.transform(X), expected)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("reason", "name", "params", "X"),
    [
        (Reason.IN_PLACE, "StandardScaler", {"copy": False}, np.eye(3)),
        (Reason.NO_SCALING, "StandardScaler", {"with_mean": False, "with_std": False}, np.eye(3)),
        (Reason.HALF, "MaxAbsScaler", {}, np.eye(3, dtype="f2")),
        (Reason.NO_STATISTIC, "MinMaxScaler", {}, np.array([[1, np.nan], [2, np.nan]])),
    ],
)
def test_what_is_handed_over(reason, name, params, X):
    ours, theirs = pair(name, **params)
    with ferrolane.profile() as profile:
        found = ours.fit_transform(X.copy())
    assert reason in [call.reason for call in profile.calls]
    assert_allclose(found, theirs.fit_transform(X.copy()), rtol=1e-14, strict=True)


@pytest.mark.parametrize("name", [*SCALERS, "Normalizer"])
def test_under_install_with_frames_as_output(name, installed, rng):
    frame = pd.DataFrame(rng.normal(size=(9, 2)), columns=["a", "b"], index=range(5, 14))
    model = getattr(preprocessing, name)().set_output(transform="pandas").fit(frame)
    found = natively(model.transform, frame)
    ferrolane.uninstall()
    pd.testing.assert_frame_equal(found, model.transform(frame))


def test_edited_attributes_are_obeyed():
    scaler = ferrolane.StandardScaler().fit([[0.0], [2]])
    assert scaler.transform([[3.0]]) == 2
    scaler.mean_[0] = -1
    assert scaler.transform([[3.0]]) == 4
