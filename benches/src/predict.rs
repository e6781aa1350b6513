//! Predict on each route, with the answers checked.

use std::str::FromStr;

use ferrolane::alloc::{Preset, Stream};
use ferrolane::ndarray::{Array1, Array2, ArrayView1, ShapeBuilder};
use ferrolane::{Config, Device, DeviceView, Float, KMeans, LinearRegression, Runtime};
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};

use crate::{Result, median_seconds};

/// About this many multiply-adds go into checking evenly spread rows.
const CHECK_WORK: usize = 100_000_000;

/// What to time. Lists are comma-separated, and every combination runs.
#[derive(clap::Args)]
pub struct Arguments {
    /// Shapes, as ROWSxFEATURES
    #[arg(long, value_delimiter = ',', default_value = "976563x128")]
    shape: Vec<Shape>,
    /// Numbers of centres; 0 is the linear model
    #[arg(short, value_delimiter = ',', default_value = "0,8")]
    k: Vec<usize>,
    /// auto, cpu, gpu or gpu:N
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
    /// Put the input on the GPU first, and leave the results there
    #[arg(long)]
    resident: bool,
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

/// Prints a line for each combination.
pub fn run(arguments: &Arguments) -> Result<()> {
    let mut runtimes = Vec::new();
    for &device in &arguments.device {
        for &allocator in &arguments.allocator
            [..if device == Device::Cpu { 1 } else { arguments.allocator.len() }]
        {
            let mut config = Config::from_env()?;
            (config.device, config.allocator) = (device, allocator);
            runtimes.push(Runtime::new(config));
        }
    }
    println!(
        "{:>18} {:>8} {:>6} {:>9} {:>6} {:>12} {:>9}",
        "shape", "model", "device", "allocator", "ran on", "median", "GB/s"
    );
    let time = if arguments.float64 { time_shape::<f64> } else { time_shape::<f32> };
    arguments.shape.iter().try_for_each(|&shape| time(arguments, shape, &runtimes))
}

fn time_shape<F: Float>(
    arguments: &Arguments,
    Shape(rows, features): Shape,
    runtimes: &[Runtime],
) -> Result<()> {
    let x = normal::<F>(rows, features, arguments.column_major, 0)?;
    for (&k, runtime) in
        arguments.k.iter().flat_map(|k| runtimes.iter().map(move |runtime| (k, runtime)))
    {
        let vectors = normal::<F>(k.max(1), features, false, 1)?;
        let linear = LinearRegression::from_coef(vectors.row(0), F::from_f64(0.0))?.on(runtime);
        let kmeans = KMeans::from_centers(&vectors)?.on(runtime);
        let (seconds, answers): (_, Array1<f64>) = if arguments.resident {
            let allocator = runtime.start_gpu()?;
            let data = allocator.upload(
                x.as_slice_memory_order().unwrap_or_default(),
                &Stream::new(allocator.device())?,
            )?;
            let view = if arguments.column_major {
                DeviceView::column_major
            } else {
                DeviceView::row_major
            };
            let x = view(data.as_slice(), x.dim())?;
            match k {
                0 => (
                    time(|| linear.predict_device(&x))?,
                    widen(linear.predict_device(&x)?.to_vec()?),
                ),
                _ => (
                    time(|| kmeans.predict_device(&x))?,
                    widen(kmeans.predict_device(&x)?.to_vec()?),
                ),
            }
        } else {
            match k {
                0 => (time(|| linear.predict(&x))?, widen(linear.predict(&x)?)),
                _ => (time(|| kmeans.predict(&x))?, widen(kmeans.predict(&x)?)),
            }
        };
        let step = (rows * vectors.len() / CHECK_WORK).max(1);
        if let Some(row) = (0..rows)
            .rev()
            .step_by(step)
            .find(|&row| !is_right(x.row(row), &vectors, k, answers[row]))
        {
            return Err(format!("row {row} disagrees with the float64 reference").into());
        }
        let (shape, model) = (
            format!("{rows} x {features}"),
            if k == 0 { "linear".into() } else { format!("k={k}") },
        );
        let Config { device, allocator, .. } = runtime.config();
        let route = ferrolane::last_call().map_or("", |call| call.route.name());
        let (micros, rate) = (seconds * 1e6, (x.len() * size_of::<F>()) as f64 / seconds / 1e9);
        println!(
            "{shape:>18} {model:>8} {device:>6} {allocator:>9} {route:>6} {micros:>9.1} µs {rate:>9.1}"
        );
    }
    Ok(())
}

fn time<T>(call: impl Fn() -> ferrolane::Result<T>) -> Result<f64> {
    median_seconds(|| Ok(call().map(drop)?))
}

fn widen<T: Into<f64>>(values: impl IntoIterator<Item = T>) -> Array1<f64> {
    values.into_iter().map(T::into).collect()
}

fn is_right<F: Float>(row: ArrayView1<'_, F>, vectors: &Array2<F>, k: usize, answer: f64) -> bool {
    let sum = |vector: ArrayView1<'_, F>, term: fn(f64, f64) -> f64| -> f64 {
        row.iter().zip(vector).map(|(&x, &v)| term(x.into(), v.into())).sum()
    };
    if k == 0 {
        let epsilon = if size_of::<F>() == 4 { f32::EPSILON.into() } else { f64::EPSILON };
        let bound = (row.len() + 2) as f64 * epsilon * sum(vectors.row(0), |x, w| (x * w).abs());
        return (answer - sum(vectors.row(0), |x, w| x * w)).abs() <= bound;
    }
    let distances = vectors.outer_iter().map(|centre| sum(centre, |x, c| (x - c).powi(2)));
    distances
        .enumerate()
        .min_by(|a, b| a.1.total_cmp(&b.1))
        .is_some_and(|(label, _)| label as f64 == answer)
}

/// Standard normal data, in huge pages as NumPy's large arrays are.
fn normal<F: Float>(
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
