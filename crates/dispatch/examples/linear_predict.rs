//! Applies a linear model to a .npy file. With no files, times every route on made-up data.

mod common;

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap::Parser;
use common::npy::{self, Npy};
use common::{Result, latency};
use ferrolane::ndarray::{Array1, ArrayD, ArrayView1, Axis, Ix2, IxDyn, arr0};
use ferrolane::{Config, Float, LinearRegression, Promoted, Runtime};

const FEATURES: usize = 100;
const INTERCEPT: f32 = 0.5;

/// Predicts X @ coef.T + intercept. With no files, times every route on made-up data.
#[derive(Parser)]
struct Arguments {
    /// A .npy file of rows by features
    #[arg(long, requires = "coef")]
    input: Option<PathBuf>,
    /// A .npy file of one coefficient for each feature, or of targets by features
    #[arg(long, requires = "input")]
    coef: Option<PathBuf>,
    /// A number, or a .npy file of one number or of one for each target [default: 0]
    #[arg(long, requires = "input", allow_hyphen_values = true)]
    intercept: Option<PathBuf>,
    /// The .npy file to write the predictions to [default: print them]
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
    let (Some(input), Some(coef)) = (&arguments.input, &arguments.coef) else {
        return demonstrate(&config);
    };
    let (input, coef) = (Npy::open(input)?, Npy::open(coef)?);
    let intercept = arguments.intercept.unwrap_or_else(|| "0".into());
    let intercept = match intercept.to_string_lossy().parse::<f64>() {
        Ok(number) => arr0(number).into_dyn(),
        Err(_) => Npy::open(&intercept)?.read()?,
    };
    let predict = if input.fits_f32() && coef.fits_f32() { predict::<f32> } else { predict::<f64> };
    predict(input, coef, intercept, arguments.output.as_deref(), &Runtime::new(config))
}

fn predict<F: Float>(
    input: Npy,
    coef: Npy,
    intercept: ArrayD<f64>,
    output: Option<&Path>,
    runtime: &Runtime,
) -> Result<()>
where
    Promoted<F, F>: npyz::AutoSerialize + std::fmt::Display,
{
    let coef = coef.read::<F, IxDyn>()?;
    let one_target = coef.ndim() == 1;
    let wrong_shape =
        format!("coef has shape {:?}, but 1 or 2 dimensions are needed", coef.shape());
    let coef = if one_target { coef.insert_axis(Axis(0)) } else { coef };
    let coef = coef.into_dimensionality::<Ix2>().map_err(|_| wrong_shape)?;
    let repeats = if intercept.len() == 1 { coef.nrows() } else { 1 };
    let intercept: Vec<_> = intercept.iter().map(|&value| F::from_f64(value)).collect();

    let model = LinearRegression::from_coefs(&coef, &intercept.repeat(repeats))?.on(runtime);
    let y = model.predict(&input.read::<F, Ix2>()?)?;
    npy::write(output, if one_target { y.column(0).into_dyn() } else { y.view().into_dyn() })?;
    common::report_last_call();
    Ok(())
}

fn demonstrate(config: &Config) -> Result<()> {
    println!("LinearRegression predict: float32, {FEATURES} features");
    let x = common::normal(latency::ROWS[4], FEATURES, 0);
    let coef = common::normal(1, FEATURES, 1).remove_axis(Axis(0));
    let expected: Vec<_> = x.outer_iter().map(|row| reference(row, coef.view())).collect();
    let model = LinearRegression::from_coef(&coef, INTERCEPT)?;
    let check = |y: &Array1<f32>| {
        y.iter().zip(&expected).all(|(&y, (exact, bound))| (f64::from(y) - exact).abs() <= *bound)
    };
    latency::compare(config, x.view(), |runtime, x| model.on(runtime).predict(x), check)
}

/// The float64 result, and the rounding bound that float32 must keep to.
fn reference(row: ArrayView1<'_, f32>, coef: ArrayView1<'_, f32>) -> (f64, f64) {
    let terms = row
        .iter()
        .zip(coef)
        .map(|(&x, &w)| f64::from(x) * f64::from(w))
        .chain([f64::from(INTERCEPT)]);
    let (sum, magnitude) =
        terms.fold((0.0, 0.0), |(sum, magnitude), term| (sum + term, magnitude + term.abs()));
    (sum, (FEATURES + 2) as f64 * f64::from(f32::EPSILON) / 2.0 * magnitude)
}
