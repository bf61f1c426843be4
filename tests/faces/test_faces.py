"""FaceEncoder, on two public-domain portraits that matplotlib and scikit-image ship."""

import pickle
import shutil
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from matplotlib.cbook import get_sample_data
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image, ImageOps
from skimage.data import astronaut, lfw_subset
from sklearn.base import clone
from sklearn.datasets import load_sample_image

from metriclearn import FaceEncoder, Gallery, PairClassifier, load, save
from tests.support import ROOT, program_of

# Importing that package needs pkg_resources, so it is only located.
MODELS = Path(find_spec("face_recognition_models").origin).with_name("models")
HOPPER = Image.open(get_sample_data("grace_hopper.jpg", asfileobj=False)).reduce(3)
COLLINS = Image.fromarray(astronaut()[:256, 100:356]).resize((170, 170))
NOBODY = Image.fromarray(load_sample_image("china.jpg")).reduce(3)


def pasted(*photos, size=(400, 240)):
    canvas = Image.new("RGB", size, "grey")
    for place, photo in enumerate(photos):
        canvas.paste(photo, (20 + 190 * place, 30))
    return canvas


BOTH = pasted(HOPPER, COLLINS)


@pytest.fixture(scope="module")
def encoder():
    return FaceEncoder(MODELS, mirror=False).fit()


@pytest.fixture(scope="module")
def portraits(encoder):
    return encoder.transform([HOPPER, COLLINS])


def test_a_face_is_found_and_aligned_wherever_it_is(encoder, portraits):
    (box,) = encoder.detect([HOPPER])[0]
    tight = HOPPER.crop(tuple(box)).resize((64, 64)).convert("L")
    views = [pasted(HOPPER), HOPPER.rotate(15, Image.Resampling.BICUBIC), tight]
    to_hopper, to_collins = np.linalg.norm(encoder.transform(views) - portraits[:, None], axis=2)
    assert to_hopper.max() < 0.45
    assert to_collins.min() > 0.6
    assert_allclose(encoder.detect([pasted(HOPPER)])[0], [box + np.array([20, 30] * 2)], atol=12)


def test_the_mirror_image_brings_a_flipped_photo_closer(encoder, portraits):
    flipped = [ImageOps.mirror(HOPPER)]
    (averaged,) = clone(encoder).set_params(mirror=True).paired_distances([HOPPER], flipped)
    assert averaged < 0.8 * np.linalg.norm(encoder.transform(flipped) - portraits[0])


def test_every_container_gives_the_same_embedding(encoder, portraits, tmp_path):
    exif, pixels = Image.Exif(), np.asarray(HOPPER)
    exif[0x0112] = 6
    HOPPER.rotate(90, expand=True).save(path := tmp_path / "sideways.png", exif=exif)
    for X in (
        tmp_path,
        pd.Series([str(path)], [7]),
        pixels.transpose(2, 0, 1)[None],
        [pixels / 255],
    ):
        assert_array_equal(encoder.transform(X), portraits[:1])
    assert encoder.transform([]).shape == (0, 128)


def test_no_face_and_several_faces_are_never_a_guess(encoder, portraits, tmp_path):
    BOTH.save(path := tmp_path / "both.png")
    noise = np.random.default_rng(0).integers(0, 256, (64, 64), np.uint8)
    photos = [NOBODY, path, COLLINS, noise, np.zeros((5, 5))]
    with pytest.warns(
        UserWarning, match=r"photo 0 has no face, photo 1 \(.*both.png\) has 2 faces"
    ):
        embeddings = encoder.transform(photos)
    assert np.isnan(np.delete(embeddings, 2, axis=0)).all()
    assert_array_equal(embeddings[2], portraits[1])
    assert list(map(len, encoder.detect(photos))) == [0, 2, 1, 0, 0]
    with pytest.raises(ValueError, match="photo 0 has 2 faces"):
        clone(encoder).set_params(on_failure="raise").transform([BOTH])


def test_the_options_set_which_faces_count(encoder):
    group = pasted(COLLINS, HOPPER.resize((340, 400)), size=(600, 440))
    left, right = encoder.detect([group])[0]
    assert left[2] < 210 < right[0]
    (box,) = clone(encoder).set_params(min_face_size=130).detect([group])[0]
    assert box[0] > 210
    crop = HOPPER.crop((68, 54, 108, 94)).resize((64, 64))
    assert len(encoder.detect([crop])[0]) == 1
    assert len(clone(encoder).set_params(close_ups=False).detect([crop])[0]) == 0


