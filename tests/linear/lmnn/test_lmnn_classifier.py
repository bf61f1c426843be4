import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax
from sklearn.calibration import CalibratedClassifierCV
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline

from metriclearn import LMNN, LMNNClassifier
from tests.oracles import squared_distances, target_pairs
from tests.support import blobs, seeds, small_problem


def literal_energy(query, label, Z, y, k, margin, push):
    to_rows, between = squared_distances([query], Z)[0], squared_distances(Z, Z)
    to_targets = np.sort(to_rows[y == label])[:k]
    energy = (1 - push) * to_targets.sum()
    energy += push * sum(max(margin + t - d, 0) for t in to_targets for d in to_rows[y != label])
    energy *= k / len(to_targets)
    for i, j in target_pairs(Z, y, k):
        energy += push * (y[i] != label) * max(margin + between[i, j] - to_rows[i], 0)
    return energy


@pytest.mark.filterwarnings("ignore:.*fewer target neighbours")
@settings(max_examples=10)
@given(seeds, st.integers(1, 4), st.floats(0.3, 3), st.floats(0.1, 0.9))
def test_the_energy_rule_matches_a_literal_loop(seed, k, margin, push):
    X, y = small_problem(seed, n_rows=30)
    y[5:8] = 3, 4, 4
    model = LMNNClassifier(k, rule="energy", margin=margin, push_weight=push).fit(X[5:], y[5:])
    Z = model.transform(X)
    energies = [
        [literal_energy(z, c, Z[5:], y[5:], k, margin, push) for c in range(5)] for z in Z[:5]
    ]
    expected = softmax(-np.array(energies) / (push * margin * k), axis=1)
    assert_allclose(model.predict_proba(X[:5]), expected, rtol=1e-7, atol=1e-300)


def test_the_vote_is_that_of_a_pipeline():
    X, y = small_problem(0, n_rows=300, n_classes=5)
    names = np.array(list("edcba"))[y]
    pipeline = make_pipeline(LMNN(4), KNeighborsClassifier(4)).fit(X[:200], names[:200])
    model = LMNNClassifier(4).fit(X[:200], names[:200])
    assert_allclose(model.predict_proba(X[200:]), pipeline.predict_proba(X[200:]))
    assert_array_equal(model.predict(X[200:]), pipeline.predict(X[200:]))


@pytest.mark.parametrize("rule", ["knn", "energy"])
def test_both_rules_classify_and_can_be_calibrated(rule):
    model = CalibratedClassifierCV(LMNNClassifier(rule=rule), cv=3).fit(*blobs())
    assert model.score(*blobs(1)) >= 0.95


def test_it_takes_every_parameter_of_lmnn_with_the_same_default():
    assert LMNNClassifier().get_params() == {**LMNN().get_params(), "rule": "knn"}


def test_an_unknown_rule_is_named():
    with pytest.raises(ValueError, match="rule"):
        LMNNClassifier(rule="vote").fit(*blobs())
