//! Typed device memory that safe code cannot free under queued work.

use std::marker::PhantomData;
use std::ops::RangeBounds;
use std::sync::Mutex;

use bytemuck::Pod;
use ferrolane_driver::{DevicePtr, DriverError, Stream, release};

use crate::error::{AllocError, Result, byte_len};
use crate::lock;
use crate::resource::{Resource, check_same_gpu};

/// The streams that may have work queued on some memory.
#[derive(Debug)]
pub(crate) struct Users {
    pub home: Stream,
    others: Mutex<Vec<Stream>>,
}

impl Users {
    pub fn new(home: &Stream) -> Self {
        Self { home: home.clone(), others: Mutex::default() }
    }

    fn add(&self, stream: &Stream) -> Result<()> {
        if stream.id() == self.home.id() {
            return Ok(());
        }
        stream.follow(&self.home)?;
        let mut others = lock(&self.others);
        if others.iter().all(|other| other.id() != stream.id()) {
            others.push(stream.clone());
        }
        Ok(())
    }

    /// Like [`joined`](Self::joined), and ends the other streams' use.
    pub fn reclaim(&mut self) -> std::result::Result<&Stream, DriverError> {
        self.joined()?;
        self.others = Mutex::default();
        Ok(&self.home)
    }

    /// Orders the home stream after all use on the others, and returns it.
    pub fn joined(&self) -> std::result::Result<&Stream, DriverError> {
        self.home.device().usable()?;
        let others = lock(&self.others).clone();
        others.iter().try_for_each(|other| self.home.follow(other))?;
        Ok(&self.home)
    }
}

/// An owned array on the GPU, freed in the order of the stream that it was made on.
#[derive(Debug)]
pub struct DeviceBuffer<T> {
    ptr: DevicePtr,
    len: usize,
    users: Users,
    resource: Resource,
    element: PhantomData<T>,
}

/// Part of a buffer.
#[derive(Clone, Copy, Debug)]
pub struct DeviceSlice<'a, T> {
    ptr: DevicePtr,
    len: usize,
    users: &'a Users,
    element: PhantomData<T>,
}

impl<T: Pod> DeviceBuffer<T> {
    /// Allocates `len` elements with arbitrary contents.
    pub fn new(resource: &Resource, len: usize, stream: &Stream) -> Result<Self> {
        check_same_gpu(resource.device(), stream)?;
        let bytes = byte_len::<T>(len)?;
        let ptr = if bytes == 0 { 0 } else { resource.allocate(bytes, stream)? };
        Ok(Self {
            ptr,
            len,
            users: Users::new(stream),
            resource: resource.clone(),
            element: PhantomData,
        })
    }

    /// The address, which is 0 if the buffer is empty.
    pub fn ptr(&self) -> DevicePtr {
        self.ptr
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The stream that the buffer was made on, and is freed on.
    pub fn stream(&self) -> &Stream {
        &self.users.home
    }

    pub(crate) fn users(&self) -> &Users {
        &self.users
    }

    /// The whole buffer.
    pub fn as_slice(&self) -> DeviceSlice<'_, T> {
        DeviceSlice::new(self.ptr, self.len, &self.users)
    }

    /// Copies from the host, and waits for that.
    pub fn copy_from_host(&mut self, source: &[T]) -> Result<()> {
        self.users.reclaim()?;
        self.as_slice().write_from_host(source)
    }

    /// Queues a copy from device memory.
    pub fn copy_from_device(&mut self, source: DeviceSlice<'_, T>) -> Result<()> {
        check_lengths(source.len, self.len)?;
        self.copy_from_device_at(0, source)
    }

    /// Queues a copy from device memory to the elements from `start` on.
    pub fn copy_from_device_at(&mut self, start: usize, source: DeviceSlice<'_, T>) -> Result<()> {
        self.users.reclaim()?;
        let too_long =
            AllocError::LengthMismatch { from: source.len, to: self.len.saturating_sub(start) };
        self.as_slice()
            .get(start..start.saturating_add(source.len))
            .ok_or(too_long)?
            .write_from_device(source)
    }

    /// Queues a write of `value` to every byte.
    pub fn fill_bytes(&mut self, value: u8) -> Result<()> {
        let (stream, bytes) = (self.users.reclaim()?, self.len * size_of::<T>());
        if bytes > 0 {
            // SAFETY: the block is ours, and is freed in this stream's order.
            unsafe { stream.device().fill(self.ptr, value, bytes, stream.handle()) }?;
        }
        Ok(())
    }

    /// Waits for queued work, and copies to the host.
    pub fn to_vec(&self) -> Result<Vec<T>> {
        self.as_slice().to_vec()
    }
}

