//! A linear fit of rows that can be read twice. One pass, on the CPU or the GPU, makes the Gram
//! matrix; if that is not accurate enough, a second on the CPU refines its solution or factors.

use std::cell::Cell;
use std::time::Instant;

use ferrolane_kernels::least_squares::{Mat, Samples, Tall, Twofold, add, zeros};
use ferrolane_kernels::{HostMatrix, NoMemory, Output};

use super::factored::Factored;
use super::problem::{Fitted, Problem, SAMPLED_ROWS, near_mean, weighted_rows};
use super::wide;
use crate::call::{Reason, Route};
use crate::config::Device;
use crate::error::{Error, Result};
use crate::execute::record_fit;
use crate::gpu::{Card, Rows};
use crate::input::Input;
use crate::planner::Fit;
use crate::route::choose_for_fit;
use crate::runtime::Runtime;
use crate::team::Team;
use crate::watch::Watch;

/// Input on the GPU comes to the host this many bytes at a time, when the CPU needs it.
const FETCHED_BYTES: usize = 32 << 20;

/// Fits `y`, a column for each target. `weights` has one for each row, and has been checked.
pub fn fit(
    runtime: &Runtime,
    x: Input<'_>,
    y: HostMatrix<'_>,
    weights: Option<&[f64]>,
    problem: &Problem,
    watch: &Watch<'_>,
) -> Result<Fitted> {
    let (began, (rows, features)) = (Instant::now(), x.shape());
    let problem = &problem.checked((rows, features), (y.rows(), y.cols()))?;
    if rows == 0 {
        return Err(Error::NoRows);
    }
    // What is too large is refused here, and not after a pass over the rows.
    NoMemory::check(rows.min(features), rows.min(features))?;
    NoMemory::check(features.saturating_add(1), y.cols().max(SAMPLED_ROWS.min(rows)))?;
    let team = Team { threads: runtime.threads, watch };
    let (x, card, mut reason) = match &x {
        Input::Device(x) => Card::beside(runtime, x, team)
            .map(|(card, x)| (Rows::Card(x), Some(Ok(card)), Reason::InputOnGpu))?,
        Input::Host(x) if rows <= features => (Rows::Host(*x), None, Reason::CpuOnly),
        Input::Host(x) => {
            choose_for_fit(runtime, Fit::gram(x, y.cols())).map(|(engine, why)| {
                (Rows::Host(*x), engine.map(|engine| Card::new(engine, team)), why)
            })?
        }
    };
    let fit_with = |card: Option<&Card<'_>>| -> Result<_> {
        let source = Source { x, y, weights, card, team, used_cpu: Cell::new(false) };
        let fitted = source.fit(problem)?;
        let on_gpu = if source.used_cpu.get() { Route::CpuAndGpu } else { Route::Gpu };
        Ok((fitted, if card.is_some() { on_gpu } else { Route::Cpu }))
    };
    let (fitted, route) = match card.map(|card| fit_with(Some(&card?))) {
        Some(Err(Error::Gpu(error)))
            if runtime.device == Device::Auto && matches!(x, Rows::Host(_)) =>
        {
            reason = Reason::GpuFailed(error);
            fit_with(None)
        }
        Some(outcome) => outcome,
        None => fit_with(None),
    }?;
    record_fit("LinearRegression.fit", rows, (route, reason), began);
    Ok(fitted)
}

struct Source<'a> {
    x: Rows<'a>,
    y: HostMatrix<'a>,
    weights: Option<&'a [f64]>,
    /// Present if `x` is on a card, or is to be sent there.
    card: Option<&'a Card<'a>>,
    team: Team<'a>,
    used_cpu: Cell<bool>,
}

