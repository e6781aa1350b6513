//! First estimates of a route's time: the longer of moving the bytes and doing the arithmetic.

use ferrolane_driver::{DeviceInfo, Kernel};
use ferrolane_kernels::{CpuOp, Precision, RowOp, Simd};

use crate::engine::Engine;

/// Seconds of work that repay waking one more thread.
pub const WORK_PER_THREAD: f64 = 60e-6;

// First estimates, in bytes or multiply-adds a second.
const CORE_READ_RATE: f64 = 11e9;
const HOST_READ_RATE: f64 = 80e9;
/// Vector multiply-adds that one core sustains.
const CORE_VECTOR_RATE: f64 = 3.3e9;
const CORE_STAGING_RATE: f64 = 5e9;
const BUS_RATE: f64 = 30e9;
const PAGEABLE_RATE: f64 = 6e9;
/// What a pass of a fit gets through, which reads its rows twice.
const GPU_READ_RATE: f64 = 500e9;
/// Single-precision multiply-adds that one multiprocessor sustains each cycle.
const MULTIPROCESSOR_RATE: f64 = 40.0;
/// The share of that time which the tensor cores take.
const TENSOR_CORE_TIME: f64 = 0.15;
/// A GPU that has not been started is taken to be a modest one.
const UNKNOWN_GPU_RATE: f64 = 4e12;

const FEWEST_ROWS: f64 = 8.0;

// Fixed costs, in seconds.
const GPU_CALL: f64 = 20e-6;
const WAKING_THREADS: f64 = 25e-6;
const UNPOOLED_CALL: f64 = 200e-6;
/// A pass of a fit waits for the GPU as long as this many calls do.
const CALLS_PER_PASS: f64 = 4.0;
const CUDA_START: f64 = 0.6;
/// Pinning the staging buffers costs this much for each byte.
const PINNING: f64 = 1.2e-9;
const FIRST_PIN: f64 = 1.5e-3;

/// The size of one call.
#[derive(Clone, Copy, Debug)]
pub struct Work {
    /// Bytes read and written.
    pub bytes: f64,
    pub multiply_adds: f64,
    pub precision: Precision,
    /// Whether the GPU would use tensor cores.
    pub suits_tensor_cores: bool,
}

/// A route's time before correction.
#[derive(Clone, Copy, Debug)]
pub struct Estimate {
    pub seconds: f64,
    /// Which correction applies. `None` for a time that is based on a measurement.
    pub(super) regime: Option<Regime>,
}

/// Calls whose estimates are likely to be wrong by the same factor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Regime {
    kind: Kind,
    on_gpu: bool,
    /// The precision of the arithmetic, if that and not the memory bounds the time.
    arithmetic: Option<u8>,
}

/// A kind of call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    RowOp,
    /// A fit that makes a known number of passes.
    DirectFit,
    IterativeFit,
    /// A fit whose every pass reads all the rows for a gradient.
    GradientFit,
    /// An iterative fit of sparse rows, whose time goes to scattered reads.
    SparseFit,
    /// A search for neighbours.
    Search,
    /// A call that measures every pair of rows.
    AllPairs,
}

impl Kind {
    /// Whether its rows reach the GPU through pinned buffers, which the first such call pays for.
    pub fn is_staged(self) -> bool {
        matches!(self, Self::RowOp | Self::DirectFit | Self::IterativeFit | Self::GradientFit)
    }
}

impl Estimate {
    pub(super) fn new(
        on_gpu: bool,
        fixed: f64,
        moving: f64,
        computing: f64,
        precision: Precision,
    ) -> Self {
        let arithmetic = (computing > moving).then_some(precision as u8);
        let regime = Some(Regime { kind: Kind::RowOp, on_gpu, arithmetic });
        Self { seconds: fixed + moving.max(computing), regime }
    }

    /// The time at the `pace` that has been measured, which is a share of the estimated time.
    pub fn at_pace(self, pace: f64) -> Self {
        Self { seconds: self.seconds * pace, regime: None }
    }

    /// The time with an upload of this many `bytes` of tables first.
    pub fn after_upload(self, bytes: usize) -> Self {
        Self { seconds: self.seconds + bytes as f64 / PAGEABLE_RATE, ..self }
    }

    fn of_kind(self, kind: Kind) -> Self {
        Self { regime: self.regime.map(|regime| Regime { kind, ..regime }), ..self }
    }
}

impl Work {
    /// For `gpu`, or with `None` for a recent one.
    pub fn of(op: &dyn RowOp, rows: usize, gpu: Option<&DeviceInfo>) -> Self {
        Self { suits_tensor_cores: op.uses_tensor_cores(gpu), ..Self::of_cpu_op(op, rows) }
    }

