import pickle
from functools import partial

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from numpy.testing import assert_array_equal
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from metriclearn import (
    LMNN,
    MMC,
    RCA,
    CrossDomainSiamese,
    Gallery,
    PairClassifier,
    Siamese,
    load,
    save,
)
from metriclearn.constraints import pairs_from_labels
from tests.support import blobs, make_images, small_problem


def test_a_pipeline_recognises_from_one_example_and_no_sample_is_kept():
    (X, y), (new, new_y) = blobs(), blobs(1)
    model = (
        make_pipeline(StandardScaler(), LMNN(n_components=2))
        .set_output(transform="pandas")
        .fit(X, y)
    )
    gallery = Gallery(model, threshold=np.inf).enroll(new[:3], ["a", "b", "c"])
    assert np.mean(gallery.identify(new) == np.array(["a", "b", "c"])[new_y]) > 0.85
    assert new[0].tobytes() not in pickle.dumps(gallery)
    assert pickle.loads(pickle.dumps(gallery)).identities == ["a", "b", "c"]


def test_calibration_holds_for_a_search_of_the_whole_gallery():
    X, y = small_problem(0, n_rows=6000, n_features=8, n_classes=3000, apart=3)
    gallery = Gallery(None).enroll(X[:1000], y[:1000])
    for probes in (slice(1000, 2000), slice(3000, 4000)):  # strangers, and then members
        gallery.calibrate(X[probes], y[probes], false_accept_rate=0.1)
        admitted = [name is not None for name in gallery.identify(X[2000:3000])]
        assert np.mean(admitted) == pytest.approx(0.1, abs=0.035)
    assert gallery.verify(X[2000:3000], y[:1000]).mean() < 0.01


@pytest.mark.parametrize(("n_each", "n_added"), [(1, 50), (1, 400), (8, 400)])
def test_the_rate_holds_as_the_gallery_grows(n_each, n_added):
    """At first there are 50 people with ``n_each`` samples, and each newcomer has one."""
    rng, rates = np.random.default_rng(0), []
    for _ in range(30):
        first, added, volunteers, strangers = np.split(
            rng.normal(size=(1750 + n_added, 5)), np.cumsum([50, n_added, 700])
        )
        gallery = Gallery(None).enroll(first.repeat(n_each, 0), np.arange(50).repeat(n_each))
        gallery.calibrate(volunteers, false_accept_rate=0.05).enroll(added, range(-n_added, 0))
        rates.append(np.mean(gallery.identify(strangers) != np.array(None)))
    assert 0.015 < np.mean(rates) <= 0.05


def test_a_gallery_that_outgrows_its_calibration_refuses_wherever_it_goes(new_url, tmp_path):
    X = np.random.default_rng(0).normal(size=(140, 3))
    gallery = Gallery(None, store=new_url()).enroll(X[:10], range(10))
    first = gallery.calibrate(X[41:], false_accept_rate=0.03).threshold
    assert gallery.enroll(X[10:29], range(10, 29)).threshold < first
    with pytest.warns(UserWarning, match="outgrows"):
        gallery.enroll(X[29:41], range(29, 41))
    save(gallery, tmp_path / "file")
    assert X[41].tobytes() not in (tmp_path / "file").read_bytes()
    for moved in (load(tmp_path / "file"), gallery.copy(), pickle.loads(pickle.dumps(gallery))):
        for call in (moved.identify, partial(moved.verify, ids=0)):
            with pytest.raises(ValueError, match=r"grown too far from the 10 .* calibrate again"):
                call(X)
        assert moved.remove(range(5, 41)).threshold == first


@pytest.mark.parametrize("noise", [0, 1e-4])
def test_copies_of_a_sample_count_as_one_stranger(noise):
    rows = np.random.default_rng(0).normal(size=(500, 8))
    copies = np.repeat(rows[:20], 10, axis=0) + noise * rows[20:220]
    with pytest.raises(ValueError, match="cannot be assured from 20 people"):
        Gallery(None).enroll(rows[300:], range(200)).calibrate(copies)


