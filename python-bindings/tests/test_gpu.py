"""Device arrays, pinned arrays and the allocator hooks."""

import ctypes
import gc
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
from models import kmeans, linear, natively, squared_distances
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics import r2_score
from test_processes import run

import ferrolane
from ferrolane._arrays.device import to_host

pytestmark = pytest.mark.gpu


def with_cupy(X):
    import cupy

    return cupy.asarray(X)


def with_torch(X):
    import torch

    return torch.as_tensor(X, device="cuda")


def with_jax(X):
    import jax

    return jax.device_put(X, jax.devices("gpu")[0])


def with_numba(X):
    from numba import cuda

    return cuda.to_device(X)


class OnlyTheInterface:
    def __init__(self, array, **changes):
        self.array = array
        self.__cuda_array_interface__ = array.__cuda_array_interface__ | changes


LIBRARIES = [with_cupy, with_torch, with_jax, with_numba]


@pytest.fixture(autouse=True)
def jax_takes_only_what_it_needs(monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


@pytest.mark.parametrize("upload", LIBRARIES)
@pytest.mark.parametrize("dtype", ["f4", "f2", "i2"])
def test_results_come_back_as_the_same_kind_of_array(upload, dtype, rng):
    X, vectors = rng.normal(0, 9, (5000, 20)).astype(dtype), rng.normal(0, 9, (7, 20)).astype("f4")
    given, squared, y = upload(X), squared_distances(X, vectors), rng.random(5000).astype("f4")
    with ferrolane.profile() as profile:
        results = [
            kmeans(vectors).predict(given),
            kmeans(vectors).transform(given),
            linear(vectors).predict(given),
        ]
        score = kmeans(vectors).score(given, sample_weight=upload(y))
        r2 = linear(vectors[0]).score(given, upload(y))
    assert {(call.route, call.reason) for call in profile.calls} == {
        ("gpu", "the input is on the GPU")
    }
    assert {type(result) for result in results} == {type(given)}
    assert_array_equal(to_host(results[0]), squared.argmin(axis=1))
    assert_allclose(to_host(results[1]), np.sqrt(squared), rtol=1e-5)
    assert_allclose(to_host(results[2]), X.astype(float) @ vectors.T, atol=1e-3)
    assert score == pytest.approx(-squared.min(axis=1) @ y, 1e-12)
    assert r2 == pytest.approx(r2_score(y, X.astype(float) @ vectors[0]), 1e-4)


@pytest.mark.parametrize("upload", LIBRARIES)
@pytest.mark.parametrize("dtype", ["f4", "i2"])
def test_device_arrays_are_fitted_where_they_are(upload, dtype, rng):
    X, coef = rng.integers(-99, 99, (9000, 6)).astype(dtype), np.arange(1, 7, dtype="f4")
    weights = rng.integers(0, 3, len(X)).astype("f4")
    with ferrolane.profile() as profile:
        line = ferrolane.LinearRegression().fit(upload(X), upload(X @ coef + 2), upload(weights))
        ridge = ferrolane.Ridge(1e7).fit(upload(X), X @ coef)
        clusters = ferrolane.KMeans(5, random_state=0).fit(upload(X), sample_weight=upload(weights))
    assert {(call.route, call.reason) for call in profile.calls} == {
        ("gpu", "the input is on the GPU")
    }
    assert type(line.coef_) is type(clusters.labels_) is np.ndarray
    assert_allclose([*line.coef_, line.intercept_], [*coef, 2], rtol=1e-6)
    with ferrolane.config_context(device="cpu"):
        assert_allclose(ridge.coef_, ferrolane.Ridge(1e7).fit(X, X @ coef).coef_, rtol=1e-6)
        on_cpu = ferrolane.KMeans(5, random_state=0).fit(X, sample_weight=weights)
    assert_array_equal(clusters.labels_, on_cpu.labels_)
    assert_array_equal(clusters.cluster_centers_, on_cpu.cluster_centers_)


@pytest.mark.parametrize("upload", LIBRARIES)
def test_mini_batches_and_seeds_come_from_device_arrays(upload, rng, installed):
    from sklearn import cluster

    X = rng.integers(-99, 99, (9000, 40)).astype("f4")

    def results(X):
        model = cluster.MiniBatchKMeans(30, random_state=0).fit(X).partial_fit(X)
        return (
            *cluster.kmeans_plusplus(X, 30, random_state=0),
            model.cluster_centers_,
            model.labels_,
        )

    with ferrolane.config_context(device="cpu"):
        expected = results(X)
    with natively():
        for ours, on_cpu in zip(results(upload(X)), expected, strict=True):
            assert_array_equal(ours, on_cpu, strict=True)


def stop_a_long_fit_after(seconds):
    X = np.random.default_rng(0).random((200_000, 64), "f4")
    threading.Timer(seconds, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        ferrolane.KMeans(500, n_init=1000).fit(X)


@pytest.mark.parametrize("seconds", [0.25, 0.7])
def test_a_script_may_end_while_the_gpu_is_made_ready(seconds, python):
    run(python, stop_a_long_fit_after, seconds, CUDA_CACHE_DISABLE="1")


def test_strides_types_and_other_producers(rng):
    import torch

    X, coef = rng.integers(-9, 9, (300, 8)).astype("f4"), rng.integers(-9, 9, 4).astype("f8")
    on_cupy, on_torch = with_cupy(X), with_torch(X)
    cases = [
        (on_cupy[::-1, ::2], X[::-1, ::2]),
        (OnlyTheInterface(on_cupy[::-3, 4:]), X[::-3, 4:]),
        (on_torch.T.contiguous().T[:, 1:5], X[:, 1:5]),
        (on_torch[:1, :4].expand(9, 4), X[[0] * 9, :4]),
        (on_torch[:, :4].to(torch.bfloat16), X[:, :4]),
        (on_torch[:, :4].clone().requires_grad_(), X[:, :4]),
        (on_torch[:, :4] > 0, X[:, :4] > 0),
        (with_numba(np.asfortranarray(X[:, :4], "f8")), X[:, :4]),
    ]
    for given, same in cases:
        assert_array_equal(to_host(linear(coef).predict(given)), same @ coef)
    ours = linear(coef).predict(OnlyTheInterface(on_cupy[:, :4]))
    assert_array_equal(torch.from_dlpack(ours).cpu(), with_cupy(ours).get())


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "uint8"])
@pytest.mark.parametrize(("features", "k"), [(32, 70), (260, 40), (260, 400)])
def test_narrow_tensors_get_exact_labels_among_many_centres(dtype, features, k, rng):
    import torch

    means = rng.uniform(50, 200, (5, features))
    X, centers = (means[np.arange(n) % 5] + rng.normal(0, 5, (n, features)) for n in (200, k))
    given, centers = with_torch(X).to(getattr(torch, dtype)), centers.astype("f4")
    expected = squared_distances(given.double().cpu().numpy(), centers).argmin(axis=1)
    model = kmeans(centers)
    # The larger call has the centres grouped.
    for repeats in (1, 100):
        labels = to_host(model.predict(given.repeat(repeats, 1)))
        assert_array_equal(labels, np.tile(expected, repeats))
    if dtype != "uint8":
        given[-1, -1] = float("nan")
        with pytest.raises(ValueError, match="NaN"):
            model.predict(given)