impl<T> Drop for DeviceBuffer<T> {
    fn drop(&mut self) {
        let bytes = self.len * size_of::<T>();
        if bytes > 0 && release("a device buffer", || self.users.joined().map(drop)) {
            // SAFETY: the block is ours, and the home stream now follows every use of it.
            unsafe { self.resource.deallocate(self.ptr, bytes, &self.users.home) }
        }
    }
}

impl<'a, T: Pod> DeviceSlice<'a, T> {
    pub(crate) fn new(ptr: DevicePtr, len: usize, users: &'a Users) -> Self {
        Self { ptr, len, users, element: PhantomData }
    }

    /// The address of the first element.
    pub fn ptr(&self) -> DevicePtr {
        self.ptr
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The buffer's own stream, after ordering it behind all declared use on others.
    pub fn ready_stream(&self) -> Result<&'a Stream> {
        Ok(self.users.joined()?)
    }

    /// The elements in `range`, or `None` if that is out of bounds.
    pub fn get(&self, range: impl RangeBounds<usize>) -> Option<Self> {
        use std::ops::Bound::*;
        let start = match range.start_bound() {
            Included(&start) => start,
            Excluded(&before) => before.checked_add(1)?,
            Unbounded => 0,
        };
        let end = match range.end_bound() {
            Included(&last) => last.checked_add(1)?,
            Excluded(&end) => end,
            Unbounded => self.len,
        };
        (start <= end && end <= self.len)
            .then(|| Self::new(self.ptr + (start * size_of::<T>()) as u64, end - start, self.users))
    }

    /// Declares use on a second stream, and returns the address to use there.
    ///
    /// `stream` first waits for the work queued on the buffer's own. The buffer's later copies, and
    /// its free, wait for `stream`. The use lasts until the buffer is next written by one of its
    /// own methods.
    pub fn use_on(&self, stream: &Stream) -> Result<DevicePtr> {
        check_same_gpu(self.users.home.device(), stream)?;
        self.users.add(stream).map(|()| self.ptr)
    }

    /// Waits for queued work, and copies to `target`.
    pub fn copy_to_host(&self, target: &mut [T]) -> Result<()> {
        check_lengths(self.len, target.len())?;
        // SAFETY: both ranges have this length, and the copy ends within the borrow of `target`.
        unsafe { self.copy_and_wait(target.as_mut_ptr() as DevicePtr, self.ptr) }
    }

    /// Waits for queued work, and copies to the host.
    pub fn to_vec(&self) -> Result<Vec<T>> {
        let too_large = |()| AllocError::TooLarge { len: self.len, element_bytes: size_of::<T>() };
        let mut values = bytemuck::allocation::try_zeroed_vec(self.len).map_err(too_large)?;
        self.copy_to_host(&mut values).map(|()| values)
    }

    pub(crate) fn write_from_host(&self, source: &[T]) -> Result<()> {
        check_lengths(source.len(), self.len)?;
        // SAFETY: both ranges have this length, and the copy ends within the borrow of `source`.
        unsafe { self.copy_and_wait(self.ptr, source.as_ptr() as DevicePtr) }
    }

    pub(crate) fn write_from_device(&self, source: DeviceSlice<'_, T>) -> Result<()> {
        check_lengths(source.len, self.len)?;
        check_same_gpu(self.users.home.device(), source.ready_stream()?)?;
        let (ours, theirs) = (self.ready_stream()?, &source.users.home);
        ours.follow(theirs)?;
        // SAFETY: both ranges have this length, and both buffers are freed behind this copy.
        unsafe { self.queue_copy(self.ptr, source.ptr) }?;
        Ok(theirs.follow(ours).or_else(|_| ours.synchronize())?)
    }

    /// # Safety
    ///
    /// Both addresses are valid for this slice's length until the copy has run.
    pub(crate) unsafe fn queue_copy(&self, to: DevicePtr, from: DevicePtr) -> Result<()> {
        let (stream, bytes) = (self.ready_stream()?, self.len * size_of::<T>());
        if bytes > 0 {
            // SAFETY: the caller's promise.
            unsafe { stream.device().copy(to, from, bytes, stream.handle()) }?;
        }
        Ok(())
    }

    /// # Safety
    ///
    /// Both addresses are valid for this slice's length during the call.
    unsafe fn copy_and_wait(&self, to: DevicePtr, from: DevicePtr) -> Result<()> {
        // SAFETY: the caller's promise, and the wait below.
        unsafe { self.queue_copy(to, from) }?;
        let stream = &self.users.home;
        Ok(stream.synchronize_with_retry()?)
    }
}

pub(crate) fn check_lengths(from: usize, to: usize) -> Result<()> {
    if from == to { Ok(()) } else { Err(AllocError::LengthMismatch { from, to }) }
}
