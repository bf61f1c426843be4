"""This module turns the limits on epochs and seconds into a fit's progress, from 0 to 1."""

import math
from typing import NamedTuple

# With no limit given, a fit takes this many epochs, or this many steps if that is more.
DEFAULT_EPOCHS = 30
MIN_DEFAULT_STEPS = 150
# A head that stops early has small and cheap steps, and may need more of them.
MIN_HEAD_STEPS = 2000


class Budget(NamedTuple):
    """A budget holds the limits of a fit, which are infinite where there is none."""

    n_steps: float
    seconds: float

    @classmethod
    def of(
        cls, max_epochs: int | None, seconds: float | None, n_batches: int, is_slow: bool
    ) -> "Budget":
        if max_epochs is None and seconds is None:
            least = MIN_HEAD_STEPS if is_slow else MIN_DEFAULT_STEPS
            return cls(max(DEFAULT_EPOCHS * n_batches, least), math.inf)
        n_steps = math.inf if max_epochs is None else int(max_epochs) * n_batches
        return cls(n_steps, math.inf if seconds is None else max(1e-9, seconds))

    def n_epochs(self, n_batches: int) -> int | None:
        return None if self.n_steps == math.inf else math.ceil(self.n_steps / n_batches)

    def progress(self, n_steps: int, seconds: float) -> float:
        # Time for the next step and the final check is kept in hand.
        return float(max(n_steps / self.n_steps, seconds * (1 + 2 / n_steps) / self.seconds))

    def of_next_step(self, n_steps: int, progress: float) -> float:
        """Return the progress at which the next step takes its learning rate: its middle."""
        return max(progress, (n_steps + 0.5) / self.n_steps)
