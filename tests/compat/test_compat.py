"""Programs written for metric-learn 0.7.0."""

import pickle
import sys
from importlib import import_module

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.datasets import load_iris
from sklearn.exceptions import NotFittedError
from sklearn.metrics import fbeta_score
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_estimator

import metriclearn
import metriclearn.compat as metric_learn
from metriclearn.constraints import pairs_from_labels, triplets_from_labels
from tests.support import assert_same_metric

pytestmark = pytest.mark.filterwarnings("ignore:At balance", "ignore:Skipped")
X, Y = load_iris(return_X_y=True)
PAIRS, SAME = pairs_from_labels(Y, 60, random_state=0)
SIGNS = np.where(SAME, 1, -1)
TRIPLETS = triplets_from_labels(Y, 200, random_state=0)
WEAK = {
    "ITML": (PAIRS, SIGNS),
    "MMC": (PAIRS, SIGNS),
    "SDML": (PAIRS, SIGNS),
    "SCML": (TRIPLETS,),
    "LSML": (np.hstack(np.split(PAIRS, 2)),),
}
ON_POINTS = [name for name in metric_learn.__all__ if name not in (*WEAK, "Constraints")]


def make(name, **options):
    model = getattr(metric_learn, name)(**options)
    known = model.get_params()
    return model.set_params(
        **{k: v for k, v in {"random_state": 0, "n_chunks": 30}.items() if k in known}
    )


@pytest.mark.parametrize("name", ON_POINTS)
def test_learners_on_points_work_in_a_pipeline_and_by_index(name):
    assert (
        cross_val_score(make_pipeline(make(name), KNeighborsClassifier()), X, Y, cv=2).mean() > 0.8
    )
    model, by_index = make(name).fit(X, Y), make(name, preprocessor=X).fit(np.arange(150), Y)
    assert_array_equal(by_index.transform(np.arange(5)), model.transform(X[:5]))
    distances = pickle.loads(pickle.dumps(model)).pair_distance(X[PAIRS])
    assert_allclose(distances, [model.get_metric()(*pair) for pair in X[PAIRS]], atol=1e-9)
    assert_allclose(by_index.pair_score(PAIRS), -distances)
    with pytest.warns(FutureWarning):
        assert_array_equal(model.score_pairs(X[PAIRS]), distances)


@pytest.mark.parametrize("name", WEAK)
def test_learners_on_tuples_take_points_or_indices(name):
    indices, *labels = WEAK[name]
    model = make(name).fit(X[indices], *labels)
    assert model.score(X[indices], *labels) > 0.85
    assert set(model.predict(X[indices])) <= {-1, 1}
    for preprocessor in (X, X.tolist(), X.__getitem__):
        by_index = clone(make(name, preprocessor=preprocessor))
        assert cross_val_score(by_index, indices, *labels, cv=2, error_score="raise").mean() > 0.8
    with pytest.raises(NotFittedError):
        make(name).predict(X[indices])
    with pytest.raises(ValueError, match="preprocessor"):
        make(name).fit(indices, *labels)


def test_the_four_strategies_match_a_search_over_every_threshold():
    model = metric_learn.ITML().fit(X[PAIRS].round(), SIGNS)
    pairs = X[PAIRS].round()
    distances = model.pair_distance(pairs)
    merits = {
        "accuracy": lambda said: np.mean(said == SAME),
        "f_beta": lambda said: fbeta_score(SAME, said, beta=2.0),
        "max_tpr": lambda said: said[SAME].mean() * (np.mean(~said[~SAME]) >= 0.9),
        "max_tnr": lambda said: np.mean(~said[~SAME]) * (said[SAME].mean() >= 0.9),
    }
    for strategy, merit in merits.items():
        model.calibrate_threshold(pairs, SIGNS, strategy, min_rate=0.9, beta=2.0)
        assert merit(model.predict(pairs) == 1) == max(merit(distances <= t) for t in distances)
    assert (model.set_threshold(-1).predict(pairs) == -1).all()
    with pytest.raises(ValueError, match="min_rate"):
        model.fit(pairs, SIGNS, calibration_params={"strategy": "max_tpr"})
    assert model.threshold_ == -1


def test_grid_search_over_priors():
    grid = {"prior": ["identity", "covariance", "random", np.eye(4)], "gamma": [1, np.inf]}
    search = GridSearchCV(make("ITML", preprocessor=X), grid, cv=2, error_score="raise")
    assert search.fit(PAIRS, SIGNS).best_score_ > 0.9


def test_regularization_weights_the_pull_and_old_names_still_work():
    with pytest.warns(FutureWarning, match="n_neighbors"):
        model = metric_learn.LMNN(k=5, regularization=0.8, learn_rate=1e-6).fit(X, Y)
    native = metriclearn.LMNN(5, push_weight=1 - 0.8, alpha=0, n_passes=1).fit(X, Y)
    assert_same_metric(model, native)


