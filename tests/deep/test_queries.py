"""What a network reads, and how it compares a query with the input of its fit."""

import os
from decimal import Decimal
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from hypothesis import given, strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from sklearn import config_context
from torch import nn
from torch.utils.data import ConcatDataset

from metriclearn import CrossDomainSiamese, Gallery, Siamese, list_images, load, save
from metriclearn._images import decode
from metriclearn.deep._readers.images import ImageReader
from tests.support import blobs, make_images

pytestmark = pytest.mark.filterwarnings("error:The values of X")
SMALL = {"max_epochs": 1, "width": 8, "n_components": 8, "random_state": 0}
quick = partial(Siamese, **SMALL)
GREY, Y = make_images()
COLOUR = np.stack([GREY, GREY[::-1], 255 - GREY], axis=-1)
TABLE, CLASSES = blobs()
TEXTS, TOPICS = ["my card", "a card", "my pin", "a pin"], [0, 0, 1, 1]
TOKENS = [text.split() for text in TEXTS]


def flat_module():
    return nn.Sequential(nn.Flatten(), nn.Linear(GREY[0].size, 8))


@pytest.fixture(scope="module")
def people(tmp_path_factory):
    folder = tmp_path_factory.mktemp("people")
    for row, (image, label) in enumerate(zip(GREY, Y, strict=True)):
        (folder / f"person {label}").mkdir(exist_ok=True)
        Image.fromarray(image).save(folder / f"person {label}" / f"{row:02}.PNG")
    (folder / "person 0" / ".DS_Store").write_bytes(b"\0\0\0\1Bud1")
    return folder


def test_a_folder_of_folders_gives_images_and_labels(people):
    order = np.argsort(Y, kind="stable")
    expected = quick().fit_transform(GREY[order], Y[order])
    assert_allclose(quick().fit_transform(str(people)), expected, atol=1e-5)
    assert list_images(people)[1].tolist() == [f"person {label}" for label in Y[order]]
    with pytest.raises(ValueError, match=r"00\.PNG has no class"):
        quick().fit(people / "person 0")


def test_what_a_folder_leaves_out_is_named(tmp_path):
    (tmp_path / "notes.txt").touch()
    with pytest.warns(UserWarning, match=r"notes\.txt"), pytest.raises(ValueError, match="no imag"):
        list_images(tmp_path)


@pytest.mark.parametrize("place", [0, 1, 60])
@pytest.mark.parametrize("kind", [str, Path])
def test_a_stray_file_among_images_is_named(people, place, kind):
    paths = list(map(kind, list_images(people)[0]))
    paths.insert(place, kind(people / "person 0" / ".DS_Store"))
    with pytest.raises(ValueError, match=r"\.DS_Store"):
        quick().fit(paths, [*Y, 0])


@pytest.mark.parametrize("network", ["auto", "sequence"])
def test_text_stays_text_and_the_disk_is_not_looked_at(people, monkeypatch, network):
    monkeypatch.chdir(people / "person 0")
    model = quick(network).fit([*TEXTS, "00.PNG"], [*TOPICS, 0])
    towers = CrossDomainSiamese(network, **SMALL).fit(TEXTS, TEXTS)
    with monkeypatch.context() as patch:
        for name in ("isfile", "isdir"):
            patch.delattr(os.path, name)
        for fitted in (model, towers):
            for query in ("00.PNG", ".DS_Store", "absent.png"):
                assert_allclose(
                    fitted.transform([query])[0], fitted.transform([*TEXTS, query])[-1], atol=1e-6
                )
            with pytest.raises(ValueError, match="single sample"):
                fitted.transform(".")
    with pytest.raises(ValueError, match="fitted on strings, but X holds images"):
        model.transform([Path("00.PNG")])


def write_pgm(path, values, top):
    header = f"P5 {values.shape[1]} {values.shape[0]} {top}\n".encode()
    path.write_bytes(header + values.astype(">u2").tobytes())


