"""Steering a fit: objects, validation data, callbacks, streams and the record of its choices."""

import multiprocessing
import pickle
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from pytorch_metric_learning import losses as peer_losses, miners as peer_miners
from torch import nn
from torch.optim import SGD, lr_scheduler
from torch.utils.data import DataLoader, Dataset

from metriclearn import CrossDomainSiamese, Siamese, load, save
from metriclearn.constraints import pairs_from_labels, triplets_from_labels
from metriclearn.deep import Augmentation, losses, miners
from metriclearn.deep._loading import cached
from metriclearn.deep._readers import tables
from metriclearn.deep._readers.samples import BatchLoader
from metriclearn.deep._training import augmenting
from metriclearn.metrics import map_at_r, precision_at_1
from tests.support import blobs, make_images

(X, Y), (NEW_X, NEW_Y), (IMAGES, IMAGE_Y) = blobs(), blobs(1), make_images()
quick = partial(Siamese, max_epochs=2, width=8, n_components=8, random_state=0)
small = partial(quick, max_epochs=20, width=32, learning_rate=0.02)


def column(model, name):
    return [entry[name] for entry in model.history_]


def learned(model):
    return precision_at_1(model.transform(NEW_X), NEW_Y) > 0.88


@pytest.mark.parametrize(
    "options",
    [
        {"loss": "arcface"},
        {"loss": "proxy_anchor"},
        {"loss": peer_losses.CircleLoss(), "mining": peer_miners.MultiSimilarityMiner()},
        {"loss": "contrastive", "mining": peer_miners.PairMarginMiner()},
        {"loss": peer_losses.CosFaceLoss(3, 8, scale=8), "matryoshka_dims": [4]},
        {"optimizer": partial(SGD, momentum=0.9), "learning_rate": 0.1, "scheduler": "cosine"},
    ],
)
def test_objects_and_proxy_losses_learn(options):
    assert learned(small(**options).fit(X, Y))


def test_an_object_gives_the_model_of_its_name():
    expected = quick(loss="triplet", margin=0.3).fit_transform(X, Y)
    assert_array_equal(quick(loss=losses.TripletLoss(0.3)).fit_transform(X, Y), expected)
    mined = quick(loss="triplet", margin=0.3, mining=partial(miners.mine_triplets, margin=0.3))
    assert_allclose(mined.fit_transform(X, Y), expected, atol=1e-4)
    assert hasattr(quick(loss=losses.VerificationLoss(8, "chi2")).fit(X, Y), "score_embeddings")


def test_a_loss_object_s_weights_train_in_a_copy():
    loss = peer_losses.ProxyAnchorLoss(3, 8)
    before, model = loss.proxies.clone(), quick(loss=loss).fit(X, np.array(list("cab"))[Y])
    assert torch.equal(loss.proxies, before)
    assert not torch.equal(model.loss_.proxies, before)


def test_a_foreign_loss_learns_from_pairs_triplets_and_matches():
    model = small(loss=peer_losses.ContrastiveLoss(), max_epochs=3)
    pairs, same = pairs_from_labels(Y, 400, random_state=0)
    assert learned(model.fit_pairs(X, pairs, same))
    assert learned(model.fit_triplets(X, triplets_from_labels(Y, 500, random_state=0)))
    matched = model.set_params(max_epochs=10).fit_pairs(X, pairs[same][:100], np.ones(100))
    assert precision_at_1(matched.transform(NEW_X), NEW_Y) > precision_at_1(NEW_X, NEW_Y) + 0.2
    for options in ({"loss": "arcface"}, {"loss": lambda z, y: z.sum()}, {"mining": len}):
        with pytest.raises(ValueError, match="needs class labels"):
            quick(**options).fit_pairs(X, pairs, same)


def test_torch_s_optimisers_and_schedulers_keep_their_own_settings():
    halving = partial(lr_scheduler.ExponentialLR, gamma=0.5)
    model = quick(optimizer=partial(SGD, lr=0.4), scheduler=halving, max_epochs=3).fit(X, Y)
    assert column(model, "learning_rate") == [0.4, 0.2, 0.1]
    assert (model.learning_rate_, model.weight_decay_, model.optimizer_) == (0.4, 0, "custom")
    model.set_params(scheduler_interval="step", learning_rate=0.8).fit(X, Y)  # two steps an epoch
    assert column(model, "learning_rate") == [0.4, 0.1, 0.025]
    model.set_params(scheduler=partial(lr_scheduler.OneCycleLR, max_lr=0.1)).fit(X, Y)
    assert_allclose(model.history_[-1]["learning_rate"], 0.1 / 25 / 1e4)


