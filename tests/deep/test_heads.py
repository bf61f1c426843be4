"""A head on frozen features, which must not harm the classes that a gallery adds later."""

from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.spatial.distance import pdist
from sklearn.preprocessing import normalize
from torch import nn

from metriclearn import PrototypeClassifier, Siamese, load, save
from metriclearn.constraints import pairs_from_labels, triplets_from_labels
from metriclearn.deep._training.trainer import Trainer
from metriclearn.metrics import map_at_r

head = partial(Siamese, nn.Identity(), random_state=0)


def features(nuisance, seed=0):
    """60 classes of 8 rows. All classes share 4 directions with ``nuisance`` times the noise."""
    generator, y = np.random.default_rng(seed), np.repeat(np.arange(60), 8)
    noise = generator.normal(size=(480, 48)) * np.where(np.arange(48) < 4, nuisance, 1)
    rotation = np.linalg.qr(generator.normal(size=(48, 48))).Q
    return (0.9 * generator.normal(size=(60, 48))[y] + noise) @ rotation, y


@pytest.mark.parametrize("options", [{"n_components": None}, {}, {"early_stopping": False}])
def test_a_head_starts_with_the_distances_of_its_features(options):
    X, y = features(1)
    model = head(max_epochs=1, learning_rate=1e-9, refit=False, normalize=False, **options)
    ratios = pdist(model.fit(X, y).transform(new := features(1, seed=1)[0])) / pdist(new)
    assert_allclose(ratios, ratios[0], rtol=1e-4)


def test_few_rows_do_not_confine_a_narrower_head_to_their_span():
    X, y = features(1)
    model = head(n_components=32, max_epochs=1, learning_rate=1e-9).fit(X[6:10], y[6:10])
    assert map_at_r(model.transform(X), y) > 0.6 * map_at_r(X, y)


@pytest.mark.parametrize("loss", ["supcon", "arcface"])
@pytest.mark.parametrize("nuisance", [1, 3])
def test_new_classes_gain_or_stay_as_they_were(nuisance, loss):
    X, y = features(nuisance)
    model, new = head(loss=loss, n_components=None).fit(X[y < 40], y[y < 40]), y >= 40
    assert (model.validation_split_, model.scoring_, model.refit_) == ("classes", "map_at_r", True)
    gain = map_at_r(model.transform(X[new]), y[new]) - map_at_r(normalize(X[new]), y[new])
    assert gain > (0.1 if nuisance > 1 else -0.015)


def test_the_start_is_kept_if_no_epoch_beats_it(tmp_path):
    X, y = features(1)
    model = head(n_components=None, learning_rate=1.0, n_iter_no_change=2).fit(X, y)
    assert (model.best_epoch_, model.n_iter_, model.n_steps_) == (0, 2, 0)
    save(model, tmp_path / "model")
    loaded = load(tmp_path / "model", network=nn.Identity())
    assert_allclose(loaded.transform(X), normalize(X - X.mean(axis=0)), atol=1e-5)
    assert loaded.partial_fit(X, y).n_steps_ == 4


@pytest.mark.parametrize("n_classes", [2, 4, 5, 12])
def test_a_head_on_few_classes_does_not_harm_later_ones(n_classes):
    X, y = features(1.5)
    X, old = np.hstack([X, features(1, seed=1)[0], X[:, ::-1]]), y < n_classes
    model = head(max_time=30).fit(X[old], y[old])
    assert (model.early_stopping_, model.width_, model.n_components_) == (n_classes > 4, None, 144)
    assert n_classes > 4 or model.n_steps_ == 10
    gain = map_at_r(model.transform(X[~old]), y[~old]) - map_at_r(normalize(X[~old]), y[~old])
    assert gain > -0.02


def fit_constraints(model, kind, X, y):
    if kind == "triplets":
        return model.fit_triplets(X, triplets_from_labels(y, 2 * len(y), random_state=0))
    pairs, same = pairs_from_labels(y, 4 * len(y), random_state=0)
    listed = same | (kind == "pairs")
    return model.fit_pairs(X, pairs[listed], same[listed])


