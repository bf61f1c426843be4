"""This module holds the transformer from photos to embeddings of their faces."""

import os
import warnings
from dataclasses import KW_ONLY
from typing import Any, Self

import numpy as np
from PIL import Image
from sklearn.utils import Tags

from metriclearn import distances
from metriclearn._images import (
    channels_first,
    decode,
    is_file_or_pil,
    list_images,
    to_8_bits,
    white_of_type,
)
from metriclearn._typing import Array, SamplesLike
from metriclearn._validation import check_flag, check_number, check_option, unwrap
from metriclearn.base import MetricLearner, estimator_parameters
from metriclearn.faces._dlib_models import DlibModels


def _as_photos(X: SamplesLike) -> Any:
    if isinstance(X, str | os.PathLike) and os.path.isdir(X):
        return list_images(X)[0]
    if is_file_or_pil(X):
        raise ValueError("X is a single photo, and not a folder. Pass a list, even of only one.")
    X = unwrap(X)
    if hasattr(X, "columns") and X.shape[1] == 1:
        return np.asarray(X)[:, 0]
    return X if isinstance(X, np.ndarray) else list(X)


def _decode_photo(sample: Any, row: int) -> Image.Image:
    if is_file_or_pil(sample):
        return decode(sample)
    if np.ndim(sample) < 2 or (np.ndim(sample) == 2 and np.shape(sample)[1] <= 4):
        raise ValueError(
            f"Sample {row} of X is no photo: its shape is {np.shape(sample)}. Pass one photo as "
            "[photo], and reshape flat rows to (n_photos, height, width)."
        )
    values = channels_first(np.asarray(sample)[None])[0]
    if len(values) > 4 or not np.isfinite(values).all():
        raise ValueError(f"Photo {row} must have at most 4 channels, and no NaN, infinity or mask.")
    return decode(to_8_bits(values, 0, white_of_type(values, f"photo {row}")))


