//! A sum whose result does not depend on the order of its terms.

/// Exponents that share a bin. A term then takes at most 85 bits, so 2^42 terms fit in an `i128`.
const BIN_BITS: u64 = 32;

/// Adds `f64`s as integers, so that any split among threads, chunks or devices gives the same bits.
#[derive(Clone, Debug)]
pub struct ExactSum {
    bins: [i128; 64],
    not_finite: f64,
}

impl Default for ExactSum {
    fn default() -> Self {
        Self { bins: [0; 64], not_finite: 0.0 }
    }
}

impl ExactSum {
    /// Adds one term.
    #[inline]
    pub fn add(&mut self, term: f64) {
        if !term.is_finite() {
            self.not_finite += term;
            return;
        }
        let (exponent, fraction) = (term.to_bits() >> 52 & 0x7ff, term.to_bits() & ((1 << 52) - 1));
        let mantissa = if exponent == 0 { fraction << 1 } else { fraction | 1 << 52 };
        let units = i128::from(mantissa) << (exponent % BIN_BITS);
        self.bins[(exponent / BIN_BITS) as usize] += if term < 0.0 { -units } else { units };
    }

    /// Adds each value times its weight, which is 1 if there are none. A value of no weight adds
    /// nothing, even if it has overflowed.
    pub fn add_weighted(&mut self, values: &[f64], weights: Option<&[f64]>) {
        for (index, value) in values.iter().enumerate() {
            let weight = weights.map_or(1.0, |weights| weights[index]);
            self.add(if weight == 0.0 { 0.0 } else { weight * value });
        }
    }

    /// The sum that [`Self::add_weighted`] makes of these alone.
    pub fn weighted(values: &[f64], weights: Option<&[f64]>) -> f64 {
        let mut sum = Self::default();
        sum.add_weighted(values, weights);
        sum.value()
    }

    /// Adds all the terms of `other`.
    pub fn merge(&mut self, other: &Self) {
        self.bins.iter_mut().zip(&other.bins).for_each(|(mine, theirs)| *mine += theirs);
        self.not_finite += other.not_finite;
    }

    /// The sum. For terms of one sign it is within a few units in the last place.
    pub fn value(&self) -> f64 {
        let scaled = self.bins.iter().zip(0..).map(|(&units, bin)| {
            // In two steps, since the lowest bin's unit is below the smallest `f64`.
            let exponent = bin * BIN_BITS as i32 - 1075;
            units as f64 * 2_f64.powi(exponent / 2) * 2_f64.powi(exponent - exponent / 2)
        });
        scaled.sum::<f64>() + self.not_finite
    }
}

#[cfg(test)]
mod tests {
    use super::ExactSum;

    fn sum(terms: impl IntoIterator<Item = f64>) -> f64 {
        let mut sum = ExactSum::default();
        terms.into_iter().for_each(|term| sum.add(term));
        sum.value()
    }

    #[test]
    fn one_term_comes_back_unchanged() {
        for term in [0.0, 5e-324, 1e-310, f64::MIN_POSITIVE, -0.1, 1.0, f64::MAX, f64::INFINITY] {
            assert_eq!(sum([term]), term);
        }
    }

    #[test]
    fn order_does_not_matter() {
        let terms = || (1..10_000).map(|i| f64::from(i).powi(i % 9 - 4));
        assert_eq!(sum(terms()), sum(terms().rev()));
        assert_eq!(sum([1e16, 1.0, 1.0, -1e16]), 2.0);
    }
}
