//! The boundary to CUDA.

use std::ffi::CStr;
use std::fmt::Debug;

use crate::error::DriverError;
use crate::types::*;

pub(crate) type Result<T> = std::result::Result<T, DriverError>;

/// One GPU, through its primary context. Any thread may call; its current context is kept.
///
/// A graph capture on a stream that a call does not name survives every call but `synchronize`.
///
/// # Safety
///
/// All `unsafe` methods share one contract:
/// - each handle is live and belongs to this GPU;
/// - each address range is valid for the access, and stays so until the queued work has run;
/// - nothing is freed or unmapped while queued work may still use it, except by `pool_free`.
#[allow(clippy::missing_safety_doc)]
pub trait Driver: Debug + Send + Sync {
    /// The GPU's properties.
    fn info(&self) -> &DeviceInfo;
    /// Fails if no call can succeed any more. Takes no lock and does not call CUDA.
    fn usable(&self) -> Result<()>;
    /// Bytes of device memory that no process holds.
    fn free_memory(&self) -> Result<usize>;
    /// Waits for all work in the context.
    fn synchronize(&self) -> Result<()>;
    /// Does nothing, since every call already leaves other threads' graph captures valid.
    fn ignore_graph_captures(&self) -> Result<()> {
        Ok(())
    }
    /// Classifies any address.
    fn pointer_info(&self, ptr: DevicePtr) -> Result<PointerInfo>;

    /// Allocates `bytes`, which is not zero, aligned to at least 256.
    fn allocate(&self, heap: Heap, bytes: usize) -> Result<DevicePtr>;
    /// Frees what `allocate` gave.
    unsafe fn free(&self, heap: Heap, ptr: DevicePtr) -> Result<()>;
    /// Queues a migration of managed memory to this GPU.
    unsafe fn prefetch(&self, ptr: DevicePtr, bytes: usize, stream: StreamHandle) -> Result<()>;

    /// Makes a private stream-ordered pool that keeps up to `release_threshold` bytes.
    fn pool_create(&self, release_threshold: usize) -> Result<PoolHandle>;
    /// Destroys a pool once its last block is freed.
    unsafe fn pool_destroy(&self, pool: PoolHandle) -> Result<()>;
    /// Allocates in stream order.
    unsafe fn pool_allocate(
        &self,
        pool: PoolHandle,
        bytes: usize,
        stream: StreamHandle,
    ) -> Result<DevicePtr>;
    /// Frees in stream order.
    unsafe fn pool_free(&self, ptr: DevicePtr, stream: StreamHandle) -> Result<()>;
    /// Gives a pool's unused memory back.
    unsafe fn pool_trim(&self, pool: PoolHandle) -> Result<()>;
    /// Bytes that a pool holds, in use or not.
    unsafe fn pool_reserved(&self, pool: PoolHandle) -> Result<usize>;

    /// Reserves addresses with no memory behind them. Sizes are multiples of the granularity.
    fn reserve(&self, bytes: usize) -> Result<DevicePtr>;
    /// Frees a whole reservation, in which nothing is mapped.
    unsafe fn unreserve(&self, ptr: DevicePtr, bytes: usize) -> Result<()>;
    /// Puts new readable and writable memory behind reserved addresses, or changes nothing.
    unsafe fn map(&self, ptr: DevicePtr, bytes: usize) -> Result<()>;
    /// Frees exactly one earlier `map`.
    unsafe fn unmap(&self, ptr: DevicePtr, bytes: usize) -> Result<()>;

    /// Makes a stream that does not synchronise with the legacy default stream.
    fn stream_create(&self) -> Result<StreamHandle>;
    /// Destroys a stream. Its queued work still runs, and its handle may be given out again.
    unsafe fn stream_destroy(&self, stream: StreamHandle) -> Result<()>;
    /// A number that no other stream of this process ever has.
    unsafe fn stream_id(&self, stream: StreamHandle) -> Result<u64>;
    /// Whether using `stream` now would join or invalidate a graph capture.
    unsafe fn stream_is_capturing(&self, stream: StreamHandle) -> Result<bool>;
    /// Whether all queued work has run.
    unsafe fn stream_query(&self, stream: StreamHandle) -> Result<bool>;
    /// Waits for all queued work.
    unsafe fn stream_synchronize(&self, stream: StreamHandle) -> Result<()>;
    /// Makes later work on `stream` wait for what `event` has captured so far.
    unsafe fn stream_wait(&self, stream: StreamHandle, event: EventHandle) -> Result<()>;

    /// Makes an event without timing.
    fn event_create(&self) -> Result<EventHandle>;
    /// Destroys an event.
    unsafe fn event_destroy(&self, event: EventHandle) -> Result<()>;
    /// Captures the work queued on `stream`.
    unsafe fn event_record(&self, event: EventHandle, stream: StreamHandle) -> Result<()>;
    /// Whether the captured work has run.
    unsafe fn event_query(&self, event: EventHandle) -> Result<bool>;
    /// Waits for the captured work.
    unsafe fn event_synchronize(&self, event: EventHandle) -> Result<()>;

    /// Queues a copy between any two kinds of memory.
    unsafe fn copy(
        &self,
        dst: DevicePtr,
        src: DevicePtr,
        bytes: usize,
        stream: StreamHandle,
    ) -> Result<()>;
    /// Queues a write of `value` to every byte.
    unsafe fn fill(
        &self,
        dst: DevicePtr,
        value: u8,
        bytes: usize,
        stream: StreamHandle,
    ) -> Result<()>;

    /// Compiles PTX for this GPU. The module lasts as long as the process.
    fn load_module(&self, ptx: &CStr) -> Result<ModuleHandle>;
    /// Finds a kernel.
    unsafe fn function(&self, module: ModuleHandle, name: &CStr) -> Result<FunctionHandle>;
    /// Queues a kernel whose only parameter is a struct with the bytes `params`.
    unsafe fn launch(
        &self,
        function: FunctionHandle,
        grid: Grid,
        params: &[u8],
        stream: StreamHandle,
    ) -> Result<()>;
}
