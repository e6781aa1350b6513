//! Labels and distances of sparse rows, at a cost that follows their entries.
//!
//! The squared distance that defines a label has two parts. One is the sum of squared differences
//! in the columns that the row has entries in. The other is the centre's sum of squares in the rest,
//! which is its whole sum less that in the row's columns. That subtraction could cancel, so it is
//! made in twice the precision.
//!
//! Every centre is first scored by `|c|² - 2 x·c`, which is one sparse product. The definition is
//! needed only where the error bound of those scores leaves a doubt. The GPU has the arithmetic to
//! spare, and uses the definition throughout.

#[allow(unsafe_code)]
pub mod gpu;

use super::{Centres, Query};
use crate::cpu::sparse::ByFeature;
use crate::cpu::threads;
use crate::data::{DoubleDouble, Sorter};
use crate::{CsrRows, Form, NoMemory, Simd, SparseOp, SparseRow};

/// A squared distance is taken from its score if the error bound is at most this share of it.
const MAX_RELATIVE_ERROR: f64 = 1e-11;

/// The norms of a set of centres.
#[derive(Debug)]
pub struct Norms {
    /// The sum of each centre's rounded squares.
    squares: Vec<DoubleDouble>,
    /// The same, rounded, and its root.
    squared: Vec<f64>,
    roots: Vec<f64>,
    /// The greatest root, or NaN if one has overflowed.
    largest: f64,
}

impl Norms {
    /// From the [`DoubleDouble::sum_of_squares`] of each centre.
    pub fn new(squares: Vec<DoubleDouble>) -> Self {
        let squared: Vec<_> = squares.iter().map(|sum| sum.rounded()).collect();
        let roots: Vec<_> = squared.iter().map(|sum| sum.sqrt()).collect();
        let largest = roots.iter().map(|root| root.abs()).max_by(f64::total_cmp).unwrap_or(0.0);
        Self { squares, squared, roots, largest }
    }
}

/// Dense centres of type `F`, which sparse rows are measured against.
#[derive(Clone, Copy, Debug)]
pub struct Measure<'a, F> {
    /// `[centre][feature]`
    pub values: &'a [F],
    /// The number of features.
    pub features: usize,
    /// The norms of `values`.
    pub norms: &'a Norms,
}

impl<F: Copy + Into<f64>> Measure<'_, F> {
    /// The squared distance that defines a label, from a canonical `row` to one centre.
    pub fn squared_distance(&self, row: SparseRow<'_>, centre: usize) -> f64 {
        let values = &self.values[centre * self.features..][..self.features];
        let (mut in_row, mut in_rest) = (0.0, self.norms.squares[centre]);
        for (column, x) in row.entries() {
            let c: f64 = values[column].into();
            in_row += (x - c) * (x - c);
            in_rest = in_rest + DoubleDouble::from(-(c * c));
        }
        match in_rest.rounded() {
            rest if rest.is_finite() => in_row + rest.max(0.0),
            // The centre's squares overflow, so the other columns are summed one by one.
            _ => {
                let is_empty = |&j: &usize| row.columns.binary_search(&(j as u32)).is_err();
                let rest = (0..self.features).filter(is_empty).map(|j| values[j].into().powi(2));
                in_row + rest.sum::<f64>()
            }
        }
    }

    /// Shows `visit` each row of `x`, which may have any form, with its index and the first of its
    /// nearest centres. `products` has those of the rows with the centres, as `[row][centre]`.
    pub fn each_nearest(
        &self,
        x: &CsrRows<'_>,
        products: &[f64],
        mut visit: impl FnMut(usize, SparseRow<'_>, usize),
    ) {
        let (mut sorter, each_row) =
            (Sorter::default(), products.chunks_exact(self.norms.roots.len()));
        for (index, (row, products)) in x.iter().zip(each_row).enumerate() {
            // The sum of magnitudes is at least the row's norm, even if columns repeat.
            let bound = ErrorBound::new(row, row.values.iter().map(|x| x.abs()).sum());
            let label = self
                .clear_winner(products, &bound)
                .unwrap_or_else(|| self.nearest_candidate(sorter.canonical(row), products, &bound));
            visit(index, row, label);
        }
    }

    /// The centre of the least score, if no error could let another one win.
    #[inline(always)]
    fn clear_winner(&self, products: &[f64], bound: &ErrorBound) -> Option<usize> {
        let (mut winner, mut least, mut second) = (0, f64::INFINITY, f64::INFINITY);
        for (centre, (product, squares)) in products.iter().zip(&self.norms.squared).enumerate() {
            let score = squares - 2.0 * product;
            let loser = if score < least { least } else { score };
            second = if loser < second { loser } else { second };
            winner = std::hint::select_unpredictable(score < least, centre, winner);
            least = if score < least { score } else { least };
        }
        // A score can overflow only where the bound has too, and then this is false.
        (second - least > 2.0 * bound.at(self.norms.largest)).then_some(winner)
    }

    /// Measures a canonical `row` against each centre that its own error bound does not rule out.
    fn nearest_candidate(&self, row: SparseRow<'_>, products: &[f64], bound: &ErrorBound) -> usize {
        let Norms { squared, roots, .. } = self.norms;
        let score = |centre: usize| squared[centre] - 2.0 * products[centre];
        let upper_bounds = (0..roots.len()).map(|centre| score(centre) + bound.at(roots[centre]));
        let least_upper_bound = upper_bounds.fold(f64::INFINITY, f64::min);
        // Overflow gives NaN, which rules nothing out.
        let is_ruled_out = |centre| score(centre) - bound.at(roots[centre]) > least_upper_bound;
        let candidates = (0..roots.len()).filter(|&centre| !is_ruled_out(centre));
        let measured = candidates.map(|centre| (centre, self.squared_distance(row, centre)));
        measured
            .reduce(|best, next| if next.1 < best.1 { next } else { best })
            .unwrap_or_default()
            .0
    }
}

