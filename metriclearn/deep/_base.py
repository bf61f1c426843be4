"""This module holds what the one-tower and the two-tower estimator share."""

import copy
import time
from collections.abc import Callable
from dataclasses import KW_ONLY, fields, replace
from functools import partial
from numbers import Real
from os import PathLike
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from sklearn.base import clone
from sklearn.utils import Tags, check_array
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted
from torch import nn

from metriclearn._linalg import BLOCK_ENTRIES
from metriclearn._threads import row_blocks
from metriclearn._torch_devices import choose_device
from metriclearn._typing import Array
from metriclearn._validation import (
    check_complete,
    check_count,
    check_flag,
    check_number,
    check_option,
    make_generator,
)
from metriclearn.base import MetricLearner, estimator_parameters
from metriclearn.deep import losses
from metriclearn.deep._checkpoints import digest_of, read_checkpoint
from metriclearn.deep._devices import copy_on, embed, seeded
from metriclearn.deep._multi_tower import MultiTowerNetwork, concatenate_loaders
from metriclearn.deep._process_group import ProcessGroup
from metriclearn.deep._readers.images import ImageReader
from metriclearn.deep._readers.samples import BatchLoader
from metriclearn.deep._saving import export_state, restore_state
from metriclearn.deep._supervision import Criterion, LabelSupervision, Supervision
from metriclearn.deep._towers import (
    NETWORKS,
    Tower,
    TowerConfig,
    cache_frozen_features,
    initialise_from_data,
)
from metriclearn.deep._training import Trainer, TrainingConfig
from metriclearn.deep.augmentation import Augmentation
from metriclearn.deep.miners import MINING
from metriclearn.deep.pretrained import Pretrained

HEADS = ("logistic", "chi2")
LOSSES: dict[str, Callable[..., losses.Loss]] = {
    "triplet": losses.TripletLoss,
    "contrastive": losses.ContrastiveLoss,
    "cosine": losses.CosineLoss,
    "multi_similarity": losses.MultiSimilarityLoss,
    "supcon": losses.SupConLoss,
}
# It holds the labels or constraints, and is called with the share to hold out and a generator.
Supervise = partial[Any]


def check_network(name: str, network: Any) -> None:
    if not isinstance(network, nn.Module | Pretrained) and network not in NETWORKS:
        raise ValueError(
            f"{name} must be a torch module, a Pretrained or one of "
            f"{', '.join(map(repr, NETWORKS))}, not {network!r}."
        )


