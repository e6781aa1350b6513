//! Models' data on the GPU, kept between calls that come close together.

use std::sync::{Arc, Mutex, Weak};

use ferrolane_alloc::idle::{self, Idle, IdleTimer};
use ferrolane_alloc::{ALIGNMENT, Allocator, DeviceBuffer, DevicePtr, Stream, lock};
use ferrolane_kernels::{NoMemory, RowOp, TABLES};
use rustc_hash::FxHashMap;

use super::{Engine, Result};

/// Tables expire this many times sooner than cached memory, which they would otherwise pin.
const SOONER: u32 = 8;

/// They may hold one part in this many of the pool, or of the hard limit.
const SHARE: usize = 4;

/// One op's tables. They are complete, so any stream may read them while this is held.
#[derive(Debug)]
pub struct Tables {
    buffer: DeviceBuffer<u8>,
    /// 0 for a table that is empty.
    pub pointers: [DevicePtr; TABLES],
}

#[derive(Debug)]
pub struct Cache {
    /// By [`TableKey`](ferrolane_kernels::TableKey).
    entries: Mutex<FxHashMap<u64, Entry>>,
    max_bytes: usize,
    timer: IdleTimer,
}

#[derive(Debug)]
struct Entry {
    tables: Arc<Tables>,
    model: Weak<u64>,
    last_used: u64,
}

impl Tables {
    fn upload(tables: [&[u8]; TABLES], allocator: &Allocator, stream: &Stream) -> Result<Self> {
        let sizes = tables.map(|table| table.len().next_multiple_of(ALIGNMENT));
        let buffer = allocator.buffer::<u8>(sizes.iter().sum(), stream)?;
        let at = |index: usize| buffer.ptr() + sizes[..index].iter().sum::<usize>() as u64;
        let pointers = std::array::from_fn(|index| if sizes[index] == 0 { 0 } else { at(index) });
        let copy = |(table, to): (&&[u8], DevicePtr)| {
            // SAFETY: the buffer has room there, and the wait below ends within the table's borrow.
            unsafe {
                stream.device().copy(to, table.as_ptr() as DevicePtr, table.len(), stream.handle())
            }
        };
        let queued = tables.iter().zip(pointers).filter(|&(_, to)| to != 0).try_for_each(copy);
        stream.synchronize_with_retry().and(queued)?;
        Ok(Self { buffer, pointers })
    }
}

impl Cache {
    pub fn new(allocator: &Allocator) -> Self {
        let config = allocator.config();
        let max_bytes = config.max_pool.min(config.limit.unwrap_or(usize::MAX)) / SHARE;
        Self {
            entries: Mutex::default(),
            max_bytes,
            timer: IdleTimer::new(config.idle_release.map(|time| time / SOONER)),
        }
    }

    pub fn clear(&self) {
        self.evict(|_| true);
    }

    /// Drops entries, with the lock released since a free can block.
    fn evict(&self, unwanted: impl Fn(&Entry) -> bool) {
        let evicted: Vec<_> = lock(&self.entries).extract_if(|_, entry| unwanted(entry)).collect();
        drop(evicted);
    }

    fn bytes(&self) -> usize {
        lock(&self.entries).values().map(|entry| entry.tables.buffer.len()).sum()
    }
}

impl Engine {
    /// Makes the tables of `op` on the host, which must be done before it runs here.
    pub fn prepare(&self, op: &dyn RowOp) -> std::result::Result<(), NoMemory> {
        op.tables(self.gpu()).map(drop)
    }

    /// The tables of `op`, which are uploaded unless they are on the GPU already.
    pub(crate) fn tables(&self, op: &dyn RowOp) -> Result<Arc<Tables>> {
        let Ok(tables) = op.tables(self.gpu()) else { unreachable!("the op was not prepared") };
        self.keep(tables)
    }

    /// The same for any tables.
    pub(crate) fn keep(&self, tables: ferrolane_kernels::Tables<'_>) -> Result<Arc<Tables>> {
        let ferrolane_kernels::Tables { key, arrays } = tables;
        let cache = &self.tables;
        if let Some(entry) = lock(&cache.entries).get_mut(&key.id()) {
            entry.last_used = cache.timer.now();
            return Ok(entry.tables.clone());
        }
        cache.evict(|entry| entry.model.strong_count() == 0);
        if cache.bytes() + arrays.iter().map(|table| table.len()).sum::<usize>() > cache.max_bytes {
            cache.clear();
        }
        let stream = self.take_stream()?;
        let tables = Tables::upload(arrays, &self.allocator, &stream);
        self.keep_stream(&stream);
        let tables = Arc::new(tables?);
        let entry =
            Entry { tables: tables.clone(), model: key.watch(), last_used: cache.timer.now() };
        let raced = lock(&cache.entries).insert(key.id(), entry);
        drop(raced);
        idle::watch(cache);
        Ok(tables)
    }
}

impl Idle for Cache {
    fn timer(&self) -> &IdleTimer {
        &self.timer
    }

    fn sweep(&self) {
        self.evict(|entry| {
            entry.model.strong_count() == 0 || self.timer.has_expired(entry.last_used)
        });
    }

    fn holds_memory(&self) -> bool {
        !lock(&self.entries).is_empty()
    }
}
