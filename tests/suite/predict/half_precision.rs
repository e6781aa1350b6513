//! Input built to break the bound of the tensor cores' screen, at shapes that use it.

use ferrolane::ndarray::{Array1, Array2, ArrayView2, Axis, concatenate, s};
use ferrolane::{Error, Float, KMeans, NotFinite};

use crate::support::routes::{Route, on_every_route};
use crate::support::{normal, reference};

on_every_route!(shapes_and_layouts, roundings_that_all_point_one_way, crowds, scales_and_offsets);

#[track_caller]
fn check<F: Float>(routes: &[Route], x: ArrayView2<F>, centers: &Array2<F>) {
    let squared =
        reference::squared_distances(&reference::widen(x), &reference::widen(centers.view()));
    let (expected, model) = (reference::labels(&squared), KMeans::from_centers(centers).unwrap());
    for route in routes {
        let labels = route.labels(&model, x).unwrap();
        let wrong = (0..x.nrows()).find(|&row| labels[row] != expected[row]);
        assert_eq!(
            wrong,
            None,
            "{}: {:?} by {:?}, k = {}",
            route.name,
            x.dim(),
            x.strides(),
            centers.nrows()
        );
    }
}

fn shapes_and_layouts(routes: &[Route]) {
    for (rows, d, k) in [
        (1, 16, 1024),
        (17, 12, 33),
        (63, 31, 128),
        (65, 32, 129),
        (700, 128, 300),
        (130, 132, 1100),
        (70, 1728, 40),
        (70, 601, 130),
    ] {
        let (x, centers) = (normal::<f32>(rows, d + 4, 0), normal::<f32>(k, d, 1));
        check(routes, x.slice(s![.., ..d]), &centers);
        check(routes, x.slice(s![..;-1, 1..=d]), &centers);
        check(routes, normal::<f32>(d, rows, 2).t(), &centers);
        check(routes, normal::<f64>(rows, d, 3).view(), &normal::<f64>(k, d, 4));
    }
}

/// Two centres, `+c` and `-c`, which need no shift or scale. Every element of the rows, or of the
/// centres, rounds by almost half a unit towards the wrong one, so the screen's error is near its bound.
fn roundings_that_all_point_one_way(routes: &[Route]) {
    let unit = 2_f32.powi(-11);
    for (d, in_rows) in
        [(16, true), (128, true), (1024, true), (16, false), (128, false), (1024, false)]
    {
        let sign = |j: usize| if j.is_multiple_of(2) { 1.0 } else { -1.0 };
        let centre = |j| if in_rows { 1.0 } else { 0.75 + sign(j) * 0.49 * unit };
        let centers = Array2::from_shape_fn((36, d), |(c, j)| sign(c / 2) * centre(j));
        // The first `tilt` elements lean towards `-c` by a whole unit, which rounding keeps.
        let x = Array2::from_shape_fn((200, d), |(row, j)| {
            let tilt = row * d / 300;
            sign(j) * 0.75 + if in_rows { 0.49 * unit } else { 0.0 }
                - if j < tilt { unit } else { 0.0 }
        });
        check(routes, x.view(), &centers);
    }
}

/// Many centres within the margin: next to each other, far apart in number, and for few rows or all.
fn crowds(routes: &[Route]) {
    for (copies, stride, near_rows) in
        [(2, 1, 300), (5, 8, 3), (5, 128, 3), (9, 3, 10), (200, 1, 1), (200, 3, 300)]
    {
        let (mut x, mut centers) = (normal::<f32>(300, 24, 0), normal::<f32>(700, 24, 1));
        let crowd = normal::<f32>(copies, 24, 2) * 1e-5 + centers.row(1);
        centers.slice_mut(s![1..1 + copies * stride;stride, ..]).assign(&crowd);
        x.slice_mut(s![..near_rows, ..])
            .assign(&(normal::<f32>(near_rows, 24, 3) * 0.1 + centers.row(1)));
        check(routes, x.view(), &centers);
    }
    let binary = |rows, seed| normal::<f32>(rows, 20, seed).mapv(|x| f32::from(x > 0.0));
    check(routes, binary(300, 0).view(), &binary(150, 1));
}

fn scales_and_offsets(routes: &[Route]) {
    let (x, centers) = (normal::<f32>(200, 20, 5), normal::<f32>(70, 20, 6));
    let uneven = Array1::from_shape_fn(20, |col| if col == 4 { 1e6 } else { 1.0 });
    for (factor, offset) in
        [(1e30, 0.0), (1e-30, 0.0), (1e-38, 0.0), (7e4, 0.0), (1.0, 1e4), (1e-3, 1e4)]
    {
        check(routes, (&x * factor + offset).view(), &(&centers * factor + offset));
    }
    for factor in [1e150, 1e-140] {
        check(
            routes,
            (reference::widen(x.view()) * factor).view(),
            &(reference::widen(centers.view()) * factor),
        );
    }
    for factor in [1e-25, 1e-5, 1e3, 3e4, 1e6] {
        check(routes, (&x * factor).view(), &centers);
    }
    check(routes, (&x * &uneven).view(), &(&centers * &uneven));
    for far in [1e3, 1e7, 1e25] {
        check(routes, x.view(), &concatenate![Axis(0), centers, Array2::from_elem((1, 20), far)]);
    }
    let model = KMeans::from_centers(&centers).unwrap();
    for (value, kind) in [(f32::NAN, NotFinite::Nan), (f32::NEG_INFINITY, NotFinite::Infinity)] {
        let mut spoilt = x.clone();
        spoilt[[199, 19]] = value;
        for route in routes {
            assert_eq!(
                route.labels(&model, spoilt.view()),
                Err(Error::NotFinite { what: "X", kind })
            );
        }
    }
}
