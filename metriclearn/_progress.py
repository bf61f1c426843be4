"""This module draws the progress bar of ``verbose=True``."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm import tqdm


@contextmanager
def progress_bar(
    title: str, verbose: bool, total: int | None = None, delay: float = 0
) -> Iterator[Callable[[int, str], None]]:
    """Yield a function that shows a position and a note, once ``delay`` seconds have passed."""
    if not verbose:
        yield lambda position, note: None
        return

    class Bar(tqdm):
        monitor_interval = 0  # the monitor thread would outlive the fit

    with Bar(desc=title, total=total, miniters=0, delay=delay) as bar:

        def show(position: int, note: str) -> None:
            bar.set_postfix_str(note, refresh=False)
            bar.update(position - bar.n)

        yield show
