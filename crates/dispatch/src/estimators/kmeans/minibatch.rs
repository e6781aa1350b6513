//! Mini-batch k-means, with scikit-learn's rules for starting, reassigning and stopping.

use ferrolane_kernels::NoMemory;
use ndarray::{ArrayView1, AsArray, Ix2};

use super::batches::{Batch, Draws, Source, matrix};
use super::{KMeans, centres};
use crate::error::{Error, Result, check_features};
use crate::input::{DeviceView, Element, Float, Input};
use crate::runtime::Runtime;
use crate::solvers::lloyd::plan::check_shape;
use crate::solvers::lloyd::seeding::Random;
use crate::solvers::minibatch::MiniBatchSteps;
use crate::sparse_input::CsrView;
use crate::weights::{check_for_fit, with_weights};

/// Light centres are reassigned after this many rows for each centre, or while any has had no rows.
const ROWS_BETWEEN_REASSIGNMENTS: usize = 10;

/// The seeds are chosen among this many times the rows of a batch, or the centres.
const SEEDING_SAMPLE: usize = 3;

/// How to fit a [`MiniBatchKMeans`]. The defaults are scikit-learn's, with a seed of 0.
#[derive(Clone, Debug)]
#[must_use]
pub struct MiniBatchParams<F> {
    clusters: usize,
    batch_size: usize,
    max_iter: usize,
    max_no_improvement: Option<usize>,
    reassignment_ratio: f64,
    seed: u64,
    runtime: Option<Runtime>,
    float: std::marker::PhantomData<F>,
}

/// Centres that have been fitted a batch of rows at a time, and that can take more batches.
///
/// ```
/// use ferrolane::ndarray::array;
/// use ferrolane::MiniBatchKMeans;
///
/// let mut clusters = MiniBatchKMeans::<f64>::params(1).partial_fit(&array![[0.0], [2.0]], None)?;
/// clusters.partial_fit(&array![[4.0], [6.0]], None)?;
/// assert_eq!(clusters.model()?.transform(&array![[3.0]])?, array![[0.0]]);
/// # Ok::<(), ferrolane::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct MiniBatchKMeans<F> {
    params: MiniBatchParams<F>,
    /// `[centre][feature]`
    centres: Vec<F>,
    /// The weight that each centre has had.
    counts: Vec<F>,
    steps: usize,
    rows_since_reassigning: usize,
    random: Random,
}

impl<F: Float> MiniBatchParams<F> {
    /// The rows in each step.
    pub fn batch_size(self, batch_size: usize) -> Self {
        Self { batch_size, ..self }
    }

    /// The most times that a fit draws as many rows as there are.
    pub fn max_iter(self, max_iter: usize) -> Self {
        Self { max_iter, ..self }
    }

    /// A fit ends after this many steps in which the smoothed inertia has reached no new low.
    pub fn max_no_improvement(self, max_no_improvement: Option<usize>) -> Self {
        Self { max_no_improvement, ..self }
    }

    /// A centre with less than this share of the heaviest one's weight moves to a random row.
    pub fn reassignment_ratio(self, reassignment_ratio: f64) -> Self {
        Self { reassignment_ratio, ..self }
    }

    /// The same seed gives the same bits at every thread count.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// The runtime to fit on.
    pub fn on(self, runtime: &Runtime) -> Self {
        Self { runtime: Some(runtime.clone()), ..self }
    }

