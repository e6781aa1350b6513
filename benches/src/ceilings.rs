//! The rates that bound everything else.

use std::hint::black_box;

use ferrolane::alloc::{Allocator, Preset, Stream};
use ferrolane::{Config, Route};

use crate::data::normal;
use crate::{Result, allocator, median_within};

/// More than any cache.
const BYTES: usize = 512 << 20;

const SECONDS: f64 = 0.05;

/// Each thread reads its share this many times, so that starting it counts for little.
const PASSES: usize = 4;

/// This machine's rates, in bytes a second.
pub struct Ceilings {
    host: f64,
    card: Option<Card>,
}

struct Card {
    name: String,
    pageable: f64,
    pinned: f64,
    memory: f64,
    /// Seconds to queue the least work and wait for it.
    round_trip: f64,
}

impl Ceilings {
    /// Measures the host, and `with_gpu` the first GPU if there is one.
    pub fn measure(with_gpu: bool) -> Result<Self> {
        let (values, threads) =
            (normal::<f32>(BYTES / 4, 1, false, 0)?, Config::from_env()?.threads);
        let values = values.as_slice().unwrap_or_default();
        let read = |part: &[f32]| {
            // Several streams at once, which a core's prefetchers serve faster than one.
            let streams: Vec<_> = part.chunks_exact(part.len() / 8).collect();
            let line =
                |at: usize| streams.iter().fold(0, |bits, stream| bits ^ stream[at].to_bits());
            black_box((0..streams[0].len()).step_by(16).fold(0, |bits, at| bits ^ line(at)));
        };
        let seconds = median_within(SECONDS, || {
            std::thread::scope(|scope| {
                values.chunks_exact(values.len() / threads).for_each(|part| {
                    _ = scope.spawn(move || (0..PASSES).for_each(|_| read(black_box(part))))
                });
            });
            Ok(())
        })?;
        let card = with_gpu.then(|| allocator(Preset::Cuda).ok()).flatten();
        Ok(Self {
            host: (PASSES * BYTES) as f64 / seconds,
            card: card.map(|card| Card::measure(&card, values)).transpose()?,
        })
    }

    /// The seconds that it takes just to move `bytes` of input, and to read them `passes` times.
    pub fn floor(&self, bytes: f64, passes: f64, route: Route, resident: bool) -> f64 {
        match self.card.as_ref().filter(|_| route != Route::Cpu) {
            Some(card) => {
                passes * (card.round_trip + bytes / card.memory)
                    + if resident { 0.0 } else { bytes / card.pinned }
            }
            None => passes * bytes / self.host,
        }
    }
}

impl Card {
    fn measure(allocator: &Allocator, values: &[f32]) -> Result<Self> {
        // A quarter is enough for the bus, and pinning is slow.
        let (stream, part) = (Stream::new(allocator.device())?, &values[..values.len() / 4]);
        let mut pinned = allocator.pinned().buffer(part.len())?;
        pinned.host()?.copy_from_slice(part);
        let [target, from, to, tiny] = [part.len(), values.len(), values.len(), 1]
            .map(|len| allocator.buffer::<f32>(len, &stream));
        let (mut target, from, mut to, mut tiny) = (target?, from?, to?, tiny?);
        let time = |work: &mut dyn FnMut() -> std::result::Result<(), _>| {
            median_within(SECONDS, || work().map(|()| stream.synchronize())?.map_err(Into::into))
        };
        Ok(Self {
            name: allocator.device().info().name.clone(),
            pageable: size_of_val(part) as f64 / time(&mut || target.copy_from_host(part))?,
            pinned: size_of_val(part) as f64 / time(&mut || pinned.copy_to_device(&mut target))?,
            memory: 16.0 * BYTES as f64
                / time(&mut || (0..8).try_for_each(|_| to.copy_from_device(from.as_slice())))?,
            round_trip: time(&mut || tiny.fill_bytes(0))?,
        })
    }
}

/// Prints the rates.
pub fn run() -> Result<()> {
    let Ceilings { host, card } = Ceilings::measure(true)?;
    let report = |what: &str, rate: f64| println!("{what:<42}{:>8.1} GB/s", rate / 1e9);
    report("host memory, read by every thread", host);
    if let Some(Card { name, pageable, pinned, memory, round_trip }) = card {
        println!("{name}");
        report("host to device, pageable", pageable);
        report("host to device, pinned", pinned);
        report("device memory (a copy's reads and writes)", memory);
        println!("{:<42}{:>8.1} µs", "queue the least work, and wait", round_trip * 1e6);
    }
    Ok(())
}
