"""This module holds what the one-tower and the two-tower estimator share."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import ArrayLike
from sklearn.utils import Tags, check_array
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted
from torch import nn

from metriclearn._linalg import BLOCK_ENTRIES
from metriclearn._threads import row_blocks
from metriclearn._torch_devices import choose_device
from metriclearn._typing import Array
from metriclearn._validation import check_complete
from metriclearn.deep._devices import copy_on, embed
from metriclearn.deep._heads import copy_towers
from metriclearn.deep._parameters import SiameseParameters
from metriclearn.deep._readers.samples import BatchLoader
from metriclearn.deep._saving import export_state, restore_state
from metriclearn.deep._towers import BOUNDED_WIDTH, N_COMPONENTS, Tower, TowerConfig
from metriclearn.deep._training.fit import Fit, Opened, Outcome
from metriclearn.deep._training.plan import Constrained, EarlierFit, Labelled, Plan
from metriclearn.deep._training.supervision import Supervision
from metriclearn.deep._training.trainer import TrainingState
from metriclearn.deep.augmentation import Augmentation
from metriclearn.deep.losses import VerificationLoss
from metriclearn.deep.networks import Encoder


class BaseSiamese(SiameseParameters):
    """This base class builds, keeps and runs the towers."""

    _stored: tuple[str, ...] = (
        *("_towers", "head_", "history_", "n_iter_", "n_steps_", "best_validation_score_"),
        # A version 1 file lacks these.
        *("best_epoch_?", "augment_?", "input_noise_?", "margin_?", "n_per_class_?"),
        *("optimizer_?", "learning_rate_?", "weight_decay_?", "scheduler_?", "max_epochs_?"),
        *("early_stopping_?", "validation_split_?", "scoring_?", "refit_?"),
        *("score_tolerance_?", "device_?", "precision_?"),
    )
    _transient = (
        *("network_", "network_type_", "width_", "image_size_", "pixel_range_", "mirror_"),
        *("n_components_", "loss_", "_continuation"),
    )
    _export_state, _restore_state = export_state, restore_state
    n_steps_: int

    def _requested_config(self, if_auto: int) -> TowerConfig:
        length = if_auto if self.n_components == "auto" else int(self.n_components or 0)
        is_chi2 = self._head_kind() == "chi2"
        return TowerConfig("", length, self.width, bool(self.normalize), is_chi2)

    def _build_towers(
        self, domains: list[Any], requested: TowerConfig
    ) -> list[tuple[Tower, BatchLoader]]:
        raise NotImplementedError

    def _resume_towers(self, domains: list[Any]) -> list[tuple[Tower, BatchLoader]]:
        last, requested = self._towers[0].config, self._requested_config(0)
        if (requested.n_components or last.n_components, requested.width) != (
            last.n_components,
            last.width or None,
        ) or (requested.normalize, requested.non_negative) != (last.normalize, last.non_negative):
            raise ValueError(
                "warm_start=True and partial_fit need the n_components, width and normalize of the "
                "last fit, and cannot move to or from loss='chi2'. Use fit with warm_start=False "
                "to start afresh."
            )
        # A copy, so that a failed fit leaves the last one whole.
        towers = zip(copy_towers(self._towers), domains, strict=True)
        return [(tower, tower.open(samples)) for tower, samples in towers]

    def _augmentation(self, tower: Tower, loader: BatchLoader) -> Callable | None:
        augment = self.augment
        if augment in ("auto", True):
            suits = tower.reads_images and tower.config.kind != "pretrained"
            return Augmentation() if suits and not tower.config.frozen else None
        if not callable(augment):
            return None
        if tower.config.frozen:
            raise ValueError("augment cannot act on frozen features, which are computed only once.")
        if isinstance(augment, Augmentation):
            probe = loader.take(np.zeros(1, np.intp))
            if not isinstance(probe, torch.Tensor) or probe.ndim != 4:
                raise ValueError("Augmentation needs batches of (n, channels, height, width).")
        return augment

    def _augmentations(
        self, built: list[tuple[Tower, BatchLoader]], supervision: Supervision
    ) -> list[Callable | None]:
        return [self._augmentation(*pair) for pair in built]

    def _open_towers(self, plan: Plan, supervision: Supervision) -> Opened:
        # A narrower head would drop what tells later classes apart.
        requested = self._requested_config(BOUNDED_WIDTH if plan.is_gentle else N_COMPONENTS)
        if plan.is_gentle and requested.width is None:
            requested = replace(requested, width=0)
        if plan.earlier is None:
            built = self._build_towers(plan.data.domains, requested)
        else:
            built = self._resume_towers(plan.data.domains)
        towers, loaders = map(list, zip(*built, strict=True))
        for tower in towers:
            tower.encoder.mirror = False
            if self.mirror not in ("auto", False) and not tower.can_mirror:
                raise ValueError("mirror=True needs images, and a network that is not frozen.")
        return Opened(towers, loaders, self._augmentations(built, supervision))

    def _end_epoch(self, towers: list[Tower], loss: Any, state: TrainingState) -> bool:
        """Show the callbacks a model that is fitted as far as training has come."""
        self._store(towers, loss)
        self.history_, self.n_steps_, entry = state.history, state.n_steps, state.history[-1]
        self.n_iter_, self.best_validation_score_ = len(state.history), None
        answers = [callback(self, entry) for callback in self._callbacks()]
        # A checkpoint and a saved file hold plain values only.
        entry |= {key: value.tolist() for key, value in entry.items() if hasattr(value, "tolist")}
        return any(answer is True or answer is np.True_ for answer in answers)

    def _by_tower(self, values: list[Any]) -> Any:
        return tuple(values) if self._has_two_domains else values[0]

    @torch.inference_mode(False)
    def _train(
        self,
        data: Labelled | Constrained,
        validation: Labelled | None,
        is_partial: bool = False,
        classes: Any = None,
    ) -> Outcome:
        earlier = None
        if (self.warm_start or is_partial) and hasattr(self, "network_"):
            optional = (getattr(self, name, None) for name in ("augment_", "_continuation"))
            earlier = EarlierFit(self.head_, self.history_, self.n_steps_, *optional)
        plan = Plan(self, data, validation, earlier, is_partial, classes)
        end_epoch = self._end_epoch if self._callbacks() else None
        outcome = Fit(plan, partial(self._open_towers, plan), end_epoch).run()
        self._continuation, self.loss_ = outcome.continuation, outcome.continuation.criterion.loss
        self._store(outcome.towers, self.loss_)
        for name, value in outcome.report._asdict().items():
            is_by_tower = name in ("augment", "input_noise")
            setattr(self, f"{name}_", self._by_tower(value) if is_by_tower else value)
        return outcome

    def _store(self, towers: list[Tower], loss: Any) -> None:
        self._towers: list[Tower] = towers
        self.head_ = loss if isinstance(loss, VerificationLoss) else None
        encoders = [tower.encoder for tower in towers]
        self.network_ = encoders[0] if len(towers) == 1 else nn.ModuleList(encoders)
        self.n_components_ = towers[0].config.n_components
        self.network_type_ = self._by_tower([tower.config.kind for tower in towers])
        self.mirror_ = self._by_tower([tower.config.mirror for tower in towers])
        self.width_ = self._by_tower([tower.width for tower in towers])
        self.image_size_ = self._by_tower([tower.image_size for tower in towers])
        self.pixel_range_ = self._by_tower([tower.pixel_range for tower in towers])

    def _embed_domain(
        self, samples: Any, domain: int, view: Callable[[Tower], nn.Module] | None = None
    ) -> Array:
        tower, device = self._towers[domain], choose_device(self.device, required=False)
        network, loader = copy_on(tower.encoder, device), tower.open(samples)
        if view is not None:
            network = view(tower._replace(encoder=cast(Encoder, network)))
        embeddings = embed(network, loader, device, self.batch_size, None, self.n_workers)
        if not np.isfinite(embeddings).all():
            raise ValueError("An embedding is not finite. Is X on the scale of the training data?")
        return embeddings

    @property
    def _n_features_out(self) -> int:
        return self._towers[0].config.n_components

    @available_if(lambda self: getattr(self, "head_", self._head_kind()))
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

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.transformer_tags.preserves_dtype = ["float32"]
        return tags
