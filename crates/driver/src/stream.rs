//! Streams and events that own their handles.

use std::any::Any;
use std::sync::Arc;
use std::thread::{self, ThreadId};

use crate::device::Device;
use crate::driver::Result;
use crate::error::release;
use crate::types::{EventHandle, StreamHandle};

/// A queue of GPU work. Clones share it; one that we made is destroyed with its last clone.
#[derive(Clone, Debug)]
pub struct Stream(Arc<Inner>);

#[derive(Debug)]
struct Inner {
    device: Device,
    handle: StreamHandle,
    id: u64,
    origin: Origin,
}

#[derive(Debug)]
enum Origin {
    Made,
    /// Another library's, which lives as long as this value does.
    Adopted(#[allow(dead_code)] Box<dyn Any + Send + Sync>),
    Foreign,
    DefaultOf(ThreadId),
}

impl Stream {
    /// Makes a stream that does not synchronise with the default streams.
    pub fn new(device: &Device) -> Result<Self> {
        let handle = device.stream_create()?;
        let mut inner = Inner { device: device.clone(), handle, id: 0, origin: Origin::Made };
        // SAFETY: just made. On failure `inner` destroys it.
        inner.id = unsafe { device.stream_id(handle) }?;
        Ok(Self(Arc::new(inner)))
    }

    /// Wraps a stream that another library owns. Handle 0 means the legacy default stream.
    ///
    /// # Safety
    ///
    /// The stream belongs to the GPU's primary context, and outlives the result and its clones,
    /// buffers included. Allocators keep no clone, so it may go as soon as the last buffer has.
    pub unsafe fn borrow(device: &Device, handle: StreamHandle) -> Result<Self> {
        let (handle, origin) = match handle {
            StreamHandle(0) => (StreamHandle::LEGACY, Origin::Foreign),
            StreamHandle::PER_THREAD => (handle, Origin::DefaultOf(thread::current().id())),
            _ => (handle, Origin::Foreign),
        };
        // SAFETY: the caller's promise.
        let id = unsafe { device.stream_id(handle) }?;
        Ok(Self(Arc::new(Inner { device: device.clone(), handle, id, origin })))
    }

    /// Wraps another library's stream together with the value that owns it. It is then as safe, and
    /// as cheap to allocate on, as one of our own.
    ///
    /// # Safety
    ///
    /// `handle` is the legacy stream, or a created stream of the GPU's primary context that lives as
    /// long as `owner`.
    pub unsafe fn adopt(
        device: &Device,
        handle: StreamHandle,
        owner: impl Any + Send + Sync,
    ) -> Result<Self> {
        // SAFETY: the caller's promise.
        let id = unsafe { device.stream_id(handle) }?;
        Ok(Self(Arc::new(Inner {
            device: device.clone(),
            handle,
            id,
            origin: Origin::Adopted(Box::new(owner)),
        })))
    }

    /// The GPU.
    #[inline]
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    /// The handle to queue work on from this thread.
    ///
    /// One thread cannot name another's default stream. It gets the legacy stream, which CUDA
    /// orders against every per-thread stream in both directions.
    #[inline]
    pub fn handle(&self) -> StreamHandle {
        match self.0.origin {
            Origin::DefaultOf(owner) if owner != thread::current().id() => StreamHandle::LEGACY,
            _ => self.0.handle,
        }
    }

    /// A number that, unlike the handle, is never given to another stream.
    #[inline]
    pub fn id(&self) -> u64 {
        self.0.id
    }

    /// Whether holding a clone keeps the stream alive.
    #[inline]
    #[doc(hidden)]
    pub fn is_owned(&self) -> bool {
        matches!(self.0.origin, Origin::Made | Origin::Adopted(_))
    }

    /// Whether all queued work has run.
    pub fn is_idle(&self) -> Result<bool> {
        // SAFETY: the handle lives as long as `self`.
        unsafe { self.device().stream_query(self.handle()) }
    }

    /// Whether another library is capturing its stream into a graph, or one that it would wait for.
    pub fn is_capturing(&self) -> Result<bool> {
        if let Origin::Made = self.0.origin {
            return Ok(false);
        }
        // SAFETY: the handle lives as long as `self`.
        unsafe { self.device().stream_is_capturing(self.handle()) }
    }

    /// Waits for all queued work.
    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the handle lives as long as `self`.
        unsafe { self.device().stream_synchronize(self.handle()) }
    }

    /// Waits for all queued work, and once more after an error, since that work may use borrowed memory.
    #[doc(hidden)]
    pub fn synchronize_with_retry(&self) -> Result<()> {
        self.synchronize().or_else(|_| self.synchronize())
    }

    /// A new event that captures the work queued so far.
    pub fn record(&self) -> Result<Event> {
        let event = Event::new(self.device())?;
        event.record(self)?;
        Ok(event)
    }

    /// Makes later work wait for what `event` has captured.
    pub fn wait(&self, event: &Event) -> Result<()> {
        // SAFETY: both handles are live, and CUDA allows an event of another GPU here.
        unsafe { self.device().stream_wait(self.handle(), event.handle) }
    }

    /// Makes later work wait for the work queued on `other` so far.
    pub fn follow(&self, other: &Stream) -> Result<()> {
        if self.id() == other.id() { Ok(()) } else { self.wait(&other.record()?) }
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        if let Origin::Made = self.origin {
            // SAFETY: we made the stream, and this was its last user.
            release("a stream", || unsafe { self.device.stream_destroy(self.handle) });
        }
    }
}

/// A point in a stream's queue. It stays valid after the stream is destroyed.
#[derive(Debug)]
pub struct Event {
    device: Device,
    handle: EventHandle,
}

impl Event {
    /// An event that has captured nothing, and so is complete.
    pub fn new(device: &Device) -> Result<Self> {
        Ok(Self { device: device.clone(), handle: device.event_create()? })
    }

    /// Captures the work queued on `stream`, in place of what it held.
    pub fn record(&self, stream: &Stream) -> Result<()> {
        // SAFETY: both handles are live; CUDA reports a stream of another GPU as an error.
        unsafe { self.device.event_record(self.handle, stream.handle()) }
    }

    /// Whether the captured work has run.
    pub fn is_complete(&self) -> Result<bool> {
        // SAFETY: the handle lives as long as `self`.
        unsafe { self.device.event_query(self.handle) }
    }

    /// Waits for the captured work.
    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the handle lives as long as `self`.
        unsafe { self.device.event_synchronize(self.handle) }
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: we made the event, and this was its last user.
        release("an event", || unsafe { self.device.event_destroy(self.handle) });
    }
}
