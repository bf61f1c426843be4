"""Images, text, sequences and pretrained models."""

import tracemalloc
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings, strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from scipy import sparse
from torch.utils.data import TensorDataset

from metriclearn import Pretrained, Siamese, load, save
from metriclearn.deep import Augmentation
from metriclearn.metrics import precision_at_1
from tests.support import blobs, make_images

quick = partial(Siamese, max_epochs=2, width=16, random_state=0)
IMAGES, Y = make_images()
TEXTS = [f"{a} {b} {c}" for a in ("my", "a") for b in ("card", "pin") for c in ("broke", "is lost")]
TOPICS = [0, 0, 1, 1] * 2


def test_the_cnn_learns():
    model, (unseen, y) = quick(max_epochs=50).fit(IMAGES, Y), make_images(seed=1)
    assert precision_at_1(model.transform(unseen), y) > 0.9


def test_every_container_of_images_gives_the_same_model(tmp_path):
    paths = [tmp_path / f"{row}.png" for row in range(len(IMAGES))]
    for path, image in zip(paths, IMAGES, strict=True):
        Image.fromarray(image).save(path)
    np.save(tmp_path / "all.npy", IMAGES)
    dataset = TensorDataset(torch.tensor(IMAGES[:, None]), torch.tensor(Y))
    expected = quick().fit_transform(IMAGES, Y)
    for X in (
        np.load(tmp_path / "all.npy", mmap_mode="r"),
        IMAGES.astype(float),
        IMAGES[..., None],
        torch.tensor(IMAGES[:, None]),
        list(IMAGES),
        list(map(Image.fromarray, IMAGES)),
        paths,
        pd.Series(map(str, paths), index=np.arange(60) + 5),
    ):
        assert_allclose(quick().fit_transform(X, Y), expected, atol=1e-4)
    assert_allclose(quick().fit(dataset).transform(dataset), expected, atol=1e-4)
    assert_allclose(quick(cache_size=0.02).fit_transform(paths, Y), expected, atol=1e-4)
    on_floats = quick().fit(IMAGES / 255, Y)
    assert_allclose(on_floats.transform(paths), on_floats.transform(IMAGES / 255), atol=1e-4)


def test_a_memmap_is_read_a_batch_at_a_time(tmp_path):
    huge = np.lib.format.open_memmap(tmp_path / "huge.npy", "w+", np.uint8, (500_000, 32, 32))
    huge[:60], _ = make_images(side=32)
    tracemalloc.start()
    quick().fit_pairs(huge, [[0, 6], [1, 7], [0, 1], [2, 99_999]], [1, 1, 0, 0])
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < huge.nbytes / 10


def test_images_are_read_as_they_look(tmp_path):
    model = quick().fit(np.stack([IMAGES, IMAGES[::-1], IMAGES], axis=-1), Y)
    pixels = np.where(IMAGES[0] > 150, 255, IMAGES[0]).astype(np.uint8)
    grey, exif = Image.fromarray(pixels), Image.Exif()
    exif[0x0112] = 6
    grey.rotate(90).save(tmp_path / "turned.png", exif=exif)
    hidden = np.dstack([np.where(pixels == 255, 0, pixels)] * 3 + [255 * (pixels < 255)])
    variants = [
        grey.convert("RGB"),
        grey.convert("P"),
        Image.fromarray(hidden.astype(np.uint8)),
        Image.fromarray(pixels.astype(np.uint16) * 257),
        tmp_path / "turned.png",
    ]
    assert model.pairwise_distances([grey], variants).max() < 1e-4
    resized, other = model.pairwise_distances([grey], [grey.resize((50, 37)), IMAGES[1]])[0]
    assert resized < other


@pytest.mark.parametrize("content", [None, b"not an image"])
def test_an_unreadable_file_is_named(tmp_path, content):
    if content:
        (tmp_path / "broken.png").write_bytes(content)
    with pytest.raises(ValueError, match=r"broken\.png"):
        quick().fit([*IMAGES[:-1], tmp_path / "broken.png"], Y)


def test_nan_in_an_image_is_named():
    X = IMAGES.astype(float)
    X[7, 3, 3] = np.nan
    with pytest.raises(ValueError, match="Row 7"):
        quick().fit(X, Y)


