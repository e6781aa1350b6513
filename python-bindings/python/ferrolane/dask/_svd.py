"""Fitting TruncatedSVD: exactly from the Gram matrix, or if X is sparse by random sampling."""

import operator
from typing import Any

import numpy as np
from sklearn.utils import check_random_state

from .._arrays.inputs import Floats
from .._estimators import pca, truncated_svd
from .._estimators.reductions import Covariance, Moments
from .._handover import HandOver, Reason
from ._graph import Lazy, each, keep, total
from ._samples import Block, read, require_some
from ._summaries import Summed, merge_summed, summed_up

# The passes multiply by X and its transpose at once, which squares the singular values. Those below
# this share of the largest would keep fewer than six digits.
_LEAST_SHARE = 1e-5


def fit(self: Any, X: Any) -> None:
    if self.algorithm == "arpack":
        raise HandOver(Reason.PCA_SOLVER)
    samples = read(self, X, None, None, reset=True)
    covariance, seen = total(merge_summed, each(summed_up, samples.blocks, Covariance))
    require_some(seen.rows, seen.weight)
    shape = seen.rows, self.n_features_in_
    if self.n_components > min(shape):
        raise ValueError(
            f"n_components is {self.n_components}, but X is only {shape[0]} x {shape[1]}"
        )
    if seen.is_sparse:
        _fit_sampled(self, keep(samples.blocks), shape, seen.dtype)
    else:
        truncated_svd.set_from_covariance(self, covariance, seen.rows, seen.dtype)


def _fit_sampled(
    self: Any, blocks: list[Lazy], shape: tuple[int, int], dtype: np.dtype[Any]
) -> None:
    (rows, features), count = shape, int(self.n_components)
    columns: Moments = total(merge_summed, each(summed_up, blocks, Moments)).summary
    if not columns.is_finite:
        raise HandOver(Reason.NO_STATISTIC)
    random = check_random_state(self.random_state)
    product = random.normal(size=(features, count + self.n_oversamples))[:, :features]
    # scikit-learn transposes wide input, and so ends half an iteration further on.
    for _ in range(self.n_iter + 1 + (rows < features)):
        basis = np.linalg.qr(product)[0]
        product = total(operator.add, each(_gram_times, blocks, basis))

    # These coefficients make the columns of `X @ basis` orthonormal. X is decomposed in their span.
    squares, vectors = np.linalg.eigh(basis.T @ product)
    is_kept = squares > np.finfo(np.float64).eps * len(squares) * squares[-1]
    coefficients = vectors / np.sqrt(np.where(is_kept, squares, np.inf))
    left, singular, _ = np.linalg.svd(product @ coefficients, full_matrices=False)
    lengths = np.sqrt(rows * (columns.variance + columns.mean**2))
    limit = _LEAST_SHARE * singular[0]
    if singular[count - 1] < limit and ((lengths > 0) & (lengths < limit)).any():
        raise HandOver(Reason.SVD_RANGE)

    components = pca.with_largest_positive(left.T[:count])
    variances = total(merge_summed, each(_projected, blocks, components)).summary.variance
    fitted = components, singular[:count], variances, columns.variance.sum()
    truncated_svd.set_attributes(self, *fitted, dtype)


def _gram_times(block: Block, basis: Floats) -> Floats:
    product: Floats = block.x.T @ (block.x @ basis)
    return product


def _projected(block: Block, components: Floats) -> Summed:
    return summed_up(Block(block.x @ components.T, None, None), Moments)
