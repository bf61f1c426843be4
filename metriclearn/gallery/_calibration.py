"""The outcome of a calibration, from which a gallery takes its threshold as it grows."""

from typing import NamedTuple


class Calibration(NamedTuple):
    """Thresholds that keep a false-accept rate, and the size of the gallery that they were for.

    Each step is a factor of growth, with the threshold that holds up to it. The factors rise.
    """

    steps: list[list[float]]
    size: int
    n_ids: int = 0  # or 0 until a store has counted them

    def threshold(self, size: int, n_ids: int) -> float | None:
        """Return the threshold for a gallery of this size, or None if it has grown too far."""
        # One id's rows look alike, so a new id adds more risk than its share of the rows.
        growth = max(size / self.size, n_ids / self.n_ids if self.n_ids else 0)
        return next((threshold for most, threshold in self.steps if growth <= most), None)
