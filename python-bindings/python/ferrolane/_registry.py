"""What is accelerated: a row for each of scikit-learn's classes and functions.

The rows say what `install()` patches, which classes Ferrolane exports, and what `info()` lists.
This module imports nothing, since FERROLANE_ENABLED loads it in every process.
"""


class Method:
    """A native method."""

    def __init__(self, native: str, *bypasses: str, stage: str | None = None) -> None:
        self.module, self.function = native.split(".")
        """Where it is in `_estimators`."""
        self.bypasses = bypasses
        """The private methods that scikit-learn's version would have called."""
        self.stage = stage
        """The function beside it that lets a pipeline fuse it."""


class ForDeviceArrays(Method):
    """A method that takes only arrays on a GPU, and is also given scikit-learn's version.

    With other input scikit-learn's is as fast, and is called as if there were no proxy.
    """


class WithStock(Method):
    """A method that leaves some of its work to scikit-learn's version, which it is given."""


class InPython(Method):
    """A method on tables, which makes no native call of its own."""


class Conditional(Method):
    """A method that only some instances have. It is given the stock one, and records itself."""


class Estimator:
    """A class, and those of its methods that are native."""

    def __init__(self, path: str, methods: dict[str, Method], *, is_exported: bool = False) -> None:
        self.package, _, self.name = f"sklearn.{path}".rpartition(".")
        self.methods = methods
        self.is_exported = is_exported
        """Whether `ferrolane` has a subclass of the same name."""


class Function:
    """A public function that has a native version."""

    def __init__(self, path: str, native: str, *, is_inner: bool = False) -> None:
        self.package, _, self.name = f"sklearn.{path}".rpartition(".")
        self.module, self.function = native.split(".")
        """Where the native version is in `_estimators`."""
        self.is_inner = is_inner
        """Whether it goes beneath scikit-learn's check of the parameters, which all calls pass."""


_LINEAR = {
    "predict": Method("linear.predict", "_decision_function", stage="predict_stage"),
    "score": ForDeviceArrays("linear.score_on_gpu"),
}
_LEAST_SQUARES = {"fit": Method("linear_fit.least_squares", "_set_intercept"), **_LINEAR}
_RIDGE = {"fit": Method("linear_fit.ridge", "_set_intercept"), **_LINEAR}
_RIDGE_CV = {"fit": Method("ridge_cv.fit"), **_LINEAR}
_ELASTIC_NET = {"fit": Method("elastic_net.fit", "_set_intercept"), **_LINEAR}
_DESCENT_CV = {"fit": Method("elastic_net_cv.fit", "_get_estimator", "_is_multitask"), **_LINEAR}
_BAYESIAN = {
    **_LINEAR,
    "predict": Method("linear.predict_mean", "_decision_function", stage="predict_stage"),
}
_SCORES = {
    "decision_function": Method("classifiers.decision_function", stage="decision_function_stage"),
    "predict": Method("classifiers.predict", "decision_function", stage="predict_stage"),
}
_LINEAR_CLASSIFIER = {**_SCORES, "score": ForDeviceArrays("linear.score_on_gpu")}
_PROBABILITIES = {
    "predict_proba": Method(
        "classifiers.predict_proba",
        "decision_function",
        "_predict_proba_lr",
        stage="predict_proba_stage",
    ),
    "predict_log_proba": ForDeviceArrays("classifiers.predict_log_proba_on_gpu"),
}
_LOGISTIC = {"fit": WithStock("logistic.fit"), **_LINEAR_CLASSIFIER, **_PROBABILITIES}
_LOGISTIC_CV = {"fit": WithStock("logistic_cv.fit"), **_SCORES, **_PROBABILITIES}
_RIDGE_LABELS = {
    **_LINEAR_CLASSIFIER,
    "predict": Method(
        "classifiers.predict_ridge", "decision_function", stage="predict_ridge_stage"
    ),
}
_RIDGE_CLASSIFIER = {
    "fit": Method("linear_fit.ridge_classifier", "_prepare_data", "_set_intercept"),
    **_RIDGE_LABELS,
}
# Whether it has `predict_proba` depends on its loss, so the proxy is on what that method calls.
_SGD_CLASSIFIER = {
    **_LINEAR_CLASSIFIER,
    "_predict_proba_lr": Method("classifiers.sigmoids", "decision_function"),
}
_PREDICT_ONLY = (
    *("HuberRegressor", "QuantileRegressor", "SGDRegressor", "TheilSenRegressor"),
    *("Lars", "LarsCV", "LassoLars", "LassoLarsCV", "LassoLarsIC"),
    *("OrthogonalMatchingPursuit", "OrthogonalMatchingPursuitCV"),
    *("MultiTaskElasticNet", "MultiTaskLasso", "MultiTaskElasticNetCV", "MultiTaskLassoCV"),
)
_CENTERS = {
    "fit_transform": Method("kmeans_fit.fit_transform", "_check_test_data", "_transform"),
    "score": Method("kmeans.score", "_check_test_data"),
    "predict": Method("kmeans.predict", "_check_test_data", stage="predict_stage"),
    "transform": Method("kmeans.transform", "_check_test_data", "_transform"),
}
_KMEANS = {
    "fit": Method("kmeans_fit.fit", "_init_centroids", "_check_params_vs_input"),
    **_CENTERS,
}
_MINI_BATCH = {
    "fit": Method("minibatch.fit", "_init_centroids", "_check_params_vs_input"),
    "partial_fit": Method("minibatch.partial_fit", "_init_centroids", "_check_params_vs_input"),
    **_CENTERS,
}

