"""The passes of the scalers and Normalizer over CSR input. Results keep its entries."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._arrays.csr import Csr
from .._arrays.inputs import aligned
from .._config import context
from .._ferrolane import NotFinite, column_magnitudes, column_spreads, scale_entries
from .._handover import HandOver, Reason
from .reductions import Extremes, Moments


@contextmanager
def _unless_not_finite() -> Iterator[None]:
    """scikit-learn skips NaN in a scaler, and has its own error for anything else."""
    try:
        yield
    except NotFinite:
        raise HandOver(Reason.SPARSE_SCALING) from None


def shifts(self: Any) -> bool:
    """Whether the scaler would fill in the zeros: MinMaxScaler does, and so does centring."""
    return bool(getattr(self, "with_mean", False) or hasattr(self, "feature_range"))


def refuse_what_is_not_covered(self: Any, X: Any) -> None:
    if X.format != "csr" or shifts(self):
        raise HandOver(Reason.SPARSE_SCALING)


def summarise(
    kind: type[Moments] | type[Extremes], csr: Csr, weights: NDArray[np.float64] | None
) -> Moments | Extremes:
    """As `kind.of`. The extremes are only right in their greatest magnitude."""
    with _unless_not_finite():
        if kind is Extremes:
            largest = column_magnitudes(csr, context.get())
            return Extremes(np.column_stack([np.ones_like(largest), -largest, largest]))
        total = csr.shape[0] if weights is None else weights.sum()
        if not total:
            raise HandOver(Reason.ZERO_WEIGHTS)
        return Moments.given(total, *column_spreads(csr, weights, context.get()))


def scaled(X: Any, csr: Csr, scaling: NDArray[Any] | str) -> Any:
    """X times a factor for each column, or over the named norm of each row. `csr` is X, read."""
    if not isinstance(scaling, str):
        scaling = aligned(scaling)
    with _unless_not_finite():
        values = scale_entries(csr, scaling, context.get())
    return type(X)((values, csr.indices[: len(values)].copy(), csr.indptr.copy()), csr.shape)
