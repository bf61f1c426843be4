"""This display shows query images beside their nearest matches."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from metriclearn._images import channels_first, decode, has_high_depth, is_file_or_pil, open_image
from metriclearn._models import embed
from metriclearn._typing import Array
from metriclearn._validation import unwrap
from metriclearn.distances import nearest_neighbors
from metriclearn.plot._display import Display
from metriclearn.plot._models import transformer_of

MOST_IMAGES = 400


def _pixels(sample: Any, shape: tuple[int, ...] | None) -> Array:
    if is_file_or_pil(sample):
        if not has_high_depth(sample := open_image(sample)):
            return np.asarray(decode(sample))
        shape = None
    values = np.asarray(sample) if shape is None else np.reshape(sample, shape)
    values = channels_first(values[None])[0].transpose(1, 2, 0)
    if values.dtype == np.uint8 and values.shape[2] > 1:
        return values
    return (values - float(values.min())) / (np.ptp(values.astype(float)) or 1)


class MatchesDisplay(Display):
    """This display shows one row for each query: its image, and then its nearest references.

    Parameters
    ----------
    images : list of list of ndarray
        For each query, its image and those of its matches.
    captions : list of list of str
        The title of each image.

    Attributes
    ----------
    figure_ : matplotlib Figure
        The figure that holds the plot.
    ax_ : ndarray of matplotlib Axes
        The axes of each image.

    Examples
    --------
    >>> from sklearn.datasets import load_digits
    >>> from metriclearn import RCA, plot
    >>> X, y = load_digits(return_X_y=True)
    >>> display = plot.MatchesDisplay.from_estimator(
    ...     RCA().fit(X, y), X[:2], X[2:], k=3, image_shape=(8, 8)
    ... )
    >>> display.ax_.shape
    (2, 4)
    """

    def __init__(self, images: list[list[Array]], captions: list[list[str]]) -> None:
        self.images, self.captions = images, captions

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

        Parameters
        ----------
        model : estimator
            A fitted learner, or a Pipeline, search or ``PairClassifier`` that holds one.
        queries : sequence of images
            The query images, as arrays, files or PIL images.
        references : sequence of images
            The images to search.
        k : int, default=5
            The number of matches for each query.
        labels : sequence, optional
            A name for each reference, shown above its distance.
        image_shape : tuple of int, optional
            The shape of one image, if the samples are flat rows.
        ax : array-like of Axes, optional
            One axes for each image, row by row. By default a new figure is made.

        Returns
        -------
        MatchesDisplay
            The display, already drawn.
        """
        if len(queries) * (k + 1) > MOST_IMAGES:
            raise ValueError(f"A figure holds {MOST_IMAGES} images. Pass fewer queries.")
        model, queries, references = transformer_of(model), unwrap(queries), unwrap(references)
        distances, nearest = nearest_neighbors(
            embed(model, references, True), embed(model, queries), k
        )
        queries, references = (
            np.asarray(X) if hasattr(X, "shape") else X for X in (queries, references)
        )
        names = [""] * len(references) if labels is None else [f"{name}\n" for name in labels]
        images, captions = [], []
        for row, (found, lengths) in enumerate(zip(nearest, distances, strict=True)):
            samples = [queries[row], *(references[index] for index in found)]
            images.append([_pixels(sample, image_shape) for sample in samples])
            captions.append(["query", *map("{}{:.3g}".format, (names[i] for i in found), lengths)])
        return cls(images, captions).plot(ax)

    def plot(self, ax: Any = None) -> Self:
        """Draw the display.

        Parameters
        ----------
        ax : array-like of Axes, optional
            One axes for each image, row by row. By default a new figure is made.

        Returns
        -------
        self
            The display, with its ``figure_`` and ``ax_``.
        """
        shape = len(self.images), len(self.images[0])
        axes = self._use_axes(ax, shape, (1.2 * shape[1], 1.5 * shape[0])).reshape(shape)
        for row in zip(axes, self.images, self.captions, strict=True):
            for panel, image, caption in zip(*row, strict=True):
                panel.imshow(image, cmap="gray")
                panel.set_title(caption, fontsize="small", parse_math=False)
                panel.set(xticks=[], yticks=[])
        return self
