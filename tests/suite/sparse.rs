//! Sparse input on every instruction set, against plain `f64` loops over its dense copy.

use approx::assert_relative_eq;
use ferrolane::ndarray::{Array1, Array2, Axis, array};
use ferrolane::{
    CsrView, Error, KMeans, LinearRegression, MaxAbsScaler, MinMaxScaler, MiniBatchKMeans, Norm,
    Normalizer, NotFinite, Reason, StandardScaler, TruncatedSvd,
};
use proptest::collection::vec;
use proptest::prelude::*;

use crate::support::sparse::Sparse;
use crate::support::{normal, reference, routes, seeded_runner};

#[test]
fn predictions_labels_and_distances_are_those_of_the_dense_copy() {
    let x = Sparse::new(3000, 37);
    for route in routes::cpu() {
        for outputs in [1, 2, 5, 8, 13, 24, 33, 70] {
            let (model, bias) = (normal::<f64>(outputs, 37, 2), Array1::from_elem(outputs, 0.5));
            let linear = LinearRegression::from_coefs(&model, &bias).unwrap().on(&route.runtime);
            let expected = reference::products(&x.dense, &model).0 + 0.5;
            assert_relative_eq!(
                linear.predict_sparse(&x.view()).unwrap(),
                expected,
                epsilon = 1e-13
            );
            assert_eq!(ferrolane::last_call().unwrap().reason, Reason::SparseInput);

            let kmeans = KMeans::from_centers(&model).unwrap().on(&route.runtime);
            let squares = reference::squared_distances(&x.dense, &model);
            assert_eq!(kmeans.predict_sparse(&x.view()).unwrap(), reference::labels(&squares));
            let distances = kmeans.transform_sparse(&x.view()).unwrap();
            assert_relative_eq!(distances, squares.sqrt(), max_relative = 1e-11);
            let least = squares.fold_axis(Axis(1), f64::INFINITY, |a, b| a.min(*b)).sum();
            let score = kmeans.score_sparse(&x.view(), None).unwrap();
            assert_relative_eq!(score, -least, max_relative = 1e-12);
        }
    }
}

#[test]
fn one_target_is_predicted_for_rows_of_every_length() {
    // Row `i` has `i` ones, and each coefficient is another power of two, so every sum is exact.
    let x = Sparse::of(Array2::from_shape_fn((10, 9), |(row, column)| f64::from(column < row)));
    let coef = Array2::from_shape_fn((1, 9), |(_, column)| f64::from(1 << column));
    let expected = Array2::from_shape_fn((10, 1), |(row, _)| f64::from((1 << row) - 1) + 0.5);
    for route in routes::cpu() {
        let linear = LinearRegression::from_coefs(&coef, &array![0.5]).unwrap().on(&route.runtime);
        assert_eq!(linear.predict_sparse(&x.view()).unwrap(), expected);
    }
}

#[test]
fn a_linear_fit_recovers_the_coefficients_directly_and_by_iterating() {
    for (rows, cols) in [(4000, 12), (2500, 900)] {
        let (x, coef) = (Sparse::new(rows, cols), normal::<f64>(1, cols, 3));
        let y = reference::products(&x.dense, &coef).0.remove_axis(Axis(1)) + 7.0;
        let params = LinearRegression::<f64>::params().tol(1e-13);
        let model = params.fit_sparse(&x.view(), &y, None).unwrap().model;
        assert_relative_eq!(model.coef(), coef.row(0), epsilon = 1e-9);
        assert_relative_eq!(model.intercept(), 7.0, epsilon = 1e-9);
    }
}

#[test]
fn components_are_singular_vectors() {
    for (rows, cols) in [(600, 14), (14, 600)] {
        let x = Sparse::new(rows, cols);
        let svd = TruncatedSvd::<f64>::params(4).fit_sparse(&x.view()).unwrap();
        let coordinates = svd.transform_sparse(&x.view()).unwrap();
        assert_relative_eq!(svd.transform(&x.dense).unwrap(), coordinates, epsilon = 1e-12);
        let squares = svd.singular_values().pow2().insert_axis(Axis(1));
        let back = coordinates.t().dot(&x.dense);
        assert_relative_eq!(back, svd.components() * squares, epsilon = 1e-9);
        let ratios = coordinates.var_axis(Axis(0), 0.0) / x.dense.var_axis(Axis(0), 0.0).sum();
        assert_relative_eq!(svd.explained_variance_ratio(), ratios, epsilon = 1e-12);
    }
}

