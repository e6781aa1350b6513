//! Input that gets an error, and input that only looks as if it should.

use ferrolane::ndarray::{Array1, Array2, ShapeBuilder, array};
use ferrolane::{Error, KMeans, LinearRegression, NotFinite};

use crate::support::normal;
use crate::support::routes::{Route, on_every_route};

on_every_route!(not_finite, overflow_is_no_error, wrong_shapes);

fn not_finite(routes: &[Route]) {
    let cases = [
        (f32::NAN, NotFinite::Nan),
        (f32::INFINITY, NotFinite::Infinity),
        (f32::NEG_INFINITY, NotFinite::Infinity),
    ];
    for (rows, k, by_column) in [
        (1, 1, false),
        (70_001, 1, false),
        (70_001, 3, true),
        (999, 1, true),
        (999, 20, false),
        (999, 130, false),
    ] {
        let mut vectors = normal::<f32>(k, 9, 0);
        vectors.column_mut(8).fill(0.0);
        let kmeans = KMeans::from_centers(&vectors).unwrap();
        let linear = LinearRegression::from_coefs(&vectors, &Array1::zeros(k)).unwrap();
        let mut x = Array2::<f32>::ones((rows, 9).set_f(by_column));
        for (value, kind) in cases {
            x[[rows - 1, 8]] = value;
            // NaN is named even when an infinity comes first.
            x[[0, 0]] = if value.is_nan() { f32::INFINITY } else { 1.0 };
            let expected = Some(Error::NotFinite { what: "X", kind });
            for route in routes {
                assert_eq!(route.linear(&linear, x.view()).err(), expected, "{}", route.name);
                assert_eq!(route.labels(&kmeans, x.view()).err(), expected, "{}", route.name);
                assert_eq!(route.transform(&kmeans, x.view()).err(), expected, "{}", route.name);
                assert_eq!(route.score(&kmeans, x.view(), None).err(), expected, "{}", route.name);
            }
        }
        for route in routes {
            let trusting =
                Route { name: String::new(), runtime: route.runtime.assuming_finite(), ..*route };
            assert!(trusting.linear(&linear, x.view()).unwrap()[[rows - 1, 0]].is_nan());
            assert_eq!(trusting.labels(&kmeans, x.view()).unwrap()[rows - 1], 0);
            assert!(route.labels(&kmeans, Array2::<f32>::ones((5, 9)).view()).is_ok());
        }
    }
}

fn overflow_is_no_error(routes: &[Route]) {
    for (targets, by_column) in [(1, false), (1, true), (3, false)] {
        let model = LinearRegression::from_coefs(
            &Array2::from_elem((targets, 4), 1e30_f32),
            &Array1::zeros(targets),
        )
        .unwrap();
        let x = Array2::from_shape_fn((100, 4).set_f(by_column), |(row, _)| {
            if row == 99 { -1e30_f32 } else { 1.0 }
        });
        for route in routes {
            let y = route.linear(&model, x.view()).unwrap();
            assert_eq!((y[[98, 0]], y[[99, 0]]), (4e30, f32::NEG_INFINITY));
        }
    }
    let model = KMeans::from_centers(&array![[1e200], [-1e200]]).unwrap();
    for route in routes {
        assert_eq!(
            route.labels(&model, array![[-1e200], [1e200], [0.0]].view()).unwrap(),
            array![1, 0, 0]
        );
    }
}

fn wrong_shapes(routes: &[Route]) {
    let model = KMeans::from_centers(&normal::<f32>(2, 4, 0)).unwrap();
    let ones = |rows, cols| Array2::<f32>::ones((rows, cols));
    for route in routes {
        assert_eq!(route.labels(&model, ones(0, 4).view()), Err(Error::NoRows));
        let message = route.labels(&model, ones(3, 5).view()).unwrap_err().to_string();
        assert_eq!(message, "X has 5 features, but the model was fitted with 4");
        assert_eq!(
            route.labels(&model, ones(3, 0).view()),
            Err(Error::FeatureMismatch { found: 0, expected: 4 })
        );
        let score = |weights: Array1<f64>| {
            route.score(&model, ones(2, 4).view(), Some(weights.view())).unwrap_err().to_string()
        };
        assert_eq!(score(array![1.0]), "there are 1 weights, but X has 2 rows");
        assert_eq!(score(array![1.0, f64::NAN]), "the array of weights contains NaN");
        assert_eq!(route.labels(&model, ones(3, 4).view()).unwrap().len(), 3);
    }
}

#[test]
fn senseless_models_are_refused() {
    let message = |centers: Array2<f32>| KMeans::from_centers(&centers).unwrap_err().to_string();
    assert!(message(Array2::zeros((0, 3))).contains("the centers are 0 x 3"));
    assert!(message(Array2::zeros((3, 0))).contains("the centers are 3 x 0"));
    assert_eq!(message(array![[1.0, f32::NAN]]), "the array of centers contains NaN");
    let too_many =
        KMeans::from_centers(array![[1.0_f32]].broadcast((1 << 40, 1)).unwrap()).unwrap_err();
    assert!(too_many.to_string().contains("from 1 to 16777216 centers"));
    assert!(LinearRegression::<f32>::from_coef(&Array1::zeros(0), 0.0).is_err());
    let mismatch = LinearRegression::from_coefs(&array![[1.0], [2.0]], &array![0.0]).unwrap_err();
    assert_eq!(mismatch.to_string(), "there are 1 intercepts, but coef has 2 target(s)");
}

#[test]
fn a_result_too_large_for_memory_is_an_error() {
    let (model, row) = (KMeans::from_centers(&normal::<f32>(64, 1, 0)).unwrap(), array![[1.0_f32]]);
    for rows in [1 << 45, 1 << 60] {
        assert_eq!(
            model.transform(row.broadcast((rows, 1)).unwrap()),
            Err(Error::OutOfHostMemory { rows, columns: 64 })
        );
    }
}
