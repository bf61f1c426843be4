import pickle
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from metriclearn import LMNN, CrossDomainSiamese, Gallery, Siamese
from metriclearn.distances import _segments
from tests.support import blobs, make_images, seeds, small_problem


@given(seeds, st.sampled_from(["f4", "f8"]), st.sampled_from([0, 1e4]), st.integers(1, 3))
def test_any_history_of_changes_matches_a_plain_list(seed, dtype, offset, n_jobs):
    rng, gallery = np.random.default_rng(seed), Gallery(None, threshold=1.2, n_jobs=n_jobs)
    rows, ids = np.empty((0, 3)), np.empty(0, int)
    with patch.object(_segments, "_SEGMENT_ENTRIES", 1):
        for size in rng.integers(5, 400, 4):
            new, names = (rng.integers(0, 9, (size, 3)) + offset), rng.integers(-2, 20, size)
            gallery.enroll(new.astype(dtype), names).remove(names[0])
            kept = np.r_[ids, names] != names[0]
            rows, ids = np.vstack([rows, new])[kept], np.r_[ids, names][kept]
    queries, claims = rng.integers(-1, 11, (30, 3)) + offset, rng.integers(-2, 22, 30)
    table = cdist(queries, rows)
    found, distances = gallery.search(queries, 7)
    assert len(gallery) == len(rows)
    assert_array_equal(found, ids[table.argsort(kind="stable")[:, :7]])
    assert_allclose(distances, np.sort(table)[:, :7])
    assert_array_equal(gallery.identify(queries), np.where(table.min(1) <= 1.2, found[:, 0], None))
    assert_array_equal(
        gallery.verify(queries, claims), ((table <= 1.2) & (claims[:, None] == ids)).any(1)
    )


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
    with pytest.warns(UserWarning, match="doubled"):
        gallery.enroll(X[4000:], y[4000:])


def test_queries_see_whole_changes_while_another_thread_enrols():
    gallery = Gallery(None).enroll(np.zeros((1, 2)), "first")

    def change():
        for step in range(1, 60):
            gallery.enroll(np.full((5, 2), step), step)
            if step % 3 == 0:
                gallery.remove(step - 1)

    def query(_):
        ids, distances = gallery.search([[0, 0]], 1000)
        assert ids.size % 5 == 1
        assert_allclose(distances[0, 1:], np.sqrt(2) * ids[0, 1:].astype(float))

    with ThreadPoolExecutor(4) as pool:
        writer = pool.submit(change)
        list(pool.map(query, range(150)))
        writer.result()


def test_queries_and_enrolled_samples_may_be_of_different_domains():
    words, numbers = ["one", "two", "three"], [[1.0], [2.0], [3.0]]
    model = CrossDomainSiamese(max_epochs=60, random_state=0).fit(words, numbers)
    gallery = Gallery(model).enroll(numbers, [1, 2, 3])
    with pytest.warns(UserWarning, match="name a stranger"):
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
    with pytest.warns(UserWarning, match="another range"):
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
        (lambda g: g.enroll([[1, 1, 1]], "b"), "2 numbers"),
        (lambda g: g.enroll([[1, 1e200]], "b"), "overflow"),
        (lambda g: g.remove(["a", "z"]), "'z' is not enrolled"),
        (lambda g: g.verify([[0, 0]], "a"), "calibrate"),
        (lambda g: g.calibrate([[0, 0]], "a"), "another id"),
        (lambda g: setattr(g, "threshold", np.nan), "threshold"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(call, message):
    gallery = Gallery(None).enroll([[0, 0]], "a")
    with pytest.raises(ValueError, match=message):
        call(gallery)
    assert (len(gallery), gallery.threshold) == (1, None)