#[test]
fn a_dense_decomposition_is_that_of_the_sparse_copy() {
    let x = Sparse::of(Sparse::new(600, 14).dense.abs());
    let params = TruncatedSvd::<f64>::params(4);
    let (dense, sparse) = (params.fit(&x.dense).unwrap(), params.fit_sparse(&x.view()).unwrap());
    assert_relative_eq!(dense.components(), sparse.components(), epsilon = 1e-10);
    assert_relative_eq!(dense.singular_values(), sparse.singular_values(), max_relative = 1e-12);
    let ratios = [dense, sparse].map(|svd| svd.explained_variance_ratio());
    assert_relative_eq!(ratios[0], ratios[1], epsilon = 1e-12);
}

#[test]
fn scalers_that_only_multiply_give_the_entries_of_the_dense_result() {
    let x = Sparse::new(300, 9);
    let assert_entries = |found: Vec<f64>, dense: Array2<f64>| {
        assert_relative_eq!(found[..], Sparse::of(dense).data[..], max_relative = 1e-13);
    };
    let mut standard = StandardScaler::params().with_mean(false).fit_sparse(&x.view()).unwrap();
    standard.partial_fit_sparse(&x.view()).unwrap();
    let deviations = x.dense.std_axis(Axis(0), 0.0);
    assert_entries(standard.transform_sparse(&x.view()).unwrap(), &x.dense / &deviations);
    assert_entries(standard.inverse_transform_sparse(&x.view()).unwrap(), &x.dense * &deviations);
    let max_abs = MaxAbsScaler::params().fit_sparse(&x.view()).unwrap();
    let largest = x.dense.fold_axis(Axis(0), 0.0, |most: &f64, x| most.max(x.abs()));
    assert_entries(max_abs.transform_sparse(&x.view()).unwrap(), &x.dense / &largest);
    let sums = x.dense.abs().sum_axis(Axis(1)).mapv(|sum| sum.max(1.0)).insert_axis(Axis(1));
    assert_entries(
        Normalizer::new(Norm::L1).transform_sparse(&x.view()).unwrap(),
        &x.dense / &sums,
    );

    let refusals = [
        StandardScaler::params().fit_sparse(&x.view()).err(),
        MinMaxScaler::params().fit_sparse(&x.view()).err(),
        StandardScaler::params().fit(&x.dense).unwrap().transform_sparse(&x.view()).err(),
    ];
    assert!(
        refusals.iter().all(|error| error.as_ref().unwrap().to_string().contains("needs dense"))
    );
}

#[test]
fn mini_batches_take_the_steps_that_they_take_on_the_dense_copy() {
    let (x, params) = (Sparse::new(900, 40), MiniBatchKMeans::<f64>::params(6).batch_size(100));
    let params = params.reassignment_ratio(0.5).max_iter(3);
    let whole = (params.fit(&x.dense, None), params.fit_sparse(&x.view(), None));
    let first = (params.partial_fit(&x.dense, None), params.partial_fit_sparse(&x.view(), None));
    for (dense, sparse) in [whole, first] {
        let (mut dense, mut sparse) = (dense.unwrap(), sparse.unwrap());
        dense.partial_fit(&x.dense, None).unwrap();
        sparse.partial_fit_sparse(&x.view(), None).unwrap();
        assert_eq!(dense.n_steps(), sparse.n_steps());
        let centers = [dense, sparse].map(|fit| fit.model().unwrap().centers());
        assert_relative_eq!(centers[0], centers[1], epsilon = 1e-13);
    }
}

