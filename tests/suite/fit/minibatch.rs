//! Mini-batch k-means.

use approx::assert_abs_diff_eq;
use ferrolane::ndarray::{Array1, Array2, array, s};
use ferrolane::{Error, KMeans, MiniBatchKMeans, NotFinite};

use crate::support::routes::{self, Route, on_every_route};
use crate::support::{blobs, reference};

on_every_route!(every_route_ends_at_the_same_good_centres);

fn every_route_ends_at_the_same_good_centres(routes: &[Route]) {
    let x = blobs::<f64>(3000, 40, 8);
    let fit = |route: &Route| {
        let params = MiniBatchKMeans::<f64>::params(8).batch_size(200).seed(1).on(&route.runtime);
        route.call(x.view(), |x| params.fit(x, None), |x| params.fit_device(x, None)).unwrap()
    };
    let expected = fit(&routes::cpu()[0].with_threads(1));
    assert!((11..1500).contains(&expected.n_steps()), "it stops when it no longer improves");
    let score = expected.model().unwrap().score(&x, None).unwrap();
    let best = KMeans::<f64>::params(8).n_init(3).fit(&x, None).unwrap().inertia;
    assert!(-score < 1.02 * best, "{score} against {best}");
    for route in routes {
        let centres = fit(route).model().unwrap().centers();
        assert_eq!(centres, expected.model().unwrap().centers(), "{}", route.name);
    }
}

#[test]
fn each_centre_is_the_weighted_mean_of_all_the_rows_that_it_has_had() {
    let (x, params) = (blobs::<f64>(900, 4, 3), MiniBatchKMeans::<f64>::params(3));
    let weights = Array1::from_shape_fn(300, |row| 1.0 + (row % 3) as f64);
    let first = x.slice(s![..3, ..]).to_owned();
    let mut model = params.reassignment_ratio(0.0).partial_fit(&first, None).unwrap();
    let (mut sums, mut counts) = (model.model().unwrap().centers(), Array2::<f64>::ones((3, 1)));
    for batch in [0, 300, 600].map(|first| x.slice(s![first..first + 300, ..]).to_owned()) {
        let labels = reference::labels(&reference::squared_distances(&batch, &(&sums / &counts)));
        for ((row, label), weight) in batch.outer_iter().zip(labels).zip(&weights) {
            sums.row_mut(label as usize).scaled_add(*weight, &row);
            counts[[label as usize, 0]] += weight;
        }
        model.partial_fit(&batch, Some(weights.view())).unwrap();
        assert_abs_diff_eq!(model.model().unwrap().centers(), &sums / &counts, epsilon = 1e-12);
    }
    assert_eq!(model.n_steps(), 4);
}

#[test]
fn a_centre_that_gets_no_rows_moves_to_one() {
    let first = array![[0.0], [1e6]];
    let mut model = MiniBatchKMeans::<f64>::params(2).partial_fit(&first, None).unwrap();
    model.partial_fit(&blobs::<f64>(500, 1, 2), None).unwrap();
    assert!(model.model().unwrap().centers().iter().all(|centre| centre.abs() < 20.0));
}

#[test]
fn bad_input_is_refused_and_leaves_the_model_as_it_was() {
    let (x, params) = (blobs::<f32>(50, 2, 2), MiniBatchKMeans::<f32>::params);
    let mut model = params(2).partial_fit(&x, None).unwrap();
    let before = model.model().unwrap().centers();
    let nan = Error::NotFinite { what: "X", kind: NotFinite::Nan };
    assert_eq!(model.partial_fit(&array![[0.0, f32::NAN]], None).unwrap_err(), nan);
    assert_eq!(params(2).fit(&(&x * f32::NAN), None).unwrap_err(), nan);
    assert_eq!(
        model.partial_fit(&array![[0.0_f32]], None).unwrap_err(),
        Error::FeatureMismatch { found: 1, expected: 2 }
    );
    assert!(model.partial_fit(&x, Some((-Array1::<f64>::ones(50)).view())).is_err());
    assert_eq!(model.partial_fit(x.slice(s![..0, ..]), None).unwrap_err(), Error::NoRows);
    assert_eq!((model.model().unwrap().centers(), model.n_steps()), (before, 1));
    for senseless in [params(0), params(51), params(2).batch_size(0), params(2).max_iter(0)] {
        assert!(matches!(senseless.fit(&x, None), Err(Error::Invalid(_))));
    }
}