@pytest.mark.parametrize(
    ("suffix", "top", "dtype"),
    [
        *[("pgm", top, None) for top in (4095, 65535)],
        *[("png", top, np.uint16) for top in (255, 4095, 65535)],
        *[("tiff", top, np.float32) for top in (1, 255, 0.5e6)],
        *[("tiff", top, np.int32) for top in (4095, 2**30)],
    ],
)
def test_high_depth_files_are_read_with_their_full_range(tmp_path, suffix, top, dtype):
    levels = np.linspace(0, 1, 1024).reshape(32, 32)
    path = tmp_path / f"ramp.{suffix}"
    if dtype:
        Image.fromarray((levels * top).astype(dtype)).save(path)
    else:
        write_pgm(path, levels * top, top)
    read = ImageReader.fit([path], (32, 32)).open([path]).take(np.arange(1))
    assert_allclose(read[0, 0], levels, atol=1.1 / max(255, min(top, 4095)))
    readers = [ImageReader.fit(fitted, (32, 32)).open([path]) for fitted in (GREY, GREY / 255)]
    reads = [partial(each.take, np.arange(1)) for each in readers]
    for read in [*reads, lambda: np.asarray(decode(path))[None, None, ..., 0] / 255]:
        if suffix == "pgm" or top in (1, 65535):  # the file or its type states the range
            assert_allclose(read()[0, 0], levels, atol=1.5 / 255)
        else:
            with pytest.raises(ValueError, match="pixel_range"):
                read()


@pytest.mark.parametrize("options", [{}, {"pixel_range": (0, 4095)}, {"pixel_range": (0, 255)}])
def test_one_hot_pixel_does_not_change_how_the_others_are_read(tmp_path, options):
    top = options.get("pixel_range", (0, 4095))[1]
    hot = (plain := (GREY[0] / 255 * top).astype(np.uint16)).copy()
    hot[0, 0] = 1.25 * top
    save(quick(**options).fit(list(map(Image.fromarray, GREY)), Y), tmp_path / "model")
    tower = load(tmp_path / "model")._towers[0]
    for values in (plain, hot):
        if options:
            read = tower.open([Image.fromarray(values)]).take(np.arange(1))
            assert_allclose(read[0, 0], values / top, atol=1e-6)
        else:
            with pytest.raises(ValueError, match="uint16 must run from 0 to 65535"):
                tower.open([Image.fromarray(values)]).take(np.arange(1))


def test_a_dark_high_depth_image_keeps_the_range_of_the_fit():
    bright, dark = (Image.fromarray(np.full((8, 8), v, np.uint16)) for v in (60_000, 240))
    read = ImageReader.fit([bright, dark], None).open([dark]).take(np.arange(1))
    assert_allclose(read, 0.004, rtol=1e-5)


@pytest.mark.parametrize("name", ["cnn", "vit"])
def test_a_released_model_reads_high_depth_files_as_it_did(name):
    model = load(Path(__file__).parents[1] / "fixtures" / "release_0_1" / f"{name}.mlearn")
    values = GREY[0].astype(np.uint16) * 16
    deep = [Image.fromarray(values), Image.fromarray(values.astype(np.int32))]
    cut = [Image.fromarray(v.astype(np.uint8)) for v in (values >> 8, values.clip(max=255))]
    assert_array_equal(model.transform(deep), model.transform(cut))


@pytest.mark.parametrize(
    ("network", "X"),
    [("auto", COLOUR), ("auto", COLOUR.transpose(0, 3, 1, 2)), ("auto", GREY), (None, GREY)],
)
def test_one_image_without_a_batch_axis_is_refused(network, X):
    gallery = Gallery(quick(network or flat_module()).fit(X, Y))
    for image in (X[0], torch.tensor(X[0])):
        with pytest.raises(ValueError, match=r"batch axis|in a list"):
            gallery.enroll(image, "me")
    assert len(gallery.enroll([X[0]], "me")) == 1


RANGES = {
    "unit": GREY / 255,
    "8 bits": GREY,
    "12 bits": GREY.astype(np.uint16) * 16,
    "signed": GREY / 127.5 - 1,
}


@pytest.mark.parametrize("network", ["cnn", None])
@pytest.mark.parametrize("fitted", RANGES)
def test_another_pixel_range_is_refused_also_after_loading(tmp_path, fitted, network):
    save(quick(network or flat_module()).fit(RANGES[fitted], Y), tmp_path / "model")
    model = load(tmp_path / "model", network=flat_module())
    for image in RANGES[fitted][:10]:
        model.transform([image])
    for other in RANGES.keys() - {fitted}:
        # A signed image may happen to be bright all over.
        expect = pytest.warns if (fitted, other) == ("signed", "unit") else pytest.raises
        with expect((ValueError, UserWarning)[expect is pytest.warns], match="another range"):
            model.transform(RANGES[other][:1])


