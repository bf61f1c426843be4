import numpy as np
import pytest
from hypothesis import given
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GroupKFold, ShuffleSplit
from sklearn.utils import estimator_checks

from metriclearn import LMNN, LMNNCV, MMC, MMCCV
from metriclearn.constraints import PairConstraints, pairs_from_labels
from metriclearn.linear.tuning import _misordered
from tests.oracles import squared_distances
from tests.support import assert_same_metric, blobs, seeds, small_problem

pytestmark = pytest.mark.filterwarnings("ignore:Skipped", "ignore:.*can learn from no fold")


def quick(kind, **options):
    if kind is LMNNCV:
        return LMNNCV(**{"n_neighbors": 2, "alphas": (1, 30), "max_passes": 1, "cv": 2} | options)
    usual = {"n_neighbors": None, "alphas": (1, 30), "cv": 2, "n_pairs": 300, "random_state": 0}
    return MMCCV(**usual | options)


for_both = pytest.mark.parametrize("kind", [LMNNCV, MMCCV])


@estimator_checks.parametrize_with_checks([quick(LMNNCV, tol=0.1), quick(MMCCV)])
def test_estimator_checks(estimator, check):
    check(estimator)


@for_both
def test_frames_keep_their_names(kind):
    estimator_checks.check_dataframe_column_names_consistency(kind.__name__, quick(kind))


@pytest.mark.parametrize(("kind", "plain"), [(LMNNCV, LMNN), (MMCCV, MMC)])
def test_the_result_is_the_plain_learner_with_the_best_parameters(kind, plain):
    X, y = blobs(n_rows=60)
    options = {"center": True, "prior": "isotropic", "tol": 5e-3, "random_state": 0}
    model = kind(**options).fit(X, y)
    expected = plain(**options, **model.best_params_).fit(X, y)
    assert_allclose(model.transform(X), expected.transform(X), atol=1e-9)
    assert model.duality_gap_ == pytest.approx(expected.duality_gap_)
    assert model.n_neighbors_ == model.best_params_["n_neighbors"]
    assert model.alpha_ == getattr(expected, "alpha_", expected.alpha)
    assert len({len(column) for column in model.cv_results_.values()}) == 1
    assert set(model.cv_results_["alpha"]) == set(model.alphas)
    assert set(model.cv_results_["n_neighbors"]) == set(model.n_neighbors)


@for_both
def test_the_prior_is_weak_where_it_is_wrong_and_strong_where_it_is_right(kind):
    rng, y = np.random.default_rng(0), np.arange(120) % 2
    hidden = rng.normal(size=(120, 8))
    hidden[:, 1] = hidden[:, 0] + 0.1 * y + 0.01 * rng.normal(size=120)
    spread = rng.normal(size=(120, 60)) + 0.5 * y[:, None]
    model = quick(kind, alphas=(0.01, 1e4), prior="diagonal")
    assert [model.fit(X, y).alpha_ for X in (hidden, spread)] == [0.01, 1e4]


def test_the_loss_is_that_of_held_out_rows_under_a_fold_s_own_metric():
    X, y = small_problem(0, n_rows=60)
    fitted, held = np.arange(45), np.arange(45, 60)
    model = LMNNCV(3, alphas=1e9, max_passes=1, prior="diagonal", cv=[(fitted, held)]).fit(X, y)
    scaled = X / X[fitted].std(axis=0)
    nearest = np.argsort(squared_distances(scaled[held], scaled[fitted]))[:, :3]
    against = np.mean(y[nearest] != y[held, None], axis=1)
    assert_allclose(model.cv_results_["mean_loss"], [np.mean(3 * against**2 - 2 * against**3)])


@for_both
def test_row_order_label_names_sparsity_and_threads_change_nothing(kind):
    X, y = blobs(n_rows=60)
    order, first = np.random.default_rng(0).permutation(60), quick(kind, n_jobs=1).fit(X, y)
    second = quick(kind, n_jobs=2).fit(sparse.csr_array(X[order]), np.array(list("zxy"))[y[order]])
    assert_allclose(first.cv_results_["mean_loss"], second.cv_results_["mean_loss"])
    assert_same_metric(first, second)


