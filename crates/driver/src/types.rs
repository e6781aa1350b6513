//! Plain data that crosses the driver boundary.

use std::ops::Range;

/// An address in the unified address space: device, managed, pinned or pageable memory.
pub type DevicePtr = u64;

/// A `CUstream`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct StreamHandle(pub usize);

impl StreamHandle {
    /// The legacy default stream.
    pub const LEGACY: Self = Self(1);
    /// The default stream of whichever thread makes the call.
    pub const PER_THREAD: Self = Self(2);
}

/// A `CUevent`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct EventHandle(pub usize);

/// A `CUmemoryPool`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PoolHandle(pub usize);

/// A `CUmodule`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ModuleHandle(pub usize);

/// A `CUfunction`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FunctionHandle(pub usize);

/// What a GPU is and can do.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// Position among the visible GPUs.
    pub ordinal: u32,
    /// The marketing name.
    pub name: String,
    /// Compute capability, as (major, minor).
    pub capability: (u32, u32),
    /// The CUDA version that the driver supports, as (major, minor).
    pub driver_version: (u32, u32),
    /// Streaming multiprocessors.
    pub multiprocessors: u32,
    /// Peak clock in kHz.
    pub clock_khz: u32,
    /// Device memory in bytes.
    pub total_memory: usize,
    /// The most shared memory that a block can have, in bytes.
    pub max_shared_memory: usize,
    /// Whether host and device may touch managed memory at once, which prefetching needs.
    pub concurrent_managed_access: bool,
    /// Whether the stream-ordered allocator is available.
    pub memory_pools: bool,
    /// The mapping granularity in bytes, if the GPU has virtual memory management.
    pub virtual_granularity: Option<usize>,
}

/// Memory that is allocated and freed by one synchronous call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Heap {
    /// Plain device memory.
    Plain,
    /// Managed memory, which migrates between host and device.
    Managed,
    /// Page-locked host memory that the device can address.
    Pinned,
}

/// What an address points at.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum PointerKind {
    /// Ordinary host memory, or an address that the driver does not know.
    Pageable,
    /// Page-locked host memory.
    Pinned,
    /// Plain device memory.
    Plain,
    /// Managed memory.
    Managed,
    /// Device memory from a driver pool.
    StreamOrdered,
    /// Device memory mapped into reserved addresses.
    Virtual,
}

/// The driver's knowledge of an address.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PointerInfo {
    /// The kind of memory.
    pub kind: PointerKind,
    /// The GPU that it belongs to; `None` for pageable memory.
    pub device: Option<u32>,
    /// The allocation that holds the address (for virtual memory, the mapping); empty if pageable.
    pub extent: Range<DevicePtr>,
}

impl PointerInfo {
    pub(crate) const PAGEABLE: Self =
        Self { kind: PointerKind::Pageable, device: None, extent: 0..0 };
}

/// The one-dimensional shape of a kernel launch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Grid {
    /// Thread blocks.
    pub blocks: u32,
    /// Threads in a block.
    pub threads: u32,
    /// Dynamic shared memory for each block. A kernel that has any has no static shared memory.
    pub shared_bytes: u32,
}

impl Grid {
    /// With no dynamic shared memory. A launch of more blocks than CUDA allows fails.
    pub fn new(blocks: usize, threads: u32) -> Self {
        Self { blocks: blocks.try_into().unwrap_or(u32::MAX), threads, shared_bytes: 0 }
    }
}
