//! Householder reflections of rows into the triangle that they are stacked under.
//!
//! They are our own: faer's QR drops a column that is independent only beyond 16 n roundings, and
//! cannot use the triangle's zeros.

use faer::{Mat, MatMut, MatRef};

use super::tall::tiles;
use super::{Triangle, add_product, product, zeros};
use crate::NoMemory;

/// Columns that are reflected together. More do a larger share in matrix products, and more work.
const PANEL: usize = 32;

/// Asked between panels. Once it says false the work ends, and its result is meaningless.
pub type GoOn<'a> = &'a dyn Fn() -> bool;

/// A whole QR factorisation.
#[derive(Debug)]
pub struct Reflections {
    /// The `R`.
    pub triangle: Triangle,
    vectors: Mat<f64>,
    factors: Mat<f64>,
}

impl Reflections {
    /// Factors `rows`.
    pub fn of(mut rows: Mat<f64>, go_on: GoOn<'_>) -> Result<Self, NoMemory> {
        let mut triangle = Triangle(zeros(rows.ncols(), rows.ncols())?);
        let factors = absorb(triangle.0.as_mut(), rows.as_mut(), go_on);
        Ok(Self { triangle, vectors: rows, factors })
    }

    /// `Q` times `right`.
    pub fn expand(&self, right: MatRef<'_, f64>) -> Mat<f64> {
        let mut result = Mat::zeros(self.vectors.nrows(), right.ncols());
        for panel in tiles(0..right.nrows(), PANEL).collect::<Vec<_>>().into_iter().rev() {
            let (vectors, mut sums) =
                (self.vectors.get(.., panel.clone()), right.get(panel.clone(), ..).to_owned());
            add_product(sums.as_mut(), vectors.transpose(), result.as_ref(), 1.0);
            let steps = product(self.factors.get(..panel.len(), panel), sums.as_ref());
            add_product(result.as_mut(), vectors, steps.as_ref(), -1.0);
        }
        result
    }
}

/// Reflects `rows` into `upper`. Each reflection touches one row of `upper` and all of `rows`,
/// where its vector is left. Returns each panel's factor, side by side.
pub fn absorb(mut upper: MatMut<'_, f64>, mut rows: MatMut<'_, f64>, go_on: GoOn<'_>) -> Mat<f64> {
    let mut factors = Mat::zeros(PANEL, upper.nrows());
    for panel in tiles(0..upper.nrows(), PANEL).take_while(|_| go_on()) {
        let (factor, from) = (factors.get_mut(..panel.len(), panel.clone()), panel.start);
        reflect_and_apply(
            upper.as_mut().get_mut(panel, from..),
            rows.as_mut().get_mut(.., from..),
            factor,
        );
    }
    factors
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
