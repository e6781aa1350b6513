//! The rows of a fit, and parallel passes over them whose bits do not depend on the thread count.

use std::ops::{ControlFlow, Range};
use std::sync::Mutex;

use ferrolane_alloc::lock;
use ferrolane_kernels::kmeans::{Centres, Query, pass};
use ferrolane_kernels::{ExactSum, Found, HostMatrix, NoMemory, Output, Simd, threads};

use super::fit::Progress;
use crate::call::{Reason, Route, last_call};
use crate::error::{Error, Result, require_finite};
use crate::execute::on_host;
use crate::planner::Work;
use crate::runtime::Runtime;
use crate::sink::Sink;

/// A part has at least this many elements, which repays waking a thread.
const PART_ELEMENTS: usize = 1 << 17;

/// More parts balance better; each has sums of its own to clear and merge.
const MAX_PARTS: usize = 128;

/// A part also has this many elements for each of its sums, whose fresh pages are slow to touch.
const ELEMENTS_PER_SUM: usize = 48;

/// The most elements in all the parts' sums together, which the heap serves without new pages.
const MAX_PARTIAL_SUMS: usize = 2 << 20;

/// Labelling is cut into calls of about this many CPU seconds, between which a fit can be stopped.
const SECONDS_BETWEEN_REPORTS: f64 = 0.2;

/// Sums are taken about a feature's mean if its square is this many times the variance. Below that,
/// plain sums lose little, and keep whole numbers exact.
const LARGE_OFFSET: f64 = 1e4;

pub struct Data<'a> {
    pub x: &'a HostMatrix<'a>,
    pub weights: Option<&'a [f64]>,
    pub simd: Simd,
    runtime: &'a Runtime,
    progress: &'a mut dyn FnMut(Progress) -> ControlFlow<()>,
    /// Where labelling ran, and why.
    pub route: Route,
    pub reason: Reason,
}

/// What is known of the features before any run.
pub struct Summary {
    pub mean_variance: f64,
    /// What is taken from each row before it is added to a sum.
    pub origin: Vec<f64>,
}

/// Calls `job` with each item, on up to `threads` threads.
pub fn in_parallel<I: ExactSizeIterator + Send>(
    threads: usize,
    items: I,
    job: impl Fn(I::Item) + Sync,
) {
    let (workers, items) = (threads.min(items.len()), Mutex::new(items));
    let next = || lock(&items).next();
    threads::run(workers, &|_| std::iter::from_fn(next).for_each(&job));
}

impl<'a> Data<'a> {
    pub fn new(
        runtime: &'a Runtime,
        x: &'a HostMatrix<'a>,
        weights: Option<&'a [f64]>,
        progress: &'a mut dyn FnMut(Progress) -> ControlFlow<()>,
    ) -> Self {
        Self {
            x,
            weights,
            simd: runtime.config().simd,
            runtime,
            progress,
            route: Route::Cpu,
            reason: Reason::Small,
        }
    }

    pub fn threads(&self) -> usize {
        self.runtime.threads
    }

    pub fn report(&mut self, progress: Progress) -> Result<()> {
        (self.progress)(progress).continue_value().ok_or(Error::Interrupted)
    }

    pub fn weight(&self, row: usize) -> f64 {
        self.weights.map_or(1.0, |weights| weights[row])
    }

    /// The rows in each part, for a pass that keeps `sums` numbers for each.
    pub fn part_rows(&self, sums: usize) -> usize {
        let parts = self.x.rows().saturating_mul(self.x.cols())
            / PART_ELEMENTS.max(ELEMENTS_PER_SUM * sums);
        self.x.rows().div_ceil(parts.min(MAX_PARTS).min(MAX_PARTIAL_SUMS / sums).max(1))
    }

    /// The given rows as centres.
    pub fn centres_at(&self, rows: &[usize]) -> Result<Centres> {
        let mut values = NoMemory::zeroed(rows.len(), self.x.cols())?;
        for (centre, &row) in values.chunks_exact_mut(self.x.cols()).zip(rows) {
            centre.copy_from_slice(&self.x.slice(row..row + 1).to_f64()?);
        }
        Ok(Centres::new(values, self.x.cols()))
    }

