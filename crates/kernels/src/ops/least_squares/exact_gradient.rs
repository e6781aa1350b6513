//! A gradient that is exact to about 30 digits.

use std::ops::Range;

use ferrolane_linalg::{MatRef, tiles};

use super::{DesignMatrix, Samples};
use crate::NoMemory;
use crate::data::DoubleDouble;

/// Rows converted at a time.
const TILE_ROWS: usize = 64;

impl DesignMatrix<'_> {
    /// [`gradient`](Self::gradient) of the primal form, as `[target][column]`, with no rounding of
    /// the shift or of the weights' roots either.
    pub fn exact_gradient(
        &self,
        rows: Range<usize>,
        coef: MatRef<'_, f64>,
    ) -> Result<Vec<DoubleDouble>, NoMemory> {
        let (width, no_shift) = (coef.nrows(), vec![0.0; self.shift.len()]);
        let raw = DesignMatrix {
            samples: Samples { weights: None, ..self.samples },
            shift: &no_shift,
            dual: false,
        };
        let (mut sums, mut buffer, mut row) =
            (NoMemory::zeroed::<DoubleDouble>(coef.ncols(), width)?, Vec::new(), Vec::new());
        for rows in tiles(rows, TILE_ROWS) {
            let tile = raw.load(rows.clone(), 0..no_shift.len(), false, &mut buffer)?;
            for (index, values) in rows.zip(tile.as_ref().row_iter()) {
                let weight =
                    DoubleDouble::from(self.samples.weights.map_or(1.0, |weights| weights[index]));
                row.clear();
                row.extend(
                    values
                        .iter()
                        .zip(self.shift)
                        .map(|(&value, shift)| DoubleDouble::sum(value, -shift)),
                );
                for ((sums, coef), &y) in
                    sums.chunks_mut(width).zip(coef.col_iter()).zip(&row[width..])
                {
                    let error = row
                        .iter()
                        .zip(coef.iter())
                        .fold(y, |sum, (&x, &c)| sum + x * DoubleDouble::from(c));
                    let residual = error.normalised() * weight;
                    sums.iter_mut().zip(&row).for_each(|(sum, &x)| *sum = *sum + x * residual);
                }
            }
        }
        Ok(sums)
    }
}
