"""This module resolves an estimator's parameters for one fit. docs/training.md lists the rules."""

import copy
import math
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy import sparse
from torch import nn

from metriclearn._samples import count
from metriclearn._typing import Array
from metriclearn._validation import read_labels
from metriclearn.deep._auxiliary import Auxiliary
from metriclearn.deep._backbones import Backbone
from metriclearn.deep._devices import supports_bfloat16
from metriclearn.deep._parameters import SiameseParameters
from metriclearn.deep._readers.samples import kind_to_fit
from metriclearn.deep._towers import N_COMPONENTS
from metriclearn.deep._training.budget import Budget
from metriclearn.deep._training.checkpoints import comparable, describe, digest_of
from metriclearn.deep._training.criterion import HEADS, LOSSES, PROXY_LOSSES, Criterion
from metriclearn.deep._training.optimisation import TAKE_MUON, OptimisationConfig
from metriclearn.deep._training.supervision import LabelSupervision, Supervision
from metriclearn.deep._training.trainer import Entry, TrainingConfig
from metriclearn.deep._training.validation import (
    MANY_CLASSES,
    HoldOut,
    hold_out_labelled,
    linked_classes,
    n_classes_to_hold_out,
)
from metriclearn.deep.losses import ClassificationLoss, VerificationLoss
from metriclearn.deep.networks import CNN, MLP, SequenceNetwork, SignalNetwork, TextNetwork
from metriclearn.validation import distinct_rows, find_copies, pair_units

# A head that stops early moves slowly, so that an epoch does not step past the best weights.
# Its rate is this over the root of its number of inputs, which turns each row by 1% at most.
HEAD_STEP = 0.01
# A few held-out classes cannot tell closer scores apart, and trained ones gain from more steps.
HEAD_TOLERANCE = 0.005
# With fewer, none can be spared to show what a head does to others, so it takes few steps.
FEWEST_CLASSES, FEWEST_PAIRS, BRIEF_STEPS = 5, 20, 10
# The attribute in which each network keeps the strength of its input noise.
_NOISE = {MLP: "noise", SignalNetwork: "noise", TextNetwork: "dropout", SequenceNetwork: "masking"}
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
    groups: Array | None = None  # of rows that a hold-out must not part
    auxiliary: Auxiliary | None = None


class Constrained(NamedTuple):
    """Constrained data has samples, and the supervision of their pairs or triplets."""

    domains: list[Any]
    supervise: partial[Any]  # it still needs a hold-out and a generator
    similar: Array  # the pairs of rows that training draws together
    dissimilar: Array | None = None  # if they are listed apart from those

    def n_of_rarer_kind(self, copies: Any) -> int:
        """Count the distinct similar pairs, or the dissimilar ones if they are fewer."""
        kinds = [pairs for pairs in (self.similar, self.dissimilar) if pairs is not None]
        return min(int(pair_units(copies[pairs]).max(initial=-1)) + 1 for pairs in kinds)


class Continuation(NamedTuple):
    """A continuation holds what a further partial_fit takes up, and a saved file does not keep."""

    classes: list[Any]
    criterion: Criterion
    optimiser: dict[str, Any] | None
    parameters: dict[str, str]


class EarlierFit(NamedTuple):
    """This is what a warm start or a partial_fit needs of the last fit, besides its towers."""

    head: VerificationLoss | None
    history: list[Entry]
    n_steps: int
    augment: Any
    continuation: Continuation | None


class Stopping(NamedTuple):
    """This record says whether a fit stops early, on what data, and what it does afterwards."""

    is_early: bool
    hold_out: HoldOut
    refits: bool
    from_start: bool  # whether the untrained weights compete
    tolerance: float
    most_steps: float  # finite for a head that has too few classes to stop early


def _copies_in(samples: Any) -> Array:
    """Number the samples so that copies share a number, as do near copies in an array."""
    if sparse.issparse(samples):
        return find_copies(samples)
    kind = kind_to_fit(samples)
    if hasattr(samples, "columns") or (kind == "table" and isinstance(samples, list)):
        with suppress(ValueError):  # rows of unequal length are compared exactly
            samples = np.asarray(samples)
    if isinstance(samples, np.ndarray) and samples.dtype.kind in "iuf":
        rows = samples.reshape(len(samples), -1)
        if np.isfinite([rows.min(), rows.max()]).all():  # the reader names a bad row
            return find_copies(rows)
    if kind == "text":
        samples = [" ".join(str(text).casefold().split()) for text in samples]
    digests = [digest_of([sample], kind == "images") for sample in comparable(samples)]
    return np.unique(digests, return_inverse=True)[1]


