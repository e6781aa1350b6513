//! Host data on the GPU. Each *lane* is a thread that takes chunks from the queue and alternates
//! between its slots, so that filling, copying and computing all overlap.

use std::sync::{Mutex, OnceLock};

use ferrolane_alloc::{AllocError, DevicePtr, PointerKind, locate, lock};
use ferrolane_kernels::cpu::threads;
use ferrolane_kernels::{HostMatrix, TABLES};

use super::Result;
use super::layout::Layout;
use super::slot::Slot;
use crate::engine::Engine;
use crate::exec::queue::Queue;

/// Smaller input is staged without asking the driver whether it is pinned already.
const WORTH_ASKING: usize = 128 << 10;

/// Works through `queue`. After an error, the rows that were not finished are still in the queue.
/// Threads without a lane do `spare_job`.
pub fn run<'a>(
    engine: &'a Engine,
    queue: &'a Queue<'a>,
    x: &HostMatrix<'a>,
    threads: usize,
    spare_job: Option<&(dyn Fn() + Sync)>,
) -> Result<()> {
    let op = queue.op;
    let tables = engine.tables(op)?;
    let direct = x
        .as_packed_rows(op.precision())
        .is_some_and(|bytes| !engine.stages() || is_pinned(engine, bytes));
    let (layout, mut slots) = make_slots(
        engine,
        queue,
        Layout::new(op, (x.rows(), queue.fetched_bytes()), threads, direct, engine.stages()),
    )?;

    let failure = OnceLock::new();
    let lanes: Vec<_> = slots.chunks_mut(layout.slots_per_lane).map(Mutex::new).collect();
    threads::run(if spare_job.is_some() { threads } else { lanes.len() }, &|lane| {
        if let Some(job) = spare_job.filter(|_| lane >= lanes.len()) {
            return job();
        }
        if let Err(error) =
            work(&mut lock(&lanes[lane]), queue, x, layout.rows, tables.pointers, &failure)
        {
            _ = failure.set(error);
        }
    });
    drop(lanes);
    // Last first, so that the next call finds each stream beside the blocks that it freed.
    while slots.pop().is_some() {}
    failure.into_inner().map_or(Ok(()), Err)
}

fn is_pinned(engine: &Engine, bytes: &[u8]) -> bool {
    let start = bytes.as_ptr() as DevicePtr;
    bytes.len() >= WORTH_ASKING
        && locate(engine.allocator.device(), start..start + bytes.len() as u64)
            == Ok(PointerKind::Pinned)
}

/// As many of the layout's slots as there is memory for, in smaller chunks if there is none.
fn make_slots<'a>(
    engine: &'a Engine,
    queue: &'a Queue<'a>,
    mut layout: Layout,
) -> Result<(Layout, Vec<Slot<'a>>)> {
    let mut slots = Vec::new();
    while slots.len() < layout.lanes * layout.slots_per_lane {
        match Slot::new(engine, queue, layout) {
            Ok(slot) => slots.push(slot),
            Err(error) if !error.is_out_of_memory() => return Err(error),
            Err(_) if !slots.is_empty() => break,
            Err(error) => layout = layout.smaller().ok_or(error)?,
        }
    }
    Ok((layout, slots))
}

fn work<'a>(
    slots: &mut [Slot<'a>],
    queue: &Queue<'_>,
    x: &HostMatrix<'a>,
    rows: usize,
    tables: [DevicePtr; TABLES],
    failure: &OnceLock<AllocError>,
) -> Result<()> {
    for turn in (0..slots.len()).cycle() {
        slots[turn].drain(x)?;
        let Some(claim) = failure.get().is_none().then(|| queue.claim(rows)).flatten() else {
            break;
        };
        slots[turn].submit(claim, x, tables)?;
    }
    slots.iter_mut().try_for_each(|slot| slot.drain(x))
}