@pytest.mark.filterwarnings("ignore:.*one face")
def test_a_photo_without_one_face_is_infinitely_far_from_any(encoder, portraits):
    apart, blank = np.linalg.norm(portraits[0] - portraits[1]), np.zeros((9, 9))
    paired = encoder.paired_distances([HOPPER, blank], [COLLINS, blank])
    assert_allclose(paired, [apart, np.inf], rtol=1e-5)
    assert_array_equal(encoder.pairwise_distances([HOPPER, blank]), [[0, np.inf], [np.inf] * 2])


@pytest.mark.filterwarnings("ignore:.*one face")
def test_a_gallery_and_a_classifier_match_a_faceless_photo_with_nobody(encoder, tmp_path):
    store = f"sqlite:///{tmp_path}/door.db"
    Gallery(encoder, store=store).enroll([HOPPER], "Hopper").close()
    with pytest.raises(ValueError, match="again"):
        Gallery(clone(encoder).set_params(mirror=True), store=store)
    door = Gallery(clone(encoder).set_params(min_face_size=50), threshold=0.5, store=store)
    again = ImageOps.mirror(HOPPER)
    assert door.identify([again, COLLINS, NOBODY, BOTH]).tolist() == ["Hopper", None, None, None]
    with pytest.raises(ValueError, match="exactly one face"):
        door.enroll([NOBODY], "wall")
    assert len(door) == 1
    pairs = [(HOPPER, again), (HOPPER, COLLINS)]
    verifier = PairClassifier(encoder).fit(pairs, [True, False])
    assert verifier.predict([pairs[0], (NOBODY, NOBODY)]).tolist() == [True, False]


def test_a_saved_encoder_needs_no_folder(portraits, tmp_path):
    folder = shutil.copytree(MODELS, tmp_path / "models", ignore=shutil.ignore_patterns("*68*"))
    door = Gallery(FaceEncoder(folder, mirror=False), threshold=0.5).enroll([HOPPER], "Hopper")
    save(door, tmp_path / "door")
    shutil.rmtree(folder)
    loaded = load(tmp_path / "door")
    assert loaded.identify([HOPPER]).tolist() == ["Hopper"]
    assert_array_equal(
        pickle.loads(pickle.dumps(clone(loaded.model))).transform([HOPPER]), portraits[:1]
    )
    with pytest.raises(FileNotFoundError, match="lacks shape_predictor_5_face_landmarks"):
        loaded.model.set_params(model_folder=tmp_path).fit()


def test_a_damaged_model_file_is_named(tmp_path):
    for path in MODELS.iterdir():
        (tmp_path / path.name).write_bytes(b"BZh9")
    with pytest.raises(ValueError, match=r"landmarks\.dat is damaged"):
        FaceEncoder(tmp_path).fit()


@pytest.mark.parametrize(
    ("options", "X", "message"),
    [
        ({}, HOPPER, "single photo"),
        ({}, np.asarray(HOPPER), r"\[photo\]"),
        ({}, np.asarray(HOPPER.convert("L")), r"\[photo\]"),
        ({}, [None], "no photo"),
        ({}, ["absent.jpg"], r"absent\.jpg"),
        ({}, [np.full((9, 9), np.nan)], "NaN"),
        ({"min_face_size": 1}, [], "min_face_size"),
        ({"min_face_size": 20}, [Image.new("L", (4000, 3000))], "min_face_size to 28"),
        ({"on_failure": "ignore"}, [], "on_failure"),
    ],
)
def test_bad_input_is_named(encoder, options, X, message):
    with pytest.raises(ValueError, match=message):
        clone(encoder).set_params(**options).transform(X)


@pytest.mark.filterwarnings("ignore::UserWarning")  # the page shows a photo with no face
def test_the_manuals_door_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("models").symlink_to(MODELS)
    stranger = Image.fromarray((255 * lfw_subset()[0]).astype(np.uint8)).resize((100, 100))
    photos = {"ada": HOPPER, "stranger": pasted(stranger, size=(150, 150)), "wall": NOBODY}
    photos |= {"group": BOTH, "volunteers/cy/0": photos["stranger"]}
    for angle in (3, -3):
        photos |= {f"people/ada/{angle}": HOPPER.rotate(angle)}
        photos |= {f"people/ben/{angle}": COLLINS.rotate(angle)}
    for name, photo in photos.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        photo.save(f"{name}.jpg")
    # One volunteer is too few for the page's rate.
    exec(program_of(ROOT / "docs" / "faces.md", "py").replace("=0.01", "=0.5"), {})
    assert "['ada' None None]\n[ True]\n" in capsys.readouterr().out
