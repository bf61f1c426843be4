from itertools import product

import numpy as np
import pytest
from hypothesis import given, strategies as st
from numpy.testing import assert_array_equal

from metriclearn.constraints import Answers

rows = st.integers(0, 5)


@given(st.lists(rows, min_size=6, max_size=6), st.lists(st.tuples(rows, rows), max_size=8))
def test_closure_equals_boolean_matrix_products(labels, asked):
    labels, pairs = np.array(labels) % 3, np.array(asked, int).reshape(-1, 2)
    same = labels[pairs[:, 0]] == labels[pairs[:, 1]]
    linked, split = np.eye(6, dtype=bool), np.zeros((6, 6), bool)
    for (first, second), answer in zip(pairs, same, strict=True):
        (linked if answer else split)[[first, second], [second, first]] = True
    linked = np.linalg.matrix_power(linked, 6)
    every = np.array(list(product(range(6), repeat=2)))
    expected = linked.astype(int) - linked @ split @ linked
    assert_array_equal(Answers(pairs, same, 6).implied(every), expected.ravel())


def test_two_tables_count_their_rows_apart():
    answers = Answers([[0, 0], [1, 0], [1, 1]], [True, True, False], 2, n_right=3)
    assert answers.implied(np.array([[0, 1], [1, 0], [0, 2]])).tolist() == [-1, 1, 0]


@pytest.mark.parametrize(
    ("pairs", "n_right", "named"),
    [
        ([[0, 1], [4, 5], [2, 1], [0, 2]], None, r"\(0, 2\) is marked.* \(0, 1\), \(2, 1\) links"),
        ([[0, 1], [2, 1], [2, 0], [0, 0]], 2, r"\(0, 0\) is marked.* \(0, 1\), \(2, 1\), \(2, 0\)"),
        ([[0, 1], [1, 0]], None, r"\(1, 0\) is marked.* \(0, 1\) links"),
        ([[3, 3]], None, r"\(3, 3\) is marked as different, but that is one row"),
    ],
)
def test_a_contradiction_names_its_pairs(pairs, n_right, named):
    with pytest.raises(ValueError, match=named):
        Answers(pairs, np.arange(len(pairs)) < len(pairs) - 1, 6, n_right)
