//! The `R` of a QR factorisation, grown a tile of rows at a time, and solving through it.
//!
//! The reflections are our own: faer's QR drops a column that is independent only beyond 16 n
//! roundings, and cannot use the zeros of the triangle that each tile is stacked under.

use std::ops::Range;

use faer::linalg::triangular_solve::{
    solve_lower_triangular_in_place, solve_upper_triangular_in_place,
};
use faer::{Mat, MatMut, MatRef, Par};

use super::tall::tiles;
use super::{
    Failure, Tall, add_product, by_penalty, change_columns, copy_of, decompose, product, zeros,
};
use crate::NoMemory;

/// Columns that are reflected together. More do a larger share in matrix products, and more work.
const PANEL: usize = 32;

/// A tile has about this many elements, within these rows. Taller tiles repay each column's calls.
const TILE_ELEMENTS: usize = 96 << 10;
const TILE_ROWS: (usize, usize) = (256, 2048);

/// Asked between panels. Once it says false the work ends, and leaves a meaningless triangle.
pub type GoOn<'a> = &'a dyn Fn() -> bool;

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

    /// For a triangle of `[x, y]`, the coefficients. Targets with no penalty get the least norm,
    /// over the singular values that `rank` counts.
    pub fn solve(&self, alphas: &[f64], rank: Rank<'_>) -> Result<Solution, Failure> {
        let size = self.0.nrows();
        let (mut coef, mut singular) = (copy_of(self.0.get(..size, size..))?, None);
        for (alpha, targets) in by_penalty(alphas) {
            let (upper, truncated) = self.prepare(size, alpha, Some(rank), &mut singular)?;
            change_columns(&mut coef, &targets, |part| match &truncated {
                Some(Truncated { values, vectors: [u, v] }) => {
                    *part = through(v, values, 1, 1.0, u, part.as_ref());
                }
                None => {
                    for (j, &target) in targets.iter().enumerate() {
                        part.col_mut(j).copy_from(upper.get(..size, size + target));
                    }
                    solve_upper_triangular_in_place(
                        upper.get(..size, ..size),
                        part.as_mut(),
                        Par::Seq,
                    );
                }
            });
        }
        Ok((coef, singular))
    }

    /// `scale` times the solution of `(RᵀR + alpha) coef = y`. A scale near the triangle's entries
    /// keeps their squares in range. With no `rank`, it is taken to be full.
    pub fn solve_squared(
        &self,
        y: MatRef<'_, f64>,
        scale: f64,
        alphas: &[f64],
        rank: Option<Rank<'_>>,
    ) -> Result<Solution, Failure> {
        let (mut coef, mut singular) = (copy_of(y)?, None);
        for (alpha, targets) in by_penalty(alphas) {
            let (upper, truncated) = self.prepare(y.nrows(), alpha, rank, &mut singular)?;
            change_columns(&mut coef, &targets, |part| match &truncated {
                Some(Truncated { values, vectors: [_, v] }) => {
                    *part = through(v, values, 2, scale, v, part.as_ref());
                }
                None => {
                    let upper = upper.get(.., ..y.nrows());
                    solve_lower_triangular_in_place(upper.transpose(), part.as_mut(), Par::Seq);
                    *part *= faer::Scale(scale);
                    solve_upper_triangular_in_place(upper, part.as_mut(), Par::Seq);
                }
            });
        }
        Ok((coef, singular))
    }

    /// The triangle with `alpha` on its first `size` columns, and their SVD if they lack full rank.
    fn prepare(
        &self,
        size: usize,
        alpha: f64,
        rank: Option<Rank<'_>>,
        singular: &mut Option<Vec<f64>>,
    ) -> Result<(Mat<f64>, Option<Truncated>), Failure> {
        let mut upper = Self(copy_of(self.0.as_ref())?);
        if alpha > 0.0 {
            let mut penalty = zeros(size, self.0.ncols())?;
            (0..size).for_each(|j| penalty[(j, j)] = alpha.sqrt());
            upper.merge(penalty.as_mut(), &|| true);
            return Ok((upper.0, None));
        }
        let Some(rank) = rank else { return Ok((upper.0, None)) };
        let square = self.0.get(..size, ..size);
        let kept = rank(singular.insert(decompose(square, None)?));
        if kept == size {
            return Ok((upper.0, None));
        }
        let mut vectors = [zeros(size, size)?, zeros(size, size)?];
        let mut values = decompose(square, Some(&mut vectors))?;
        values.truncate(kept);
        values.retain(|&value| value > 0.0);
        Ok((upper.0, Some(Truncated { values, vectors })))
    }
}

