"""The progress bar behind ``verbose=True``."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm import tqdm


@contextmanager
def progress_bar(title: str, verbose: bool) -> Iterator[Callable[[int, float, float], None]]:
    """Yield a function that shows the iteration, the objective and the gap."""
    if not verbose:
        yield lambda iteration, objective, gap: None
        return

    class Bar(tqdm):
        monitor_interval = 0  # the monitor thread would outlive the fit

    with Bar(desc=title) as bar:

        def show(iteration: int, objective: float, gap: float) -> None:
            bar.n = iteration
            bar.set_postfix_str(f"objective={objective:.6g}, gap={gap:.2e}")

        yield show
