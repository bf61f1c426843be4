"""The recursive feature machine."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse

from metriclearn import RFM
from tests.support import assert_same_metric, assert_usable, blobs, held_out_accuracy


@pytest.mark.parametrize("diagonal", [True, False])
def test_loud_noise_and_offsets_do_not_matter(diagonal):
    def change(X):
        return X * np.r_[np.ones(9), 1e4] + 1e6

    assert held_out_accuracy(RFM(diagonal=diagonal), change) > 0.95


def test_a_full_matrix_finds_a_slanted_direction():
    X, direction = np.random.default_rng(0).normal(size=(200, 6)), np.r_[1, -1, 1, 0, 0, 0] / 3**0.5
    model = RFM(n_components=1).fit(X, np.sin(2 * X @ direction))
    assert abs(model.components_[0] @ direction) > 0.98 * np.linalg.norm(model.components_)


def test_a_diagonal_matrix_serves_every_output():
    X = np.random.default_rng(0).normal(size=(100, 5))
    A = RFM(diagonal=True).fit(X, np.c_[X[:, 1] ** 2, 1e6 * X[:, 4]]).get_mahalanobis_matrix()
    assert_array_equal(A, np.diag(np.diag(A)))
    assert min(A[1, 1], A[4, 4]) > 10 * max(A[0, 0], A[2, 2], A[3, 3])


def test_row_order_and_sparsity_do_not_matter():
    X, y = blobs(n_rows=60)
    X[:, 5] = 3
    expected = RFM(n_steps=5).fit(X, y)
    assert_same_metric(RFM(n_steps=5).fit(sparse.csr_array(X[::-1]), y[::-1]), expected)
    assert not expected.components_[:, 5].any()
    assert (np.diff(expected.transform(X).var(axis=0)) <= 1e-12).all()


@pytest.mark.parametrize(
    ("y", "expected"),
    [
        (np.arange(30) % 3, "classes"),
        (np.arange(30) // 2, "classes"),
        (list("abc") * 10, "classes"),
        (np.arange(30), "numbers"),
        (np.arange(30) % 3 / 2, "numbers"),
    ],
)
def test_the_type_of_target_is_recognised(y, expected):
    assert RFM(n_steps=1).fit(blobs(n_rows=30)[0], y).target_type_ == expected


@pytest.mark.parametrize("X", [np.eye(3)[np.arange(30) % 3], np.eye(30, 90)])
def test_degenerate_rows_give_a_usable_metric(X):
    assert_usable(RFM().fit(X, np.arange(30) % 3), X)