_NORMALIZER = {
    "fit": ForDeviceArrays("normalize.call_on_host"),
    "transform": Method("normalize.transform", stage="stage"),
}
_PCA = {
    "fit": Method("pca.fit", "_fit", "_fit_full", "_fit_truncated"),
    "fit_transform": Method(
        "pca.fit_transform", "_fit", "_fit_full", "_fit_truncated", "_transform"
    ),
    "transform": Method("pca.transform", "_transform", stage="stage"),
    "inverse_transform": Method("pca.inverse_transform"),
}
_TRUNCATED_SVD = {
    "fit_transform": Method("truncated_svd.fit_transform"),
    "transform": Method("truncated_svd.transform", stage="stage"),
    "inverse_transform": ForDeviceArrays("truncated_svd.inverse_transform_on_gpu"),
}
_FIT_ON_HOST = {"fit": ForDeviceArrays("neighbors.call_on_host")}
_NEAREST = {"kneighbors": Method("neighbors.kneighbors", "_kneighbors_reduce_func")}
_RADIUS_NEIGHBORS = {
    "radius_neighbors": Method("neighbors.radius_neighbors", "_radius_neighbors_reduce_func")
}
_KNN_REGRESSOR = {
    **_FIT_ON_HOST,
    **_NEAREST,
    "predict": ForDeviceArrays("neighbors.predict_on_gpu"),
    "score": ForDeviceArrays("neighbors.predict_on_gpu"),
}
_KNN_CLASSIFIER = {**_KNN_REGRESSOR, "predict_proba": ForDeviceArrays("neighbors.predict_on_gpu")}


def _scaler(kind: str) -> dict[str, Method]:
    others = ("partial_fit", "inverse_transform")
    return {
        "fit": Method(f"scalers.fit_{kind}", "partial_fit"),
        "transform": Method(f"scalers.transform_{kind}", stage=f"stage_{kind}"),
        **{name: Method(f"scalers.{name}_{kind}") for name in others},
    }


def _trees(hooks: tuple[str, ...], **functions: str) -> dict[str, Method]:
    """Each method bypasses the `hooks`, and those of the methods before it that stock's calls."""
    methods: dict[str, Method] = {"score": ForDeviceArrays("linear.score_on_gpu")}
    for name, function in functions.items():
        called = [each for each in ("decision_function", "predict_proba") if each in methods]
        stage = None if name == "apply" else f"{function.removeprefix('tree_')}_stage"
        methods[name] = Method(f"trees.{function}", *hooks, *called, stage=stage)
    return methods


_TREE_HOOKS = ("_validate_X_predict",)
_BOOSTING_HOOKS = ("_raw_predict", "_raw_predict_init")
_HISTOGRAM_HOOKS = ("_raw_predict", "_predict_iterations", "_preprocess_X")
_BOOSTED_CLASSES = {
    "decision_function": "scores",
    "predict_proba": "boosted_probabilities",
    "predict": "boosted_labels",
}
_TREE_CLASSIFIER = _trees(
    _TREE_HOOKS, apply="tree_apply", predict_proba="tree_probabilities", predict="tree_labels"
)
_TREE_REGRESSOR = _trees(_TREE_HOOKS, apply="tree_apply", predict="tree_values")
_FOREST_CLASSIFIER = _trees(
    _TREE_HOOKS, apply="apply", predict_proba="probabilities", predict="labels"
)
_FOREST_REGRESSOR = _trees(_TREE_HOOKS, apply="apply", predict="values")
_PIPELINE: dict[str, Method] = {
    name: Conditional(f"pipeline.{name}")
    for name in (
        *("decision_function", "predict", "predict_log_proba", "predict_proba"),
        *("score", "transform"),
    )
}
_IMPUTER = {"transform": Method("impute.transform", "_validate_input", stage="stage")}
_ONE_HOT: dict[str, Method] = {
    "transform": InPython("encoders.transform_one_hot", "_transform", "_check_X")
}
_ORDINAL: dict[str, Method] = {
    "transform": InPython("encoders.transform_ordinal", "_transform", "_check_X")
}
_COLUMNS: dict[str, Method] = {
    "transform": InPython("columns.transform", "_iter", "_hstack", "_call_func_on_transformers")
}


