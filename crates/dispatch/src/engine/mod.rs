//! A started GPU: its allocator, its spare streams, and the models that are kept on it.

#[allow(unsafe_code)]
mod tables;

use std::sync::{Arc, Mutex};

use ferrolane_alloc::{AllocError, Allocator, Device, Preset, Stream, lock};
use ferrolane_driver::{DeviceInfo, Kernel};

type Result<T> = std::result::Result<T, AllocError>;

/// Streams kept between calls. Making one costs tens of microseconds.
const SPARE_STREAMS: usize = 128;

/// One started GPU, and what calls on it reuse.
#[derive(Debug)]
pub struct Engine {
    pub allocator: Allocator,
    tables: Arc<tables::Cache>,
    streams: Mutex<Vec<Stream>>,
}

impl Engine {
    pub fn new(allocator: Allocator) -> Self {
        Self {
            tables: Arc::new(tables::Cache::new(&allocator)),
            allocator,
            streams: Mutex::default(),
        }
    }

    /// Whether host data goes through cached pinned buffers. The unpooled presets keep nothing
    /// between calls, and pinning afresh would cost them more than the driver's own staging does.
    pub fn stages(&self) -> bool {
        self.allocator.preset().is_none_or(Preset::is_pooled)
    }

    pub fn gpu(&self) -> &DeviceInfo {
        self.allocator.device().info()
    }

    /// Those of `kernels` that have yet to be compiled.
    pub fn missing(&self, mut kernels: Vec<Kernel>) -> Vec<Kernel> {
        kernels.retain(|&kernel| !self.allocator.device().has_tried(kernel));
        kernels
    }

    /// Compiles the missing `kernels` side by side, which is sooner than at their launches.
    pub fn load(&self, kernels: Vec<Kernel>, threads: usize) {
        load_kernels(self.allocator.device(), &self.missing(kernels), threads, &|| true);
    }

    /// A number that grows when a kernel is compiled or memory is pinned. A call during which it
    /// has grown says little about later ones.
    pub fn setups(&self) -> u64 {
        let pins = self.allocator.pinned().stats().driver_allocations;
        pins + self.allocator.device().loaded_kernels() as u64
    }

    pub fn trim(&self) {
        self.tables.clear();
        self.allocator.trim();
    }

    pub fn take_stream(&self) -> Result<Stream> {
        let spare = lock(&self.streams).pop();
        Ok(spare.map_or_else(|| Stream::new(self.allocator.device()), Ok)?)
    }

    pub fn keep_stream(&self, stream: &Stream) {
        let mut streams = lock(&self.streams);
        if streams.len() < SPARE_STREAMS {
            streams.push(stream.clone());
        }
    }
}

/// Compiles `kernels` on up to `threads` threads, for as long as they are wanted. A failure is left
/// for the kernel's launch to meet.
pub fn load_kernels(
    gpu: &Device,
    kernels: &[Kernel],
    threads: usize,
    is_wanted: &(dyn Fn() -> bool + Sync),
) {
    let queue = Mutex::new(kernels.iter());
    let next = || lock(&queue).next().filter(|_| is_wanted());
    let work = || std::iter::from_fn(next).for_each(|&kernel| _ = gpu.load(kernel));
    std::thread::scope(|scope| {
        for _ in 1..threads.min(kernels.len()) {
            _ = std::thread::Builder::new().spawn_scoped(scope, work);
        }
        work();
    });
}