@for_both
def test_groups_and_copies_stay_on_one_side_of_a_split(kind):
    rng, subjects = np.random.default_rng(0), np.arange(30).repeat(6)
    X, y, noise = rng.normal(size=(30, 4))[subjects], subjects // 15, rng.normal(size=(180, 4))

    def loss(size, groups=None, cv=2):
        model = quick(kind, alphas=10, cv=cv).fit(X + size * noise, y, groups=groups)
        return model.cv_results_["mean_loss"][0]

    honest = loss(0), loss(1e-3), loss(0.15, subjects), loss(0.15, subjects, GroupKFold(2))
    assert min(honest) > loss(0.15) + 0.2


@pytest.mark.parametrize(("kind", "plain"), [(LMNNCV, LMNN), (MMCCV, MMC)])
def test_with_nothing_to_gain_the_result_is_the_plain_learner(kind, plain):
    y = np.arange(60) % 2
    X = np.random.default_rng(0).normal(size=(60, 3)) + 4 * y[:, None]
    tuned, expected = (each(random_state=0).fit(X, y) for each in (kind, plain))
    assert_array_equal(tuned.components_, expected.components_)


@for_both
def test_data_that_no_fold_can_learn_from_gets_the_usual_values(kind):
    with pytest.warns(UserWarning, match="no fold"):
        model = kind().fit([[0, 1], [0.1, 3], [5, 2]], [0, 0, 1])
    assert model.best_params_["alpha"] == (10 if kind is LMNNCV else "auto")


@for_both
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"alphas": []}, "alphas must hold"),
        ({"alphas": (1, 0)}, "alphas must be a finite number above 0"),
        ({"alphas": "strong"}, "alphas must be"),
        ({"n_neighbors": [2.5]}, "n_neighbors must be"),
        ({"cv": 1}, "cv must be at least 2"),
        ({"cv": [([0, 1], [99])]}, "cv include the index 99"),
        ({"prior": "flat"}, "prior must be"),
    ],
)
def test_bad_parameters_are_named(kind, options, message):
    model = kind(**options)
    with pytest.raises(ValueError, match=message):
        model.fit(*small_problem(0))
    assert not hasattr(model, "n_features_in_")


@given(seeds)
def test_the_loss_of_pairs_is_one_less_the_weighted_auc(seed):
    rng = np.random.default_rng(seed)
    lengths, same, weights = rng.integers(6, size=20), np.arange(20) % 3 == 0, rng.random(20)
    expected = 1 - roc_auc_score(same, -lengths, sample_weight=weights)
    parts = _misordered(lengths, same, weights)
    for kind in (same, ~same):
        assert np.average(parts[kind], weights=weights[kind]) == pytest.approx(expected)


def test_pairs_choose_alpha_and_a_weight_is_a_repeat():
    X, y = blobs()
    pairs, same = pairs_from_labels(y, 60, random_state=0)
    model = MMCCV(alphas=(1, 1e4)).fit(X, PairConstraints(pairs, same))
    assert (model.alpha_, model.n_neighbors_) == (1, None)
    assert_array_equal(model.components_, MMC(alpha=1).fit_pairs(X, pairs, same).components_)

    weights = np.arange(len(pairs)) % 3
    weighted = MMCCV(alphas=(1, 1e4)).fit_pairs(X, pairs, same, weights)
    repeated = MMCCV(alphas=(1, 1e4)).fit_pairs(X, pairs.repeat(weights, 0), same.repeat(weights))
    assert_allclose(weighted.cv_results_["mean_loss"], repeated.cv_results_["mean_loss"])


@pytest.mark.parametrize("cv", [3, ShuffleSplit(1, test_size=0.4, random_state=0)])
def test_similar_pairs_are_enough(cv):
    X, y = blobs()
    pairs, same = pairs_from_labels(y, 60, random_state=0)
    model = quick(MMCCV, alphas=(1, 1e4), cv=cv).fit_pairs(X, pairs[same], same[same])
    assert model.alpha_ == 1
    assert len(model.cv_results_["mean_loss"]) == 2


def test_mmccv_says_whether_it_learned_from_near_pairs():
    assert quick(MMCCV, n_neighbors=5).fit(*blobs()).near_pairs_
    assert not quick(MMCCV).fit(*blobs()).near_pairs_
