"""A query's nearest matches, as pictures."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from metriclearn._images import channels_first, decode, is_file_or_pil
from metriclearn._typing import Array
from metriclearn.distances import nearest_neighbors
from metriclearn.plot._display import Display
from metriclearn.verification._models import embed

MOST_PICTURES = 400


def _pixels(sample: Any, shape: tuple[int, ...] | None) -> Array:
    if is_file_or_pil(sample):
        return np.asarray(decode(sample))
    values = np.asarray(sample) if shape is None else np.reshape(sample, shape)
    values = channels_first(values[None])[0].transpose(1, 2, 0)
    if values.dtype == np.uint8 and values.shape[2] > 1:
        return values
    return (values - float(values.min())) / (np.ptp(values.astype(float)) or 1)


class MatchesDisplay(Display):
    """One row for each query: its picture, and then its nearest references.

    Parameters
    ----------
    pictures : list of list of ndarray
        Each row holds the query and its matches.
    captions : list of list of str
    """

    def __init__(self, pictures: list[list[Array]], captions: list[list[str]]) -> None:
        self.pictures, self.captions = pictures, captions

    @classmethod
    def from_estimator(
        cls,
        model: Any,
        queries: Any,
        references: Any,
        *,
        k: int = 5,
        labels: Sequence[Any] | None = None,
        image_shape: tuple[int, ...] | None = None,
        ax: Any = None,
    ) -> Self:
        """Search the references with a fitted model, and show the k nearest of each query.

        ``labels`` name the references. ``image_shape`` folds flat rows into pictures.
        """
        if len(queries) * (k + 1) > MOST_PICTURES:
            raise ValueError(f"A figure holds {MOST_PICTURES} pictures. Pass fewer queries.")
        distances, nearest = nearest_neighbors(
            embed(model, references, True), embed(model, queries), k
        )
        queries, references = (
            np.asarray(X) if hasattr(X, "shape") else X for X in (queries, references)
        )
        names = [""] * len(references) if labels is None else [f"{name}\n" for name in labels]
        pictures, captions = [], []
        for row, (found, lengths) in enumerate(zip(nearest, distances, strict=True)):
            samples = [queries[row], *(references[index] for index in found)]
            pictures.append([_pixels(sample, image_shape) for sample in samples])
            captions.append(["query", *map("{}{:.3g}".format, (names[i] for i in found), lengths)])
        return cls(pictures, captions).plot(ax)

    def plot(self, ax: Any = None) -> Self:
        shape = len(self.pictures), len(self.pictures[0])
        axes = self._use_axes(ax, shape, (1.2 * shape[1], 1.5 * shape[0])).reshape(shape)
        for row in zip(axes, self.pictures, self.captions, strict=True):
            for panel, picture, caption in zip(*row, strict=True):
                panel.imshow(picture, cmap="gray")
                panel.set_title(caption, fontsize="small")
                panel.set(xticks=[], yticks=[])
        return self
