//! Stand-ins that run an op's or a reduction's own CPU code.

use bytemuck::{cast_slice, pod_read_unaligned};
use ferrolane_driver::sim::{Effect, Simulator};

use super::{on_host, report};
use crate::cuda::{DeviceMatrix, Launch, NON_FINITE_BYTES, Pair};
use crate::op::launching::with_current;
use crate::ops::scaling::gpu::{Columns, EXTREMES, MOMENTS};
use crate::ops::scaling::{ColumnExtremes, ColumnMoments};
use crate::{DType, Output, Reduction, RowOp, Simd};

pub fn register(simulator: &Simulator) {
    simulator.register_default_kernel(|_| {
        with_current(row_op).expect("a kernel that is no row op's needs a stand-in of its own")
    });
    let reductions: [(&Pair, &'static dyn Reduction); 2] =
        [(&MOMENTS, &ColumnMoments), (&EXTREMES, &ColumnExtremes)];
    for (kernels, reduction) in reductions {
        for (kernel, dtype) in kernels.iter().zip([DType::F32, DType::F64]) {
            simulator.register_kernel(kernel.name, move |params| {
                columns(reduction, dtype, pod_read_unaligned(params))
            });
        }
    }
}

/// The op may be gone by the time that its stream runs, so this computes at once. That is right
/// unless a test has stalled the work that makes the input.
fn row_op(op: &dyn RowOp, launch: &Launch<'_>) -> Effect {
    let Launch { x, tables, out, found, .. } = *launch;
    let bytes = x.rows * op.output_bytes();
    let mut words = vec![0_u64; bytes.div_ceil(size_of::<u64>())];
    op.prepare_for_cpu().expect("tests have enough memory");
    let results = Output::new(&mut bytemuck::cast_slice_mut::<_, u8>(&mut words)[..bytes]);
    // SAFETY: the launcher's promise, and the simulator's addresses are host addresses.
    let non_finite = op.run(Simd::available()[0], &unsafe { on_host(&x) }, results);
    let tables = tables.into_iter().filter(|&table| table != 0).map(|table| table..table + 1);
    Effect {
        reads: tables.chain(x.span()).collect(),
        writes: vec![out..out + bytes as u64, found..found + NON_FINITE_BYTES as u64],
        // SAFETY: the simulator checks these ranges.
        run: Box::new(move || unsafe {
            (out as *mut u8).copy_from(cast_slice::<_, u8>(&words).as_ptr(), bytes);
            report(non_finite, found);
        }),
    }
}

fn columns(reduction: &'static dyn Reduction, dtype: DType, p: Columns) -> Effect {
    let (x, height) = (DeviceMatrix { dtype, ..p.x.of::<f32>() }, p.part_rows as usize);
    let state_len = x.cols * reduction.state_width(x.cols);
    let len = x.rows.div_ceil(height) * state_len;
    let weights = (p.weights != 0).then_some(p.weights..p.weights + 8 * x.rows as u64);
    let states = p.states..p.states + 8 * len as u64;
    Effect {
        reads: weights.into_iter().chain(x.span()).collect(),
        writes: vec![states],
        // SAFETY: the simulator checks these ranges, and its addresses are host addresses.
        run: Box::new(move || unsafe {
            let states = std::slice::from_raw_parts_mut(p.states as *mut f64, len);
            for (state, first) in states.chunks_mut(state_len).zip((0..).step_by(height)) {
                let rows = on_host(&x.slice(first..x.rows.min(first + height)));
                let weights = (p.weights != 0).then(|| {
                    std::slice::from_raw_parts((p.weights as *const f64).add(first), rows.rows())
                });
                let outcome = reduction.update(Simd::available()[0], state, &rows, weights);
                outcome.expect("tests have enough memory");
            }
        }),
    }
}
