"""Rows that depend on each other: groups, copies and time."""

import numpy as np
import pandas as pd
import pytest
import sklearn
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.model_selection import GroupKFold, cross_validate

import metriclearn as ml
from metriclearn import MetricClassifier, MetricRegressor
from tests.tables.support import QUICK, coverage

SHORT = QUICK | {"n_steps": 15}


def patients(seed, n_patients, n_visits):
    """Three columns tell the patients apart, and only "dose" says anything about a new one."""
    rng, groups = np.random.default_rng(seed), np.arange(n_patients).repeat(n_visits)
    traits = rng.normal(rng.normal(size=(n_patients, 3))[groups], 0.05)
    X = pd.DataFrame(traits).add_prefix("trait ").assign(dose=rng.normal(size=len(groups)))
    return X, rng.normal(size=n_patients)[groups] + X.dose.to_numpy(), groups


X, Y, GROUPS = patients(0, 60, 5)
X_NEW, Y_NEW, _ = patients(1, 600, 1)


@pytest.fixture(scope="module")
def grouped():
    return MetricRegressor(**SHORT).fit(X, Y, groups=GROUPS)


def test_groups_make_the_model_learn_what_carries_over(grouped):
    untold = MetricRegressor(**SHORT).fit(X, Y)
    assert grouped.feature_importances_[3] > untold.feature_importances_[3] + 0.2
    assert grouped.score(X_NEW, Y_NEW) > max(0.3, untold.score(X_NEW, Y_NEW) + 0.1)
    assert coverage(grouped, X_NEW, Y_NEW) == pytest.approx(0.9, abs=0.06)
    assert grouped.novelty(X_NEW).mean() == pytest.approx(0.5, abs=0.1)
    assert coverage(untold, X_NEW, Y_NEW) > 0.8
    assert coverage(untold.set_params(novelty_fallback=False), X_NEW, Y_NEW) < 0.6


def test_with_nothing_told_a_new_patient_gets_about_the_base_rate():
    is_ill = np.random.default_rng(0).random(60)[GROUPS] < 0.3
    model = MetricClassifier(**SHORT).fit(X, is_ill)
    assert np.median(np.abs(model.predict_proba(X_NEW)[:, 1] - is_ill.mean())) < 0.12
    next_visits = X + np.random.default_rng(1).normal(0, 0.02, X.shape)
    assert model.score(next_visits, is_ill) > 0.97


NAMES = np.char.add("P", GROUPS.astype(str))


def test_with_nothing_told_an_unseen_name_takes_away_what_the_names_predict():
    known, new = X[["dose"]].assign(who=NAMES), X_NEW[["dose"]].assign(who="P600")
    model = MetricRegressor(**SHORT).fit(known, Y)
    assert 0.85 < coverage(model, new, Y_NEW) < 0.99
    assert np.ptp(model.predict_interval(known), axis=1).mean() < 1
    assert (model.novelty(new) == 1).all()
    classifier = MetricClassifier(**QUICK).fit(known, GROUPS % 4 == 0)
    assert_allclose(classifier.predict_proba(new)[:, 1], 0.25, atol=0.05)


@pytest.mark.parametrize(
    ("name", "cells", "groups"),
    [("who", NAMES, "who"), ("who", NAMES, GROUPS), ("n", GROUPS, GROUPS), ("id", GROUPS, NAMES)],
)
def test_a_column_that_names_the_group_changes_nothing(grouped, name, cells, groups):
    model = MetricRegressor(**SHORT).fit(X.assign(**{name: cells}), Y, groups=groups)
    asked = X_NEW[:20].assign(**{name: cells[0]})
    assert_array_equal(model.predict_interval(asked), grouped.predict_interval(X_NEW[:20]))
    found = model.explain(asked[:1])
    assert_array_equal(found.cells[name][0, 1:], cells[found.indices[0]])


def test_groups_are_routed_without_a_request():
    with sklearn.config_context(enable_metadata_routing=True):
        options = {"params": {"groups": GROUPS}, "return_estimator": True, "return_indices": True}
        found = cross_validate(MetricRegressor(**QUICK), X, Y, cv=GroupKFold(2), **options)
    rows = found["indices"]["train"][0]
    direct = MetricRegressor(**QUICK).fit(X.iloc[rows], Y[rows], groups=GROUPS[rows])
    assert_array_equal(found["estimator"][0].predict(X[:5]), direct.predict(X[:5]))


