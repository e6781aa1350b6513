//! Stand-ins for the kernels of a fit.

use std::ops::Range;

use bytemuck::pod_read_unaligned;
use ferrolane_driver::DevicePtr;
use ferrolane_driver::sim::{Effect, Simulator};

use crate::cpu::simd::Real;
use crate::cuda::{Matrix, Total};
use crate::ops::kmeans::gpu_pass::{BLOCK_ROWS, Potential, Sums};
use crate::ops::least_squares::gpu::{Gram, GramKernel, SIDE};

pub fn register(simulator: &Simulator) {
    simulator.register_kernel(c"gram_f32", |params| gram::<f32>(pod_read_unaligned(params)));
    simulator.register_kernel(c"gram_f64", |params| gram::<f64>(pod_read_unaligned(params)));
    simulator.register_kernel(c"sums_f32", |params| sums::<f32>(pod_read_unaligned(params)));
    simulator.register_kernel(c"sums_f64", |params| sums::<f64>(pod_read_unaligned(params)));
    simulator.register_kernel(c"potential_f32", |p| potential::<f32>(pod_read_unaligned(p)));
    simulator.register_kernel(c"potential_f64", |p| potential::<f64>(pod_read_unaligned(p)));
    simulator.register_kernel(c"total_f64", |params| total(pod_read_unaligned(params)));
}

/// An array of a launch, which is absent if its address is 0.
#[derive(Clone, Copy)]
struct Array<T>(DevicePtr, usize, std::marker::PhantomData<T>);

fn array<T>(ptr: DevicePtr, len: i64) -> Array<T> {
    Array(ptr, len as usize, std::marker::PhantomData)
}

impl<T: Copy> Array<T> {
    fn span(self) -> Option<Range<DevicePtr>> {
        (self.0 != 0).then(|| self.0..self.0 + (self.1 * size_of::<T>()) as u64)
    }

    fn get(self, index: i64) -> Option<T> {
        assert!((index as usize) < self.1);
        // SAFETY: the simulator has checked the span, and its addresses are host addresses.
        (self.0 != 0).then(|| unsafe { (self.0 as *const T).add(index as usize).read() })
    }

    fn set(self, index: i64, value: T) {
        assert!((index as usize) < self.1);
        // SAFETY: as for `get`.
        unsafe { (self.0 as *mut T).add(index as usize).write(value) }
    }
}

impl Array<f64> {
    fn at(self, index: i64) -> f64 {
        self.get(index).unwrap_or(f64::NAN)
    }

    fn add(self, index: i64, value: f64) {
        self.set(index, self.at(index) + value);
    }
}

fn element<T: Real>(x: &Matrix, row: i64, col: i64) -> f64 {
    let offset = (row * x.row_stride + col * x.col_stride) as isize;
    // SAFETY: as for `Array::get`.
    unsafe { (x.at as *const T).offset(offset).read() }.into()
}

fn effect(
    reads: &[Option<Range<DevicePtr>>],
    out: Array<f64>,
    run: impl FnOnce() + Send + 'static,
) -> Effect {
    let reads = reads.iter().flatten().cloned().collect();
    Effect { reads, writes: out.span().into_iter().collect(), run: Box::new(run) }
}

fn gram<T: Real>(p: Gram) -> Effect {
    let (x, columns, per_part) = (p.x, 1 + p.x.cols + p.targets, p.squares * (SIDE * SIDE) as i64);
    let (y, weights, shift) =
        (array(p.y, x.rows * p.targets), array(p.weights, x.rows), array(p.shift, columns));
    let squares = GramKernel::of_one_part(x.cols as usize, p.targets as usize);
    let out = array(p.sums, ((x.rows - 1) / p.part_rows + 1) * per_part);
    effect(&[x.of::<T>().span(), y.span(), weights.span(), shift.span()], out, move || {
        for row in 0..x.rows {
            let features = (0..x.cols).map(|j| element::<T>(&x, row, j));
            let values = features.chain((0..p.targets).map(|t| y.at(row * p.targets + t)));
            let values = std::iter::once(1.0).chain(values).zip(0..);
            let values: Vec<_> = values.map(|(value, j)| value - shift.at(j)).collect();
            let (weight, first): (f64, _) =
                (weights.get(row).unwrap_or(1.0), row / p.part_rows * per_part);
            for (i, left) in values.iter().enumerate() {
                for (j, right) in values[..=i.min(x.cols as usize)].iter().enumerate() {
                    out.add(first + squares.position(i, j) as i64, weight * left * right);
                }
            }
        }
    })
}

fn sums<T: Real>(p: Sums) -> Effect {
    let (x, len) = (p.x, p.results() as i64);
    let (labels, previous) = (array::<i32>(p.labels, x.rows), array::<i32>(p.previous, x.rows));
    let (weights, origin) = (array(p.weights, x.rows), array(p.origin, x.cols));
    let (out, x_span) = (array(p.out, p.parts * len), x.of::<T>().span());
    effect(
        &[x_span, labels.span(), previous.span(), weights.span(), origin.span()],
        out,
        move || {
            (0..p.parts * len).for_each(|index| out.set(index, 0.0));
            for row in 0..x.rows {
                let (label, weight) =
                    (labels.get(row).unwrap_or(0), weights.get(row).unwrap_or(1.0));
                let part = row / p.part_rows * len;
                let first = part + i64::from(label) * (x.cols + 1);
                for j in 0..x.cols {
                    let offset = element::<T>(&x, row, j) - origin.at(j);
                    out.add(first + j, offset * weight);
                }
                out.add(first + x.cols, weight);
                out.add(part + len - 1, previous.get(row).is_some_and(|old| old != label).into());
            }
        },
    )
}

fn potential<T: Real + 'static>(p: Potential) -> Effect {
    let distances = array::<T>(p.distances, p.rows * p.candidates);
    let (known, weights) = (array::<f64>(p.known, p.rows), array::<f64>(p.weights, p.rows));
    let totals = ((p.rows - 1) / BLOCK_ROWS as i64 + 1) * p.candidates;
    let out = array(p.out, if p.keep < 0 { totals } else { p.rows });
    let closest = move |row, candidate| {
        let distance: f64 = distances.get(row * p.candidates + candidate).map_or(0.0, T::into);
        distance.powi(2).min(known.get(row).unwrap_or(f64::INFINITY))
    };
    effect(&[distances.span(), known.span(), weights.span()], out, move || {
        if p.keep >= 0 {
            return (0..p.rows).for_each(|row| out.set(row, closest(row, p.keep)));
        }
        (0..totals).for_each(|index| out.set(index, 0.0));
        for (row, c) in (0..p.rows).flat_map(|row| (0..p.candidates).map(move |c| (row, c))) {
            let share = weights.get(row).unwrap_or(1.0) * closest(row, c);
            out.add(row / BLOCK_ROWS as i64 * p.candidates + c, share);
        }
    })
}

fn total(p: Total) -> Effect {
    let (sums, out) = (array(p.sums, p.parts * p.len), array(p.out, p.len));
    effect(&[sums.span()], out, move || {
        for index in 0..p.len {
            out.set(index, (0..p.parts).map(|part| sums.at(part * p.len + index)).sum());
        }
    })
}
