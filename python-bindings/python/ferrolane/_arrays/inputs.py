"""Checking X as scikit-learn would, and running a native model over it without a whole copy."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from sklearn import get_config
from sklearn.utils import assert_all_finite, check_array
from sklearn.utils.validation import validate_data

from .._config import context
from .._estimators.models import Fitted, Stage
from .._ferrolane import DeviceArray, NotFinite, find_not_finite
from .._handover import HandOver, Reason
from . import device, frames
from .csr import Csr, read_csr
from .frames import REAL, Columns

Piece = NDArray[Any] | Columns | DeviceArray

Floats = NDArray[np.float64]

FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)

FITS_FLOAT32 = frozenset("?bBhHef")
"""NumPy's letters for the types that it keeps in float32 beside a float32."""

# Columns of fewer rows are computed by row and then transposed, which is faster.
_SHORT_COLUMNS = 48


class Rows(NamedTuple):
    """X, checked, in runs of rows that the native module reads."""

    pieces: Iterable[Piece]
    length: int
    dtype: np.dtype[Any]
    on_gpu: Any = None
    """X itself, if it is a device array."""

    def runs(self) -> Iterator[tuple[Piece, slice]]:
        """Each piece, and the rows of X that it has."""
        first = 0
        for piece in self.pieces:
            height = (piece[0] if isinstance(piece, tuple) else piece).shape[0]
            yield piece, slice(first, first := first + height)


def as_rows(X: NDArray[Any] | Rows) -> Rows:
    return X if isinstance(X, Rows) else Rows((X,), len(X), X.dtype)


def read(
    estimator: Any, X: Any, features: int, dtype: object, allow_nan: bool | None = False
) -> NDArray[Any] | Rows:
    """Raises and warns as scikit-learn does. What must be converted is converted to `dtype`.

    If `allow_nan` is None, the values are left for the native call to check.
    A plain array comes back as it is, since a one-row call has no microsecond to spare.
    """
    if (
        type(X) is np.ndarray
        and X.ndim == 2
        and X.shape[1] == features == getattr(estimator, "n_features_in_", features)
        and len(X)
        and X.dtype.char in REAL
        and not hasattr(estimator, "feature_names_in_")
    ):
        return X
    rows, width = read_any_width(estimator, X, dtype, allow_nan)
    if width != features:
        raise HandOver(Reason.MODEL_SHAPE)
    return rows


def read_any_width(
    estimator: Any, X: Any, dtype: object, allow_nan: bool | None = False
) -> tuple[Rows, int]:
    """As `read`, with the number of columns."""
    if sparse.issparse(X):
        raise HandOver(Reason.SPARSE)
    return _in_place(estimator, X, False) or _converted(estimator, X, dtype, False, allow_nan)


def read_results(X: Any, width: int, dtype: object) -> Rows:
    """The input of an `inverse_transform`, whose columns are not the estimator's features."""
    rows, found = read_array(X, dtype)
    if found != width:
        raise HandOver(Reason.MODEL_SHAPE)
    return rows


def read_array(X: Any, dtype: object, **options: Any) -> tuple[Rows, int]:
    """X and its width, with no check of its values. `options` go to `check_array`."""
    if sparse.issparse(X):
        raise HandOver(Reason.SPARSE)
    if type(X) is not np.ndarray and device.is_on_gpu(X):
        view = device.borrow(X)
        stand_in = check_array(_stand_in(view), ensure_all_finite=False, **options)
        return Rows((view,), len(stand_in), np.dtype(view.typestr), X), stand_in.shape[1]
    if not (type(X) is np.ndarray and X.ndim == 2 and X.size and X.dtype.char in REAL):
        refuse_array_api(X)
        X = check_array(X, dtype=dtype, ensure_all_finite=False, **options)
    if sparse.issparse(X):
        raise HandOver(Reason.SPARSE)
    return as_rows(np.asarray(X)), X.shape[1]


def _stand_in(view: DeviceArray) -> NDArray[Any]:
    """An array of the same shape for scikit-learn to check. It takes no memory."""
    return np.broadcast_to(np.float32(0), view.shape)


