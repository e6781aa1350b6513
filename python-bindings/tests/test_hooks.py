"""The allocator's hooks on the fake driver. `test_gpu_hooks.py` has them in the real libraries."""

import ctypes
import logging
import signal
import sys

import pytest
from test_processes import run

from ferrolane import _ferrolane, memory

MIB = 1 << 20


class TorchBlock:
    """Calls the C functions as PyTorch does, but is told of a refusal by a null block."""

    def __init__(self, size, ordinal, stream, _owner):
        self.library = ctypes.CDLL(_ferrolane.__file__)
        self.library.ferrolane_torch_allocate.restype = ctypes.c_void_p
        self.request = ctypes.c_size_t(size), ordinal, ctypes.c_void_p(stream)
        self.ptr = self.library.ferrolane_torch_allocate(*self.request)
        if self.ptr is None:
            raise MemoryError

    def __del__(self):
        self.library.ferrolane_torch_free(ctypes.c_void_p(self.ptr), *self.request)


def allocator_of(hook):
    kind = {"torch": TorchBlock, "cupy": _ferrolane.DeviceBlock}[hook]
    return lambda size, stream=0: kind(size, 0, stream, None)


def logged():
    messages, handler = [], logging.Handler(logging.WARNING)
    handler.emit = lambda record: messages.append(record.getMessage())
    logging.getLogger("ferrolane").addHandler(handler)
    return messages


def a_callback_frees_something_and_the_request_is_tried_again(hook):
    allocate, asked = allocator_of(hook), []
    memory.configure(limit="8MiB")
    spare = [allocate(2 * MIB) for _ in range(4)]

    def free_one(size):
        asked.append(size)
        with pytest.raises(MemoryError):
            allocate(9 * MIB)
        return bool(spare and spare.pop())

    assert memory.on_out_of_memory(free_one) is None
    kept = allocate(2 * MIB)
    assert (asked, len(spare)) == ([2 * MIB], 3)
    with pytest.raises(MemoryError):
        allocate(9 * MIB)
    assert (asked[1:], spare, memory.statistics()["current"]) == ([9 * MIB] * 4, [], 2 * MIB)
    assert memory.on_out_of_memory(None) is free_one
    with pytest.raises(MemoryError):
        allocate(9 * MIB)
    assert len(asked) == 5
    del kept


def an_error_in_the_callback_is_not_lost(hook):
    unraisable = []
    sys.unraisablehook = lambda report: unraisable.append(report.exc_type)
    memory.configure(limit="1MiB")
    memory.on_out_of_memory(lambda size: 1 / 0)
    with pytest.raises(MemoryError if hook == "torch" else ZeroDivisionError):
        allocator_of(hook)(2 * MIB)
    assert unraisable == [ZeroDivisionError] * (hook == "torch")


def bypassing_the_pool_is_reported_once(hook):
    allocate, messages = allocator_of(hook), logged()
    for setting, value in [("max_block", 4096), ("max_pool", 20_000)]:
        memory.configure(**{"max_block": "1MiB", setting: value})
        kept = [allocate(16_384) for _ in range(40)]
        assert not messages
        for _ in range(100):
            allocate(16_384)
        [message] = messages
        assert f"raise {setting}" in message
        assert "FERROLANE_ALLOCATOR=elastic" in message
        del kept
        messages.clear()
    memory.configure(max_pool="1GiB")
    for _ in range(100):
        allocate(16_384)
    assert not messages


def a_capture_is_refused_and_stays_valid(hook):
    import fake_gpus as fake

    allocate = allocator_of(hook)
    memory.configure(max_block=4096)
    blocks = [allocate(size, 77) for size in (16, 8192)]
    with fake.capture(77):
        with pytest.raises(MemoryError if hook == "torch" else RuntimeError):
            allocate(16, 77)
        blocks.clear()
        memory.trim()
        allocate(16, 55)
        assert memory.statistics()["current"] == 16 + 8192
    allocate(16, 77)
    assert memory.statistics()["current"] == 0


def the_default_stream_is_left_alone_while_a_blocking_one_is_captured(hook):
    import fake_gpus as fake

    allocator_of(hook)(16)
    with fake.capture(77, blocking=True):
        memory.trim()
    assert memory.statistics()["reserved"] > 0
    ctypes.CDLL(_ferrolane.__file__).ferrolane_torch_empty_cache()
    assert memory.statistics()["reserved"] == 0


def a_block_of_two_streams_is_freed_behind_both():
    import fake_gpus as fake

    block = TorchBlock(16, 0, 55, None)
    with fake.capture(55):
        block.library.ferrolane_torch_record_stream(ctypes.c_void_p(block.ptr), ctypes.c_void_p(77))
    assert fake.take_awaited() == []
    del block
    assert (fake.take_awaited(), memory.statistics()["current"]) == ([77, 55], 0)


def running_out_empties_the_pools_that_were_replaced(hook):
    block, frees = (
        allocator_of(hook)(MIB),
        ctypes.c_int.in_dll(ctypes.CDLL("libcuda.so.1"), "frees"),
    )
    memory.configure(limit="1MiB")
    del block
    assert frees.value == 0
    with pytest.raises(MemoryError):
        allocator_of(hook)(2 * MIB)
    assert frees.value == 1


def elastic_falls_back_where_there_is_no_virtual_memory(hook):
    messages = logged()
    memory.configure("elastic", headroom="1MiB")
    allocator_of(hook)(16)
    assert memory.snapshot()["preset"] == "pool"
    assert any("lacks virtual memory" in message for message in messages)


def ctrl_c_while_a_message_is_logged_is_not_lost(hook):
    logging.getLogger("ferrolane").addFilter(lambda _: signal.raise_signal(signal.SIGINT))
    allocate = allocator_of(hook)
    memory.configure(max_block=4096)
    with pytest.raises(KeyboardInterrupt):
        for _ in range(200):
            allocate(16_384)


@pytest.mark.parametrize("hook", ["torch", "cupy"])
@pytest.mark.parametrize(
    "scenario",
    [
        a_callback_frees_something_and_the_request_is_tried_again,
        an_error_in_the_callback_is_not_lost,
        bypassing_the_pool_is_reported_once,
        ctrl_c_while_a_message_is_logged_is_not_lost,
        a_capture_is_refused_and_stays_valid,
        the_default_stream_is_left_alone_while_a_blocking_one_is_captured,
        running_out_empties_the_pools_that_were_replaced,
        elastic_falls_back_where_there_is_no_virtual_memory,
    ],
)
def test_on_a_fake_driver(scenario, hook, python, driver_folder):
    run(python, scenario, hook, LD_LIBRARY_PATH=str(driver_folder), FERROLANE_DEVICE="auto")


def test_a_recorded_stream(python, driver_folder):
    run(python, a_block_of_two_streams_is_freed_behind_both, LD_LIBRARY_PATH=str(driver_folder))


def test_a_callback_must_be_callable():
    with pytest.raises(TypeError, match="callable or None, not int"):
        memory.on_out_of_memory(3)