impl Source<'_> {
    fn fit(&self, problem: &Problem) -> Result<Fitted> {
        let (rows, features) = self.x.shape();
        if rows <= features {
            return self.on_host(0..rows, |samples| wide::fit(samples, problem, self.team));
        }
        if let Some(fitted) = self.by_gram(problem)? {
            return Ok(fitted);
        }
        let mut factored = Factored::new(features, self.y.cols())?;
        self.each_slab(|samples| factored.push(samples, problem.intercept, self.team))?;
        factored.solve(problem, self.team, Some(&|coef, mean| self.residual(coef, mean, true)))
    }

    fn by_gram(&self, problem: &Problem) -> Result<Option<Fitted>> {
        let ((rows, features), targets) = (self.x.shape(), self.y.cols());
        let (width, mut shift) = (1 + features, vec![0.0; 1 + features + targets]);
        if problem.intercept {
            shift = near_mean(rows, self.weights, |rows| {
                Ok([self.rows_at(rows)?, self.y.rows_at(rows)?])
            })?;
        }
        let sums = match self.card {
            Some(card) => card.gram(self.x, &self.y, self.weights, &shift)?,
            None => self.on_host(0..rows, |samples| {
                self.team.gram(&Tall { samples, shift: &shift, dual: false }, width)
            })?,
        };
        if !sums.col(0).is_all_finite() {
            return Ok(None);
        }
        let mean = |j: usize| if problem.intercept { sums[(j, 0)] / sums[(0, 0)] } else { 0.0 };
        let rest: Vec<_> = (0..shift.len()).map(mean).collect();
        let centred = |i: usize, j: usize| sums[(i, j)] - rest[i] * sums[(j, 0)];
        let mut gram = zeros(features, features)?;
        for j in 0..features {
            (j..features).for_each(|i| gram[(i, j)] = centred(1 + i, 1 + j));
        }
        let right = Mat::from_fn(features, targets, |j, target| centred(width + target, 1 + j));
        let squares = (1..width).map(|j| sums[(j, j)]).collect();

        let residual = |coef: &Mat<f64>| self.residual(coef, [&shift, &rest], false);
        let solved = problem.by_gram((gram, squares), right, self.team, Some(residual))?;
        let rows = weighted_rows(rows, self.weights);
        solved.map(|solved| problem.finish(solved, [&shift, &rest], rows)).transpose()
    }

    /// `Xᵀ (y - X coef)` for the centred and weighted data, in one `f64` or if `exact` in two.
    fn residual(
        &self,
        coef: &Mat<f64>,
        [shift, rest]: [&[f64]; 2],
        exact: bool,
    ) -> Result<Mat<f64>> {
        let (width, targets) = (1 + coef.nrows(), coef.ncols());
        let negated = Mat::from_fn(width, targets, |j, t| match j {
            0 => (1..width).map(|j| rest[j] * coef[(j - 1, t)]).sum::<f64>() - rest[width + t],
            _ => -coef[(j - 1, t)],
        });
        let (mut plain, mut twofold) =
            (zeros(width, targets)?, vec![Twofold::default(); width * targets]);
        self.each_slab(|samples| match (Tall { samples, shift, dual: false }, negated.as_ref()) {
            (tall, coef) if exact => self.team.add_exact_gradient(&tall, coef, &mut twofold),
            (tall, coef) => {
                self.team.gradient(&tall, coef).map(|part| add(plain.as_mut(), part.as_ref()))
            }
        })?;
        let total = |j: usize, t: usize| plain[(j, t)] + twofold[t * width + j].rounded();
        Ok(Mat::from_fn(width - 1, targets, |j, t| total(1 + j, t) - rest[1 + j] * total(0, t)))
    }

    fn rows_at(&self, rows: &[usize]) -> Result<Vec<f64>> {
        match (self.x, self.card) {
            (Rows::Host(x), _) => Ok(x.rows_at(rows)?),
            (Rows::Card(x), card) => card.map_or(Err(Error::NoRows), |card| card.rows_at(x, rows)),
        }
    }

    /// Shows `visit` all the samples in host memory: at once if they are there, and else in slabs.
    fn each_slab(&self, mut visit: impl FnMut(Samples<'_>) -> Result<()>) -> Result<()> {
        let (rows, features) = self.x.shape();
        let height = match self.x {
            Rows::Host(_) => rows,
            Rows::Card(x) => (FETCHED_BYTES / (features * x.precision().size())).max(1),
        };
        (0..rows)
            .step_by(height)
            .try_for_each(|first| self.on_host(first..rows.min(first + height), &mut visit))
    }

    fn on_host<T>(
        &self,
        rows: std::ops::Range<usize>,
        visit: impl FnOnce(Samples<'_>) -> Result<T>,
    ) -> Result<T> {
        self.used_cpu.set(true);
        let (y, weights) =
            (self.y.slice(rows.clone()), self.weights.map(|weights| &weights[rows.clone()]));
        match (self.x.slice(rows), self.card) {
            (Rows::Host(x), _) => visit(Samples { x, y, weights }),
            (Rows::Card(x), card) => {
                let ((rows, features), precision) = (x.shape(), x.precision());
                let mut words =
                    NoMemory::zeroed::<u64>(rows, (features * precision.size()).div_ceil(8))?;
                let bytes =
                    &mut bytemuck::cast_slice_mut(&mut words)[..rows * features * precision.size()];
                card.ok_or(Error::NoRows)?.fetch(x, precision, Output::new::<u8>(bytes))?;
                visit(Samples { x: HostMatrix::of_bytes(bytes, precision, features), y, weights })
            }
        }
    }
}
