//! What the GPU itself reports as in use, around growth in place and around idle release.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use ferrolane::Config;
use ferrolane::alloc::{Allocator, Device, GrowableBuffer, Preset, Stream};

use crate::{MIB, Result, allocator};

const GIB: usize = 1 << 30;
const IDLE: Duration = Duration::from_millis(300);

/// Prints both measurements. The GPU should have no other user meanwhile.
pub fn run() -> Result<()> {
    let device = Device::open(0)?;
    let stream = Stream::new(&device)?;
    let context_only = device.free_memory()?;
    let used = || {
        Ok::<_, ferrolane::alloc::DriverError>(
            context_only.saturating_sub(device.free_memory()?) as f64 / MIB,
        )
    };
    println!("{}; MiB in use beyond the context", device.info().name);

    // The driver sets some memory aside for itself when a context first does these things.
    drop(allocator(Preset::Cuda)?.buffer::<u8>(GIB, &stream)?);
    println!("after one plain allocation and free: {:.0}", used()?);
    stream.record()?.synchronize()?;
    println!("after one event: {:.0}", used()?);
    let another = Stream::new(&device)?;
    another.synchronize()?;
    println!("with a second stream, as a pool has: {:.0}", used()?);
    drop(another);

    let mut config = Config::from_env()?.memory;
    config.idle_release = Some(IDLE);
    for preset in [Preset::Pool, Preset::Elastic, Preset::Async] {
        let allocator = Allocator::new(&device, preset, &config)?;
        let blocks = (1..=100)
            .map(|i| allocator.buffer::<u8>(i << 17, &stream))
            .collect::<std::result::Result<Vec<_>, _>>()?;
        drop(blocks);
        let (after_freeing, wait) = (used()?, IDLE * 2);
        std::thread::sleep(wait);
        println!(
            "`{preset}`: {after_freeing:.0} just after freeing, and {:.0} after {wait:?}",
            used()?
        );
    }
    let staging = Allocator::new(&device, Preset::Pool, &config)?;
    drop(staging.pinned().buffer::<u8>(32 << 20)?);
    std::thread::sleep(IDLE * 2);
    println!(
        "the pinned cache: {:.0} and {} bytes pinned after {:?}",
        used()?,
        staging.snapshot().pinned.reserved,
        IDLE * 2
    );

    let mut buffer = GrowableBuffer::<u8>::new(&allocator(Preset::Pool)?, &stream)?;
    buffer.resize(4 * GIB)?;
    let (before, grown) = (used()?, AtomicBool::new(false));
    let (peak, took) = std::thread::scope(|scope| {
        let watcher = scope.spawn(|| {
            std::iter::from_fn(|| (!grown.load(Relaxed)).then(&used)).flatten().fold(0.0, f64::max)
        });
        let start = Instant::now();
        let took = buffer.resize(6 * GIB).map(|()| start.elapsed());
        grown.store(true, Relaxed);
        (watcher.join().unwrap_or(f64::NAN), took)
    });
    println!(
        "growing from 4 to 6 GiB: {before:.0} before, {:.0} at the peak, in {:.1?}",
        peak.max(used()?),
        took?
    );
    Ok(())
}
