"""Small dense factorisations, and row operations that suit both dense and sparse samples."""

import hashlib

import numpy as np
from scipy import sparse
from scipy.linalg import lapack
from sklearn.utils.sparsefuncs import mean_variance_axis

from metriclearn._typing import Array, Samples

# Temporary blocks hold about this many numbers.
BLOCK_ENTRIES = 2**20
EPSILON = float(np.finfo(np.float64).eps)


def dense(rows: Samples) -> Array:
    return rows.toarray() if sparse.issparse(rows) else rows


def take_rows(rows: Samples, indices: Array) -> Samples:
    """Return ``rows[indices]``, which NumPy's ``take`` does in half the time."""
    return rows[indices] if sparse.issparse(rows) else rows.take(indices, axis=0)


def map_rows(rows: Samples, components: Array, origin: Array | None) -> Array:
    """Return ``(rows - origin) @ components.T``, without making sparse rows dense."""
    if origin is None:
        return rows @ components.T
    if sparse.issparse(rows):
        return rows @ components.T - components @ origin
    return (rows - origin) @ components.T


def squared_norms(rows: Array) -> Array:
    return np.einsum("...j,...j->...", rows, rows)


def column_moments(X: Samples) -> tuple[Array, Array]:
    """Return the means and the variances, which are 0 where values differ only by rounding."""
    with np.errstate(over="ignore", invalid="ignore"):
        if sparse.issparse(X):
            means, variances = mean_variance_axis(X, axis=0)
        else:
            sums, squares = np.zeros((2, X.shape[1]))
            for shifted in (X[i : i + 4096] - X[0] for i in range(0, len(X), 4096)):
                sums += np.einsum("ij->j", shifted)
                squares += np.einsum("ij,ij->j", shifted, shifted)
            means, variances = X[0] + sums / len(X), squares / len(X) - (sums / len(X)) ** 2
        variances[variances <= np.maximum((1e-15 * means) ** 2, 1e-280)] = 0
    return means, variances


def content_keys(rows: Samples) -> Array:
    """Hash each row to one number, in an order that scaling or shifting all rows keeps."""
    direction = np.random.default_rng(0).uniform(1, 2, rows.shape[1])
    if sparse.issparse(rows):
        return rows @ direction
    # BLAS would round a row's sum differently in different positions.
    return np.einsum("ij,j->i", rows, direction)


def stable_keys(samples: Array | list[str]) -> Array:
    """Hash each string or embedding to a number that is the same on every machine."""
    contents = (
        each.encode(errors="surrogatepass") if isinstance(each, str) else each.astype("<f4").data
        for each in samples
    )
    digests = (hashlib.blake2b(content, digest_size=8).digest() for content in contents)
    return np.frombuffer(b"".join(digests), "<i8")


def principal_axes(symmetric: Array) -> tuple[Array, Array]:
    """Return the eigenvalues in falling order, and the eigenvectors as columns."""
    values, vectors = np.linalg.eigh(symmetric)
    return values[::-1], np.ascontiguousarray(vectors[:, ::-1])


def cholesky(symmetric: Array) -> Array | None:
    """Return the upper Cholesky factor, or None if the matrix is not positive definite."""
    factor, failure = lapack.dpotrf(symmetric.T)
    return None if failure else factor


def log_det(upper: Array) -> float:
    """Return the log-determinant of a matrix from its Cholesky factor."""
    return 2 * float(np.log(np.diag(upper)).sum())


def cholesky_inverse(upper: Array) -> Array:
    inverse_factor, _ = lapack.dtrtri(upper)
    return inverse_factor @ inverse_factor.T


def psd_factor(matrix: Array) -> Array:
    """Return a square L for which LᵀL is the nearest positive semidefinite matrix."""
    values, vectors = principal_axes(matrix)
    return np.sqrt(np.maximum(values, 0))[:, None] * vectors.T


def in_zeros(rows: Array, columns: Array | slice, n_rows: int, n_columns: int) -> Array:
    """Put the leading rows of a map into some columns of a matrix of zeros."""
    # In C order, SciPy would copy a wide map for every product with sparse rows.
    matrix = np.zeros((n_rows, n_columns), order="F" if n_columns > 16 * n_rows else "C")
    matrix[: len(rows), columns] = rows
    return matrix


def fix_signs(rows: Array) -> Array:
    """Make each row's largest entry positive."""
    largest = rows[np.arange(len(rows)), np.abs(rows).argmax(axis=1)]
    return np.where(largest < 0, -1.0, 1.0)[:, None] * rows