    /// Seeds by k-means++ on a sample, and then takes batches that are drawn by weight.
    pub fn fit<'a, X: Element>(
        &self,
        x: impl AsArray<'a, X, Ix2>,
        weights: Option<ArrayView1<'_, f64>>,
    ) -> Result<MiniBatchKMeans<F>> {
        self.fit_input(Source::Dense(&Input::on_host(x.into())), weights)
    }

    /// [`fit`](Self::fit) for input on the GPU. Only the batches come to the host.
    pub fn fit_device<X: Element>(
        &self,
        x: &DeviceView<'_, X>,
        weights: Option<ArrayView1<'_, f64>>,
    ) -> Result<MiniBatchKMeans<F>> {
        self.fit_input(Source::Dense(&Input::on_device(x)), weights)
    }

    /// [`fit`](Self::fit) for sparse input.
    pub fn fit_sparse<X: Float>(
        &self,
        x: &CsrView<'_, X>,
        weights: Option<ArrayView1<'_, f64>>,
    ) -> Result<MiniBatchKMeans<F>> {
        self.fit_input(Source::Sparse(&x.matrix), weights)
    }

    /// Seeds on a first batch, and takes one step with it.
    pub fn partial_fit<'a, X: Element>(
        &self,
        x: impl AsArray<'a, X, Ix2>,
        weights: Option<ArrayView1<'_, f64>>,
    ) -> Result<MiniBatchKMeans<F>> {
        self.first_step(Source::Dense(&Input::on_host(x.into())), weights)
    }

    /// [`partial_fit`](Self::partial_fit) for sparse input.
    pub fn partial_fit_sparse<X: Float>(
        &self,
        x: &CsrView<'_, X>,
        weights: Option<ArrayView1<'_, f64>>,
    ) -> Result<MiniBatchKMeans<F>> {
        self.first_step(Source::Sparse(&x.matrix), weights)
    }

    fn first_step(
        &self,
        x: Source<'_>,
        weights: Option<ArrayView1<'_, f64>>,
    ) -> Result<MiniBatchKMeans<F>> {
        let mut model = with_weights(x.shape().0, weights, |all| Ok(self.start(x, all)?.0))?;
        model.step_with_all(x, weights).map(|()| model)
    }

    fn fit_input(
        &self,
        x: Source<'_>,
        weights: Option<ArrayView1<'_, f64>>,
    ) -> Result<MiniBatchKMeans<F>> {
        let rows = x.shape().0;
        let (mut model, draws) = with_weights(rows, weights, |weights| self.start(x, weights))?;
        let (size, mut steps) = (self.batch_size.min(rows), MiniBatchSteps::default());
        let smoothing = (2.0 * size as f64 / (rows + 1) as f64).min(1.0);
        let (mut smoothed, mut lowest, mut stalled) = (None::<f64>, f64::INFINITY, 0);
        while model.steps < self.max_iter.saturating_mul(rows) / size {
            let batch = x.take(self.runtime()?, &draws.rows(&mut model.random, size))?;
            let inertia = model.step(&mut steps, &batch, None)?;
            // The first step's inertia is that of the seeds.
            if model.steps > 1 {
                let now = *smoothed
                    .insert(smoothed.map_or(inertia, |last| last + smoothing * (inertia - last)));
                (lowest, stalled) = if now < lowest { (now, 0) } else { (lowest, stalled + 1) };
                if self.max_no_improvement.is_some_and(|most| stalled >= most) {
                    break;
                }
            }
        }
        Ok(model)
    }

    /// Checks the input, and seeds a model on a sample of it.
    fn start(&self, x: Source<'_>, weights: Option<&[f64]>) -> Result<(MiniBatchKMeans<F>, Draws)> {
        let ((rows, features), clusters, runtime) = (x.shape(), self.clusters, self.runtime()?);
        check_shape(rows, features, clusters).and_then(|()| check_for_fit(weights))?;
        if self.batch_size == 0
            || self.max_iter == 0
            || !(0.0..=1.0).contains(&self.reassignment_ratio)
        {
            let problem =
                "batch_size and max_iter must be at least 1, and reassignment_ratio from 0 to 1";
            return Err(Error::Invalid(problem.into()));
        }
        // What is too large is refused here, and not after a pass over the rows.
        NoMemory::check(clusters, features)?;
        x.check(runtime)?;
        let (mut random, draws) = (Random::new(self.seed, 0), Draws::new(rows, weights));
        let size = self.batch_size.max(clusters).saturating_mul(SEEDING_SAMPLE);
        let (sampled, weights) = match size < rows {
            true => (draws.rows(&mut random, size), None),
            false => ((0..rows).collect(), weights),
        };
        let sample = x.take(runtime, &sampled)?;
        let start = random.plus_plus(sampled.len(), weights, clusters);
        let chosen = sample.seeds(runtime, weights, (start, clusters))?;
        let (mut centres, counts) =
            (NoMemory::zeroed(clusters, features)?, NoMemory::zeroed(clusters, 1)?);
        for (row, centre) in chosen.into_iter().zip(centres.chunks_exact_mut(features)) {
            sample.copy_row(row, centre)?;
        }
        let params = self.clone();
        Ok((
            MiniBatchKMeans {
                params,
                centres,
                counts,
                steps: 0,
                rows_since_reassigning: 0,
                random,
            },
            draws,
        ))
    }

    fn runtime(&self) -> Result<&Runtime> {
        Runtime::or_global(&self.runtime)
    }
}