/// What [`Centres`] keep for sparse rows.
#[derive(Debug)]
pub(super) struct ForSparseRows {
    by_feature: ByFeature,
    norms: Norms,
}

impl ForSparseRows {
    pub fn new(centres: &Centres, threads: usize) -> Result<Self, NoMemory> {
        let (features, count, values) = (centres.features, centres.count(), &centres.values[..]);
        let mut squares = NoMemory::zeroed(count, 1)?;
        threads::each(threads, values.chunks_exact(features).zip(&mut squares), |(centre, sum)| {
            *sum = DoubleDouble::sum_of_squares(centre);
        });
        let element = |feature, centre: usize| values[centre * features + feature];
        let by_feature = ByFeature::from_fn_on(threads, (features, count), element)?;
        Ok(Self { by_feature, norms: Norms::new(squares) })
    }

    pub fn with<'a>(&'a self, centres: &'a Centres) -> SparseCentres<'a> {
        let measure =
            Measure { values: &centres.values[..], features: centres.features, norms: &self.norms };
        SparseCentres { measure, by_feature: &self.by_feature }
    }
}

/// The centres, ready for many sparse rows.
#[derive(Clone, Copy, Debug)]
pub struct SparseCentres<'a> {
    /// Measures one row.
    pub measure: Measure<'a, f64>,
    by_feature: &'a ByFeature,
}

impl<'a> SparseCentres<'a> {
    /// The op that answers `query`.
    pub fn op(self, query: Query) -> impl SparseOp + 'a {
        SparseQuery { centres: self, query }
    }

    /// Writes the squared distance from each canonical row to each centre, as `[row][centre]`.
    pub fn squared_distances(&self, simd: Simd, x: &CsrRows<'_>, out: &mut [f64]) {
        let Norms { squared, roots, .. } = self.measure.norms;
        self.by_feature.multiply(simd, x, out);
        for (row, out) in x.iter().zip(out.chunks_exact_mut(roots.len())) {
            let squares: f64 = row.values.iter().map(|x| x * x).sum();
            let bound = ErrorBound::new(row, squares.sqrt());
            for (centre, out) in out.iter_mut().enumerate() {
                let estimate = squares + (squared[centre] - 2.0 * *out);
                let is_accurate = bound.at(roots[centre]) < MAX_RELATIVE_ERROR * estimate;
                *out =
                    if is_accurate { estimate } else { self.measure.squared_distance(row, centre) };
            }
        }
    }
}

/// How far a row's squared norm plus its score can be from the squared distance of the definition.
///
/// Each is a sum of about as many terms as the row has entries, and the magnitudes of those terms
/// total at most `(|x| + |c|)²`.
struct ErrorBound {
    roundings: f64,
    row_norm: f64,
}

impl ErrorBound {
    fn new(row: SparseRow<'_>, row_norm: f64) -> Self {
        Self { roundings: 4.0 * (row.values.len() + 8) as f64, row_norm }
    }

    /// The bound for a centre of this norm. Its last term covers underflow.
    #[inline(always)]
    fn at(&self, norm: f64) -> f64 {
        let reach = self.row_norm + norm;
        self.roundings * (f64::EPSILON / 2.0 * (reach * reach) + f64::MIN_POSITIVE)
    }
}

struct SparseQuery<'a> {
    centres: SparseCentres<'a>,
    query: Query,
}

impl SparseOp for SparseQuery<'_> {
    fn features(&self) -> usize {
        self.centres.measure.features
    }

    fn outputs(&self) -> usize {
        if self.query == Query::Distances { self.multiply_adds() } else { 1 }
    }

    fn multiply_adds(&self) -> usize {
        self.centres.by_feature.outputs()
    }

    fn form(&self) -> Form {
        if self.query == Query::Label { Form::AsStored } else { Form::Canonical }
    }

    fn run(&self, simd: Simd, x: &CsrRows<'_>, out: &mut [f64]) -> Result<(), NoMemory> {
        let (centres, count) = (self.centres, self.multiply_adds());
        if self.query == Query::Distances {
            centres.squared_distances(simd, x, out);
            out.iter_mut().for_each(|value| *value = value.sqrt());
            return Ok(());
        }
        let mut products = NoMemory::zeroed(x.rows(), count)?;
        centres.by_feature.multiply(simd, x, &mut products);
        centres.measure.each_nearest(x, &products, |index, row, label| {
            out[index] = match self.query {
                Query::Label => label as f64,
                _ => centres.measure.squared_distance(row, label),
            };
        });
        Ok(())
    }
}
