//! The `R` of a QR factorisation, grown a tile of rows at a time, and solving through it.

use std::ops::Range;

use faer::linalg::triangular_solve::{
    solve_lower_triangular_in_place, solve_upper_triangular_in_place,
};
use faer::{Mat, MatMut, MatRef, Par};

use super::reflections::{GoOn, absorb};
use super::tall::tiles;
use super::{Failure, Tall, by_penalty, change_columns, copy_of, decompose, product, zeros};
use crate::NoMemory;

/// A tile has about this many elements, within these rows. Taller tiles repay each column's calls.
const TILE_ELEMENTS: usize = 96 << 10;
const TILE_ROWS: (usize, usize) = (256, 2048);

/// Says how many of some singular values count.
pub type Rank<'a> = &'a dyn Fn(&[f64]) -> usize;

/// The first rows of the `R` of all the rows that it has absorbed. The columns beyond its square
/// are targets, which need no rows of their own.
#[derive(Clone, Debug)]
pub struct Triangle(pub Mat<f64>);

/// Coefficients, a column for each target, and the singular values if they were computed.
pub type Solution = (Mat<f64>, Option<Vec<f64>>);

impl Triangle {
    /// That of no rows.
    pub fn new(height: usize, width: usize) -> Result<Self, NoMemory> {
        zeros(height, width).map(Self)
    }

    /// Takes in `rows` of `tall`.
    pub fn absorb_rows(&mut self, tall: &Tall<'_>, rows: Range<usize>, go_on: GoOn<'_>) {
        let (columns, mut buffer) = (self.0.ncols(), Vec::new());
        let height = (TILE_ELEMENTS / columns).clamp(TILE_ROWS.0, TILE_ROWS.1);
        for rows in tiles(rows, height).take_while(|_| go_on()) {
            absorb(self.0.as_mut(), tall.load(rows, 0..columns, true, &mut buffer), go_on);
        }
    }

    /// Takes in the rows of `other`, which is upper triangular or trapezoidal, and is overwritten.
    pub fn merge(&mut self, mut other: MatMut<'_, f64>, go_on: GoOn<'_>) {
        for rows in tiles(0..other.nrows(), TILE_ROWS.0) {
            let from = rows.start;
            absorb(self.0.get_mut(from.., from..), other.as_mut().get_mut(rows, from..), go_on);
        }
    }

    /// The coefficients of its targets. Those with no penalty get the least norm, over the singular
    /// values that `rank` counts.
    pub fn solve(
        &self,
        alphas: &[f64],
        rank: Rank<'_>,
        threads: usize,
    ) -> Result<Solution, Failure> {
        let size = self.0.nrows();
        let (mut coef, mut singular) = (zeros(size, alphas.len())?, None);
        for (alpha, targets) in by_penalty(alphas) {
            let upper = self.penalised(alpha)?;
            let right = Mat::from_fn(size, targets.len(), |i, j| upper[(i, size + targets[j])]);
            let (part, values) = divide(
                upper.get(.., ..size),
                false,
                right,
                (alpha == 0.0).then_some(rank),
                threads,
            )?;
            change_columns(&mut coef, &targets, |columns| *columns = part);
            singular = singular.or(values);
        }
        Ok((coef, singular))
    }

    /// The solution of `Rᵀ z = right`. With a `rank`, it has the least norm over the values counted.
    pub fn solve_transposed(
        &self,
        right: Mat<f64>,
        rank: Option<Rank<'_>>,
        threads: usize,
    ) -> Result<Solution, Failure> {
        divide(self.0.as_ref(), true, right, rank, threads)
    }

    /// The solution of `(RᵀR + alpha) step = gradient`, for a triangle of full rank.
    pub fn solve_squared(
        &self,
        gradient: MatRef<'_, f64>,
        alphas: &[f64],
    ) -> Result<Mat<f64>, NoMemory> {
        let mut step = copy_of(gradient)?;
        for (alpha, targets) in by_penalty(alphas) {
            let upper = self.penalised(alpha)?;
            let square = upper.get(.., ..upper.nrows());
            change_columns(&mut step, &targets, |part| {
                solve_lower_triangular_in_place(square.transpose(), part.as_mut(), Par::Seq);
                solve_upper_triangular_in_place(square, part.as_mut(), Par::Seq);
            });
        }
        Ok(step)
    }

    /// The triangle with a row of `sqrt(alpha)` for each column of its square.
    fn penalised(&self, alpha: f64) -> Result<Mat<f64>, NoMemory> {
        let mut upper = Self(copy_of(self.0.as_ref())?);
        if alpha > 0.0 {
            let mut penalty = zeros(self.0.nrows(), self.0.ncols())?;
            (0..self.0.nrows()).for_each(|j| penalty[(j, j)] = alpha.sqrt());
            upper.merge(penalty.as_mut(), &|| true);
        }
        Ok(upper.0)
    }
}

/// Solves with `upper` or its transpose: by substitution, or by an SVD if `rank` is not full.
fn divide(
    upper: MatRef<'_, f64>,
    is_transposed: bool,
    mut right: Mat<f64>,
    rank: Option<Rank<'_>>,
    threads: usize,
) -> Result<Solution, Failure> {
    let (size, matrix) = (upper.nrows(), if is_transposed { upper.transpose() } else { upper });
    let singular = rank.map(|_| decompose(upper, None, threads)).transpose()?;
    let kept = rank.zip(singular.as_ref()).map_or(size, |(rank, values)| rank(values));
    if kept < size {
        let mut vectors = [zeros(size, size)?, zeros(size, size)?];
        let (values, [u, v]) = (decompose(matrix, Some(&mut vectors), threads)?, &vectors);
        let mut middle = product(u.get(.., ..kept).transpose(), right.as_ref());
        middle
            .row_iter_mut()
            .zip(values)
            .for_each(|(row, value)| row.iter_mut().for_each(|x| *x /= value));
        right = product(v.get(.., ..kept), middle.as_ref());
    } else if is_transposed {
        solve_lower_triangular_in_place(matrix, right.as_mut(), Par::Seq);
    } else {
        solve_upper_triangular_in_place(matrix, right.as_mut(), Par::Seq);
    }
    Ok((right, singular))
}
