import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from scipy import sparse
from sklearn.calibration import CalibratedClassifierCV
from sklearn.frozen import FrozenEstimator
from sklearn.metrics import fbeta_score
from sklearn.model_selection import GridSearchCV, cross_val_predict, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler

from metriclearn import MLKR, MMC, NCA, CrossDomainSiamese, PairClassifier, Siamese, metrics
from metriclearn.constraints import pairs_from_labels
from tests.support import FROM_CLASSES, blobs, build, make_images, seeds, small_problem

pytestmark = pytest.mark.filterwarnings("ignore:.*a few large groups")

EUCLIDEAN = FrozenEstimator(FunctionTransformer())


def pairs_of(X, y, n_each=300):
    indices, same = pairs_from_labels(y, n_each, random_state=0)
    return X[indices], same


PAIRS, SAME = pairs_of(*blobs())
NEW_PAIRS, NEW_SAME = pairs_of(*blobs(1))


@pytest.mark.parametrize("learner", FROM_CLASSES)
@pytest.mark.parametrize("in_pipeline", [False, True])
def test_every_learner_verifies(learner, in_pipeline):
    model = make_pipeline(StandardScaler(), build(learner)) if in_pipeline else build(learner)
    assert PairClassifier(model).fit(PAIRS, SAME).score(NEW_PAIRS, NEW_SAME) > (
        0.62 if learner is NCA else 0.72
    )


@given(seeds)
def test_each_rule_finds_the_best_threshold_among_ties_in_any_order(seed):
    rng = np.random.default_rng(seed)
    same = np.r_[True, False, rng.random(38) < 0.3]
    distances = rng.integers(0, 7, 40) + 2 * ~same
    pairs, order = np.column_stack([np.zeros(40), distances])[..., None], rng.permutation(40)
    merits = {
        "accuracy": lambda said: np.mean(said == same),
        "f_beta": lambda said: fbeta_score(same, said, beta=2.0),
        "equal_error": lambda said: -abs(said[~same].mean() + said[same].mean() - 1),
        "false_accept": lambda said: said[same].mean() - 9 * (said[~same].mean() > 0.2),
    }
    for rule, merit in merits.items():
        model = PairClassifier(EUCLIDEAN, threshold=rule, beta=2.0, false_accept_rate=0.2)
        threshold = model.fit(pairs[order], same[order]).threshold_
        assert model.fit(pairs, same).threshold_ == threshold
        best = max(merit(distances <= cut) for cut in range(-1, 9))
        assert merit(model.predict(pairs)) == pytest.approx(best)


@pytest.mark.parametrize("names_people", [False, True])
def test_the_threshold_comes_from_people_that_training_never_saw(monkeypatch, names_people):
    X, y = small_problem(0, n_rows=240, n_classes=60)
    X, seen = np.column_stack([X, y]), {}
    indices, same = pairs_from_labels(y, 400, random_state=0)
    for method in ("fit_pairs", "transform"):

        def spy(self, rows, *others, method=method, original=getattr(MMC, method)):  # noqa: B008
            seen.setdefault(method, set()).update(rows[:, -1])
            return original(self, rows, *others)

        monkeypatch.setattr(MMC, method, spy)
    PairClassifier(MMC()).fit(X[indices], same, y[indices] if names_people else None)
    assert seen["fit_pairs"].isdisjoint(seen["transform"])
    assert len(seen["transform"]) >= 12


@pytest.mark.parametrize("split_seed", range(4))
def test_probabilities_and_the_false_accept_rate_hold_on_new_pairs(split_seed):
    """These pairs link three classes and many fragments, and no class may be held out whole."""
    fitted, (pairs, same) = (pairs_of(*blobs(seed, 3000), 3000) for seed in (0, 1))
    model = PairClassifier(
        MMC(), threshold="false_accept", false_accept_rate=0.05, random_state=split_seed
    ).fit(*fitted)
    assert model.predict(pairs[~same]).mean() == pytest.approx(0.05, abs=0.025)
    chances = model.predict_proba(pairs)[:, 1]
    for low in (0, 0.25, 0.5, 0.75):
        chosen = (low <= chances) & (chances < low + 0.25)
        assert same[chosen].mean() == pytest.approx(chances[chosen].mean(), abs=0.07)


@pytest.mark.parametrize("y", [SAME, SAME.astype(int), 2 * SAME - 1])
def test_model_selection_tools_work_with_every_coding(y):
    model = PairClassifier(MMC())
    assert set(cross_val_predict(model, PAIRS, y, cv=2)) == set(y)
    assert cross_val_score(model, PAIRS, y, cv=2, scoring="roc_auc").min() > 0.85
    calibrated = CalibratedClassifierCV(model, cv=2).fit(PAIRS, y)
    assert np.mean((calibrated.predict(NEW_PAIRS) == 1) == NEW_SAME) > 0.8
    scoring = metrics.scorer("neg_equal_error_rate")
    search = GridSearchCV(model, {"learner__alpha": [1, 1e3]}, cv=2, scoring=scoring).fit(PAIRS, y)
    assert search.best_index_ == 0
    assert_array_equal(search.classes_, np.unique(y))


