//! k-means++ over rows that stay on the GPU. The host only queues the steps.

use ferrolane_alloc::{DeviceBuffer, DevicePtr};
use ferrolane_kernels::ops::kmeans::seeding::Frame;
use ferrolane_kernels::ops::kmeans::seeding::gpu::{GpuSketch, MAX_TRIALS, Run};

use super::seeding::PlusPlus;
use crate::error::{Error, Result};
use crate::exec::gpu::{GpuSession, ResidentMatrix};

/// The host waits for the GPU after steps over this many values in all, and after this many steps,
/// so that it can report progress and be stopped.
const BETWEEN_WAITS: (usize, usize) = (1 << 33, 64);

/// A sketch of the rows, and the memory that it is in.
pub struct Sketch(GpuSketch, #[allow(dead_code)] DeviceBuffer<u8>);

/// The rows that `run` chooses. `weights` has an `f64` for each row, or is 0. The first run of a fit
/// leaves a `sketch` for the others, if there is room for one.
pub fn plus_plus(
    session: &GpuSession<'_>,
    (x, weights): (ResidentMatrix<'_>, DevicePtr),
    sketch: &mut Option<Sketch>,
    run: &PlusPlus<'_>,
) -> Result<Vec<usize>> {
    let PlusPlus { first: first_row, clusters, trials, .. } = *run;
    if trials > MAX_TRIALS {
        let problem =
            format!("there are {trials} local trials, but a GPU takes at most {MAX_TRIALS}");
        return Err(Error::Invalid(problem));
    }
    let uniform = session.copy_of(Some(run.uniform))?;
    let mut steps = Run {
        x: x.matrix,
        clusters,
        trials,
        first_row,
        weights,
        uniform: uniform.ptr(),
        sketch: None,
    };
    let (scratch, record) =
        (session.buffer::<u8>(steps.scratch_bytes())?, session.buffer(steps.record_len())?);
    if let (None, Some(frame)) = (&sketch, run.frame(x.precision())) {
        *sketch = match make_sketch(session, x, &frame) {
            Err(Error::Gpu(error)) if error.is_out_of_memory() => None,
            made => Some(made?),
        };
    }
    steps.sketch = sketch.as_ref().map(|sketch| sketch.0);

    let at_once = (BETWEEN_WAITS.0 / (x.matrix.rows * x.matrix.cols)).clamp(1, BETWEEN_WAITS.1);
    for first in (0..clusters).step_by(at_once) {
        let centres = first..clusters.min(first + at_once);
        // SAFETY: the buffers have the sizes that `steps` names, and are freed on this stream.
        unsafe { steps.queue(centres.clone(), scratch.ptr(), record.ptr(), &session.stream) }?;
        session.stream.synchronize()?;
        (run.on_seed)(centres.end)?;
    }
    Ok(steps.seeds(&record.to_vec()?))
}

fn make_sketch(session: &GpuSession<'_>, x: ResidentMatrix<'_>, frame: &Frame) -> Result<Sketch> {
    assert_eq!(frame.mean.len(), x.matrix.cols);
    let (memory, mean) =
        (session.buffer(GpuSketch::bytes(&x.matrix))?, session.copy_of(Some(&frame.mean))?);
    let sketch = GpuSketch { memory: memory.ptr(), scale: frame.scale };
    // SAFETY: both buffers have these sizes, and are freed on this stream.
    unsafe { sketch.fill(x.matrix, mean.ptr(), &session.stream) }?;
    Ok(Sketch(sketch, memory))
}
