//! The passes of Lloyd's algorithm and of k-means++ over sparse rows.

use std::sync::OnceLock;

use ferrolane_kernels::ops::kmeans::{Centres, Query};
use ferrolane_kernels::{ExactSum, NoMemory, SparseOp};
use ndarray::Array2;

use super::gpu::OnGpu;
use crate::error::Result;
use crate::exec::sparse::SparseDataset;
use crate::exec::workers::Workers;
use crate::solvers::lloyd::passes::{
    ClusterSums, Clustering, Draw, InPlace, Passes, Seeding, Spread, Step,
};
use crate::solvers::lloyd::relocation::Relocation;
use crate::solvers::lloyd::seeding::PlusPlus;

/// This many values of the centres repay waking a thread.
const VALUES_PER_THREAD: usize = 1 << 16;

pub struct OnSparse<'a> {
    data: &'a SparseDataset<'a>,
    /// The rows less the origin of the sums, if that is not zero. A fit has one origin.
    shifted: OnceLock<Option<SparseDataset<'a>>>,
    labels: Vec<i32>,
    /// If present it seeds and labels. The CPU sums only for an iteration that it cannot take whole.
    gpu: Option<OnGpu<'a>>,
}

impl<'a> OnSparse<'a> {
    pub fn new(data: &'a SparseDataset<'a>, gpu: Option<OnGpu<'a>>) -> Result<Self> {
        let mut labels = NoMemory::zeroed(data.shape().0, 1)?;
        labels.fill(-1);
        Ok(Self { data, shifted: OnceLock::new(), labels, gpu })
    }

    pub fn has_summed_on_cpu(&self) -> bool {
        self.shifted.get().is_some()
    }

    /// Labels the rows, and says whether no label has changed.
    fn label(&mut self, centres: &Centres) -> Result<bool> {
        if let Some(gpu) = &mut self.gpu {
            return gpu.label(centres, &mut self.labels);
        }
        let prepared = centres.for_sparse_rows_on(self.threads_for_centres(centres.count()))?;
        let (op, simd) = (prepared.op(Query::Label), self.data.simd);
        let mut nearest = NoMemory::zeroed(self.labels.len(), 1)?;
        self.data.each(&mut nearest, |part, out| op.run(simd, &part.x, out))?;
        let keep = |(label, new): (&mut i32, f64)| std::mem::replace(label, new as i32) == *label;
        Ok(self.labels.iter_mut().zip(nearest).map(keep).fold(true, |all, same| all & same))
    }

    /// Each row's squared distance to the nearest of the `centres` that have just labelled it.
    fn distances(&self, centres: &Centres) -> Result<Vec<f64>> {
        if let Some(gpu) = &self.gpu {
            return gpu.distances();
        }
        let centres = centres.for_sparse_rows()?;
        let mut distances = NoMemory::zeroed(self.labels.len(), 1)?;
        self.data.each(&mut distances, |part, out| {
            for ((row, &label), out) in part.x.iter().zip(&self.labels[part.rows.clone()]).zip(out)
            {
                *out = centres.measure.squared_distance(row, label as usize);
            }
            Ok(())
        })?;
        Ok(distances)
    }

    /// A task sums one cluster's rows in their order, so it writes to one centre's worth of memory.
    pub fn sum_by(&self, clusters: usize, labels: &[i32], origin: &[f64]) -> Result<ClusterSums> {
        if self.shifted.get().is_none() {
            _ = self.shifted.set(self.data.shifted(origin)?);
        }
        let data = self.shifted.get().and_then(Option::as_ref).unwrap_or(self.data);
        let (mut members, mut ends) = (NoMemory::zeroed(labels.len(), 1)?, vec![0; clusters + 1]);
        labels.iter().for_each(|&label| ends[label as usize + 1] += 1);
        (0..clusters).for_each(|cluster| ends[cluster + 1] += ends[cluster]);
        let mut next = ends.clone();
        for (index, part) in data.parts.iter().enumerate() {
            for (row, &label) in labels[part.rows.clone()].iter().enumerate() {
                members[next[label as usize]] = [index as u32, row as u32];
                next[label as usize] += 1;
            }
        }

        let (features, mut sums) = (origin.len(), NoMemory::zeroed(clusters, origin.len() + 1)?);
        let threads = data.workers.threads.min(data.parts.len());
        let each_cluster = sums.chunks_exact_mut(features + 1).zip(ends.windows(2));
        Workers::new(threads, data.workers.cancellation).each(each_cluster, |(sums, range)| {
            for &[part, row] in &members[range[0]..range[1]] {
                let (part, row) = (&data.parts[part as usize], row as usize);
                let weight = part.weight(row);
                part.x.row(row).entries().for_each(|(column, x)| sums[column] += weight * x);
                sums[features] += weight;
            }
        })?;
        Ok(ClusterSums::new(sums, features))
    }
}

