//! What the examples share: flags, files, made-up data and timing.

pub mod latency;
pub mod npy;

use std::process::ExitCode;

use ferrolane::alloc::Preset;
use ferrolane::ndarray::Array2;
use ferrolane::{Config, Device};
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};

pub type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

#[derive(clap::Args)]
pub struct Settings {
    /// auto, cpu, gpu or gpu:N [default: FERROLANE_DEVICE, or auto]
    #[arg(long)]
    pub device: Option<Device>,
    /// pool, async, cuda, managed-pool, managed or prefetched [default: FERROLANE_ALLOCATOR, or pool]
    #[arg(long)]
    pub allocator: Option<Preset>,
}

impl Settings {
    pub fn config(&self) -> Result<Config> {
        ferrolane::init_logging()?;
        let mut config = Config::from_env()?;
        config.device = self.device.unwrap_or(config.device);
        config.allocator = self.allocator.unwrap_or(config.allocator);
        Ok(config)
    }
}

/// Turns an error into one line and a failing exit status.
pub fn exit_with(outcome: Result<()>) -> ExitCode {
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {}", error.to_string().replace(char::is_control, " "));
            ExitCode::FAILURE
        }
    }
}

/// Says on standard error where the last call ran.
pub fn report_last_call() {
    if let Some(call) = ferrolane::last_call() {
        eprintln!("{} rows in {:.1?} on {} ({})", call.rows, call.elapsed, call.route, call.reason);
    }
}

/// Standard normal data.
pub fn normal(rows: usize, columns: usize, seed: u64) -> Array2<f32> {
    let mut rng = SmallRng::seed_from_u64(seed);
    Array2::from_shape_simple_fn((rows, columns), || rng.sample(rand_distr::StandardNormal))
}
