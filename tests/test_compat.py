"""Programs written for metric-learn 0.7.0."""

import pickle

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
