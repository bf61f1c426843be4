"""This back end sums LMNN's hinge loss on a Dask cluster, with a shard of anchors per worker."""

import copy
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from distributed import get_client, get_worker
from numpy.typing import DTypeLike

from metriclearn._lazy import without_size_warning
from metriclearn._threads import Workers, start_workers
from metriclearn._typing import Array, Samples
from metriclearn.backends._moved import MovedHinge
from metriclearn.distances import PairList, make_points
from metriclearn.objectives.hinge import HingeSums
from metriclearn.objectives.impostor_hinge import ImpostorHinge


@dataclass
class _Shard:
    """A shard is one worker's part of the hinge loss, with its working set.

    Dask can compute it again if the worker dies.
    """

    hinge: ImpostorHinge
    renewal: float | None = None

    def __sizeof__(self) -> int:
        """Report the size, so that Dask leaves a large shard on its worker."""
        return 8 * self.hinge.points.n_rows * self.hinge.points.n_dims

    def call(self, method: str, *arguments: Any) -> Any:
        with start_workers(get_worker().state.nthreads) as workers:
            self.hinge.points.workers = workers
            try:
                return getattr(self.hinge, method)(*arguments)
            finally:
                self.hinge.points.workers = Workers()


@dataclass
class _Pass:
    """This holds what the shards of one LMNN pass have in common."""

    basis: Array
    covariance: Array
    class_ranges: Array
    targets: PairList
    margin: float
    groups: Array | None


def _identity(value: Any) -> Any:
    return value


def _first_shard(rows: Samples, given: _Pass, number: int, n_shards: int) -> _Shard:
    # Taking anchors in turn gives every shard its part of the hard classes.
    pairs = given.targets.to_array()
    owners = np.unique(pairs[:, 0], return_inverse=True)[1] % n_shards
    own = PairList.from_sorted(pairs[owners == number], rows.shape[0])
    points = make_points(rows, given.basis, Workers())
    problem = given.covariance, given.class_ranges, own, given.margin, given.groups
    return _Shard(ImpostorHinge(points, *problem))


def _renewed(shard: _Shard, *arguments: Any) -> _Shard:
    following = _Shard(copy.copy(shard.hinge))
    following.renewal = following.call("renew", *arguments)
    return following


def _renewal(shard: _Shard) -> float | None:
    return shard.renewal


class DaskHinge(MovedHinge):
    """This hinge loss forwards each call to the shards and adds up their results."""

    def __init__(self, home: ImpostorHinge, client: Any, shards: list[Any], given: Any) -> None:
        super().__init__(home)
        self._client, self._shards = client, shards
        self._given = given  # a lost shard is rebuilt from it, so the workers should keep it

    def _on_each(self, task: Any, *arguments: Any) -> list[Any]:
        return [self._client.submit(task, shard, *arguments, pure=False) for shard in self._shards]

    def renew(self, factor: Array, width: float, keep: bool) -> float | None:
        self._shards = self._on_each(_renewed, factor, width, keep)
        sums = self._client.gather(self._on_each(_renewal))
        return None if None in sums else sum(sums)

    def total(self, factor: Array) -> float:
        return sum(self._client.gather(self._on_each(_Shard.call, "total", factor)))

    def evaluate(self, factor: Array, width: float, dtype: DTypeLike) -> HingeSums:
        futures = self._on_each(_Shard.call, "evaluate", factor, width, dtype)
        return HingeSums._make(map(sum, zip(*self._client.gather(futures), strict=True)))


class DaskBackend:
    """This back end sends the rows to the cluster once, and makes the shards of each pass."""

    def __init__(self, rows: Samples) -> None:
        try:
            self._client = get_client()
        except ValueError as error:
            raise ValueError(
                "backend='dask' needs a client. Start one first:\n"
                "    from dask.distributed import Client\n"
                "    client = Client()  # or Client(scheduler_address)"
            ) from error
        self._rows = self._upload(rows)

    def _workers(self) -> list[str]:
        if not (workers := sorted(self._client.nthreads())):
            raise ValueError("The Dask cluster has no worker. Call client.wait_for_workers(1).")
        return workers

    def _upload(self, value: Any) -> Any:
        """Send a value as a task, which the scheduler keeps and can run again.

        Scattered data dies with its worker, since Dask's memory manager removes the replicas.
        """
        self._workers()
        with without_size_warning():
            return self._client.submit(partial(_identity, value), pure=False)

    def __call__(self, home: ImpostorHinge, basis: Array) -> DaskHinge:
        workers = self._workers()[: np.count_nonzero(np.diff(home.targets.starts))]
        problem = home.covariance, home.class_ranges, home.targets, home.margin, home.groups
        given = self._upload(_Pass(basis, *problem))
        shards = [
            self._client.submit(
                _first_shard,
                self._rows,
                given,
                number,
                len(workers),
                workers=[worker],
                allow_other_workers=True,
                pure=False,
            )
            for number, worker in enumerate(workers)
        ]
        return DaskHinge(home, self._client, shards, given)
