//! A log of every request, in the CSV columns that RMM writes and replays.

use std::fmt;
use std::io::{self, Write};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::SystemTime;

use ferrolane_driver::{DevicePtr, Stream};

use crate::error::Result;
use crate::lock;
use crate::resource::{MemoryResource, Resource};

/// Writes `Thread,Time,Action,Pointer,Size,Stream`, one whole line for each request.
///
/// `Time` is the time of day in UTC. `Stream` is the stream's id, since handles are recycled.
pub struct Trace {
    upstream: Resource,
    /// `None` once a write has failed.
    sink: Mutex<Option<Box<dyn Write + Send>>>,
}

impl Trace {
    /// Writes the header to `sink`.
    pub fn new(upstream: Resource, mut sink: impl Write + Send + 'static) -> io::Result<Self> {
        sink.write_all(b"Thread,Time,Action,Pointer,Size,Stream\n")?;
        Ok(Self { upstream, sink: Mutex::new(Some(Box::new(sink))) })
    }

    fn log(&self, action: &str, ptr: DevicePtr, bytes: usize, stream: &Stream) {
        static THREADS: AtomicU64 = AtomicU64::new(1);
        thread_local!(static THREAD: u64 = THREADS.fetch_add(1, Relaxed));
        if self.device().is_inherited() {
            return;
        }
        let thread = THREAD.try_with(|&number| number).unwrap_or(0);
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let (hour, minute, second) =
            (now.as_secs() / 3600 % 24, now.as_secs() / 60 % 60, now.as_secs() % 60);
        let time = format!("{hour:02}:{minute:02}:{second:02}.{:06}", now.subsec_micros());
        let line = format!("{thread},{time},{action},{ptr:#x},{bytes},{:#x}\n", stream.id());
        let written = {
            let mut sink = lock(&self.sink);
            let result = sink.as_mut().map_or(Ok(()), |sink| sink.write_all(line.as_bytes()));
            result.inspect_err(|_| *sink = None)
        };
        if let Err(error) = written {
            tracing::warn!("the allocation trace stops here: {error}");
        }
    }
}

// SAFETY: blocks pass through unchanged.
unsafe impl MemoryResource for Trace {
    super::forward_to_upstream!();

    fn allocate(&self, bytes: usize, stream: &Stream) -> Result<DevicePtr> {
        let result = self.upstream.allocate(bytes, stream);
        match result {
            Ok(ptr) => self.log("allocate", ptr, bytes, stream),
            Err(_) => self.log("allocate failure", 0, bytes, stream),
        }
        result
    }

    unsafe fn deallocate(&self, ptr: DevicePtr, bytes: usize, stream: &Stream) {
        // First, or another thread could log the address's reuse ahead of this line.
        self.log("free", ptr, bytes, stream);
        // SAFETY: the caller's promise.
        unsafe { self.upstream.deallocate(ptr, bytes, stream) }
    }

    fn describe(&self) -> String {
        format!("a trace over {}", self.upstream.describe())
    }
}

impl fmt::Debug for Trace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Trace").field("upstream", &self.upstream).finish_non_exhaustive()
    }
}
