//! Settings, and the environment variables that give them.

use std::fmt;
use std::fs::File;
use std::os::fd::AsFd;
use std::str::FromStr;

use ferrolane_alloc::{BadSetting, MemoryConfig, Preset};
use ferrolane_kernels::Simd;
use tracing::level_filters::LevelFilter;

use crate::error::{Error, Result};

/// More threads than this are a typing error.
pub(crate) const MAX_THREADS: usize = 1024;

/// Where calls on host data run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Device {
    /// Wherever they finish first. A GPU problem costs time, never the answer.
    #[default]
    Auto,
    /// On the CPU.
    Cpu,
    /// On the GPU with this number. A GPU problem is an error.
    Gpu(u32),
}

impl FromStr for Device {
    type Err = BadSetting;

    fn from_str(text: &str) -> Result<Self, BadSetting> {
        match text.trim().to_ascii_lowercase().as_str() {
            "auto" => Some(Self::Auto),
            "cpu" => Some(Self::Cpu),
            "gpu" => Some(Self::Gpu(0)),
            other => other
                .strip_prefix("gpu:")
                .and_then(|number| number.trim().parse().ok())
                .map(Self::Gpu),
        }
        .ok_or_else(|| BadSetting::new("device", text, "auto, cpu, gpu or gpu:N"))
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Auto => f.pad("auto"),
            Self::Cpu => f.pad("cpu"),
            Self::Gpu(0) => f.pad("gpu"),
            Self::Gpu(ordinal) => f.pad(&format!("gpu:{ordinal}")),
        }
    }
}

/// The settings of a [`Runtime`](crate::Runtime).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Config {
    /// `FERROLANE_DEVICE`
    pub device: Device,
    /// `FERROLANE_ALLOCATOR`
    pub allocator: Preset,
    /// `FERROLANE_MEMORY`
    pub memory: MemoryConfig,
    /// `FERROLANE_THREADS`, else `OMP_NUM_THREADS`, else the cores that this process may use.
    pub threads: usize,
    /// The CPU's instruction set.
    pub simd: Simd,
}

impl Default for Config {
    /// The defaults, whatever the environment says.
    fn default() -> Self {
        Self {
            device: Device::Auto,
            allocator: Preset::Pool,
            memory: MemoryConfig::default(),
            threads: std::thread::available_parallelism().map_or(1, usize::from),
            simd: Simd::best(),
        }
    }
}

impl Config {
    /// The defaults, changed by the environment. An empty variable counts as unset.
    pub fn from_env() -> Result<Self> {
        let defaults = Self::default();
        // OpenMP allows a list, one number for each level of nesting. A value that is not ours is
        // not ours to reject.
        let openmp = || {
            let threads =
                parse_threads(std::env::var("OMP_NUM_THREADS").ok()?.split(',').next()?).ok()?;
            Some(threads.min(defaults.threads))
        };
        log_level()?;
        Ok(Self {
            device: variable("FERROLANE_DEVICE", str::parse)?.unwrap_or_default(),
            allocator: variable("FERROLANE_ALLOCATOR", str::parse)?.unwrap_or_default(),
            memory: variable("FERROLANE_MEMORY", str::parse)?.unwrap_or_default(),
            threads: variable("FERROLANE_THREADS", parse_threads)?
                .or_else(openmp)
                .unwrap_or(defaults.threads),
            simd: defaults.simd,
        })
    }
}

fn variable<T>(
    name: &'static str,
    parse: impl Fn(&str) -> Result<T, BadSetting>,
) -> Result<Option<T>> {
    let value = std::env::var_os(name).unwrap_or_default();
    // Env files hand their quotes to the program.
    let text = value.to_string_lossy();
    let text = text.trim().trim_matches(['"', '\'']);
    (!text.is_empty())
        .then(|| parse(text).map_err(|problem| Error::Setting { variable: name, problem }))
        .transpose()
}

/// Reads a thread count.
pub fn parse_threads(text: &str) -> Result<usize, BadSetting> {
    (text.trim().parse().ok().filter(|threads| (1..=MAX_THREADS).contains(threads))).ok_or_else(
        || BadSetting::new("thread count", text, format!("a whole number from 1 to {MAX_THREADS}")),
    )
}

/// The level that `FERROLANE_LOG` asks for.
pub fn log_level() -> Result<Option<LevelFilter>> {
    variable("FERROLANE_LOG", |text| {
        let level = text.to_ascii_lowercase().replace("warning", "warn").parse();
        level.map_err(|_| {
            BadSetting::new("log level", text, "off, error, warn, info, debug or trace")
        })
    })
}

/// If `FERROLANE_LOG` is set and the program has no `tracing` subscriber, logs to standard error.
///
/// [`Runtime::global`](crate::Runtime::global) calls this.
pub fn init_logging() -> Result<()> {
    if let Some(level) = log_level()? {
        // A handle of our own, since a forked child may inherit `Stderr` locked.
        let Ok(stderr) = std::io::stderr().as_fd().try_clone_to_owned() else { return Ok(()) };
        _ = tracing_subscriber::fmt()
            .with_max_level(level)
            .with_writer(File::from(stderr))
            .try_init();
    }
    Ok(())
}
