"""This module holds the training loop."""

import copy
import time
import warnings
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from metriclearn._progress import progress_bar
from metriclearn._typing import Array
from metriclearn.deep._auto_augmentation import choose_flip_and_rotate90, has_auto_flip
from metriclearn.deep._backbones import Backbone
from metriclearn.deep._checkpoints import write_checkpoint
from metriclearn.deep._devices import embed, seeded, supports_bfloat16, to_device
from metriclearn.deep._multi_tower import Batch, MultiTowerNetwork
from metriclearn.deep._optimiser import Optimiser
from metriclearn.deep._paired_warps import draw_warps, warp
from metriclearn.deep._process_group import ProcessGroup
from metriclearn.deep._readers.samples import BatchLoader, evenly_spaced_rows
from metriclearn.deep._supervision import Criterion, LabelSupervision, Supervision
from metriclearn.deep.augmentation import Augmentation, rotate_together
from metriclearn.deep.networks import CNN

# With no limit given, a fit takes this many epochs, or this many steps if that is more.
DEFAULT_EPOCHS = 30
MIN_DEFAULT_STEPS = 150
FLIP_TEST_PROGRESS = 0.2


@dataclass(frozen=True)
class TrainingConfig:
    """The training config holds the estimator's parameters that steer the loop."""

    max_epochs: int | None
    max_time: float | None
    batch_size: int
    learning_rate: float | None
    n_iter_no_change: int
    remine_every: int | None
    checkpoint: Any
    checkpoint_every: int
    n_jobs: int | None
    verbose: bool


@dataclass
class TrainingState:
    """The training state holds the progress of a fit, and goes into each checkpoint."""

    history: list[dict[str, float]] = field(default_factory=list)
    n_steps: int = 0
    seconds: float = 0.0
    progress: float = 0.0
    losses: list[float] = field(default_factory=list)  # of the current epoch
    flip_and_rotate90: tuple[bool, bool] | None = None
    best_epoch: int = 0
    best_score: float = -np.inf
    best_weights: dict[str, Tensor] | None = None


