//! Plain and managed memory, straight from the driver and straight back.

use std::sync::Mutex;

use ferrolane_driver::{Device, DevicePtr, Heap, Stream, release};

use crate::error::{AllocError, RefusedBy, Result, byte_len};
use crate::lock;
use crate::resource::{MemoryResource, Usage};

/// One driver call for each allocation. A free waits for its stream.
#[derive(Debug)]
pub struct Direct {
    device: Device,
    heap: Heap,
    /// The driver grants managed memory that it cannot back, so we count it ourselves.
    within_free_memory: bool,
    state: Mutex<State>,
}

#[derive(Debug, Default)]
struct State {
    usage: Usage,
    /// The GPU's free memory when we last held nothing.
    free_when_empty: usize,
}

impl Direct {
    /// Plain device memory.
    pub fn plain(device: &Device) -> Self {
        Self {
            device: device.clone(),
            heap: Heap::Plain,
            within_free_memory: false,
            state: Mutex::default(),
        }
    }

    /// Managed memory. Unless `oversubscribe` is set, it refuses more than the GPU has free.
    pub fn managed(device: &Device, oversubscribe: bool) -> Self {
        Self { heap: Heap::Managed, within_free_memory: !oversubscribe, ..Self::plain(device) }
    }

    /// Counts `bytes` as held, and returns what was held before.
    fn admit(&self, bytes: usize) -> Result<usize> {
        let free = self.within_free_memory.then(|| self.device.free_memory()).transpose()?;
        let mut state = lock(&self.state);
        let held = state.usage.reserved;
        if let Some(free) = free {
            // Managed pages take no device memory until touched, so `free` alone would let any
            // number of untouched blocks through. It still shows what others have taken since.
            state.free_when_empty = if held == 0 { free } else { state.free_when_empty.max(free) };
            let room = free.min(state.free_when_empty.saturating_sub(held));
            if bytes > room {
                return Err(AllocError::out_of_memory(bytes, held, RefusedBy::FreeMemory(room)));
            }
        }
        state.usage.reserved += bytes;
        Ok(held)
    }
}

// SAFETY: the driver's blocks are aligned and disjoint, and a free waits for the stream.
unsafe impl MemoryResource for Direct {
    fn device(&self) -> &Device {
        &self.device
    }

    fn allocate(&self, bytes: usize, _stream: &Stream) -> Result<DevicePtr> {
        self.device.usable()?;
        let held = self.admit(byte_len::<u8>(bytes)?)?;
        let result = self.device.allocate(self.heap, bytes.max(1));
        let usage = &mut lock(&self.state).usage;
        match result {
            Ok(_) => usage.driver_allocations += 1,
            Err(_) => usage.reserved -= bytes,
        }
        result.map_err(|error| AllocError::from_allocation(error, bytes, held))
    }

    unsafe fn deallocate(&self, ptr: DevicePtr, bytes: usize, stream: &Stream) {
        // SAFETY: the caller owns the block, and its last use has run.
        let free =
            || stream.synchronize().and_then(|()| unsafe { self.device.free(self.heap, ptr) });
        if release("device memory", free) {
            let usage = &mut lock(&self.state).usage;
            usage.reserved -= bytes;
            usage.driver_frees += 1;
        }
    }

    fn usage(&self) -> Usage {
        if self.device.is_inherited() { Usage::default() } else { lock(&self.state).usage }
    }

    fn describe(&self) -> String {
        if self.heap == Heap::Managed { "managed memory" } else { "plain device memory" }.into()
    }
}
