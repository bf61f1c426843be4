"""PrototypeClassifier, against literal formulae and on data whose probabilities are known."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings, strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.datasets import make_circles
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from sklearn.utils import estimator_checks

from metriclearn import LMNN, RCA, PrototypeClassifier, load, save
from tests.support import blobs


def clouds(sizes, seed=0, n_features=30, apart=0.55):
    """Classes of unit noise, with the given numbers of rows."""
    means = apart * np.random.default_rng(0).normal(size=(len(sizes), n_features))
    y = np.repeat(np.arange(len(sizes)), sizes)
    return means[y] + np.random.default_rng(seed + 1).normal(size=(len(y), n_features)), y


NEW, TRUTH = clouds([40] * 20, seed=9)


def overconfidence(classifier, X=NEW, y=TRUTH):
    return classifier.predict_proba(X).max(axis=1).mean() - classifier.score(X, y)


@estimator_checks.parametrize_with_checks([PrototypeClassifier()])
def test_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("model", [None, StandardScaler()])
def test_column_names_are_kept(model):
    estimator_checks.check_dataframe_column_names_consistency("", PrototypeClassifier(model))


def test_probabilities_follow_the_gaussians_of_unit_determinant():
    X, y = clouds([1, 2, 5, 9], n_features=6)
    queries, parts = NEW[:20, :6], [X[y == label] for label in range(4)]
    scatters = [(part - part.mean(axis=0)).T @ (part - part.mean(axis=0)) for part in parts]
    ridge, squares = 0.3 * np.trace(sum(scatters)) / (len(X) - 4), []
    for part, scatter in zip(parts, scatters, strict=True):
        covariance, gaps = scatter + ridge * np.eye(6), queries - part.mean(axis=0)
        precision = np.linalg.inv(covariance / np.linalg.det(covariance) ** (1 / 6))
        squares.append(np.einsum("ij,jk,ik->i", gaps, precision, gaps) / (1 + 1 / len(part)))
    expected = np.transpose(squares) ** -2.0
    found = PrototypeClassifier(alpha=0.3, temperature=0.5).fit(X, y).predict_proba(queries)
    assert_allclose(found, expected / expected.sum(axis=1, keepdims=True))


def test_a_curved_class_gets_several_prototypes():
    X, y = make_circles(600, noise=0.05, factor=0.6, random_state=0)
    assert PrototypeClassifier().fit(X[:300], y[:300]).score(X[300:], y[300:]) > 0.98


@settings(max_examples=15)
@given(st.permutations(range(24)), st.integers(1, 23), st.sampled_from([1e-6, 1, 1e6]))
def test_order_batches_names_units_and_copies_do_not_matter(order, cut, scale):
    X, y = clouds([1, 3, 8, 12], n_features=4)
    expected = PrototypeClassifier(temperature=0.4).fit(X, y).predict_proba(queries := NEW[:9, :4])
    moved, names, classifier = (X + 1e4) * scale, np.array(list("dcba"))[y], PrototypeClassifier()
    for rows in (order[:cut], order[cut:], order[:2]):
        classifier.set_params(temperature=0.4).partial_fit(moved[rows], names[rows])
    assert_allclose(classifier.predict_proba((queries + 1e4) * scale)[:, ::-1], expected, atol=1e-6)


def test_a_class_of_one_example_is_found_beside_large_ones():
    X, y = clouds([1] * 10 + [20] * 10, apart=1)
    queries, truth = clouds([30] * 10 + [0] * 10, seed=9, apart=1)
    assert PrototypeClassifier().fit(X, y).score(queries, truth) > 0.8


@pytest.mark.parametrize(("n_each", "tolerance"), [(1, 0.15), (3, 0.1), (10, 0.05)])
def test_probabilities_are_calibrated(n_each, tolerance):
    assert abs(overconfidence(PrototypeClassifier().fit(*clouds([n_each] * 20)))) < tolerance


def test_calibration_allows_for_a_model_that_overfits():
    X, y = clouds([5] * 20)
    model = LinearDiscriminantAnalysis().fit(X, y)
    assert overconfidence(PrototypeClassifier(FrozenEstimator(model)).fit(X, y)) > 0.2
    assert overconfidence(PrototypeClassifier(model).fit(X, y)) < 0.05


@pytest.mark.parametrize("model", [None, StandardScaler()])
@pytest.mark.parametrize("noise", [0, 1e-3, 0.3])
def test_copies_and_groups_do_not_make_it_confident(model, noise):
    (X, y), source = clouds([6] * 20), np.arange(360) // 3
    X = X[source] + noise * np.random.default_rng(5).normal(size=(360, 30))
    classifier = PrototypeClassifier(model).fit(X, y[source], source if noise > 0.1 else None)
    assert abs(overconfidence(classifier)) < 0.1


class Counting(TransformerMixin, BaseEstimator):
    n_fits = 0

    def fit(self, X, y):
        Counting.n_fits += 1
        return self

    def transform(self, X):
        return X


def test_partial_fit_adds_classes_and_calibrates_without_training():
    (X, y), Counting.n_fits = clouds([10] * 20), 0
    classifier = PrototypeClassifier(Counting()).fit(X[y > 17], y[y > 17])
    assert Counting.n_fits == 4
    classifier.partial_fit(X[y <= 17], y[y <= 17], classes=[20])
    assert Counting.n_fits == 4
    assert_array_equal(classifier.class_count_, [10] * 20 + [0])
    assert_array_equal(classifier.predict(NEW), PrototypeClassifier().fit(X, y).predict(NEW))
    assert abs(overconfidence(classifier)) < 0.06
    assert not classifier.predict_proba(NEW)[:, 20].any()
    classifier.set_params(temperature=1).fit(X, y)
    assert Counting.n_fits == 5


def test_an_encoder_that_learns_nothing_sees_each_sample_once():
    seen, (X, y) = [], clouds([3] * 4)

    def encode(rows):
        seen.extend(rows)
        return rows

    for encoder in (FunctionTransformer(encode), SimpleNamespace(transform=encode)):
        PrototypeClassifier(encoder).fit(X, y)
    assert len(seen) == 2 * len(X)


def test_a_learner_helps_and_is_saved_with_the_examples(tmp_path):
    (X, y), (queries, truth) = blobs(0), blobs(1)
    classifier = PrototypeClassifier(RCA()).fit(pd.DataFrame(X).add_prefix("x"), y)
    queries = pd.DataFrame(queries).add_prefix("x")
    assert classifier.score(queries, truth) > 0.95
    save(classifier, tmp_path / "model")
    both = [
        each.partial_fit(queries[:30] + 50, [7] * 30).predict_proba(queries)
        for each in (classifier, load(tmp_path / "model"))
    ]
    assert_array_equal(*both)


def test_one_example_a_class_leaves_out_the_learner():
    texts, model = ["lost my card", "reset the pin"], make_pipeline(TfidfVectorizer(), LMNN())
    classifier = PrototypeClassifier(model).fit(texts, ["card", "pin"])
    assert classifier.predict(["pin gone", "card gone"]).tolist() == ["pin", "card"]
    assert PrototypeClassifier(LMNN()).fit(np.eye(3), [0, 1, 2]).model_ is None


def test_identical_examples_give_even_probabilities():
    classifier = PrototypeClassifier().fit(np.ones((200, 2)), np.arange(200) % 2)
    assert_allclose(classifier.predict_proba([[1, 1], [5, 0]]), 0.5)


def test_the_caller_s_array_is_not_kept():
    X, y = clouds([4] * 20)
    classifier = PrototypeClassifier().fit(rows := X.copy(), y)
    rows[:] = 0
    assert_array_equal(classifier.partial_fit(X[:1], [0]).predict(X), y)


@pytest.mark.parametrize(
    ("X", "y", "message"),
    [
        (NEW[:1], ["name"], "mixes kinds of label"),
        (NEW[:1, :5], [30], "features"),
        (NEW[:1] * np.nan, [30], "NaN"),
        (NEW[:2], [30], "inconsistent numbers"),
        ("folder", [30], "list_images"),
    ],
)
def test_a_refused_addition_changes_nothing(X, y, message):
    classifier = PrototypeClassifier().fit(*clouds([2] * 20))
    expected = classifier.predict_proba(NEW[:5])
    with pytest.raises(ValueError, match=message):
        classifier.partial_fit(X, y)
    assert_array_equal(classifier.predict_proba(NEW[:5]), expected)