class Trainer:
    """The trainer fits ``model`` and ``criterion`` in place, and leaves them on the CPU."""

    def __init__(
        self,
        model: MultiTowerNetwork,
        criterion: Criterion,
        loader: BatchLoader,
        supervision: Supervision,
        config: TrainingConfig,
        group: ProcessGroup,
        generator: np.random.Generator,
        is_aligned: bool,
    ) -> None:
        self._is_aligned, self._rotates = is_aligned, False
        # All towers and processes must rotate a batch alike, so the trainer does it for them.
        for augment in model.augmentations:
            if isinstance(augment, Augmentation) and augment.rotate90 == 1:
                self._rotates, augment.rotate90 = True, False
        self._model, self._criterion, self._loader = model, criterion, loader
        self._supervision, self._config = supervision, config
        self._group, self._device, self._generator = group, group.device, generator
        self._trainable = nn.ModuleList([model, criterion]).to(group.device)
        group.broadcast_state(self._trainable)
        self._wrapped = group.wrap(model)
        is_heavy = any(isinstance(part, CNN | Backbone) for part in model.modules())
        self._uses_bfloat16 = is_heavy and supports_bfloat16(group.device)
        self._optimiser = Optimiser(self._trainable, config.learning_rate)
        self._state = TrainingState()
        self._max_steps = (config.max_epochs or np.inf) * supervision.n_batches
        if config.max_epochs is None and config.max_time is None:
            self._max_steps = max(DEFAULT_EPOCHS * supervision.n_batches, MIN_DEFAULT_STEPS)

    def _embed_rows(self, rows: Array, loader: BatchLoader | None = None) -> Array:
        self._group.broadcast_state(self._model.eval())
        embeddings = embed(
            self._model, loader or self._loader, self._device, self._config.batch_size, rows
        )
        self._model.train()
        self._check_finite(np.isfinite(embeddings).all(), "An embedding")
        return embeddings

    def _check_finite(self, is_finite: Any, what: str) -> None:
        if not is_finite:
            raise FloatingPointError(
                f"{what} became NaN or infinite at step {self._state.n_steps}. "
                "Lower learning_rate, or check the network and the scale of its input."
            )

    def _resolve_augmentations(self) -> None:
        augmentations: list[Any] = self._model.augmentations
        if any(map(has_auto_flip, augmentations)):
            chosen = choose_flip_and_rotate90(
                self._embed_rows, self._loader, self._supervision, augmentations
            )
            self._state.flip_and_rotate90 = self._group.broadcast(chosen)
            self._set_flip_and_rotate90(*self._state.flip_and_rotate90)

    def _set_flip_and_rotate90(self, flip: bool, rotate90: bool) -> None:
        augmentations: list[Any] = self._model.augmentations
        for augment in filter(has_auto_flip, augmentations):
            augment.flip = flip
            # A rotated image would no longer match a partner that cannot be rotated with it.
            self._rotates |= rotate90 and augment.rotate90 == "auto" and all(augmentations)

    def _load_shard(self, rows: Array) -> Batch:
        shard = self._group.shard(len(rows))
        batch = to_device(self._loader.take(rows[shard]), self._device)
        if self._rotates:
            batch = rotate_together(batch[0], *self._generator.integers(2, size=3)), batch[1]
        if not self._is_aligned:
            return batch
        assert isinstance(self._supervision, LabelSupervision)
        # Drawn for the whole batch, since two processes may hold the halves of a pair.
        displacements, signs = draw_warps(self._supervision.codes[rows], self._generator)
        return warp(batch, displacements[shard], signs[shard])

    def _step(self, progress: float) -> float:
        every, state = self._config.remine_every, self._state
        if every and state.n_steps and state.n_steps % every == 0:
            assert isinstance(self._supervision, LabelSupervision)
            hard_negatives = self._supervision.hard_negatives(self._embed_rows, self._config.n_jobs)
            self._supervision.sampler.hard_negatives = self._group.broadcast(hard_negatives)
        if state.n_steps and progress >= FLIP_TEST_PROGRESS:
            self._resolve_augmentations()
        state.n_steps += 1
        rows = self._supervision.draw()
        with seeded(self._generator, self._device, self._group.rank):
            batch = self._load_shard(rows)
            with torch.autocast(self._device.type, torch.bfloat16, enabled=self._uses_bfloat16):
                own = self._wrapped(batch)
        embeddings = self._group.all_gather(own, len(rows))
        self._check_finite(embeddings.isfinite().all(), "An embedding")
        loss = self._supervision.loss(self._criterion, embeddings, rows)
        loss.backward()
        gradients = [weight.grad for weight in self._optimiser.weights if weight.grad is not None]
        total = loss + sum(gradient.sum() for gradient in gradients)
        self._check_finite(total.isfinite(), "The loss or its gradient")
        self._optimiser.step(progress)
        return loss.item()

    def _end_epoch(self, loss: float, seconds: float) -> bool:
        """Log the epoch, and return whether the validation score has stopped improving."""
        state, validation = self._state, self._supervision.validation
        epoch = len(state.history) + 1
        state.history.append({"epoch": epoch, "seconds": seconds, "loss": loss})
        if validation is None:
            return False
        score = state.history[-1]["validation_score"] = self._group.broadcast(
            validation.score(self._embed_rows)
        )
        if score >= state.best_score:
            state.best_epoch = epoch if score > state.best_score else state.best_epoch
            state.best_score = score
            state.best_weights = copy.deepcopy(self._trainable.state_dict())
        return epoch - state.best_epoch >= self._config.n_iter_no_change

    def _warn_if_collapsed(self) -> None:
        rows = self._supervision.rows
        embeddings = self._embed_rows(rows[evenly_spaced_rows(len(rows), self._config.batch_size)])
        spread, size = embeddings.var(axis=0).sum(), np.square(embeddings).sum(axis=1).mean()
        # A small spread alone does no harm, so labels, where there are any, settle the doubt.
        if spread > size / 100:
            return
        if isinstance(self._supervision, LabelSupervision):
            if self._supervision.tells_classes_apart(self._embed_rows):
                return
        elif spread > size / 1000:
            return
        if getattr(self._criterion.loss, "mining", None) == "hard":
            advice = "Hard mining does this when labels are noisy. Use mining='semi-hard'."
        else:
            advice = "Check the labels, or try a lower learning_rate or more epochs."
        warnings.warn(
            f"The embedding has collapsed: all embeddings are nearly equal. {advice}", stacklevel=6
        )

    def _identity(self) -> dict[str, Any]:
        """Describe this fit by its size, its first batch, and that batch's embeddings."""
        rows = copy.deepcopy(self._supervision).draw()
        probe = torch.from_numpy(self._embed_rows(rows[:8]))
        return {"rows": [self._loader.n_rows, *rows.tolist()], "probe": probe}

    def _checkpoint_contents(self) -> dict[str, Any]:
        sampler = getattr(self._supervision, "sampler", None)
        hard_negatives = None if sampler is None else sampler.hard_negatives
        return {
            "weights": self._trainable.state_dict(),
            "optimiser": self._optimiser.state,
            "generator": self._generator.bit_generator.state,
            "state": vars(self._state),
            "hard_negatives": None if hard_negatives is None else torch.from_numpy(hard_negatives),
        }

    def _resume(self, saved: dict[str, Any], identity: dict[str, Any]) -> None:
        is_same = all(saved[name] == identity[name] for name in ("parameters", "rows"))
        is_same &= saved.get("data", identity["data"]) == identity["data"]  # version 1 has none
        if not (is_same and torch.allclose(saved["probe"], identity["probe"], atol=1e-3)):
            raise ValueError(
                f"{self._config.checkpoint} is the checkpoint of a fit with other data or "
                "parameters. Delete it, or use another path."
            )
        self._trainable.load_state_dict(saved["weights"])
        for name, tensors in self._optimiser.state.items():
            for tensor, value in zip(tensors, saved["optimiser"][name], strict=True):
                tensor.copy_(value)
        self._generator.bit_generator.state = saved["generator"]
        vars(self._state).update(saved["state"])
        if self._state.flip_and_rotate90:
            self._set_flip_and_rotate90(*self._state.flip_and_rotate90)
        if saved["hard_negatives"] is not None and isinstance(self._supervision, LabelSupervision):
            self._supervision.sampler.hard_negatives = saved["hard_negatives"].numpy()

    def run(
        self, started: float, origin: dict[str, Any], saved: dict[str, Any] | None
    ) -> TrainingState:
        """Train until a limit is reached, and return the final state.

        ``max_time`` counts from ``started``, a reading of ``time.perf_counter``. ``origin`` goes
        into each checkpoint, and ``saved`` is a checkpoint to resume.
        """
        config, state, group = self._config, self._state, self._group
        identity = origin | self._identity() if config.checkpoint is not None else {}
        if saved is not None:
            self._resume(saved, identity)
        setup = time.perf_counter() - started
        began = started + setup - state.seconds
        allowed = max(1e-9, (config.max_time or np.inf) - setup)
        self._model.train()
        # Once glibc has freed a block this large, it reuses memory between steps, a fifth faster.
        np.empty(31 * 2**20, np.uint8)
        is_shown = config.verbose and group.rank == 0
        with progress_bar("Siamese", is_shown, total=100) as show, torch.enable_grad():
            while state.progress < 1:
                # Each step takes the learning rate of its own middle.
                middle = (state.n_steps + 0.5) / self._max_steps
                state.losses.append(self._step(max(state.progress, middle)))
                state.seconds = group.broadcast(time.perf_counter() - began)
                # Time for the next step and the final check is kept in hand.
                spent = state.seconds * (1 + 2 / state.n_steps)
                state.progress = float(max(state.n_steps / self._max_steps, spent / allowed))
                show(min(100, int(100 * state.progress)), f"loss={np.mean(state.losses[-50:]):.4g}")
                if len(state.losses) == self._supervision.n_batches or state.progress >= 1:
                    if self._end_epoch(float(np.mean(state.losses)), setup + state.seconds):
                        state.progress = 1.0
                    state.losses.clear()
                is_due = state.n_steps % config.checkpoint_every == 0 or state.progress >= 1
                if identity and is_due and group.rank == 0:
                    write_checkpoint(config.checkpoint, identity | self._checkpoint_contents())
        if state.best_weights is not None:
            self._trainable.load_state_dict(state.best_weights)
        self._warn_if_collapsed()
        self._trainable.cpu().eval()
        return state
