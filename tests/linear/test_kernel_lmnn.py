"""KernelLMNN, beside LMNN and scaled Euclidean distance."""

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from hypothesis import given, settings
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import config_context
from sklearn.datasets import load_digits
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils import estimator_checks

from metriclearn import LMNN, Gallery, KernelLMNN, PairClassifier, export_onnx, plot
from metriclearn.constraints import pairs_from_labels, triplets_across_groups
from metriclearn.kernel_machine import _machine
from tests.support import blobs, seeds


def rings(n_rows, seed):
    """The class is the ring in two columns. Three more are noise."""
    X = np.random.default_rng(seed).normal(size=(n_rows, 5))
    return X * [1, 1, 10, 0.1, 1], np.digitize(np.hypot(*X.T[:2]), [0.9, 1.5])


def accuracy(model, X, y, X_test, y_test):
    voters = KNeighborsClassifier(3).fit(model.transform(X), y)
    return voters.score(model.transform(X_test), y_test)


X, Y = rings(200, 0)
TEST = rings(1000, 1)


@pytest.fixture(scope="module")
def model():
    return KernelLMNN().fit(X, Y)


@pytest.fixture
def in_blocks(monkeypatch):
    monkeypatch.setattr(_machine, "N_LANDMARKS", 60)
    return KernelLMNN(max_exact_rows=199, max_anchors=150).fit(X, Y)


@estimator_checks.parametrize_with_checks([KernelLMNN(n_steps=1, n_jobs=1)])
@pytest.mark.filterwarnings("ignore::metriclearn.constraints.SmallClassWarning")
def test_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.filterwarnings("ignore:X .* feature names")
def test_names_and_output_containers():
    for check in (
        estimator_checks.check_dataframe_column_names_consistency,
        estimator_checks.check_global_output_transform_pandas,
        estimator_checks.check_set_output_transform_pandas,
        estimator_checks.check_transformer_get_feature_names_out_pandas,
    ):
        check("KernelLMNN", KernelLMNN(n_steps=1))


def test_it_beats_a_linear_map_and_certifies_its_last_stage(model, in_blocks):
    linear = accuracy(LMNN().fit(X, Y), X, Y, *TEST)
    assert accuracy(model, X, Y, *TEST) > linear + 0.02
    assert accuracy(in_blocks, X, Y, *TEST) > linear + 0.02
    assert model.duality_gap_ == model.last_lmnn_.duality_gap_ <= model.tol
    assert len(in_blocks.last_lmnn_.anchors_) == 150


@settings(max_examples=5)
@given(seeds)
def test_order_copies_units_label_names_and_threads_change_nothing(seed):
    generator, (rows, y) = np.random.default_rng(seed), blobs(seed, 45)
    order = np.r_[generator.permutation(45), generator.integers(45, size=45)]
    plain = KernelLMNN(n_steps=3, n_jobs=1).fit(rows, y)
    other = KernelLMNN(n_steps=3, n_jobs=2).fit(8 * rows[order], np.array(list("abc"))[y[order]])
    assert_allclose(other.pairwise_distances(8 * rows), plain.pairwise_distances(rows), atol=1e-3)


def test_a_row_does_not_depend_on_its_batch(in_blocks):
    assert_allclose(in_blocks.transform(X[5:6]), in_blocks.transform(X)[5:6], atol=1e-6)


def test_the_margin_and_n_components_count(model):
    ratios = KernelLMNN(margin=8).fit(X, Y).paired_distances(X[1:], X[:-1])
    ratios /= model.paired_distances(X[1:], X[:-1])
    assert ratios.std() > 0.05 * ratios.mean()
    flat = KernelLMNN(n_components=2).fit(X, Y)
    assert flat.transform(X).shape == (200, 2)
    assert np.isnan(flat.duality_gap_)


def test_classes_that_the_fit_never_saw_stay_apart():
    digits, y = load_digits(return_X_y=True)
    seen, unseen = np.flatnonzero(y < 6)[:250], np.flatnonzero(y >= 6)
    parts = [part for rows in (unseen[:80], unseen[80:]) for part in (digits[rows], y[rows])]
    learned, scaled = (each.fit(digits[seen], y[seen]) for each in (KernelLMNN(), StandardScaler()))
    assert accuracy(learned, *parts) >= accuracy(scaled, *parts)


def patients(seed, n_patients):
    """One column shows the illness. Twelve tell the patients apart."""
    generator, groups = np.random.default_rng(seed), np.arange(6 * n_patients) // 6
    own = generator.normal(size=(n_patients, 12))[groups]
    noise = generator.normal(size=(len(groups), 13)) * np.r_[0.4, np.full(12, 0.15)]
    return np.c_[groups % 2, own] + noise, groups % 2, groups