@pytest.mark.parametrize("name", [name for name in ON_POINTS if name.endswith("_Supervised")])
def test_negative_labels_are_unlabelled(name):
    y = np.where(np.arange(150) % 3, Y, -1)
    moved = np.where(y[:, None] < 0, 100 * X, X)
    assert_same_metric(make(name).fit(X, y), make(name).fit(moved, y))


def test_constraints_respect_the_labels():
    y = np.where(np.arange(150) % 3, Y, -1)
    constraints = metric_learn.Constraints(y)
    a, b, c, d = (y[rows] for rows in constraints.positive_negative_pairs(50, random_state=0))
    assert len(a) == len(c) == 50
    assert ((a == b) & (c != d) & (np.minimum(c, d) >= 0) & (a >= 0)).all()
    chunks = constraints.chunks(20, 3, random_state=0)
    assert all(len(y[chunks == n]) == 3 and len(set(y[chunks == n]) - {-1}) == 1 for n in range(20))
    anchors, positives, negatives = y[constraints.generate_knntriplets(X, 2, 4).T]
    assert len(anchors) == 100 * 2 * 4
    assert ((anchors == positives) & (anchors != negatives) & (negatives >= 0)).all()
    with pytest.raises(ValueError, match="n_chunks"):
        constraints.chunks(100)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ON_POINTS)
def test_learners_on_points_pass_the_estimator_checks(name):
    model = make(name).set_params(n_chunks=2) if name == "RCA_Supervised" else make(name)
    renamed = {"check_fit_score_takes_y": "metric-learn calls the argument chunks"}
    check_estimator(model, expected_failed_checks=renamed if name == "RCA" else None)


def test_the_submodules_hold_the_same_classes_under_either_name(monkeypatch):
    monkeypatch.setitem(sys.modules, "metric_learn", metric_learn)
    for name in metric_learn.__all__:
        module = name.removesuffix("_Supervised").lower()
        for package in ("metriclearn.compat", "metric_learn"):
            assert getattr(import_module(f"{package}.{module}"), name) is getattr(
                metric_learn, name
            )
    assert isinstance(make("ITML"), metric_learn.base_metric.MahalanobisMixin)
    pairs, signs = metric_learn.constraints.wrap_pairs(X, ([0], [1], [2, 3], [60, 70]))
    assert_array_equal(pairs, X[[[0, 1], [2, 60], [3, 70]]])
    assert signs.tolist() == [1, -1, -1]


def test_errors_have_the_types_of_metric_learn():
    for preprocessor in (X, X.__getitem__):
        with pytest.raises(metric_learn.exceptions.PreprocessorError, match="150"):
            make("Covariance", preprocessor=preprocessor).fit([0, 1, 150])
    with pytest.raises(metric_learn.exceptions.NonPSDError):
        make("ITML", prior=np.diag([1, 1, 1, -1])).fit(X[PAIRS], SIGNS)


@pytest.mark.parametrize("name", ["ITML_Supervised", "LSML_Supervised", "SDML_Supervised"])
@pytest.mark.parametrize("column", [X[:, 0] + X[:, 1], X.astype("f4") @ np.ones(4, "f4"), 0 * Y])
def test_a_singular_covariance_is_named_on_every_seed(name, column):
    for seed in range(10):
        model = getattr(metric_learn, name)(prior="covariance", random_state=seed)
        with pytest.raises(np.linalg.LinAlgError, match="covariance matrix, which is singular"):
            model.fit(np.column_stack([X, column]), Y)


def test_the_covariance_prior_is_that_of_the_distinct_points_in_any_units():
    rows = X * [1e-6, 1, 1, 1e6]
    model = make("ITML", prior="covariance").fit(rows[PAIRS], SIGNS)
    points = np.unique(rows[PAIRS.ravel()], axis=0)
    assert_allclose(model.learner_.prior, np.linalg.inv(np.cov(points.T)), rtol=1e-6)


@pytest.mark.parametrize("name", WEAK)
def test_indices_give_the_metric_of_the_formed_tuples(name):
    indices, *labels = WEAK[name]
    by_index = make(name, preprocessor=X).fit(indices, *labels)
    assert_same_metric(by_index, make(name).fit(X[indices], *labels), 0)


@pytest.mark.parametrize("name", ["NCA", "MLKR"])
def test_a_random_start_follows_the_seed(name):
    model = getattr(metric_learn, name)(init="random", tol=0.1)
    first, again, other = (clone(model).set_params(random_state=s).fit(X, Y) for s in (0, 0, 1))
    assert_array_equal(first.components_, again.components_)
    assert not np.allclose(first.components_, other.components_)


@pytest.mark.parametrize("name", ON_POINTS)
def test_masks_are_missing_values(name):
    with pytest.raises(ValueError, match="masked"):
        make(name).fit(np.ma.masked_equal(X, 5.0), Y)
    if name != "Covariance":
        with pytest.raises(ValueError, match="masked"):
            make(name).fit(X, np.ma.masked_equal(Y, 2))
