"""Arrays on the GPU: importing them, and making results of the same kind."""

import sys
from functools import cache
from typing import Any

import numpy as np

from .._config import context
from .._ferrolane import DeviceArray, gpu_of

_CUDA_DEVICE_TYPES = (2, 13)  # DLPack's numbers for plain and for managed memory
_LEGACY_STREAM = 1
_DEFAULT_STREAMS = (0, _LEGACY_STREAM, 2)  # the last is each thread's own
_TORCH_NAMES = {
    name: np.dtype(name).str
    for kind in ("float", "int", "uint")
    for name in (f"{kind}{bits}" for bits in (8, 16, 32, 64))
    if name != "float8"
} | {"bool": "|b1", "bfloat16": "bfloat16"}


@cache
def _typestr_of(torch_type: object) -> str:
    return _TORCH_NAMES.get(str(torch_type).removeprefix("torch."), str(torch_type))


@cache
def _torch_type_of(dtype: np.dtype[Any]) -> object:
    return getattr(sys.modules["torch"], dtype.name)


def _torch_stream(card: int) -> Any:
    torch = sys.modules["torch"]
    # The public way builds a Stream object, which takes as long as a kernel's launch.
    raw = getattr(torch._C, "_cuda_getCurrentRawStream", None)
    return raw(card) if raw else torch.cuda.current_stream(card).cuda_stream


def _is(X: object, module: str, name: str) -> bool:
    return isinstance(X, getattr(sys.modules.get(module), name, ()))


def _dlpack_card(X: Any) -> int | None:
    try:
        kind, ordinal = X.__dlpack_device__()
    except (AttributeError, BufferError, TypeError, ValueError):
        return None
    return int(ordinal) if kind in _CUDA_DEVICE_TYPES else None


def _is_numba(X: object) -> bool:
    return getattr(type(X), "__cuda_ndarray__", False)


def _numba_gpu(ordinal: int) -> Any:
    """Outside this context manager Numba works on the current GPU, or else starts GPU 0."""
    return sys.modules["numba.cuda"].gpus[ordinal]


def streams_in_use(ordinal: int) -> list[tuple[int, object]]:
    """Where other libraries would now queue work on a GPU: each stream's handle and its owner."""
    streams: list[tuple[int, object]] = []
    if cupy := sys.modules.get("cupy"):
        stream = cupy.cuda.get_current_stream(ordinal)
        streams.append((stream.ptr, stream))
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        stream = torch.cuda.current_stream(ordinal)
        streams.append((stream.cuda_stream, stream))
    # The legacy stream waits for every default stream, and for every other blocking one.
    return [(_LEGACY_STREAM, None), *(each for each in streams if each[0] not in _DEFAULT_STREAMS)]


def is_on_gpu(X: Any) -> bool:
    if _is(X, "torch", "Tensor"):
        return bool(X.is_cuda and X.layout == sys.modules["torch"].strided)
    return _is_numba(X) or _dlpack_card(X) is not None or hasattr(X, "__cuda_array_interface__")


def borrow(X: Any) -> DeviceArray:
    """View X, behind the work that its library has queued on it."""
    if _is(X, "torch", "Tensor"):
        # Several times quicker than its DLPack export, which matters beside a 0.2 ms kernel.
        X, card = X.resolve_neg() if X.is_neg() else X, X.get_device()
        layout = X.data_ptr(), _typestr_of(X.dtype), X.shape, X.stride()
        return DeviceArray.on_their_stream(X, *layout, _torch_stream(card), card)
    if _is(X, "cupy", "ndarray"):
        # Its export waits for the current GPU's current stream, wherever the array is.
        with X.device:
            return DeviceArray.from_dlpack(X, X.device.id)
    # A Numba array has a stream of its own, which only the older interface names.
    card = None if _is_numba(X) else _dlpack_card(X)
    if card is not None:
        return DeviceArray.from_dlpack(X, card)
    interface = X.__cuda_array_interface__
    if interface.get("mask") is not None:
        raise ValueError("Masked device arrays are not supported.")
    # A producer that names no stream may still have work on the default one.
    stream = interface.get("stream") or _LEGACY_STREAM
    ptr, strides = interface["data"][0], interface.get("strides")
    card = gpu_of(ptr, context.get())
    return DeviceArray.from_interface(
        X, ptr, interface["typestr"], interface["shape"], strides, stream, card
    )


def empty_like(
    X: Any, view: DeviceArray, shape: tuple[int, ...], dtype: np.dtype[Any]
) -> tuple[Any, DeviceArray]:
    """An array to write results to, and a view of it. If it can, X's library makes and owns it."""
    if _is(X, "torch", "Tensor"):
        out = X.new_empty(shape, dtype=_torch_type_of(dtype))
        return out, view.on_same_stream(out, out.data_ptr(), dtype.str, shape)
    if _is(X, "cupy", "ndarray"):
        with X.device:
            out = sys.modules["cupy"].empty(shape, dtype)
    elif _is_numba(X):
        with _numba_gpu(view.ordinal):
            out = sys.modules["numba.cuda"].device_array(shape, dtype, stream=X.stream)
    else:
        out = view.empty_beside(shape, dtype.str)
        return out, out
    return out, borrow(out)


def adopt(X: Any, result: Any) -> Any:
    """A finished result as the kind of array that X is, if its library can take it."""
    if not isinstance(result, DeviceArray) or not hasattr(X, "__array_namespace__"):
        return result
    adopted = X.__array_namespace__().from_dlpack(result)
    # JAX computes on a stream that we cannot follow, so it gets a copy in memory of its own.
    return adopted.copy().block_until_ready() if _is(X, "jax", "Array") else adopted


def like(X: Any, result: Any) -> Any:
    """Numbers as an array of X's kind, if X is on a GPU. Anything else stays as it is."""
    if type(X) is np.ndarray or type(result) is not np.ndarray or result.dtype.kind not in "biuf":
        return result
    if not is_on_gpu(X):
        return result
    if _is(X, "torch", "Tensor"):
        return sys.modules["torch"].as_tensor(result, device=X.device)
    if _is(X, "cupy", "ndarray"):
        with X.device:
            return sys.modules["cupy"].asarray(result)
    if _is_numba(X):
        with _numba_gpu(borrow(X).ordinal):
            return sys.modules["numba.cuda"].to_device(result, X.stream)
    if hasattr(X, "__array_namespace__"):
        return X.__array_namespace__().asarray(result, device=X.device)
    return result


def to_host(array: Any, keeps_type: bool = False) -> Any:
    """A NumPy copy of an array that is on the GPU. Anything else comes back as it is.

    PyTorch's floats become float64. With `keeps_type` only the 16-bit ones change, to float32.
    """
    if not is_on_gpu(array):
        return array
    if _is(array, "torch", "Tensor"):
        if array.is_floating_point() and not (keeps_type and array.element_size() >= 4):
            array = array.float() if keeps_type else array.double()
        return array.detach().cpu().numpy()
    if _is(array, "cupy", "ndarray"):
        with array.device:
            return array.get()
    if isinstance(array, DeviceArray):
        return np.frombuffer(array.tobytes(), array.typestr).reshape(array.shape)
    if _is_numba(array):
        with _numba_gpu(gpu_of(array.__cuda_array_interface__["data"][0], context.get())):
            return array.copy_to_host()
    if not hasattr(array, "__array__"):
        raise TypeError(
            f"Cannot copy a {type(array).__name__} from the GPU; pass it as a NumPy array."
        )
    return np.asarray(array)