def result_type(X: Any, dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The float type that scikit-learn converts X to, given that of its values.

    Half precision on a GPU gives float32, where host input would be handed over.
    """
    if dtype.char == "e" and device.is_on_gpu(X):
        return FLOAT32
    # scikit-learn sees no type in a polars frame, and does not know a byte-swapped float32.
    return FLOAT32 if dtype == FLOAT32 and not frames.is_polars(X) else FLOAT64


def float_type(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The float type that scikit-learn converts host input to. float16 is handed over."""
    if dtype.char == "e":
        raise HandOver(Reason.HALF)
    return FLOAT32 if dtype == FLOAT32 else FLOAT64


def read_for_fit(
    estimator: Any, X: Any, dtype: object, reset: bool = True, allow_nan: bool = False
) -> tuple[Any, tuple[int, int], np.dtype[Any]]:
    """X in one piece, with its shape and type. This records or checks the features."""
    if sparse.issparse(X):
        csr = read_csr(estimator, X, reset)
        return csr, csr.shape, csr.dtype
    found = _in_place(estimator, X, reset)
    # A fit reads X many times, so a frame that is stored in pieces is joined once.
    if found is None or isinstance(found[0].pieces, Iterator):
        found = _converted(estimator, X, dtype, reset, allow_nan)
    rows, width = found
    return next(iter(rows.pieces)), (rows.length, width), rows.dtype


def _needs_no_check(estimator: Any, rows: int, features: int) -> bool:
    is_known = features == getattr(estimator, "n_features_in_", None)
    return rows > 0 and is_known and not hasattr(estimator, "feature_names_in_")


def _in_place(estimator: Any, X: Any, reset: bool) -> tuple[Rows, int] | None:
    if isinstance(X, np.ndarray):
        if X.ndim != 2 or not X.size or X.dtype.char not in REAL or isinstance(X, np.matrix):
            return None
        rows = as_rows(np.asarray(X))
    elif frame := frames.pieces(X):
        if not len(X):
            return None
        rows, width = Rows(frame[0], len(X), frame[1]), X.shape[1]
        # scikit-learn's own check takes longer than predicting thousands of rows.
        if (
            not reset
            and width == getattr(estimator, "n_features_in_", None)
            and frames.is_named_as(X, getattr(estimator, "feature_names_in_", None))
        ):
            return rows, width
    elif device.is_on_gpu(X):
        view = device.borrow(X)
        shape = view.shape
        if len(shape) == 2 and not reset and _needs_no_check(estimator, *shape):
            return Rows((view,), shape[0], np.dtype(view.typestr), X), shape[1]
        original, X = X, _stand_in(view)
        if X.ndim != 2 or not X.size:
            check_array(X, estimator=estimator, input_name="X")
        rows = Rows((view,), len(X), np.dtype(view.typestr), original)
    else:
        return None
    if reset and type(X) is np.ndarray and not hasattr(estimator, "feature_names_in_"):
        # All that scikit-learn would do. Its first search for column names takes milliseconds.
        estimator.n_features_in_ = X.shape[1]
    else:
        validate_data(estimator, X, reset=reset, skip_check_array=True)
    return rows, X.shape[1]


def refuse_array_api(X: Any) -> None:
    is_foreign = hasattr(X, "__dlpack__") and not isinstance(X, np.ndarray)
    if is_foreign and get_config()["array_api_dispatch"]:
        raise HandOver(Reason.ARRAY_API)


def _converted(
    estimator: Any, X: Any, dtype: object, reset: bool, allow_nan: bool | None
) -> tuple[Rows, int]:
    refuse_array_api(X)
    finite = "allow-nan" if allow_nan else allow_nan is not None
    X = validate_data(
        estimator, X, reset=reset, accept_sparse=True, dtype=dtype, ensure_all_finite=finite
    )
    if sparse.issparse(X):
        raise HandOver(Reason.SPARSE)
    if X.dtype.char not in REAL:
        raise HandOver(Reason.DTYPE)
    return as_rows(X), X.shape[1]


def raise_unless_assume_finite(error: NotFinite, estimator: Any, dtype: np.dtype[Any]) -> None:
    """Raise scikit-learn's own error, unless `assume_finite` is set. It names any `estimator`."""
    example = np.array([np.nan if error.args[0] else np.inf], dtype if dtype.kind == "f" else float)
    names = (
        {} if estimator is None else {"estimator_name": type(estimator).__name__, "input_name": "X"}
    )
    try:
        assert_all_finite(example, **names)
    except ValueError as theirs:
        raise theirs from None


@contextmanager
def finite_or_handed_over(estimator: Any, dtype: np.dtype[Any]) -> Iterator[None]:
    """For a native call that cannot go on past NaN or infinity, as `assume_finite` would ask."""
    try:
        yield
    except NotFinite as error:
        raise_unless_assume_finite(error, estimator, dtype)
        raise HandOver(Reason.NOT_FINITE) from None


def require_finite(piece: Piece, estimator: Any, dtype: np.dtype[Any], allow_nan: bool) -> None:
    """Read `piece`, and `raise_unless_assume_finite` what is not finite in it."""
    has_nan, has_infinity = find_not_finite(piece, context.get())
    if has_infinity or (has_nan and not allow_nan):
        raise_unless_assume_finite(NotFinite(has_nan and not allow_nan), estimator, dtype)


def _if_column_major(rows: Rows) -> Any:
    """The rows' only piece, if its columns are adjacent in host memory."""
    if isinstance(rows.pieces, Iterator) or rows.on_gpu is not None:
        return None
    piece: Any = next(iter(rows.pieces))
    is_array_by_rows = isinstance(piece, np.ndarray) and abs(piece.strides[0]) >= abs(
        piece.strides[1]
    )
    return None if is_array_by_rows else piece


def fill(
    estimator: Any,
    fitted: Fitted | Stage,
    rows: NDArray[Any] | Rows,
    shape: tuple[int, ...],
    dtype: np.dtype[Any],
    double: bool,
    transform: bool = False,
    keeps_order: bool = False,
    read_as: np.dtype[Any] | None = None,
    is_final: bool = True,
) -> Any:
    """The model's results, of `shape` for each row, on the side that the input is on.

    With `keeps_order`, column-major input gives a column-major result. Results that are not final
    stay out of the input's library, since JAX would narrow them to float32.
    """
    steps: Iterable[tuple[Any, Any]]
    if keeps_order and (piece := _if_column_major(as_rows(rows))) is not None:
        if as_rows(rows).length < _SHORT_COLUMNS:
            return np.asfortranarray(fill(estimator, fitted, rows, shape, dtype, double, transform))
        out = np.empty((as_rows(rows).length, *shape), dtype, order="F")
        X, steps = None, ((piece, out),)
    elif not isinstance(rows, Rows):
        out = np.empty((len(rows), *shape), dtype)
        X, steps = None, ((rows, out),)
    elif (X := rows.on_gpu) is None:
        out = np.empty((rows.length, *shape), dtype)
        steps = ((piece, out[run]) for piece, run in rows.runs())
    else:
        view: Any = next(iter(rows.pieces))
        out, target = device.empty_like(X, view, (rows.length, *shape), dtype)
        steps = ((view, target),)
    for piece, part in steps:
        try:
            fitted.native.fill(piece, part, transform, double, context.get(), False)
        except NotFinite as error:
            raise_unless_assume_finite(error, estimator, rows.dtype if read_as is None else read_as)
            fitted.native.fill(piece, part, transform, double, context.get(), True)
    return device.adopt(X, out) if X is not None and is_final else out


def run_stage(
    estimator: Any, stage: Stage, rows: NDArray[Any] | Rows, read_as: np.dtype[Any] | None = None
) -> Any:
    """The stage's final results, on the side that the input is on. An error names `read_as`."""
    shape, dtype, is_final = stage.shape, stage.dtype, stage.finish is None
    out = fill(
        estimator, stage, rows, shape, dtype, stage.double, read_as=read_as, is_final=is_final
    )
    if stage.finish is None:
        return out
    if type(out) is np.ndarray:
        return stage.finish(out)
    assert isinstance(rows, Rows)
    return device.like(rows.on_gpu, stage.finish(device.to_host(out, keeps_type=True)))


def read_sparse(estimator: Any, X: Any, features: int) -> Csr:
    """As `read`, for a SciPy matrix or array."""
    csr = read_csr(estimator, X)
    if csr.shape[1] != features:
        raise HandOver(Reason.MODEL_SHAPE)
    return csr


def map_sparse(
    estimator: Any,
    fitted: Fitted | Stage,
    csr: Csr,
    shape: tuple[int, ...],
    double: bool,
    transform: bool = False,
) -> NDArray[Any]:
    """As `fill`, for sparse rows."""
    with finite_or_handed_over(estimator, csr.dtype):
        results = fitted.native.map_sparse(csr, transform, double, context.get())
    return results.reshape(csr.shape[0], *shape)


def aligned(values: NDArray[Any]) -> Floats:
    """Gapless, aligned float64, as the native module needs. An unpickled array may lie anywhere."""
    return np.require(values, np.float64, ["C", "A"])
