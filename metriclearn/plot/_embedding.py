"""Samples before and after learning."""

from typing import Any, Self

import numpy as np
from matplotlib import colormaps
from numpy.typing import ArrayLike
from scipy import sparse
from sklearn.decomposition import PCA

from metriclearn._linalg import dense
from metriclearn._typing import Array, SamplesLike
from metriclearn._validation import read_labels
from metriclearn.plot._display import Display
from metriclearn.verification._models import embed

MOST_CLASSES_IN_LEGEND = 12


def _plane(rows: Any) -> Array:
    if min(rows.shape) > 2:
        return np.asarray(PCA(2, random_state=0).fit_transform(rows))
    return np.pad(dense(rows)[:, :2], [(0, 0), (0, max(0, 2 - rows.shape[1]))])


def _raw_rows(X: SamplesLike) -> Any:
    """Numbers as flat rows, or None for samples such as strings and files."""
    if sparse.issparse(X):
        return X.tocsr()
    is_listed = isinstance(X, list | tuple) and len({np.shape(sample) for sample in X}) == 1
    values = np.asarray(X) if hasattr(X, "shape") or is_listed else np.empty(0, object)
    return values.reshape(len(values), -1) if values.dtype.kind in "biuf" else None


class EmbeddingDisplay(Display):
    """The two principal components of the samples, before and after the learned map.

    Parameters
    ----------
    before : ndarray of shape (n_samples, 2) or None
    after : ndarray of shape (n_samples, 2)
    y : array-like of shape (n_samples,)
    """

    def __init__(self, before: Array | None, after: Array, y: ArrayLike) -> None:
        self.before, self.after, self.y = before, after, y

    @classmethod
    def from_estimator(cls, model: Any, X: SamplesLike, y: ArrayLike, *, ax: Any = None) -> Self:
        """Plot a fitted model. Strings and files have no "before", and take one axes, not two."""
        after, rows = _plane(embed(model, X)), _raw_rows(X)
        return cls(None if rows is None else _plane(rows), after, y).plot(ax)

    def plot(self, ax: Any = None) -> Self:
        classes, codes = read_labels(self.y, len(self.after))
        planes = {"Before learning": self.before, "After learning": self.after}
        shown = {title: plane for title, plane in planes.items() if plane is not None}
        axes = self._use_axes(ax, (1, len(shown)), (4 * len(shown) + 0.8, 3.6))
        palette = colormaps["tab10" if len(classes) <= 10 else "tab20"]
        colours = palette(codes % palette.N)
        for panel, (title, plane) in zip(axes, shown.items(), strict=True):
            panel.scatter(*plane.T, c=colours, s=14, alpha=0.8, linewidths=0)
            panel.set(title=title, xticks=[], yticks=[], xlabel="component 1", ylabel="component 2")
        if len(classes) <= MOST_CLASSES_IN_LEGEND:
            for code, name in enumerate(classes):
                axes[-1].scatter([], [], color=palette(code), label=str(name))
            axes[-1].legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
        return self
