"""The public transformers. Input that is not a dask collection takes the single-machine path."""

import copy
from typing import Any, ClassVar, Self

from sklearn.utils.validation import check_is_fitted

import ferrolane as local

from .._estimators import pca, scalers, sparse_scaling
from .._estimators.reductions import Covariance, Extremes, Moments, Summary
from . import _svd
from ._checks import draft_of, needs_dense, refuse_frame_output
from ._predict import lazily, over
from ._summaries import summarise
from ._tables import features, is_distributed, table


class _Transformer:
    """It comes before the single-machine class in a transformer's bases."""

    def _lazily(self, X: Any) -> Any:
        refuse_frame_output(self)
        return lazily(self, self._for_workers(), "transform", X)

    def _lazy_inverse(self, X: Any) -> Any:
        x = table(X, "X", is_alone=True)
        dtype = features(x.header).dtype
        return over(x, x.lengths, dtype, self._for_workers(), "inverse_transform")

    def _for_workers(self) -> Any:
        """A single-machine copy that takes plain arrays, and leaves them as they are."""
        check_is_fitted(self)
        model = next(cls for cls in type(self).__mro__ if cls.__module__ == "ferrolane")()
        vars(model).update(copy.deepcopy(vars(self)), copy=True)
        vars(model).pop("feature_names_in_", None)
        return model.set_output(transform="default")


class _Scaler(_Transformer):
    _summary: ClassVar[type[Summary]]
    _update: ClassVar[Any]

    def _fit_in_memory(self, *arguments: Any) -> Self:
        """The inherited `fit` is not native beneath an override of `partial_fit`."""
        with draft_of(self) as draft:
            draft._reset()
            draft.partial_fit(*arguments)
        return self

    def _fit_blocks(self, X: Any, sample_weight: Any, starts_afresh: bool) -> Self:
        with draft_of(self) as draft:
            if starts_afresh:
                draft._reset()
            is_first = not hasattr(draft, "n_samples_seen_")
            summary, seen = summarise(draft, self._summary, X, sample_weight, is_first, True)
            if seen.is_sparse and sparse_scaling.shifts(draft):
                raise needs_dense(self)
            batch = scalers.Batch(seen.rows, seen.dtype, sample_weight is not None)
            type(self)._update(draft, summary, batch)
        return self


class StandardScaler(_Scaler, local.StandardScaler):
    """scikit-learn's `StandardScaler` for dask collections."""

    __module__ = "ferrolane.dask"
    _summary, _update = Moments, scalers.update_standard

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Any:
        """Fit in one pass."""
        if not is_distributed(X):
            return self._fit_in_memory(X, y, sample_weight)
        return self._fit_blocks(X, sample_weight, starts_afresh=True)

    def partial_fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Any:
        """Add the rows to the fit, in one pass."""
        if not is_distributed(X):
            return super().partial_fit(X, y, sample_weight)
        return self._fit_blocks(X, sample_weight, starts_afresh=False)

    def transform(self, X: Any, copy: Any = None) -> Any:
        """For a dask collection, a lazy dask array with the same row blocks."""
        return self._lazily(X) if is_distributed(X) else super().transform(X, copy)

    def inverse_transform(self, X: Any, copy: Any = None) -> Any:
        """As lazy as `transform`."""
        return self._lazy_inverse(X) if is_distributed(X) else super().inverse_transform(X, copy)


class _PlainTransforms(_Transformer):
    def transform(self, X: Any) -> Any:
        """For a dask collection, a lazy dask array with the same row blocks."""
        return self._lazily(X) if is_distributed(X) else super().transform(X)  # type: ignore[misc]

    def inverse_transform(self, X: Any) -> Any:
        """As lazy as `transform`."""
        if is_distributed(X):
            return self._lazy_inverse(X)
        return super().inverse_transform(X)  # type: ignore[misc]


class _RangeScaler(_PlainTransforms, _Scaler):
    _summary = Extremes

    def fit(self, X: Any, y: Any = None) -> Any:
        """Fit in one pass."""
        if not is_distributed(X):
            return self._fit_in_memory(X, y)
        return self._fit_blocks(X, None, starts_afresh=True)

    def partial_fit(self, X: Any, y: Any = None) -> Any:
        """Add the rows to the fit, in one pass."""
        if not is_distributed(X):
            return super().partial_fit(X, y)  # type: ignore[misc]
        return self._fit_blocks(X, None, starts_afresh=False)


class MinMaxScaler(_RangeScaler, local.MinMaxScaler):
    """scikit-learn's `MinMaxScaler` for dask collections."""

    __module__ = "ferrolane.dask"
    _update = scalers.update_min_max


class MaxAbsScaler(_RangeScaler, local.MaxAbsScaler):
    """scikit-learn's `MaxAbsScaler` for dask collections."""

    __module__ = "ferrolane.dask"
    _update = scalers.update_max_abs


class _Decomposition(_PlainTransforms):
    def fit_transform(self, X: Any, y: Any = None) -> Any:
        """`fit`, and then `transform`."""
        if not is_distributed(X):
            return super().fit_transform(X, y)  # type: ignore[misc]
        refuse_frame_output(self)
        return self.fit(X, y).transform(X)  # type: ignore[attr-defined]


class PCA(_Decomposition, local.PCA):
    """scikit-learn's `PCA` for dask collections, always from the covariance matrix."""

    __module__ = "ferrolane.dask"

    def fit(self, X: Any, y: Any = None) -> Any:
        """Fit in one pass."""
        if not is_distributed(X):
            return super().fit(X, y)
        with draft_of(self) as draft:
            covariance, seen = summarise(draft, Covariance, X, None, True, False)
            if seen.is_sparse:
                raise needs_dense(self)
            shape = seen.rows, draft.n_features_in_
            pca.set_attributes(draft, covariance, shape, seen.dtype, pca.stock_solver(draft, shape))
        return self


class TruncatedSVD(_Decomposition, local.TruncatedSVD):
    """scikit-learn's `TruncatedSVD` for dask collections, without `algorithm="arpack"`."""

    __module__ = "ferrolane.dask"

    def fit(self, X: Any, y: Any = None) -> Any:
        """Fit dense blocks in one pass, and sparse ones in a pass for each iteration."""
        if not is_distributed(X):
            return super().fit(X, y)
        with draft_of(self) as draft:
            _svd.fit(draft, X)
        return self
