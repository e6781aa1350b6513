"""What `allocators.py` measures. Each function runs in the process of one allocator."""

import ctypes
import gc
import statistics
import time
import timeit
from pathlib import Path
from typing import Any

import numpy as np

MIB, GIB = 1 << 20, 1 << 30
OWN = "the library's own"
PRESETS = ("elastic", "pool")
RMM = ("RMM pool", "RMM arena", "RMM async")
FITS: dict[str, dict[str, Any]] = {
    "KMeans": {"n_clusters": 256, "max_iter": 20, "tol": 0, "random_state": 0},
    "LinearRegression": {},
    "LogisticRegression": {},
}

# Ferrolane's `idle_release` is set to this, so that a run is short.
IDLE_SECONDS = 0.5
# RMM's arena cannot grow, so it is given room for the largest case.
ARENA_BYTES = 12 * GIB


def prepare() -> None:
    """Import the libraries and start CUDA, which allocates nothing through them."""
    import cupy  # noqa: F401
    import torch.optim  # noqa: F401

    free_memory()


def free_memory() -> int:
    import cupy

    return int(cupy.cuda.runtime.memGetInfo()[0])


def install(side: str, headroom: int | None = None) -> None:
    """Make `side` the allocator of PyTorch and CuPy. All of them take plain device memory."""
    import cupy
    import torch

    if side in PRESETS:
        from ferrolane import memory

        memory.configure(side, idle_release=IDLE_SECONDS, headroom=headroom)
        for_torch, for_cupy = memory.torch_allocator(), memory.cupy_allocator
    elif side in RMM:
        from rmm import mr
        from rmm.allocators.cupy import rmm_cupy_allocator
        from rmm.allocators.torch import rmm_torch_allocator

        resources = {
            "RMM pool": lambda: mr.PoolMemoryResource(mr.CudaMemoryResource(), 0),
            "RMM arena": lambda: mr.ArenaMemoryResource(mr.CudaMemoryResource(), ARENA_BYTES),
            "RMM async": mr.CudaAsyncMemoryResource,
        }
        mr.set_current_device_resource(resources[side]())
        for_torch, for_cupy = rmm_torch_allocator, rmm_cupy_allocator
    else:
        return
    torch.cuda.memory.change_current_allocator(for_torch)
    cupy.cuda.set_allocator(for_cupy)


def _transformer_steps(lengths: list[int]) -> tuple[list[float], int]:
    """The seconds of each training step, and the GPU's least free memory after one."""
    import torch

    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(512, 8, 2048, batch_first=True, device="cuda")
    model = torch.nn.TransformerEncoder(layer, 6)
    optimiser = torch.optim.AdamW(model.parameters())
    times, least_free = [], free_memory()
    for length in lengths:
        start = time.perf_counter()
        optimiser.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            model(torch.randn(64, length, 512, device="cuda")).square().mean().backward()
        optimiser.step()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
        least_free = min(least_free, free_memory())
    return times, least_free


def train(steps: int) -> tuple[float, int, int]:
    """A step's mean seconds, and the GPU's free memory at its least and when the model is gone."""
    lengths = (np.random.default_rng(0).integers(4, 17, steps) * 32).tolist()
    # The first round meets every length, and so loads every kernel.
    times, least_free = _transformer_steps(lengths * 2)
    gc.collect()
    time.sleep(1.5 * IDLE_SECONDS)
    return statistics.mean(times[steps:]), least_free, free_memory()


def ten_operations(size: int, calls: int) -> float:
    """The median seconds of ten CuPy operations, each of which makes an array of `size` bytes."""
    import cupy

    x, times = cupy.ones(size // 4, "f4"), []
    for _ in range(calls):
        start, y = time.perf_counter(), x
        for _ in range(5):
            y = (y + x) * x
        cupy.cuda.get_current_stream().synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def repeat_fit(preset: str, name: str, calls: int) -> tuple[float, int, int]:
    """A warm fit's median seconds, the bytes then held, and all the fits' driver allocations."""
    import ferrolane
    from ferrolane import memory

    X = np.random.default_rng(0).standard_normal((1_000_000, 128), np.float32)
    y, model = X[:, :4].argmax(axis=1), getattr(ferrolane, name)(**FITS[name])
    memory.configure(preset)
    with ferrolane.config_context(device="gpu"):
        model.fit(X, y)
        before = memory.statistics()
        times = timeit.repeat(lambda: model.fit(X, y), number=1, repeat=calls)
        after = memory.statistics()
    allocations = after["driver_allocations"] - before["driver_allocations"]
    return statistics.median(times), after["reserved"], allocations


def _c_functions(side: str) -> tuple[Any, Any]:
    if side in PRESETS:
        from ferrolane import _ferrolane

        ours = ctypes.CDLL(_ferrolane.__file__)
        return ours.ferrolane_torch_allocate, ours.ferrolane_torch_free
    from rmm.librmm import _logger

    theirs = ctypes.CDLL(str(Path(_logger.__file__).with_name("_torch_allocator.so")))
    return theirs.allocate, theirs.deallocate


def churn(side: str, library: str, live: int, on_default_stream: bool, pairs: int) -> float:
    """The median nanoseconds of a free and an allocation of up to 128 KiB, among `live` blocks."""
    import torch

    rng, count = np.random.default_rng(0), live + pairs
    sizes, victims = rng.integers(1, 128 << 10, count), rng.integers(0, live, count)
    stream = 0 if on_default_stream else torch.cuda.Stream().cuda_stream
    run = ctypes.CDLL(library).churn
    run.restype = ctypes.c_double
    numbers = map(ctypes.c_size_t, (stream, live, count, sizes.ctypes.data, victims.ctypes.data))
    arguments = (*_c_functions(side), *numbers)
    return float(statistics.median(run(*arguments) for _ in range(3)))


def take_turn(share: float) -> float | None:
    """Fill `share` of the GPU with tensors and drop them. Return the seconds; None if refused."""
    import torch

    count, start = int(share * torch.cuda.mem_get_info()[1] / GIB), time.perf_counter()
    try:
        tensors = [torch.ones(GIB, dtype=torch.uint8, device="cuda") for _ in range(count)]
    except (MemoryError, RuntimeError):
        return None
    torch.cuda.synchronize()
    del tensors
    return time.perf_counter() - start
