import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from metriclearn.distances import (
    _neighbors,
    nearest_neighbors,
    paired_distances,
    pairwise_distances,
)
from tests.oracles import squared_distances
from tests.support import seeds

dtypes = st.sampled_from([np.float32, np.float64])
sizes = st.sampled_from([1, 2, 7, 63, 64, 65, 257, 400, 800])
widths = st.sampled_from([1, 3, 8, 33])
offsets = st.sampled_from([0, 1e3])


def precision(dtype):
    return 1e-4 if dtype == np.float32 else 1e-11


def assert_neighbours(found, squares, k):
    expected = np.argsort(squares, axis=1, kind="stable")[:, :k]
    assert_array_equal(found[1], expected)
    assert_allclose(found[0], np.sqrt(np.take_along_axis(squares, expected, axis=1)), rtol=1e-6)


@given(seeds, sizes, sizes, widths, dtypes, offsets)
def test_pairwise_distances_match_the_literal_formula(seed, n_a, n_b, width, dtype, offset):
    rng = np.random.default_rng(seed)
    A, B = ((offset + rng.normal(size=(n, width))).astype(dtype) for n in (n_a, n_b))
    found = pairwise_distances(A, B, squared=True)
    assert found.dtype == dtype
    assert_allclose(found, squared_distances(A, B), rtol=precision(dtype))


@given(seeds, sizes, widths, dtypes)
def test_distances_within_one_set_are_symmetric_with_a_zero_diagonal(seed, n, width, dtype):
    A = np.random.default_rng(seed).normal(size=(n, width)).astype(dtype)
    found = pairwise_distances(A)
    assert_array_equal(found, found.T)
    assert_allclose(found, np.sqrt(squared_distances(A, A)), rtol=precision(dtype))


@given(seeds, st.integers(1, 4), st.sampled_from([0, 6]))
def test_every_function_honours_a_matrix(seed, rank, decades):
    rng = np.random.default_rng(seed)
    units = 10 ** rng.uniform(-decades, decades, 4)
    A, B = rng.normal(size=(2, 30, 4)) * units
    L = rng.normal(size=(rank, 4)) / units
    squares = squared_distances(A @ L.T, B @ L.T)
    options = {"matrix": L.T @ L, "squared": True}
    assert_allclose(pairwise_distances(A, B, **options), squares, atol=1e-9)
    assert_allclose(paired_distances(A, B, **options), np.diag(squares), atol=1e-9)
    found, _ = nearest_neighbors(B, A, 3, matrix=L.T @ L)
    assert_allclose(found**2, np.sort(squares)[:, :3], atol=1e-9)


@settings(max_examples=60)
@given(seeds, sizes, widths, dtypes, offsets, st.integers(1, 70), st.booleans())
def test_neighbours_match_a_full_sort_and_ties_go_to_the_lower_index(
    seed, n, width, dtype, offset, k, tied
):
    rng = np.random.default_rng(seed)
    rows = rng.integers(3, size=(n + 20, width)) if tied else rng.normal(size=(n + 20, width))
    rows = (rows + offset).astype(dtype)
    X, queries, k = rows[:n], rows[n:], min(k, n)
    found = nearest_neighbors(X, queries, k)
    assert found[0].dtype == dtype
    assert_neighbours(found, squared_distances(queries, X), k)


def test_no_row_is_its_own_neighbour_even_among_duplicates():
    X = np.repeat(np.arange(100.0), 3)[:, None]
    assert_neighbours(nearest_neighbors(X, None, 4), squared_distances(X, X) + 1e9 * np.eye(300), 4)


@pytest.mark.parametrize("scale", [1e-100, 1.0, 1e100])
@pytest.mark.parametrize("apart", [1e4, 1e9])
def test_neighbours_are_exact_where_float32_cannot_tell_them_apart(scale, apart):
    rng = np.random.default_rng(0)
    X = scale * (rng.normal(size=(2500, 3)) + apart * rng.integers(2, size=(2500, 1)))
    assert_neighbours(nearest_neighbors(X, X[:50], 3), squared_distances(X[:50], X), 3)


def test_a_query_far_outside_the_data_still_finds_its_neighbours():
    X = np.random.default_rng(0).normal(size=(100, 2))
    queries = np.array([[1e9, 0], [1e60, 0], [0, 0]])
    assert_neighbours(nearest_neighbors(X, queries, 2), squared_distances(queries, X), 2)


def test_sparse_rows_give_the_dense_result(monkeypatch):
    monkeypatch.setattr(_neighbors, "BLOCK_ENTRIES", 30)  # parts with fewer rows than neighbours
    X = sparse.random_array((90, 20), density=0.2, random_state=0).tocsr()
    rows = X.toarray()
    assert_allclose(pairwise_distances(X), pairwise_distances(rows))
    assert_allclose(paired_distances(X[:9], rows[9:18]), paired_distances(rows[:9], rows[9:18]))
    assert_neighbours(
        nearest_neighbors(X, None, 8), squared_distances(rows, rows) + 99 * np.eye(90), 8
    )


def test_unsigned_bytes_do_not_wrap_around():
    A, B = np.array([[0]], np.uint8), np.array([[255]], np.uint8)
    assert (
        paired_distances(A, B) == pairwise_distances(A, B) == nearest_neighbors(A, B, 1)[0] == 255
    )


def test_neighbour_search_holds_no_square_array():
    X = np.random.default_rng(0).normal(size=(20_000, 4))
    nearest_neighbors(X[:50])
    tracemalloc.start()
    nearest_neighbors(X, n_jobs=2)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 20e6


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda X: nearest_neighbors(X, None, 5), "only 4 rows"),
        (lambda X: nearest_neighbors(X, None, 0), "n_neighbors"),
        (lambda X: nearest_neighbors(X, None, 1, n_jobs=0), "n_jobs"),
        (lambda X: nearest_neighbors(X * 1e200, None, 1), "overflow"),
        (lambda X: pairwise_distances(X * 1e200), "overflow"),
        (lambda X: pairwise_distances(X, X[:, :1]), "2 and 1 features"),
        (lambda X: pairwise_distances(X * np.nan), "NaN"),
        (lambda X: paired_distances(X, X[:2]), "same number of rows"),
        (lambda X: pairwise_distances(X, matrix=np.eye(3)), "shape"),
        (lambda X: pairwise_distances(X, matrix=[[1, 2], [2, 1]]), "semidefinite"),
        (lambda X: pairwise_distances(X, matrix=[[1, 0.5], [0, 1]]), "symmetric"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(np.arange(10.0).reshape(5, 2))
