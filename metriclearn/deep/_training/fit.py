"""This module carries out the plan of a fit, and returns what it has trained."""

import copy
import math
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np
import torch

from metriclearn._torch_devices import choose_device
from metriclearn._validation import make_generator
from metriclearn.deep._auxiliary import Head, fit_heads
from metriclearn.deep._devices import CPU, embed, seeded, to_device
from metriclearn.deep._heads import copy_towers, frozen_features, start_from_data, trained_part
from metriclearn.deep._loading import cached
from metriclearn.deep._readers.samples import BatchLoader, evenly_spaced_rows
from metriclearn.deep._towers import Tower, decodes_files
from metriclearn.deep._training.augmenting import Augmenter
from metriclearn.deep._training.auxiliary import auxiliary_loss, last_layer
from metriclearn.deep._training.checkpoints import (
    Checkpointer,
    comparable,
    digest_of,
    read_checkpoint,
)
from metriclearn.deep._training.collapse import warn_if_collapsed
from metriclearn.deep._training.multi_tower import concatenate_loaders
from metriclearn.deep._training.plan import Constrained, Continuation, Plan, set_input_noise
from metriclearn.deep._training.process_group import ProcessGroup
from metriclearn.deep._training.supervision import LabelSupervision, Supervision
from metriclearn.deep._training.trainer import Entry, Trainer, TrainingState
from metriclearn.deep._training.validation import HoldOut, validation_of
from metriclearn.deep.augmentation import Augmentation


class Opened(NamedTuple):
    """These are the towers to train, each with the loader of its samples and its augmentation."""

    towers: list[Tower]
    loaders: list[BatchLoader]
    augmentations: list[Callable | None]


class Report(NamedTuple):
    """A report says what a fit chose and how it went. Each field becomes a fitted attribute."""

    history: list[Entry]
    n_iter: int
    n_steps: int
    best_epoch: int | None
    best_validation_score: float | None
    augment: list[Any]  # of each tower
    input_noise: list[float]  # of each tower
    margin: float | None
    n_per_class: int | None
    optimizer: str
    learning_rate: float
    weight_decay: float
    scheduler: str
    max_epochs: int | None
    early_stopping: bool
    validation_split: str | None
    scoring: str | None
    score_tolerance: float
    refit: bool
    device: str
    precision: str


class Outcome(NamedTuple):
    """An outcome holds the trained towers and loss, on the CPU."""

    towers: list[Tower]
    continuation: Continuation
    report: Report
    auxiliary_heads: dict[Any, Head]


