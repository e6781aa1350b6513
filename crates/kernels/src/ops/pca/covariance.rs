//! The means of the features, and the sums of products of their deviations.
//!
//! Each tile of rows is centred on its own mean, multiplied by its transpose, and merged into `f64`
//! sums by the pairwise update of Chan, Golub and LeVeque. The GPU makes the Gram matrix of least
//! squares in `f64`, about one point near the mean.

use bytemuck::{cast_slice, cast_slice_mut, from_bytes, from_bytes_mut};
use ferrolane_linalg::{GramScalar, tiles};

use crate::cpu::simd::{Real, Vector, Vectorised};
use crate::ops::least_squares::gpu::GramKernel;
use crate::ops::scaling::{Mean, sum};
use crate::{HostMatrix, NoMemory, Order, Output, Precision, Reduction, Simd, SlabSize, SumKernel};

/// A tile has about this many values, within these rows. Taller tiles repay merging their products,
/// and shorter ones stay in cache.
const TILE_VALUES: usize = 64 << 10;
const TILE_ROWS: (usize, usize) = (512, 2048);

/// The numbers of a [`Mean`], which start each feature's row of the state.
const MEAN: usize = size_of::<Mean>() / size_of::<f64>();

/// A [`Reduction`] whose state is a [`CovarianceState`]. It ignores weights. NaN or infinity in a
/// column makes its sums not finite.
#[derive(Clone, Copy, Debug)]
pub struct Covariance {
    /// The type of the products within a tile, on the CPU.
    pub precision: Precision,
}

/// For each feature, its [`Mean`], and then its row of the lower triangle of the sums.
#[derive(Clone, Copy, Debug)]
pub struct CovarianceState<'a> {
    /// `[feature][3 + feature]`
    pub numbers: &'a [f64],
    /// The number of features.
    pub features: usize,
}

impl CovarianceState<'_> {
    /// The mean of a feature.
    pub fn mean(&self, feature: usize) -> &Mean {
        from_bytes(cast_slice(&self.row(feature)[..MEAN]))
    }

    /// The sums of products of a feature's deviations with those of each feature up to itself.
    pub fn products(&self, feature: usize) -> &[f64] {
        &self.row(feature)[MEAN..=MEAN + feature]
    }

    fn row(&self, feature: usize) -> &[f64] {
        &self.numbers[feature * (MEAN + self.features)..]
    }
}

impl Reduction for Covariance {
    fn state_width(&self, features: usize) -> usize {
        MEAN + features
    }

    fn multiply_adds(&self, features: usize) -> usize {
        features / 2 + 16
    }

    fn uses_linear_algebra(&self) -> bool {
        true
    }

    fn update(
        &self,
        simd: Simd,
        state: &mut [f64],
        x: &HostMatrix<'_>,
        _: Option<&[f64]>,
    ) -> Result<(), NoMemory> {
        match self.precision {
            Precision::Single => simd.run::<f32, _>(Update { state, x }),
            Precision::Double => simd.run::<f64, _>(Update { state, x }),
        }
    }

    fn merge(&self, features: usize, state: &mut [f64], other: &[f64]) {
        let other = CovarianceState { numbers: other, features };
        let means: Vec<_> = (0..features).map(|j| *other.mean(j)).collect();
        merge(state, &means, |j| other.products(j), &vec![0.0; features]);
    }

    fn kernel(&self, slabs: SlabSize) -> Box<dyn SumKernel> {
        Box::new(GramKernel::new(slabs, 0))
    }

    fn needs_shift(&self) -> bool {
        true
    }

    fn state_from_gpu(
        &self,
        features: usize,
        results: &[f64],
        shift: &[f64],
    ) -> Result<Vec<f64>, NoMemory> {
        let layout = GramKernel::of_one_part(features, 0);
        // The Gram matrix's first column is of ones, so its products are plain sums.
        let (gram, weight) = (|i: usize, j: usize| results[layout.position(i, j)], results[0]);
        let totals: Vec<_> = (1..=features).map(|i| gram(i, 0)).collect();
        let mut state = NoMemory::zeroed(features, MEAN + features)?;
        for (i, row) in state.chunks_exact_mut(MEAN + features).enumerate() {
            let mean = Mean { weight, origin: shift[1 + i], offset: totals[i] / weight };
            row[..MEAN].copy_from_slice(cast_slice(&[mean]));
            (0..=i).for_each(|j| row[MEAN + j] = gram(1 + i, 1 + j) - mean.offset * totals[j]);
        }
        Ok(state)
    }
}

