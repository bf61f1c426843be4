"""The linear learners among the tools that users combine them with."""

import pickle

import numba
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.cluster import DBSCAN, KMeans
from sklearn.inspection import permutation_importance
from sklearn.metrics import adjusted_rand_score
from sklearn.model_selection import cross_val_score
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.semi_supervised import SelfTrainingClassifier

from metriclearn import ITML, LMNN, LSML, MMC, RCA, SDML, load, save
from metriclearn.constraints import PairConstraints, pairs_from_labels
from tests.support import LEARNERS, assert_same_metric, blobs, build

X, y = blobs()


@pytest.mark.parametrize("learner", LEARNERS)
def test_centred_outputs_keep_their_distances_in_float32(learner):
    shifted = X + 1.7e9 * (np.arange(10) == 0)
    model = build(learner, center=True, tol=0.1).fit(shifted, y)
    narrow = model.transform(shifted).astype(np.float32)
    expected = np.linalg.norm((shifted[1:] - shifted[0]) @ model.components_.T, axis=1)
    assert_allclose(np.linalg.norm(narrow[1:] - narrow[0], axis=1), expected, rtol=1e-4)
    assert_allclose(model.transform(sparse.csr_array(shifted)), narrow, atol=1e-4 * expected.max())


def test_importances_agree_with_permutation_importance():
    rare = np.random.default_rng(0).random((150, 5)) < 0.02
    table = np.hstack([X, rare]) * np.logspace(-2, 2, 15)
    model = make_pipeline(LMNN(), KNeighborsClassifier()).fit(table, y)
    shuffled = permutation_importance(model, table, y, n_repeats=2, random_state=0)
    ours = model[0].feature_importances_
    assert ours.sum() == pytest.approx(1)
    assert set(ours.argsort()[-2:]) == set(shuffled.importances_mean.argsort()[-2:]) == {0, 1}


@pytest.mark.parametrize("squared", [False, True])
def test_the_mean_scale_of_mmc_does_not_depend_on_the_number_of_pairs(squared):
    apart = X + 9 * np.eye(10)[y]
    for n_pairs in (200, 3000):
        pairs, same = pairs_from_labels(y, n_pairs, random_state=0)
        model = MMC(scale="mean", alpha=0.1, squared=squared).fit_pairs(apart, pairs, same)
        distances = model.paired_distances(*apart[pairs[~same].T])
        assert np.mean(distances ** (1 + squared)) == pytest.approx(1)
        assert DBSCAN(0.25).fit_predict(model.transform(apart)).max() >= 1


@pytest.mark.parametrize("learner", [MMC, ITML, LSML, SDML, RCA])
def test_pairs_reach_a_learner_through_a_pipeline(learner):
    pairs, same = pairs_from_labels(y, 200, random_state=0)
    weights = np.arange(400) % 3
    pipeline = make_pipeline(learner(), KMeans(3, n_init=3, random_state=0))
    clusters = pipeline.fit_predict(X, PairConstraints(pairs, same, weights))
    assert_same_metric(pipeline[0], learner().fit_pairs(X, pairs, same, weights))
    assert adjusted_rand_score(y, clusters) > 0.9


def test_cross_validation_refuses_pairs_that_it_cannot_renumber():
    with pytest.raises((TypeError, ValueError)):
        cross_val_score(make_pipeline(MMC(), KMeans(3)), X, PairConstraints(*pairs_from_labels(y)))


@pytest.mark.parametrize("learner", [MMC, LSML, SDML])
def test_similar_pairs_alone_are_enough(learner):
    pairs, same = pairs_from_labels(y, 60, random_state=0)
    model = learner(random_state=0).fit_pairs(X, pairs[same], same[same])
    assert model.feature_importances_[:2].sum() > 0.35  # the prior gives them 0.2


def test_drawn_dissimilar_pairs_leave_out_every_chain_of_matches():
    rows, links = X[:6], [[0, 1], [1, 2], [3, 4]]
    others = [[i, j] for i in range(6) for j in range(i) if [0, 0, 0, 1, 1, 2][i] != j // 3]
    drawn = MMC(tol=1e-9).fit_pairs(rows, links, [1, 1, 1])
    listed = MMC(tol=1e-9).fit_pairs(rows, links + others, [1] * 3 + [0] * len(others))
    assert_same_metric(drawn, listed, 1e-4)


def test_mostly_unlabelled_rows_get_a_warning_and_self_training_needs_none(recwarn):
    partial = np.where(np.arange(150) < 30, y, -1)
    with pytest.warns(UserWarning, match="Most labels are -1"):
        RCA().fit(X, partial)
    RCA().fit(X, np.where(y == 0, 1, -1))
    model = SelfTrainingClassifier(make_pipeline(LMNN(), KNeighborsClassifier())).fit(X, partial)
    assert model.score(*blobs(1)) > 0.9
    assert not recwarn


def test_compiled_code_can_call_the_metric():
    model = RCA().fit(X, y)
    metric, rows = model.get_metric(), X.astype(np.float32)
    expected = model.paired_distances(rows[:1], rows[1:2])[0]
    as_argument = numba.njit(lambda f, A: f(A[0], A[1]))
    assert as_argument(metric, rows) == pytest.approx(expected)
    assert numba.njit(lambda A: metric(A[0], A[1]))(rows) == pytest.approx(expected)
    assert pickle.loads(pickle.dumps(metric))(rows[0], rows[1]) == pytest.approx(expected)
    with pytest.raises(ValueError, match="as many features"):
        as_argument(metric, rows[:, :4].copy())


def accuracy(model):
    X_test, y_test = blobs(1, 300)
    knn = KNeighborsClassifier(3).fit(model.transform(X), y)
    return knn.score(model.transform(X_test), y_test)


def stream(rows, labels, batches):
    model = ITML(random_state=0)
    for batch in batches:
        model.partial_fit(rows[batch], labels[batch], classes=np.unique(labels))
    return model


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_itml_learns_from_one_row_at_a_time(form):
    model = stream(form(X), y, np.arange(150)[:, None])
    assert model.n_waiting_ == 0
    assert_same_metric(model, stream(X, y, np.arange(150).reshape(3, 50)), 1e-6)
    assert accuracy(model) > 0.95


def test_itml_learns_from_one_class_at_a_time():
    model = stream(X, y, [y == label for label in range(3)])
    assert model.n_iter_ > 0
    assert np.linalg.matrix_rank(model.components_) == 10


def test_waiting_rows_keep_their_names_and_survive_a_file_and_an_error(tmp_path):
    frame, labels = pd.DataFrame(X).add_prefix("x"), np.array(["a", "b", "c"])[y]
    model = ITML(random_state=0).partial_fit(frame[:1], labels[:1])
    assert_allclose(model.transform(frame), X)
    with pytest.raises(ValueError, match="mixes kinds"):
        model.partial_fit(frame[1:60], y[1:60])
    save(model, tmp_path / "model")
    model = load(tmp_path / "model")
    assert model.n_waiting_ == 1
    model.partial_fit(frame[1:60], labels[1:60])
    assert list(model.feature_names_in_) == list(frame)
    assert_same_metric(model, ITML(random_state=0).fit(frame[:60], labels[:60]))
    assert model.partial_fit(frame[:1], labels[:1]).fit(frame, y).n_waiting_ == 0