def test_with_groups_it_learns_the_illness_and_not_the_patient():
    (rows, y, groups), new = patients(0, 40), patients(1, 200)[:2]
    with config_context(enable_metadata_routing=True):
        told = make_pipeline(KernelLMNN().set_fit_request(groups=True), KNeighborsClassifier(3))
        told.fit(rows, y, groups=groups)
    assert told.score(*new) > accuracy(KernelLMNN().fit(rows, y), rows, y, *new) + 0.05
    assert told[0].duality_gap_ <= 0.01


def test_groups_beyond_the_exact_size():
    rows, y, groups = patients(0, 40)
    learned = KernelLMNN(max_exact_rows=120).fit(rows, y, groups)
    assert accuracy(learned, rows, y, *patients(1, 200)[:2]) > 0.75


def test_two_sites_beyond_the_exact_size():
    learned = KernelLMNN(max_exact_rows=120).fit(X, Y, np.arange(200) % 2)
    assert accuracy(learned, X, Y, *TEST) > accuracy(StandardScaler().fit(X), X, Y, *TEST) + 0.05


def test_copies_count_once_among_classes_of_one_row():
    y = np.arange(40) % 30
    with pytest.warns(UserWarning, match="class"):
        once, often = (KernelLMNN().fit(np.tile(X[:40], (n, 1)), np.tile(y, n)) for n in (1, 4))
    assert_allclose(often.transform(X), once.transform(X), atol=1e-4)


def test_triplets_across_groups_match_a_loop():
    rows, y, groups = patients(2, 8)
    triplets = triplets_across_groups(rows, y, groups, 2)
    for anchor in range(len(y)):
        order = np.argsort(np.linalg.norm(rows - rows[anchor], axis=1))
        order = order[groups[order] != groups[anchor]]
        alike, unlike = order[y[order] == y[anchor]][:2], order[y[order] != y[anchor]][:15]
        expected = {(anchor, target, impostor) for target in alike for impostor in unlike}
        assert set(map(tuple, triplets[triplets[:, 0] == anchor])) == expected


@pytest.mark.filterwarnings("ignore::metriclearn.constraints.SmallClassWarning")
def test_many_classes_and_wide_sparse_rows_keep_the_embedding_short(monkeypatch):
    for name, limit in {"MOST_OUTPUTS": 8, "MOST_FEATURES": 50, "WIDE_COMPONENTS": 16}.items():
        monkeypatch.setattr(f"metriclearn.linear.kernel_lmnn.{name}", limit)
    y = np.arange(60) % 20
    words = np.c_[y, y + 20, np.random.default_rng(0).integers(40, 120, (60, 2))]
    rows = sparse.csr_array((np.ones(words.size), (np.arange(60).repeat(4), words.ravel())))
    learned = KernelLMNN(n_steps=2).fit(rows[:40], y[:40])
    assert learned.transform(rows).shape == (60, 24)
    assert accuracy(learned, rows[:40], y[:40], rows[40:], y[40:]) > 0.9


@pytest.mark.parametrize(
    ("options", "groups", "message"),
    [
        ({"margin": 0}, None, "margin must be"),
        ({"n_components": 9}, None, "at most 8"),
        ({"max_exact_rows": 10**5}, None, "20,000"),
        ({}, Y, "No class has rows in two groups"),
        ({}, Y[1:], "each of 200 rows"),
    ],
)
def test_a_refused_fit_leaves_the_model_as_it_was(model, options, groups, message):
    before, parameters = model.transform(X), model.get_params()
    with pytest.raises(ValueError, match=message):
        model.set_params(n_steps=1, **options).fit(X, Y, groups)
    assert_array_equal(model.set_params(**parameters).transform(X), before)


def test_it_works_wherever_a_learner_does(model):
    gallery = Gallery(model, threshold=np.inf).enroll(X, Y)
    assert np.mean(gallery.identify(TEST[0]) == TEST[1]) > 0.85
    pairs, same = pairs_from_labels(Y, 150, random_state=0)
    assert PairClassifier(KernelLMNN(n_steps=2)).fit(X[pairs], same).score(X[pairs], same) > 0.6
    frame = pd.DataFrame(X)
    assert plot.EmbeddingDisplay.from_estimator(model, frame, Y).figure_.axes
    assert plot.ConvergenceDisplay.from_estimator(model).history == model.history_


def test_onnx_gives_the_same_embeddings(model, in_blocks, tmp_path):
    for each in (model, in_blocks):
        export_onnx(each, path := tmp_path / "model.onnx")
        (found,) = onnxruntime.InferenceSession(path).run(None, {"X": TEST[0].astype("f4")})
        assert_allclose(found, each.transform(TEST[0]), atol=1e-3)