def test_an_emptied_gallery_with_no_model_forgets_its_calibration():
    gallery = Gallery(None).enroll([[0]], "a").calibrate([[5]], false_accept_rate=0.5)
    assert gallery.remove("a").enroll([[0]], "b").threshold is None


def test_queries_and_enrolled_samples_may_be_of_different_domains():
    words, numbers = ["one", "two", "three"], [[1.0], [2.0], [3.0]]
    model = CrossDomainSiamese(max_epochs=60, random_state=0).fit(words, numbers)
    gallery = Gallery(model).enroll(numbers, [1, 2, 3])
    gallery.threshold = np.inf
    assert gallery.identify(words).tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    "form",
    [
        *(torch.tensor, np.array, pd.Series, pl.Series, iter),
        lambda ids: list(torch.tensor(ids)),
        lambda ids: pd.DataFrame({"id": ids}),
        lambda ids: pl.DataFrame({"id": ids}),
    ],
)
def test_ids_keep_their_values_in_any_container(form):
    identities = Gallery(None).enroll(np.eye(2), form([2**60 + 1, 3])).identities
    assert (identities, set(map(type, identities))) == ([2**60 + 1, 3], {int})


@pytest.mark.parametrize("nothing", [[], np.empty((0, 10)), pd.DataFrame()])
def test_no_samples_give_empty_results(nothing):
    gallery = Gallery(StandardScaler().fit(blobs()[0]), threshold=1).enroll(blobs()[0][:3], "a")
    assert len(gallery.enroll(nothing, [])) == 3
    assert gallery.identify(nothing).shape == gallery.verify(nothing, []).shape == (0,)
    assert [part.shape for part in gallery.search(nothing, 2)] == [(0, 2)] * 2


