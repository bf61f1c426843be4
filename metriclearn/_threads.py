"""This module runs blocks of rows on a thread pool, while BLAS is held to one thread."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import cache
from numbers import Integral
from typing import Any, TypeVar

import scipy.linalg  # noqa: F401  (loads SciPy's BLAS before the libraries are listed)
from joblib import cpu_count
from threadpoolctl import ThreadpoolController

Item = TypeVar("Item")
Outcome = TypeVar("Outcome")


@cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


class _SerialBlas:
    """This holds BLAS to one thread for as long as any fit runs.

    The thread count is global, so overlapping fits share one limit, which the last one lifts.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._holders = 0
        self._limiter: Any = None
        self._allowed = 1

    @contextmanager
    def hold(self) -> Iterator[int]:
        """Limit BLAS to one thread, and yield the number that it was allowed before."""
        with self._lock:
            if self._holders == 0:
                # Some packages, cvxpy's SCS among them, bring a BLAS that is built without threads.
                libraries = [i for i in _blas().info() if i.get("threading_layer") != "disabled"]
                counts = [library["num_threads"] for library in libraries]
                self._allowed = min(counts) if counts else cpu_count()
                self._limiter = _blas().limit(limits=1)
            else:
                _blas().limit(limits=1)  # the first fit may have let it go
            self._holders += 1
        try:
            yield self._allowed
        finally:
            with self._lock:
                self._holders -= 1
                if self._holders == 0:
                    self._limiter.restore_original_limits()

    def let_go(self, is_free: bool) -> None:
        """Give BLAS its threads back or take them again, unless another fit is running."""
        with self._lock:
            if self._holders == 1:
                _blas().limit(limits=self._allowed if is_free else 1)

    def renew_lock(self) -> None:
        self._lock = threading.Lock()


_serial_blas = _SerialBlas()
if hasattr(os, "register_at_fork"):
    # Another thread may own the lock at the fork, and that thread does not exist in the child.
    os.register_at_fork(after_in_child=_serial_blas.renew_lock)


class Workers:
    """A pool that runs independent tasks on the calling thread and ``n_threads - 1`` others."""

    def __init__(self, n_threads: int = 1, pool: ThreadPoolExecutor | None = None) -> None:
        self.n_threads = n_threads
        self._pool = pool
        self._is_blas_free = False

    @contextmanager
    def blas_threads(self, is_free: bool) -> Iterator[None]:
        """Say whether BLAS may use its own threads outside of :meth:`map`.

        It gets as many as it had before the fit, so ``n_jobs`` changes no rounding.
        """
        if is_free == self._is_blas_free:
            yield
            return
        self._is_blas_free = is_free
        try:
            _serial_blas.let_go(is_free)
            yield
        finally:
            self._is_blas_free = not is_free
            _serial_blas.let_go(not is_free)

    def map(self, task: Callable[[Item], Outcome], items: Sequence[Item]) -> list[Outcome]:
        """Return the outcomes in the order of the items, whichever thread ran each."""
        if self._is_blas_free:
            with self.blas_threads(False):
                return self.map(task, items)
        if self._pool is None or len(items) < 2:
            return [task(item) for item in items]
        outcomes: list[Any] = [None] * len(items)
        pending = iter(range(len(items)))

        def drain() -> None:
            try:
                for position in pending:
                    outcomes[position] = task(items[position])
            finally:
                # After an error or Ctrl-C, the other threads must find nothing left to start.
                for _ in pending:
                    pass

        helpers = [self._pool.submit(drain) for _ in range(min(self.n_threads, len(items)) - 1)]
        try:
            drain()
        finally:
            wait(helpers)
        for helper in helpers:
            helper.result()
        return outcomes


@contextmanager
def start_workers(n_jobs: int | None) -> Iterator[Workers]:
    """Open a pool whose threads all end with the ``with`` block.

    ``None`` takes as many threads as BLAS is allowed. Negative numbers count back from the
    number of cores, as in joblib.
    """
    if n_jobs is not None and (not isinstance(n_jobs, Integral) or n_jobs == 0):
        raise ValueError(f"n_jobs must be None or a non-zero integer, not {n_jobs!r}.")
    with _serial_blas.hold() as allowed:
        n_threads = allowed if n_jobs is None else int(n_jobs)
        if n_threads < 0:
            n_threads = max(1, cpu_count() + 1 + n_threads)
        if n_threads == 1:
            yield Workers()
        else:
            with ThreadPoolExecutor(n_threads - 1, thread_name_prefix="metriclearn") as pool:
                yield Workers(n_threads, pool)


def row_blocks(n_rows: int, block_size: int) -> list[slice]:
    """Cut rows into equal blocks of at most ``block_size``, whatever the number of threads."""
    n_blocks = -(-n_rows // max(1, block_size))
    return [slice(n_rows * b // n_blocks, n_rows * (b + 1) // n_blocks) for b in range(n_blocks)]