class Fit:
    """A fit trains the towers that ``open_towers`` builds.

    ``end_epoch`` gets the towers and the loss, on the CPU, and the progress. True stops the fit.
    """

    def __init__(
        self,
        plan: Plan,
        open_towers: Callable[[Supervision], Opened],
        end_epoch: Callable[[list[Tower], Any, TrainingState], bool] | None,
    ) -> None:
        # torch's optimisers import this on first use, which is no part of a time budget.
        import_module("torch._dynamo")
        self._plan, self._given = plan, (given := plan.parameters)
        self._open_towers, self._end_epoch = open_towers, end_epoch
        self._started, self._group = time.perf_counter(), ProcessGroup(choose_device(given.device))
        self._saved = saved = self._group.broadcast(read_checkpoint(plan.checkpoint))
        seed = saved["seed"] if saved else int(make_generator(given.random_state).integers(2**63))
        self._seed = self._group.broadcast(seed)
        self._generator = np.random.default_rng(self._seed)

    def _for_training(self, tower: Tower, loader: BatchLoader, samples: Any) -> BatchLoader:
        given = self._given
        if tower.config.frozen:
            paused = time.perf_counter()
            sizes = given.batch_size, given.n_workers
            loader = frozen_features(tower, loader, self._group.device, *sizes)
            self._started += time.perf_counter() - paused
        elif decodes_files(tower, samples):
            n_caches = max(1, given.n_workers) * len(self._plan.data.domains)
            n_caches *= 1 + (self._plan.validation is not None)
            loader = cached(loader, given.cache_size * 1e6 / n_caches)
        return loader

    def _trainer(self, opened: Opened, supervision: Supervision) -> Trainer:
        """Start the towers' weights, and build their trainer."""
        plan, device, (towers, loaders, augmentations) = self._plan, self._group.device, opened
        criterion = plan.criterion(towers[0].config.n_components)
        if plan.earlier is None:
            start_from_data(towers, loaders, supervision.rows, device, self._given.batch_size)
        encoders: list[Any] = list(map(trained_part, towers))
        self._noise = set_input_noise(self._given.input_noise, encoders)
        config = plan.training(encoders, supervision.n_batches, self._seed, device)
        augmenter, loader = Augmenter(augmentations, supervision), concatenate_loaders(loaders)
        if plan.is_partial and plan.earlier:
            augmenter.keep(plan.earlier.augment)
        parts = encoders, criterion, loader, supervision, augmenter
        trainer = Trainer(*parts, config, self._group, auxiliary_loss(plan.auxiliary, towers[0]))
        is_pretrained = towers[0].config.kind == "pretrained"
        if plan.has_new_proxies and (plan.earlier or is_pretrained or plan.stopping.from_start):
            assert isinstance(supervision, LabelSupervision)
            supervision.start_proxies(criterion.loss, trainer.embed)
        return trainer

    def _limit_time(self, trainer: Trainer, share: float) -> None:
        if (limit := self._given.max_time) is not None:
            left = limit - self._group.broadcast(time.perf_counter() - self._started)
            budget = trainer.config.budget._replace(seconds=max(1e-9, share * left))
            trainer.config = replace(trainer.config, budget=budget)

    def _add_validation(self, trainer: Trainer, towers: list[Tower]) -> None:
        if (data := self._plan.validation) is not None:
            if np.bincount(data.codes).max() < 2:
                raise ValueError("Each class of y_val has one sample, so nothing can be scored.")
            rows, scoring = np.arange(len(data.codes)), self._plan.stopping.hold_out.scoring
            validation = validation_of(data.codes, rows, scoring, self._generator)
            both = zip(towers, data.domains, strict=True)
            loader = concatenate_loaders([self._for_training(t, t.open(X), X) for t, X in both])
            trainer.validate = partial(validation.score, partial(trainer.embed, loader=loader))
        elif trainer.supervision.validation is not None:
            trainer.validate = partial(trainer.supervision.validation.score, trainer.embed)

    def _call_back(self, towers: list[Tower], loss: Any, state: TrainingState) -> bool:
        assert self._end_epoch is not None
        if self._group.device.type != "cpu":
            towers, loss = copy_towers(towers), copy.deepcopy(loss)
        for tower in towers:
            tower.encoder.cpu().eval()
        loss = loss.cpu() if isinstance(loss, torch.nn.Module) else loss
        return self._end_epoch(towers, loss, state)

    def _checkpointer(self, opened: Opened, supervision: Supervision) -> Checkpointer:
        """Describe the fit while its towers are on the CPU, where no GPU's rounding enters."""
        plan, probes = self._plan, []
        data: list[Any] = list(map(comparable, plan.data.domains))
        if plan.validation is not None:
            data += [list(map(comparable, plan.validation.domains)), *plan.validation[1:3]]
        data += plan.data.supervise.args if isinstance(plan.data, Constrained) else [plan.labels]
        data += [] if (groups := plan.stopping.hold_out.groups) is None else [groups]
        data += [each.values for each in plan.auxiliary.targets.values()] if plan.auxiliary else []
        for tower, loader in zip(opened.towers, opened.loaders, strict=True):
            with seeded(np.random.default_rng(0), CPU):
                rows = evenly_spaced_rows(loader.n_rows, 4)
                probes.append(embed(tower.encoder.eval(), loader, CPU, 4, rows))
        first_batch = supervision.draw(copy.deepcopy(self._generator)).tolist()
        identity = {
            "seed": self._seed,
            "parameters": plan.description,
            "data": digest_of(data, any(tower.reads_images for tower in opened.towers)),
            "rows": [sum(loader.n_rows for loader in opened.loaders), *first_batch],
            "untrained": torch.from_numpy(np.vstack(probes)),
        }
        return Checkpointer(plan.checkpoint, self._given.checkpoint_every, identity)

    def _train(self, trainer: Trainer, towers: list[Tower], saver: Checkpointer | None) -> None:
        plan, n_epochs = self._plan, math.inf
        self._add_validation(trainer, towers)
        if self._end_epoch is not None:
            trainer.end_epoch = partial(self._call_back, towers, trainer.criterion.loss)
        trainer.best.tolerance = plan.stopping.tolerance
        trainer.best.needs_gain = plan.stopping.from_start and not plan.stopping.tolerance
        if plan.stopping.from_start:
            trainer.score_start()
        if saver is not None and self._saved is not None:
            saver.resume(trainer, self._saved)
        setup = time.perf_counter() - self._started
        if plan.is_partial:
            if plan.earlier:
                trainer.start_at(TrainingState(list(plan.earlier.history), plan.earlier.n_steps))
                setup += plan.earlier.history[-1]["seconds"]
            if state := plan.optimiser_state:
                trainer.optimisation.load_state_dict(state)
            n_epochs = len(trainer.state.history) + 1
        else:
            self._limit_time(trainer, 0.5 if plan.stopping.refits else 1)
        trainer.run(setup, saver if self._group.rank == 0 else None, n_epochs)

    def run(self) -> Outcome:
        plan, stopping, device = self._plan, self._plan.stopping, self._group.device
        supervision = plan.supervision(stopping.hold_out, self._generator)
        with seeded(self._generator, device):
            opened = self._open_towers(supervision)
            saver = None if plan.checkpoint is None else self._checkpointer(opened, supervision)
            loaders = map(self._for_training, opened.towers, opened.loaders, plan.data.domains)
            opened = opened._replace(loaders=list(loaders))
            spare = copy_towers(opened.towers) if stopping.refits else None
            first = last = self._trainer(opened, supervision)
        self._train(first, opened.towers, saver)
        if spare is not None:
            opened = opened._replace(towers=spare)
            with seeded(self._generator, device):
                last = self._trainer(opened, plan.supervision(HoldOut(), self._generator))
            self._limit_time(last, 1)
            last.config = replace(last.config, patience=None)
            last.run(n_epochs=first.best.epoch)
        if not plan.is_partial:
            loss = last.criterion.loss
            warn_if_collapsed(last.supervision, last.embed, loss, self._given.batch_size)
        heads = {}
        if plan.auxiliary is not None:
            features_of = partial(last.embed, before=last_layer(opened.towers[0]))
            heads = fit_heads(plan.auxiliary.targets, features_of)
        optimiser = to_device(last.optimisation.state_dict(), CPU) if plan.is_partial else None
        last.trainable.cpu().eval()
        towers = list(map(self._finished, opened.towers, last.augmenter.resolved))
        continuation = plan.continuation(last.criterion, optimiser)
        return Outcome(towers, continuation, self._report(first, last), heads)

    def _finished(self, tower: Tower, augment: Any) -> Tower:
        flips = isinstance(augment, Augmentation) and augment.flip is True
        mirror = flips if self._given.mirror == "auto" else bool(self._given.mirror)
        tower.encoder.eval().mirror = mirror
        return tower._replace(config=replace(tower.config, mirror=mirror))

    def _report(self, first: Trainer, last: Trainer) -> Report:
        stopping, config, supervision = self._plan.stopping, first.config, first.supervision
        sampler = getattr(last.supervision, "sampler", None)
        margin = getattr(last.criterion.loss, "margin", None)
        optimizer, scheduler = config.optimisation.optimizer, config.optimisation.scheduler
        return Report(
            history=first.state.history,
            n_iter=len(first.state.history),
            n_steps=last.state.n_steps,
            best_epoch=first.best.epoch if stopping.is_early else None,
            best_validation_score=first.best.score if stopping.is_early else None,
            augment=last.augmenter.resolved,
            input_noise=self._noise,
            margin=float(margin) if isinstance(margin, int | float | np.number) else None,
            n_per_class=sampler and sampler.n_per_class,
            optimizer=optimizer if isinstance(optimizer, str) else "custom",
            learning_rate=first.optimisation.peak_rate,
            weight_decay=float(first.optimisation.weight_decay),
            scheduler=scheduler if isinstance(scheduler, str) else "custom",
            max_epochs=config.budget.n_epochs(supervision.n_batches),
            early_stopping=stopping.is_early,
            validation_split=supervision.split if stopping.hold_out.fraction else None,
            scoring=None if first.validate is None else stopping.hold_out.scoring,
            score_tolerance=stopping.tolerance,
            refit=stopping.refits,
            device=str(self._group.device),
            precision=config.precision,
        )