    pub fn of_cpu_op(op: &(impl CpuOp + ?Sized), rows: usize) -> Self {
        let (rows, precision) = (rows as f64, op.precision());
        let row_bytes = op.features() * precision.size() + op.output_bytes();
        Self {
            bytes: rows * row_bytes as f64,
            // A few rows leave most of a vector idle.
            multiply_adds: rows.max(FEWEST_ROWS) * op.multiply_adds() as f64,
            suits_tensor_cores: false,
            precision,
        }
    }

    pub fn on_cpu(&self, threads: usize, simd: Simd) -> Estimate {
        let lanes = (simd.width() / self.precision.size()) as f64;
        let (moving, computing) =
            (self.bytes / CORE_READ_RATE, self.multiply_adds / (lanes * CORE_VECTOR_RATE));
        let workers = (moving.max(computing) / WORK_PER_THREAD).floor().clamp(1.0, threads as f64);
        let (fixed, moving) = (
            if workers > 1.0 { WAKING_THREADS } else { 0.0 },
            (moving / workers).max(self.bytes / HOST_READ_RATE),
        );
        Estimate::new(false, fixed, moving, computing / workers, self.precision)
    }

    pub fn on_gpu(&self, threads: usize, engine: Option<&Engine>) -> Estimate {
        let (fixed, bus) = bus(threads, engine);
        Estimate::new(true, fixed, self.bytes / bus, self.arithmetic_on(engine), self.precision)
    }

    fn arithmetic_on(&self, engine: Option<&Engine>) -> f64 {
        let gpu = engine.map(|engine| engine.allocator.device().info());
        let single_rate = gpu.map_or(UNKNOWN_GPU_RATE, |gpu| {
            f64::from(gpu.multiprocessors) * f64::from(gpu.clock_khz) * 1e3 * MULTIPROCESSOR_RATE
        });
        // Only the data-centre GPUs of each generation have fast double precision.
        let slowdown = match (self.precision, gpu.map(|gpu| gpu.capability)) {
            _ if self.suits_tensor_cores => TENSOR_CORE_TIME,
            (Precision::Single, _) => 1.0,
            (_, None | Some((..=10, 0))) => 1.5,
            _ => 32.0,
        };
        self.multiply_adds * slowdown / single_rate
    }
}

/// The fixed cost of sending host data to the GPU, and the rate.
fn bus(threads: usize, engine: Option<&Engine>) -> (f64, f64) {
    match engine.is_none_or(Engine::stages) {
        true => (GPU_CALL, (threads as f64 * CORE_STAGING_RATE).min(BUS_RATE)),
        false => (UNPOOLED_CALL, PAGEABLE_RATE),
    }
}

/// The size of a fit: passes over rows that cross the bus once.
#[derive(Clone, Debug)]
pub struct Fit {
    pub kind: Kind,
    /// The bytes of the rows.
    pub uploaded: f64,
    /// All the passes together.
    pub work: Work,
    /// How often the host waits for the GPU.
    pub passes: f64,
    /// The kernels that are worth compiling ahead, if the GPU is known.
    pub kernels: Vec<Kernel>,
}

impl Fit {
    /// One pass of `f64` arithmetic over this many `values` of `precision`.
    pub fn of_one_pass(values: f64, precision: Precision, multiply_adds_each: f64) -> Self {
        let (bytes, multiply_adds) =
            (values * precision.size() as f64, values * multiply_adds_each);
        let work =
            Work { bytes, multiply_adds, precision: Precision::Double, suits_tensor_cores: false };
        Self { kind: Kind::DirectFit, uploaded: bytes, work, passes: 2.0, kernels: Vec::new() }
    }

    pub fn on_cpu(&self, threads: usize, simd: Simd) -> Estimate {
        self.work.on_cpu(threads, simd).of_kind(self.kind)
    }

    pub fn on_gpu(&self, threads: usize, engine: Option<&Engine>) -> Estimate {
        let (call, bus) = bus(threads, engine);
        let fixed = self.uploaded / bus + self.passes * CALLS_PER_PASS * call;
        let on_gpu = self.work.arithmetic_on(engine).max(self.work.bytes / GPU_READ_RATE);
        Estimate::new(true, 0.0, fixed + on_gpu, 0.0, self.work.precision).of_kind(self.kind)
    }
}

/// Whether the CPU is done before the GPU could begin.
pub fn is_small(cpu: Estimate) -> bool {
    cpu.seconds < GPU_CALL / 2.0
}

/// What it costs to make the GPU ready for a call that stages `bytes` at a time.
pub fn warming_cost(engine: Option<&Engine>, staged_bytes: usize) -> f64 {
    let pinned = engine.map_or(0, |engine| engine.allocator.pinned().stats().reserved);
    let to_pin =
        if engine.is_none_or(Engine::stages) { staged_bytes.saturating_sub(pinned) } else { 0 };
    let pinning = if to_pin > 0 { FIRST_PIN + to_pin as f64 * PINNING } else { 0.0 };
    pinning + if engine.is_none() { CUDA_START } else { 0.0 }
}
