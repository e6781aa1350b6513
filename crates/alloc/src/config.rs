//! Presets and memory settings, and how they are written as text.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use bytesize::ByteSize;
use serde::{Deserialize, Serialize};

/// A setting that could not be read.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{found:?} is not a valid {what}; use {valid}")]
#[non_exhaustive]
pub struct BadSetting {
    /// What was being set.
    pub what: String,
    /// The text given.
    pub found: String,
    /// What would have been accepted.
    pub valid: String,
}

impl BadSetting {
    #[doc(hidden)]
    pub fn new(
        what: impl Into<String>,
        found: impl Into<String>,
        valid: impl Into<String>,
    ) -> Self {
        Self { what: what.into(), found: found.into(), valid: valid.into() }
    }
}

/// A ready-made stack of resources.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Preset {
    /// A bounded pool over plain device memory.
    #[default]
    Pool,
    /// Prefetch over a bounded pool over managed memory.
    ManagedPool,
    /// A private stream-ordered driver pool.
    Async,
    /// Plain device memory, unpooled.
    Cuda,
    /// Managed memory, unpooled.
    Managed,
    /// Prefetch over managed memory, unpooled.
    Prefetched,
    /// A pool for blocks of any size, whose pages are mapped on demand and given back when unused.
    Elastic,
}

impl Preset {
    /// Every preset, the managed ones included.
    pub const ALL: &[Self] = &[
        Self::Pool,
        Self::ManagedPool,
        Self::Async,
        Self::Cuda,
        Self::Managed,
        Self::Prefetched,
        Self::Elastic,
    ];

    /// The name that settings and flags use.
    pub fn name(self) -> &'static str {
        match self {
            Self::Pool => "pool",
            Self::ManagedPool => "managed-pool",
            Self::Async => "async",
            Self::Cuda => "cuda",
            Self::Managed => "managed",
            Self::Prefetched => "prefetched",
            Self::Elastic => "elastic",
        }
    }

    /// Whether it allocates managed memory.
    pub fn is_managed(self) -> bool {
        matches!(self, Self::ManagedPool | Self::Managed | Self::Prefetched)
    }

    /// Whether it keeps freed memory for reuse.
    pub fn is_pooled(self) -> bool {
        matches!(self, Self::Pool | Self::ManagedPool | Self::Async | Self::Elastic)
    }
}

impl fmt::Display for Preset {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Preset {
    type Err = BadSetting;

    fn from_str(text: &str) -> Result<Self, BadSetting> {
        let name = text.trim().to_ascii_lowercase().replace('_', "-");
        Self::ALL.iter().copied().find(|preset| preset.name() == name).ok_or_else(|| {
            let names: Vec<_> = Self::ALL.iter().map(|preset| preset.name()).collect();
            BadSetting::new("allocator", text, format!("one of {}", names.join(", ")))
        })
    }
}

/// Memory settings. Sizes are in bytes. It parses from text such as `max_pool=1GiB,max_block=64m`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct MemoryConfig {
    /// Larger requests bypass the bounded pool.
    pub max_block: usize,
    /// The most that the bounded pool holds.
    pub max_pool: usize,
    /// What the pool starts with.
    pub initial_pool: usize,
    /// A hard limit on all device memory, pooled or not. Under `async` it counts live blocks only.
    pub limit: Option<usize>,
    /// How long unused memory is kept; `None` keeps it until a trim.
    pub idle_release: Option<Duration>,
    /// Lets managed memory exceed the GPU's free memory.
    pub oversubscribe: bool,
    /// Pinned requests up to this size are rounded to a power of two.
    pub pinned_max_round: usize,
    /// Pinned blocks up to this size are cached.
    pub pinned_max_cached: usize,
    /// The most that the pinned cache holds.
    pub pinned_max_total: usize,
    /// A file to log every request to. `{pid}` in it becomes the process id.
    pub trace: Option<PathBuf>,
    /// Cached memory is given back at once when the GPU has less than this free.
    pub headroom: Option<usize>,
}

const KEYS: &str = "one of max_block, max_pool, initial_pool, limit, idle_release, headroom, \
                    oversubscribe, pinned_max_round, pinned_max_cached, pinned_max_total, trace";

impl Default for MemoryConfig {
    fn default() -> Self {
        Self {
            max_block: 64 << 20,
            max_pool: 1 << 30,
            initial_pool: 0,
            limit: None,
            idle_release: Some(Duration::from_secs(10)),
            oversubscribe: false,
            pinned_max_round: 16 << 20,
            pinned_max_cached: 64 << 20,
            pinned_max_total: 256 << 20,
            trace: None,
            headroom: None,
        }
    }
}

impl MemoryConfig {
    /// Changes one setting, given as text. On an error nothing changes.
    pub fn set(&mut self, key: &str, value: &str) -> Result<(), BadSetting> {
        let (name, value) = (key.trim().to_ascii_lowercase().replace('-', "_"), value.trim());
        let bad = |valid| BadSetting::new(format!("value for {name}"), value, valid);
        let size = || parse_size(value).ok_or_else(|| bad("a size such as 1GiB, 512 MB or 64m"));
        let time = || parse_time(value).ok_or_else(|| bad("a time such as 10s or 500ms, or never"));
        let word = value.to_ascii_lowercase();
        let is_set = !matches!(word.as_str(), "none" | "never" | "off");
        match name.as_str() {
            "max_block" => self.max_block = size()?,
            "max_pool" => self.max_pool = size()?,
            "initial_pool" => self.initial_pool = size()?,
            "limit" => self.limit = is_set.then(size).transpose()?,
            "headroom" => self.headroom = is_set.then(size).transpose()?,
            "idle_release" => self.idle_release = is_set.then(time).transpose()?,
            "oversubscribe" => {
                self.oversubscribe = match word.as_str() {
                    "" | "1" | "true" | "yes" | "on" => true,
                    "0" | "false" | "no" | "off" => false,
                    _ => return Err(bad("true or false")),
                }
            }
            "pinned_max_round" => self.pinned_max_round = size()?,
            "pinned_max_cached" => self.pinned_max_cached = size()?,
            "pinned_max_total" => self.pinned_max_total = size()?,
            "trace" if value.is_empty() => return Err(bad("a file's path")),
            "trace" => self.trace = is_set.then(|| value.into()),
            _ => return Err(BadSetting::new("memory setting", key.trim(), KEYS)),
        }
        Ok(())
    }
}

impl FromStr for MemoryConfig {
    type Err = BadSetting;

    fn from_str(text: &str) -> Result<Self, BadSetting> {
        let mut config = Self::default();
        for entry in text.split([',', ';', '\n']).filter(|entry| !entry.trim().is_empty()) {
            let (key, value) = entry.split_once(['=', ':']).unwrap_or((entry, ""));
            config.set(key, value)?;
        }
        Ok(config)
    }
}

/// `MB` is decimal and `MiB` binary. A bare `m` is binary, as it is to Docker and the JVM.
fn parse_size(text: &str) -> Option<usize> {
    let mut text = text.replace('_', "").to_ascii_lowercase();
    if text.ends_with(['k', 'm', 'g', 't']) {
        text.push('i');
    }
    // The parser saturates where it overflows.
    text.parse::<ByteSize>().ok().filter(|size| size.0 < u64::MAX)?.0.try_into().ok()
}

/// A bare number is in seconds.
fn parse_time(text: &str) -> Option<Duration> {
    match text.parse::<f64>() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => humantime::parse_duration(text).ok(),
    }
}
