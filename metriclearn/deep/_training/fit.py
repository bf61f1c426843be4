"""This module carries out one call of an estimator's fit, from its data to its attributes."""

import copy
import math
import time
from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np
import torch

from metriclearn._torch_devices import choose_device
from metriclearn._typing import Array
from metriclearn._validation import make_generator
from metriclearn.deep._devices import seeded, to_device
from metriclearn.deep._heads import copy_towers, frozen_features, start_from_data, trained_part
from metriclearn.deep._loading import cached
from metriclearn.deep._readers.samples import BatchLoader
from metriclearn.deep._towers import Tower, decodes_files
from metriclearn.deep._training import choices, objective
from metriclearn.deep._training.augmenting import Augmenter
from metriclearn.deep._training.budget import Budget
from metriclearn.deep._training.checkpoints import (
    Checkpointer,
    describe,
    digest_of,
    read_checkpoint,
)
from metriclearn.deep._training.collapse import warn_if_collapsed
from metriclearn.deep._training.criterion import PROXY_LOSSES, Criterion
from metriclearn.deep._training.multi_tower import concatenate_loaders
from metriclearn.deep._training.process_group import ProcessGroup
from metriclearn.deep._training.supervision import LabelSupervision
from metriclearn.deep._training.trainer import Entry, Trainer, TrainingConfig, TrainingState
from metriclearn.deep._training.validation import HoldOut, validation_of
from metriclearn.deep.augmentation import Augmentation

# These parameters change how a fit runs, and not its result.
_INCIDENTAL = (
    *("checkpoint", "checkpoint_every", "callbacks", "verbose"),
    *("device", "n_jobs", "n_workers", "cache_size"),
)
_OF_LOSS = ("loss", "margin", "mining")
_OF_OPTIMISER = (
    *("optimizer", "learning_rate", "weight_decay", "backbone_lr_factor", "scheduler"),
    *("classification_weight", *_OF_LOSS),
)


class Labelled(NamedTuple):
    """Labelled data has each domain's samples, the classes, and the class number of each row."""

    domains: list[Any]
    names: Array
    codes: Array


class Constrained(NamedTuple):
    """Constrained data has samples, and the supervision of their pairs or triplets."""

    domains: list[Any]
    supervise: partial[Any]  # it still needs a hold-out and a generator


class Continuation(NamedTuple):
    """A continuation holds what a further partial_fit takes up, besides the towers."""

    classes: list[Any]
    criterion: Criterion
    optimiser: dict[str, Any] | None
    parameters: dict[str, str]


