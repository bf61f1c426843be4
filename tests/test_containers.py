"""Masks, missing markers, mixed labels and tensors mean the same at every entry point."""

from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from hypothesis import given, strategies as st
from numpy.testing import assert_array_equal

from metriclearn import ITML, MLKR, MMC, RCA, constraints, distances, metrics
from metriclearn._validation import read_labels, unwrap
from tests.support import LEARNERS, assert_same_metric, build, small_problem

X, Y = small_problem(0)
HOLE = np.arange(X.size).reshape(X.shape) == 7
PAIRS, SAME = constraints.pairs_from_labels(Y, 12, random_state=0)
TRIPLETS = constraints.triplets_from_labels(Y, 30, random_state=0)
DATES = np.where(HOLE, np.datetime64("NaT", "s"), (100 * X).astype("M8[s]"))
INCOMPLETE = {
    "masked": np.ma.masked_equal(np.where(HOLE, -9999, X), -9999),
    "masked integers": np.ma.array(X.astype(int), mask=HOLE),
    "masked rows": list(np.ma.array(X, mask=HOLE)),
    "NA in an array": np.where(HOLE, pd.NA, X),
    "NA in a list": np.where(HOLE, pd.NA, X).tolist(),
    "NA in a frame": pd.DataFrame(np.where(HOLE, pd.NA, X)),
    "NaT in an array": DATES,
    "NaT in a frame": pd.DataFrame(DATES),
}
ON_ROWS = [
    lambda rows: RCA().fit(X, Y).transform(rows),
    lambda rows: ITML(random_state=0).fit(X, Y).partial_fit(rows, Y).components_,
    lambda rows: distances.pairwise_distances(X, rows),
    lambda rows: distances.nearest_neighbors(rows),
    lambda rows: constraints.target_neighbors(rows, Y),
    lambda rows: metrics.map_at_r(rows, Y),
    lambda rows: metrics.recall_at_k(X, Y, references=(rows, Y)),
    lambda rows: metrics.triplet_accuracy(rows, TRIPLETS),
    lambda rows: metrics.one_shot_accuracy(rows, Y, 2, n_trials=20),
]


def masked(values):
    return np.ma.array(values, mask=np.arange(np.size(values)).reshape(np.shape(values)) == 1)


@pytest.mark.parametrize("rows", INCOMPLETE.values(), ids=INCOMPLETE)
def test_a_missing_value_is_refused_however_it_is_spelled(rows):
    for learner in LEARNERS:
        with pytest.raises(ValueError, match=r"missing value|NaN"):
            build(learner).fit(rows, Y)
    for call in ON_ROWS:
        with pytest.raises(ValueError, match=r"missing value|NaN"):
            call(rows)


def test_the_error_says_where_the_missing_value_is():
    with pytest.raises(ValueError, match=r"masked.* at position \[2, 1\]"):
        RCA().fit(INCOMPLETE["masked"], Y)


@pytest.mark.parametrize(
    "call",
    [
        lambda: RCA().fit(X, masked(Y)),
        lambda: RCA().fit(X, masked(Y.astype(str))),
        lambda: RCA().fit(X, list(masked(Y.astype(str)))),
        lambda: RCA().fit_chunks(X, masked(Y)),
        lambda: MLKR().fit(X, masked(X[:, 0])),
        lambda: MLKR().fit(X, [pd.NA, *X[1:, 0]]),
        lambda: MMC().fit_pairs(X, masked(PAIRS), SAME),
        lambda: MMC().fit_pairs(X, PAIRS, masked(SAME)),
        lambda: MMC().fit_pairs(X, PAIRS, pd.array([pd.NA, *SAME[1:]], "boolean")),
        lambda: MMC().fit_pairs(X, PAIRS, SAME, masked(np.ones(24))),
        lambda: metrics.equal_error_rate(SAME, masked(X[:, 0])),
        lambda: constraints.pairs_from_labels(masked(Y)),
    ],
)
def test_missing_labels_indices_and_weights_are_refused(call):
    with pytest.raises(ValueError, match="missing"):
        call()


def test_an_empty_mask_and_decimals_change_nothing():
    expected, decimals = RCA().fit(X.round(2), Y), [[Decimal(f"{v:.2f}") for v in row] for row in X]
    frame = pl.DataFrame(decimals, orient="row")
    assert unwrap(frame).to_numpy().dtype == np.float64
    for rows in (np.ma.array(X.round(2)), decimals, pd.DataFrame(decimals), frame):
        assert_same_metric(RCA().fit(rows, np.ma.array(Y)), expected)
    with pytest.raises(ValueError, match="continuous"):
        RCA().fit(X, [row[0] for row in decimals])


@pytest.mark.parametrize("labels", [[1, "1", "c"], ("a", b"a", "c"), [True, "True", "c"]])
def test_labels_of_mixed_kinds_are_refused(labels):
    with pytest.raises(ValueError, match=r"mixes kinds of label: \w+ and str"):
        RCA().fit(X, labels * 8)


@given(st.lists(st.sampled_from([1, 2.0, -1, 2**53, 2**53 + 1, 2**63, 2**63 + 1]), min_size=1))
def test_distinct_numbers_are_never_merged(labels):
    classes, codes = read_labels(labels)
    assert classes[codes].tolist() == labels


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_tensors_with_gradients_give_the_result_of_their_values(dtype):
    tensor = torch.tensor(X, dtype=dtype, requires_grad=True)
    values = tensor.detach().float().numpy()
    for call in ON_ROWS:
        assert_array_equal(call(tensor), call(values))
    assert metrics.map_at_r(list(tensor), torch.tensor(Y)) == metrics.map_at_r(values, Y)
    for score in (metrics.equal_error_rate, metrics.true_accept_rate):
        assert score(torch.tensor(SAME), tensor[:, 0]) == score(SAME, values[:, 0])
