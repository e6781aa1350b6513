//! The passes of a fit over rows in host memory. Labelling may stream them through the GPU.

use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use ferrolane_alloc::lock;
use ferrolane_kernels::ops::kmeans::{Centres, Query, pass};
use ferrolane_kernels::ops::scaling::ColumnMoments;
use ferrolane_kernels::{
    ExactSum, HostMatrix, NoMemory, Order, Output, PANEL_ROWS, Precision, RowOp, check_room_to_read,
};
use ndarray::Array2;

use super::passes::{ClusterSums, Clustering, Draw, Passes, Seeding, Spread, Step};
use super::relocation::Relocation;
use crate::call::{Call, Route, last_call};
use crate::error::Result;
use crate::exec::dataset::{HostRows, Pass, RUN_BYTES};
use crate::exec::on_host;
use crate::exec::queue::ResultSink;
use crate::exec::workers::Workers;
use crate::input::Float;
use crate::runtime::Runtime;

/// The most rows in a block of the seeding. A draw scans the blocks' totals, and then one block.
const BLOCK_ROWS: usize = 4096;

/// The most bytes of rows that are converted once for a whole fit, and not again in each pass.
const MAX_CONVERTED_BYTES: usize = 64 << 20;

/// Column-major rows of fewer bytes than this are read about as fast as they are.
const WIDE_ROW_BYTES: usize = 128;

/// `x` as packed rows in `storage` if it is small and slow to read, and otherwise `x` itself.
pub fn converted_if_small<'a>(
    x: HostMatrix<'a>,
    storage: &'a mut Vec<u64>,
    workers: Workers<'_>,
) -> Result<HostMatrix<'a>> {
    let precision = x.precision();
    let row_bytes = x.cols() * precision.size();
    let bytes = x.rows().saturating_mul(row_bytes);
    let is_slow = match x.order() {
        Order::RowMajor => x.as_packed_rows(precision).is_none(),
        Order::ColumnMajor => row_bytes >= WIDE_ROW_BYTES,
    };
    if !is_slow || bytes > MAX_CONVERTED_BYTES {
        return Ok(x);
    }
    *storage = NoMemory::zeroed(bytes.div_ceil(size_of::<u64>()), 1)?;
    let packed = &mut bytemuck::cast_slice_mut::<_, u8>(storage)[..bytes];
    let height = (RUN_BYTES / row_bytes).max(1).next_multiple_of(PANEL_ROWS);
    workers.each(packed.chunks_mut(height * row_bytes).enumerate(), |(run, out)| {
        let rows = x.slice(run * height..run * height + out.len() / row_bytes);
        rows.pack(precision, Order::RowMajor, Output::new(out));
    })?;
    Ok(HostMatrix::of_bytes(packed, precision, x.cols()))
}

/// A pass that reads each row once, and keeps no sums.
const LIGHT: Pass = Pass { multiply_adds: 1, sums: 0 };

pub struct OnHost<'a> {
    data: HostRows<'a>,
    /// The runtime that routes each labelling, unless all of them stay on the CPU.
    router: Option<&'a Runtime>,
    /// The last routed labelling that used the GPU, or else the last of all.
    pub routed: Option<Call>,
    labels: Vec<i32>,
}

impl<'a> OnHost<'a> {
    pub fn new(data: HostRows<'a>, router: Option<&'a Runtime>) -> Result<Self> {
        Ok(Self { data, router, routed: None, labels: NoMemory::zeroed(data.x.rows(), 1)? })
    }

