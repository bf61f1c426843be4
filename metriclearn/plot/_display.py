"""This module holds the base class of the displays."""

from typing import Any

import numpy as np
from matplotlib import pyplot


class Display:
    figure_: Any
    ax_: Any

    def _use_axes(
        self, ax: Any, shape: tuple[int, int], size: tuple[float, float], **options: Any
    ) -> Any:
        """Take the caller's axes or make a figure, and return the axes in a flat array."""
        if ax is None:
            _, ax = pyplot.subplots(*shape, figsize=size, layout="constrained", **options)
        axes = np.ravel(ax)
        if len(axes) != shape[0] * shape[1]:
            raise ValueError(f"ax must hold {shape[0] * shape[1]} axes, not {len(axes)}.")
        self.ax_, self.figure_ = ax, axes[0].figure
        return axes
