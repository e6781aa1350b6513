"""Fitting and scoring KMeans: checking the input, and the fitted attributes."""

import operator
from functools import partial
from typing import Any

import numpy as np

from .._arrays.inputs import Floats
from .._estimators.kmeans_fit import (
    given_centers,
    job_of,
    random_starts,
    refuse_what_is_not_covered,
    set_attributes,
    warn_if_too_few,
)
from .._ferrolane import fit_kmeans_remotely
from . import _passes
from ._choice import distinct_rows
from ._graph import each, fetch, keep, total
from ._lloyd import BlockPasses
from ._predict import over
from ._samples import Block, census, merge_censuses, read, require_some


def fit(self: Any, X: Any, sample_weight: Any) -> None:
    refuse_what_is_not_covered(self)
    samples = read(self, X, None, sample_weight, reset=True)
    blocks = keep(samples.blocks)
    found = total(merge_censuses, each(census, blocks))
    require_some(found.rows, found.weight)
    dtype, features = found.dtype, samples.x.header.shape[1]
    given = given_centers(self, features, dtype)
    blocks = keep(each(_for_fit_in, blocks, dtype))
    lengths, weights = zip(*fetch(each(_size, blocks)), strict=True)
    # Rounding may have left no weight.
    require_some(found.rows, sum(weights))
    # This reads only the number of rows, but for the variance, which the native fit measures.
    self._check_params_vs_input(np.zeros((min(found.rows, self.n_clusters), 1)))
    blocks = [block for block, length in zip(blocks, lengths, strict=True) if length]

    passes = BlockPasses(blocks, [length for length in lengths if length], dtype)
    starts = given or random_starts(self, partial(distinct_rows, blocks, passes.first_rows))
    clustered = fit_kmeans_remotely(passes, (found.rows, features), job_of(self, starts, dtype))
    set_attributes(self, clustered, dtype)

    model = _passes.model_of(self.cluster_centers_.copy())
    # The labels come from X itself, so that the estimator holds no checked blocks in the cluster.
    self.labels_ = over(samples.x, lengths, dtype, model, "predict")
    distinct = np.count_nonzero(total(operator.add, each(_passes.sizes, blocks, model)))
    warn_if_too_few(self, int(distinct))


def _for_fit_in(block: Block, dtype: np.dtype[Any]) -> Block:
    """The block with its weights rounded to the type of the fit, as scikit-learn rounds them."""
    # Distances from any other type come in float64, so only a float32 fit converts its blocks.
    x = block.x.astype(dtype, copy=False) if dtype.char == "f" else block.x
    weights = None if block.weights is None else block.weights.astype(dtype).astype(np.float64)
    return Block(x, block.y, weights)


def _size(block: Block) -> tuple[int, float]:
    return block.rows, float(block.shares().sum())


def score(self: Any, model: Any, X: Any, sample_weight: Any) -> float:
    blocks = read(self, X, None, sample_weight, reset=False).blocks
    sums: Floats = total(operator.add, each(_size_and_inertia, blocks, model))
    require_some(sums[0], sums[1])
    return -float(sums[2])


def _size_and_inertia(block: Block, model: Any) -> Floats:
    return np.array([*_size(block), _passes.inertia(block, model)])
