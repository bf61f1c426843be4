"""This module holds the training loop."""

import math
import sys
import time
from collections.abc import Callable, Generator
from contextlib import closing, nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import nn

from metriclearn._progress import progress_bar
from metriclearn._typing import Array
from metriclearn.deep._devices import embed, seeded, to_device
from metriclearn.deep._readers.samples import BatchLoader
from metriclearn.deep._training.augmenting import TEST_PROGRESS, Augmenter
from metriclearn.deep._training.auxiliary import AuxiliaryLoss, SharedFeatures, inputs_of
from metriclearn.deep._training.batches import Step, TrainingBatches
from metriclearn.deep._training.budget import Budget
from metriclearn.deep._training.criterion import Criterion
from metriclearn.deep._training.multi_tower import Batch, MultiTowerNetwork
from metriclearn.deep._training.optimisation import Optimisation, OptimisationConfig
from metriclearn.deep._training.process_group import ProcessGroup
from metriclearn.deep._training.supervision import LabelSupervision, Supervision
from metriclearn.deep._training.validation import BestEpoch

# One epoch's line of the history.
Entry = dict[str, Any]


@dataclass(frozen=True)
class TrainingConfig:
    """The training config holds what steers the loop, with every "auto" resolved."""

    optimisation: OptimisationConfig
    budget: Budget
    seed: int
    precision: str
    patience: int | None  # None without early stopping
    batch_size: int
    remine_every: int | None
    n_workers: int
    n_jobs: int | None
    verbose: bool


@dataclass
class TrainingState:
    """The training state holds the progress of a fit, and goes into each checkpoint."""

    history: list[Entry] = field(default_factory=list)
    n_steps: int = 0
    seconds: float = 0.0
    progress: float = 0.0
    losses: list[float] = field(default_factory=list)  # of the current epoch


