//! The columns of sparse rows: their statistics, and the transpose.

use ferrolane_kernels::{CsrMatrix, Indices, NoMemory, Values};

use super::SparseDataset;
use crate::error::Result;

impl SparseDataset<'_> {
    /// The entries by column, as the rows of the transpose.
    pub fn transposed(&self) -> Result<Transposed> {
        let (rows, features) = self.shape();
        let mut pointers = NoMemory::zeroed::<i64>(features + 2, 1)?;
        let each_row = || self.parts.iter().flat_map(|part| part.x.iter());
        each_row()
            .flat_map(|row| row.columns)
            .for_each(|&column| pointers[column as usize + 2] += 1);
        (1..pointers.len()).for_each(|index| pointers[index] += pointers[index - 1]);
        // Each column's pointer is one place late, and moves to the next column's as it is filled.
        let (mut indices, mut values) =
            (NoMemory::zeroed(self.entries(), 1)?, NoMemory::zeroed(self.entries(), 1)?);
        for part in &self.parts {
            self.workers.cancellation.check()?;
            for (index, row) in part.rows.clone().zip(part.x.iter()) {
                for (column, value) in row.entries() {
                    let next = &mut pointers[column + 1];
                    (indices[*next as usize], values[*next as usize]) = (index as i32, value);
                    *next += 1;
                }
            }
        }
        pointers.pop();
        Ok(Transposed { shape: (features, rows), pointers, indices, values })
    }

    /// The mean and the variance of each column, without the weights.
    pub fn spread(&self) -> Result<Vec<(f64, f64)>> {
        let (rows, mut moments) = (self.shape().0, self.moments(false)?);
        let shifts: Vec<_> = moments.iter().map(|each| each.shift(rows, rows as f64)).collect();
        if let Some(shifted) = self.shifted(&shifts)? {
            moments = shifted.moments(false)?;
        }
        let spread = |(RawMoments { sum, squares, .. }, shift): (&RawMoments, f64)| {
            let rest = sum / rows as f64;
            (shift + rest, (squares / rows as f64 - rest * rest).abs())
        };
        Ok(moments.iter().zip(shifts).map(spread).collect())
    }

    /// The raw moments of each column, with or without the weights.
    pub fn moments(&self, is_weighted: bool) -> Result<Vec<RawMoments>> {
        let sums = self.sum((3 * self.features, 3), |part, sums| {
            let columns = bytemuck::cast_slice_mut::<_, RawMoments>(sums);
            for (index, row) in part.x.iter().enumerate() {
                let weight = if is_weighted { part.weight(index) } else { 1.0 };
                for (column, value) in row.entries() {
                    let RawMoments { entries, sum, squares } = &mut columns[column];
                    *entries += 1.0;
                    *sum += weight * value;
                    *squares += weight * value * value;
                }
            }
            Ok(())
        })?;
        Ok(NoMemory::copied(bytemuck::cast_slice(&sums))?)
    }
}

/// The arrays of a [`SparseDataset`]'s transpose.
pub struct Transposed {
    shape: (usize, usize),
    pointers: Vec<i64>,
    indices: Vec<i32>,
    values: Vec<f64>,
}

impl Transposed {
    /// The matrix. It fails if the dataset has more rows than a sparse matrix may have columns.
    pub fn view(&self) -> Result<CsrMatrix<'_>> {
        let (pointers, indices) = (Indices::Wide(&self.pointers), Indices::Narrow(&self.indices));
        Ok(CsrMatrix::new(self.shape, pointers, indices, Values::Double(&self.values))?)
    }
}

/// The sums of one column about zero.
#[derive(Clone, Copy, Debug, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct RawMoments {
    /// The rows that have an entry in it.
    entries: f64,
    pub sum: f64,
    pub squares: f64,
}

impl RawMoments {
    /// Below this share of the squares, a variance would lose two digits to cancellation.
    const LEAST_VARIANCE: f64 = 1e-2;

    /// What to take from the column so that centring its sums cancels little: its mean, or zero. Only
    /// a column with entries in most `rows` is shifted, so that shifting at most doubles the entries.
    pub fn shift(&self, rows: usize, total_weight: f64) -> f64 {
        let mean = self.sum / total_weight;
        let cancels = self.squares - mean * self.sum < Self::LEAST_VARIANCE * self.squares;
        if cancels && 2.0 * self.entries >= rows as f64 { mean } else { 0.0 }
    }
}