def test_jax_narrows_float64_results_unless_they_are_enabled():
    assert linear(np.ones(2)).predict(with_jax(np.ones((3, 2), "f4"))).tolist() == [2] * 3


def test_bad_device_input_is_an_error_and_the_next_call_works():
    model, good = linear(np.ones(2)), with_cupy(np.ones((4, 2)))
    cases = {
        "Input X contains NaN": good * np.nan,
        "X has 1 features": good[:, :1],
        "Expected 2D array": good[0],
        "0 sample": good[:0],
        "real numbers": good.astype(complex),
        "its allocation ends after": OnlyTheInterface(good, shape=(10**8, 2)),
        "not in memory that the GPU can read": OnlyTheInterface(good, data=(4096, False)),
    }
    for message, X in cases.items():
        with pytest.raises(ValueError, match=message):
            model.predict(X)
    assert model.predict(good).tolist() == [2] * 4


def slow_fill_source():
    return """extern "C" __global__ void slow_fill(float* x, int n) {
        for (long long end = clock64() + 200000000; clock64() < end;) {}
        for (int i = threadIdx.x; i < n; i += blockDim.x) x[i] = 1;
    }"""


@contextmanager
def written_late_by_cupy():
    import cupy

    with cupy.cuda.Stream(non_blocking=True) as side:
        X = cupy.zeros((1000, 4), "f4")
        cupy.RawKernel(slow_fill_source(), "slow_fill")((1,), (32,), (X, np.int32(X.size)))
        assert not side.done
        yield X


@contextmanager
def written_late_by_torch():
    import torch

    with torch.cuda.stream(side := torch.cuda.Stream()):
        X = torch.zeros(1000, 4, device="cuda")
        torch.cuda._sleep(200_000_000)
        X.fill_(1)
        assert not side.query()
        yield X


@contextmanager
def written_late_behind_the_interface():
    import cupy

    with written_late_by_cupy() as X:
        # The interface requires its stream to live as long as the array.
        wrapped, _alive = OnlyTheInterface(X), cupy.cuda.get_current_stream()
    yield wrapped


@contextmanager
def written_late_on_a_numba_stream():
    import cupy
    from numba import cuda

    with written_late_by_cupy() as X:
        wrapped, _alive = cuda.as_cuda_array(X, sync=False), cupy.cuda.get_current_stream()
    assert wrapped.stream
    yield wrapped


