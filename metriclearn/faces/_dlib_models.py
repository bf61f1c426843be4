"""This module runs dlib's face detector, landmark model and embedding network."""

import tempfile
import threading
from hashlib import sha256
from os import PathLike
from pathlib import Path
from typing import Any, Self

import dlib
import numpy as np
from PIL import Image

from metriclearn._typing import Array

LANDMARKS_FILE = "shape_predictor_5_face_landmarks.dat"
NETWORK_FILE = "dlib_face_recognition_resnet_model_v1.dat"
# The side of the smallest face that the detector finds, and of the network's input, in pixels.
WINDOW, ALIGNED_SIDE = 80, 150
# A crop that cuts off the hair and chin scores lower than the detector's usual threshold of 0.
# A close-up also offers far fewer windows in which to be wrong, so it can afford this one.
CLOSE_UP_THRESHOLD = -0.5
CLOSE_UP_ASPECT = 1.25
# The most pixels in a photo once it is enlarged to find small faces.
MAX_SEARCHED_PIXELS = 100_000_000


def _resized(photo: Image.Image, scale: float, margin: int) -> Array:
    """Return the pixels at another scale, with the edges repeated for a margin."""
    width, height = (max(1, round(scale * side)) for side in photo.size)
    pixels = np.asarray(photo.resize((width, height), Image.Resampling.BICUBIC))
    return np.pad(pixels, [(margin, margin), (margin, margin), (0, 0)], "edge")


class DlibModels:
    """These are the three loaded models, with the bytes of their files for saving."""

    def __init__(self, files: dict[str, Array]) -> None:
        self.files = {name: files[name] for name in (LANDMARKS_FILE, NETWORK_FILE)}
        self.checksums = {name: sha256(data.data).hexdigest() for name, data in self.files.items()}
        self._detector = dlib.get_frontal_face_detector()
        self._landmarks = self._load(dlib.shape_predictor, LANDMARKS_FILE)
        self._network = self._load(dlib.face_recognition_model_v1, NETWORK_FILE)
        self._lock = threading.Lock()  # the detector and the network keep their work in themselves

    def _load(self, kind: Any, name: str) -> Any:
        with tempfile.TemporaryDirectory() as folder:  # dlib reads only from a path
            self.files[name].tofile(path := Path(folder, name))
            try:
                return kind(str(path))
            except RuntimeError as error:
                raise ValueError(f"{name} is damaged or not yet unpacked: {error}") from error

    @classmethod
    def from_folder(cls, folder: str | PathLike) -> Self:
        paths = [Path(folder, name) for name in (LANDMARKS_FILE, NETWORK_FILE)]
        if missing := [path.name for path in paths if not path.is_file()]:
            raise FileNotFoundError(
                f"model_folder={str(folder)!r} lacks {' and '.join(missing)}. Get the .bz2 files "
                "from https://github.com/davisking/dlib-models, and unpack them there."
            )
        return cls({path.name: np.fromfile(path, np.uint8) for path in paths})

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.files,)

    def _search(self, photo: Image.Image, scale: float, threshold: float) -> Array:
        margin = WINDOW // 8
        with self._lock:
            found = self._detector.run(_resized(photo, scale, margin), 0, threshold)[0]
        boxes = [(box.left(), box.top(), box.right() + 1, box.bottom() + 1) for box in found]
        return (np.reshape(boxes, (-1, 4)) - margin) / scale

    def find(self, photo: Image.Image, min_face_size: float, close_ups: bool) -> Array:
        """Return the left, top, right and bottom of each face."""
        if min_face_size < (least := WINDOW * np.sqrt(np.prod(photo.size) / MAX_SEARCHED_PIXELS)):
            raise ValueError(
                f"A photo of {photo.width} × {photo.height} pixels is too large to search for "
                f"faces of {min_face_size:g} pixels. Raise min_face_size to {np.ceil(least):g}."
            )
        boxes = self._search(photo, WINDOW / min_face_size, 0.0)
        short, long = sorted(photo.size)
        if close_ups and not len(boxes) and max(min_face_size, long / CLOSE_UP_ASPECT) <= short:
            return self._search(photo, WINDOW / short, CLOSE_UP_THRESHOLD)
        return boxes

    def embed(self, photo: Image.Image, box: Array, mirror: bool) -> Array:
        """Level the face in a box by its eyes and nose, and run the network on it."""
        side = box[2] - box[0]
        around = (box + side * np.array([-1, -1, 1, 1])).round().clip(0, photo.size * 2)
        scale, margin = ALIGNED_SIDE / side, ALIGNED_SIDE // 2
        pixels = _resized(photo.crop(tuple(around)), scale, margin)
        corners = (box - np.tile(around[:2], 2)) * scale + margin
        landmarks = self._landmarks(pixels, dlib.rectangle(*map(round, corners)))
        aligned = dlib.get_face_chip(pixels, landmarks, ALIGNED_SIDE)
        views = [aligned, aligned[:, ::-1].copy()] if mirror else [aligned]
        with self._lock:
            return np.mean([self._network.compute_face_descriptor(view) for view in views], axis=0)