#[test]
fn a_refused_mini_batch_changes_nothing() {
    let x = Sparse::new(90, 2);
    let mut fit = MiniBatchKMeans::<f32>::params(2).fit_sparse(&x.view(), None).unwrap();
    let before = (fit.n_steps(), fit.model().unwrap().centers());
    let too_large = CsrView::<f64>::new((1, 2), &[0, 1], &[1], &[1e100]).unwrap();
    let infinite = Error::NotFinite { what: "X", kind: NotFinite::Infinity };
    assert_eq!(fit.partial_fit_sparse(&too_large, None), Err(infinite));
    let empty = CsrView::<f64>::new((0, 2), &[0], &[0; 0], &[]).unwrap();
    assert_eq!(fit.partial_fit_sparse(&empty, None), Err(Error::NoRows));
    assert_eq!((fit.n_steps(), fit.model().unwrap().centers()), before);
}

#[test]
fn a_row_of_no_weight_adds_nothing_to_the_score_even_if_its_distance_overflows() {
    let model = KMeans::from_centers(&array![[0.0_f64]]).unwrap();
    let x = CsrView::<f64>::new((2, 1), &[0, 1, 2], &[0, 0], &[1e200, 1.0]).unwrap();
    assert_eq!(model.score_sparse(&x, Some(array![0.0, 1.0].view())), Ok(-1.0));
}

#[test]
fn wide_centres_have_the_same_bits_on_any_number_of_threads() {
    let x = Sparse::new(60, 20_000);
    let fit = |threads| {
        let runtime = routes::cpu()[0].runtime.clone().with_threads(threads);
        KMeans::<f64>::params(10).max_iter(3).on(&runtime).fit_sparse(&x.view(), None).unwrap()
    };
    let (alone, shared) = (fit(1), fit(3));
    assert_eq!(alone.model.centers(), shared.model.centers());
    let squares = reference::squared_distances(&x.dense, &shared.model.centers());
    assert_eq!(shared.labels, reference::labels(&squares));
}

#[test]
fn bad_input_is_refused() {
    let model = KMeans::from_centers(&array![[0.0_f32, 1.0]]).unwrap();
    let view = |cols, data| CsrView::<f32>::new((1, cols), &[0, 1], &[1], data).unwrap();
    let not_finite = Error::NotFinite { what: "X", kind: NotFinite::Nan };
    assert_eq!(model.predict_sparse(&view(2, &[f32::NAN])), Err(not_finite));
    let mismatch = Error::FeatureMismatch { found: 3, expected: 2 };
    assert_eq!(model.predict_sparse(&view(3, &[1.0])), Err(mismatch));
    let too_many = TruncatedSvd::<f32>::params(2).fit_sparse(&view(2, &[1.0])).unwrap_err();
    assert!(too_many.to_string().contains("must be from 1 to 1"));
}

#[test]
fn any_arrays_are_read_as_they_stand_or_refused() {
    let index = || prop_oneof![20 => 0_i64..4, 1 => -2_i64..9, 1 => any::<i64>()];
    let arrays = (vec(index(), 2), vec(index(), 3));
    let model = LinearRegression::from_coef(&array![1.0, 10.0, 100.0, 1000.0], 0.0).unwrap();
    let outcome = seeded_runner(2000).run(&arrays, |(ends, indices)| {
        let (indptr, data) = ([0, ends[0], ends[1]], [1.0, 2.0, 4.0]);
        let found = CsrView::new((2, 4), &indptr, &indices, &data)
            .and_then(|x| model.predict_sparse(&x).map(|y| y.to_vec()));
        let term = |at: i64| {
            let column = *indices.get(usize::try_from(at).ok()?)?;
            (0..4).contains(&column).then(|| data[at as usize] * 10_f64.powi(column as i32))
        };
        let row =
            |ends: &[i64]| (ends[0] <= ends[1]).then(|| (ends[0]..ends[1]).map(term).sum())?;
        prop_assert_eq!(found.ok(), indptr.windows(2).map(row).collect::<Option<Vec<f64>>>());
        Ok(())
    });
    outcome.unwrap();
}
