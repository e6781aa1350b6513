//! What `predict` and `fit` share: their options, their data, and the loop over every combination.

use std::str::FromStr;

use ferrolane::alloc::{Preset, Stream};
use ferrolane::ndarray::{Array2, ShapeBuilder};
use ferrolane::{Config, Device, DeviceView, Float, KMeans, Runtime};
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use serde_json::Value;

use crate::Result;
use crate::ceilings::Ceilings;
use crate::report::{Format, Report, rounded};
use crate::timing::{Contender, round};

/// The calls in which `auto` tries its routes, which are not timed.
const SETTLING_CALLS: usize = 8;

/// While `auto` takes more than this share of the best time, every device gets another round of
/// calls, up to this many in all. Each median is over all its rounds.
const CLOSE_ENOUGH: f64 = 1.1;
const ROUNDS: usize = 16;

/// What to time. Lists are comma-separated, and every combination runs.
#[derive(clap::Args)]
pub struct Arguments {
    /// Shapes, as ROWSxFEATURES
    #[arg(long, value_delimiter = ',', default_value = "976563x128")]
    shape: Vec<Shape>,
    /// Numbers of rows, to combine with --features in place of --shape
    #[arg(long, value_delimiter = ',', requires = "features", conflicts_with = "shape")]
    rows: Vec<std::num::NonZeroUsize>,
    /// Numbers of features
    #[arg(long, value_delimiter = ',', requires = "rows")]
    features: Vec<std::num::NonZeroUsize>,
    /// Numbers of centres; 0 is the linear model
    #[arg(short, value_delimiter = ',', default_value = "0,8")]
    k: Vec<usize>,
    /// Skip combinations with more multiply-adds than this
    #[arg(long, default_value_t = f64::INFINITY)]
    max_work: f64,
    /// auto, cpu, gpu or gpu:N. Beside others, auto is compared with the best of them
    #[arg(long, value_delimiter = ',', default_value = "auto")]
    device: Vec<Device>,
    /// Allocator presets
    #[arg(long, value_delimiter = ',', default_value = "pool")]
    allocator: Vec<Preset>,
    /// Use float64 and not float32
    #[arg(long)]
    float64: bool,
    /// Lay the input out by column
    #[arg(long)]
    column_major: bool,
    /// Put the input on the GPU first, and leave predictions there
    #[arg(long)]
    resident: bool,
    /// Keep timing each combination for this many seconds
    #[arg(long, default_value_t = 0.3)]
    seconds: f64,
    /// How to print the results
    #[arg(long, value_enum, default_value = "table")]
    format: Format,
}

#[derive(Clone, Copy)]
struct Shape(usize, usize);

impl FromStr for Shape {
    type Err = &'static str;

    fn from_str(text: &str) -> std::result::Result<Self, Self::Err> {
        let positive = |text: &str| text.trim().parse().ok().filter(|&len: &usize| len > 0);
        let shape = text
            .split_once('x')
            .and_then(|(rows, features)| Some(Self(positive(rows)?, positive(features)?)));
        shape.ok_or("use ROWSxFEATURES, such as 1000x100")
    }
}

/// One combination.
pub struct Case<'a, F> {
    /// The input.
    pub x: &'a Array2<F>,
    /// The same on the GPU, if that is what is timed.
    pub resident: Option<DeviceView<'a, F>>,
    /// The number of centres, or 0 for the linear model.
    pub k: usize,
    /// What to run on.
    pub runtime: &'a Runtime,
}