def test_a_frozen_model_is_only_calibrated():
    fitted = MLKR().fit(*blobs())
    model = PairClassifier(FrozenEstimator(fitted), threshold=1.5).fit(PAIRS.tolist(), SAME)
    assert_allclose(
        model.decision_function(PAIRS), 1.5 - fitted.paired_distances(*PAIRS.swapaxes(0, 1))
    )
    with pytest.warns(UserWarning, match="cannot be measured on 300"):
        model.set_params(threshold="false_accept", false_accept_rate=1e-3).fit(PAIRS, SAME)


def test_ready_embeddings_need_no_learner():
    plain, frozen = (PairClassifier(learner).fit(PAIRS, SAME) for learner in (None, EUCLIDEAN))
    assert_array_equal(plain.predict_proba(NEW_PAIRS), frozen.predict_proba(NEW_PAIRS))


def frames(pairs):
    return tuple(pd.DataFrame(side, columns=list("abcdefghij")) for side in pairs.swapaxes(0, 1))


@pytest.mark.parametrize(
    ("form", "has_names"),
    [
        (frames, True),
        (lambda pairs: [pl.DataFrame(side.to_dict("list")) for side in frames(pairs)], True),
        (lambda pairs: pd.concat(frames(pairs), axis=1, keys=["old", "new"]), True),
        (lambda pairs: [[pd.Series(row, list("abcdefghij")) for row in p] for p in pairs], True),
        (lambda pairs: tuple(map(sparse.coo_matrix, pairs.swapaxes(0, 1))), False),
        (lambda pairs: [[sparse.csr_array(row[None]) for row in pair] for pair in pairs], False),
    ],
)
def test_pairs_of_frames_and_of_sparse_rows_give_the_model_of_the_array(form, has_names):
    pairs, same = PAIRS[::4], SAME[::4]
    model, expected = (PairClassifier(MMC()).fit(given, same) for given in (form(pairs), pairs))
    assert hasattr(model.learner_, "feature_names_in_") == has_names
    assert_allclose(model.predict_proba(form(pairs)), expected.predict_proba(pairs), atol=1e-6)


def test_no_pairs_give_empty_results():
    model = PairClassifier(MMC()).fit(PAIRS, SAME)
    for nothing in ([], PAIRS[:0], frames(PAIRS[:0])):
        assert model.predict(nothing).shape == (0,)
        assert model.predict_proba(nothing).shape == (0, 2)


def test_a_head_scores_pairs_of_images():
    pairs, same = pairs_of(*make_images(), 100)
    learner = Siamese(loss="logistic", width=16, max_epochs=8, random_state=0)
    model = PairClassifier(learner).fit([list(map(Image.fromarray, pair)) for pair in pairs], same)
    log_odds = model.learner_.score_embeddings(*map(model.learner_.transform, pairs.swapaxes(0, 1)))
    assert_allclose(model.pair_distances(pairs), -log_odds)
    assert model.score(pairs, same) > 0.9


def test_pairs_of_strings_and_of_two_domains():
    y = np.arange(60) % 3
    texts = np.array([f"{['card', 'pin', 'loan'][label]} {row}" for row, label in enumerate(y)])
    pairs, same = pairs_of(texts, y, 200)
    model = PairClassifier(Siamese(max_epochs=15, random_state=0))
    assert cross_val_score(model, pairs.tolist(), same, cv=2).min() > 0.9
    X, y = blobs()
    indices, same = pairs_from_labels(y, 300, random_state=0)
    pairs = [(X[a], -X[b, :4]) for a, b in indices]
    model = PairClassifier(CrossDomainSiamese(max_epochs=30, random_state=0))
    assert model.fit(pairs, same).score(pairs, same) > 0.8


@pytest.mark.parametrize(
    ("options", "pairs", "y", "message"),
    [
        ({}, np.zeros((600, 2), int), SAME, r"X\[indices\]"),
        ({}, [["a", "b", "c"]], [1], "shape"),
        ({}, (frames(PAIRS)[0], frames(PAIRS)[1][1:]), SAME, "600 and 599"),
        ({}, (frames(PAIRS)[0], frames(PAIRS)[1].iloc[:, ::-1]), SAME, "same columns"),
        ({}, np.ma.masked_greater(PAIRS, 9), SAME, "NaN"),
        ({}, PAIRS, SAME[1:], "label for each"),
        ({}, PAIRS, np.ones(600), "no dissimilar"),
        ({}, PAIRS, 2 * SAME, "booleans"),
        ({"threshold": "eer"}, PAIRS, SAME, "equal_error"),
        ({"learner": MLKR()}, PAIRS, SAME, "FrozenEstimator"),
    ],
)
def test_bad_input_is_named_and_loses_nothing(options, pairs, y, message):
    model = PairClassifier(MMC()).fit(PAIRS, SAME)
    before = model.decision_function(PAIRS)
    with pytest.raises(ValueError, match=message):
        model.set_params(**options).fit(pairs, y)
    assert_array_equal(model.decision_function(PAIRS), before)


@pytest.mark.parametrize("noise", [0, 1e-3])
def test_repeated_pairs_do_not_make_it_confident(noise):
    rng, same = np.random.default_rng(0), np.arange(60) % 2 == 0
    pairs = np.repeat(rng.normal(size=(60, 2, 40)), 6, axis=0)  # nothing can be learned
    pairs += noise * rng.normal(size=pairs.shape)
    model = PairClassifier(MMC(alpha=0.1)).fit(pairs, same.repeat(6))
    assert np.median(model.predict_proba(rng.normal(size=(200, 2, 40))).max(axis=1)) < 0.8
