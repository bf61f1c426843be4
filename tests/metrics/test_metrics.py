import tracemalloc

import numpy as np
import pytest
from hypothesis import given, strategies as st
from scipy.spatial.distance import cdist
from sklearn.model_selection import GridSearchCV, GroupKFold, cross_val_score
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from metriclearn import RCA, metrics
from metriclearn.metrics._scorers import _SCORES
from tests.support import blobs, seeds, small_problem


@given(seeds, st.booleans(), st.integers(1, 40))
def test_retrieval_scores_match_literal_loops_even_with_ties(seed, has_references, k):
    rng = np.random.default_rng(seed)
    (X, others), (y, labels) = rng.integers(0, 4, (2, 25, 2)), rng.integers(0, 9, (2, 25))
    references = (others, labels) if has_references else None
    others, labels = references or (X, y)
    scores = []
    for query, distances in enumerate(cdist(X, others)):
        ranking = [
            row for row in np.argsort(distances, kind="stable") if references or row != query
        ]
        hits = [labels[row] == y[query] for row in ranking]
        if r := sum(hits):
            precisions = [np.mean(hits[: i + 1]) * hits[i] for i in range(r)]
            scores.append([hits[0], any(hits[:k]), np.mean(hits[:r]), np.mean(precisions)])
    assert [
        metrics.precision_at_1(X, y, references=references),
        metrics.recall_at_k(X, y, k, references=references),
        metrics.r_precision(X, y, references=references),
        metrics.map_at_r(X, y, references=references),
    ] == pytest.approx(np.mean(scores, axis=0))


def test_retrieval_holds_no_square_array():
    X, y = small_problem(0, n_rows=4000, n_classes=8)
    metrics.map_at_r(X[:99], y[:99])
    tracemalloc.start()
    metrics.map_at_r(X, y, n_jobs=1)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 4000**2


@given(seeds, st.floats(0, 0.99))
def test_verification_rates_match_a_search_over_thresholds(seed, rate):
    same = np.arange(40) % 3 == 0
    distances = np.random.default_rng(seed).integers(0, 9, 40) - 2 * same
    cuts = [-9, *distances]
    false, true = (
        np.array([np.mean(distances[kind] <= t) for t in cuts]) for kind in (~same, same)
    )
    assert metrics.true_accept_rate(same, distances, rate) == true[false <= rate + 1e-15].max()
    low, high = np.minimum(false, 1 - true).max(), np.maximum(false, 1 - true).min()
    assert low - 1e-12 <= metrics.equal_error_rate(same, distances) <= high + 1e-12


def test_one_shot_accuracy_matches_its_expectation():
    X, y = small_problem(0, n_rows=12)
    D, chances = cdist(X, X), []
    for query, example in zip(*np.nonzero((y[:, None] == y) & (D > 0)), strict=True):
        negatives = [np.mean(D[query, y == c] > D[query, example]) for c in {0, 1, 2} - {y[query]}]
        chances.append(np.prod(negatives))
    assert metrics.one_shot_accuracy(X, y, 3) == pytest.approx(np.mean(chances), abs=0.03)
    assert metrics.one_shot_accuracy(0 * X, y, 3, n_trials=9) == pytest.approx(1 / 3)


def test_triplet_accuracy_counts_a_tie_as_wrong():
    triplets = [[0, 1, 2], [0, 2, 1], [1, 0, 2], [2, 1, 0]]
    assert metrics.triplet_accuracy([[0], [1], [2]], triplets) == 0.5


@pytest.mark.parametrize("name", _SCORES)
def test_every_scorer_prefers_the_learned_metric(name):
    options = {"one_shot_accuracy": {"n_way": 3, "n_trials": 300}, "recall_at_k": {"k": 2}}
    pipeline = make_pipeline(FunctionTransformer(), KNeighborsClassifier())
    grid = {"functiontransformer": [FunctionTransformer(), RCA()]}
    search = GridSearchCV(
        pipeline, grid, cv=2, scoring=metrics.scorer(name, **options.get(name, {}))
    )
    assert search.fit(*blobs()).best_index_ == 1


def test_scorers_take_splits_by_identity():
    X, y = small_problem(0, n_rows=120, n_classes=20, apart=9)
    scoring = metrics.scorer("map_at_r")
    assert cross_val_score(RCA(), X, y, groups=y, cv=GroupKFold(3), scoring=scoring).min() > 0.8


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: metrics.map_at_r(np.eye(3), [0, 1, 2]), "No query"),
        (lambda: metrics.map_at_r(np.eye(3), [0, 1]), "inconsistent"),
        (lambda: metrics.equal_error_rate([1, 1], [0, 1]), "no dissimilar"),
        (lambda: metrics.equal_error_rate([1, 0], [0, np.nan]), "finite"),
        (lambda: metrics.one_shot_accuracy(np.eye(3), [0, 0, 1], 3), "n_way"),
        (lambda: metrics.scorer("accuracy"), "map_at_r"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
