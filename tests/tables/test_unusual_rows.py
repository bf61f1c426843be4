"""Novel queries, rare classes, and wild or skewed targets."""

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import kstest

from metriclearn import MetricClassifier, MetricRegressor
from metriclearn.tables._target_limits import find_range, find_wild_rows
from tests.support import seeds
from tests.tables.support import QUICK, coverage

SHORT = QUICK | {"n_steps": 15}
ROWS, NOISE = np.split(np.random.default_rng(0).normal(size=(2000, 4)), [3], axis=1)
Y = 14 + ROWS[:, 0] + np.sin(ROWS[:, 1]) + 0.3 * NOISE[:, 0]


@pytest.fixture(scope="module")
def model():
    return MetricRegressor(**SHORT).fit(ROWS[:300], Y[:300])


def test_novelty_is_uniform_on_rows_like_the_training_rows(model):
    assert kstest(model.novelty(ROWS[300:]), "uniform").statistic < 0.1


@pytest.mark.parametrize("far", [[20, 0, 0], [0, -20, 0], [0, 0, 300], [0, 0, np.inf]])
def test_a_far_row_is_novel_and_gets_at_least_the_targets_own_spread(model, far):
    """The last column says nothing of the target, so the metric ignores it."""
    assert model.novelty([far]) == 1
    low, high = model.predict_interval([far])[0]
    assert np.mean((low <= Y[:300]) & (Y[:300] <= high)) > 0.88


def test_a_gap_that_training_never_had_costs_what_its_column_predicts(model):
    for column, widest in [(0, 4.5), (2, 1.6)]:
        gaps = np.where(np.arange(3) == column, np.nan, ROWS[300:600])
        assert coverage(model, gaps, Y[300:600]) > 0.85
        assert np.ptp(model.predict_interval(gaps), axis=1).mean() < widest


def test_a_far_row_gets_the_base_rates_but_one_just_outside_does_not():
    x = np.linspace(0, 1, 200)[:, None]
    model = MetricClassifier(**QUICK).fit(x, x[:, 0] > 0.75)
    assert_allclose(model.predict_proba([[1.01], [30]])[:, 1], [1, 0.25], atol=0.03)


def test_an_interval_holds_a_line_that_goes_on():
    t = np.arange(200.0)
    model = MetricRegressor(**SHORT).fit(t[:, None], t + NOISE[:200, 0])
    assert coverage(model, [[300]], 300) == 1


def test_a_tight_rare_class_is_predicted_among_noisy_ones():
    rows = np.r_[ROWS[:1200], [0, 0, 6] + 0.2 * ROWS[1200:1208]]
    model = MetricClassifier(**SHORT).fit(rows, np.r_[NOISE[:1200, 0] > 0, [2] * 8])
    assert (model.predict([0, 0, 6] + 0.2 * ROWS[1300:1330]) == 2).all()
    assert model.predict_proba(ROWS[1400:])[:, 2].mean() < 0.01


def test_a_wild_target_changes_little(model):
    with pytest.warns(UserWarning, match="9999.0 at position 7"):
        wild = MetricRegressor(**SHORT).fit(ROWS[:300], np.r_[Y[:7], 9999, Y[8:300]])
    errors = [np.median(np.abs(each.predict(ROWS[300:]) - Y[300:])) for each in (model, wild)]
    assert errors[1] < 1.1 * errors[0]
    assert_array_equal(wild.wild_rows_, [7])
    kept = MetricRegressor(drop_wild_targets=False, **QUICK).fit(ROWS[:30], np.r_[9999, Y[1:30]])
    assert not len(kept.wild_rows_)


@pytest.mark.parametrize(
    ("y", "n_wild"),
    [
        (np.r_[9999, -500, Y[2:]], 2),
        (np.where(np.arange(2000) < 60, -999, Y), 60),
        (np.where(ROWS[:, 2] > 2.5, 1000, 1) * Y, 0),  # a column accounts for them
        (np.where(np.arange(2000) < 60, 1000, 1) * Y, 0),  # too many to be slips
        (np.where(np.arange(2000) < 9, Y, 0), 0),  # they are all that there is to predict
        (np.exp(2 * NOISE[:, 0]), 0),
    ],
)
def test_which_targets_are_wild(y, n_wild):
    assert_array_equal(find_wild_rows(ROWS, y[:, None], np.ones(2000)), np.arange(n_wild))


@settings(max_examples=20)
@given(seeds, st.sampled_from([-1, 1]), st.sampled_from([None, 0, 1]))
def test_the_range_holds_every_target_and_mirrors_with_it(seed, sign, decimals):
    y = np.random.default_rng(seed).normal(seed % 4, 0.3, size=(50, 2))
    y = sign * (y if decimals is None else y.round(decimals))
    low, high = find_range("auto", y).T
    assert ((low <= y) & (y <= high)).all()
    assert_array_equal(find_range("auto", -y), np.c_[-high, -low])


def test_counts_keep_to_their_bounds():
    counts = np.random.default_rng(0).poisson(np.exp(ROWS[:, 0] - 2))
    model = MetricRegressor(**QUICK).fit(ROWS[:300], counts[:300])
    assert_array_equal(model.target_range_, [[0, np.inf]])
    assert model.predict_interval(ROWS[300:]).min() == 0 <= model.predict(ROWS[300:]).min()
    assert coverage(model, ROWS[300:], counts[300:]) > 0.86


@pytest.mark.parametrize(
    ("bounds", "message"), [((0, 15), "past target_range"), ((1, 0), "must be"), (0, "must be")]
)
def test_a_bad_range_is_refused(bounds, message):
    with pytest.raises(ValueError, match=message):
        MetricRegressor(target_range=bounds).fit(ROWS[:50], Y[:50])


def test_skewed_prices_are_covered_in_every_fifth():
    prices = np.exp((Y - 14) / 1.5)
    model = MetricRegressor(**SHORT).fit(ROWS[:500], prices[:500])
    for fifth in np.array_split(500 + np.argsort(model.predict(ROWS[500:])), 5):
        assert coverage(model, ROWS[fifth], prices[fifth]) == pytest.approx(0.9, abs=0.07)
