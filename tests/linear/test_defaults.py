"""On ordinary data, a learner with its defaults does no worse than scaled Euclidean distance."""

import numpy as np
import pytest
from hypothesis import given
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.cluster import KMeans
from sklearn.datasets import load_digits
from sklearn.decomposition import PCA
from sklearn.metrics import adjusted_rand_score, roc_auc_score
from sklearn.neighbors import KNeighborsClassifier
from sklearn.preprocessing import scale

from metriclearn import ITML, LSML, MMC, RCA, SCML, SDML, Covariance
from metriclearn.constraints import pairs_from_labels
from metriclearn.linear._prior import feature_spreads
from tests.support import LEARNERS, assert_same_metric, assert_usable, blobs, build, seeds

FROM_PAIRS = [MMC, ITML, LSML, SDML, RCA]


def auc(X, y):
    knn = KNeighborsClassifier(15).fit(X[:600], y[:600])
    return roc_auc_score(y[600:], knn.predict_proba(X[600:])[:, 1])


@pytest.mark.parametrize("learner", LEARNERS)
def test_rare_categories_do_not_drown_the_features_that_count(learner):
    rng = np.random.default_rng(0)
    numbers, levels = rng.normal(size=(1600, 4)), np.eye(50)[rng.integers(50, size=1600)]
    y = np.hypot(*numbers.T[:2]) + 0.2 * rng.normal(size=1600) > 1.7
    X = np.hstack([numbers * [1, 30, 500, 0.1], levels])
    baseline = auc(np.hstack([numbers, levels]), y)
    assert auc(scale(X), y) < baseline - 0.1
    assert auc(build(learner).fit(X[:600], y[:600]).transform(X), y) > baseline - 0.04


@given(seeds)
def test_continuous_features_keep_their_deviation_and_indicators_their_step(seed):
    rng = np.random.default_rng(seed)
    is_set = rng.permutation(200) < rng.integers(1, 200)
    X = np.column_stack([rng.lognormal(size=200), is_set, 7 - 3.0 * is_set, np.ones(200)])
    for rows in (X, sparse.csr_array(X)):
        spreads, rarity = feature_spreads(rows, X.var(axis=0))
        assert_allclose(spreads, [X[:, 0].std(), 1, 3, 0])
        assert_allclose(rarity, np.array([0, 1, 1, 0]) * max(0, 1 - 20 * is_set.var()), atol=1e-9)


def test_the_covariance_floor_raises_only_rare_features_and_can_be_declined():
    X = np.column_stack([blobs()[0][:, 0], np.arange(150) < 3, np.arange(150) % 2])
    model = Covariance().fit(X)
    assert_allclose(model.added_variance_, [0, 1 - 20 * X[:, 1].var(), 0], atol=1e-12)
    floored = np.cov(X.T) + np.diag(model.added_variance_)
    assert_allclose(model.get_mahalanobis_matrix(), np.linalg.inv(floored))
    plain = Covariance(variance_floor=False).fit(X)
    assert_allclose(plain.get_mahalanobis_matrix(), np.linalg.inv(np.cov(X.T)))


def agreement(X, y):
    return adjusted_rand_score(y, KMeans(len(set(y)), n_init=2, random_state=0).fit_predict(X))


@pytest.mark.parametrize("learner", FROM_PAIRS)
def test_fifteen_pairs_cluster_no_worse_than_none(learner):
    X, y = (part[:400] for part in load_digits(return_X_y=True))
    fits = (learner().fit_pairs(X, *pairs_from_labels(y, 15, random_state=s)) for s in range(4))
    assert np.mean([agreement(fit.transform(X), y) for fit in fits]) > agreement(scale(X), y)


@pytest.mark.parametrize("learner", FROM_PAIRS)
def test_rows_in_no_pair_shape_the_prior(learner):
    """The paired rows barely vary in the last feature, which would then be magnified."""
    X, y = blobs()
    X[:30, -1] *= 1e-4
    model = learner().fit_pairs(X, *pairs_from_labels(y[:30], 15, random_state=0))
    assert model.feature_importances_[-1] < 0.5


@pytest.mark.parametrize("learner", [MMC, RCA])
def test_pairs_choose_the_prior(learner):
    X, y = load_digits(return_X_y=True)
    pairs, components = pairs_from_labels(y, 100, random_state=0), PCA(50).fit_transform(X)
    assert learner().fit_pairs(components, *pairs).prior_ == "isotropic"
    assert learner().fit_pairs(components * np.logspace(0, 3, 50), *pairs).prior_ == "diagonal"


@pytest.mark.parametrize(("learner", "name"), [(MMC, "alpha"), (RCA, "shrinkage")])
def test_the_automatic_strength_falls_with_the_pairs_and_is_reported(learner, name):
    X, y = blobs()
    few, many = (pairs_from_labels(y, count, random_state=0) for count in (5, 500))
    model = learner().fit_pairs(X, *few)
    chosen = getattr(model, f"{name}_")
    assert chosen > 2 * getattr(learner().fit_pairs(X, *many), f"{name}_")
    assert_same_metric(model, learner(**{name: chosen}).fit_pairs(X, *few))


@pytest.mark.parametrize("column", [0, 5])
def test_scml_fits_despite_one_huge_cell(column):
    X, y = blobs()
    X[7, column] = 1e6
    assert_usable(SCML(random_state=0).fit(X, y), X)


def test_scml_takes_random_negatives_where_the_nearest_cannot_be_passed():
    rng, y = np.random.default_rng(0), np.arange(500) % 100
    X = rng.normal(size=(100, 4))[y] * [1, 1, 0, 0] + rng.normal(size=(500, 4))
    model = SCML(random_state=0).fit(X, y)
    assert model.impostors_ == "random"
    assert model.feature_importances_[:2].sum() > 0.65
    with pytest.raises(ValueError, match="No direction is worth"):
        SCML(impostors="nearest", random_state=0).fit(X, y)
