"""Why a call goes to scikit-learn. docs/compatibility.md lists the same reasons."""

from enum import StrEnum


class Reason(StrEnum):
    """Each value is a cause and, after a semicolon, the change that would make the call native."""

    POSITIVE = "positive is set; use positive=False if coefficients may be negative"
    SOLVER = "the solver is iterative; use solver='auto', 'cholesky' or 'svd'"
    LOGISTIC_SOLVER = (
        "the solver is not L-BFGS, or multi_class is set; use solver='lbfgs' and no multi_class"
    )
    ONE_CLASS = "y has only one class; give it at least two"
    DESCENT_OPTION = "a penalty is 0 or precompute is a matrix; use positive ones, and a flag"
    SEARCH_OPTION = "the search is verbose, routes weights or has a rare option; leave those out"
    GRID_SEARCH = "with cv the search is over fits of Ridge; use cv=None for leave-one-out"
    RIDGE_RANGE = "the variances and alphas span too many digits; scale X, or use larger alphas"
    RETURN_STD = "return_std is set; leave it out"
    PENALTY = "alpha is negative or not finite; use a finite alpha of 0 or more"
    NEGATIVE_WEIGHT = "a sample weight is negative; use weights of 0 or more"
    ZERO_WEIGHTS = "the sample weights are all zero; give some rows a positive weight"
    FASTER_FIT = (
        "scikit-learn's solver is as fast for this shape; "
        "use many more rows than features and targets, or a GPU"
    )
    LARGE_MODEL = (
        "the model is so large that scikit-learn's product is as fast; "
        "use fewer targets or components, many more rows, or a GPU"
    )
    PCA_SOLVER = "the solver is 'arpack' or n_components is 'mle'; use another solver and a number"
    PCA_RANGE = "the variances span too many digits; scale X, or use svd_solver='covariance_eigh'"
    SVD_RANGE = "the singular values span too many digits; scale X, or keep fewer components"
    METRIC = "the metric is not native; use 'euclidean' or 'cosine', with no parameters"
    FASTER_TREE = "scikit-learn's tree is as fast for so few queries; ask about more rows at once"
    WIDE_ROWS = "scikit-learn is as fast for such wide rows; use fewer features, or a GPU"
    TREES = "the trees are not scikit-learn's own, or are not fitted alike; fit the model again"
    BOOSTING_INIT = "init is an estimator whose predictions vary; use the default or 'zero'"
    UNCHECKED = "check_input is off and X is not a narrow float32 array; leave check_input on"
    NOT_ROW_MAJOR = (
        "the trees read few of many features that are not stored by row; pass a C-ordered array"
    )
    IMPUTER = (
        "the imputer does more than fill NaN among numbers; "
        "impute floats, with no indicator and no empty column"
    )
    MANY_ROWS = "scikit-learn is as fast for over 1,000 rows; pass fewer at a time"
    TABLE = (
        "a step, an option or a value is not native; "
        "use the steps that a pipeline fuses and the encoders, on known and plain columns"
    )
    NO_SCALING = "with_mean and with_std are both off; turn one on, or leave the scaler out"
    IN_PLACE = "copy is off, so X is to be overwritten; use copy=True"
    NORM_OPTION = "axis is 0 or return_norm is set; use axis=1 and return_norm=False"
    CALLBACKS = "the estimator has callbacks; fit it without them"
    NO_STATISTIC = "a column is all NaN, or its statistics overflow; drop or scale that column"
    PARAMETER = "a parameter is not valid for this input; correct it as scikit-learn's error says"
    HALF = "the input is float16; convert X to float32"
    CALLABLE_INIT = "init is a callable; call it first and pass its centres as init"
    OTHER_TYPE = "X is not of the type of the earlier batches; convert X to that type"
    NOT_FLOAT_ARRAY = "X is not an array of float32 or float64; convert it to one"
    MANY_TRIALS = "n_local_trials is over 32; use fewer"
    SPARSE = "the input is sparse; pass a dense X, such as X.toarray(), if it fits in memory"
    SPARSE_SOLVER = "this solver is not native for sparse input; use solver='auto', max_iter=None"
    SPARSE_SCALING = (
        "the sparse input is not CSR, is not finite, or is to be shifted; "
        "pass a finite X.tocsr(), to a scaler that only multiplies"
    )
    SPARSE_TARGET = "y is sparse; pass y.toarray()"
    DTYPE = "the input is not real numbers of up to 64 bits; convert X to float64 or float32"
    NOT_FINITE = "the input has NaN or infinity under assume_finite; drop or impute those values"
    ARRAY_API = (
        "array API dispatch is on and the input is not from NumPy; "
        "pass a NumPy array or turn array_api_dispatch off"
    )
    MODEL_TYPE = (
        "the fitted attributes are not dense float32 or float64 arrays; "
        "fit the model or convert them"
    )
    MODEL_SHAPE = (
        "the shapes of the fitted attributes do not suit the input or each other; "
        "fit the model again or reshape them"
    )
    CENTERS_NOT_FINITE = "a centre has NaN or infinity; remove it from cluster_centers_"
    TOO_MANY_CENTERS = "there are too many centres; use fewer clusters"
    OVERRIDDEN = (
        "a method that would be bypassed is overridden; "
        "move that code into an override of the public method that calls super()"
    )
    WRAPPED = (
        "another tool or a base class has replaced the method that would be bypassed; "
        "call install() first and wrap the method on the estimator's own class"
    )
    HOOK = (
        "this scikit-learn lacks a private hook that is needed; "
        "install an unpatched scikit-learn from 1.6 to 1.10"
    )


class HandOver(Exception):
    """Raised within an accelerated method to have scikit-learn's own run instead."""

    def __init__(self, reason: Reason) -> None:
        self.reason = reason
