//! Many mixed calls with their answers checked, to show that memory stays flat.

use std::time::Instant;

use ferrolane::alloc::Stream;
use ferrolane::ndarray::{Array2, Axis, s};
use ferrolane::{Config, Device, DeviceView, Error, KMeans, LinearRegression, Runtime};
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};

use crate::data::normal;
use crate::predict::check;
use crate::report::{Format, Report, rounded};
use crate::{MIB, Result};

/// Memory is sampled this many times. The first half of the run is for caches to fill.
const SAMPLES: usize = 10;

/// The MiB by which any kind of memory may grow in the second half.
const TOLERANCE: f64 = 16.0;

const ROWS: usize = 20_000;
const FEATURES: [usize; 4] = [2, 16, 33, 100];

/// How long to go on.
#[derive(clap::Args)]
pub struct Arguments {
    /// auto, cpu, gpu or gpu:N
    #[arg(long, default_value = "auto")]
    device: Device,
    /// Stop after this many calls
    #[arg(long, default_value_t = 1_000_000, conflicts_with = "seconds")]
    calls: usize,
    /// Stop after this many seconds instead
    #[arg(long)]
    seconds: Option<f64>,
}

/// Prints memory as it goes, and fails on a wrong answer or on growth.
pub fn run(arguments: &Arguments) -> Result<()> {
    let runtime = Runtime::new(Config::from_env()?).with_device(arguments.device);
    let data =
        FEATURES.iter().map(|&d| normal::<f32>(ROWS, d, false, 0)).collect::<Result<Vec<_>>>()?;
    let (mut rng, mut report) = (SmallRng::seed_from_u64(0), Report::new(Format::Table));
    let (start, mut calls, mut samples) = (Instant::now(), 0, Vec::new());
    while samples.len() < SAMPLES {
        one_call(&runtime, &data[rng.random_range(0..data.len())], &mut rng)?;
        calls += 1;
        let by_calls = calls as f64 / arguments.calls as f64;
        let done =
            arguments.seconds.map_or(by_calls, |seconds| start.elapsed().as_secs_f64() / seconds);
        if done * SAMPLES as f64 >= (samples.len() + 1) as f64 {
            let sample @ [host, pinned, device] = memory(&runtime)?;
            samples.push(sample);
            report.row(&[
                ("calls", calls.into()),
                ("seconds", rounded(start.elapsed().as_secs_f64(), 1)),
                ("host_mib", rounded(host, 1)),
                ("pinned_mib", rounded(pinned, 1)),
                ("device_mib", rounded(device, 1)),
            ])?;
        }
    }
    let peak = |samples: &[[f64; 3]], kind: usize| {
        samples.iter().map(|sample| sample[kind]).fold(0.0, f64::max)
    };
    let (early, late) = samples.split_at(SAMPLES / 2);
    match (0..3).find(|&kind| peak(late, kind) > peak(early, kind) + TOLERANCE) {
        Some(kind) => Err(format!("{} memory grew", ["host", "pinned", "device"][kind]).into()),
        None => Ok(()),
    }
}

/// MiB that the process has resident, that it has pinned, and that it holds on the GPU.
fn memory(runtime: &Runtime) -> Result<[f64; 3]> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    let resident =
        status.lines().find_map(|line| line.strip_prefix("VmRSS:")).ok_or("VmRSS is missing")?;
    let host = resident.trim_end_matches("kB").trim().parse::<usize>()? << 10;
    let held = runtime.allocator().map(|allocator| allocator.snapshot());
    let (pinned, device) = held
        .map_or((0, 0), |held| (held.pinned.reserved, held.device.usage.reserved + held.mapped));
    Ok([host, pinned, device].map(|bytes| bytes as f64 / MIB))
}

/// Each call has a model of its own, so that whatever a model leaves behind adds up.
fn one_call(runtime: &Runtime, data: &Array2<f32>, rng: &mut SmallRng) -> Result<()> {
    // Mostly small, as a server's are.
    let rows = if rng.random_ratio(1, 500) {
        rng.random_range(1..ROWS)
    } else {
        1 << rng.random_range(0..7)
    };
    let [mut x, centers] = [rows, [1, 3, 8, 40][rng.random_range(0..4)]].map(|rows| {
        let first = rng.random_range(0..=ROWS - rows);
        data.slice(s![first..first + rows, ..]).to_owned()
    });
    let (k, model) = (centers.nrows(), KMeans::from_centers(&centers)?.on(runtime));
    let linear = LinearRegression::from_coef(centers.row(0), 0.0)?.on(runtime);
    match (rng.random_range(0..20), runtime.allocator()) {
        (0, _) => {
            let fit = KMeans::<f32>::params(k.min(rows)).max_iter(3).on(runtime).fit(&x, None)?;
            check(&x, &fit.model.centers(), k, |row| fit.labels[row].into())
        }
        (1, _) => {
            let y = linear.predict(&x)?;
            let errors = LinearRegression::<f32>::params()
                .on(runtime)
                .fit(&x, &y, None)?
                .model
                .predict(&x)?
                - y;
            errors
                .iter()
                .all(|error| error.abs() < 1e-2)
                .then_some(())
                .ok_or("a linear fit missed".into())
        }
        (2, _) => {
            x[[rows - 1, 0]] = f32::NAN;
            matches!(model.predict(&x), Err(Error::NotFinite { .. }))
                .then_some(())
                .ok_or("a NaN got through".into())
        }
        (3, _) => {
            let nearest = model
                .transform(&x)?
                .fold_axis(Axis(1), f32::MAX, |least, &distance| distance.min(*least));
            let inertia: f64 = nearest.iter().map(|&distance| f64::from(distance).powi(2)).sum();
            let agrees = (model.score(&x, None)? + inertia).abs() <= 1e-4 * inertia;
            agrees.then_some(()).ok_or("score and transform disagree".into())
        }
        (4 | 5, Some(allocator)) => {
            let buffer = allocator
                .upload(x.as_slice().unwrap_or_default(), &Stream::new(allocator.device())?)?;
            let labels = model
                .predict_device(&DeviceView::row_major(buffer.as_slice(), x.dim())?)?
                .to_vec()?;
            check(&x, &centers, k, |row| labels[row].into())
        }
        (..12, _) => linear.predict(&x).map(|y| check(&x, &centers, 0, |row| y[row].into()))?,
        _ => model.predict(&x).map(|labels| check(&x, &centers, k, |row| labels[row].into()))?,
    }
}