@estimator_parameters
class BaseSiamese(MetricLearner):
    """This base class declares the shared parameters, and trains and runs the towers."""

    _stored = ("_towers", "head_", "history_", "n_iter_", "n_steps_", "best_validation_score_")
    _transient = ("network_",)
    _export_state, _restore_state = export_state, restore_state

    network: Any = "auto"
    _: KW_ONLY
    n_components: int | None = 128
    normalize: bool = True
    loss: str = "supcon"
    margin: float | None = None
    mining: str = "semi-hard"
    remine_every: int | None = None
    classification_weight: float = 0.0
    width: int | None = None
    image_size: int | tuple[int, int] | None = None
    augment: Any = "auto"
    batch_size: int = 128
    n_per_class: int = 4
    learning_rate: float | None = None
    max_epochs: int | None = None
    max_time: float | None = None
    early_stopping: bool = False
    validation_fraction: float = 0.1
    n_iter_no_change: int = 10
    warm_start: bool = False
    checkpoint: str | PathLike | None = None
    checkpoint_every: int = 500
    device: Any = "auto"
    n_jobs: int | None = None
    verbose: bool = False
    random_state: Any = None

    def _check_parameters(self) -> None:
        check_network("network", self.network)
        check_option("loss", self.loss, [*LOSSES, *HEADS])
        check_option("mining", self.mining, MINING)
        for name in ("n_components", "remine_every", "width", "max_epochs"):
            check_count(name, getattr(self, name), allow_none=True)
        for name in ("batch_size", "n_per_class", "n_iter_no_change", "checkpoint_every"):
            check_count(name, getattr(self, name))
        for name in ("normalize", "early_stopping", "warm_start", "verbose"):
            check_flag(name, getattr(self, name))
        for name in ("margin", "learning_rate", "max_time"):
            if getattr(self, name) is not None:
                check_number(name, getattr(self, name), allow_low=name == "margin")
        check_number("classification_weight", self.classification_weight, allow_low=True)
        check_number("validation_fraction", self.validation_fraction, high=1)
        if not (callable(self.augment) or self.augment in ("auto", True, False, None)):
            raise ValueError(f"augment must be 'auto', False or a callable, not {self.augment!r}.")

    def _image_size(self) -> tuple[int, int] | None:
        if self.image_size is None:
            return None
        sides = [self.image_size] * 2 if np.ndim(self.image_size) == 0 else self.image_size
        if np.shape(sides) != (2,):
            raise ValueError(f"image_size must be a side or (height, width), not {sides!r}.")
        height, width = np.asarray(sides).tolist()
        check_count("image_size", height)
        check_count("image_size", width)
        return height, width

    def _requested_config(self) -> TowerConfig:
        is_chi2 = self.loss == "chi2"
        return TowerConfig("", self.n_components or 0, self.width, bool(self.normalize), is_chi2)

    def _build_towers(self, domains: list[Any]) -> list[tuple[Tower, BatchLoader]]:
        raise NotImplementedError

    def _resume_towers(self, domains: list[Any]) -> list[tuple[Tower, BatchLoader]]:
        last, requested = self._towers[0].config, self._requested_config()
        if (requested.n_components or last.n_components, requested.width) != (
            last.n_components,
            last.width,
        ) or (requested.normalize, requested.non_negative) != (last.normalize, last.non_negative):
            raise ValueError(
                "warm_start=True needs the n_components, width and normalize of the last fit, and "
                "cannot move to or from loss='chi2'. Set warm_start=False to start afresh."
            )
        # A copy, so that a failed fit leaves the last one whole.
        towers = zip(copy.deepcopy(self._towers), domains, strict=True)
        return [(tower, tower.open(samples)) for tower, samples in towers]

    def _criterion(self, supervision: Supervision, n_components: int, is_warm: bool) -> Criterion:
        loss: losses.Loss
        if is_warm and self.head_ is not None and self.head_.kind == self.loss:
            loss = copy.deepcopy(self.head_)
        elif self.loss in HEADS:
            loss = losses.VerificationLoss(n_components, self.loss)
        else:
            options: dict[str, Any] = {} if self.margin is None else {"margin": self.margin}
            options |= {"mining": self.mining} if self.loss == "triplet" else {}
            loss = LOSSES[self.loss](**options)
        classifier = None
        if self.classification_weight:
            assert isinstance(supervision, LabelSupervision)
            classifier = losses.ClassificationLoss(n_components, supervision.codes.max() + 1)
        return Criterion(loss, classifier, self.classification_weight)

    def _augmentation(self, tower: Tower, loader: BatchLoader) -> Callable | None:
        augment = self.augment
        if augment in ("auto", True):
            reads_images = isinstance(tower.reader, ImageReader)
            augment = Augmentation() if reads_images and not tower.config.frozen else None
        elif augment and tower.config.frozen:
            raise ValueError("augment cannot act on frozen features, which are computed only once.")
        if isinstance(augment, Augmentation):
            probe = loader.take(np.zeros(1, np.intp))
            if not isinstance(probe, torch.Tensor) or probe.ndim != 4:
                raise ValueError("Augmentation needs batches of (n, channels, height, width).")
            augment = clone(augment)  # training resolves what is "auto"
        return augment or None

    def _augmentations(
        self, built: list[tuple[Tower, BatchLoader]], supervision: Supervision
    ) -> list[Callable | None]:
        return [self._augmentation(*pair) for pair in built]

    def _defining_parameters(self) -> dict[str, str]:
        """Return the parameters that a checkpoint must share. Objects are left out."""
        free = ("checkpoint", "checkpoint_every", "device", "n_jobs", "verbose")
        return {
            name: str(value)
            for name, value in self.get_params().items()
            if name not in free and isinstance(value, str | Real | tuple | None)
        }

    def _train(self, domains: list[Any], supervise: Supervise) -> None:
        started, group = time.perf_counter(), ProcessGroup(choose_device(self.device))
        saved, device = group.broadcast(read_checkpoint(self.checkpoint)), group.device
        seed = saved["seed"] if saved else int(make_generator(self.random_state).integers(2**63))
        generator = np.random.default_rng(seed := group.broadcast(seed))
        supervision = supervise(self.validation_fraction if self.early_stopping else 0, generator)
        for name in ("classification_weight", "remine_every"):
            if getattr(self, name) and not isinstance(supervision, LabelSupervision):
                raise ValueError(f"{name} needs class labels. Use fit, or leave it unset.")
        is_warm = self.warm_start and hasattr(self, "network_")
        with seeded(generator, device):
            built = self._resume_towers(domains) if is_warm else self._build_towers(domains)
            criterion = self._criterion(supervision, built[0][0].config.n_components, is_warm)
            paused = time.perf_counter()
            parts = [cache_frozen_features(*pair, device, self.batch_size) for pair in built]
            started += time.perf_counter() - paused
            if not is_warm:
                initialise_from_data(parts, getattr(self, "shared_", False))
            augmentations = self._augmentations(built, supervision)

        config = TrainingConfig(*(getattr(self, field.name) for field in fields(TrainingConfig)))
        model = MultiTowerNetwork([encoder for encoder, _ in parts], augmentations)
        loader = concatenate_loaders([loader for _, loader in parts])
        is_aligned = getattr(self, "aligned_", False)
        trainer = Trainer(
            model, criterion, loader, supervision, config, group, generator, is_aligned
        )
        origin = {"seed": seed, "parameters": self._defining_parameters()}
        if self.checkpoint is not None:
            origin["data"] = digest_of([*domains, *supervise.args])
        state = trainer.run(started, origin, saved)
        towers = []
        for (tower, _), augment in zip(built, augmentations, strict=True):
            tower.encoder.eval().mirror = isinstance(augment, Augmentation) and augment.flip is True
            towers.append(tower._replace(config=replace(tower.config, mirror=tower.encoder.mirror)))
        self._store(towers, criterion.loss if self.loss in HEADS else None)
        self.history_, self.n_steps_ = state.history, state.n_steps
        self.n_iter_ = len(state.history)
        self.best_validation_score_ = state.best_score if self.early_stopping else None

    def _store(self, towers: list[Tower], head: Any) -> None:
        self._towers: list[Tower] = towers
        self.head_: losses.VerificationLoss | None = head
        encoders = [tower.encoder for tower in towers]
        self.network_ = encoders[0] if len(towers) == 1 else nn.ModuleList(encoders)

    def _embed_domain(self, samples: Any, domain: int) -> Array:
        tower, device = self._towers[domain], choose_device(self.device, required=False)
        network = copy_on(tower.encoder, device)
        embeddings = embed(network, tower.open(samples), device, self.batch_size)
        if not np.isfinite(embeddings).all():
            raise ValueError("An embedding is not finite. Is X on the scale of the training data?")
        return embeddings

    @property
    def _n_features_out(self) -> int:
        return self._towers[0].config.n_components

    @available_if(lambda self: getattr(self, "head_", self.loss in HEADS))
    def score_embeddings(self, U: ArrayLike, V: ArrayLike) -> Array:
        """Apply the trained "logistic" or "chi2" head to stored embeddings, row by row.

        Parameters
        ----------
        U, V : array-like of shape (n_pairs, n_components)
            Results of ``transform``. Either may be a single row, to compare with all the others.

        Returns
        -------
        ndarray of shape (n_pairs,)
            The log-odds that the two match, if both kinds of pair were equally common.
        """
        check_is_fitted(self, "head_")
        assert self.head_ is not None
        rules = {"dtype": np.float32, "ensure_non_negative": self.head_.kind == "chi2"}
        first, second = (check_array(check_complete(rows), **rules) for rows in (U, V))
        if not first.shape[1] == second.shape[1] == self._n_features_out:
            raise ValueError(f"U and V must be embeddings, of {self._n_features_out} numbers each.")
        first, second = np.broadcast_arrays(first, second)
        with torch.no_grad():
            scores = [
                self.head_.compare(torch.tensor(first[block]), torch.tensor(second[block]))
                for block in row_blocks(len(first), BLOCK_ENTRIES // first.shape[1])
            ]
        return torch.cat(scores).numpy()

    score_encodings = score_embeddings  # the released name

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.transformer_tags.preserves_dtype = ["float32"]
        return tags