@pytest.mark.parametrize("rule", ["kernel", "knn"])
def test_a_large_table_of_few_groups_is_calibrated_on_all_of_them(rule):
    model = MetricRegressor(rule=rule, max_exact_rows=120, **SHORT).fit(X, Y, groups=GROUPS)
    assert model._calibration.usual.n_units == 60
    assert coverage(model, X_NEW, Y_NEW) == pytest.approx(0.9, abs=0.07)
    assert model.kneighbors(X, 1)[0].max() < 1e-5


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        (GROUPS[1:], "each of 300 rows"),
        (np.r_[np.nan, GROUPS[1:]], "missing for 1 rows"),
        (GROUPS * 0, "only one group"),
        (GROUPS % 2, "at least 3"),
        ("patient", "not a column"),
    ],
)
def test_bad_groups_are_refused(grouped, groups, message):
    before = grouped.predict(X[:3])
    with pytest.raises(ValueError, match=message):
        grouped.fit(X, Y, groups=groups)
    assert_array_equal(grouped.predict(X[:3]), before)


@pytest.mark.parametrize(("n_copies", "jitter"), [(6, 0), (2, 1e-3)])
def test_copies_give_the_intervals_of_one_copy(n_copies, jitter):
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(750, 3))
    y = rows[:, 0] + rng.normal(size=750)
    copies = rng.normal(np.tile(rows[:150], (n_copies, 1)), jitter)
    model = MetricRegressor(**QUICK).fit(copies, np.tile(y[:150], n_copies))
    assert coverage(model, rows[150:], y[150:]) == pytest.approx(0.9, abs=0.06)
    model = MetricClassifier(**QUICK).fit(copies, np.tile(y[:150] > 0, n_copies))
    confidence = model.predict_proba(rows[150:]).max(axis=1).mean()
    assert confidence == pytest.approx(model.score(rows[150:], y[150:] > 0), abs=0.1)


def test_oversampling_a_class_is_like_weighting_it():
    rng = np.random.default_rng(0)
    is_rare = np.arange(1200) % 10 == 0
    rows = rng.normal(size=(1200, 3)) + np.outer(is_rare, [1.5, 0, 0])
    drawn = np.r_[:300, rng.choice(np.flatnonzero(is_rare[:300]), 240)]
    oversampled = MetricClassifier(**QUICK).fit(rows[drawn], is_rare[drawn])
    weighted = MetricClassifier(class_weight="balanced", **QUICK).fit(rows[:300], is_rare[:300])
    recalls = [model.predict(rows[300::10]).mean() for model in (oversampled, weighted)]
    assert min(recalls) > 0.55
    assert np.ptp(recalls) < 0.15


DAYS = np.arange(300)
NOISE = np.random.default_rng(0).normal(size=(2, 300))
DATED = pd.DataFrame(
    {
        "born": np.datetime64("1970-01-01") + np.random.default_rng(0).integers(9000, size=300),
        "day": np.datetime64("2024-01-01") + DAYS,
        "size": NOISE[0],
    }
)
SALES = 0.05 * DAYS + NOISE[0] + 0.3 * NOISE[1]


@pytest.fixture(scope="module")
def dated():
    return MetricRegressor(**SHORT).fit(DATED[:200], SALES[:200])


def test_a_trend_is_found_and_carried_forward(dated):
    assert dated.time_ == "day"
    assert dated.trend_ == pytest.approx(0.05, rel=0.25)
    assert np.abs(dated.predict(DATED[200:]) - SALES[200:]).mean() < 0.6
    assert coverage(dated, DATED[200:], SALES[200:]) > 0.8
    later = DATED.iloc[[0, 0, 0]].assign(day=DATED.day[199] + pd.to_timedelta([7, 70, 700], "D"))
    assert (np.diff(np.ptp(dated.predict_interval(later), axis=1)) > 0).all()


def test_time_changes_nothing_within_the_training_span(dated):
    plain = MetricRegressor(time=None, **SHORT).fit(DATED[:200], SALES[:200])
    asked = DATED[:200].assign(size=NOISE[1, :200])
    assert plain.time_ is None
    assert_allclose(dated.predict_interval(asked), plain.predict_interval(asked), rtol=1e-5)


def test_a_row_from_long_before_gets_a_wide_interval(dated):
    earlier = DATED.assign(day=DATED.day - pd.Timedelta(days=400))[:100]
    assert coverage(dated, earlier, SALES[:100] - 0.05 * 400) > 0.8