@pytest.mark.parametrize("mode", ["min", "max"])
def test_a_plateau_is_one_of_the_validation_score(mode):
    scores = iter([0.5, 0.6, 0.4, 0.7])
    model = quick(
        scheduler=partial(lr_scheduler.ReduceLROnPlateau, mode=mode, factor=0.5, patience=0),
        callbacks=lambda model, entry: entry.update(validation_score=next(scores)),
    )
    model.set_params(max_epochs=4, learning_rate=0.4).fit(X, Y)
    assert column(model, "learning_rate") == [0.4, 0.4, 0.4, 0.2]


def test_validation_data_stops_a_fit_at_its_best_epoch():
    def score(model, entry):
        entry["own"] = np.float64(map_at_r(model.transform(NEW_X), NEW_Y))

    model = small(scoring="map_at_r", n_iter_no_change=2, scheduler="constant", callbacks=[score])
    model.fit(X, Y, X_val=NEW_X, y_val=NEW_Y + 10)
    scores = column(model, "validation_score")
    assert_allclose(scores, column(model, "own"), atol=1e-3)
    assert model.best_epoch_ == np.argmax(scores) + 1 == model.n_iter_ - 2
    assert_allclose(map_at_r(model.transform(NEW_X), NEW_Y), max(scores), atol=1e-3)
    assert (model.early_stopping_, model.validation_split_) == (True, None)

    watched = quick(early_stopping=False).fit(X, Y, X_val=NEW_X, y_val=NEW_Y)
    assert_array_equal(watched.transform(X), quick().fit_transform(X, Y))
    assert len(column(watched, "validation_score")) == 2
    with pytest.raises(ValueError, match=r"In X_val.*features"):
        watched.fit(X, Y, X_val=NEW_X[:, :3], y_val=NEW_Y)


@pytest.mark.parametrize(("tolerance", "kept"), [("auto", 2), (0.15, 4)])
def test_the_last_epoch_within_the_tolerance_is_kept(tolerance, kept):
    scores = [0.5, 0.9, 0.6, 0.8, 0.7]
    model = quick(max_epochs=9, early_stopping=True, n_iter_no_change=3, score_tolerance=tolerance)
    model.callbacks = lambda _, entry: entry.update(validation_score=scores[entry["epoch"] - 1])
    assert model.fit(X, Y).n_iter_ == 5
    assert (model.best_epoch_, model.best_validation_score_) == (kept, scores[kept - 1])


def test_a_callback_stops_a_fit_and_changes_nothing_else():
    def look(model, entry):
        model.transform(IMAGES[:3])
        return entry["epoch"] == 2

    model = quick(max_epochs=9, scheduler="constant", augment=False, callbacks=look)
    expected = quick(scheduler="constant", augment=False).fit_transform(IMAGES, IMAGE_Y)
    assert_array_equal(model.fit_transform(IMAGES, IMAGE_Y), expected)


@pytest.mark.parametrize(
    "options", [{}, {"loss": "logistic"}, {"scheduler": partial(lr_scheduler.StepLR, step_size=1)}]
)
def test_calls_of_partial_fit_are_the_epochs_of_one_fit(options):
    whole, parts = quick(**{"scheduler": "constant"} | options, max_epochs=3), quick(**options)
    for _ in range(3):
        parts = pickle.loads(pickle.dumps(parts.partial_fit(X, Y)))
    assert_array_equal(parts.transform(X), whole.fit_transform(X, Y))
    assert column(parts, "epoch") == [1, 2, 3]


