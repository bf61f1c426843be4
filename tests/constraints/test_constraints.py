from itertools import combinations

import numpy as np
import pytest
from hypothesis import given, strategies as st
from numpy.testing import assert_array_equal

from metriclearn.constraints import (
    impostors,
    pairs_from_labels,
    target_neighbors,
    triplets_from_labels,
)
from tests.oracles import squared_distances, target_pairs
from tests.support import seeds, small_problem

labels = st.lists(st.integers(-1, 2), max_size=12).map(lambda rest: np.array([0, 1, 0, *rest]))


@given(labels)
def test_few_rows_give_every_pair_once(y):
    pairs, same = pairs_from_labels(y)
    assert sorted(map(tuple, np.sort(pairs))) == list(combinations(range(len(y)), 2))
    assert_array_equal(same, y[pairs[:, 0]] == y[pairs[:, 1]])


@given(labels)
def test_few_rows_give_every_triplet_once(y):
    rows = range(len(y))
    expected = [
        (a, p, n) for a in rows for p in rows for n in rows if a != p and y[a] == y[p] != y[n]
    ]
    assert sorted(map(tuple, triplets_from_labels(y))) == expected


def test_drawn_pairs_are_distinct_uniform_and_seeded():
    y = np.repeat([0, 1], [100, 300])
    pairs, same = pairs_from_labels(y, 5000, random_state=0)
    assert same.sum() == (~same).sum() == 5000
    assert len(np.unique(np.sort(pairs), axis=0)) == 10_000
    assert np.mean(y[pairs[same, 0]] == 0) == pytest.approx(0.1, abs=0.02)
    assert_array_equal(pairs, pairs_from_labels(y, 5000, random_state=0)[0])


def test_the_default_number_of_constraints_is_bounded():
    y = np.arange(100_000) % 7
    assert len(pairs_from_labels(y)[0]) == 400_000
    assert len(triplets_from_labels(y)) == 200_000


@given(seeds, st.integers(1, 4), st.floats(0, 3))
def test_targets_and_impostors_match_literal_loops(seed, k, margin):
    X, y = small_problem(seed, n_rows=45)
    L = np.random.default_rng(seed).normal(size=(2, 3))
    targets = target_pairs(X @ L.T, y, k)
    assert_array_equal(target_neighbors(X, y, k, matrix=L.T @ L), targets)
    squares = squared_distances(X @ L.T, X @ L.T)
    reach = margin + squares[targets[:, 0], targets[:, 1]].reshape(-1, k).max(axis=1)
    expected = np.argwhere((squares < reach[:, None]) & (y[:, None] != y))
    assert_array_equal(impostors(X, y, k, margin=margin, matrix=L.T @ L), expected)


def test_small_classes_get_fewer_targets_and_one_warning():
    y = np.repeat([0, 1, 2, 3], [1, 2, 3, 9])
    X = np.random.default_rng(0).normal(size=(15, 2))
    with pytest.warns(UserWarning, match="3 of 4 classes") as caught:
        found = target_neighbors(X, y)
    assert len(caught) == 1
    assert_array_equal(found, target_pairs(X, y))


@pytest.mark.parametrize("draw", [pairs_from_labels, triplets_from_labels])
def test_labels_with_no_two_alike_are_refused(draw):
    with pytest.raises(ValueError, match="only one sample"):
        draw([0, 1, 2])


def test_any_long_run_of_pairs_or_triplets_holds_every_class():
    y = np.repeat(np.arange(4), 50)
    pairs, same = pairs_from_labels(y, 1000, random_state=0)
    triplets = triplets_from_labels(y, 1000, random_state=0)
    for listed in (pairs[same], pairs[~same], triplets):
        assert all(set(y[fold].ravel()) == set(y) for fold in np.split(listed, 10))
