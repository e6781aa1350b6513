//! What `predict` and `fit` share: their options, and the loop over every combination.

use std::path::PathBuf;
use std::str::FromStr;

use ferrolane::alloc::{Preset, Stream};
use ferrolane::ndarray::Array2;
use ferrolane::{Config, Device, DeviceView, Float, KMeans, Runtime};
use serde_json::Value;

use crate::Result;
use crate::ceilings::Ceilings;
use crate::data::{normal, open, read};
use crate::npy::Npy;
use crate::report::{Format, Report, rounded};
use crate::timing::{Contender, calls_within, take_turns};

/// The calls in which `auto` tries its routes, which are not timed.
const SETTLING_CALLS: usize = 8;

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
    /// A .npy file of rows by features, in place of noise. It is timed in float64 if it needs that
    #[arg(long, conflicts_with_all = ["shape", "rows"])]
    input: Option<PathBuf>,
    /// A .npy file of centres by features, in place of -k
    #[arg(long, requires = "input", conflicts_with = "k")]
    centers: Option<PathBuf>,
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
    /// Give every device as many calls as the slowest makes in this many seconds
    #[arg(long, default_value_t = 0.3)]
    seconds: f64,
    /// Give every device and combination this many calls, in place of --seconds
    #[arg(long, conflicts_with = "seconds")]
    calls: Option<std::num::NonZeroUsize>,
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
    /// The centres to predict with or to start from, unless they are to be made up.
    pub centers: Option<&'a Array2<F>>,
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
    let file = arguments.input.as_deref().map(open).transpose()?;
    let is_double = arguments.float64 || file.as_ref().is_some_and(|file| !file.fits_f32());
    let time = if is_double { time_inputs::<B, f64> } else { time_inputs::<B, f32> };
    time(arguments, file, &runtimes, &ceilings, &mut report)
}

impl Arguments {
    fn shapes(&self) -> Vec<Shape> {
        let crossed = self.rows.iter().flat_map(|rows| {
            self.features.iter().map(|features| Shape(rows.get(), features.get()))
        });
        if self.rows.is_empty() { self.shape.clone() } else { crossed.collect() }
    }

    /// The numbers of centres that are within `max_work` for input of this many elements.
    fn counts(&self, elements: f64) -> Vec<usize> {
        self.k.iter().copied().filter(|&k| elements * k.max(8) as f64 <= self.max_work).collect()
    }
}

/// One input, and the models to time on it.
struct Input<F> {
    x: Array2<F>,
    counts: Vec<usize>,
    centers: Option<Array2<F>>,
}

fn time_inputs<B: Benchmark, F: Float>(
    arguments: &Arguments,
    file: Option<Npy>,
    runtimes: &[Runtime],
    ceilings: &Ceilings,
    report: &mut Report,
) -> Result<()> {
    let mut time = |input| time_input::<B, F>(arguments, &input, runtimes, ceilings, report);
    if let Some(file) = file {
        let x = read(file, arguments.column_major)?;
        let centers =
            arguments.centers.as_ref().map(|path| read(open(path)?, false)).transpose()?;
        let counts = centers.as_ref().map_or(arguments.counts(x.len() as f64), |c| vec![c.nrows()]);
        return time(Input { x, counts, centers });
    }
    for Shape(rows, features) in arguments.shapes() {
        let counts = arguments.counts(rows as f64 * features as f64);
        if !counts.is_empty() {
            let x = normal(rows, features, arguments.column_major, 0)?;
            time(Input { x, counts, centers: None })?;
        }
    }
    Ok(())
}

fn time_input<B: Benchmark, F: Float>(
    arguments: &Arguments,
    Input { x, counts, centers }: &Input<F>,
    runtimes: &[Runtime],
    ceilings: &Ceilings,
    report: &mut Report,
) -> Result<()> {
    let ((rows, features), centers) = (x.dim(), centers.as_ref());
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
    for &k in counts {
        let prepare = |runtime| -> Result<_> {
            let resident =
                on_card.as_ref().map(|data| view(data.as_slice(), x.dim())).transpose()?;
            let contender = B::prepare(Case { x, resident, k, centers, runtime })?;
            if runtime.config().device == Device::Auto && runtime.allocator().is_some() {
                contender.settle(SETTLING_CALLS)?;
            }
            Ok(contender)
        };
        let mut results = runtimes.iter().map(prepare).collect::<Result<Vec<_>>>()?;
        let calls = match arguments.calls {
            Some(calls) => calls.get(),
            None => calls_within(&results, arguments.seconds)?,
        };
        take_turns(&mut results, calls)?;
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
