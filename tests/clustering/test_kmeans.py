"""ConstrainedKMeans, against a search of all clusterings and against plain k-means."""

from functools import partial
from itertools import combinations, product

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings, strategies as st
from numpy.testing import assert_array_equal
from sklearn.base import clone
from sklearn.cluster import KMeans
from sklearn.datasets import load_wine, make_circles, make_moons
from sklearn.frozen import FrozenEstimator
from sklearn.metrics import adjusted_rand_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import scale
from sklearn.utils.estimator_checks import parametrize_with_checks

from metriclearn import LMNN, MMC, RCA, ConstrainedKMeans, TableEncoder, load, save
from metriclearn.clustering._questions import join_forced
from metriclearn.constraints import Answers, pairs_from_labels
from tests.support import blobs, seeds

X, Y = blobs()
PAIRS, SAME = pairs_from_labels(Y, 40, random_state=0)


def asked(model, rows, y, n_rounds):
    pairs = np.empty((0, 2), int)
    for _ in range(n_rounds):
        model.fit(rows, pairs, np.equal(*y[pairs.T]))
        pairs = np.vstack([pairs, model.suggest_pairs(10)])
    return model.fit(rows, pairs, np.equal(*y[pairs.T]))


def test_with_no_answers_it_is_scaled_k_means():
    wine = load_wine().data
    plain = KMeans(3, n_init=10, random_state=0).fit_predict(scale(wine))
    for nothing in ((), ([], [])):
        model = ConstrainedKMeans(3).fit(wine, *nothing)
        assert adjusted_rand_score(plain, model.labels_) == 1
        assert_array_equal(model.predict(wine), model.labels_)


def test_a_few_answers_do_no_harm():
    wine, y = load_wine(return_X_y=True)
    model = ConstrainedKMeans(3).fit(wine, [[0, 100], [60, 170]], [False, False])
    assert model.flexibility_ == 0
    assert adjusted_rand_score(y, model.labels_) > 0.87


@settings(max_examples=60)
@given(seeds, st.integers(1, 3), st.integers(1, 12), st.booleans())
def test_every_answer_holds_exactly_if_some_clustering_keeps_them(seed, k, n_pairs, has_copies):
    generator = np.random.default_rng(seed)
    rows = generator.normal(size=(7, 2))[generator.integers(4, size=7) if has_copies else ...]
    pairs = generator.permutation(list(combinations(range(7), 2)))[:n_pairs]
    same = generator.random(n_pairs) < 0.2
    every = np.array(list(product(range(k), repeat=7)))
    keeps = ((every[:, pairs[:, 0]] == every[:, pairs[:, 1]]) == same).all(axis=1)
    if any(len(set(labels)) == k for labels in every[keeps]):
        labels = ConstrainedKMeans(k, n_init=2).fit_predict(rows, pairs, same)
        assert_array_equal(np.equal(*labels[pairs.T]), same)
    else:
        with pytest.raises(ValueError, match=r"\(\d, \d\)|too many"):
            ConstrainedKMeans(k, n_init=2).fit(rows, pairs, same)


@given(seeds, st.integers(0, 30), st.integers(1, 40))
def test_suggestions_are_distinct_open_and_as_many_as_there_are(seed, n_known, n):
    generator = np.random.default_rng(seed)
    rows, y = generator.normal(size=(12, 2)), np.arange(12) % 3
    pairs = generator.integers(12, size=(n_known, 2))
    answers = Answers(pairs, np.equal(*y[pairs.T]), 12)
    model = ConstrainedKMeans(3, n_init=1).fit(rows, pairs, answers.same)
    found, answers = model.suggest_pairs(n), join_forced(answers, 3)
    assert_array_equal(np.equal(*y[answers.pairs.T]), answers.same)
    n_open = answers.n_groups * (answers.n_groups - 1) // 2 - len(answers.apart)
    assert found.shape == (min(n, n_open), 2)
    assert not answers.implied(found).any()
    assert len(np.unique(answers.groups_of(found), axis=0)) == len(found)


