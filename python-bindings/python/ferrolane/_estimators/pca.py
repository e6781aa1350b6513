"""PCA, from the eigenvectors of a covariance matrix that is centred before its products."""

from contextlib import nullcontext
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn import config_context
from sklearn.utils import assert_all_finite

from .._arrays import device
from .._arrays.inputs import (
    FLOAT32,
    FLOAT64,
    Rows,
    fill,
    float_type,
    read,
    read_for_fit,
    read_results,
    require_finite,
    result_type,
)
from .._compat import VERSION
from .._config import context
from .._ferrolane import Model, eigenpairs
from .._handover import HandOver, Reason
from .distances import refuse_sparse
from .fitting import all_or_nothing, refuse_if_hooks_are_missing
from .models import Fitted, Stage, cached, require_floats, suits_gpu
from .reductions import Covariance, SingleCovariance

Shape = tuple[int, int]

_FLOATS = [np.float64, np.float32]

# The covariance matrix rounds each variance by about 1e-16 of the largest. One that is below this
# share of the largest would have fewer digits than an SVD in float64 gives it.
LEAST_SHARE = 1e-6

# One below this share has fewer digits than float32, which shows if some column is as small.
_LEAST_SINGLE_SHARE = 1e-9

# From this many features LAPACK's eigensolver is the faster. Below, its threads would only keep
# spinning, and slow the calls that follow.
_LAPACK_FEATURES = 256

# With this many values in `components_`, scikit-learn's matrix product is as fast.
_LARGE_MODEL = 64 << 10

# scikit-learn's `inverse_transform` is as fast from this many features.
_MANY_FEATURES = 100


def fit(self: Any, X: Any, y: Any = None) -> Any:
    _fit(self, X)
    return self


def fit_transform(self: Any, X: Any, y: Any = None) -> Any:
    rows = _fit(self, X)
    if self.components_.size >= _LARGE_MODEL and not suits_gpu(X):
        return _project_in_blocks(self, rows)
    return _project(self, rows, rows.dtype)


def _fit(self: Any, X: Any) -> Rows:
    """Fit, and return the rows with the type of the fit."""
    refuse_if_hooks_are_missing()
    refuse_sparse(X)
    # scikit-learn cannot read a device array, so it is never the faster with one.
    on_gpu = X if device.is_on_gpu(X) else None
    # Wide input is handed over before it is checked, since checking could take as long as the fit.
    declared: Any = getattr(X, "shape", ())
    if on_gpu is None and len(declared) == 2 and 0 < declared[0] <= declared[1]:
        raise HandOver(Reason.FASTER_FIT)
    seen = []

    def checked(self: Any) -> None:
        piece, shape, given = read_for_fit(self, X, _FLOATS)
        dtype, solver = result_type(X, given), stock_solver(self, shape)
        if on_gpu is None and (
            shape[0] <= shape[1]
            or (solver == "randomized" and _sampling_is_faster(self, shape, dtype))
        ):
            raise HandOver(Reason.FASTER_FIT)
        # scikit-learn's own covariance matrix is in the input's type too, and is not centred.
        is_single = dtype is FLOAT32 and solver == "covariance_eigh"
        covariance = (SingleCovariance if is_single else Covariance).of(piece)
        if not covariance.is_finite:
            require_finite(piece, self, dtype, allow_nan=False)
        set_attributes(self, covariance, shape, dtype, solver)
        seen.append(Rows((piece,), shape[0], dtype, on_gpu))

    all_or_nothing(self, checked)
    return seen[0]


def stock_solver(self: Any, shape: Shape) -> str:
    """The solver that scikit-learn would use, if the covariance matrix can stand in for it."""
    solver, count = self.svd_solver, min(shape) if self.n_components is None else self.n_components
    if solver == "arpack" or count == "mle":
        raise HandOver(Reason.PCA_SOLVER)
    if solver == "auto":
        if shape[1] <= 1000 and shape[0] >= 10 * shape[1]:
            solver = "covariance_eigh"
        else:
            is_few = max(shape) > 500 and 1 <= count < 0.8 * min(shape)
            solver = "randomized" if is_few else "full"
    if shape[0] < 2 or not 0 < count <= min(shape) or (solver == "randomized" and count < 1):
        raise HandOver(Reason.PARAMETER)
    return str(solver)


