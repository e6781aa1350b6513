//! Typed pinned memory that the host cannot touch while the GPU may be using it.

use std::marker::PhantomData;
use std::ptr::NonNull;
use std::sync::Arc;

use bytemuck::Pod;
use ferrolane_driver::{DevicePtr, Stream, release};

use super::{Block, Inner};
use crate::buffer::{DeviceBuffer, DeviceSlice, check_lengths};
use crate::error::Result;

/// An array in page-locked host memory, which the GPU reads and writes at the bus's full rate.
#[derive(Debug)]
pub struct PinnedBuffer<T> {
    /// `None` if empty.
    block: Option<Block>,
    len: usize,
    cache: Arc<Inner>,
    /// Streams with work on the block that the host has not waited for.
    users: Vec<Stream>,
    element: PhantomData<T>,
}

impl<T: Pod> PinnedBuffer<T> {
    pub(super) fn new(block: Option<Block>, len: usize, cache: &Arc<Inner>) -> Self {
        const { assert!(align_of::<T>() <= crate::ALIGNMENT) };
        Self { block, len, cache: cache.clone(), users: Vec::new(), element: PhantomData }
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Bytes pinned for this buffer, rounding included.
    pub fn pinned_bytes(&self) -> usize {
        self.block.as_ref().map_or(0, |block| block.bytes)
    }

    fn ptr(&self) -> *mut T {
        self.block.as_ref().map_or(NonNull::dangling().as_ptr(), |block| block.ptr as *mut T)
    }

    /// Waits for the streams that use the buffer, and gives the host its contents.
    pub fn host(&mut self) -> Result<&mut [T]> {
        // A forked child does not inherit pinned pages.
        self.cache.device.usable()?;
        while let Some(stream) = self.users.last() {
            stream.synchronize()?;
            self.users.pop();
        }
        // SAFETY: the block holds `len` aligned elements, any bytes are a valid `T`, and no
        // declared work on it is left.
        Ok(unsafe { std::slice::from_raw_parts_mut(self.ptr(), self.len) })
    }

    /// Declares use on `stream` until the next [`host`](Self::host), and returns the address.
    pub fn use_on(&mut self, stream: &Stream) -> DevicePtr {
        if self.users.iter().all(|user| user.id() != stream.id()) {
            self.users.push(stream.clone());
        }
        self.ptr() as DevicePtr
    }

    /// Queues a copy to `target`, on its stream.
    pub fn copy_to_device(&mut self, target: &mut DeviceBuffer<T>) -> Result<()> {
        let from = self.join(target.as_slice())?;
        // SAFETY: the lengths are equal, and both buffers outlast work on this stream.
        unsafe { target.as_slice().queue_copy(target.ptr(), from) }
    }

    /// Queues a copy from `source`, on its stream.
    pub fn copy_from_device(&mut self, source: DeviceSlice<'_, T>) -> Result<()> {
        let to = self.join(source)?;
        // SAFETY: the lengths are equal, and both buffers outlast work on this stream.
        unsafe { source.queue_copy(to, source.ptr()) }
    }

    /// Orders the stream of `other` after this buffer's users, and adds it to them.
    fn join(&mut self, other: DeviceSlice<'_, T>) -> Result<DevicePtr> {
        check_lengths(self.len, other.len())?;
        let stream = other.ready_stream()?;
        self.users.iter().try_for_each(|user| stream.follow(user))?;
        Ok(self.use_on(stream))
    }
}

impl<T> Drop for PinnedBuffer<T> {
    fn drop(&mut self) {
        let Some(mut block) = self.block.take() else { return };
        for stream in &self.users {
            match stream.record() {
                Ok(fence) => block.fences.push(fence),
                Err(_) if release("pinned memory", || stream.synchronize()) => {}
                Err(_) => return,
            }
        }
        self.cache.take_back(block);
    }
}