/// A kind of call.
pub trait Benchmark {
    /// Makes the first call, and checks its answer.
    fn prepare<F: Float>(case: Case<'_, F>) -> Result<Contender<'_>>;
    /// How many times it must read the input.
    fn passes(k: usize) -> f64;
}

/// Prints a row for each combination.
pub fn run<B: Benchmark>(arguments: &Arguments) -> Result<()> {
    let mut runtimes = Vec::new();
    for &device in &arguments.device {
        for &allocator in
            arguments.allocator.iter().take(if device == Device::Cpu { 1 } else { usize::MAX })
        {
            let mut config = Config::from_env()?;
            (config.device, config.allocator, config.memory.idle_release) =
                (device, allocator, None);
            runtimes.push(Runtime::new(config));
        }
    }
    let uses_gpu =
        arguments.resident || arguments.device.iter().any(|&device| device != Device::Cpu);
    let (ceilings, mut report) = (Ceilings::measure(uses_gpu)?, Report::new(arguments.format));
    // The figures are warm ones, so `auto` need not first earn the GPU's start.
    for runtime in runtimes.iter().filter(|runtime| runtime.config().device == Device::Auto) {
        let (x, model) = (
            Array2::<f32>::zeros((1 << 18, 64)),
            KMeans::from_centers(&Array2::<f32>::zeros((1, 64)))?,
        );
        _ = model.on(&runtime.with_device(Device::Gpu(0))).predict(&x);
    }
    let crossed = arguments.rows.iter().flat_map(|rows| {
        arguments.features.iter().map(|features| Shape(rows.get(), features.get()))
    });
    let shapes =
        if arguments.rows.is_empty() { arguments.shape.clone() } else { crossed.collect() };
    let time = if arguments.float64 { time_shape::<B, f64> } else { time_shape::<B, f32> };
    shapes
        .into_iter()
        .try_for_each(|shape| time(arguments, shape, &runtimes, &ceilings, &mut report))
}

fn time_shape<B: Benchmark, F: Float>(
    arguments: &Arguments,
    Shape(rows, features): Shape,
    runtimes: &[Runtime],
    ceilings: &Ceilings,
    report: &mut Report,
) -> Result<()> {
    let fits =
        |k: &&usize| rows as f64 * features as f64 * (**k).max(8) as f64 <= arguments.max_work;
    if arguments.k.iter().filter(fits).count() == 0 {
        return Ok(());
    }
    let x = normal::<F>(rows, features, arguments.column_major, 0)?;
    let upload = || -> Result<_> {
        let allocator = runtimes[0].start_gpu()?;
        Ok(allocator.upload(
            x.as_slice_memory_order().unwrap_or_default(),
            &Stream::new(allocator.device())?,
        )?)
    };
    let on_card = arguments.resident.then(upload).transpose()?;
    let view =
        if arguments.column_major { DeviceView::column_major } else { DeviceView::row_major };
    let bytes = (x.len() * size_of::<F>()) as f64;
    for &k in arguments.k.iter().filter(fits) {
        let prepare = |runtime| -> Result<_> {
            let resident =
                on_card.as_ref().map(|data| view(data.as_slice(), x.dim())).transpose()?;
            let contender = B::prepare(Case { x: &x, resident, k, runtime })?;
            if runtime.config().device == Device::Auto && runtime.allocator().is_some() {
                contender.settle(SETTLING_CALLS)?;
            }
            Ok(contender)
        };
        let mut results = runtimes.iter().map(prepare).collect::<Result<Vec<_>>>()?;
        for _ in 0..ROUNDS {
            round(&mut results, arguments.seconds)?;
            if (0..runtimes.len()).all(|index| {
                over_best(runtimes, &results, index).is_none_or(|ratio| ratio <= CLOSE_ENOUGH)
            }) {
                break;
            }
        }
        for (index, (runtime, result)) in runtimes.iter().zip(&results).enumerate() {
            let (first, (seconds, route)) = (result.first, result.median());
            let floor = ceilings.floor(bytes, B::passes(k), route, arguments.resident);
            report.row(&[
                ("rows", rows.into()),
                ("features", features.into()),
                ("k", k.into()),
                ("device", runtime.config().device.to_string().into()),
                ("allocator", runtime.config().allocator.to_string().into()),
                ("route", route.name().into()),
                ("first_call_us", rounded(first * 1e6, 1)),
                ("median_us", rounded(seconds * 1e6, 1)),
                ("gb_per_s", rounded(bytes / seconds / 1e9, 1)),
                ("share_of_floor", rounded(floor / seconds, 2)),
                (
                    "over_best",
                    over_best(runtimes, &results, index)
                        .map_or(Value::Null, |ratio| rounded(ratio, 2)),
                ),
            ])?;
        }
    }
    Ok(())
}

/// For a result under `auto`, its time less 2 µs over the best of the others.
fn over_best(runtimes: &[Runtime], results: &[Contender<'_>], index: usize) -> Option<f64> {
    let is_auto = |index: &usize| runtimes[*index].config().device == Device::Auto;
    let best = (0..results.len())
        .filter(|other| !is_auto(other))
        .map(|other| results[other].median().0)
        .reduce(f64::min);
    best.filter(|_| is_auto(&index)).map(|best| (results[index].median().0 - 2e-6).max(0.0) / best)
}

/// Standard normal data, in huge pages as NumPy's large arrays are.
pub fn normal<F: Float>(
    rows: usize,
    features: usize,
    column_major: bool,
    seed: u64,
) -> Result<Array2<F>> {
    const PIECE: usize = 1 << 22;
    let len = rows.saturating_mul(features);
    let mut values = Vec::<F>::new();
    values.try_reserve_exact(len)?;
    let skip = values.as_ptr().cast::<u8>().align_offset(4096);
    // SAFETY: advice about pages inside our own allocation changes no data.
    #[allow(unsafe_code)]
    unsafe {
        libc::madvise(
            values.as_mut_ptr().wrapping_byte_add(skip).cast(),
            (len * size_of::<F>()).saturating_sub(skip),
            libc::MADV_HUGEPAGE,
        );
    }
    values.resize(len, F::from_f64(0.0));
    std::thread::scope(|scope| {
        for (piece, index) in values.chunks_mut(PIECE).zip(seed << 32..) {
            let mut rng = SmallRng::seed_from_u64(index);
            scope.spawn(move || {
                piece.fill_with(|| F::from_f64(rng.sample(rand_distr::StandardNormal)))
            });
        }
    });
    Ok(Array2::from_shape_vec((rows, features).set_f(column_major), values)?)
}
