"""One sparse matrix in every form that SciPy can hold it in."""

import numpy as np
from scipy import sparse


def random_sparse(rng, rows, features, density=0.2):
    """Dense values that are mostly zero, with an empty row and an empty column."""
    X = rng.normal(size=(rows, features)) * (rng.random((rows, features)) < density)
    X[rows // 2], X[:, features // 2] = 0, 0
    return X


def one_hot(rng, rows, levels):
    return np.hstack([np.eye(count)[rng.integers(count, size=rows)] for count in levels])


def raw(data, indices, indptr, shape, cls=sparse.csr_array):
    """A matrix of exactly these arrays, which SciPy has not checked."""
    X = cls(shape)
    X.data, X.indices, X.indptr = np.asarray(data, float), np.asarray(indices), np.asarray(indptr)
    return X


def unsorted_and_repeated(dense):
    """Each entry is stored as two halves, and each row backwards."""
    X = sparse.csr_array(dense[:, ::-1])
    columns = dense.shape[1] - 1 - X.indices
    return raw(np.repeat(X.data / 2, 2), np.repeat(columns, 2), 2 * X.indptr, X.shape)


def with_arrays(convert):
    def make(dense):
        X = sparse.csr_array(dense)
        X.data, X.indices, X.indptr = (convert(array) for array in (X.data, X.indices, X.indptr))
        return X

    return make


def read_only(array):
    return np.frombuffer(array.tobytes(), array.dtype)


FORMS = {
    "csr_array": sparse.csr_array,
    "csr_matrix": sparse.csr_matrix,
    "unsorted and repeated": unsorted_and_repeated,
    "int64": with_arrays(lambda a: a.astype(np.int64) if a.dtype.kind == "i" else a),
    "read-only": with_arrays(read_only),
    "strided": with_arrays(lambda a: np.repeat(a, 2)[::2]),
    "unaligned": with_arrays(lambda a: np.frombuffer(b" " + a.tobytes(), a.dtype, offset=1)),
    "csc": sparse.csc_array,
    "coo": lambda dense: unsorted_and_repeated(dense).tocoo(),
    "bsr": sparse.bsr_array,
    "lil": sparse.lil_matrix,
    "dok": sparse.dok_array,
}
