"""A card that is full or hidden, and requests that no host has the memory for."""

import ctypes
import faulthandler
import multiprocessing
import resource
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from models import kmeans, linear
from scipy import sparse
from test_processes import PATIENCE, Workload, run

import ferrolane
from ferrolane import KMeans, LinearRegression, Ridge, memory

MIB = 1 << 20
CUDA_OUT_OF_MEMORY = 2


@contextmanager
def card_filled(but_for):
    """Holds the card as another library would: plain allocations in the primary context."""
    cuda, context, blocks = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), []
    assert cuda.cuInit(0) == cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0
    assert cuda.cuCtxPushCurrent_v2(context) == 0

    def allocate(size):
        block = ctypes.c_uint64()
        status = cuda.cuMemAlloc_v2(ctypes.byref(block), ctypes.c_size_t(size))
        assert status in (0, CUDA_OUT_OF_MEMORY)
        return block if status == 0 else None

    spared = but_for and allocate(but_for)
    try:
        for power in range(36, 15, -2):
            while block := allocate(1 << power):
                blocks.append(block)
        if spared:
            assert cuda.cuMemFree_v2(spared) == 0
        yield
    finally:
        assert not any([cuda.cuMemFree_v2(block) for block in blocks])
        assert cuda.cuCtxPopCurrent_v2(ctypes.byref(context)) == 0


def repeat_until(check, is_wanted):
    """`auto` goes to the GPU only once the calls so far would have repaid pinning memory."""
    # A busy machine can take many calls' time to start the GPU in the background.
    deadline = time.monotonic() + 20
    with ferrolane.profile() as profile:
        while time.monotonic() < deadline:
            check()
            if is_wanted(profile.calls[-1]):
                print(check.__name__, len(profile.calls), profile.calls[-1])
                return
    raise AssertionError(profile)


def met_a_failure(call):
    return call.reason.startswith("the GPU failed")


def ran_on_the_gpu(call):
    return "gpu" in call.route and not met_a_failure(call)


def share_the_card():
    # Each of these calls takes one core several times as long as it takes a GPU.
    work = Workload(rows=4096, features=256, centers=512)
    assert ferrolane.info().card
    # First before any kernel is loaded, and then with room for only a part of X.
    for room in (0, 2 * MIB):
        memory.trim()
        with card_filled(but_for=room):
            repeat_until(work.predict_labels, lambda c: met_a_failure(c) or ran_on_the_gpu(c))
            work.check_all()
        for check in (work.fit_line, work.fit_clusters, work.predict_labels):
            repeat_until(check, ran_on_the_gpu)


@pytest.mark.gpu
def test_a_full_card_costs_time_and_is_used_again_once_it_has_room(python):
    print(run(python, share_the_card, FERROLANE_THREADS="1").stdout)


def work_with_no_card():
    work = Workload(rows=4096, features=256, centers=512)
    info = ferrolane.info()
    assert info.card is None
    calls = work.check_all()
    assert {call.route for call in calls} == {"cpu"}
    assert calls[0].reason == info.why_no_gpu
    with ferrolane.config_context(device="gpu"), pytest.raises(ferrolane.GpuError) as refusal:
        work.predict_labels()
    assert info.why_no_gpu in str(refusal.value)
    print(info.why_no_gpu)


def test_with_no_visible_card_calls_use_the_cpu_and_say_why(python, request):
    why = run(python, work_with_no_card, CUDA_VISIBLE_DEVICES="").stdout
    assert ("CUDA_VISIBLE_DEVICES" if request.config.getoption("--gpu") else "driver") in why


def ones(*shape):
    """An array that takes no memory."""
    return np.broadcast_to(np.float32(1), shape)


def is_refused(call, error, words=None):
    """Whether `call` raises before it does work of the size asked for, and the next call works.

    It runs in a child with limits of its own, whatever this machine lets a process overcommit.
    """

    def attempt():
        faulthandler.disable()
        mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (mapped + 2048 * MIB,) * 2)
        resource.setrlimit(resource.RLIMIT_CPU, (3, 3))
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with ferrolane.config_context(device="cpu", threads=1):
            with pytest.raises(error, match=words):
                call()
            assert linear(np.ones(2)).predict(ones(3, 2)).tolist() == [2] * 3

    child = multiprocessing.get_context("fork").Process(target=attempt)
    child.start()
    child.join(PATIENCE)
    child.kill()
    return child.exitcode == 0


def fit_ones(model, rows, features):
    return lambda: model.fit(ones(rows, features), ones(rows))


TOO_LARGE = {
    "predictions": lambda: linear(np.ones(1)).predict(ones(2**40, 1)),
    "many targets": lambda: linear(np.ones((2**16, 1))).predict(ones(2**24, 1)),
    "labels": lambda: kmeans(np.eye(2, 1)).predict(ones(2**40, 1)),
    "distances": lambda: kmeans(np.eye(2**16, 1)).transform(ones(2**24, 1)),
    "least squares Gram matrix": fit_ones(LinearRegression(), 2**18 + 1, 2**18),
    "ridge Gram matrix": fit_ones(Ridge(), 2**18 + 1, 2**18),
    "labels of a fit": fit_ones(KMeans(2), 2**40, 1),
    "centres": fit_ones(KMeans(2**10), 2**10, 2**30),
    "mini-batch centres": fit_ones(ferrolane.MiniBatchKMeans(2**10), 2**10, 2**30),
    "dual Gram matrix": fit_ones(Ridge(), 2**18, 2**18 + 1),
    "many centres": fit_ones(KMeans(2**17), 2**18, 2**18),
    "scaled rows": lambda: ferrolane.StandardScaler().fit(ones(2, 1)).transform(ones(2**40, 1)),
    "normalised rows": lambda: ferrolane.Normalizer().transform(ones(2**40, 1)),
    "moments": fit_ones(ferrolane.StandardScaler(), 2, 2**40),
    "extremes": fit_ones(ferrolane.MinMaxScaler(), 2, 2**40),
    "covariance matrix": fit_ones(ferrolane.PCA(), 2**18 + 1, 2**18),
    "projected rows": lambda: ferrolane.PCA().fit(np.eye(3, 1)).transform(ones(2**40, 1)),
    "sparse centres": lambda: KMeans(2**10).fit(sparse.eye_array(2**10, 2**31)),
    "sparse distances": lambda: kmeans(np.eye(2**20, 1)).transform(sparse.eye_array(2**20, 1)),
    "coefficients": fit_ones(LinearRegression(), 2, 2**40),
}

forks_pytest = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning", "ignore:os.fork")


@forks_pytest
@pytest.mark.parametrize("call", TOO_LARGE.values(), ids=TOO_LARGE)
def test_what_cannot_fit_in_host_memory_is_a_memory_error(call):
    assert is_refused(call, MemoryError)


@forks_pytest
@pytest.mark.parametrize("init", [ones(2**24 + 1, 1), "k-means++"], ids=["given", "drawn"])
def test_more_centres_than_the_limit_are_refused(init):
    fit = fit_ones(KMeans(2**24 + 1, init=init), 2**24 + 1, 1)
    assert is_refused(fit, ValueError, "from 1 to 16777216")
