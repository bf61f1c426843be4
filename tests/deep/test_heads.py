"""A head on frozen features, which must not harm the classes that a gallery adds later."""

from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.spatial.distance import pdist
from sklearn.preprocessing import normalize
from torch import nn

from metriclearn import Siamese, load, save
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


def test_few_classes_train_to_the_end():
    X, y = features(1)
    model = head(max_epochs=2).fit(X[y < 10], y[y < 10])
    assert (model.early_stopping_, model.width_, model.scheduler_) == (False, 256, "linear")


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
