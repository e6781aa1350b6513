//! Presets, built: one GPU's device memory and pinned memory behind one handle.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use bytemuck::Pod;
use ferrolane_driver::process::ForkLocal;
use ferrolane_driver::{Device, Stream};

use crate::adaptors::{Budget, Headroom, Limit, Prefetch, Statistics, Stats, Trace};
use crate::buffer::DeviceBuffer;
use crate::config::{MemoryConfig, Preset};
use crate::direct::Direct;
use crate::error::{AllocError, Result};
use crate::pinned::{PinnedCache, PinnedStats};
use crate::pool::{Elastic, Pool};
use crate::resource::Resource;
use crate::stream_ordered::StreamOrdered;

/// A stack of resources with statistics on top, and a pinned cache beside it. Clones share them.
#[derive(Clone, Debug)]
pub struct Allocator(Arc<Inner>);

#[derive(Debug)]
struct Inner {
    /// The same object as `statistics`.
    resource: Resource,
    statistics: Arc<Statistics>,
    pinned: PinnedCache,
    preset: Option<Preset>,
    config: MemoryConfig,
    budget: Option<Arc<Budget>>,
    mapped: AtomicUsize,
}

/// An allocator's settings and counts at one moment.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub struct Snapshot {
    /// The GPU's name.
    pub card: String,
    /// The preset really in use; `None` for a caller's own resource.
    pub preset: Option<Preset>,
    /// The stack in words.
    pub stack: String,
    /// The settings.
    pub config: MemoryConfig,
    /// Device memory, growable buffers aside.
    pub device: Stats,
    /// Bytes mapped by growable buffers.
    pub mapped: usize,
    /// Pinned host memory.
    pub pinned: PinnedStats,
}

impl Allocator {
    /// Builds `preset`, or the nearest one that the GPU supports.
    pub fn new(device: &Device, preset: Preset, config: &MemoryConfig) -> Result<Self> {
        let budget = config.limit.map(|limit| Arc::new(Budget::new(limit)));
        let (preset, mut stack) = source(device, supported(device, preset), config, &budget)?;
        if matches!(preset, Preset::Pool | Preset::ManagedPool) {
            stack = Arc::new(Pool::new(stack, config)?);
        }
        if let Some(headroom) = config.headroom.filter(|_| preset.is_pooled()) {
            stack = Arc::new(Headroom::new(stack, headroom));
        }
        if matches!(preset, Preset::Prefetched | Preset::ManagedPool) {
            stack = Arc::new(Prefetch::new(stack));
        }
        if let Some(path) = &config.trace {
            let path = path.to_string_lossy().replace("{pid}", &std::process::id().to_string());
            let path = numbered(path);
            let trace = std::fs::File::create(&path).and_then(|file| Trace::new(stack, file));
            stack = Arc::new(trace.map_err(|error| AllocError::Trace(format!("{path}: {error}")))?);
        }
        Ok(Self::assemble(stack, Some(preset), config, budget))
    }

    /// Uses `resource` as it is. Of `config`, only the pinned cache's settings apply.
    pub fn with_resource(resource: Resource, config: &MemoryConfig) -> Self {
        Self::assemble(resource, None, config, None)
    }

    fn assemble(
        stack: Resource,
        preset: Option<Preset>,
        config: &MemoryConfig,
        budget: Option<Arc<Budget>>,
    ) -> Self {
        tracing::info!("device memory comes from {}", stack.describe());
        let pinned = PinnedCache::new(stack.device(), config);
        let statistics = Arc::new(Statistics::new(stack));
        let (resource, config) = (statistics.clone(), config.clone());
        Self(Arc::new(Inner {
            resource,
            statistics,
            pinned,
            preset,
            config,
            budget,
            mapped: AtomicUsize::new(0),
        }))
    }

    /// The GPU.
    pub fn device(&self) -> &Device {
        self.0.resource.device()
    }

    /// The preset really in use; `None` for a caller's own resource.
    pub fn preset(&self) -> Option<Preset> {
        self.0.preset
    }

    /// The settings.
    pub fn config(&self) -> &MemoryConfig {
        &self.0.config
    }

    /// The top of the stack.
    pub fn resource(&self) -> &Resource {
        &self.0.resource
    }

    /// The pinned cache.
    pub fn pinned(&self) -> &PinnedCache {
        &self.0.pinned
    }

