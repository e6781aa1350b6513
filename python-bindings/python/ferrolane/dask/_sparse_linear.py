"""Least squares over sparse blocks, by conjugate gradients on the normal equations.

Each iteration is one pass over the blocks, which are centred implicitly. With few columns, the
pseudo-inverse of the Gram matrix is the preconditioner, and two or three iterations refine its
solution. With many, there are about as many iterations as in scikit-learn.
"""

import operator
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.exceptions import ConvergenceWarning

from .._arrays.inputs import Floats
from .._estimators.linear_fit import Problem, Solution
from .._estimators.reductions import Moments
from ._graph import Lazy, each, keep, total
from ._samples import Block
from ._summaries import merge_summed, summed_up

# The Gram matrix is made for up to this many columns. Its eigenvectors then take about a second.
_MAX_GRAM_COLUMNS = 2000

# Eigenvalues of the scaled Gram matrix below this share of the largest are only rounding.
_ROUNDING = 1e-13

# The residual at which a fit ends: with the Gram matrix, and otherwise as a share of `tol`.
_REFINED, _SHARE_OF_TOL = 1e-13, 1e-2

# A column whose mean is this many standard deviations has few zeros, and is centred in a copy.
_LARGE_MEAN = 10

# A column this many times as long as the median would hide the others' residuals, so it is scaled.
_DWARFING = 100

Map = Callable[[Floats], Floats]


def solve(blocks: list[Lazy], problem: Problem, tol: float, targets: int) -> Solution:
    intercept, alphas, _ = problem
    blocks = keep(blocks)
    x, y = (total(merge_summed, each(part, blocks)).summary for part in (_of_x, _of_y))
    if not (x.is_finite and y.is_finite):
        raise ValueError("X or y has values so large that their squares overflow float64")
    mean, y_mean = x.mean * intercept, y.mean * intercept
    shift = np.where(abs(mean) > _LARGE_MEAN * np.sqrt(x.variance), mean, 0.0)
    blocks, rest = keep(each(_shifted, blocks, shift, y_mean)), mean - shift
    # Rounding leaves a constant column some variance about its mean, but none about `shift`.
    squares = x.weight * (x.variance + (x.mean - shift) ** 2)

    right = total(operator.add, each(_transposed_product, blocks, rest))
    gram = None
    if len(mean) <= _MAX_GRAM_COLUMNS:
        gram = total(operator.add, each(_gram, blocks)).toarray()
        gram -= x.weight[0] * np.outer(rest, rest)

    def times(vector: Floats) -> Floats:
        product: Floats = total(operator.add, each(_gram_times, blocks, rest, vector))
        return product

    coef, penalties = np.zeros((targets, len(mean))), np.broadcast_to(alphas, targets)
    for alpha in np.unique(penalties):
        if gram is None:
            precondition, residual = _scaling(squares + alpha), _SHARE_OF_TOL * tol
        else:
            precondition, residual = _pseudo_inverse(gram, squares, alpha), _REFINED
        for target in np.flatnonzero(penalties == alpha):
            limit = max(residual, _REFINED)
            coef[target] = _iterate(times, alpha, right[:, target], precondition, limit)
    return coef, y_mean - coef @ mean, None


def _iterate(times: Map, alpha: float, right: Floats, precondition: Map, limit: float) -> Floats:
    """Ends when the residual, in the preconditioner's norm, is `limit` times the first."""
    solution, residual, direction = np.zeros_like(right), right, precondition(right)
    size = residual @ direction
    enough = limit**2 * size
    for _ in range(10 * len(right)):
        if size <= enough:
            return solution
        product = times(direction) + alpha * direction
        if not (curvature := direction @ product) > 0:
            return solution
        solution = solution + size / curvature * direction
        residual = residual - size / curvature * product
        step, before = precondition(residual), size
        size = residual @ step
        direction = step + size / before * direction
    warnings.warn("the fit did not converge: scale X, or add a penalty", ConvergenceWarning, 2)
    return solution


def _scaling(squares: Floats) -> Map:
    """Most columns keep their size, so that the solution is still the one of least norm."""
    typical = np.median(squares[squares > 0]) if squares.any() else 1.0
    is_large = squares > _DWARFING**2 * typical
    factors = typical / np.where(is_large, squares, typical)
    return lambda residual: factors * residual


def _pseudo_inverse(gram: Floats, squares: Floats, alpha: float) -> Map:
    """Columns are scaled to find the dependent ones, but the least norm is that of the unscaled."""
    scales = 1 / np.sqrt(np.where(squares + alpha > 0, squares + alpha, 1.0))
    scaled = (gram + alpha * np.eye(len(gram))) * scales[:, None] * scales
    values, vectors = np.linalg.eigh(scaled)
    is_kept = values > _ROUNDING * max(values[-1], 1.0)
    null = np.linalg.qr(scales[:, None] * vectors[:, ~is_kept])[0]
    root = scales[:, None] * vectors[:, is_kept] / np.sqrt(values[is_kept])
    root -= null @ (null.T @ root)
    return lambda residual: root @ (root.T @ residual)


def _of_x(block: Block) -> Any:
    return summed_up(block, Moments)


def _of_y(block: Block) -> Any:
    assert block.y is not None
    y = block.y if block.y.ndim == 2 else block.y[:, None]
    return summed_up(Block(y, None, block.weights), Moments)


def _shifted(block: Block, shift: Floats, y_mean: Floats) -> Block:
    """The block in float64, less `shift`, with centred targets and a weight for each row."""
    assert block.y is not None
    x = sparse.csr_array(block.x).astype(np.float64, copy=False)
    if shift.any():
        x = x - sparse.csr_array(np.ones((block.rows, 1))) @ sparse.csr_array(shift[None])
    return Block(x, block.y.reshape(block.rows, len(y_mean)) - y_mean, block.shares())


def _centred_product(block: Block, mean: Floats, factors: Floats) -> Floats:
    weighted = (factors.T * block.shares()).T
    product: Floats = block.x.T @ weighted - np.multiply.outer(mean, weighted.sum(axis=0))
    return product


def _transposed_product(block: Block, mean: Floats) -> Floats:
    assert block.y is not None
    return _centred_product(block, mean, block.y)


def _gram_times(block: Block, mean: Floats, vector: Floats) -> Floats:
    return _centred_product(block, mean, block.x @ vector - mean @ vector)


def _gram(block: Block) -> Any:
    return block.x.T @ sparse.csr_array(block.x.multiply(block.shares()[:, None]))