# A base class comes before its subclasses, which share its proxies.
_ROWS = (
    Estimator("linear_model.LinearRegression", _LEAST_SQUARES, is_exported=True),
    Estimator("linear_model.Ridge", _RIDGE, is_exported=True),
    Estimator("linear_model.RidgeCV", _RIDGE_CV, is_exported=True),
    Estimator("linear_model.ElasticNet", _ELASTIC_NET, is_exported=True),
    Estimator("linear_model.Lasso", _ELASTIC_NET, is_exported=True),
    Estimator("linear_model.ElasticNetCV", _DESCENT_CV, is_exported=True),
    Estimator("linear_model.LassoCV", _DESCENT_CV, is_exported=True),
    Estimator("linear_model.LogisticRegression", _LOGISTIC, is_exported=True),
    Estimator("linear_model.LogisticRegressionCV", _LOGISTIC_CV, is_exported=True),
    Estimator("linear_model.RidgeClassifier", _RIDGE_CLASSIFIER, is_exported=True),
    Estimator("linear_model.RidgeClassifierCV", _RIDGE_LABELS),
    Estimator("linear_model.SGDClassifier", _SGD_CLASSIFIER),
    Estimator("linear_model.Perceptron", _LINEAR_CLASSIFIER),
    Estimator("svm.LinearSVC", _LINEAR_CLASSIFIER),
    Estimator("svm.LinearSVR", _LINEAR),
    Estimator("linear_model.ARDRegression", _BAYESIAN),
    Estimator("linear_model.BayesianRidge", _BAYESIAN),
    *(Estimator(f"linear_model.{name}", _LINEAR) for name in _PREDICT_ONLY),
    Estimator("cluster.KMeans", _KMEANS, is_exported=True),
    Estimator("cluster.MiniBatchKMeans", _MINI_BATCH, is_exported=True),
    Estimator("preprocessing.StandardScaler", _scaler("standard"), is_exported=True),
    Estimator("preprocessing.MinMaxScaler", _scaler("min_max"), is_exported=True),
    Estimator("preprocessing.MaxAbsScaler", _scaler("max_abs"), is_exported=True),
    Estimator("preprocessing.Normalizer", _NORMALIZER, is_exported=True),
    Estimator("decomposition.PCA", _PCA, is_exported=True),
    Estimator("decomposition.TruncatedSVD", _TRUNCATED_SVD, is_exported=True),
    Estimator("cluster.DBSCAN", {"fit": Method("dbscan.fit")}, is_exported=True),
    Estimator(
        "neighbors.NearestNeighbors", _FIT_ON_HOST | _NEAREST | _RADIUS_NEIGHBORS, is_exported=True
    ),
    Estimator("neighbors.KNeighborsClassifier", _KNN_CLASSIFIER, is_exported=True),
    Estimator("neighbors.KNeighborsRegressor", _KNN_REGRESSOR, is_exported=True),
    Estimator("neighbors.KNeighborsTransformer", _NEAREST),
    Estimator("neighbors.LocalOutlierFactor", _NEAREST),
    Estimator("neighbors.RadiusNeighborsRegressor", _RADIUS_NEIGHBORS),
    Estimator("neighbors.RadiusNeighborsTransformer", _RADIUS_NEIGHBORS),
    *(
        Estimator(f"{family}{task}", methods)
        for task, tree, forest in (
            ("Classifier", _TREE_CLASSIFIER, _FOREST_CLASSIFIER),
            ("Regressor", _TREE_REGRESSOR, _FOREST_REGRESSOR),
        )
        for family, methods in (
            ("tree.DecisionTree", tree),
            ("tree.ExtraTree", tree),
            ("ensemble.RandomForest", forest),
            ("ensemble.ExtraTrees", forest),
        )
    ),
    Estimator(
        "ensemble.GradientBoostingClassifier",
        _trees(_BOOSTING_HOOKS, apply="boosted_apply", **_BOOSTED_CLASSES),
    ),
    Estimator(
        "ensemble.GradientBoostingRegressor",
        _trees(_BOOSTING_HOOKS, apply="boosted_apply", predict="boosted_values"),
    ),
    Estimator(
        "ensemble.HistGradientBoostingClassifier", _trees(_HISTOGRAM_HOOKS, **_BOOSTED_CLASSES)
    ),
    Estimator(
        "ensemble.HistGradientBoostingRegressor", _trees(_HISTOGRAM_HOOKS, predict="boosted_values")
    ),
    Estimator("impute.SimpleImputer", _IMPUTER, is_exported=True),
    Estimator("preprocessing.OneHotEncoder", _ONE_HOT, is_exported=True),
    Estimator("preprocessing.OrdinalEncoder", _ORDINAL, is_exported=True),
    Estimator("compose.ColumnTransformer", _COLUMNS, is_exported=True),
    Estimator("pipeline.Pipeline", _PIPELINE, is_exported=True),
)

FUNCTIONS = (
    Function("cluster.kmeans_plusplus", "seeding.kmeans_plusplus"),
    Function("preprocessing.normalize", "normalize.normalize"),
    *(
        Function(f"metrics.{name}", f"metrics.{name}", is_inner=True)
        for name in (
            "silhouette_score",
            "silhouette_samples",
            "pairwise_distances_argmin",
            "pairwise_distances_argmin_min",
        )
    ),
)

ESTIMATORS = {row.name: row for row in _ROWS}
EXPORTED = tuple(row.name for row in _ROWS if row.is_exported)
