import numpy as np
import pandas as pd
import pytest
from hypothesis import given, strategies as st
from numpy.testing import assert_array_equal
from scipy import sparse
from sklearn.metrics import adjusted_rand_score

from metriclearn.validation import (
    assured_gain,
    clearly_best,
    find_copies,
    find_units,
    hold_out,
    make_folds,
    read_groups,
    standard_error,
    time_folds,
)
from tests.support import seeds


@pytest.mark.parametrize("n_features", [3, 40])
@pytest.mark.parametrize(("n_copies", "noise"), [(6, 0), (2, 1e-3), (70, 1e-3), (3, 1e-2)])
def test_copies_are_found_in_any_number_and_in_any_units(n_features, n_copies, noise):
    rng = np.random.default_rng(0)
    origins = rng.permutation(np.r_[np.arange(40).repeat(n_copies), 40:100])
    X = rng.normal(size=(100, n_features))[origins]
    X += noise * rng.normal(size=X.shape)
    X[origins == 99] = 9999
    units = find_copies(1e6 + X * 10.0 ** rng.integers(-3, 4, n_features))
    assert adjusted_rand_score(origins, units) > 0.9


def test_sparse_copies_are_found():
    X = sparse.random_array((50, 40_000), density=0.001, rng=0, format="csr")
    origins = np.arange(120) % 50
    assert adjusted_rand_score(origins, find_copies(X[origins])) == 1


def test_independent_rows_stay_apart():
    rng = np.random.default_rng(0)
    categories = np.hstack([np.eye(n)[rng.integers(n, size=600)] for n in (2, 3, 5)])
    tight_classes = np.eye(3).repeat(200, axis=0) + 1e-3 * rng.normal(size=(600, 3))
    for X in (categories, tight_classes, rng.normal(size=(600, 2)), np.ones((600, 2))):
        assert len(set(find_copies(X))) > 580


@given(seeds, st.integers(2, 6), st.sampled_from(["classes", "numbers", None]))
def test_no_split_parts_a_group_or_a_copy(seed, n_folds, kind):
    rng = np.random.default_rng(seed)
    X, groups = rng.normal(size=(60, 4)), rng.integers(30, size=60)
    X[:5] = X[5:10]
    strata = {"classes": rng.integers(9, size=60), "numbers": X[:, 0], None: None}[kind]
    units = find_units(X, groups)
    folds = make_folds(units, n_folds, rng, strata)
    assert_array_equal(np.sort(np.concatenate([fold.held for fold in folds])), np.arange(60))
    for training, held in [*folds, hold_out(units, 0.3, rng, strata)]:
        assert len(training) + len(held) == 60
        assert not set(groups[training]) & set(groups[held])
        assert not set(X[training, 0]) & set(X[held, 0])


def test_folds_share_out_a_rare_class_whatever_the_order_of_the_rows():
    rng = np.random.default_rng(0)
    X, y, order = rng.normal(size=(90, 3)), np.arange(90) < 3, rng.permutation(90)
    first, second = (
        make_folds(find_units(X[rows]), 3, np.random.default_rng(0), y[rows])
        for rows in (slice(None), order)
    )
    assert [y[fold.held].sum() for fold in first] == [1, 1, 1]
    assert [set(fold.held) for fold in first] == [set(order[fold.held]) for fold in second]


def test_a_hold_out_leaves_enough_on_both_sides():
    y = np.repeat([0, 1, 2], [3, 4, 50])
    held = hold_out(np.arange(57), 0.2, np.random.default_rng(0), y, least=2).held
    assert np.bincount(y[held]).tolist() == [0, 2, 10]


@given(seeds)
def test_time_folds_learn_only_from_the_past(seed):
    times = np.random.default_rng(seed).integers(12, size=80)
    folds = time_folds(times, 3)
    assert len(folds) == 3
    for training, held in folds:
        assert times[training].max() < times[held].min()


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        (["a", "b"], "each of 3 rows"),
        (pd.Series(["a", None, "b"]), "missing for 1 rows.*position 1"),
        ([7, 7, 7], "only one group"),
    ],
)
def test_bad_groups_are_named(groups, message):
    with pytest.raises(ValueError, match=message):
        read_groups(groups, 3)


def test_copies_add_no_certainty():
    gains, units = np.random.default_rng(0).normal(size=30), np.arange(30).repeat(9)
    assert standard_error(gains) == pytest.approx(gains.std() / np.sqrt(30))
    assert assured_gain(gains[units], units=units) == pytest.approx(assured_gain(gains))


def test_a_real_gain_wins_and_luck_seldom_does_among_any_number_of_candidates():
    rng = np.random.default_rng(0)
    for n_candidates in (2, 12):
        winners = [clearly_best(rng.normal(size=(n_candidates, 40))) for _ in range(200)]
        assert np.count_nonzero(winners) < 0.2 * 200
    assert clearly_best(rng.normal(size=(3, 200)) - [[0], [0], [0.5]]) == 2
    assert clearly_best(np.ones((3, 5))) == 0
