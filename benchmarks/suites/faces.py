"""FaceEncoder on pairs of LFW crops, and as a door on photos in which it must find the face."""

import os
import warnings

import numpy as np
from PIL import Image
from scipy.spatial.distance import pdist

import metriclearn
from benchmarks.data import DataSets
from benchmarks.jobs import images, lfw
from benchmarks.report import table

CANVAS = (320, 240)
# dlib's authors chose 0.6 for single comparisons on LFW. A door makes one for each member.
THRESHOLDS = (0.6, 0.5, 0.47, 0.45)


def _embed(photos: list) -> np.ndarray:
    if not (folder := os.environ.get("FACE_MODELS")):
        raise SystemExit("Set FACE_MODELS to the model folder that docs/faces.md describes.")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*exactly one face")  # the tables count these
        return metriclearn.FaceEncoder(folder).transform(photos)


def _pixels(photos: list) -> np.ndarray:
    return np.array([np.ravel(photo) for photo in photos], np.float32)


def _match_rates(sides: list[np.ndarray], arrays: dict[str, np.ndarray]) -> str:
    """Compare every two of the crops, since 500 impostor pairs cannot show a small rate."""
    crops, places = np.unique(arrays["dev_test_pairs"].T, return_index=True)
    distances, same = pdist(np.vstack(sides)[places]), pdist(arrays["y"][crops, None]) == 0
    rows = [
        [
            limit,
            f"{np.mean(distances[same] <= limit):.1%}",
            f"{np.mean(distances[~same] <= limit):.3%}",
        ]
        for limit in THRESHOLDS
    ]
    return table(["Threshold", "Pairs of one person matched", "Pairs of two people matched"], rows)


def face_pairs(data: DataSets) -> str:
    job, rows = lfw(data), []
    faces, pixels = ([embed(side) for side in job.problem["asked"]] for embed in (_embed, _pixels))
    for name, sides in (("FaceEncoder", faces), ("Pixels", pixels)):
        n_missed = sum(np.isnan(side[:, 0]).sum() for side in sides)
        # A pair with a missed face has the distance NaN, and so counts as different.
        accuracy = job.score(*sides) / 100
        error = np.sqrt(accuracy * (1 - accuracy) / len(sides[0]))
        rows.append([name, f"{accuracy:.1%} ± {error:.1%}", f"{n_missed} of {2 * len(sides[0]):,}"])
    accuracies = table(["Embedding", "Accuracy", "Crops without one face found"], rows)
    return accuracies + "\n" + _match_rates(faces, data.arrays("lfw_crop"))


def _pasted(face: np.ndarray, generator: np.random.Generator) -> Image.Image:
    canvas = Image.new("L", CANVAS, int(generator.integers(60, 200)))
    corner = generator.integers(np.subtract(CANVAS, face.shape[::-1]))
    canvas.paste(Image.fromarray(face), tuple(corner))
    return canvas


def _door(embeddings: np.ndarray, y: np.ndarray, threshold: float | None, seed: int) -> list[float]:
    """Enrol half of the people by one photo each, and show the door all the other photos."""
    generator, is_found = np.random.default_rng(seed), ~np.isnan(embeddings[:, 0])
    is_member = np.isin(y, generator.permutation(np.unique(y))[: len(set(y)) // 2])
    shuffled = generator.permutation(np.flatnonzero(is_member & is_found))
    enrolled = shuffled[np.unique(y[shuffled], return_index=True)[1]]
    door = metriclearn.Gallery(None, threshold=threshold).enroll(embeddings[enrolled], y[enrolled])
    names = np.full(len(y), None)
    names[is_found] = door.identify(embeddings[is_found])
    probes = np.setdiff1d(np.flatnonzero(is_member), enrolled)
    return [
        np.mean(names[probes] == y[probes]),
        np.mean([n is not None for n in names[~is_member]]),
    ]


def face_door(data: DataSets) -> str:
    arrays, generator = data.arrays("orl_faces"), np.random.default_rng(0)
    photos = [_pasted(face, generator) for face in images(arrays)]
    faces, rows = _embed(photos), []
    settings = [("FaceEncoder", faces, threshold) for threshold in THRESHOLDS]
    for name, embeddings, threshold in [*settings, ("Pixels", _pixels(photos)[:, ::7], np.inf)]:
        draws = [_door(embeddings, arrays["y"], threshold, seed) for seed in range(100)]
        shares = (
            f"{m:.1%} ± {s:.1%}" for m, s in zip(np.mean(draws, 0), np.std(draws, 0), strict=True)
        )
        n_missed = np.isnan(embeddings[:, 0]).sum()
        rows.append([name, "none" if threshold == np.inf else threshold, *shares, n_missed])
    header = ["Embedding", "Threshold", "Members found", "Strangers admitted", "Faces missed"]
    return table(header, rows)