class Plan:
    """A plan makes the choices of one fit. It reads the parameters, and changes nothing."""

    def __init__(
        self,
        parameters: SiameseParameters,
        data: Labelled | Constrained,
        validation: Labelled | None,
        earlier: EarlierFit | None,
        is_partial: bool,
        classes: Any,
    ) -> None:
        self.parameters, self.data, self.validation = parameters, data, validation
        self.auxiliary = data.auxiliary if isinstance(data, Labelled) else None
        self.earlier, self.is_partial = earlier, is_partial
        self.checkpoint = None if is_partial else parameters.checkpoint
        self._last = earlier.continuation if earlier and is_partial else None
        self.classes, self.labels = self._number_classes(classes)
        self._is_new_head = parameters._trains_only_a_head() and earlier is None
        # The classes that a head is guarded by. Similar pairs may stand for them.
        self._guarding = self.labels
        if self._is_new_head and isinstance(data, Constrained):
            self._guarding = linked_classes(data.similar, count(data.domains[0]))
        self.stopping = self._choose_stopping()
        # A head that does not train to the end of a schedule is linear, and moves slowly.
        is_cut_short = self.stopping.is_early or self.stopping.most_steps < math.inf or is_partial
        self.is_gentle = parameters._trains_only_a_head() and is_cut_short
        settings = parameters.get_params() | {"early_stopping": self.stopping.is_early}
        if settings["n_components"] == "auto" and not self.is_gentle:
            settings["n_components"] = N_COMPONENTS
        compared = _OF_OPTIMISER if self.checkpoint is None else settings.keys() - set(_INCIDENTAL)
        self.description = {name: describe(settings[name]) for name in compared}

    def _number_classes(self, declared: Any) -> tuple[list[Any], Array | None]:
        """Return all the classes so far, and each row's position among them.

        A loss object gets sorted classes, as its own weights may expect. Otherwise they are in
        order of appearance, so that their names do not matter.
        """
        parameters, data = self.parameters, self.data
        if not isinstance(data, Labelled):
            parameters._check_needs_no_labels()
            return [], None
        known = self._last.classes if self._last else []
        if self.is_partial and not known and declared is not None:
            known = read_labels(declared)[0].tolist()
        order = np.argsort(np.unique(data.codes, return_index=True)[1])
        present = (data.names if callable(parameters.loss) else data.names[order]).tolist()
        numbers = {name: number for number, name in enumerate(known)}
        new = [name for name in present if name not in numbers]
        if new and self.is_partial and parameters._learns_classes():
            raise ValueError(
                f"This loss has weights for each class, and none for {new[0]!r}. The first call of "
                "partial_fit needs classes, listing them all. Or use fit with warm_start=True."
            )
        numbers |= {name: number for number, name in enumerate(new, start=len(numbers))}
        return list(numbers), np.array([numbers[name] for name in data.names.tolist()])[data.codes]

    def _kept_together(self) -> HoldOut:
        """Find the rows that no hold-out may part."""
        first, *others = map(_copies_in, self.data.domains)
        copies = np.concatenate([first, *(len(first) + other for other in others)])
        return HoldOut(copies=copies, groups=getattr(self.data, "groups", None))

    def _choose_stopping(self) -> Stopping:
        given, labels, has_validation_data = self.parameters, self._guarding, bool(self.validation)
        is_new_head, can_hold_out_pairs = self._is_new_head, False
        may_stop = bool(given.early_stopping) and not self.is_partial
        hold_out, n_classes, most_steps = HoldOut(), 0, math.inf
        if is_new_head and labels is not None:
            n_classes = int(np.count_nonzero(np.bincount(labels) > 1))
            if may_stop and not has_validation_data:
                n_classes = n_classes_to_hold_out(labels, hold_out := self._kept_together())
                if n_classes < FEWEST_CLASSES and given.early_stopping == "auto":
                    assert hold_out.copies is not None
                    # Only a class's further distinct rows teach anything.
                    n_further = len(distinct_rows(labels, hold_out.copies)) - labels.max()
                    most_steps = min(BRIEF_STEPS, int(n_further))
        elif is_new_head and may_stop and not has_validation_data:
            assert isinstance(self.data, Constrained)
            hold_out = self._kept_together()
            can_hold_out_pairs = self.data.n_of_rarer_kind(hold_out.copies) >= FEWEST_PAIRS
            if not can_hold_out_pairs and given.early_stopping == "auto":
                most_steps = BRIEF_STEPS
        guards = n_classes >= FEWEST_CLASSES
        if given.early_stopping == "auto":
            is_early = (has_validation_data or guards or can_hold_out_pairs) and may_stop
        elif (is_early := bool(given.early_stopping)) and self.is_partial:
            raise ValueError("partial_fit trains one epoch, so it cannot stop early.")
        holds_out = is_early and not has_validation_data
        split, scoring = given.validation_split, given.scoring
        if split == "auto" and guards:
            split = "classes"
        # Constraints that are held out one by one can only be scored as pairs.
        has_queries = self.labels is not None or not holds_out or split == "classes"
        if scoring == "auto":
            scoring = "map_at_r" if guards and has_queries else "auc"
        if holds_out and labels is None and split == "classes":
            raise ValueError("validation_split='classes' needs class labels. Use fit, or X_val.")
        if scoring == "map_at_r" and not has_queries:
            raise ValueError("scoring='map_at_r' needs class labels. Use fit, or X_val.")
        refits = holds_out and (is_new_head if given.refit == "auto" else bool(given.refit))
        if not holds_out:
            hold_out = HoldOut()
        elif hold_out.copies is None:
            hold_out = self._kept_together()
        fraction = given.validation_fraction * holds_out
        hold_out = hold_out._replace(fraction=fraction, split=split, scoring=scoring)
        if (tolerance := given.score_tolerance) == "auto":
            is_cautious = holds_out and guards and n_classes < MANY_CLASSES
            tolerance = HEAD_TOLERANCE * (is_new_head and not is_cautious)
        from_start = is_early and is_new_head
        return Stopping(is_early, hold_out, refits, from_start, float(tolerance), most_steps)

    def _continuing(self, names: tuple[str, ...]) -> Continuation | None:
        """Return the last call's continuation, unless one of these parameters has changed."""
        last = self._last
        is_same = last and all(last.parameters[name] == self.description[name] for name in names)
        return last if is_same else None

    @property
    def optimiser_state(self) -> dict[str, Any] | None:
        last = self._continuing(_OF_OPTIMISER)
        return copy.deepcopy(last.optimiser) if last else None

    @property
    def has_new_proxies(self) -> bool:
        return self.parameters.loss in [*PROXY_LOSSES] and not self._continuing(_OF_LOSS)

    def continuation(self, criterion: Criterion, optimiser: dict[str, Any] | None) -> Continuation:
        keeps_classes = self.is_partial or self.parameters._learns_classes()
        return Continuation(self.classes * keeps_classes, criterion, optimiser, self.description)

    def supervision(self, hold_out: HoldOut, generator: np.random.Generator) -> Supervision:
        if isinstance(self.data, Constrained):
            if not hold_out.fraction or hold_out.split != "classes":
                return self.data.supervise(hold_out, generator)
            assert self._guarding is not None
            rows, split, validation = hold_out_labelled(self._guarding, hold_out, generator)
            supervision = self.data.supervise(HoldOut(usable_rows=rows), generator)
            supervision.split, supervision.validation = split, validation
            return supervision
        assert self.labels is not None
        lengths = list(map(count, self.data.domains))
        is_second = np.repeat([False, True], lengths) if len(lengths) > 1 else None
        sizes = self.parameters.batch_size, self.parameters.n_per_class
        return LabelSupervision(self.labels, *sizes, hold_out, generator, is_second)

    def _new_loss(self, n_components: int) -> Any:
        given, head = self.parameters, self.earlier.head if self.earlier else None
        options: dict[str, Any] = {} if given.margin is None else {"margin": given.margin}
        if head is not None and head.kind == given._head_kind():
            return copy.deepcopy(head)
        if callable(given.loss):
            return copy.deepcopy(given.loss)
        if given.loss in HEADS:
            return VerificationLoss(n_components, given.loss)
        if given.loss in PROXY_LOSSES:
            return PROXY_LOSSES[given.loss](n_components, len(self.classes), **options)
        is_mined = given.loss == "triplet" and isinstance(given.mining, str)
        return LOSSES[given.loss](**options, **({"mining": given.mining} if is_mined else {}))

    def criterion(self, n_components: int) -> Criterion:
        """Build the criterion. The weights that an earlier one has trained carry on."""
        given, n_classes, last = self.parameters, len(self.classes), self._continuing(_OF_LOSS)
        if (most := max(given._nested_lengths(), default=0)) > n_components:
            raise ValueError(f"matryoshka_dims holds {most}, but an embedding has {n_components}.")
        loss = copy.deepcopy(last.criterion.loss) if last else self._new_loss(n_components)
        if isinstance(loss, ClassificationLoss) and (
            len(loss.directions) < n_classes or loss.directions.shape[1] != n_components
        ):
            raise ValueError(f"The loss needs {n_components=} and {n_classes=}.")
        classifier = copy.deepcopy(last.criterion.classifier) if last else None
        if given.classification_weight and classifier is None:
            classifier = ClassificationLoss(n_components, n_classes)
        miner = copy.deepcopy(given.mining) if callable(given.mining) else None
        nested = given._nested_lengths(), bool(given.normalize)
        return Criterion(loss, classifier, given.classification_weight, miner, *nested)

    def _optimisation(self, parts: list[nn.Module]) -> OptimisationConfig:
        given = self.parameters
        optimizer, rate, scheduler = given.optimizer, given.learning_rate, given.scheduler
        takes_muon = any(type(part) in TAKE_MUON for part in parts)
        if optimizer == "auto":
            optimizer = "muon" if takes_muon else "adamw"
        elif optimizer == "muon" and not takes_muon:
            raise ValueError("optimizer='muon' is for the 'cnn' and 'signal' networks.")
        if rate is None and self.is_gentle and not callable(optimizer):
            linear = next(part for part in parts if isinstance(part, nn.Linear))
            rate = HEAD_STEP / linear.in_features**0.5
        if scheduler == "auto":
            scheduler = "constant" if self.is_gentle or self.is_partial else "linear"
        elif self.is_partial and scheduler in ("linear", "cosine"):
            raise ValueError(f"{scheduler=} needs an end, which partial_fit does not know.")
        fixed = given.weight_decay, given.backbone_lr_factor
        return OptimisationConfig(optimizer, rate, *fixed, scheduler, given.scheduler_interval)

    def training(
        self, encoders: list[nn.Module], n_batches: int, seed: int, device: torch.device
    ) -> TrainingConfig:
        given, parts = self.parameters, [part for each in encoders for part in each.modules()]
        budget = Budget.of(given.max_epochs, given.max_time, n_batches, self.is_gentle)
        budget = budget._replace(n_steps=min(budget.n_steps, self.stopping.most_steps))
        if (precision := given.precision) == "auto":
            is_heavy = any(isinstance(part, CNN | Backbone) for part in parts)
            precision = "bfloat16" if is_heavy and supports_bfloat16(device) else "float32"
        return TrainingConfig(
            self._optimisation(parts),
            Budget(math.inf, math.inf) if self.is_partial else budget,
            seed,
            precision,
            given.n_iter_no_change if self.stopping.is_early else None,
            *(given.batch_size, given.remine_every, given.n_workers, given.n_jobs, given.verbose),
        )


def set_input_noise(noise: Any, encoders: list[nn.Module]) -> list[float]:
    """Give the encoders that noise unless it is "auto", and return what each one adds."""
    found = [[part for part in each.modules() if type(part) in _NOISE] for each in encoders]
    parts = [part for own in found for part in own]
    if noise != "auto":
        if noise and not parts:
            raise ValueError("This network adds no input noise. Use augment for that.")
        for part in parts:
            if _NOISE[type(part)] != "noise" and noise >= 1:
                raise ValueError("input_noise is the share of tokens to hide, so keep it below 1.")
            setattr(part, _NOISE[type(part)], float(noise))
    return [getattr(own[0], _NOISE[type(own[0])]) if own else 0.0 for own in found]
