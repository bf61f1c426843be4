"""Further targets that share a network with the embedding."""

from functools import partial

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import config_context
from sklearn.exceptions import NotFittedError
from sklearn.metrics import r2_score
from sklearn.model_selection import cross_validate
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from torch import nn

from metriclearn import Siamese, load, save
from metriclearn.deep import Augmentation
from metriclearn.metrics import precision_at_1
from tests.support import blobs

quick = partial(Siamese, max_epochs=2, width=32, n_components=8, random_state=0)
(X, Y), (NEW, TRUTH) = blobs(0, 300), blobs(1)


def targets_of(rows):
    return {"age": 40 + 2 * rows[:, 2], "site": np.where(rows[:, 3] > 0, "north", "south")}


def test_targets_with_gaps_are_answered_also_after_loading(tmp_path):
    known, expected = targets_of(X), targets_of(NEW)
    known["age"][::2], known["site"] = np.nan, [None, "", pd.NA] * 30 + list(known["site"][90:])
    model = quick(max_epochs=12, learning_rate=0.02).fit(X, Y, auxiliary=known)
    save(model, tmp_path / "model")
    found = load(tmp_path / "model").predict_auxiliary(NEW)
    assert_array_equal(found["age"], model.predict_auxiliary(NEW)["age"])
    assert r2_score(expected["age"], found["age"]) > 0.8
    assert np.mean(found["site"] == expected["site"]) > 0.85
    assert precision_at_1(model.transform(NEW), TRUTH) > 0.9


@pytest.mark.parametrize("loss", ["supcon", "triplet"])
def test_a_target_trains_the_shared_layers(loss):
    def score(weight):
        model = quick(loss=loss, max_epochs=20, learning_rate=0.02, auxiliary_weight=weight)
        found = model.fit(X, Y, auxiliary={"size": abs(X[:, 2])}).predict_auxiliary(NEW)
        return r2_score(abs(NEW[:, 2]), found["size"])

    assert score(0.05) > score(0) + 0.2


def test_units_names_and_containers_do_not_matter():
    known = targets_of(X)
    expected = quick().fit_transform(X, Y, auxiliary=known)
    plain = quick().fit_transform(X, Y)
    assert not np.allclose(expected, plain)
    assert_array_equal(quick(auxiliary_weight=0).fit_transform(X, Y, auxiliary=known), plain)
    other = {"a": 1e9 - 1e6 * known["age"], "b": known["site"] == "north"}
    for container in (pd.DataFrame, pl.DataFrame):
        assert_allclose(
            quick().fit_transform(X, Y, auxiliary=container(other)), expected, atol=1e-4
        )


def test_the_kind_of_each_target():
    ranks, shuffled = X[:, 2].argsort().argsort(), np.random.default_rng(0).permutation(30)
    categories = {
        "codes": shuffled[ranks // 10],
        "few": 100 * Y,
        "few with gaps": np.where(ranks % 2, Y, np.nan),
        "categorical": pd.Categorical(ranks + 50),
        "constant": ["x"] * 300,
    }
    numbers = {"ages": ranks // 5, "years": 1900 + ranks // 10, "floats": 1.0 * Y, "told": Y}
    model = quick(auxiliary_kinds={"told": "number"}).fit(X, Y, auxiliary=categories | numbers)
    kinds = dict.fromkeys(categories, "category") | dict.fromkeys(numbers, "number")
    assert model.auxiliary_kinds_ == kinds
    found = model.predict_auxiliary(X)
    assert (set(found["few"]), set(found["constant"])) == ({0, 100, 200}, {"x"})
    assert r2_score(numbers["ages"], found["ages"]) > 0.5


SIDES, NOISE = np.arange(48) % 2, np.random.default_rng(0).random((48, 8, 8))
LIT = NOISE / 4 + 0.75 * ((np.arange(8) < 4) == SIDES[:, None, None])
WORDS = [f"{'ab'[side]} + x{row % 3}" for row, side in enumerate(SIDES)]


@pytest.mark.parametrize(
    ("network", "samples", "options"),
    [
        ("cnn", LIT, {"augment": Augmentation(flip=True)}),
        (nn.Flatten(), LIT, {}),
        (nn.Sequential(nn.Flatten(), nn.Linear(64, 8)), LIT, {"mirror": True}),
        ("linear", LIT, {"early_stopping": True, "refit": True}),
        ("signal", LIT, {}),
        *[(network, WORDS, {}) for network in ("text", "sequence", "tree")],
    ],
)
def test_every_network_answers_even_what_a_flip_changes(network, samples, options):
    model = quick(network, **options).fit(samples, np.arange(48) % 3, auxiliary={0: SIDES})
    assert_array_equal(model.predict_auxiliary(samples)[0], SIDES)


def test_cross_validation_splits_a_frame_with_the_rows():
    known = {"age": 3 * X[:, 2]}
    with config_context(enable_metadata_routing=True):
        network = quick("linear").set_fit_request(auxiliary=True)
        pipeline = make_pipeline(network, KNeighborsClassifier())
        run = partial(cross_validate, pipeline, X, Y, cv=2, error_score="raise")
        folds = run(params={"auxiliary": pd.DataFrame(known)}, return_estimator=True)
        with pytest.raises(ValueError, match=r"pandas\.DataFrame\(auxiliary\)"):
            run(params={"auxiliary": known})
    for fitted in folds["estimator"]:
        assert_allclose(fitted[0].predict_auxiliary(NEW)["age"], 3 * NEW[:, 2], atol=0.01)


@pytest.mark.parametrize(
    ("auxiliary", "kinds", "message"),
    [
        (Y, None, "must be a dict or a frame"),
        ({"a": [None] * 300}, None, "'a': Every value is missing"),
        ({"a": np.where(Y, 0.5, np.inf)}, None, "'a': It holds infinity"),
        ({"a": Y.astype("datetime64[D]")}, None, "'a': Times"),
        ({"a": ["x", 1] * 150}, None, "'a': .* mixes kinds"),
        ({"a": ["x"] * 300}, {"a": "number"}, "'a': could not convert"),
        ({"a": Y}, {"b": "number"}, "auxiliary_kinds must"),
    ],
)
def test_a_bad_target_is_named(auxiliary, kinds, message):
    with pytest.raises(ValueError, match=message):
        quick(auxiliary_kinds=kinds).fit(X, Y, auxiliary=auxiliary)


def test_heads_last_as_long_as_their_features(tmp_path):
    model = quick(checkpoint=tmp_path / "state").fit(X, Y, auxiliary={"a": X[:, 2]})
    expected = model.predict_auxiliary(NEW)["a"]
    with pytest.raises(ValueError, match="other data"):
        model.fit(X, Y, auxiliary={"a": X[:, 3]})
    assert_array_equal(model.predict_auxiliary(NEW)["a"], expected)
    resumed = model.fit(X, Y, auxiliary={"a": X[:, 2]})
    assert_array_equal(resumed.predict_auxiliary(NEW)["a"], expected)
    with pytest.raises(NotFittedError, match="no auxiliary targets"):
        model.partial_fit(X, Y).predict_auxiliary(NEW)