class Fit:
    """A fit trains the towers of ``model``, and sets its fitted attributes."""

    def __init__(
        self,
        model: Any,
        data: Labelled | Constrained,
        validation: Labelled | None,
        is_partial: bool,
        classes: Any,
    ) -> None:
        # torch's optimisers import this on first use, which is no part of a time budget.
        import_module("torch._dynamo")
        self._started, self._group = time.perf_counter(), ProcessGroup(choose_device(model.device))
        self._model, self._data, self._validation_data = model, data, validation
        self._is_partial, self._path = is_partial, None if is_partial else model.checkpoint
        self._is_warm = (model.warm_start or is_partial) and hasattr(model, "network_")
        self._last = getattr(model, "_continuation", None) if is_partial else None
        self._head = model.head_ if self._is_warm else None
        self._classes, self._labels = self._number_classes(classes)
        self._stopping = choices.choose_stopping(
            model, self._labels, validation is not None, self._is_warm, is_partial
        )
        # A head that does not train to the end of a schedule is linear, and moves slowly.
        is_head = choices.trains_only_a_head(model)
        self._is_gentle = is_head and (self._stopping.is_early or is_partial)
        settings = model.get_params() | {"early_stopping": self._stopping.is_early}
        compared = _OF_OPTIMISER if self._path is None else settings.keys() - set(_INCIDENTAL)
        self._parameters = {name: describe(settings[name]) for name in compared}
        self._saved = saved = self._group.broadcast(read_checkpoint(self._path))
        seed = saved["seed"] if saved else int(make_generator(model.random_state).integers(2**63))
        self._seed = self._group.broadcast(seed)
        self._generator = np.random.default_rng(self._seed)

    def _number_classes(self, classes: Any) -> tuple[list[Any], Array | None]:
        if not isinstance(data := self._data, Labelled):
            objective.check_needs_no_labels(self._model)
            return [], None
        known = self._last.classes if self._last and self._last.classes else None
        if self._is_partial and known is None:
            known = objective.declared_classes(self._model, classes)
        return objective.number_classes(self._model, data.names, data.codes, known)

    def _continues(self, names: tuple[str, ...]) -> bool:
        last = self._last
        return last is not None and all(last.parameters[n] == self._parameters[n] for n in names)

    def _supervise(self, hold_out: HoldOut) -> Any:
        if isinstance(self._data, Constrained):
            return self._data.supervise(hold_out, self._generator)
        assert self._labels is not None
        sizes = self._model.batch_size, self._model.n_per_class
        is_b = self._model._in_second_domain(self._data.domains)
        return LabelSupervision(self._labels, *sizes, hold_out, self._generator, is_b)

    def _open_towers(self) -> list[tuple[Tower, BatchLoader]]:
        if self._is_warm:
            return self._model._resume_towers(self._data.domains)
        requested = self._model._requested_config()
        if self._is_gentle and requested.width is None:
            requested = replace(requested, width=0)
        return self._model._build_towers(self._data.domains, requested)

    def _for_training(self, tower: Tower, loader: BatchLoader, samples: Any) -> BatchLoader:
        model = self._model
        if tower.config.frozen:
            paused = time.perf_counter()
            sizes = model.batch_size, model.n_workers
            loader = frozen_features(tower, loader, self._group.device, *sizes)
            self._started += time.perf_counter() - paused
        elif decodes_files(tower, samples):
            n_caches = max(1, model.n_workers) * len(self._data.domains)
            n_caches *= 1 + (self._validation_data is not None)
            loader = cached(loader, model.cache_size * 1e6 / n_caches)
        return loader

    def _prepare(self, towers: list[Tower], supervision: Any, seconds: float | None) -> Trainer:
        """Start the towers' weights, and build their trainer. ``seconds`` limits it."""
        model, device, stopping = self._model, self._group.device, self._stopping
        last = self._last.criterion if self._last and self._continues(_OF_LOSS) else None
        sizes = towers[0].config.n_components, len(self._classes)
        criterion = objective.build_criterion(model, *sizes, last, self._head)
        if not self._is_warm:
            options = getattr(model, "shared_", False), device, model.batch_size
            start_from_data(towers, self._loaders, supervision.rows, *options)
        encoders: list[Any] = list(map(trained_part, towers))
        self._noise = choices.set_input_noise(model.input_noise, encoders)
        config = TrainingConfig(
            choices.choose_optimisation(model, encoders, self._is_gentle, self._is_partial),
            Budget.of(model.max_epochs, seconds, supervision.n_batches, self._is_gentle),
            self._seed,
            choices.choose_precision(model.precision, encoders, device),
            model.n_iter_no_change if stopping.is_early else None,
            *(model.batch_size, model.remine_every, model.n_workers, model.n_jobs, model.verbose),
        )
        if self._is_partial:
            config = replace(config, budget=Budget(math.inf, math.inf))
        augmenter = Augmenter(self._augmentations, supervision)
        if self._is_partial and self._is_warm:
            augmenter.keep(getattr(model, "augment_", None))
        loader = concatenate_loaders(self._loaders)
        trainer = Trainer(encoders, criterion, loader, supervision, augmenter, config, self._group)
        has_learned = self._is_warm or towers[0].config.kind == "pretrained" or stopping.from_start
        if has_learned and last is None and model.loss in [*PROXY_LOSSES]:
            objective.start_proxies(criterion.loss, supervision, trainer.embed)
        return trainer

    def _seconds_left(self, share: float) -> float | None:
        if self._model.max_time is None:
            return None
        spent = self._group.broadcast(time.perf_counter() - self._started)
        return share * (self._model.max_time - spent)

    def _add_validation(self, trainer: Trainer, towers: list[Tower]) -> None:
        if (data := self._validation_data) is not None:
            if np.bincount(data.codes).max() < 2:
                raise ValueError("Each class of y_val has one sample, so nothing can be scored.")
            every_row, scoring = np.ones(len(data.codes), bool), self._stopping.hold_out.scoring
            validation = validation_of(data.codes, every_row, scoring, self._generator)
            both = zip(towers, data.domains, strict=True)
            loader = concatenate_loaders([self._for_training(t, t.open(X), X) for t, X in both])
            trainer.validate = partial(validation.score, partial(trainer.embed, loader=loader))
        elif trainer.supervision.validation is not None:
            trainer.validate = partial(trainer.supervision.validation.score, trainer.embed)

    def _call_back(self, history: list[Entry]) -> bool:
        self._model.history_, entry = history, history[-1]
        self._model.network_.eval()
        answers = [callback(self._model, entry) for callback in self._model._callbacks()]
        # A checkpoint and a saved file hold plain values only.
        entry |= {key: value.tolist() for key, value in entry.items() if hasattr(value, "tolist")}
        return any(answer is True or answer is np.True_ for answer in answers)

    def _checkpointer(self, trainer: Trainer) -> Checkpointer:
        data: list[Any] = [*self._data.domains, *(self._validation_data or ())]
        data += self._data.supervise.args if isinstance(self._data, Constrained) else [self._labels]
        rows = trainer.supervision.draw(copy.deepcopy(self._generator))
        identity = {
            "seed": self._seed,
            "parameters": self._parameters,
            "data": digest_of(data),
            "rows": [sum(loader.n_rows for loader in self._loaders), *rows.tolist()],
            "probe": torch.from_numpy(trainer.embed(rows[:8])),
        }
        return Checkpointer(self._path, self._model.checkpoint_every, identity)

    def _train(self, trainer: Trainer, towers: list[Tower]) -> None:
        model, checkpointer, n_epochs = self._model, None, math.inf
        self._add_validation(trainer, towers)
        if model._callbacks():
            model._store(towers, trainer.criterion.loss)
            trainer.end_epoch = self._call_back
        trainer.best.tolerance = self._stopping.tolerance
        if self._stopping.from_start:
            trainer.score_start()
        if self._path is not None:
            checkpointer = self._checkpointer(trainer)
            if self._saved is not None:
                checkpointer.resume(trainer, self._saved)
        setup = time.perf_counter() - self._started
        if self._is_partial:
            if self._is_warm:
                trainer.start_at(TrainingState(list(model.history_), model.n_steps_))
                setup += model.history_[-1]["seconds"]
            if self._last and self._last.optimiser and self._continues(_OF_OPTIMISER):
                trainer.optimisation.load_state_dict(copy.deepcopy(self._last.optimiser))
            n_epochs = len(trainer.state.history) + 1
        elif (seconds := self._seconds_left(0.5 if self._stopping.refits else 1)) is not None:
            budget = trainer.config.budget._replace(seconds=max(1e-9, seconds))
            trainer.config = replace(trainer.config, budget=budget)
        trainer.run(setup, checkpointer if self._group.rank == 0 else None, n_epochs)

    def run(self) -> None:
        model, stopping, device = self._model, self._stopping, self._group.device
        supervision, domains = self._supervise(stopping.hold_out), self._data.domains
        with seeded(self._generator, device):
            built = self._open_towers()
            self._loaders = [self._for_training(*b, X) for b, X in zip(built, domains, strict=True)]
            self._augmentations = model._augmentations(built, supervision)
            towers = [tower for tower, _ in built]
            for tower in towers:
                tower.encoder.mirror = False
                if model.mirror not in ("auto", False) and not tower.can_mirror:
                    raise ValueError("mirror=True needs images, and a network that is not frozen.")
            spare = copy_towers(towers) if stopping.refits else None
            first = trainer = self._prepare(towers, supervision, model.max_time)
        self._train(first, towers)
        if spare is not None:
            towers = spare
            with seeded(self._generator, device):
                trainer = self._prepare(towers, self._supervise(HoldOut()), self._seconds_left(1))
            trainer.config = replace(trainer.config, patience=None)
            trainer.run(n_epochs=first.best.epoch)
        if not self._is_partial:
            loss = trainer.criterion.loss
            warn_if_collapsed(trainer.supervision, trainer.embed, loss, model.batch_size)
        self._store(towers, trainer)
        self._record(first, trainer)

    def _store(self, towers: list[Tower], trainer: Trainer) -> None:
        model, stored, cpu = self._model, [], torch.device("cpu")
        optimiser = trainer.optimisation.state_dict() if self._is_partial else None
        trainer.trainable.cpu().eval()
        for tower, augment in zip(towers, trainer.augmenter.resolved, strict=True):
            flips = isinstance(augment, Augmentation) and augment.flip is True
            mirror = flips if model.mirror == "auto" else bool(model.mirror)
            tower.encoder.eval().mirror = mirror
            stored.append(tower._replace(config=replace(tower.config, mirror=mirror)))
        model._store(stored, trainer.criterion.loss)
        model.loss_ = trainer.criterion.loss
        classes = self._classes if self._is_partial or objective.learns_classes(model) else []
        optimiser = optimiser and to_device(optimiser, cpu)
        model._continuation = Continuation(classes, trainer.criterion, optimiser, self._parameters)

    def _record(self, first: Trainer, last: Trainer) -> None:
        """Set the attributes that say what was chosen, and how training went."""
        model, stopping, config = self._model, self._stopping, first.config
        supervision, is_scored = first.supervision, first.validate is not None
        sampler = getattr(last.supervision, "sampler", None)
        split = getattr(supervision, "split", "rows") if stopping.hold_out.fraction else None
        optimizer, scheduler = config.optimisation.optimizer, config.optimisation.scheduler
        vars(model).update(
            history_=first.state.history,
            n_iter_=len(first.state.history),
            n_steps_=last.state.n_steps,
            best_epoch_=first.best.epoch if stopping.is_early else None,
            best_validation_score_=first.best.score if stopping.is_early else None,
            augment_=model._by_tower(last.augmenter.resolved),
            input_noise_=model._by_tower(self._noise),
            margin_=_plain_number(getattr(last.criterion.loss, "margin", None)),
            n_per_class_=sampler and sampler.n_per_class,
            optimizer_=optimizer if isinstance(optimizer, str) else "custom",
            learning_rate_=first.optimisation.peak_rate,
            weight_decay_=float(first.optimisation.weight_decay),
            scheduler_=scheduler if isinstance(scheduler, str) else "custom",
            max_epochs_=config.budget.n_epochs(supervision.n_batches),
            early_stopping_=stopping.is_early,
            validation_split_=split,
            scoring_=stopping.hold_out.scoring if is_scored else None,
            score_tolerance_=stopping.tolerance,
            refit_=stopping.refits,
            device_=str(self._group.device),
            precision_=config.precision,
        )


def _plain_number(value: Any) -> float | None:
    return float(value) if isinstance(value, int | float | np.number) else None