def test_queries_are_compared_with_what_the_model_was_fitted_on():
    grey, y = make_images()
    images = np.stack([grey, grey // 2, 255 - grey], axis=-1)
    model = Siamese(width=4, max_epochs=1, random_state=0).fit(images / 255, y)
    gallery = Gallery(model, threshold=np.inf).enroll(images[:6] / 255, y[:6])
    with pytest.raises(ValueError, match=r"batch|list"):
        gallery.enroll(images[0] / 255, "me")
    assert len(gallery) == 6
    with pytest.raises(ValueError, match="another range"):
        gallery.identify(images)


def test_an_empty_gallery_knows_nobody():
    gallery = Gallery(None, threshold=9).enroll([[0]], "a").remove("a")
    assert gallery.identify([[0]]).tolist() == [None]
    assert gallery.search([[0]])[1].shape == (1, 0)
    assert not gallery.verify([[0]], "a")[0]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda g: g.enroll([[1, 1], [2, 2]], ["b"]), "2 samples"),
        (lambda g: g.enroll([[1, 1]], [None]), "string or a number"),
        (lambda g: g.enroll([[1, 1], [2, 2]], b"ab"), "bytes"),
        (lambda g: g.enroll([[1, 1], [2, 2]], {"b", "c"}), "no order"),
        (lambda g: g.enroll([[1, 1], [2, 2]], pd.DataFrame(np.eye(2))), "one column"),
        (lambda g: g.enroll([[1, 1]], np.array([5], "datetime64[ns]")), "dates"),
        (lambda g: g.enroll([[1, 1]], [np.timedelta64(5, "ns")]), "dates"),
        (lambda g: g.enroll([[1, 1]], pd.Series([5], dtype="datetime64[ns]")), "dates"),
        (lambda g: g.enroll([[1, 1]], pd.Series([pd.NA], dtype="Int64")), "missing"),
        (lambda g: g.enroll([[1, 1]], np.ma.masked_equal([7], 7)), "missing"),
        (lambda g: g.enroll([], ["b"]), "0 samples"),
        (lambda g: g.enroll([[1, np.nan]], "b"), "NaN"),
        (lambda g: g.enroll(np.ma.masked_equal([[1, 7]], 7), "b"), "NaN"),
        (lambda g: g.enroll([[1, 1]], "b", [{}, {}]), "metadata for 2"),
        (lambda g: g.enroll([[1, 1]], "b", {"tags": ["x", "y"]}), "metadata column"),
        (lambda g: g.enroll([[1, 1]], "b", [{"tags": ["x"]}]), "nested"),
        (lambda g: g.enroll([[1, 1]], "b", {"at": np.datetime64(5, "ns")}), "dates"),
        (lambda g: g.enroll([[1, 1]], "b", {1: "x"}), "name must be a string"),
        (lambda g: g.enroll([[1, 1]], "b", "north"), "must be a dict"),
        (lambda g: g.search([[1, 1]], where="site = 'x'"), "must be a dict"),
        (lambda g: g.search([[1, 1]], where={"age": {"$gt": 3}}), "nested"),
        (lambda g: g.calibrate([]), "no sample"),
        (lambda g: g.verify([[0, 0]], "a"), "calibrate"),
        (lambda g: g.identify([[0, 0]]), "no threshold"),
        (lambda g: g.calibrate([[0, 0]], "a"), "another id"),
        (lambda g: setattr(g, "threshold", np.nan), "threshold"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(call, message):
    gallery = Gallery(None).enroll([[0, 0]], "a")
    with pytest.raises(ValueError, match=message):
        call(gallery)
    assert (len(gallery), gallery.threshold) == (1, None)


class Faces(TransformerMixin, BaseEstimator):
    """A stand-in for ``FaceEncoder``, which finds no face where the first column is 99."""

    _may_abstain = True

    def fit(self, X, y=None):
        return self

    def transform(self, X):
        return np.where(np.asarray(X)[:, :1] == 99, np.nan, X)


@pytest.mark.parametrize("steps", [[Faces()], [Faces(), RCA().fit(*blobs())]])
def test_a_sample_with_no_embedding_is_never_enrolled_or_admitted(steps):
    X, blank = blobs()[0], np.full((1, 10), 99.0)
    gallery, mixed = Gallery(make_pipeline(*steps), threshold=np.inf), np.vstack([blank, X[:1]])
    with pytest.raises(ValueError, match=r"no embedding .* \[0\]"):
        gallery.enroll(mixed, "a")
    assert len(gallery.enroll(X[:2], ["a", "b"])) == 2
    assert gallery.identify(mixed).tolist() == [None, "a"]
    assert gallery.verify(mixed, "a").tolist() == [False, True]
    assert (gallery.identify(blank)[0], gallery.verify(blank, "a")[0]) == (None, False)
    ids, distances = gallery.search(mixed, 2, distinct=True)
    assert (ids.tolist(), distances[0].tolist()) == ([[None, None], ["a", "b"]], [np.inf] * 2)
    expected = gallery.calibrate(X[2:]).threshold
    with pytest.warns(UserWarning, match="500 of the 648 samples"):
        assert gallery.calibrate(np.vstack([*[blank] * 500, X[2:]])).threshold == expected


def test_a_pair_with_no_embedding_is_left_out_of_a_fit_and_is_different():
    X, y = blobs()
    X[::10, 0] = 99
    pairs, same = pairs_from_labels(y, 300, random_state=0)
    with pytest.warns(UserWarning, match="left out"):
        model = PairClassifier(make_pipeline(Faces(), MMC())).fit(X[pairs], same)
    is_blank = (pairs % 10 == 0).any(axis=1)
    assert model.score(X[pairs[~is_blank]], same[~is_blank]) > 0.8
    assert not model.predict(X[pairs])[is_blank].any()
    assert_array_equal(model.predict_proba(X[[[0, 0], [0, 1]]]), [[1, 0], [1, 0]])
