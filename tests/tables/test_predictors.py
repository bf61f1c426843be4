"""MetricClassifier and MetricRegressor."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist
from sklearn.base import clone
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils import estimator_checks

import metriclearn as ml
from metriclearn import MetricClassifier, MetricRegressor, TableEncoder, plot
from metriclearn.kernel_machine import _machine as _kernel_machine
from tests.support import seeds
from tests.tables.support import QUICK


def orders(seed, n_rows):
    """A messy table, and a signal that depends on its first two columns."""
    rng = np.random.default_rng(seed)
    size, shop = rng.normal(size=n_rows), rng.integers(3, size=n_rows)
    table = {
        "size": np.exp(2 * size),
        "shop": np.array(["north", "south", None])[shop],
        "noise": np.where(rng.random(n_rows) < 0.1, np.nan, rng.normal(size=n_rows)),
        "day": np.datetime64("2024-01-01") + rng.integers(6, size=n_rows),
        "order_id": np.arange(n_rows),
    }
    return pd.DataFrame(table), 2 * np.sin(1.5 * size) + 2 * (shop - 1), rng


def with_numbers(seed, n_rows):
    X, signal, rng = orders(seed, n_rows)
    return X, signal + rng.normal(size=n_rows) * np.where(X.shop == "north", 0.8, 0.2)


X, Y = with_numbers(0, 300)
X_TEST, Y_TEST = with_numbers(1, 1500)


@pytest.fixture(scope="module")
def model():
    return MetricRegressor(n_folds=3, n_steps=40).fit(X, Y)


CHECKED = [
    TableEncoder(),
    ml.RFM(n_steps=2),
    MetricClassifier(**QUICK, encoder=TableEncoder(n_bins=2)),
    MetricRegressor(**QUICK, encoder=TableEncoder(n_bins=2)),
]


@estimator_checks.parametrize_with_checks(CHECKED)
def test_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.filterwarnings("ignore:X .* feature names")
@pytest.mark.parametrize("estimator", CHECKED[:3], ids=lambda estimator: type(estimator).__name__)
def test_checks_of_names_and_output_containers(estimator):
    if isinstance(estimator, ml.RFM):  # the others match columns by name
        estimator_checks.check_dataframe_column_names_consistency("RFM", estimator)
    for check in (
        estimator_checks.check_get_feature_names_out_error,
        estimator_checks.check_global_output_transform_pandas,
        estimator_checks.check_global_set_output_transform_polars,
        estimator_checks.check_set_output_transform,
        estimator_checks.check_set_output_transform_pandas,
        estimator_checks.check_set_output_transform_polars,
        estimator_checks.check_transformer_get_feature_names_out,
        estimator_checks.check_transformer_get_feature_names_out_pandas,
    ):
        check(type(estimator).__name__, estimator)


def test_learning_beats_the_encoding_alone(model):
    unlearned = make_pipeline(TableEncoder(), KNeighborsRegressor()).fit(X, Y)
    assert model.score(X_TEST, Y_TEST) > max(0.92, unlearned.score(X_TEST, Y_TEST) + 0.1)
    assert model.feature_importances_[:2].sum() > 0.97
    assert model.feature_importances_[4] == 0
    assert model.feature_importances_.sum() == pytest.approx(1)


def test_importances_are_the_shares_of_variance_of_an_additive_target():
    rows = np.random.default_rng(0).uniform(size=(200, 3))
    model = MetricRegressor(n_folds=2, n_steps=10).fit(rows, rows @ [2, 0, 1])
    assert_allclose(model.feature_importances_, [0.8, 0, 0.2], atol=0.05)


def test_predictions_follow_from_transform_and_the_stated_kernel(model):
    points, queries = model.transform(X), model.transform(X_TEST[:50])

    def kernel(rows):
        return np.exp(-((cdist(rows, points) / model.bandwidth_) ** model.exponent_))

    coefficients = np.linalg.solve(kernel(points) + model.ridge_ * np.eye(300), Y - Y.mean())
    assert_allclose(
        model.predict(X_TEST[:50]), kernel(queries) @ coefficients + Y.mean(), atol=0.01
    )


def test_the_vote_follows_from_kneighbors():
    model = MetricRegressor(rule="knn", **QUICK).fit(X, Y)
    distances, rows = model.kneighbors(X_TEST[:50], model.n_neighbors_)
    weights = 1 / (distances + 0.1 * distances[:, -1:])
    assert_allclose(model.predict(X_TEST[:50]), np.average(Y[rows], 1, weights), atol=1e-4)


@pytest.mark.parametrize("coverage", [0.5, 0.9])
def test_intervals_cover_and_follow_the_noise(model, coverage):
    low, high = model.predict_interval(X_TEST, coverage).T
    assert np.mean((low <= Y_TEST) & (high >= Y_TEST)) == pytest.approx(coverage, abs=0.06)
    widths = (high - low)[X_TEST.shop == "north"], (high - low)[X_TEST.shop == "south"]
    assert widths[0].mean() > 1.5 * widths[1].mean()


@pytest.mark.parametrize(("coverage", "message"), [(90, "below 1"), (0.999, "300 rows support")])
def test_an_impossible_coverage_is_refused(model, coverage, message):
    with pytest.raises(ValueError, match=message):
        model.predict_interval(X_TEST[:1], coverage)


def test_probabilities_are_close_to_the_true_ones():
    (X, signal, rng), (X_test, test_signal, _) = orders(0, 400), orders(1, 500)
    y = np.where(rng.logistic(size=400) < signal, "yes", "no")
    model = MetricClassifier(n_folds=2, n_steps=20).fit(X, y)
    assert np.abs(model.predict_proba(X_test)[:, 1] - 1 / (1 + np.exp(-test_signal))).mean() < 0.08


@pytest.mark.parametrize(("n_copies", "jitter"), [(1, 0), (3, 0), (8, 0), (2, 1e-3)])
def test_pure_noise_gives_no_confidence_even_if_rows_are_copied(n_copies, jitter):
    """The metric could overfit these rows, so only unseen ones can calibrate it."""
    rows, labels = np.random.default_rng(0).normal(size=(500, 8)), np.arange(100) % 2
    model = MetricClassifier(n_folds=2, n_steps=40)
    copies = np.random.default_rng(1).normal(np.tile(rows[:100], (n_copies, 1)), jitter)
    model.fit(copies, np.tile(labels, n_copies))
    assert np.abs(model.predict_proba(rows[100:]) - 0.5).mean() < 0.15


def test_a_table_of_few_distinct_rows_gives_their_frequencies():
    groups, ranks = np.arange(300) % 3, np.arange(300) // 3
    model = MetricClassifier(**QUICK).fit(np.c_[groups], ranks < np.r_[0, 30, 80][groups])
    assert_allclose(model.predict_proba([[0], [1], [2]])[:, 1], [0, 0.3, 0.8], atol=0.05)


def test_an_explanation_is_exact_for_the_predicting_metric(model):
    explanation = model.explain(X_TEST[:4], n_neighbors=3)
    table = cdist(model.transform(X_TEST[:4]), model.transform(X))
    assert_array_equal(explanation.indices, table.argsort(axis=1)[:, :3])
    assert_allclose(explanation.distances, np.sort(table, axis=1)[:, :3])
    assert_array_equal(explanation.labels, Y[explanation.indices])
    assert_allclose(explanation.shares.sum(axis=2), 1)
    frame = explanation.to_frame()
    assert frame.loc[(2, 1), "share of shop"] == explanation.shares[2, 0, 1]
    assert frame.loc[(3, 2), "row"] == explanation.indices[3, 1]
    assert not model.explain(X[:1], 1).shares.any()
    nudged = model.explain(X[:1].assign(size=X["size"][0] * 1.01), 1)
    assert_allclose(nudged.shares[0, 0], [1, 0, 0, 0, 0])


def test_shares_are_the_same_whether_or_not_the_learner_is_known_to_be_linear():
    opaque = make_pipeline(FunctionTransformer(), ml.Covariance())
    models = [MetricRegressor(each, **QUICK).fit(X, Y) for each in (ml.Covariance(), opaque)]
    assert_allclose(*(model.explain(X_TEST[:5]).shares for model in models), atol=1e-3)


@pytest.mark.parametrize("learner", [ml.LFDA(), ml.MLKR(), ml.RFM(n_steps=10)], ids=str)
def test_a_given_learner_serves_both_estimators(learner):
    regressor = MetricRegressor(learner, n_folds=2, n_steps=10).fit(X[:150], Y[:150])
    classifier = MetricClassifier(learner, n_folds=2, n_steps=10).fit(X[:150], Y[:150] > 0)
    assert regressor.score(X_TEST, Y_TEST) > 0.75
    assert classifier.score(X_TEST, Y_TEST > 0) > 0.85
    assert type(classifier.learner_) is type(learner)
    assert not hasattr(learner, "components_")


def test_several_outputs():
    labels = pd.DataFrame({"sign": Y > 0, "shop": X.shop.fillna("none")})
    classifier = MetricClassifier(**QUICK).fit(X, labels)
    assert [each.shape for each in classifier.predict_proba(X[:7])] == [(7, 2), (7, 3)]
    assert (classifier.predict(X_TEST)[:, 1] == X_TEST.shop.fillna("none")).mean() > 0.99
    regressor = MetricRegressor(**QUICK).fit(X, np.c_[Y, 5 - 1e6 * Y])
    intervals = regressor.predict_interval(X_TEST[:7])
    assert_allclose(intervals[:, 1], 5 - 1e6 * intervals[:, 0, ::-1], rtol=1e-3)
    assert list(regressor.explain(X[:1]).to_frame())[1:3] == ["label 0", "label 1"]


@pytest.mark.parametrize("unit", [2.0**-700, 2.0**700])
def test_the_unit_of_the_target_does_not_matter(unit):
    plain, scaled = (MetricRegressor(**QUICK).fit(X[:40], y[:40]) for y in (Y, unit * Y))
    assert_allclose(scaled.predict(X[40:50]) / unit, plain.predict(X[40:50]))


def test_weights_shift_the_predictions():
    rare = np.arange(300) % 5 == 0
    balanced = MetricClassifier(class_weight="balanced", **QUICK).fit(X, rare)
    assert balanced.predict_proba(X_TEST)[:, 1].mean() == pytest.approx(0.5, abs=0.1)
    weighted = MetricRegressor(n_folds=2, n_steps=30).fit(
        X, rare, sample_weight=np.where(rare, 4, 1)
    )
    assert weighted.predict(X_TEST).mean() == pytest.approx(0.5, abs=0.1)


@settings(max_examples=3)
@given(seeds)
def test_row_order_threads_and_rows_of_no_weight_do_not_matter(seed):
    X, y = with_numbers(seed, 60)
    order = np.random.default_rng(seed).permutation(60)
    plain = MetricRegressor(**QUICK).fit(X[:50], y[:50])
    mixed = clone(plain).set_params(n_jobs=2).fit(X.iloc[order], y[order], order < 50)
    assert_array_equal(mixed.predict_interval(X), plain.predict_interval(X))
    assert_array_equal(order[mixed.kneighbors(X)[1]], plain.kneighbors(X)[1])


@pytest.mark.parametrize("learner", ["auto", ml.RCA()], ids=str)
def test_a_large_table_is_fitted_in_blocks(monkeypatch, learner):
    monkeypatch.setattr(_kernel_machine, "N_LANDMARKS", 50)
    monkeypatch.setattr(_kernel_machine, "BLOCK_SIZE", 100)
    model = MetricRegressor(learner, rule="kernel", n_steps=10, max_exact_rows=200)
    low, high = model.fit(*with_numbers(2, 800)).predict_interval(X_TEST).T
    assert model._predictor.supports.shape == (16, 150)
    assert model.score(X_TEST, Y_TEST) > 0.85
    assert np.mean((low <= Y_TEST) & (high >= Y_TEST)) == pytest.approx(0.9, abs=0.06)


def test_a_saved_model_answers_and_explains_the_same(model, tmp_path):
    ml.save(model, tmp_path / "model")
    loaded, asked = ml.load(tmp_path / "model"), X_TEST[:20]
    assert_array_equal(loaded.predict_interval(asked), model.predict_interval(asked))
    assert loaded.explain(asked).to_frame().equals(model.explain(asked).to_frame())


@pytest.mark.parametrize(
    ("options", "y", "message"),
    [
        ({"learner": "lmnn"}, Y, "learner must be"),
        ({"learner": ml.LMNN}, Y, "learner must be"),
        ({"rule": "vote"}, Y, "rule must be"),
        ({"n_folds": 1}, Y, "at least 2"),
        ({"max_exact_rows": 10**6}, Y, "20,000"),
        ({}, np.r_[np.nan, Y[1:]], "y must hold a finite number"),
        ({}, X.shop.fillna(""), "'y' .* such as 'north'"),
    ],
)
def test_a_refused_fit_leaves_the_model_as_it_was(model, options, y, message):
    before, settings = model.predict(X[:3]), model.get_params()
    with pytest.raises(ValueError, match=message):
        model.set_params(**options).fit(X, y)
    assert_array_equal(model.set_params(**settings).predict(X[:3]), before)


def test_the_importance_plot_shows_original_columns(model):
    axes = plot.ImportanceDisplay.from_estimator(model, max_features=2).ax_
    labels, lengths = axes.get_yticklabels(), [bar.get_width() for bar in axes.patches]
    assert {label.get_text() for label in labels} == {"size", "shop", "3 more"}
    assert_allclose([lengths[0], sum(lengths)], [model.feature_importances_.max(), 1])
    pipeline = make_pipeline(TableEncoder(), ml.RCA()).fit(X, Y > 0)
    display = plot.ImportanceDisplay.from_estimator(pipeline, ax=axes)
    assert (display.feature_names, len(display.importances)) == (list(X), 5)