impl Passes for OnSparse<'_> {
    fn shape(&self) -> (usize, usize) {
        self.data.shape()
    }

    fn threads_for_centres(&self, clusters: usize) -> usize {
        (clusters * self.data.features / VALUES_PER_THREAD).clamp(1, self.data.workers.threads)
    }

    fn rows_at(&self, rows: &[usize]) -> Result<Vec<f64>> {
        self.data.rows_at(rows)
    }

    fn spread(&mut self) -> Result<Vec<Spread>> {
        Ok(self
            .data
            .spread(false)?
            .into_iter()
            .map(|(mean, variance)| Spread { mean, variance })
            .collect())
    }

    fn step(&mut self, centres: &Centres, origin: &[f64]) -> Result<Step> {
        let is_settled = self.label(centres)?;
        Ok(Step { sums: self.sum_by(centres.count(), &self.labels, origin)?, is_settled })
    }

    fn in_place(&mut self, origin: &[f64]) -> Option<&mut dyn InPlace> {
        // The GPU's sums are about zero, so its mean of a large constant column could be off in the last bit.
        let is_about_zero = origin.iter().all(|&value| value == 0.0);
        self.gpu.as_mut().filter(|gpu| is_about_zero && gpu.keeps_sums()).map(|gpu| gpu as _)
    }

    fn relocate(&self, relocation: &Relocation<'_>, origin: &[f64]) -> Result<Option<ClusterSums>> {
        let distances = self.distances(relocation.centres)?;
        let labels = relocation.relabel(NoMemory::copied(&self.labels)?, distances)?;
        labels.map(|labels| self.sum_by(relocation.centres.count(), &labels, origin)).transpose()
    }

    fn inertia(&self, centres: &Centres) -> Result<f64> {
        Ok(ExactSum::weighted(&self.distances(centres)?, self.data.weights))
    }

    fn finish(&mut self, centres: Centres) -> Result<Clustering> {
        self.label(&centres)?;
        let (inertia, labels) = (self.inertia(&centres)?, NoMemory::copied(&self.labels)?);
        Ok(Clustering { centres, labels, inertia })
    }

    fn plus_plus(&mut self, run: &PlusPlus<'_>) -> Result<Vec<usize>> {
        if let Some(gpu) = &self.gpu {
            return run.step_by_step(&mut gpu.seeds(run.trials)?);
        }
        let mut closest = NoMemory::zeroed(self.labels.len(), 1)?;
        closest.fill(f64::INFINITY);
        let if_chosen = NoMemory::zeroed(self.labels.len(), run.trials)?;
        run.step_by_step(&mut Seeds { data: self.data, closest, if_chosen, candidates: 0 })
    }
}

/// The state of k-means++. Each part of the rows is a block.
struct Seeds<'a> {
    data: &'a SparseDataset<'a>,
    /// Each row's squared distance to the nearest centre so far.
    closest: Vec<f64>,
    /// What that would be if each of the last candidates were chosen, as `[row][candidate]`.
    if_chosen: Vec<f64>,
    candidates: usize,
}

impl Seeding for Seeds<'_> {
    fn potentials(&mut self, candidates: &[usize]) -> Result<Array2<f64>> {
        let candidates = Centres::new(self.data.rows_at(candidates)?, self.data.features);
        let (data, closest, count) = (self.data, &self.closest, candidates.count());
        let (centres, if_chosen) =
            (candidates.for_sparse_rows()?, &mut self.if_chosen[..closest.len() * count]);
        data.each(if_chosen, |part, out| {
            centres.squared_distances(data.simd, &part.x, out);
            for (distances, &closest) in
                out.chunks_exact_mut(count).zip(&closest[part.rows.clone()])
            {
                distances.iter_mut().for_each(|distance| *distance = distance.min(closest));
            }
            Ok(())
        })?;
        self.candidates = count;
        Ok(Array2::from_shape_fn((data.parts.len(), count), |(block, candidate)| {
            let part = &data.parts[block];
            let potential = |(index, row)| part.weight(index) * if_chosen[row * count + candidate];
            part.rows.clone().enumerate().map(potential).sum()
        }))
    }

    fn keep(&mut self, candidate: usize) -> Result<()> {
        let chosen = self.if_chosen[candidate..].iter().step_by(self.candidates);
        self.closest.iter_mut().zip(chosen).for_each(|(closest, &new)| *closest = new);
        Ok(())
    }

    fn locate(&self, draws: &[Draw]) -> Result<Vec<usize>> {
        let locate = |draw: &Draw| {
            let rows = self.data.parts[draw.block].rows.clone();
            draw.row(rows.start, &self.closest[rows], self.data.weights)
        };
        Ok(draws.iter().map(locate).collect())
    }
}
