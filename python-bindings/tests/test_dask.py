"""ferrolane.dask on a cluster of worker processes, against the single-machine estimators."""

import os
import pickle
import re
import sys
import warnings

import numpy as np
import pytest
from dask_cases import (
    NAMES,
    ROWS,
    array_declaring,
    assert_same_fit,
    clustered_rows,
    linear_targets,
    of_unknown_size,
    pair,
    spread,
)
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning, NotFittedError, UndefinedMetricWarning

import ferrolane

distributed = pytest.importorskip("distributed")
cloudpickle = pytest.importorskip("cloudpickle")
dask = pytest.importorskip("dask")
da = pytest.importorskip("dask.array")
dd = pytest.importorskip("dask.dataframe")
pd = pytest.importorskip("pandas")


@pytest.fixture(scope="module", autouse=True)
def client():
    # The workers cannot import this file, so its functions are sent whole.
    cloudpickle.register_pickle_by_value(sys.modules[__name__])
    with (
        dask.config.set({"distributed.worker.profile.enabled": False}),
        distributed.LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            processes=True,
            host="127.0.0.1",
            dashboard_address=None,
        ) as cluster,
        distributed.Client(cluster) as client,
    ):
        yield client


@pytest.fixture
def X(rng):
    return clustered_rows(rng)


@pytest.fixture
def y(rng, X):
    return linear_targets(rng, X)


@pytest.fixture
def weights(rng):
    """The first two blocks that have rows have no weight."""
    return np.where(np.arange(ROWS) < 251, 0, rng.uniform(0.1, 2, ROWS))