@given(seeds, st.integers(1, 9))
def test_with_two_clusters_no_suggestion_has_only_one_possible_answer(seed, n_known):
    generator = np.random.default_rng(seed)
    pairs = generator.integers(9, size=(n_known, 2))
    same = np.equal(*(pairs % 2).T)
    model = ConstrainedKMeans(2, n_init=1).fit(generator.normal(size=(9, 2)), pairs, same)
    every = np.array(list(product(range(2), repeat=9)))
    possible = every[((every[:, pairs[:, 0]] == every[:, pairs[:, 1]]) == same).all(axis=1)]
    for first, second in model.suggest_pairs(36):
        assert len(set(possible[:, first] == possible[:, second])) == 2


def test_a_row_that_differs_from_all_clusters_but_one_is_not_asked_about():
    pairs = [[0, 1], [0, 2], [1, 2], [3, 0], [3, 1]]
    assert not len(ConstrainedKMeans(3).fit(X[:4], pairs, [False] * 5).suggest_pairs())


@parametrize_with_checks(
    [ConstrainedKMeans(2, n_init=1)],
    expected_failed_checks=lambda _: {"check_fit_score_takes_y": "y is called pairs"},
)
@pytest.mark.filterwarnings("ignore:A label for each row")
def test_estimator_checks(estimator, check):
    check(estimator)


def test_labels_are_ignored_with_a_warning():
    with pytest.warns(UserWarning, match="pairs_from_labels"):
        labels = ConstrainedKMeans(3).fit_predict(X, Y)
    assert_array_equal(labels, ConstrainedKMeans(3).fit_predict(X))


@pytest.mark.parametrize("make", [make_moons, partial(make_circles, factor=0.4)])
def test_suggested_questions_find_clusters_of_any_shape(make):
    (rows, y), new = (make(300, noise=0.04, random_state=seed) for seed in (0, 1))
    assert adjusted_rand_score(y, ConstrainedKMeans(2).fit_predict(rows)) < 0.6
    model = asked(ConstrainedKMeans(2), rows, y, 5)
    assert adjusted_rand_score(new[1], model.predict(new[0])) > 0.95
    assert_array_equal(model.predict(rows), model.labels_)


@pytest.mark.parametrize("learner", ["auto", MMC(), LMNN(), FrozenEstimator(RCA().fit(X, Y))])
def test_a_learned_metric_finds_the_columns_that_count(learner):
    model = ConstrainedKMeans(3, learner=learner).fit(X, PAIRS, SAME)
    assert_array_equal(np.equal(*model.labels_[PAIRS.T]), SAME)
    assert adjusted_rand_score(Y, model.labels_) > 0.8
    assert_array_equal(model.transform(X), model.learner_.transform(X))
    only_same = clone(model).fit_predict(X, PAIRS[SAME])
    assert np.equal(*only_same[PAIRS[SAME].T]).all()


def test_a_pipeline_on_a_frame_saves_and_goes_on_suggesting(tmp_path, capsys):
    frame = pd.DataFrame(X, columns=list("abcdefghij")).assign(shop=np.array(list("xyz"))[Y])
    pipeline = make_pipeline(TableEncoder(n_bins=1), ConstrainedKMeans(3, verbose=True))
    save(pipeline.fit(frame, PAIRS, constrainedkmeans__same=SAME), tmp_path / "model")
    loaded = load(tmp_path / "model")
    assert adjusted_rand_score(Y, loaded.predict(frame)) > 0.9
    assert_array_equal(loaded[-1].suggest_pairs(5), pipeline[-1].suggest_pairs(5))
    assert "Clustering" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("pairs", "same", "message"),
    [
        (
            [[0, 1], [1, 2], [0, 2]],
            [1, 1, 0],
            r"\(0, 2\) is marked.*\(0, 1\), \(1, 2\)",
        ),
        ([[0, 1], [1, 2], [0, 2], [2, 9]], [0] * 4, r"n_clusters=2.*\(1, 2\), \(0, 2\), and"),
        ([[0, 150]], [1], "out of range"),
        (Y[:9], None, r"shape \(m, 2\)"),
        (None, [1], "each of 0 pairs"),
    ],
)
def test_bad_answers_are_named_and_lose_nothing(pairs, same, message):
    model = ConstrainedKMeans(2).fit(X, PAIRS[:3])
    before = model.suggest_pairs(3)
    with pytest.raises(ValueError, match=message):
        model.fit(X, pairs, same)
    assert_array_equal(model.suggest_pairs(3), before)
