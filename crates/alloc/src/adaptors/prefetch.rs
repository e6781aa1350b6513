//! Moves managed memory to the GPU before it is used.

use ferrolane_driver::{DevicePtr, Stream};

use crate::error::Result;
use crate::resource::{MemoryResource, Resource};

/// Prefetches each block on its stream, where the GPU can. Put it outside any pool, so that
/// reused blocks are prefetched too.
#[derive(Debug)]
pub struct Prefetch {
    upstream: Resource,
}

impl Prefetch {
    /// Wraps a resource that gives managed memory.
    pub fn new(upstream: Resource) -> Self {
        Self { upstream }
    }
}

// SAFETY: blocks pass through unchanged.
unsafe impl MemoryResource for Prefetch {
    super::forward_to_upstream!();

    fn allocate(&self, bytes: usize, stream: &Stream) -> Result<DevicePtr> {
        let ptr = self.upstream.allocate(bytes, stream)?;
        if bytes > 0 && self.device().info().concurrent_managed_access {
            // SAFETY: the block is live, and on failure nobody else has seen it.
            unsafe {
                (self.device().prefetch(ptr, bytes, stream.handle()))
                    .inspect_err(|_| self.upstream.deallocate(ptr, bytes, stream))?;
            }
        }
        Ok(ptr)
    }

    unsafe fn deallocate(&self, ptr: DevicePtr, bytes: usize, stream: &Stream) {
        // SAFETY: the caller's promise.
        unsafe { self.upstream.deallocate(ptr, bytes, stream) }
    }

    fn describe(&self) -> String {
        format!("prefetch over {}", self.upstream.describe())
    }
}
