"""The data and the comparisons that the tests of ferrolane.dask share."""

import uuid

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ferrolane

da = pytest.importorskip("dask.array")

ROWS = 600
UNEVEN = (0, 1, 250, 0, 49, 300, 0)
NAMES = ["LinearRegression", "Ridge", "KMeans"]


def clustered_rows(rng):
    return rng.normal(size=(ROWS, 4)) + 4 * rng.normal(size=(5, 4))[rng.integers(5, size=ROWS)]


def linear_targets(rng, X):
    return X @ [1.0, -2.0, 0.5, 3.0] + 7 + rng.normal(size=ROWS)


def spread(values, rows=UNEVEN, columns=-1):
    return da.from_array(values, chunks=(rows, columns)[: values.ndim])


def of_unknown_size(values, rows=200, columns=-1):
    return spread(values, rows, columns)[spread(np.ones(len(values), bool), rows)]


def pair(name, **parameters):
    if name == "KMeans":
        parameters = {"n_clusters": 3, "random_state": 0} | parameters
    return getattr(ferrolane.dask, name)(**parameters), getattr(ferrolane, name)(**parameters)


def assert_same_fit(ours, theirs, tolerance=1e-9):
    assert vars(ours).keys() == vars(theirs).keys()
    for name, expected in vars(theirs).items():
        if name.endswith("_"):
            found, expected = np.asarray(getattr(ours, name)), np.asarray(expected)
            assert (found.shape, found.dtype) == (expected.shape, expected.dtype), name
            if expected.dtype.kind == "f":
                assert_allclose(found, expected, tolerance, tolerance, err_msg=name)
            else:
                assert_array_equal(found, expected, name)


def array_declaring(dtype, blocks, lengths=None):
    """An array of these blocks, whatever their types and lengths."""
    name, row = f"declared-{uuid.uuid4()}", blocks[0].shape[1:]
    graph = {(name, i, *[0] * len(row)): block for i, block in enumerate(blocks)}
    return da.Array(graph, name, (tuple(lengths or map(len, blocks)), *((n,) for n in row)), dtype)
