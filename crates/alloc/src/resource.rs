//! The one interface that every resource and adaptor has.

use std::fmt::Debug;
use std::sync::Arc;

use ferrolane_driver::{Device, DevicePtr, Stream};

use crate::error::{AllocError, Result};

/// Every block starts at a multiple of this many bytes.
pub const ALIGNMENT: usize = 256;

/// A shared [`MemoryResource`].
pub type Resource = Arc<dyn MemoryResource>;

/// Allocates and frees device memory in stream order.
///
/// # Safety
///
/// A block from `allocate` is aligned to [`ALIGNMENT`], overlaps no other live block, and is valid
/// for work queued on the given stream from then on. A freed block is not reused or released
/// ahead of the work that was queued on the freeing stream.
pub unsafe trait MemoryResource: Debug + Send + Sync {
    /// The GPU.
    fn device(&self) -> &Device;

    /// A block of at least `bytes` for use on `stream`, which is on the same GPU.
    fn allocate(&self, bytes: usize, stream: &Stream) -> Result<DevicePtr>;

    /// Frees a block once the work now queued on `stream` has run.
    ///
    /// # Safety
    ///
    /// `ptr` and `bytes` are those of a live block from this resource, and every use of the block
    /// is ordered before the end of `stream`.
    unsafe fn deallocate(&self, ptr: DevicePtr, bytes: usize, stream: &Stream);

    /// Waits for pending frees, and gives back all the memory that it can.
    fn trim(&self) {}

    /// What the stack holds from the driver.
    fn usage(&self) -> Usage {
        Usage::default()
    }

    /// The stack in words, outermost first.
    fn describe(&self) -> String {
        std::any::type_name::<Self>().into()
    }
}

/// What a stack of resources holds, and what it has asked of the driver.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub struct Usage {
    /// Bytes held from the driver, in use or not.
    pub reserved: usize,
    /// The part of `reserved` that waits for reuse.
    pub cached: usize,
    /// Requests served from cached memory.
    pub hits: u64,
    /// Allocating driver calls that succeeded.
    pub driver_allocations: u64,
    /// Freeing driver calls.
    pub driver_frees: u64,
}

pub(crate) fn check_same_gpu(device: &Device, stream: &Stream) -> Result<()> {
    if device == stream.device() {
        return Ok(());
    }
    Err(AllocError::WrongDevice {
        stream: stream.device().info().ordinal,
        memory: device.info().ordinal,
    })
}
