//! Collects filtered blocks, whose total is not known beforehand, into one array on the GPU: first
//! in a `GrowableBuffer`, then by allocating a larger buffer, copying and freeing.

use std::error::Error;
use std::process::ExitCode;
use std::time::Instant;

use ferrolane_alloc::{
    Allocator, Device, DeviceBuffer, DeviceSlice, GrowableBuffer, MemoryConfig, Preset, Stream,
};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const BLOCKS: u32 = 192;
const BLOCK_LEN: u32 = 8 << 20;
const MIB: usize = 1 << 20;

fn main() -> ExitCode {
    run().map_or_else(
        |error| {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

fn run() -> Result<()> {
    let device = Device::open(0)?;
    let stream = Stream::new(&device)?;
    let allocator = || Allocator::new(&device, Preset::Cuda, &MemoryConfig::default());

    // Four filters that keep different shares, applied up front so that only appending is timed.
    let scramble = |value: u32| value.wrapping_mul(0x9e37_79b9) >> 28;
    let filtered = [5, 9, 13, 15]
        .map(|kept| (0..BLOCK_LEN).filter(|&value| scramble(value) < kept).collect::<Vec<_>>());
    let source = allocator()?;
    let on_card = filtered
        .iter()
        .map(|block| Ok(source.upload(block, &stream)?))
        .collect::<Result<Vec<_>>>()?;
    let choices = || (0..BLOCKS).map(|block| scramble(block) as usize % filtered.len());
    let report =
        |name: &str, start: Instant, result: DeviceSlice<'_, u32>, peak: usize| -> Result<()> {
            stream.synchronize()?;
            let (took, mut offset) = (start.elapsed(), 0);
            for block in choices().map(|choice| &filtered[choice]) {
                offset += block.len();
                if result.get(offset - 1..offset).ok_or("the result is too short")?.to_vec()?.last()
                    != block.last()
                {
                    return Err(format!("{name} lost data").into());
                }
            }
            println!(
                "{name:<22}{:>6} MiB collected, peak {:>6} MiB, {took:>8.1?}",
                result.len() * 4 / MIB,
                peak / MIB
            );
            Ok(())
        };
    println!("{}", device.info().name);

    let (growing, start) = (allocator()?, Instant::now());
    let mut result = GrowableBuffer::new(&growing, &stream)?;
    choices().try_for_each(|choice| result.extend_from_device(on_card[choice].as_slice()))?;
    report(
        "GrowableBuffer",
        start,
        result.as_slice(),
        result.committed_bytes().max(growing.snapshot().device.peak),
    )?;
    drop(result);

    let (copying, start) = (allocator()?, Instant::now());
    let (mut result, mut len) = (copying.buffer(0, &stream)?, 0);
    for block in choices().map(|choice| &on_card[choice]) {
        append_by_doubling(&copying, &mut result, len, block.as_slice())?;
        len += block.len();
    }
    report(
        "allocate, copy, free",
        start,
        result.as_slice().get(..len).ok_or("too short")?,
        copying.snapshot().device.peak,
    )
}

fn append_by_doubling(
    allocator: &Allocator,
    buffer: &mut DeviceBuffer<u32>,
    len: usize,
    block: DeviceSlice<'_, u32>,
) -> Result<()> {
    if len + block.len() > buffer.len() {
        let mut larger =
            allocator.buffer((len + block.len()).max(2 * buffer.len()), buffer.stream())?;
        larger.copy_from_device_at(0, buffer.as_slice().get(..len).ok_or("too short")?)?;
        *buffer = larger;
    }
    Ok(buffer.copy_from_device_at(len, block)?)
}