@pytest.mark.parametrize("kind", ["pairs", "matches", "triplets"])
@pytest.mark.parametrize("n_classes", [3, 8])
def test_a_head_on_constraints_does_not_harm_later_classes(kind, n_classes):
    X, y = features(1)
    old = y < n_classes
    model = fit_constraints(head(n_iter_no_change=2), kind, X[old], y[old])
    assert model.validation_split_ == ("classes" if n_classes > 4 else None)
    assert n_classes > 4 or model.n_steps_ == 10
    gain = map_at_r(model.transform(X[~old]), y[~old]) - map_at_r(normalize(X[~old]), y[~old])
    assert gain > -0.03


@pytest.mark.parametrize("kind", ["pairs", "matches", "triplets"])
def test_the_rows_of_held_out_classes_are_in_no_batch(kind, monkeypatch):
    (X, y), sides, step = features(1), [], Trainer._step

    def watched(trainer, drawn, batch):
        rows, labels = trainer.supervision.validation
        sides.append((set(drawn.rows), set(rows[np.bincount(labels)[labels] > 1])))
        return step(trainer, drawn, batch)

    monkeypatch.setattr(Trainer, "_step", watched)
    fit_constraints(head(max_epochs=1, refit=False), kind, X[:64], y[:64])
    assert sides
    assert all(held and not trained & held for trained, held in sides)


def test_pairs_that_chain_the_rows_together_are_held_out_as_pairs():
    X, rows = features(1)[0][:60], np.arange(59)
    pairs = np.vstack([np.c_[rows, rows + 1], np.c_[rows, (rows + 20) % 60]])
    same, model = np.arange(118) < 59, head(n_iter_no_change=1)
    assert (model.fit_pairs(X, pairs, same).validation_split_, model.scoring_) == ("rows", "auc")
    assert (model.fit_pairs(X, pairs[:60], same[:60]).n_steps_, model.width_) == (10, None)
    with pytest.raises(ValueError, match="No similar pair"):
        model.fit_pairs(X, pairs, same, ~same * 1.0)


def test_a_perfect_score_on_few_held_out_classes_buys_no_steps():
    y = np.arange(60) % 6
    X = np.eye(20)[y] + 0.1 * np.random.default_rng(0).normal(size=(60, 20))
    model = head(n_iter_no_change=2).fit(X, y)
    assert (model.best_validation_score_, model.best_epoch_) == (1, 0)


def test_classes_that_copies_link_are_not_held_out():
    X, y = features(1)
    X[:48:8] = X[0]
    assert head().fit(X[:48], y[:48]).n_steps_ == 10


def test_a_head_for_known_classes_trains_to_the_end():
    X, y = features(1)
    model = head(max_epochs=12, early_stopping=False).fit(np.tile(X, 3)[:24], y[:24])
    assert (model.n_steps_, model.width_, model.n_components_) == (12, 256, 128)


@pytest.mark.parametrize("n_each", [1, 3])
def test_a_classifier_around_a_head_takes_later_classes(tmp_path, n_each):
    X, y = features(1)
    shown, old = np.arange(480) % 8 < n_each, y < 6
    classifier = PrototypeClassifier(head(n_iter_no_change=1, checkpoint=tmp_path / "state"))
    classifier.fit(X[shown & old], y[shown & old]).partial_fit(X[shown & ~old], y[shown & ~old])
    raw = PrototypeClassifier().fit(X[shown], y[shown]).score(X[~shown], y[~shown])
    assert classifier.score(X[~shown], y[~shown]) > raw - 0.03
    assert classifier.model_.n_iter_ > 0


def test_a_later_class_does_not_draw_the_queries_of_two_single_examples():
    generator, y = np.random.default_rng(0), np.arange(400) % 8
    X = 0.6 * generator.normal(size=(8, 200))[y] + generator.normal(size=(400, 200))
    classifier = PrototypeClassifier(head()).fit(X[:2], y[:2]).partial_fit(X[2:8], y[2:8])
    assert classifier.model_.n_steps_ == 1
    first = (y < 2) & (np.arange(400) >= 8)
    assert classifier.score(X[first], y[first]) > 0.9


def test_a_refit_uses_every_class_and_features_are_still_computed_once():
    class Counting(nn.Module):
        seen = 0

        def forward(self, rows):
            Counting.seen += len(rows)
            return rows

    X, y = features(3)
    model = Siamese(Counting(), max_epochs=2, batch_size=48, random_state=0).fit(X, y)
    assert model.n_steps_ == 10 * model.best_epoch_ > 0  # without the held-out classes, 9
    assert len(X) <= Counting.seen < len(X) + 10
