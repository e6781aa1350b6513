//! Labels the rows of a .npy file. With no files, times every route on made-up data.

mod common;

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap::Parser;
use common::npy::{self, Npy};
use common::{Result, latency};
use ferrolane::ndarray::{Array1, ArrayView1, ArrayView2, Ix2};
use ferrolane::{Config, Float, KMeans, Runtime};

const FEATURES: usize = 100;
const CLUSTERS: usize = 8;

/// Labels each row with its nearest center. With no files, times every route on made-up data.
#[derive(Parser)]
struct Arguments {
    /// A .npy file of rows by features
    #[arg(long, requires = "centers")]
    input: Option<PathBuf>,
    /// A .npy file of centers by features
    #[arg(long, requires = "input")]
    centers: Option<PathBuf>,
    /// The .npy file to write the labels to [default: print them]
    #[arg(long, requires = "input")]
    output: Option<PathBuf>,
    #[command(flatten)]
    settings: common::Settings,
}

fn main() -> ExitCode {
    common::exit_with(run(Arguments::parse()))
}

fn run(arguments: Arguments) -> Result<()> {
    let config = arguments.settings.config()?;
    let (Some(input), Some(centers)) = (&arguments.input, &arguments.centers) else {
        return demonstrate(&config);
    };
    let (input, centers) = (Npy::open(input)?, Npy::open(centers)?);
    let label = if input.fits_f32() && centers.fits_f32() { label::<f32> } else { label::<f64> };
    label(input, centers, arguments.output.as_deref(), &Runtime::new(config))
}

fn label<F: Float>(
    input: Npy,
    centers: Npy,
    output: Option<&Path>,
    runtime: &Runtime,
) -> Result<()> {
    let model = KMeans::from_centers(&centers.read::<F, Ix2>()?)?.on(runtime);
    let labels = model.predict(&input.read::<F, Ix2>()?)?;
    npy::write(output, labels.view().into_dyn())?;
    common::report_last_call();
    Ok(())
}

fn demonstrate(config: &Config) -> Result<()> {
    println!("KMeans predict: float32, {FEATURES} features, k = {CLUSTERS}");
    let x = common::normal(latency::ROWS[4], FEATURES, 0);
    let centers = common::normal(CLUSTERS, FEATURES, 1);
    let expected: Vec<_> = x.outer_iter().map(|row| nearest(row, centers.view())).collect();
    let model = KMeans::from_centers(&centers)?;
    let check = |labels: &Array1<i32>| labels.iter().eq(&expected[..labels.len()]);
    latency::compare(config, x.view(), |runtime, x| model.on(runtime).predict(x), check)
}

/// The float64 reference.
fn nearest(row: ArrayView1<'_, f32>, centers: ArrayView2<'_, f32>) -> i32 {
    let distances = centers.outer_iter().map(|center| {
        row.iter().zip(center).map(|(&x, &c)| (f64::from(x) - f64::from(c)).powi(2)).sum::<f64>()
    });
    (0..).zip(distances).min_by(|a, b| a.1.total_cmp(&b.1)).map_or(0, |(label, _)| label)
}
