//! Fits KMeans to made-up blobs, with a progress bar.

use std::ops::ControlFlow;

use ferrolane::ndarray::Array2;
use ferrolane::{KMeans, Progress};
use indicatif::ProgressBar;
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};

const ROWS: usize = 500_000;
const FEATURES: usize = 32;
const CLUSTERS: usize = 50;
const RUNS: usize = 5;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut rng = SmallRng::seed_from_u64(0);
    let blobs = Array2::from_shape_simple_fn((CLUSTERS, FEATURES), || rng.random_range(-3.0..3.0));
    let x = Array2::from_shape_fn((ROWS, FEATURES), |(row, feature)| {
        blobs[[row % CLUSTERS, feature]] + rng.sample::<f32, _>(rand_distr::StandardNormal)
    });

    let bar = ProgressBar::new(RUNS as u64)
        .with_style(indicatif::ProgressStyle::with_template("{bar:40} run {pos}/{len} {msg}")?);
    let fit =
        KMeans::<f32>::params(CLUSTERS).n_init(RUNS).fit_with_progress(&x, None, |progress| {
            match progress {
                Progress::Started { .. } => bar.inc(1),
                Progress::Iteration { iteration, .. } => {
                    bar.set_message(format!("iteration {iteration}"))
                }
                _ => bar.tick(),
            }
            ControlFlow::Continue(())
        })?;
    bar.finish_and_clear();

    println!(
        "inertia {:.0} after {} iterations; the noise alone accounts for {}",
        fit.inertia,
        fit.n_iter,
        ROWS * FEATURES
    );
    if let Some(call) = ferrolane::last_call() {
        println!("{ROWS} rows in {:.1?} on {} ({})", call.elapsed, call.route, call.reason);
    }
    Ok(())
}