    /// Labels every row, and then calls `add` as [`HostRows::sum`] does. Also says
    /// whether every label stayed as it was.
    fn label_and_sum(
        &mut self,
        centres: &Centres,
        len: usize,
        add: impl Fn(&Self, &HostMatrix<'_>, Range<usize>, &[i32], &mut [f64]) + Sync,
    ) -> Result<Step> {
        // The screen's bound allows for rounding the centres, so the input alone sets the precision.
        let op = centres.single_use_op(self.data.x.precision(), self.data.x.rows());
        let routed = self.router.map(|runtime| self.label_on(runtime, &*op)).transpose()?;
        if routed.is_none() {
            op.prepare_for_cpu()?;
        }
        let (mut labels, has_changed) = (std::mem::take(&mut self.labels), AtomicBool::new(false));
        let sums = self.data.sum(
            Pass { multiply_adds: centres.count(), sums: len },
            &mut labels,
            |x, rows, labels, sums| {
                let before = labels.to_vec();
                match &routed {
                    Some(routed) => labels.copy_from_slice(&routed[rows.clone()]),
                    None => _ = op.run(self.data.simd, x, Output::new(labels)),
                }
                if !has_changed.load(Relaxed) && *labels != before {
                    has_changed.store(true, Relaxed);
                }
                add(self, x, rows, labels, sums);
            },
        );
        self.labels = labels;
        let sums = ClusterSums::new(sums?, centres.features());
        Ok(Step { sums, is_settled: !has_changed.into_inner() })
    }

    /// The values of the [`ClusterSums`] for these `labels`.
    pub fn sum_by(&self, clusters: usize, labels: &[i32], origin: &[f64]) -> Result<Vec<f64>> {
        self.data.sum::<()>(
            Pass { multiply_adds: clusters, sums: clusters * (origin.len() + 1) },
            &mut [],
            |x, rows, _, sums| {
                self.add_by_label(x, rows.clone(), &labels[rows], origin, sums);
            },
        )
    }

    fn label_on(&mut self, runtime: &Runtime, op: &dyn RowOp) -> Result<Vec<i32>> {
        let mut labels = NoMemory::zeroed(self.data.x.rows(), 1)?;
        let sink = ResultSink::Array(Output::new(&mut labels));
        on_host(
            runtime,
            "a step of KMeans.fit",
            op,
            &self.data.x,
            sink,
            self.data.workers.cancellation,
        )?;
        let on_cpu = |call: &Call| call.route == Route::Cpu;
        if let Some(call) =
            last_call().filter(|call| !on_cpu(call) || self.routed.iter().all(on_cpu))
        {
            self.routed = Some(call);
        }
        Ok(labels)
    }

    fn add_by_label(
        &self,
        x: &HostMatrix<'_>,
        rows: Range<usize>,
        labels: &[i32],
        origin: &[f64],
        sums: &mut [f64],
    ) {
        pass::add_by_label(
            self.data.simd,
            x,
            labels,
            self.data.weights.map(|weights| &weights[rows]),
            origin,
            sums,
        );
    }

    fn add_inertia(
        &self,
        x: &HostMatrix<'_>,
        first: usize,
        labels: &[i32],
        centres: &Centres,
        total: &Mutex<ExactSum>,
    ) {
        let (mut distances, mut sum) = (vec![0.0; labels.len()], ExactSum::default());
        pass::measure(self.data.simd, x, centres, labels, Output::new(&mut distances));
        (first..).zip(distances).for_each(|(row, distance)| sum.add(self.weight(row) * distance));
        lock(total).merge(&sum);
    }

    fn weight(&self, row: usize) -> f64 {
        self.data.weights.map_or(1.0, |weights| weights[row])
    }
}

impl Passes for OnHost<'_> {
    fn shape(&self) -> (usize, usize) {
        (self.data.x.rows(), self.data.x.cols())
    }

    fn rows_at(&self, rows: &[usize]) -> Result<Vec<f64>> {
        Ok(self.data.x.rows_at(rows)?)
    }

    fn spread(&mut self) -> Result<Vec<Spread>> {
        let state = HostRows { weights: None, ..self.data }.reduce(&ColumnMoments)?;
        Spread::of_each(&state, self.shape().0, || Ok(self.data.x.not_finite()))
    }

    fn step(&mut self, centres: &Centres, origin: &[f64]) -> Result<Step> {
        self.label_and_sum(
            centres,
            centres.count() * (origin.len() + 1),
            |this, x, rows, labels, sums| {
                this.add_by_label(x, rows, labels, origin, sums);
            },
        )
    }

    fn relocate(&self, relocation: &Relocation<'_>, origin: &[f64]) -> Result<Option<ClusterSums>> {
        let centres = relocation.centres;
        let mut distances = NoMemory::zeroed::<f64>(self.data.x.rows(), 1)?;
        self.data.sum(LIGHT, &mut distances, |x, rows, out, _| {
            pass::measure(self.data.simd, x, centres, &self.labels[rows], Output::new(out));
        })?;
        let labels = relocation.relabel(NoMemory::copied(&self.labels)?, distances)?;
        let sums =
            labels.map(|labels| self.sum_by(centres.count(), &labels, origin)).transpose()?;
        Ok(sums.map(|sums| ClusterSums::new(sums, origin.len())))
    }