def test_augmentation_does_only_what_it_is_asked():
    batch = torch.rand(40, 3, 8, 12)
    still = {"shift": 0, "rotation": 0, "scale": 0, "shear": 0, "lighting": 0}
    torch.testing.assert_close(Augmentation(**still)(batch), batch)
    changed = Augmentation(**still, flip=True)(batch)
    kept, mirrored = ((changed - b).abs().amax((1, 2, 3)) < 1e-5 for b in (batch, batch.flip(-1)))
    assert (kept != mirrored).all()
    assert 5 < mirrored.sum() < 35


def test_images_are_mirrored_only_if_classes_survive_it():
    symmetric = np.concatenate([IMAGES, make_images(seed=1)[0][:, :, ::-1]], axis=2)
    assert quick(max_epochs=25).fit(symmetric, Y).network_.mirror
    assert not quick(max_epochs=25).fit(IMAGES, Y).network_.mirror


def test_tables_may_be_sparse_and_modules_may_take_tokens():
    X, y = blobs()
    assert_allclose(
        quick().fit_transform(sparse.csc_array(X), y), quick().fit_transform(X, y), atol=1e-5
    )
    tokens = y[:, None] + np.array([0, 3])
    embeddings = quick(torch.nn.Embedding(6, 4)).fit_transform(tokens, y)
    assert precision_at_1(embeddings, y) == 1


@pytest.fixture(scope="module", params=["text", "sequence"])
def string_model(request):
    return quick(request.param).fit(TEXTS, TOPICS)


@settings(max_examples=10)
@given(st.lists(st.text(), min_size=1, max_size=4))
def test_any_string_has_a_finite_embedding_whatever_its_batch(string_model, strings):
    alone = np.vstack([string_model.transform([string]) for string in strings])
    assert_allclose(np.linalg.norm(alone, axis=1), 1, rtol=1e-4)
    assert_allclose(string_model.transform([*strings, "pin " * 30])[:-1], alone, atol=1e-5)


def test_text_is_matched_through_misspellings():
    model = Siamese(random_state=0, max_epochs=40).fit(pd.DataFrame({"text": TEXTS}), TOPICS)
    nearest = model.pairwise_distances(["my cards", "a pinn"], TEXTS).argmin(axis=1)
    assert np.take(TOPICS, nearest).tolist() == [0, 1]
    with pytest.raises(ValueError, match="row 1"):
        model.transform(["fine", None])
    with pytest.raises(ValueError, match="single sample"):
        model.transform("my card")


def test_sequences_are_told_apart_by_order_and_position():
    rng, y = np.random.default_rng(0), np.arange(300) % 3
    sequences = [list(rng.choice(["x", "y"], rng.integers(8, 13))) for _ in y]
    for sequence, label in zip(sequences, y, strict=True):
        place = 5 if label == 2 else 1
        sequence[place : place + 2] = ["not", "and"] if label else ["and", "not"]
    model = Siamese(max_epochs=25, random_state=0).fit(sequences[:200], y[:200])
    assert precision_at_1(model.transform(sequences[200:]), y[200:]) > 0.95


def tiny_model(folder, kind):
    import transformers

    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    if kind == "text":
        words = [
            "[PAD]",
            "[UNK]",
            "[CLS]",
            "[SEP]",
            "[MASK]",
            *sorted(set(" ".join(TEXTS).split())),
        ]
        transformers.BertTokenizer({word: i for i, word in enumerate(words)}).save_pretrained(
            folder
        )
        config = transformers.BertConfig(vocab_size=len(words), intermediate_size=16, **sizes)
    else:
        settings = '{"image_processor_type": "ViTImageProcessor", "size": 16}'
        (folder / "preprocessor_config.json").write_text(settings)
        config = transformers.ViTConfig(image_size=16, patch_size=8, intermediate_size=16, **sizes)
    model = transformers.AutoModel.from_config(config)
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize("kind", ["text", "images"])
@pytest.mark.parametrize("freeze", [True, False])
def test_a_pretrained_model_is_frozen_or_tuned_and_is_saved_whole(tmp_path, kind, freeze):
    (folder := tmp_path / "model").mkdir()
    original = tiny_model(folder, kind)
    X, y = (TEXTS, TOPICS) if kind == "text" else (IMAGES, Y)
    model = quick(Pretrained(folder, freeze=freeze)).fit(X, y)
    assert torch.equal(next(model.network_.parameters()), next(original.parameters())) == freeze
    save(model, tmp_path / "saved")
    folder.rename(tmp_path / "gone")
    assert_array_equal(load(tmp_path / "saved").transform(X), model.transform(X))
