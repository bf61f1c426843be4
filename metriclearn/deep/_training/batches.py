"""This module loads the batch of each training step."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from metriclearn._typing import Array
from metriclearn.deep._devices import CPU, seeded
from metriclearn.deep._loading import data_loader
from metriclearn.deep._readers.samples import BatchLoader
from metriclearn.deep._training.process_group import ProcessGroup
from metriclearn.deep._training.supervision import Supervision


class Step(NamedTuple):
    """A step has the rows of a whole batch, this process's share, and its own random numbers."""

    rows: Array
    shard: slice
    generator: np.random.Generator


class _Steps:
    """Each step's draws depend on its number alone, so loading ahead or resuming changes none."""

    def __init__(self, supervision: Supervision, group: ProcessGroup, seed: int) -> None:
        self._supervision, self._group, self._seed = supervision, group, seed
        self.numbers = range(0)

    def __iter__(self) -> Iterator[Step]:
        for number in self.numbers:
            generator = np.random.default_rng([self._seed, 1, number])
            rows = self._supervision.draw(generator)
            yield Step(rows, self._group.shard(len(rows)), generator)


class TrainingBatches:
    """This source yields steps with their batches, which workers may load ahead."""

    def __init__(
        self,
        loader: BatchLoader,
        supervision: Supervision,
        group: ProcessGroup,
        seed: int,
        n_workers: int,
    ) -> None:
        rank = group.rank

        def load(step: Step) -> tuple[Step, Any]:
            # A Dataset may change its samples at random.
            with seeded(step.generator, CPU, rank):
                return step, loader.take(step.rows[step.shard])

        self._steps = _Steps(supervision, group, seed)
        self._data_loader = data_loader(load, self._steps, n_workers)

    def of_steps(self, numbers: range) -> Iterator[tuple[Step, Any]]:
        self._steps.numbers = numbers
        return iter(self._data_loader)
