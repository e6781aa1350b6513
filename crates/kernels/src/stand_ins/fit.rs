//! Stand-ins for the kernels of a fit.

use std::ops::Range;

use bytemuck::pod_read_unaligned;
use ferrolane_driver::DevicePtr;
use ferrolane_driver::sim::{Effect, Simulator};

use crate::cpu::simd::Real;
use crate::cuda::{Matrix, Total};
use crate::ops::kmeans::gpu_pass::Sums;
use crate::ops::least_squares::gpu::{Gram, GramKernel, SIDE};

pub fn register(simulator: &Simulator) {
    simulator.register_kernel(c"gram_f32", |params| gram::<f32>(pod_read_unaligned(params)));
    simulator.register_kernel(c"gram_f64", |params| gram::<f64>(pod_read_unaligned(params)));
    simulator.register_kernel(c"sums_f32", |params| sums::<f32>(pod_read_unaligned(params)));
    simulator.register_kernel(c"sums_f64", |params| sums::<f64>(pod_read_unaligned(params)));
    simulator.register_kernel(c"sort_labels_f32", |params| sort_labels(pod_read_unaligned(params)));
    simulator.register_kernel(c"total_f64", |params| total(pod_read_unaligned(params)));
}

/// An array of a launch, which is absent if its address is 0.
#[derive(Clone, Copy)]
pub struct Array<T>(DevicePtr, usize, std::marker::PhantomData<T>);

pub fn array<T>(ptr: DevicePtr, len: i64) -> Array<T> {
    Array(ptr, len as usize, std::marker::PhantomData)
}

impl<T: Copy> Array<T> {
    pub fn span(self) -> Option<Range<DevicePtr>> {
        (self.0 != 0).then(|| self.0..self.0 + (self.1 * size_of::<T>()) as u64)
    }

    pub fn get(self, index: i64) -> Option<T> {
        assert!((index as usize) < self.1);
        // SAFETY: the simulator has checked the span, and its addresses are host addresses.
        (self.0 != 0).then(|| unsafe { (self.0 as *const T).add(index as usize).read() })
    }

    pub fn set(self, index: i64, value: T) {
        assert!((index as usize) < self.1);
        // SAFETY: as for `get`.
        unsafe { (self.0 as *mut T).add(index as usize).write(value) }
    }
}

impl Array<f64> {
    pub fn at(self, index: i64) -> f64 {
        self.get(index).unwrap_or(f64::NAN)
    }

    pub fn add(self, index: i64, value: f64) {
        self.set(index, self.at(index) + value);
    }
}

pub fn element<T: Real>(x: &Matrix, row: i64, col: i64) -> f64 {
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

/// The stand-in for the sums reads no sorted label, so this only touches the memory.
fn sort_labels(p: Sums) -> Effect {
    let sorted = array::<f64>(p.sorted, p.scratch() as i64 - p.parts * p.results() as i64);
    effect(&[array::<i32>(p.labels, p.x.rows).span()], sorted, || ())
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
                let part = row % p.parts * len;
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

fn total(p: Total) -> Effect {
    let (sums, out) = (array(p.sums, p.parts * p.len), array(p.out, p.len));
    effect(&[sums.span()], out, move || {
        for index in 0..p.len {
            out.set(index, (0..p.parts).map(|part| sums.at(part * p.len + index)).sum());
        }
    })
}