    /// Lets `add` fill `len` sums for each part, and adds those in order.
    fn sum_parts(
        &self,
        len: usize,
        add: impl Fn(&HostMatrix<'_>, Range<usize>, &mut [f64]) + Sync,
    ) -> Result<Vec<f64>> {
        let (x, rows) = (self.x, self.part_rows(len));
        // The gap keeps two threads' sums off one cache line.
        let pitch = len + 16;
        let mut all = NoMemory::zeroed::<f64>(x.rows().div_ceil(rows), pitch)?;
        in_parallel(self.threads(), all.chunks_mut(pitch).enumerate(), |(part, sums)| {
            let range = part * rows..x.rows().min((part + 1) * rows);
            add(&x.slice(range.clone()), range, &mut sums[..len]);
        });
        let (total, rest) = all.split_at_mut(pitch);
        rest.chunks(pitch)
            .for_each(|part| total.iter_mut().zip(part).for_each(|(total, sum)| *total += sum));
        all.truncate(len);
        Ok(all)
    }

    /// Also checks that the rows are finite, and small enough to square.
    pub fn summarise(&self) -> Result<Summary> {
        let (x, simd, count) = (self.x, self.simd, self.x.rows() as f64);
        let first = x.slice(0..1).to_f64()?;
        let totals = self.sum_parts(2 * x.cols(), |part, _, totals| {
            pass::add_moments(simd, part, &first, totals)
        })?;
        if !totals.iter().sum::<f64>().is_finite() {
            let found = |found, row| {
                x.slice(row..row + 1).to_f64().map(|values| found | Found::among(&values))
            };
            require_finite("X", (0..x.rows()).try_fold(Found::default(), found)?)?;
            return Err(Error::Invalid(
                "X has values so large that their squares overflow float64".into(),
            ));
        }
        let (sums, squares) = totals.split_at(x.cols());
        let variances: Vec<_> = sums
            .iter()
            .zip(squares)
            .map(|(sum, square)| (square / count - (sum / count).powi(2)).max(0.0))
            .collect();
        let origin = first.iter().zip(sums).zip(&variances).map(|((first, sum), variance)| {
            let mean = first + sum / count;
            if mean * mean > LARGE_OFFSET * variance { mean } else { 0.0 }
        });
        Ok(Summary {
            mean_variance: variances.iter().sum::<f64>() / x.cols() as f64,
            origin: origin.collect(),
        })
    }

    /// For each label, the weighted offsets from `origin`, and then the weight.
    pub fn sum_by_label(
        &self,
        clusters: usize,
        labels: &[i32],
        origin: &[f64],
    ) -> Result<Vec<f64>> {
        let (simd, weights) = (self.simd, self.weights);
        self.sum_parts(clusters * (self.x.cols() + 1), |part, rows, sums| {
            pass::add_by_label(
                simd,
                part,
                &labels[rows.clone()],
                weights.map(|weights| &weights[rows]),
                origin,
                sums,
            );
        })
    }

    /// Each row's squared distance to the centre that it is labelled with.
    pub fn distances(&self, centres: &Centres, labels: &[i32]) -> Result<Vec<f64>> {
        let (x, simd, rows) = (self.x, self.simd, self.part_rows(1));
        let mut distances = NoMemory::zeroed(x.rows(), 1)?;
        in_parallel(
            self.threads(),
            distances.chunks_mut(rows).zip(labels.chunks(rows)).enumerate(),
            |(part, (out, labels))| {
                pass::measure(
                    simd,
                    &x.slice(part * rows..part * rows + out.len()),
                    centres,
                    labels,
                    Output::new(out),
                );
            },
        );
        Ok(distances)
    }

    pub fn inertia(&self, centres: &Centres, labels: &[i32]) -> Result<f64> {
        let mut sum = ExactSum::default();
        self.distances(centres, labels)?
            .iter()
            .enumerate()
            .for_each(|(row, distance)| sum.add(self.weight(row) * distance));
        Ok(sum.value())
    }

    /// Labels every row, on whichever route the runtime picks.
    pub fn label(&mut self, centres: &Centres, labels: &mut [i32]) -> Result<()> {
        // The screen's bound allows for rounding the centres, so the input alone sets the precision.
        let op = centres.op(Query::Label, self.x.precision())?;
        let rows = (SECONDS_BETWEEN_REPORTS
            / Work::of(&*op, 1).on_cpu(self.threads(), self.simd).seconds)
            as usize
            + 1;
        for (first, labels) in (0..).step_by(rows).zip(labels.chunks_mut(rows)) {
            let part = self.x.slice(first..first + labels.len());
            on_host(
                self.runtime,
                "a step of KMeans.fit",
                &*op,
                &part,
                Sink::Array(Output::new(labels)),
            )?;
            if let Some(call) =
                last_call().filter(|call| call.route != Route::Cpu || self.route == Route::Cpu)
            {
                self.route = if call.route == Route::Cpu { Route::Cpu } else { Route::CpuAndGpu };
                self.reason = call.reason;
            }
            self.report(Progress::Working)?;
        }
        Ok(())
    }
}
