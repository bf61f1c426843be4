"""This module runs the stages of a fit on a thread pool, and shows their progress."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

from metriclearn._progress import progress_bar
from metriclearn._threads import Workers, row_blocks, start_workers
from metriclearn._typing import Array

ROWS_AT_ONCE = 4096
# With verbose="auto", progress is shown once the work has taken this long.
QUIET_SECONDS = 10

Outcome = TypeVar("Outcome")


def blocks_of(rows: Array, size: int = ROWS_AT_ONCE) -> list[Array]:
    return [rows[block] for block in row_blocks(len(rows), size)]


class Work:
    """The threads of one call, and the time from which its stages draw a progress bar."""

    def __init__(self, workers: Workers, verbose: bool | str) -> None:
        self.workers, self._verbose = workers, bool(verbose)
        self._shown_from = time.monotonic() + QUIET_SECONDS * (verbose == "auto")

    def map(
        self,
        title: str,
        task: Callable[[Array], Outcome],
        blocks: Sequence[Array],
        is_serial: bool = False,
    ) -> list[Outcome]:
        """Run a task on each block of rows or pairs. A serial one may use threads of its own."""
        lock, n_done = threading.Lock(), 0
        delay = max(0.0, self._shown_from - time.monotonic())
        with progress_bar(title, self._verbose, sum(map(len, blocks)), delay) as show:

            def run(block: Array) -> Outcome:
                nonlocal n_done
                outcome = task(block)
                with lock:
                    n_done += len(block)
                    show(n_done, "")
                return outcome

            with self.workers.blas_threads(is_serial):
                return list(map(run, blocks)) if is_serial else self.workers.map(run, blocks)


@contextmanager
def start_work(n_jobs: int | None, verbose: bool | str) -> Iterator[Work]:
    with start_workers(n_jobs) as workers:
        yield Work(workers, verbose)