    fn inertia(&self, centres: &Centres) -> Result<f64> {
        let total = Mutex::default();
        self.data.sum::<()>(LIGHT, &mut [], |x, rows, _, _| {
            self.add_inertia(x, rows.start, &self.labels[rows], centres, &total);
        })?;
        Ok(lock(&total).value())
    }

    fn finish(&mut self, centres: Centres) -> Result<Clustering> {
        let total = Mutex::default();
        self.label_and_sum(&centres, 0, |this, x, rows, labels, _| {
            this.add_inertia(x, rows.start, labels, &centres, &total);
        })?;
        let inertia = lock(&total).value();
        Ok(Clustering { centres, labels: NoMemory::copied(&self.labels)?, inertia })
    }

    fn seeding(&self, trials: usize) -> Result<Box<dyn Seeding + '_>> {
        Ok(match self.data.x.precision() {
            Precision::Single => Box::new(Seeds::<f32>::new(self, trials)?),
            Precision::Double => Box::new(Seeds::<f64>::new(self, trials)?),
        })
    }
}

struct Seeds<'a, T> {
    rows: &'a OnHost<'a>,
    /// The distances to the last candidates, as `[row][candidate]`.
    distances: Vec<T>,
    candidates: usize,
    /// Each row's squared distance to the nearest of the centres so far.
    closest: Vec<f64>,
}

impl<'a, T: Float> Seeds<'a, T> {
    fn new(rows: &'a OnHost<'a>, trials: usize) -> Result<Self> {
        let mut closest = NoMemory::zeroed(rows.data.x.rows(), 1)?;
        closest.fill(f64::INFINITY);
        Ok(Self {
            rows,
            distances: NoMemory::zeroed(closest.len(), trials)?,
            candidates: 0,
            closest,
        })
    }

    fn workers(&self) -> Workers<'a> {
        let parts = self.closest.len().div_ceil(self.rows.data.part_rows(LIGHT));
        Workers::new(self.rows.data.workers.threads.min(parts), self.rows.data.workers.cancellation)
    }

    fn block_rows(&self) -> usize {
        self.rows.data.part_rows(LIGHT).min(BLOCK_ROWS)
    }
}

impl<T: Float> Seeding for Seeds<'_, T> {
    fn potentials(&mut self, candidates: &Centres) -> Result<Array2<f64>> {
        let (rows, block, count, workers) =
            (self.rows, self.block_rows(), candidates.count(), self.workers());
        let op = candidates.op(Query::Distances, rows.data.x.precision(), rows.data.x.rows());
        op.prepare_for_cpu()?;
        check_room_to_read(&rows.data.x, workers.threads)?;
        self.candidates = count;
        let mut totals = Array2::zeros((self.closest.len().div_ceil(block), count));
        let distances = self.distances[..self.closest.len() * count].chunks_mut(block * count);
        let blocks = distances.zip(self.closest.chunks(block)).zip(totals.outer_iter_mut());
        workers.each(blocks.enumerate(), |(index, ((distances, closest), mut totals))| {
            let (first, mut sums) = (index * block, vec![0.0; count]);
            op.run(
                rows.data.simd,
                &rows.data.x.slice(first..first + closest.len()),
                Output::new(distances),
            );
            for ((row, &closest), distances) in
                (first..).zip(closest).zip(distances.chunks_exact(count))
            {
                for (sum, &distance) in sums.iter_mut().zip(distances) {
                    *sum += rows.weight(row) * distance.into().powi(2).min(closest);
                }
            }
            totals.assign(&ndarray::aview1(&sums));
        })?;
        Ok(totals)
    }

    fn keep(&mut self, candidate: usize) -> Result<()> {
        let (block, count, workers) = (self.block_rows(), self.candidates, self.workers());
        let blocks = self.closest.chunks_mut(block).zip(self.distances.chunks(block * count));
        workers.each(blocks, |(closest, distances)| {
            for (closest, &distance) in
                closest.iter_mut().zip(distances[candidate..].iter().step_by(count))
            {
                *closest = distance.into().powi(2).min(*closest);
            }
        })
    }

    fn locate(&self, draws: &[Draw]) -> Result<Vec<usize>> {
        let block = self.block_rows();
        let locate = |draw: &Draw| {
            let rows = draw.block * block..self.closest.len().min((draw.block + 1) * block);
            draw.row(rows.start, &self.closest[rows], self.rows.data.weights)
        };
        Ok(draws.iter().map(locate).collect())
    }
}