struct Truncated {
    values: Vec<f64>,
    vectors: [Mat<f64>; 2],
}

/// `scale * to * values^-power * fromᵀ * right`, over as many vectors as there are values.
fn through(
    to: &Mat<f64>,
    values: &[f64],
    power: i32,
    scale: f64,
    from: &Mat<f64>,
    right: MatRef<'_, f64>,
) -> Mat<f64> {
    let mut middle = product(from.get(.., ..values.len()).transpose(), right);
    for (row, value) in middle.row_iter_mut().zip(values) {
        row.iter_mut().for_each(|x| *x = *x / value * (scale / value.powi(power - 1)));
    }
    product(to.get(.., ..values.len()), middle.as_ref())
}

/// Reflects `rows` into `upper`. Each reflection touches one row of `upper` and all of `rows`,
/// where its vector is left.
fn absorb(mut upper: MatMut<'_, f64>, mut rows: MatMut<'_, f64>, go_on: GoOn<'_>) {
    let mut factor = Mat::zeros(PANEL, PANEL);
    for panel in tiles(0..upper.nrows(), PANEL).take_while(|_| go_on()) {
        let (width, from) = (panel.len(), panel.start);
        let (upper, rows) =
            (upper.as_mut().get_mut(panel, from..), rows.as_mut().get_mut(.., from..));
        reflect_and_apply(upper, rows, factor.get_mut(..width, ..width));
    }
}

/// Eliminates as many leading columns of `rows` as `upper` has rows, and updates the others.
fn reflect_and_apply(upper: MatMut<'_, f64>, rows: MatMut<'_, f64>, mut factor: MatMut<'_, f64>) {
    let width = upper.nrows();
    let ((square, mut beside), (mut vectors, rest)) =
        (upper.split_at_col_mut(width), rows.split_at_col_mut(width));
    reflect(square, vectors.as_mut(), factor.as_mut());
    let mut sums = beside.to_owned();
    add_product(sums.as_mut(), vectors.as_ref().transpose(), rest.as_ref(), 1.0);
    let steps = product(factor.as_ref().transpose(), sums.as_ref());
    beside -= &steps;
    add_product(rest, vectors.as_ref(), steps.as_ref(), -1.0);
}

/// Eliminates all of `rows`, and makes `factor` the `T` for which the reflections are `I - V T Vᵀ`.
fn reflect(mut upper: MatMut<'_, f64>, mut rows: MatMut<'_, f64>, factor: MatMut<'_, f64>) {
    let half = upper.ncols() / 2;
    let (mut first, mut corner, _, mut second) = factor.split_at_mut(half, half);
    if half == 0 {
        let (head, tail) = (upper[(0, 0)], rows.as_ref().col(0).norm_l2());
        second[(0, 0)] = 0.0;
        if tail >= f64::MIN_POSITIVE {
            upper[(0, 0)] = -head.hypot(tail).copysign(head);
            second[(0, 0)] = 1.0 - head / upper[(0, 0)];
            rows *= faer::Scale((head - upper[(0, 0)]).recip());
        }
        return;
    }
    reflect_and_apply(upper.as_mut().get_mut(..half, ..), rows.as_mut(), first.as_mut());
    let (left, mut right) = rows.split_at_col_mut(half);
    reflect(upper.get_mut(half.., half..), right.as_mut(), second.as_mut());
    let overlap = product(left.as_ref().transpose(), right.as_ref());
    corner.fill(0.0);
    add_product(corner, product(first.as_ref(), overlap.as_ref()).as_ref(), second.as_ref(), -1.0);
}