def _sampling_is_faster(self: Any, shape: Shape, dtype: np.dtype[Any]) -> bool:
    count, iterations = self.n_components or min(shape), self.iterated_power
    if iterations == "auto":
        iterations = 7 if count < 0.1 * min(shape) else 4
    return sampling_is_faster(shape, dtype, count, self.n_oversamples, iterations)


def sampling_is_faster(
    shape: Shape, dtype: np.dtype[Any], count: int, oversamples: int, iterations: int
) -> bool:
    """Whether scikit-learn's randomized solver is faster, by rough nanoseconds of one core."""
    rows, features = shape
    sampled, width = min(count + oversamples, features), dtype.itemsize / 8
    each_pass = width * (features * (0.5 + 0.03 * sampled) + 3 * sampled)
    theirs = rows * (5 * width * features + (2 * iterations + 2) * each_pass)
    ours = rows * features * (2 + 0.026 * features + 0.03 * width * count)
    return bool(ours + features**2 * (100 + 0.1 * features) > theirs + 1e6)


def falling_eigenpairs(lower: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """The falling eigenvalues, and a row for the eigenvector of each."""
    if len(lower) < _LAPACK_FEATURES:
        return eigenpairs(np.require(lower, requirements=["C", "A"]), context.get())
    values, vectors = np.linalg.eigh(lower, "L")
    return values[::-1], vectors.T[::-1]


def drowns_a_column(lower: NDArray[Any], largest: float, least_kept: float) -> bool:
    """Whether a kept eigenvalue may be that of a small column, and lost in rounding."""
    squares, limit = lower.diagonal(), _LEAST_SINGLE_SHARE * largest
    return bool(least_kept < limit and ((squares > 0) & (squares < limit)).any())


def _needs_an_svd(self: Any, variances: NDArray[Any], count: Any, dtype: np.dtype[Any]) -> bool:
    """Whether the least kept variance, or that of the noise, is too small to be accurate."""
    least_kept, dropped = variances[:count][-1], variances[count:]
    if dtype is FLOAT64:
        least = dropped.mean() if len(dropped) else least_kept
        is_inaccurate = least < LEAST_SHARE * variances[0]
    else:
        # An SVD in float32 whitens even a variance that is only rounding.
        is_inaccurate = self.whiten and least_kept < LEAST_SHARE**2 * variances[0]
    # `transform` divides by at least epsilon, and an SVD's `fit_transform` has no such floor.
    return bool(is_inaccurate or (self.whiten and least_kept < np.finfo(dtype).eps ** 2))


def set_attributes(
    self: Any, covariance: Covariance, shape: Shape, dtype: np.dtype[Any], solver: str
) -> None:
    if not covariance.is_finite:
        raise HandOver(Reason.NO_STATISTIC)
    values, vectors = falling_eigenpairs(covariance.lower_triangle)
    squares = np.maximum(values[: min(shape)], 0)
    variances = (squares / (shape[0] - 1)).astype(dtype)
    if not 0 < variances.sum() < np.inf:
        raise HandOver(Reason.NO_STATISTIC)
    ratios = variances / variances.sum()
    count = min(shape) if self.n_components is None else self.n_components
    if not isinstance(count, Integral):
        count = np.searchsorted(np.cumsum(ratios), count, side="right") + 1
    if solver != "covariance_eigh" and (
        _needs_an_svd(self, squares / (shape[0] - 1), count, dtype)
        or drowns_a_column(covariance.lower_triangle, squares[0], squares[:count][-1])
    ):
        raise HandOver(Reason.PCA_RANGE)

    components = np.ascontiguousarray(vectors[: len(squares[:count])], dtype)
    self._fit_svd_solver = solver
    self.mean_ = covariance.mean.astype(dtype)
    self.noise_variance_ = variances[count:].mean() if count < min(shape) else 0.0
    self.n_samples_, self.n_components_ = shape[0], count
    self.components_ = with_largest_positive(components)
    self.explained_variance_ = variances[:count].copy()
    self.explained_variance_ratio_ = ratios[:count].copy()
    self.singular_values_ = np.sqrt(squares[:count]).astype(dtype)


def with_largest_positive(components: NDArray[Any]) -> NDArray[Any]:
    largest = np.take_along_axis(components, abs(components).argmax(axis=1)[:, None], axis=1)
    signed: NDArray[Any] = components * np.sign(largest)
    return signed


def _attributes(self: Any) -> tuple[NDArray[Any], NDArray[Any]]:
    components: Any = getattr(self, "components_", None)
    mean: Any = getattr(self, "mean_", None)
    require_floats(components, (2,))
    require_floats(mean, (1,))
    if components.shape[1] != len(mean):
        raise HandOver(Reason.MODEL_SHAPE)
    return components, mean


def _build(components: NDArray[Any], mean: NDArray[Any]) -> Fitted:
    native = Model.projection(components, mean)
    return Fitted(native, len(mean), components.dtype.char == "d", components.shape[:1])


def transform(self: Any, X: Any) -> Any:
    components, mean = _attributes(self)
    if components.size >= _LARGE_MODEL and not suits_gpu(X):
        raise HandOver(Reason.LARGE_MODEL)
    rows = read(self, X, len(mean), _FLOATS)
    return _project(self, rows, result_type(X, rows.dtype))


def stage(self: Any, dtype: np.dtype[Any]) -> list[Stage]:
    components, mean = _attributes(self)
    if components.size >= _LARGE_MODEL:
        raise HandOver(Reason.LARGE_MODEL)
    fitted = cached(self, components, mean, _build)
    dtype, shape = FLOAT64 if fitted.double else float_type(dtype), fitted.shape
    stages = [Stage(fitted.native, fitted.features, dtype is FLOAT64, shape, dtype)]
    if self.whiten:
        division = Model.rescale(True, np.zeros(shape), _deviations(self), None, dtype is FLOAT64)
        stages.append(Stage(division, shape[0], dtype is FLOAT64, shape, dtype))
    return stages


def _project(self: Any, rows: Any, dtype: np.dtype[Any]) -> Any:
    components, mean = _attributes(self)
    dtype = FLOAT64 if components.dtype.char == "d" else dtype
    if self.whiten and getattr(rows, "on_gpu", None) is not None:
        # NumPy cannot divide a device array, so the components are divided instead.
        fitted = _build(components / _deviations(self).astype(FLOAT64)[:, None], mean)
        return fill(self, fitted, rows, fitted.shape, dtype, dtype is FLOAT64)
    fitted = cached(self, components, mean, _build)
    return _whitened(self, fill(self, fitted, rows, fitted.shape, dtype, dtype is FLOAT64))


def _project_in_blocks(self: Any, rows: Rows) -> Any:
    """The projection by NumPy's matrix product, which is faster for a large model."""
    [piece], step = rows.pieces, max(1024, (1 << 20) // len(self.mean_))
    parts: Any = piece if isinstance(piece, tuple) else (piece,)
    out = np.empty((rows.length, len(self.components_)), rows.dtype)
    for first in range(0, rows.length, step):
        some = [part[first : first + step] for part in parts]
        block = some[0] if len(some) == 1 else np.column_stack(some)
        np.matmul(block - self.mean_, self.components_.T, out=out[first : first + step])
    return _whitened(self, out)


def _whitened(self: Any, out: NDArray[Any]) -> NDArray[Any]:
    if self.whiten:
        out /= _deviations(self)
    return out


def _deviations(self: Any) -> NDArray[Any]:
    deviations = np.sqrt(self.explained_variance_)
    floored: NDArray[Any] = np.maximum(deviations, np.finfo(deviations.dtype).eps)
    return floored


def inverse_transform(self: Any, X: Any) -> Any:
    # Before 1.8, scikit-learn lets NaN and infinity through here.
    with config_context(assume_finite=True) if VERSION < (1, 8) else nullcontext():
        return _inverse_transform(self, X)


def _inverse_transform(self: Any, X: Any) -> Any:
    components, mean = _attributes(self)
    if len(mean) >= _MANY_FEATURES and not device.is_on_gpu(X):
        raise HandOver(Reason.LARGE_MODEL)
    rows = read_results(X, len(components), _FLOATS)
    if rows.on_gpu is None:
        assert_all_finite(next(iter(rows.pieces)), input_name="X")
    if self.whiten:
        components = np.sqrt(self.explained_variance_)[:, None] * components
    double = np.result_type(result_type(X, rows.dtype), components, mean).char == "d"
    fitted = Fitted(Model.linear(components.T, mean, []), len(components), double, mean.shape)
    return fill(self, fitted, rows, fitted.shape, FLOAT64 if double else FLOAT32, double)
