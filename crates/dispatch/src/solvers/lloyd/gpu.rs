//! The passes of a KMeans fit over rows that stay on the GPU.

use ferrolane_alloc::{DeviceBuffer, DevicePtr};
use ferrolane_kernels::cuda::DeviceMatrix;
use ferrolane_kernels::ops::kmeans::gpu_pass::Sums;
use ferrolane_kernels::ops::kmeans::{Centres, Query};
use ferrolane_kernels::ops::scaling::ColumnMoments;
use ferrolane_kernels::{NonFinite, Precision};

use super::gpu_seeding::{self, Sketch};
use super::passes::{ClusterSums, Clustering, Passes, Spread, Step};
use super::relocation::Relocation;
use super::seeding::PlusPlus;
use crate::error::Result;
use crate::exec::gpu::{GpuSession, ResidentMatrix, Rows};

pub struct OnGpu<'a> {
    session: &'a GpuSession<'a>,
    x: ResidentMatrix<'a>,
    /// Empty if there are none.
    weights: DeviceBuffer<f64>,
    labels: DeviceBuffer<i32>,
    previous: DeviceBuffer<i32>,
    sketch: Option<Sketch>,
}

impl<'a> OnGpu<'a> {
    /// `x` is in `f32` or `f64`, and there is a weight for each row if there are any.
    pub fn new(
        session: &'a GpuSession<'a>,
        x: ResidentMatrix<'a>,
        weights: Option<&'a [f64]>,
    ) -> Result<Self> {
        let rows = x.shape().0;
        assert!(x.is_float() && weights.is_none_or(|weights| weights.len() == rows));
        let (mut labels, previous) = (session.buffer(rows)?, session.buffer(rows)?);
        labels.fill_bytes(0xff)?;
        Ok(Self { session, x, sketch: None, weights: session.copy_of(weights)?, labels, previous })
    }

    /// The results of `sums` over `x`, whose pointers are buffers of ours with a value for each row.
    fn sum(
        &self,
        x: DeviceMatrix,
        clusters: usize,
        origin: &[f64],
        set: impl FnOnce(&mut Sums),
    ) -> Result<Vec<f64>> {
        assert_eq!(origin.len(), x.cols);
        let mut sums = Sums::new(x, clusters);
        let (scratch, stream) =
            (self.session.buffer::<f64>(sums.scratch() + origin.len())?, &self.session.stream);
        // The origin and the results go through pinned memory, so that the host waits only once.
        let mut pinned = self
            .session
            .engine()
            .allocator
            .pinned()
            .buffer::<f64>(origin.len().max(sums.results()))?;
        pinned.host()?[..origin.len()].copy_from_slice(origin);
        sums.origin = scratch.ptr() + (sums.scratch() * size_of::<f64>()) as u64;
        set(&mut sums);
        let host = pinned.use_on(stream);
        // SAFETY: every buffer has the size that `sums` names, and is released behind this stream.
        unsafe {
            stream.device().copy(sums.origin, host, size_of_val(origin), stream.handle())?;
            sums.launch(x.dtype.precision(), scratch.ptr(), host, stream)?;
        }
        Ok(pinned.host()?[..sums.results()].to_vec())
    }

    fn sum_labelled(&self, clusters: usize, origin: &[f64], labels: DevicePtr) -> Result<Step> {
        let mut sums = self.sum(self.x.matrix, clusters, origin, |sums| {
            (sums.labels, sums.previous, sums.weights) =
                (labels, self.previous.ptr(), self.weights.ptr());
        })?;
        // The last result is the number of labels that have changed.
        let is_settled = sums.pop() == Some(0.0);
        Ok(Step { sums: ClusterSums::new(sums, origin.len()), is_settled })
    }

    fn label(&mut self, centres: &Centres) -> Result<NonFinite> {
        std::mem::swap(&mut self.labels, &mut self.previous);
        let op = centres.op(Query::Label, self.x.precision(), self.x.shape().0);
        self.session.map(&*op, self.x, &mut self.labels)
    }

    fn squared_distances(&self, centres: &Centres) -> Result<DeviceBuffer<f64>> {
        let mut distances = self.session.buffer(self.x.shape().0)?;
        let op = centres.op(Query::SquaredDistance, self.x.precision(), distances.len());
        self.session.map(&*op, self.x, &mut distances).map(|_| distances)
    }
}

impl Passes for OnGpu<'_> {
    fn shape(&self) -> (usize, usize) {
        self.x.shape()
    }

    fn rows_at(&self, rows: &[usize]) -> Result<Vec<f64>> {
        self.session.rows_at(self.x, rows)
    }

    fn spread(&mut self) -> Result<Vec<Spread>> {
        let (rows, features) = self.shape();
        let state = self.session.reduce(&ColumnMoments, Rows::Gpu(self.x), None, &[])?;
        Spread::of_each(&state, rows, || self.label(&Centres::new(vec![0.0; features], features)))
    }

    fn step(&mut self, centres: &Centres, origin: &[f64]) -> Result<Step> {
        self.label(centres)?;
        self.sum_labelled(centres.count(), origin, self.labels.ptr())
    }

    fn relocate(&self, relocation: &Relocation<'_>, origin: &[f64]) -> Result<Option<ClusterSums>> {
        let centres = relocation.centres;
        let (labels, distances) =
            (self.labels.to_vec()?, self.squared_distances(centres)?.to_vec()?);
        let Some(labels) = relocation.relabel(labels, distances)? else { return Ok(None) };
        let labels = self.session.copy_of(Some(&labels[..]))?;
        Ok(Some(self.sum_labelled(centres.count(), origin, labels.ptr())?.sums))
    }

    fn inertia(&self, centres: &Centres) -> Result<f64> {
        let distances = self.squared_distances(centres)?;
        let column = DeviceMatrix::packed(distances.ptr(), Precision::Double, distances.len(), 1);
        Ok(self.sum(column, 1, &[0.0], |sums| sums.weights = self.weights.ptr())?[0])
    }

    fn finish(&mut self, centres: Centres) -> Result<Clustering> {
        self.label(&centres)?;
        Ok(Clustering { labels: self.labels.to_vec()?, inertia: self.inertia(&centres)?, centres })
    }

    fn plus_plus(&mut self, run: &PlusPlus<'_>) -> Result<Vec<usize>> {
        gpu_seeding::plus_plus(self.session, (self.x, self.weights.ptr()), &mut self.sketch, run)
    }
}