@estimator_parameters
class FaceEncoder(MetricLearner):
    """A face encoder finds the face in each photo, aligns it, and embeds it in 128 numbers.

    It runs dlib's pretrained models, so it needs no fit, but it needs the extra ``faces``. A photo
    with no face or with several gets a row of NaN, which a :class:`~metriclearn.Gallery` or a
    :class:`~metriclearn.PairClassifier` matches with nobody, and its distance to any photo is
    infinite. See :doc:`/faces`.

    Parameters
    ----------
    model_folder : str or path
        A folder with ``shape_predictor_5_face_landmarks.dat`` and
        ``dlib_face_recognition_resnet_model_v1.dat``. They are read on first use. A saved encoder
        holds them, and needs no folder.
    min_face_size : float, optional
        The width in pixels, at least 20, down to which faces are looked for. The default is 40,
        or a fortieth of a photo's longer side if that is more. Raising it saves time, and ignores
        people in the background.
    close_ups : bool, default=True
        Whether a nearly square photo in which no face is found is searched again, less strictly,
        for one that fills it. Tight crops need this.
    mirror : bool, default=True
        Whether the embedding is the mean over the face and its mirror image. That makes fewer
        errors, and runs the network twice.
    on_failure : {"warn", "raise"}, default="warn"
        Whether a photo with no face or with several gives a warning and a row of NaN, or a
        ValueError. Both name the photo.

    Attributes
    ----------
    checksums_ : dict of str
        The SHA-256 of each model file, once they are read. A stored gallery accepts any encoder
        with the same files and the same ``mirror``.

    References
    ----------
    King (2009). Dlib-ml: A Machine Learning Toolkit. JMLR.

    Dalal and Triggs (2005). Histograms of Oriented Gradients for Human Detection. CVPR.

    Kazemi and Sullivan (2014). One Millisecond Face Alignment with an Ensemble of Regression
    Trees. CVPR.

    Examples
    --------
    >>> from metriclearn import FaceEncoder, Gallery
    >>> door = Gallery(FaceEncoder("models"), threshold=0.47)
    >>> door.enroll(["me.jpg"], "me").identify(["me_again.jpg", "wall.jpg"])  # doctest: +SKIP
    array(['me', None], dtype=object)
    """

    _may_abstain = True
    _n_features_out = 128
    _stored = ("_loaded",)

    model_folder: str | os.PathLike
    _: KW_ONLY
    min_face_size: float | None = None
    close_ups: bool = True
    mirror: bool = True
    on_failure: str = "warn"

    def _models(self) -> DlibModels:
        """Check the parameters, and return the models of the current folder."""
        if self.min_face_size is not None:
            check_number("min_face_size", self.min_face_size, low=20, allow_low=True)
        check_flag("close_ups", self.close_ups)
        check_flag("mirror", self.mirror)
        check_option("on_failure", self.on_failure, ("warn", "raise"))
        if getattr(self, "_loaded", (None,))[0] != (folder := os.fspath(self.model_folder)):
            self._loaded = folder, DlibModels.from_folder(folder)
        return self._loaded[1]

    @property
    def checksums_(self) -> dict[str, str]:
        return dict(self._loaded[1].checksums)

    def _find(self, photo: Image.Image) -> Array:
        smallest = self.min_face_size or max(40, max(photo.size) / 40)
        boxes = self._loaded[1].find(photo, smallest, self.close_ups)
        return boxes[np.argsort(boxes[:, 0])]

    def fit(self, X: SamplesLike = None, y: Any = None) -> Self:
        """Load the models, which learn nothing.

        Parameters
        ----------
        X, y : None
            Ignored.

        Returns
        -------
        self
            The encoder.
        """
        self._models()
        return self

    def detect(self, X: SamplesLike) -> list[Array]:
        """Find all the faces in each photo.

        Parameters
        ----------
        X : photos
            As for :meth:`transform`.

        Returns
        -------
        list of ndarray of int, of shape (n_faces, 4)
            Each face's left, top, right and bottom, in pixels of the upright photo. The faces
            come from left to right, and a box may reach past the photo's edge.
        """
        self._models()
        photos = (_decode_photo(sample, row) for row, sample in enumerate(_as_photos(X)))
        return [self._find(photo).round().astype(int) for photo in photos]

    def transform(self, X: SamplesLike) -> Array:
        """Embed the one face in each photo.

        Parameters
        ----------
        X : photos
            A list of paths, PIL images or arrays, an array of photos, or a folder. Photos may
            have any size, and colour arrays are RGB.

        Returns
        -------
        ndarray of shape (n_photos, 128)
            The embeddings, in float32. A photo without exactly one face has a row of NaN.
        """
        return self._embed(X)

    def _embed(self, X: SamplesLike) -> Array:
        models, samples, failures = self._models(), _as_photos(X), []
        embeddings = np.full((len(samples), self._n_features_out), np.nan, np.float32)
        for row, sample in enumerate(samples):
            if len(boxes := self._find(photo := _decode_photo(sample, row))) == 1:
                embeddings[row] = models.embed(photo, boxes[0], self.mirror)
                continue
            name = f" ({sample})" if isinstance(sample, str | os.PathLike) else ""
            found = f"{len(boxes)} faces" if len(boxes) else "no face"
            failures.append(f"photo {row}{name} has {found}")
            if self.on_failure == "raise":
                raise ValueError(f"Each photo must show exactly one face, but {failures[0]}.")
        if failures:
            warnings.warn(
                f"{len(failures)} of {len(samples)} photos get a row of NaN for want of exactly "
                f"one face: {', '.join(failures[:5])}{' and others' * (len(failures) > 5)}.",
                stacklevel=4,
            )
        return embeddings

    def paired_distances(self, A: SamplesLike, B: SamplesLike) -> Array:
        first, second = self._embed(A), self._embed(B)
        found = distances.paired_distances(np.nan_to_num(first), np.nan_to_num(second))
        return np.where(np.isnan(first[:, 0] + second[:, 0]), np.inf, found)

    def pairwise_distances(self, A: SamplesLike, B: SamplesLike | None = None) -> Array:
        first = self._embed(A)
        second = first if B is None else self._embed(B)
        found = distances.pairwise_distances(np.nan_to_num(first), np.nan_to_num(second))
        return np.where(np.isnan(first[:, :1] + second[:, 0]), np.inf, found)

    def _defining_values(self) -> Any:
        return self._models().checksums, self.mirror

    def _export_state(
        self, parameters: dict[str, Any], state: dict[str, Any]
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        return parameters, {"_loaded": self._models().files}

    def _restore_state(self, state: dict[str, Any]) -> None:
        self._loaded = os.fspath(self.model_folder), DlibModels(state["_loaded"])

    def __sklearn_clone__(self) -> Self:
        # The models never change, and the folder of a loaded encoder may be gone.
        clone = super().__sklearn_clone__()
        vars(clone).update({name: vars(self)[name] for name in vars(self).keys() & {"_loaded"}})
        return clone

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.requires_fit = tags.target_tags.required = tags.input_tags.two_d_array = False
        tags.input_tags.three_d_array = tags.input_tags.string = True
        return tags