impl<F: Float> MiniBatchKMeans<F> {
    /// The settings for fitting `n_clusters` centres.
    pub fn params(n_clusters: usize) -> MiniBatchParams<F> {
        MiniBatchParams {
            clusters: n_clusters,
            batch_size: 1024,
            max_iter: 100,
            max_no_improvement: Some(10),
            reassignment_ratio: 0.01,
            seed: 0,
            runtime: None,
            float: std::marker::PhantomData,
        }
    }

    /// The current centres, to predict, transform and score with.
    pub fn model(&self) -> Result<KMeans<F>> {
        let centres = centres(&matrix(&self.centres, self.features()))?.into();
        Ok(KMeans {
            centres,
            runtime: self.params.runtime.clone(),
            types: std::marker::PhantomData,
        })
    }

    /// The steps that it has taken.
    pub fn n_steps(&self) -> usize {
        self.steps
    }

    /// Takes one step with all the rows of `x`. After an error the model is as it was.
    pub fn partial_fit<'a, X: Element>(
        &mut self,
        x: impl AsArray<'a, X, Ix2>,
        weights: Option<ArrayView1<'_, f64>>,
    ) -> Result<()> {
        self.step_with_all(Source::Dense(&Input::on_host(x.into())), weights)
    }

    /// [`partial_fit`](Self::partial_fit) for sparse input.
    pub fn partial_fit_sparse<X: Float>(
        &mut self,
        x: &CsrView<'_, X>,
        weights: Option<ArrayView1<'_, f64>>,
    ) -> Result<()> {
        self.step_with_all(Source::Sparse(&x.matrix), weights)
    }

    fn step_with_all(&mut self, x: Source<'_>, weights: Option<ArrayView1<'_, f64>>) -> Result<()> {
        let (rows, features) = x.shape();
        check_features(features, self.features())?;
        let batch = x.take(self.params.runtime()?, &Vec::from_iter(0..rows))?;
        with_weights(rows, weights, |weights| {
            check_for_fit(weights)?;
            self.step(&mut MiniBatchSteps::default(), &batch, weights).map(drop)
        })
    }

    fn features(&self) -> usize {
        self.centres.len() / self.counts.len()
    }

    fn step(
        &mut self,
        steps: &mut MiniBatchSteps,
        batch: &Batch<F>,
        weights: Option<&[f64]>,
    ) -> Result<f64> {
        let has_unused = self.counts.iter().any(|&count| count.into() == 0.0);
        let (runtime, Self { centres, counts, .. }) =
            (Runtime::or_global(&self.params.runtime)?.clone(), &mut *self);
        let inertia = batch.step((&runtime, steps), weights, centres, counts)?;
        self.steps += 1;
        self.rows_since_reassigning += batch.rows;
        if has_unused
            || self.rows_since_reassigning >= ROWS_BETWEEN_REASSIGNMENTS * self.counts.len()
        {
            self.rows_since_reassigning = 0;
            self.reassign(batch)?;
        }
        Ok(inertia)
    }

    /// Moves the lightest centres, at most one for every two rows of `batch`, to distinct rows of it.
    fn reassign(&mut self, batch: &Batch<F>) -> Result<()> {
        let (features, count) =
            (self.features(), |cluster: usize| -> f64 { self.counts[cluster].into() });
        let mut by_weight: Vec<_> = (0..self.counts.len()).collect();
        by_weight.sort_by(|&a, &b| count(a).total_cmp(&count(b)));
        let limit = self.params.reassignment_ratio * count(by_weight[by_weight.len() - 1]);
        let light =
            by_weight.partition_point(|&cluster| count(cluster) < limit).min(batch.rows / 2);
        if light == 0 {
            return Ok(());
        }
        // With less weight than the lightest that stays, a centre would be reassigned again at once.
        let least_kept = self.counts[by_weight[light]];
        for (&cluster, row) in
            by_weight.iter().zip(self.random.distinct_rows(batch.rows, None, light)?)
        {
            batch.copy_row(row, &mut self.centres[cluster * features..][..features])?;
            self.counts[cluster] = least_kept;
        }
        Ok(())
    }
}