LAYOUTS = {
    "uneven": lambda X, y, w: (spread(X), spread(y, 170), spread(w, (599, 0, 1))),
    "split columns": lambda X, y, w: (spread(X, 250, (1, 3)), y, list(w)),
    "unknown sizes": lambda X, y, w: (of_unknown_size(X, 200, 2), of_unknown_size(y, 70), w),
    "deep tree": lambda X, y, w: (spread(X, 35), spread(y, -1), 2),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.sampled(5)
def test_any_chunks_give_the_single_machine_results(name, layout, X, y, weights):
    ours, theirs = pair(name)
    given = LAYOUTS[layout](X, y, weights)
    weights = given[2] if np.isscalar(given[2]) else weights
    assert_same_fit(ours.fit(*given), theirs.fit(X, y, weights))
    assert_allclose(ours.predict(given[0]).compute(), theirs.predict(X), atol=1e-9)
    expected = theirs.score(X, y, np.broadcast_to(weights, ROWS))
    assert ours.score(*given) == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.sampled(2)
def test_dataframes_keep_their_feature_names(name, X, y):
    frame = pd.DataFrame(X, columns=list("abcd")).assign(y=y, w=np.arange(ROWS) % 3)
    frame = frame.astype({"b": "float32", "c": "int64", "d": "Float64"})
    whole, parts = (
        f[(f.y > 0) & (f.w >= 0)] for f in (frame, dd.from_pandas(frame, npartitions=3))
    )
    whole, parts = whole.loc[:150], parts.map_partitions(lambda part: part.loc[:150])
    (ours, theirs), features = pair(name), list("abcd")
    ours.fit(parts[features], parts.y, parts.w.repartition(npartitions=2))
    assert_same_fit(ours, theirs.fit(whole[features], whole.y, whole.w))
    assert_allclose(ours.predict(parts[features]).compute(), theirs.predict(whole[features]))
    expected = theirs.score(whole[features], whole.y)
    assert ours.score(parts[features], parts.y) == pytest.approx(expected)
    with pytest.raises(ValueError, match="feature names should match"):
        ours.predict(parts[features[::-1]])
    assert not hasattr(ours.fit(spread(X), y), "feature_names_in_")


def test_columns_of_a_shuffled_frame_stay_paired(X):
    frame = pd.DataFrame({"a": X[:, 0], "y": 2 * X[:, 0], "key": np.arange(ROWS) % 7})
    parts = dd.from_pandas(frame, npartitions=3).shuffle("key", shuffle_method="tasks")
    assert_allclose(ferrolane.dask.LinearRegression().fit(parts[["a"]], parts.y).coef_, [2])


@pytest.mark.parametrize("dtype", [np.float32, np.int16])
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.sampled(2)
def test_types_follow_the_input(name, dtype, X, y):
    X, (ours, theirs) = (10 * X).astype(dtype), pair(name)
    assert_same_fit(ours.fit(spread(X), y), theirs.fit(X, y), 1e-5)
    method = "transform" if name == "KMeans" else "predict"
    found, expected = getattr(ours, method)(spread(X)), getattr(theirs, method)(X)
    assert found.dtype == found.compute().dtype == expected.dtype
    assert_allclose(found.compute(), expected, atol=1e-3)


@pytest.mark.parametrize(
    ("name", "parameters", "targets"),
    [
        ("LinearRegression", {"fit_intercept": False}, 1),
        ("LinearRegression", {}, 3),
        ("Ridge", {"alpha": np.array([0.1, 1, 10]), "solver": "svd"}, 3),
        ("Ridge", {"fit_intercept": False}, 1),
    ],
)
def test_several_targets(name, parameters, targets, X, rng):
    y, (ours, theirs) = rng.normal(size=(ROWS, targets)), pair(name, **parameters)
    assert_same_fit(ours.fit(spread(X), spread(y, 400, 2)), theirs.fit(X, y))
    assert ours.predict(spread(X)).shape == theirs.predict(X).shape
    assert ours.score(spread(X), y) == pytest.approx(theirs.score(X, y))


def test_a_repeated_column_gets_the_least_norm_solution(X, y):
    X, (ours, theirs) = np.c_[X, X[:, 0]].round(), pair("LinearRegression")
    assert_same_fit(ours.fit(spread(X), y), theirs.fit(X, y))
    assert ours.rank_ == 4


def test_scores_of_a_constant_target_and_of_one_row(X, y):
    model = ferrolane.dask.Ridge().fit(X, y)
    assert model.score(spread(X), np.full(ROWS, 0.1)) == 0
    assert model.score(spread(X), np.full(ROWS, 0.1), abs(y)) == 0
    with pytest.warns(UndefinedMetricWarning):
        assert np.isnan(model.score(spread(X[:1], 1), y[:1]))
    with pytest.raises(ValueError, match=r"y has 4 target\(s\)"):
        model.score(spread(X), X)


@pytest.mark.parametrize(
    "parameters",
    [
        {"n_clusters": 1},
        {"n_clusters": 6, "tol": 0.05, "n_init": 2},
        {"n_clusters": 5, "init": "random", "n_init": 3, "max_iter": 3},
        {"n_clusters": 80, "init": "random", "n_init": 1, "max_iter": 1},
        {"n_clusters": 2, "tol": 0, "algorithm": "elkan"},
    ],
    ids=str,
)
@pytest.mark.sampled(2)
def test_a_seed_gives_the_single_machine_run(parameters, X):
    ours, theirs = pair("KMeans", **parameters)
    for model in (ours, theirs):
        model.set_params(random_state=np.random.RandomState(1))
    assert_same_fit(ours.fit(spread(X)), theirs.fit(X))
    assert ours.random_state.random_sample() == theirs.random_state.random_sample()


@pytest.mark.parametrize("offset", [0, 1e9])
def test_empty_clusters_take_the_farthest_rows(offset, X, capsys):
    X = X + offset
    init = np.r_[X[:1], X[:2] + 1e3]
    ours, theirs = pair("KMeans", init=init, verbose=1)
    distances = ours.fit_transform(spread(X))
    said = capsys.readouterr().out
    assert_allclose(distances.compute(), theirs.fit_transform(X), atol=1e-5)
    assert_same_fit(ours, theirs, 1e-7)
    assert re.sub(r"\d\.\d+", "", said) == re.sub(r"\d\.\d+", "", capsys.readouterr().out)


def test_fewer_distinct_rows_than_clusters(X):
    X, (ours, theirs) = X[np.arange(ROWS) % 2].round(), pair("KMeans")
    for model, given in ((ours, spread(X)), (theirs, X)):
        with pytest.warns(ConvergenceWarning, match=r"distinct clusters \(2\)"):
            model.fit(given)
    assert_same_fit(ours, theirs)


@pytest.mark.parametrize("name", NAMES)
def test_the_scheduler_does_not_change_a_bit(name, X, y):
    ours, other = pair(name)[0].fit(spread(X), y), pair(name)[0]
    with dask.config.set(scheduler="threads"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Running on a single-machine scheduler")
        assert_same_fit(ours, other.fit(spread(X), y), 0)


@pytest.mark.parametrize("name", NAMES)
def test_input_in_memory_stays_on_this_machine(name, X, y):
    ours, theirs = pair(name)
    with ferrolane.profile() as profile:
        assert isinstance(ours.fit(X, y).predict(X), np.ndarray)
    assert [call.route != "sklearn" for call in profile.calls] == [True, True]
    assert_same_fit(ours, theirs.fit(X, y), 0)
    assert ours.score(X, y) == theirs.score(X, y)
    assert_same_fit(clone(ours).fit(X, spread(y)), theirs, 0)


@pytest.mark.parametrize("name", NAMES)
def test_predict_is_lazy_and_goes_block_by_block(name, X, y):
    def fails_after_the_first(block, block_id=None):
        if block_id[0]:
            raise RuntimeError("this block was computed")
        return block

    model = pair(name)[0].fit(spread(X), y)
    expected = pickle.loads(pickle.dumps(model)).predict(X[:200])
    lazy = model.predict(spread(X, 200).map_blocks(fails_after_the_first, meta=X[:0]))
    model.fit(-X, y)
    assert lazy.chunks == ((200, 200, 200),)
    assert_allclose(lazy[:200].compute(), expected)
    with pytest.raises(RuntimeError, match="was computed"):
        lazy.compute()


@pytest.mark.parametrize("name", NAMES)
def test_little_reaches_the_client(name, client, monkeypatch):
    received, gather = [], client._gather_remote

    async def counted(*args, **kwargs):
        response = await gather(*args, **kwargs)
        received.append(len(pickle.dumps(response)))
        return response

    monkeypatch.setattr(client, "_gather_remote", counted)
    X = da.random.default_rng(0).normal(size=(100_000, 8), chunks=(25_000, 8))
    model = pair(name, **({"max_iter": 3} if name == "KMeans" else {}))[0]
    model.fit(X, X[:, 0], abs(X[:, 1])).score(X, X[:, 0])
    assert 0 < sum(received) < 20_000
    assert name != "KMeans" or isinstance(model.labels_, da.Array)
    model.predict(X).compute()
    assert sum(received) > 400_000


def test_seeding_takes_one_round_trip_for_each_centre(client, monkeypatch, X):
    trips, gather = [], client.gather

    def counted(*args, **kwargs):
        trips.append(args)
        return gather(*args, **kwargs)

    monkeypatch.setattr(client, "gather", counted)
    counts = []
    for clusters in (2, 7):
        trips.clear()
        ours, theirs = pair("KMeans", n_clusters=clusters, max_iter=1)
        assert_same_fit(ours.fit(spread(X)), theirs.fit(X))
        counts.append(len(trips))
    assert counts[1] - counts[0] == 5


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("overlap", [0, 3, 1e3, 1e5])
def test_linear_blocks_are_accurate_at_any_conditioning(overlap, dtype, intercept, rng):
    X = (rng.normal(size=(6000, 6)) + overlap * rng.normal(size=(6000, 1))).astype(dtype)
    y, weights = (X @ np.arange(1, 7) + 2 * intercept).astype(dtype), rng.uniform(0.5, 2, 6000)
    weights = weights.astype(dtype).astype("f8")
    design = np.column_stack([X, np.ones(len(X))][: 1 + intercept]).astype("f8")
    root = np.sqrt(weights)
    expected = np.linalg.lstsq(design * root[:, None], y * root)[0][:6]
    model = ferrolane.dask.Ridge(alpha=0, fit_intercept=intercept)
    model.fit(spread(X, 2000), y, weights)
    assert_allclose(model.coef_, expected, rtol=1e-6 if dtype == "f4" else 1e-13 * (10 + overlap))


def with_value(values, value):
    values = values.copy()
    values[-1] = value
    return spread(values)


BAD_INPUT = {
    "X contains NaN": lambda X, y: (with_value(X, np.nan), y),
    "X contains infinity": lambda X, y: (with_value(X, np.inf), y),
    "sample_weight contains NaN": lambda X, y: (spread(X), y, with_value(abs(y), np.nan)),
    "negative values": lambda X, y: (spread(X), y, with_value(abs(y), -1)),
    "all zero": lambda X, y: (spread(X), y, 0 * y),
    "600 rows, but sample_weight has 599": lambda X, y: (spread(X), y, of_unknown_size(y[1:])),
    "must be 1D": lambda X, y: (spread(X), y, X),
    "no rows": lambda X, y: (spread(X[:0], -1), y[:0]),
    "needs 2 dimensions": lambda X, y: (spread(y), y),
    "has 3 dimensions": lambda X, y: (spread(X)[:, None], y),
    "unknown number of columns": lambda X, y: (of_unknown_size(X.T).T, y),
    "Complex data": lambda X, y: (spread(X + 1j), y),
    "could not convert": lambda X, y: (dd.from_dict({"a": ["x"] * ROWS}, npartitions=2), y),
    "Input contains NaN": lambda X, y: (with_value(X, np.nan).map_blocks(sparse.csr_matrix), y),
    "needs dense": lambda X, y: (spread(X), y, spread(abs(X)).map_blocks(sparse.csr_matrix)),
}


@pytest.mark.parametrize("message", BAD_INPUT)
@pytest.mark.parametrize("name", ["Ridge", "KMeans"])
def test_bad_input_leaves_the_earlier_fit(name, message, X, y):
    model = pair(name)[0].fit(pd.DataFrame(X[:, :2], columns=["p", "q"]), y)
    before = dict(vars(model))
    with pytest.raises((ValueError, TypeError), match=message):
        model.fit(*BAD_INPUT[message](X, y))
    assert vars(model).keys() == before.keys()
    assert all(getattr(model, key) is value for key, value in before.items())


@pytest.mark.parametrize(
    ("name", "parameters", "message"),
    [
        ("LinearRegression", {"positive": True}, "when positive is set"),
        ("Ridge", {"solver": "sag"}, "when the solver is iterative"),
        ("Ridge", {"alpha": -1}, "'alpha' parameter"),
        ("Ridge", {"alpha": np.ones(2)}, "number of penalties"),
        ("KMeans", {"init": lambda X, k, random_state: X[:k]}, "when init is a callable"),
        ("KMeans", {"init": np.ones((3, 2))}, "number of features"),
        ("KMeans", {"n_clusters": ROWS + 1}, "n_samples=600 should be"),
    ],
)
def test_unsupported_and_bad_settings(name, parameters, message, X, y):
    model = pair(name, **parameters)[0]
    with pytest.raises(ValueError, match=message):
        model.fit(spread(X), y)
    with pytest.raises(NotFittedError):
        model.predict(spread(X))


def test_other_errors(X, y):
    ridge, kmeans = pair("Ridge")[0].fit(X, y), pair("KMeans", init="random")[0].fit(X)
    with pytest.raises(ValueError, match="y contains NaN"):
        ridge.fit(spread(X), with_value(y, np.nan))
    with pytest.raises(ValueError, match="requires y"):
        ridge.fit(spread(X), None)
    with pytest.raises(ValueError, match="X has 3 features"):
        ridge.predict(spread(X[:, :3]))
    with pytest.raises(ValueError, match="X contains NaN"):
        kmeans.predict(with_value(X, np.nan)).compute()
    with pytest.raises(ValueError, match="squares overflow"):
        kmeans.fit(spread(X * 1e200))
    with pytest.raises(ValueError, match="needs 3 rows that have a weight, but X has 2"):
        kmeans.fit(spread(X), sample_weight=np.arange(ROWS) < 2)
    with pytest.raises(ValueError, match="every row to the client"):
        kmeans.set_output(transform="pandas").transform(spread(X))
    assert isinstance(kmeans.transform(X), pd.DataFrame)


class Assassin(distributed.WorkerPlugin):
    """Ends the first worker to finish `count` tasks of one kind, with all that it holds."""

    name = "assassin"

    def __init__(self, kind, count, marker):
        self.kind, self.count, self.marker = kind, count, marker

    def transition(self, key, start, finish, **_):
        if (start, finish) == ("executing", "memory") and str(key).startswith(self.kind):
            self.count -= 1
            if self.count == 0:
                try:
                    self.marker.touch(exist_ok=False)
                except FileExistsError:
                    return
                os._exit(1)


@pytest.mark.parametrize(
    ("name", "kind", "count"),
    [("Ridge", "_factor", 2), ("KMeans", "trial_potentials", 3), ("KMeans", "step", 3)],
)
@pytest.mark.sampled(3)
def test_a_worker_dies_during_a_fit(name, kind, count, client, X, y, tmp_path):
    ours, undisturbed = pair(name)[0], pair(name)[0].fit(spread(X), y)
    client.wait_for_workers(2)
    client.register_plugin(Assassin(kind, count, tmp_path / "died"))
    try:
        ours.fit(spread(X), y)
    finally:
        client.wait_for_workers(2)
        client.unregister_worker_plugin("assassin")
    assert (tmp_path / "died").exists()
    assert_same_fit(ours, undisturbed, 0)


def test_dask_is_imported_only_when_asked_for(python):
    program = """
import sys
import uuid
from ferrolane import *
import ferrolane
assert "dask" not in sys.modules
sys.modules["dask"] = None
ferrolane.dask
"""
    assert "install the extra `ferrolane[dask]`" in python("-c", program).stderr


@pytest.mark.parametrize("name", ["StandardScaler", "MinMaxScaler", "MaxAbsScaler", "PCA"])
def test_transformers_fit_and_transform_blocks(name, X):
    values = X + 1e6
    if name != "PCA":
        values[::7, 1] = np.nan
    blocks = array_declaring(float, np.split(values, [100, 100, 450]))
    ours, theirs = getattr(ferrolane.dask, name)(), getattr(ferrolane, name)()
    scaled, expected = ours.fit_transform(blocks), theirs.fit_transform(values)
    assert isinstance(scaled, da.Array)
    assert_allclose(scaled.compute(), expected, atol=1e-8)
    assert_allclose(ours.inverse_transform(scaled).compute(), values, rtol=1e-12)
    assert_allclose(clone(ours).fit_transform(values), expected)

    if name != "PCA":
        in_turn = (
            clone(ours).partial_fit(spread(values[:200], 70)).partial_fit(spread(values[200:], 150))
        )
        assert_allclose(in_turn.transform(values), expected, atol=1e-8)

    values[5, 0] = np.inf
    with pytest.raises(ValueError, match="infinity"):
        ours.fit(spread(values))
    assert_allclose(pickle.loads(pickle.dumps(ours)).transform(X), theirs.transform(X), atol=1e-6)


@pytest.mark.parametrize("name", ["StandardScaler", "MinMaxScaler", "MaxAbsScaler"])
def test_a_scalers_fit_in_memory_is_native_and_a_failed_one_changes_nothing(name, X):
    with ferrolane.profile() as profile:
        scaler = getattr(ferrolane.dask, name)().fit(X)
    assert "sklearn" not in {call.route for call in profile.calls}
    expected = scaler.transform(X)
    with pytest.raises(ValueError, match="infinity"):
        scaler.fit(X * np.inf)
    assert_array_equal(scaler.transform(X), expected)


def test_a_weighted_scaler_of_a_frame(X, y):
    frame = pd.DataFrame(X).add_prefix("x")
    ours = ferrolane.dask.StandardScaler().fit(dd.from_pandas(frame, 3), sample_weight=abs(y))
    assert_allclose(ours.mean_, np.average(X, axis=0, weights=abs(y)), rtol=1e-12)
    assert_allclose(ours.transform(dd.from_pandas(frame, 2)).compute(), ours.transform(frame))
