//! End-to-end latency of one model on each route, host array in and host array out.

use std::time::{Duration, Instant};

use ferrolane::alloc::Preset;
use ferrolane::ndarray::{ArrayView2, s};
use ferrolane::{Config, Device, Runtime};

use super::Result;

pub const ROWS: [usize; 5] = [1, 1_000, 10_000, 100_000, 1_000_000];

/// Each cell is timed for about this long, within these numbers of calls.
const BUDGET: Duration = Duration::from_millis(400);
const CALLS: (usize, usize) = (15, 2_000);
const WARM_UP_CALLS: usize = 3;

/// Prints a table of the times of `predict`, whose first answer in each cell must pass `check`.
pub fn compare<Y>(
    config: &Config,
    x: ArrayView2<'_, f32>,
    predict: impl Fn(&Runtime, ArrayView2<'_, f32>) -> ferrolane::Result<Y>,
    check: impl Fn(&Y) -> bool,
) -> Result<()> {
    let routes = routes(config)?;
    println!(
        "{:>9}  {:<20} {:>10} {:>10} {:>12}  ran on",
        "rows", "route", "median", "p99", "allocs/call"
    );
    for rows in ROWS {
        let x = x.slice(s![..rows, ..]);
        for (name, runtime) in &routes {
            if !check(&predict(runtime, x)?) {
                return Err(
                    format!("{name} disagrees with the float64 reference at {rows} rows").into()
                );
            }
            (0..WARM_UP_CALLS).try_for_each(|_| predict(runtime, x).map(drop))?;
            let (start, allocations, mut times) =
                (Instant::now(), driver_allocations(runtime), Vec::new());
            while times.len() < CALLS.0 || times.len() < CALLS.1 && start.elapsed() < BUDGET {
                let call = Instant::now();
                predict(runtime, x)?;
                times.push(call.elapsed().as_secs_f64() * 1e6);
            }
            let per_call = (driver_allocations(runtime) - allocations) as f64 / times.len() as f64;
            times.sort_by(f64::total_cmp);
            let (median, p99) = (times[times.len() / 2], times[times.len() * 99 / 100]);
            let route = ferrolane::last_call().map_or("", |call| call.route.name());
            println!(
                "{rows:>9}  {name:<20} {median:>7.1} µs {p99:>7.1} µs {per_call:>12.1}  {route}"
            );
        }
    }
    println!("Every route agreed with the float64 reference.");
    Ok(())
}

/// The routes that the settings and the machine allow.
fn routes(config: &Config) -> Result<Vec<(String, Runtime)>> {
    let runtime = |device, allocator| {
        let mut config = config.clone();
        (config.device, config.allocator) = (device, allocator);
        Runtime::new(config)
    };
    println!("CPU: {}, {} thread(s)", config.simd, config.threads);
    let mut routes = vec![("cpu".to_owned(), runtime(Device::Cpu, config.allocator))];
    if config.device == Device::Cpu {
        println!("GPU: not used, since the device setting is cpu");
        return Ok(routes);
    }
    let gpu = if config.device == Device::Auto { Device::Gpu(0) } else { config.device };
    let (unpooled, pooled) = match config.allocator {
        preset if preset.is_pooled() => (Preset::Cuda, preset),
        preset => (preset, Preset::Pool),
    };
    let pooled_runtime = runtime(gpu, pooled);
    match pooled_runtime.start_gpu() {
        Ok(allocator) => {
            println!("GPU: {}", allocator.device().info().name);
            routes.push((format!("gpu unpooled ({unpooled})"), runtime(gpu, unpooled)));
            routes.push((format!("gpu pooled ({pooled})"), pooled_runtime.clone()));
        }
        Err(error) if config.device == Device::Auto => println!("GPU: {error}"),
        Err(error) => return Err(error.into()),
    }
    routes.push(("auto".to_owned(), pooled_runtime.with_device(Device::Auto)));
    Ok(routes)
}

fn driver_allocations(runtime: &Runtime) -> u64 {
    let snapshot = runtime.allocator().map(|allocator| allocator.snapshot());
    snapshot.map_or(0, |snapshot| {
        snapshot.device.usage.driver_allocations + snapshot.pinned.driver_allocations
    })
}