class Trainer:
    """The trainer fits the encoders and the criterion in place.

    ``validate`` scores the network, and ``end_epoch`` returns True to stop. Both are optional.
    """

    def __init__(
        self,
        encoders: list[nn.Module],
        criterion: Criterion,
        loader: BatchLoader,
        supervision: Supervision,
        augmenter: Augmenter,
        config: TrainingConfig,
        group: ProcessGroup,
        auxiliary: AuxiliaryLoss | None = None,
    ) -> None:
        self._model, self.criterion, self._loader = MultiTowerNetwork(encoders), criterion, loader
        self.supervision, self.augmenter = supervision, augmenter
        self.config, self._group, self._device = config, group, group.device
        self._auxiliary, losses = auxiliary, filter(None, [criterion, auxiliary])
        self.trainable = nn.ModuleList([self._model, *losses]).to(group.device)
        group.broadcast_state(self.trainable)
        self._wrapped = group.wrap(self._model)
        self.validate: Callable[[], float] | None = None
        self.end_epoch: Callable[[TrainingState], bool] | None = None
        self.best = BestEpoch()
        self.start_at(TrainingState())

    def start_at(self, state: TrainingState) -> None:
        """Take up a state, with a new optimiser whose schedule is at that point."""
        config, budget = self.config.optimisation, self.config.budget
        per_interval = self.supervision.n_batches if config.scheduler_interval == "epoch" else 1
        progress = budget.of_next_step(state.n_steps, state.progress)
        self.optimisation = Optimisation(
            self.trainable, config, progress, budget.n_epochs(per_interval)
        )
        self.state = state

    def embed(
        self, rows: Array, loader: BatchLoader | None = None, before: nn.Module | None = None
    ) -> Array:
        """Return the rows' embeddings, or what the network gives to the layer ``before``."""
        self._group.broadcast_state(self._model.eval())
        network = self._model if before is None else SharedFeatures(self._model, before)
        sizes = self.config.batch_size, rows, self.config.n_workers
        embeddings = embed(network, loader or self._loader, self._device, *sizes)
        self._model.train()
        self._check_finite(np.isfinite(embeddings).all(), "An embedding")
        return embeddings

    def _check_finite(self, is_finite: Any, what: str) -> None:
        if not is_finite:
            raise FloatingPointError(
                f"{what} became NaN or infinite at step {self.state.n_steps}. "
                "Lower learning_rate, or check the network and the scale of its input."
            )

    def _batches(self) -> Generator[tuple[Step, Batch], None, None]:
        config, supervision = self.config, self.supervision
        source = TrainingBatches(
            self._loader, supervision, self._group, config.seed, config.n_workers
        )
        every = config.remine_every or sys.maxsize
        while True:
            if (done := self.state.n_steps) and done % every == 0:
                assert isinstance(supervision, LabelSupervision)
                found = supervision.hard_negatives(self.embed, config.n_jobs)
                supervision.sampler.hard_negatives = self._group.broadcast(found)
            # No batch is drawn ahead of the search that it depends on.
            yield from source.of_steps(range(done, (done // every + 1) * every))

    def _step(self, step: Step, batch: Batch) -> float:
        is_mixed = self.config.precision == "bfloat16"
        watching: Any = (
            nullcontext() if self._auxiliary is None else inputs_of(self._auxiliary.layer)
        )
        with seeded(step.generator, self._device, self._group.rank), watching as shared:
            batch = self.augmenter(to_device(batch, self._device), step)
            with torch.autocast(self._device.type, torch.bfloat16, enabled=is_mixed):
                own = self._wrapped(batch, self.augmenter.of_towers)
        embeddings = self._group.all_gather(own, len(step.rows))
        self._check_finite(embeddings.isfinite().all(), "An embedding")
        # The user's loss or miner may draw at random, and must do so alike in every process.
        with seeded(step.generator, self._device):
            prefixes = self.criterion.prefixes(embeddings)
            terms = [self.supervision.loss(self.criterion, each, step.rows) for each in prefixes]
        if not (isinstance(terms[0], torch.Tensor) and terms[0].numel() == 1):
            raise ValueError(f"The loss must return one number, as a tensor: {terms[0]!r:.80}.")
        total = loss = torch.stack(terms).mean()
        if self._auxiliary is not None:
            features = self._group.all_gather(shared[0][: len(own)].float(), len(step.rows))
            self._auxiliary.follow(loss, embeddings)
            total = loss + self._auxiliary(features, step.rows)
        total.backward()
        weights = self.optimisation.weights
        total = total + sum(weight.grad.sum() for weight in weights if weight.grad is not None)
        self._check_finite(total.isfinite(), "The loss or its gradient")
        self.optimisation.step()
        return loss.item()

    def score_start(self) -> None:
        """Let the untrained weights compete with the epochs, as epoch 0."""
        assert self.validate is not None
        self.best.update(self._group.broadcast(self.validate()), 0, self.trainable, None)

    def _log_epoch(self, seconds: float) -> Entry:
        """Add an entry to the history, and end the fit if a callback or the score says so."""
        state, patience = self.state, self.config.patience
        entry = {"epoch": len(state.history) + 1, "seconds": seconds}
        entry |= {"loss": float(np.mean(state.losses))}
        entry |= {"learning_rate": self.optimisation.learning_rate}
        if self.validate is not None:
            entry["validation_score"] = self.validate()
        state.history.append(entry)
        state.losses.clear()
        stops = False
        if self.end_epoch is not None:
            self._group.broadcast_state(self._model.eval())
            stops = self.end_epoch(state)
            self._model.train()
        stops, state.history[-1] = _, entry = self._group.broadcast((stops, entry))
        if patience is not None:
            epoch = len(state.history)
            self.best.update(
                entry["validation_score"], epoch, self.trainable, self.augmenter.choice
            )
            stops |= epoch - self.best.improved_at >= patience
        if stops:
            state.progress = 1.0
        return entry

    def run(
        self,
        setup: float = 0.0,
        after_step: Callable[["Trainer"], None] | None = None,
        n_epochs: float = math.inf,
    ) -> None:
        """Train until the budget is spent or the history has ``n_epochs``, and keep the best epoch.

        ``setup`` is the number of seconds that the history counts from.
        """
        state, budget, augmenter = self.state, self.config.budget, self.augmenter
        began = time.perf_counter() - state.seconds
        self.trainable.train()
        # Once glibc has freed a block this large, it reuses memory between steps, a fifth faster.
        np.empty(31 * 2**20, np.uint8)
        bar = progress_bar("Siamese", self.config.verbose and self._group.rank == 0, total=100)
        with bar as show, torch.enable_grad(), closing(self._batches()) as batches:
            while state.progress < 1 and len(state.history) < n_epochs:
                step, batch = next(batches)
                if augmenter.has_test and not augmenter.choice and state.progress >= TEST_PROGRESS:
                    choice = augmenter.test(self.embed, self._loader)
                    augmenter.choose(self._group.broadcast(choice))
                state.n_steps += 1
                state.losses.append(self._step(step, batch))
                state.seconds = self._group.broadcast(time.perf_counter() - began)
                state.progress = budget.progress(state.n_steps, state.seconds)
                show(min(100, int(100 * state.progress)), f"loss={np.mean(state.losses[-50:]):.4g}")
                ends_epoch = len(state.losses) == self.supervision.n_batches or state.progress >= 1
                entry = self._log_epoch(setup + state.seconds) if ends_epoch else None
                if state.progress < 1:
                    progress = budget.of_next_step(state.n_steps, state.progress)
                    self.optimisation.advance(progress, entry)
                if after_step is not None:
                    after_step(self)
        if self.best.weights is not None:
            self.trainable.load_state_dict(self.best.weights)
            augmenter.choose(self.best.augmentation)