def test_a_dark_or_bright_image_in_the_range_of_the_fit_is_not_refused():
    assert quick().fit(GREY // 16, Y).transform(GREY[:1]).shape == (1, 8)
    with pytest.warns(UserWarning, match="another range"):
        assert quick().fit(GREY, Y).transform(GREY[:1] // 32).shape == (1, 8)


def test_a_table_in_other_units_warns_and_one_outlier_does_not():
    model = quick().fit(pd.DataFrame(TABLE), CLASSES)
    model.transform(np.vstack([TABLE[:5], 1000 * TABLE[:1]]))
    with pytest.warns(UserWarning, match="other units"):
        model.transform(1000 * TABLE)


@pytest.mark.parametrize("fitted", range(4))
def test_another_kind_of_sample_is_refused(fitted):
    kinds = [TABLE[:4], GREY[:4], TEXTS, TOKENS]
    model = quick().fit(kinds.pop(fitted), TOPICS)
    for other in kinds:
        with pytest.raises(ValueError, match=r"fitted on|Cannot read the image|tokens"):
            model.transform(other)


def test_a_model_of_characters_refuses_words():
    model = quick("sequence").fit(TEXTS, TOPICS)
    assert_array_equal(model.transform(list(map(list, TEXTS))), model.transform(TEXTS))
    with pytest.raises(ValueError, match="fitted on strings"):
        model.transform(TOKENS)


def with_missing_cell(value):
    frame = pd.DataFrame(TABLE[:4]).astype(object)
    frame.iloc[1, 2] = value
    return frame


@pytest.mark.parametrize(
    ("X", "message"),
    [
        (np.ma.masked_equal(TABLE[:4], TABLE[1, 2]), "NaN|masked"),
        (np.ma.masked_equal(GREY[:4], GREY[1, 0, 0]), "mask"),
        (list(np.ma.masked_equal(GREY[:4], GREY[1, 0, 0])), "mask"),
        (with_missing_cell(pd.NA), "missing value"),
        ([None, *TEXTS[1:]], "row 0 is None"),
        (pd.Series([None, *TEXTS[1:]], dtype="string"), "row 0 is <NA>"),
        (pl.DataFrame({"text": [None, *TEXTS[1:]]}), "row 0 is None"),
    ],
)
def test_a_missing_value_is_named(X, message):
    with pytest.raises(ValueError, match=message):
        quick().fit(X, TOPICS)


def test_decimals_and_any_tensor_are_numbers():
    rows = np.array([[0, 1], [0.5, 1], [4, 2], [4.5, 3]])
    expected = quick().fit_transform(rows, TOPICS)
    for X in (
        pl.DataFrame({name: list(map(Decimal, rows[:, i])) for i, name in enumerate("ab")}),
        torch.tensor(rows, dtype=torch.bfloat16, requires_grad=True),
        list(torch.tensor(rows, requires_grad=True)),
    ):
        assert_allclose(quick().fit_transform(X, TOPICS), expected, atol=1e-6)
    model, stored = quick(loss="logistic").fit(rows, TOPICS), torch.eye(8, requires_grad=True)
    scores = model.score_embeddings(np.eye(8)[:1], np.eye(8))
    assert_array_equal(model.score_embeddings(stored[:1], stored.bfloat16()), scores)


def test_labels_of_two_types_are_not_merged():
    with pytest.raises(ValueError, match="mixes kinds"):
        quick().fit(ConcatDataset([list(zip(TEXTS, [1, "1", "c", "c"], strict=True))]))


@pytest.mark.parametrize("X", [TABLE[:4], GREY[:4], TEXTS, TOKENS])
@pytest.mark.parametrize("output", ["pandas", "polars"])
def test_frames_as_the_global_output_change_only_the_container(X, output):
    towers = CrossDomainSiamese(**SMALL)
    expected = quick().fit_transform(X, TOPICS), towers.fit(X, TEXTS).transform(TEXTS, "b")
    with config_context(transform_output=output):
        found = quick().fit_transform(X, TOPICS), towers.fit(X, TEXTS).transform(TEXTS, "b")
    assert all(type(frame).__module__.startswith(output) for frame in found)
    assert_array_equal(found, expected)


@pytest.fixture(scope="module")
def colour_model():
    return quick().fit(COLOUR, Y)


@given(st.lists(st.integers(0, 59), min_size=1, max_size=5), st.booleans())
def test_any_batch_of_the_fitted_kind_passes(colour_model, rows, as_list):
    found = colour_model.transform(list(COLOUR[rows]) if as_list else COLOUR[rows])
    assert_allclose(found, colour_model.transform(COLOUR)[rows], atol=1e-5)
