//! The product of sparse rows with a dense matrix.

use super::simd::{MAX_LANES, Simd, Vector, Vectorised};
use super::threads;
use crate::NoMemory;
use crate::data::{CsrRows, SparseRow};

/// The vectors of sums that one walk over a row's entries keeps in registers.
const VECTORS: usize = 4;

/// The features that are transposed at a time, so that both sides use whole cache lines.
const TILE: usize = 32;

/// The features that a thread transposes before it takes the lock for more.
const TASK_FEATURES: usize = 32 * TILE;

/// A dense matrix as `[feature][output]`, so that an entry of a sparse row reads adjacent numbers.
#[derive(Debug)]
pub struct ByFeature {
    /// It ends with zeros, so that a whole vector can be read from any element.
    values: Vec<f64>,
    features: usize,
    outputs: usize,
}

impl ByFeature {
    /// A matrix of zeros, with at least one output.
    pub fn zeroed(features: usize, outputs: usize) -> Result<Self, NoMemory> {
        let values = NoMemory::zeroed(features + MAX_LANES.div_ceil(outputs), outputs)?;
        Ok(Self { values, features, outputs })
    }

    /// The matrix whose element is `element(feature, output)`.
    pub fn from_fn(
        features: usize,
        outputs: usize,
        element: impl Fn(usize, usize) -> f64 + Sync,
    ) -> Result<Self, NoMemory> {
        Self::from_fn_on(1, (features, outputs), element)
    }

    /// Like [`from_fn`](Self::from_fn), on up to this many `threads`.
    pub fn from_fn_on(
        threads: usize,
        (features, outputs): (usize, usize),
        element: impl Fn(usize, usize) -> f64 + Sync,
    ) -> Result<Self, NoMemory> {
        let mut matrix = Self::zeroed(features, outputs)?;
        let tasks = matrix.values_mut().chunks_mut(TASK_FEATURES * outputs).enumerate();
        threads::each(threads, tasks, |(task, rows)| {
            for (tile, rows) in rows.chunks_mut(TILE * outputs).enumerate() {
                let first = task * TASK_FEATURES + tile * TILE;
                for output in 0..outputs {
                    for (row, slot) in rows[output..].iter_mut().step_by(outputs).enumerate() {
                        *slot = element(first + row, output);
                    }
                }
            }
        });
        Ok(matrix)
    }

    /// Its transpose, as `[output][feature]`.
    pub fn to_rows_of_outputs(&self) -> Result<Vec<f64>, NoMemory> {
        let mut transposed = NoMemory::zeroed(self.outputs, self.features)?;
        for (block, rows) in self.values().chunks(TILE * self.outputs).enumerate() {
            for (output, to) in transposed.chunks_exact_mut(self.features).enumerate() {
                let column = rows[output..].iter().step_by(self.outputs);
                to[block * TILE..].iter_mut().zip(column).for_each(|(to, &value)| *to = value);
            }
        }
        Ok(transposed)
    }

    /// Its elements.
    pub fn values(&self) -> &[f64] {
        &self.values[..self.features * self.outputs]
    }

    /// The same, to write.
    pub fn values_mut(&mut self) -> &mut [f64] {
        &mut self.values[..self.features * self.outputs]
    }

    /// The number of its rows.
    pub fn features(&self) -> usize {
        self.features
    }

    /// The number of its columns.
    pub fn outputs(&self) -> usize {
        self.outputs
    }

    /// Writes the product of `x` with this matrix to `out`, as `[row][output]`.
    pub fn multiply(&self, simd: Simd, x: &CsrRows<'_>, out: &mut [f64]) {
        assert_eq!(out.len(), x.rows() * self.outputs);
        if self.outputs == 1 {
            x.iter().zip(out).for_each(|(row, out)| *out = dot(row, &self.values));
        } else {
            simd.run(Product { matrix: self, x, out });
        }
    }
}

/// The inner product of a sparse row with a dense one.
#[inline(always)]
pub fn dot<F: Copy + Into<f64>>(row: SparseRow<'_>, dense: &[F]) -> f64 {
    // A row this short would use only the first of the sums below, so it skips their set-up.
    if row.columns.len() < 4 {
        return row.entries().fold(0.0, |sum, (column, value)| sum + value * dense[column].into());
    }
    // There are several sums, so that an addition need not wait for the last.
    let mut sums = [0.0; 4];
    let ((columns, last_columns), (values, last_values)) =
        (row.columns.as_chunks::<4>(), row.values.as_chunks::<4>());
    for (columns, values) in columns.iter().zip(values) {
        for lane in 0..4 {
            sums[lane] += values[lane] * dense[columns[lane] as usize].into();
        }
    }
    for (&column, value) in last_columns.iter().zip(last_values) {
        sums[0] += value * dense[column as usize].into();
    }
    (sums[0] + sums[1]) + (sums[2] + sums[3])
}

struct Product<'a> {
    matrix: &'a ByFeature,
    x: &'a CsrRows<'a>,
    out: &'a mut [f64],
}

impl Vectorised<f64> for Product<'_> {
    type Output = ();

    #[inline(always)]
    fn run<V: Vector<T = f64>>(self) {
        let (matrix, step) = (self.matrix, VECTORS * V::LANES);
        for (index, out) in self.out.chunks_exact_mut(matrix.outputs).enumerate() {
            let row = self.x.row(index);
            for (block, out) in out.chunks_mut(step).enumerate() {
                let values = &matrix.values[block * step..];
                match out.len().div_ceil(V::LANES) {
                    1 => some_outputs::<V, 1>(row, values, matrix.outputs, out),
                    2 => some_outputs::<V, 2>(row, values, matrix.outputs, out),
                    3 => some_outputs::<V, 3>(row, values, matrix.outputs, out),
                    _ => some_outputs::<V, VECTORS>(row, values, matrix.outputs, out),
                }
            }
        }
    }
}

/// The outputs that `N` vectors hold. Their last lanes may read the next feature's numbers, and are
/// dropped.
#[inline(always)]
fn some_outputs<V: Vector<T = f64>, const N: usize>(
    row: SparseRow<'_>,
    values: &[f64],
    stride: usize,
    out: &mut [f64],
) {
    let mut sums = [V::splat(0.0); N];
    for (&column, &value) in row.columns.iter().zip(row.values) {
        let factors = &values[column as usize * stride..][..N * V::LANES];
        for (index, sum) in sums.iter_mut().enumerate() {
            *sum = V::splat(value).mul_add(V::read(&factors[index * V::LANES..]), *sum);
        }
    }
    for (sum, out) in sums.into_iter().zip(out.chunks_mut(V::LANES)) {
        if out.len() == V::LANES {
            sum.write(out);
        } else {
            out.copy_from_slice(&sum.to_array()[..out.len()]);
        }
    }
}