@pytest.mark.parametrize(
    "producer",
    [
        written_late_by_cupy,
        written_late_by_torch,
        written_late_behind_the_interface,
        written_late_on_a_numba_stream,
    ],
)
def test_an_array_still_being_written_on_a_side_stream(producer):
    model = linear(np.ones(4, "f4"))
    # The first round loads kernels, which waits for the card and would hide a missing order.
    for _ in range(2):
        with producer() as X:
            assert (to_host(model.predict(X)) == 4).all()


@pytest.fixture
def two_gpus():
    import cupy

    if cupy.cuda.runtime.getDeviceCount() < 2:
        pytest.skip("needs two GPUs")


def test_a_cupy_array_still_being_written_on_another_gpu(two_gpus):
    import cupy

    model = linear(np.ones(4, "f4"))
    for _ in range(2):
        with (
            ferrolane.config_context(device="auto"),
            cupy.cuda.Device(1),
            written_late_by_cupy() as X,
            cupy.cuda.Device(0),
        ):
            assert (to_host(model.predict(X)) == 4).all()


def predict_with_numba_on_the_last_gpu():
    from numba import cuda

    last = len(cuda.gpus) - 1
    with cuda.gpus[last]:
        X = cuda.to_device(np.ones((5, 4), "f4"))
    # No context is current now, and the driver must still say where X is.
    assert ferrolane._ferrolane.gpu_of(X.__cuda_array_interface__["data"][0], None) == last
    assert ferrolane.memory.snapshot() is None
    assert to_host(linear(np.ones(4, "f4")).predict(X)).tolist() == [4] * 5
    driver, flags, active = ctypes.CDLL("libcuda.so.1"), ctypes.c_uint(), ctypes.c_int()
    for gpu in range(last):
        assert driver.cuDevicePrimaryCtxGetState(gpu, *map(ctypes.byref, (flags, active))) == 0
        assert not active.value


def test_a_numba_array_starts_only_its_own_gpu(python):
    run(python, predict_with_numba_on_the_last_gpu)


def result_of_ours(value):
    X = OnlyTheInterface(with_cupy(np.full((1000, 1), value, "f4")))
    return linear(np.ones(1, "f4")).predict(X)


def test_dlpack_copies_a_result():
    import cupy

    result = result_of_ours(3)
    cupy.from_dlpack(result, copy=True).fill(0)
    cupy.cuda.Device().synchronize()
    assert np.from_dlpack(result, device="cpu").tolist() == [3] * 1000


@pytest.mark.parametrize("on_side_stream", [False, True])
def test_a_dropped_result_is_not_reused_under_its_reader(on_side_stream):
    import torch

    model, X = linear(np.ones(1, "f4")), with_cupy(np.full((1000, 1), 5, "f4"))
    unrelated = torch.cuda.Stream()
    X = OnlyTheInterface(X, stream=unrelated.cuda_stream)
    torch.cuda.synchronize()
    for _ in range(2):
        with torch.cuda.stream(torch.cuda.Stream() if on_side_stream else None):
            view = torch.from_dlpack(result_of_ours(3))
            torch.cuda._sleep(200_000_000)
            late = view + 1
            del view
            assert to_host(model.predict(X)).tolist() == [5] * 1000
            assert late.tolist() == [4] * 1000


def work_beside_a_capture():
    import torch

    model, X = linear(np.ones(4, "f4")), np.ones((100_000, 4), "f4")
    views, count = [torch.from_dlpack(result_of_ours(3))], torch.zeros(1, device="cuda").add_(1)

    def work():
        views.clear()
        with ferrolane.config_context(device="gpu"):
            assert (model.predict(X) == 4).all()
        ferrolane.memory.trim()

    with ThreadPoolExecutor(1) as other_thread, torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        count.add_(1)
        other_thread.submit(work).result()
    graph.replay()
    assert count.item() == 2


@pytest.mark.parametrize("preset", ["pool", "elastic", "async", "cuda"])
def test_another_threads_graph_capture_survives(preset, python):
    run(python, work_beside_a_capture, FERROLANE_ALLOCATOR=preset)


def test_pinned_arrays_skip_staging_and_go_back_to_the_cache(rng):
    ferrolane.memory.trim()
    X = ferrolane.memory.pinned_empty((100_000, 64), "f4")
    X[:] = rng.integers(0, 9, X.shape)
    before = ferrolane.memory.snapshot()["pinned"]["reserved"]
    with ferrolane.config_context(device="gpu"):
        assert_array_equal(linear(np.ones(64, "f4")).predict(X), X.sum(axis=1))
    assert X.nbytes <= before <= ferrolane.memory.snapshot()["pinned"]["reserved"] < before + 2**21
    del X
    gc.collect()
    ferrolane.memory.trim()
    assert ferrolane.memory.snapshot()["pinned"]["reserved"] == 0


def test_info_names_the_card():
    with ferrolane.config_context(device="auto"):
        info = ferrolane.info()
    assert info.card
    assert info.driver.startswith("CUDA 1")
    assert info.why_no_gpu is None