@pytest.mark.parametrize("stray", ["2025-01-06", "9999-12-31"])
def test_a_stray_date_does_not_hide_that_rows_are_later(stray):
    table = DATED.assign(day=DATED.day.mask(DAYS == 5, np.datetime64(stray)))
    model = MetricRegressor(**SHORT).fit(table[:200], SALES[:200])
    assert model.trend_ == pytest.approx(0.05, rel=0.3)
    assert np.abs(model.predict(DATED[200:]) - SALES[200:]).mean() < 1
    assert model.predict(table[5:6]) < 50


@pytest.mark.parametrize("placeholder", ["2099-12-31", "9999-12-31"])
def test_a_placeholder_that_the_fit_never_saw_gets_no_trend(dated, placeholder):
    assert dated.predict(DATED[:1].assign(day=np.datetime64(placeholder))) < 50
    assert dated.predict(DATED[:1].assign(day=DATED.day[0] + pd.Timedelta(days=4000))) > 100


def test_the_latest_step_of_a_rising_price_is_no_bound():
    y = np.c_[100 + DAYS // 10, np.clip(3 + NOISE[0].round(), 1, 4)]
    model = MetricRegressor(**QUICK).fit(DATED[:200], y[:200])
    assert_array_equal(model.target_range_, [[100, np.inf], [1, 4]])
    assert model.predict(DATED[-1:])[0, 0] > 123


def test_a_single_jump_is_no_trend():
    y = NOISE[0] + 3 * (DAYS > 140) + 0.3 * NOISE[1]
    model = MetricRegressor(time=0, **SHORT).fit(np.c_[DAYS, NOISE[0]][:200], y[:200])
    assert (model.time_, model.trend_) == ("x0", 0)


def test_a_trend_in_percent_spares_the_small_values():
    table = pd.DataFrame({"month": DAYS // 10, "is_large": DAYS % 2})
    y = (1 + 9 * table.is_large) * np.exp(0.03 * table.month + 0.02 * NOISE[0])
    model = MetricRegressor(time="month", **SHORT).fit(table[:240], y[:240])
    assert_allclose(model.predict(table[-2:]), np.array([1, 10]) * np.exp(0.03 * 29), rtol=0.08)


def test_later_rows_are_less_sure_where_the_rule_keeps_changing():
    is_up = NOISE[0] * np.where(DAYS // 40 % 2, 1, -1) > 0
    model = MetricClassifier(**SHORT).fit(DATED.iloc[:240, 1:], is_up[:240])
    within, later = (model.predict_proba(DATED.iloc[part, 1:]) for part in np.split(DAYS, [240]))
    assert within.max(axis=1).mean() > 0.8 > 0.65 > later.max(axis=1).mean()


def test_a_saved_model_keeps_its_trend(dated, tmp_path):
    ml.save(dated, tmp_path / "model")
    loaded = ml.load(tmp_path / "model")
    assert_array_equal(loaded.predict_interval(DATED[190:]), dated.predict_interval(DATED[190:]))


@pytest.mark.parametrize(
    ("time", "table", "message"),
    [
        ("week", DATED, "name of a column"),
        (DAYS, DATED, "make it a column"),
        ("day", DATED.assign(day=DATED.day.mask(DAYS == 3)), "missing in 1 rows"),
        ("day", DATED.assign(day=DAYS % 3), "3 distinct times"),
        ("day", DATED.assign(day=1), "its kind is 'constant'"),
        ("day", DATED.assign(day=np.where(DAYS % 2, "early", "late")), "its kind is 'category'"),
    ],
)
def test_bad_times_are_refused(time, table, message):
    with pytest.raises(ValueError, match=message):
        MetricRegressor(time=time).fit(table, SALES)


def test_auto_takes_a_date_with_gaps_and_passes_over_too_few_dates():
    gaps = DATED[:60].assign(day=DATED.day[:60].mask(DAYS[:60] % 7 == 0))
    model = MetricRegressor(**QUICK).fit(gaps, SALES[:60])
    assert model.time_ == "day"
    assert np.isfinite(model.predict_interval(gaps)).all()
    few = DATED.iloc[DAYS[:60] % 3, 1:].assign(size=NOISE[0, :60])
    assert MetricRegressor(**QUICK).fit(few, SALES[:60]).time_ is None
