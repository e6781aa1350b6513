//! The elastic net by cyclic coordinate descent on the Gram matrix, with scikit-learn's stopping rule.
//! Python gives the same matrix to scikit-learn's own loop, whose details change between versions.

/// Minimises `|y - Xw|² / 2 + l1 |w|₁ + l2 |w|² / 2`.
pub struct Descent<'a> {
    /// `XᵀX`, `Xᵀy` and `yᵀy`.
    pub gram: &'a [f64],
    pub correlations: &'a [f64],
    pub target_squares: f64,
    pub l1: f64,
    pub l2: f64,
    pub tol: f64,
    pub max_iter: usize,
}

pub struct DescentResult {
    pub coef: Vec<f64>,
    pub sweeps: usize,
    pub gap: f64,
    pub converged: bool,
}

impl Descent<'_> {
    /// Starts from zeros.
    pub fn run(&self) -> DescentResult {
        let (features, limit) = (self.correlations.len(), self.tol * self.target_squares);
        // `residuals` is `Xᵀ(y - Xw)`.
        let (mut coef, mut residuals) = (vec![0.0; features], self.correlations.to_vec());
        let (mut gap, mut sweeps) = (self.gap(&coef, &residuals), 0);
        while gap > limit && sweeps < self.max_iter {
            let (mut largest, mut largest_step) = (0.0_f64, 0.0_f64);
            let columns = self.gram.chunks_exact(features).enumerate();
            for (j, column) in columns.filter(|(j, column)| column[*j] > 0.0) {
                let rho = residuals[j] + coef[j] * column[j];
                let next = (rho - rho.clamp(-self.l1, self.l1)) / (column[j] + self.l2);
                let step = next - std::mem::replace(&mut coef[j], next);
                if step != 0.0 {
                    residuals
                        .iter_mut()
                        .zip(column)
                        .for_each(|(sum, product)| *sum -= step * product);
                }
                (largest, largest_step) = (largest.max(next.abs()), largest_step.max(step.abs()));
            }
            sweeps += 1;
            if largest == 0.0 || largest_step <= self.tol * largest || sweeps == self.max_iter {
                gap = self.gap(&coef, &residuals);
            }
        }
        DescentResult { coef, sweeps, gap, converged: gap <= limit }
    }

    /// The duality gap, at the multiple of the residual that is feasible for the dual.
    fn gap(&self, coef: &[f64], residuals: &[f64]) -> f64 {
        let dot = |other: &[f64]| coef.iter().zip(other).map(|(a, b)| a * b).sum::<f64>();
        let along_target = self.target_squares - dot(self.correlations);
        let squares = along_target - dot(residuals) + self.l2 * dot(coef);
        let slopes = residuals.iter().zip(coef).map(|(residual, w)| (residual - self.l2 * w).abs());
        let scale = (self.l1 / slopes.fold(0.0, f64::max)).min(1.0);
        let penalty = self.l1 * coef.iter().map(|w| w.abs()).sum::<f64>();
        (1.0 + scale * scale) * squares / 2.0 + penalty - scale * along_target
    }
}