    /// A device buffer of `len` elements with arbitrary contents.
    pub fn buffer<T: Pod>(&self, len: usize, stream: &Stream) -> Result<DeviceBuffer<T>> {
        DeviceBuffer::new(self.resource(), len, stream)
    }

    /// A device buffer that holds a copy of `values`.
    pub fn upload<T: Pod>(&self, values: &[T], stream: &Stream) -> Result<DeviceBuffer<T>> {
        let mut buffer = self.buffer(values.len(), stream)?;
        buffer.copy_from_host(values).map(|()| buffer)
    }

    /// Waits for pending frees, and gives back all unused device and pinned memory.
    pub fn trim(&self) {
        self.0.resource.trim();
        self.0.pinned.trim();
    }

    /// The settings and counts now.
    pub fn snapshot(&self) -> Snapshot {
        Snapshot {
            card: self.device().info().name.clone(),
            preset: self.0.preset,
            stack: self.0.resource.describe(),
            config: self.0.config.clone(),
            device: self.0.statistics.stats(),
            mapped: self.0.mapped.load(Relaxed),
            pinned: self.0.pinned.stats(),
        }
    }

    /// Takes device memory by other means, within the hard limit, and trimming before it gives up.
    pub(crate) fn outside_the_stack(
        &self,
        bytes: usize,
        mut take: impl FnMut() -> Result<()>,
    ) -> Result<()> {
        // A driver pool's cache is not in the budget, so it must go before the budget is trusted.
        if self.0.budget.is_some()
            && self.0.preset == Some(Preset::Async)
            && self.0.resource.usage().cached > 0
        {
            self.0.resource.trim();
        }
        let mut attempt = || match &self.0.budget {
            Some(budget) => budget.spend(bytes, &mut take),
            None => take(),
        };
        attempt().or_else(|error| {
            if !error.is_out_of_memory() {
                return Err(error);
            }
            self.0.resource.trim();
            attempt()
        })?;
        self.0.mapped.fetch_add(bytes, Relaxed);
        Ok(())
    }

    pub(crate) fn back_from_outside(&self, bytes: usize) {
        self.0.mapped.fetch_sub(bytes, Relaxed);
        if let Some(budget) = &self.0.budget {
            budget.refund(bytes, || {});
        }
    }
}

/// The bottom of a preset's stack, within the hard limit, and the preset that it turned out to serve.
fn source(
    device: &Device,
    preset: Preset,
    config: &MemoryConfig,
    budget: &Option<Arc<Budget>>,
) -> Result<(Preset, Resource)> {
    let unlimited: Resource = match preset {
        Preset::Elastic => {
            return match Elastic::sharing(device, config, budget.clone()) {
                Ok(pool) => Ok((preset, Arc::new(pool))),
                Err(error) => {
                    tracing::warn!(
                        "no addresses could be reserved, so `pool` stands in for `elastic`: {error}"
                    );
                    source(device, Preset::Pool, config, budget)
                }
            };
        }
        Preset::Async => Arc::new(StreamOrdered::new(device, config)?),
        _ if preset.is_managed() => Arc::new(Direct::managed(device, config.oversubscribe)),
        _ => Arc::new(Direct::plain(device)),
    };
    match budget {
        Some(budget) => Ok((preset, Arc::new(Limit::sharing(unlimited, budget.clone())))),
        None => Ok((preset, unlimited)),
    }
}

/// `path` the first time, and then with `.1`, `.2` and so on, since earlier traces may still be open.
fn numbered(path: String) -> String {
    static OPENED: ForkLocal<Mutex<Vec<String>>> = ForkLocal::new();
    let mut opened = crate::lock(OPENED.get());
    let earlier = opened.iter().filter(|other| **other == path).count();
    opened.push(path.clone());
    if earlier == 0 { path } else { format!("{path}.{earlier}") }
}

fn supported(device: &Device, wanted: Preset) -> Preset {
    let info = device.info();
    let (lacks, instead) = match wanted {
        Preset::Async if !info.memory_pools => ("stream-ordered allocation", Preset::Pool),
        Preset::Elastic if info.virtual_granularity.is_none() => ("virtual memory", Preset::Pool),
        _ if wanted.is_managed() && !info.concurrent_managed_access => (
            "concurrent managed access",
            if wanted.is_pooled() { Preset::Pool } else { Preset::Cuda },
        ),
        _ => return wanted,
    };
    tracing::warn!(
        "{} lacks {lacks}, so `{instead}` on plain memory stands in for `{wanted}`",
        info.name
    );
    instead
}
