//! Linear predict for sparse rows, in `f64`.

use crate::cpu::sparse::ByFeature;
use crate::{CsrRows, Form, NoMemory, Simd, SparseOp};

/// The model in the form that sparse rows read.
#[derive(Debug)]
pub(super) struct SparsePredict {
    coef: ByFeature,
    intercept: Vec<f64>,
}

impl SparsePredict {
    pub fn new(model: &super::Linear) -> Result<Self, NoMemory> {
        let (features, intercept) = (model.features(), NoMemory::copied(&model.intercept)?);
        let element = |feature, target: usize| model.coef[target * features + feature];
        Ok(Self { coef: ByFeature::from_fn(features, intercept.len(), element)?, intercept })
    }
}

impl SparseOp for SparsePredict {
    fn features(&self) -> usize {
        self.coef.features()
    }

    fn outputs(&self) -> usize {
        self.coef.outputs()
    }

    fn multiply_adds(&self) -> usize {
        self.outputs()
    }

    fn form(&self) -> Form {
        Form::AsStored
    }

    fn run(&self, simd: Simd, x: &CsrRows<'_>, out: &mut [f64]) -> Result<(), NoMemory> {
        self.coef.multiply(simd, x, out);
        // One target gets a flat loop, which the compiler vectorises across the rows.
        if let [intercept] = self.intercept[..] {
            out.iter_mut().for_each(|sum| *sum += intercept);
            return Ok(());
        }
        for row in out.chunks_exact_mut(self.outputs()) {
            row.iter_mut().zip(&self.intercept).for_each(|(sum, intercept)| *sum += intercept);
        }
        Ok(())
    }
}
