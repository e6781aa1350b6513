//! Labels and distances of sparse rows, at a cost that follows their entries.
//!
//! The squared distance that defines a label has two parts. One is the sum of squared differences
//! in the columns that the row has entries in. The other is the centre's sum of squares in the rest,
//! which is its whole sum less that in the row's columns. That subtraction could cancel, so it is
//! made in twice the precision.
//!
//! Every centre is first scored by `|c|² - 2 x·c`, which is one sparse product. The definition is
//! needed only where the error bound of those scores leaves a doubt.

use super::{Centres, Query};
use crate::cpu::sparse::ByFeature;
use crate::data::{DoubleDouble, Sorter};
use crate::{CsrRows, Form, NoMemory, Simd, SparseOp, SparseRow};

/// A squared distance is taken from its score if the error bound is at most this share of it.
const MAX_RELATIVE_ERROR: f64 = 1e-11;

/// What the centres keep for sparse rows.
#[derive(Debug)]
pub(super) struct ForSparseRows {
    by_feature: ByFeature,
    /// The sum of each centre's rounded squares.
    squares: Vec<DoubleDouble>,
    /// The same, rounded, and its root.
    squared_norms: Vec<f64>,
    norms: Vec<f64>,
}

impl ForSparseRows {
    pub fn new(centres: &Centres) -> Result<Self, NoMemory> {
        let (features, count) = (centres.features, centres.count());
        let element = |feature, centre: usize| centres.values[centre * features + feature];
        let by_feature = ByFeature::from_fn(features, count, element)?;
        let squares: Vec<_> =
            centres.values.chunks_exact(features).map(DoubleDouble::sum_of_squares).collect();
        let squared_norms: Vec<_> = squares.iter().map(|sum| sum.rounded()).collect();
        let norms = squared_norms.iter().map(|sum| sum.sqrt()).collect();
        Ok(Self { by_feature, squares, squared_norms, norms })
    }
}

/// The centres, ready for sparse rows.
#[derive(Clone, Copy, Debug)]
pub struct SparseCentres<'a> {
    pub(super) centres: &'a Centres,
    pub(super) prepared: &'a ForSparseRows,
}

impl<'a> SparseCentres<'a> {
    /// The op that answers `query`.
    pub fn op(self, query: Query) -> impl SparseOp + 'a {
        SparseQuery { centres: self, query }
    }

    /// The squared distance that defines a label, from a canonical `row` to one centre.
    pub fn squared_distance(&self, row: SparseRow<'_>, centre: usize) -> f64 {
        let (values, mut in_row) = (self.centres.centre(centre), 0.0);
        let mut in_rest = self.prepared.squares[centre];
        for (column, x) in row.entries() {
            let c = values[column];
            in_row += (x - c) * (x - c);
            in_rest = in_rest + DoubleDouble::from(-(c * c));
        }
        match in_rest.rounded() {
            rest if rest.is_finite() => in_row + rest.max(0.0),
            // The centre's squares overflow, so the other columns are summed one by one.
            _ => {
                let is_empty =
                    |&(j, _): &(usize, _)| row.columns.binary_search(&(j as u32)).is_err();
                in_row + values.iter().enumerate().filter(is_empty).map(|(_, c)| c * c).sum::<f64>()
            }
        }
    }

    /// Writes the squared distance from each canonical row to each centre, as `[row][centre]`.
    pub fn squared_distances(&self, simd: Simd, x: &CsrRows<'_>, out: &mut [f64]) {
        let ForSparseRows { by_feature, squared_norms, norms, .. } = self.prepared;
        by_feature.multiply(simd, x, out);
        for (row, out) in x.iter().zip(out.chunks_exact_mut(norms.len())) {
            let squares: f64 = row.values.iter().map(|x| x * x).sum();
            let bound = ErrorBound::new(row, squares.sqrt());
            for (centre, out) in out.iter_mut().enumerate() {
                let estimate = squares + (squared_norms[centre] - 2.0 * *out);
                let is_accurate = bound.at(norms[centre]) < MAX_RELATIVE_ERROR * estimate;
                *out = if is_accurate { estimate } else { self.squared_distance(row, centre) };
            }
        }
    }

    /// The first of the centres nearest to `row`, which may have any form. `products` has its
    /// product with each centre, and is overwritten.
    fn nearest(&self, row: SparseRow<'_>, products: &mut [f64], sorter: &mut Sorter) -> usize {
        let ForSparseRows { squared_norms, norms, .. } = self.prepared;
        // The sum of magnitudes is at least the row's norm, even if columns repeat.
        let bound = ErrorBound::new(row, row.values.iter().map(|x| x.abs()).sum());
        let (lower_bounds, mut least_upper_bound) = (products, f64::INFINITY);
        for ((slot, squares), &norm) in lower_bounds.iter_mut().zip(squared_norms).zip(norms) {
            let (score, error) = (squares - 2.0 * *slot, bound.at(norm));
            *slot = score - error;
            if score + error < least_upper_bound {
                least_upper_bound = score + error;
            }
        }
        // Overflow gives NaN, which rules nothing out.
        let is_ruled_out = |&centre: &usize| lower_bounds[centre] > least_upper_bound;
        let mut candidates = (0..norms.len()).filter(|centre| !is_ruled_out(centre)).peekable();
        let first = candidates.next().unwrap_or_default();
        if candidates.peek().is_none() {
            return first;
        }
        let row = sorter.canonical(row);
        let measured = |centre| (centre, self.squared_distance(row, centre));
        let nearer =
            |best: (usize, f64), next: (usize, f64)| if next.1 < best.1 { next } else { best };
        candidates.map(measured).fold(measured(first), nearer).0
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
        self.centres.centres.features
    }

    fn outputs(&self) -> usize {
        if self.query == Query::Distances { self.centres.centres.count() } else { 1 }
    }

    fn multiply_adds(&self) -> usize {
        self.centres.centres.count()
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
        let (mut products, mut sorter) = (NoMemory::zeroed(x.rows(), count)?, Sorter::default());
        centres.prepared.by_feature.multiply(simd, x, &mut products);
        for ((row, products), out) in x.iter().zip(products.chunks_exact_mut(count)).zip(out) {
            let label = centres.nearest(row, products, &mut sorter);
            *out = match self.query {
                Query::Label => label as f64,
                _ => centres.squared_distance(row, label),
            };
        }
        Ok(())
    }
}