/// Takes in rows with these `means` and `products`. The products are about a point that lies
/// `excess` from the means, in units of the root of the rows' count.
#[inline(always)]
fn merge<'a, T: Real>(
    state: &mut [f64],
    means: &[Mean],
    products: impl Fn(usize) -> &'a [T],
    excess: &[f64],
) {
    let mut gaps = Vec::with_capacity(means.len());
    for (j, row) in state.chunks_exact_mut(MEAN + means.len()).enumerate() {
        let (mean, sums) = row.split_at_mut(MEAN);
        let gap = from_bytes_mut::<Mean>(cast_slice_mut(mean)).merge(&means[j]);
        gaps.push(gap);
        let terms = products(j).iter().zip(gaps.iter().zip(excess));
        for (sum, (&product, (other_gap, other_excess))) in sums.iter_mut().zip(terms) {
            *sum += product.into() + (gap * other_gap - excess[j] * other_excess);
        }
    }
}

struct Update<'a> {
    state: &'a mut [f64],
    x: &'a HostMatrix<'a>,
}

impl<T: Real + GramScalar> Vectorised<T> for Update<'_> {
    type Output = Result<(), NoMemory>;

    #[inline(always)]
    fn run<V: Vector<T = T>>(self) -> Self::Output {
        let (features, Self { state, x }) = (self.x.cols(), self);
        let height = (TILE_VALUES / features).clamp(TILE_ROWS.0, TILE_ROWS.1).min(x.rows());
        let mut tile = NoMemory::zeroed::<T>(height, features)?;
        let mut products = NoMemory::zeroed::<T>(features, features)?;
        for rows in tiles(0..x.rows(), height) {
            let (part, order) = (x.slice(rows), x.order());
            let tile = &mut tile[..part.rows() * features];
            part.pack(T::PRECISION, order, Output::new(tile));
            let means = match order {
                Order::RowMajor => centre_rows(tile, features),
                Order::ColumnMajor => {
                    let mut means = Vec::with_capacity(features);
                    // A loop, unlike `collect`, is compiled with the vector features on.
                    for column in tile.chunks_exact_mut(part.rows()) {
                        means.push(centre_column(column));
                    }
                    means
                }
            };
            T::lower_gram(tile, features, order == Order::RowMajor, &mut products);
            let excess: Vec<_> =
                means.iter().map(|mean| mean.offset * mean.weight.sqrt()).collect();
            merge(state, &means, |j| &products[j * features..][..=j], &excess);
        }
        Ok(())
    }
}

/// Subtracts its rounded mean from each column of a row-major tile, and returns the means.
#[inline(always)]
fn centre_rows<T: Real>(tile: &mut [T], features: usize) -> Vec<Mean> {
    let (weight, mut sums) = ((tile.len() / features) as f64, vec![0.0; features]);
    for row in tile.chunks_exact(features) {
        sums.iter_mut().zip(row).for_each(|(sum, &x)| *sum += x.into());
    }
    let negated: Vec<_> = sums.iter().map(|sum| T::from_f64(-sum / weight)).collect();
    sums.fill(0.0);
    for row in tile.chunks_exact_mut(features) {
        for ((x, sum), &negated) in row.iter_mut().zip(&mut sums).zip(&negated) {
            *x = *x + negated;
            *sum += (*x).into();
        }
    }
    let mean =
        |(&negated, sum): (&T, f64)| Mean { weight, origin: -negated.into(), offset: sum / weight };
    negated.iter().zip(sums).map(mean).collect()
}

/// The same for one column.
#[inline(always)]
fn centre_column<T: Real>(column: &mut [T]) -> Mean {
    let weight = column.len() as f64;
    let negated = T::from_f64(-sum(column, |x| x) / weight);
    column.iter_mut().for_each(|x| *x = *x + negated);
    Mean { weight, origin: -negated.into(), offset: sum(column, |x| x) / weight }
}
