//! The parts of `ferrolane-bench`, one module for each command.

pub mod alloc;
pub mod callers;
pub mod ceilings;
pub mod data;
pub mod fit;
pub mod footprint;
// The examples' reader, of which the benchmarks use only a part.
pub mod memory_chart;
#[allow(dead_code)]
#[path = "../../crates/dispatch/examples/common/npy.rs"]
mod npy;
pub mod predict;
pub mod replay;
mod report;
pub mod soak;
pub mod timing;
pub mod trace;
pub mod workload;

use std::time::Instant;

use ferrolane::Config;
use ferrolane::alloc::{Allocator, Device, Preset};

/// Any error; it is shown as one line.
pub type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const MIB: f64 = (1 << 20) as f64;

/// `preset` on the first GPU, with the settings of `FERROLANE_MEMORY`.
fn allocator(preset: Preset) -> Result<Allocator> {
    Ok(Allocator::new(&Device::open(0)?, preset, &Config::from_env()?.memory)?)
}

/// The median time of `call` in seconds, over about `budget` seconds after a warm-up call.
fn median_within(budget: f64, mut call: impl FnMut() -> Result<()>) -> Result<f64> {
    call()?;
    let (start, mut times) = (Instant::now(), Vec::new());
    while times.len() < 3 || start.elapsed().as_secs_f64() < budget && times.len() < 5_000 {
        let began = Instant::now();
        call()?;
        times.push(began.elapsed());
    }
    times.sort();
    Ok(times[times.len() / 2].as_secs_f64())
}
