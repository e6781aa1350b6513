//! The rates that bound everything else.

use ferrolane::alloc::{Preset, Stream};

use crate::{Result, allocator, median_seconds};

/// Several times any cache.
const BYTES: usize = 512 << 20;

/// Prints the card's rates.
pub fn run() -> Result<()> {
    let allocator = allocator(Preset::Cuda)?;
    let stream = Stream::new(allocator.device())?;
    let mut pinned = allocator.pinned().buffer::<u8>(BYTES)?;
    pinned.host()?.iter_mut().zip((0..251).cycle()).for_each(|(byte, value)| *byte = value);
    let pageable = pinned.host()?.to_vec();
    let (mut a, mut b) = (allocator.buffer(BYTES, &stream)?, allocator.buffer(BYTES, &stream)?);

    println!("{}", allocator.device().info().name);
    let report = |what: &str, bytes: usize, seconds: f64| {
        println!("{what:<42}{:>8.1} GB/s", bytes as f64 / seconds / 1e9)
    };
    let finish = || Ok(stream.synchronize()?);
    report("host to device, pageable", BYTES, median_seconds(|| Ok(a.copy_from_host(&pageable)?))?);
    report(
        "host to device, pinned",
        BYTES,
        median_seconds(|| pinned.copy_to_device(&mut a).map(|()| finish())?)?,
    );
    let eight_copies = median_seconds(|| {
        (0..8).try_for_each(|_| b.copy_from_device(a.as_slice())).map(|()| finish())?
    })?;
    report("device memory (a copy's reads and writes)", 16 * BYTES, eight_copies);
    Ok(())
}