def test_partial_fit_takes_new_classes_unless_the_loss_has_weights_for_them():
    first, later = (X[Y < 2], Y[Y < 2]), (X[Y > 0], Y[Y > 0])
    assert quick().fit(*first).partial_fit(*later).n_iter_ == 3
    model = quick(loss="arcface")
    with pytest.raises(ValueError, match="needs classes"):
        model.partial_fit(*first)
    before = model.fit(*first).transform(X)
    with pytest.raises(ValueError, match="none for 2"):
        model.partial_fit(*later)
    assert_array_equal(model.transform(X), before)
    model = small(loss="arcface").partial_fit(*first, classes=[0, 1, 2])
    for part in [later, (X, Y)] * 8:
        model.partial_fit(*part)
    nearest = model.transform(X) @ nn.functional.normalize(model.loss_.directions).data.numpy().T
    assert np.mean(nearest.argmax(axis=1) == Y) > 0.9


def test_two_towers_take_parts_and_validation_data():
    model = CrossDomainSiamese(width=8, learning_rate=0.05, random_state=0)
    for _ in range(2):
        model.partial_fit(X, X[:, :4], X_val=(NEW_X, NEW_X[:, :4]))
    first, second = column(model, "validation_score")
    assert 0.5 < first < second
    assert model.network_type_ == ("mlp", "mlp")


class Rows(Dataset):
    """Rows that are made when asked for, with noise from torch's generator."""

    def __init__(self, n_rows, width):
        self.n_rows, self.width = n_rows, width

    def __len__(self):
        return self.n_rows

    def __getitem__(self, row):
        return np.sin(np.arange(self.width) * (1 + row % 3)) + torch.rand(1).item(), row % 3


@pytest.mark.skipif(multiprocessing.get_start_method() != "fork", reason="starting them is slow")
def test_workers_change_nothing_and_end_with_the_fit():
    before = multiprocessing.active_children()
    options = {"network": nn.Linear(10, 8), "batch_size": 16, "max_epochs": 1}
    for data, more in (((Rows(64, 10),), {}), ((X[:60], Y[:60]), {"remine_every": 2})):
        alone, helped = (quick(n_workers=n, **options, **more).fit(*data) for n in (0, 1))
        assert_array_equal(helped.transform(X), alone.transform(X))
    assert multiprocessing.active_children() == before


def test_a_dataset_of_rows_is_read_a_batch_at_a_time(monkeypatch):
    rows, sizes, check = Rows(2100, 10), [], tables._check_table
    monkeypatch.setattr(tables, "BLOCK_ENTRIES", 1000)
    monkeypatch.setattr(tables, "_check_table", lambda part: sizes.append(len(part)) or check(part))
    quick(batch_size=8).fit_pairs(rows, [[0, 3], [0, 1]], [1, 0])
    assert max(sizes) == 2000  # the sample from which the first layer starts
    with pytest.raises(ValueError, match=r"X\.dataset"):
        quick().fit(DataLoader(rows))


@given(st.lists(st.lists(st.integers(0, 9), min_size=1), max_size=5), st.integers(0, 10))
def test_the_cache_gives_the_rows_and_keeps_its_limit(batches, n_kept):
    values, reads = torch.arange(20.0).view(10, 2), []
    loader = cached(BatchLoader(10, lambda rows: reads.extend(rows) or values[rows]), 8 * n_kept)
    for rows in [*batches, range(10)]:
        assert torch.equal(loader.take(np.array(rows)), values[list(rows)])
    reads.clear()
    loader.take(np.arange(10))
    assert len(reads) == 10 - n_kept


def test_a_fit_records_its_choices_and_they_repeat_it(tmp_path):
    for samples, y in ((X, Y), (IMAGES, IMAGE_Y)):
        save(model := Siamese(max_epochs=1, random_state=0).fit(samples, y), tmp_path / "model")
        loaded, names = load(tmp_path / "model"), model.get_params(deep=False)
        chosen = {name: getattr(loaded, f"{name}_", None) for name in names}
        chosen = {name: value for name, value in chosen.items() if value is not None}
        chosen["network"] = loaded.network_type_
        left = {name for name in names.keys() - chosen if names[name] == "auto"}
        assert left <= {"validation_split", "scoring", "augment"}
        again = Siamese(random_state=0, **chosen).fit(samples, y)
        assert_array_equal(again.transform(samples), model.transform(samples))


@pytest.mark.parametrize(
    ("samples", "y", "options"),
    [
        (X, Y, {"input_noise": 0.0}),
        (["a b", "a c", "d e", "d f"], [0, 0, 1, 1], {"input_noise": 0.0}),
        (X, Y, {"weight_decay": 0.0}),
        (X, Y, {"precision": "bfloat16"}),
        (IMAGES, IMAGE_Y, {"optimizer": "adamw"}),
        (IMAGES, IMAGE_Y, {"mirror": True}),
        (IMAGES, IMAGE_Y, {"pixel_range": (-10, 300)}),
    ],
)
def test_each_guess_can_be_overruled(samples, y, options):
    guessed, model = (quick(augment=False, **own).fit(samples, y) for own in ({}, options))
    ((name, value),) = options.items()
    assert getattr(model, f"{name}_") == value != getattr(guessed, f"{name}_")
    assert not np.array_equal(model.transform(samples), guessed.transform(samples))


def test_quarter_turns_are_reported_and_can_be_declined(monkeypatch):
    monkeypatch.setattr(augmenting.Augmenter, "test", lambda *arguments: (False, True))
    for augment, turns in (("auto", True), (Augmentation(rotate90=False), False)):
        assert quick(augment=augment).fit(IMAGES, IMAGE_Y).augment_.rotate90 is turns


def test_bfloat16_can_be_declined():
    class Watching(nn.Conv2d):
        def forward(self, images):
            assert not torch.is_autocast_enabled("cpu")
            return super().forward(images)

    files = list(map(Image.fromarray, IMAGES))
    assert quick(Watching(1, 1, 8), precision="float32").fit(files, IMAGE_Y).precision_ == "float32"


def test_nested_dimensions_work_alone():
    generator, y = np.random.default_rng(0), np.arange(400) % 10
    rows = 1.5 * generator.normal(size=(10, 16))[y] + generator.normal(size=(400, 16))
    scores = []
    for dims in (None, [3]):
        model = small(n_components=32, max_epochs=10, matryoshka_dims=dims).fit(rows[:300], y[:300])
        first = torch.tensor(model.transform(rows[300:])[:, :3])
        scores.append(map_at_r(nn.functional.normalize(first), y[300:]))
    assert scores[1] > scores[0] + 0.15


def test_code_is_left_out_of_a_saved_file_with_a_warning(tmp_path):
    options = {"loss": peer_losses.NTXentLoss(), "optimizer": SGD, "augment": lambda rows: rows}
    model = quick(batch_size=16, max_epochs=1, callbacks=[lambda *_: None], **options).fit(X, Y)
    with pytest.warns(UserWarning, match="loss or augment or optimizer or callbacks is code"):
        save(model, tmp_path / "model")
    assert_array_equal(load(tmp_path / "model").transform(X), model.transform(X))


def test_a_checkpoint_notices_another_object_or_other_validation_data(tmp_path):
    def fit(y_val=NEW_Y, margin=0.1, lr=0.1):
        objects = {"loss": peer_losses.TripletMarginLoss(margin), "optimizer": partial(SGD, lr=lr)}
        model = quick(checkpoint=tmp_path / "state", batch_size=16, max_epochs=1, **objects)
        return model.fit(X, Y, X_val=NEW_X, y_val=y_val).transform(X)

    assert_array_equal(fit(), fit())
    for change in ({"margin": 0.2}, {"lr": 0.2}, {"y_val": np.roll(NEW_Y, 1)}):
        with pytest.raises(ValueError, match="other data or parameters"):
            fit(**change)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"optimizer": SGD(nn.Linear(1, 1).parameters())}, r"partial\(SGD"),
        ({"loss": losses.TripletLoss}, r"Call TripletLoss\(\)"),
        ({"loss": losses.TripletLoss(), "margin": 1}, "on the loss object"),
        ({"loss": losses.ArcFaceLoss(8, 2)}, "n_classes=3"),
        ({"loss": lambda embeddings, labels: embeddings}, "one number"),
        ({"loss": "arcface", "mining": miners.mine_triplets}, "takes no mined"),
        ({"mining": lambda embeddings, labels: labels}, "A miner must return"),
        ({"matryoshka_dims": [9]}, "an embedding has 8"),
        ({"network": nn.Linear(10, 2), "input_noise": 0.1}, "adds no input noise"),
        ({"mirror": True}, "needs images"),
        ({"pixel_range": (1, 0)}, "white"),
        ({"n_workers": -1}, "n_workers"),
        ({"callbacks": ["print"]}, "callbacks"),
    ],
)
def test_bad_settings_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        quick(**options).fit(X, Y)
