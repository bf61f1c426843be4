"""The training loop."""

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
from metriclearn.deep._branches import Branches
from metriclearn.deep._devices import encode, gains_from_bfloat16, seeded, to_device
from metriclearn.deep._optimiser import Optimiser
from metriclearn.deep._readers.samples import Source, spread_rows
from metriclearn.deep._supervision import Criterion, Labels, Supervision
from metriclearn.deep.augmentation import Augmentation
from metriclearn.deep.networks import CNN
from metriclearn.deep.pretrained import Backbone

# With no limit given, a fit takes this many epochs, or this many steps if that is more.
DEFAULT_EPOCHS = 30
FEWEST_DEFAULT_STEPS = 150
# At this progress, mirroring starts if mirrored pairs keep this share of their likeness.
MIRROR_TEST_PROGRESS, MIRROR_LIKENESS = 0.2, 0.75
# Below this share, and with this many classes, turned pictures serve as further classes.
UNLIKENESS, MANY_CLASSES = 0.65, 100


@dataclass(frozen=True)
class Settings:
    max_epochs: int | None
    max_time: float | None
    batch_size: int
    learning_rate: float | None
    n_iter_no_change: int
    remine_every: int | None
    n_jobs: int | None
    verbose: bool


@dataclass
class Record:
    history: list[dict[str, float]] = field(default_factory=list)
    n_steps: int = 0
    best_epoch: int = 0
    best_score: float = -np.inf
    best_weights: dict[str, Tensor] | None = None


class Training:
    """Trains ``model`` and ``criterion`` in place, and leaves them on the CPU for evaluation."""

    def __init__(
        self,
        model: Branches,
        criterion: Criterion,
        source: Source,
        supervision: Supervision,
        settings: Settings,
        device: torch.device,
        generator: np.random.Generator,
    ) -> None:
        self._model, self._criterion, self._source = model, criterion, source
        self._supervision, self._settings = supervision, settings
        self._device, self._generator = device, generator
        self._whole = nn.ModuleList([model, criterion]).to(device)
        is_heavy = any(isinstance(part, CNN | Backbone) for part in model.modules())
        self._is_mixed = is_heavy and gains_from_bfloat16(device)
        self._optimiser = Optimiser(self._whole, settings.learning_rate)
        self._record = Record()
        self._most_steps = (settings.max_epochs or np.inf) * supervision.n_batches
        if settings.max_epochs is None and settings.max_time is None:
            self._most_steps = max(DEFAULT_EPOCHS * supervision.n_batches, FEWEST_DEFAULT_STEPS)

    def _encode(self, rows: Array, source: Source | None = None) -> Array:
        self._model.eval()
        encodings = encode(
            self._model, source or self._source, self._device, self._settings.batch_size, rows
        )
        self._model.train()
        self._check_finite(np.isfinite(encodings).all(), "An encoding")
        return encodings

    def _check_finite(self, is_finite: Any, what: str) -> None:
        if not is_finite:
            raise FloatingPointError(
                f"{what} became NaN or infinite at step {self._record.n_steps}. "
                "Lower learning_rate, or check the network and the scale of its input."
            )

    def _decide_on_mirroring(self) -> None:
        """Pixels cannot tell a mirrored face from a mirrored letter, but early encodings can."""
        changes = [
            change for change in self._model.augmentations if isinstance(change, Augmentation)
        ]
        if not (undecided := [change for change in changes if change.flip == "auto"]):
            return
        first, second = self._supervision.similar_pairs(384).T

        def take_mirrored(rows: Array) -> Any:
            parts, order = self._source.take(rows)
            both = zip(parts, self._model.augmentations, strict=True)
            return tuple(
                part.flip(-1) if change in undecided else part for part, change in both
            ), order

        partners = self._encode(second)
        partners -= partners.mean(axis=0)
        sources = self._source, Source(self._source.n_rows, take_mirrored)
        plain, mirrored = (np.vdot(self._encode(first, source), partners) for source in sources)
        for change in undecided:
            change.flip = bool(mirrored > MIRROR_LIKENESS * plain > 0)
            if change.turn == "auto":
                is_open = (
                    isinstance(self._supervision, Labels)
                    and self._supervision.codes.max() >= MANY_CLASSES
                )
                change.turn = bool(is_open and mirrored < UNLIKENESS * plain)

    def _step(self, progress: float) -> float:
        every, record = self._settings.remine_every, self._record
        if every and record.n_steps and record.n_steps % every == 0:
            assert isinstance(self._supervision, Labels)
            self._supervision.remine(self._encode, self._settings.n_jobs)
        if record.n_steps and progress >= MIRROR_TEST_PROGRESS:
            self._decide_on_mirroring()
        record.n_steps += 1
        rows = self._supervision.draw()
        with seeded(self._generator, self._device):
            batch = to_device(self._source.take(rows), self._device)
            with torch.autocast(self._device.type, torch.bfloat16, enabled=self._is_mixed):
                encodings = self._model(batch)
        self._check_finite(encodings.isfinite().all(), "An encoding")
        loss = self._supervision.loss(self._criterion, encodings, rows)
        loss.backward()
        gradients = [weight.grad for weight in self._optimiser.weights if weight.grad is not None]
        total = loss + sum(gradient.sum() for gradient in gradients)
        self._check_finite(total.isfinite(), "The loss or its gradient")
        self._optimiser.step(progress)
        return loss.item()

    def _end_epoch(self, loss: float, seconds: float) -> bool:
        """Return whether the held-out score has stopped improving."""
        record, held_out = self._record, self._supervision.held_out
        epoch = len(record.history) + 1
        record.history.append({"epoch": epoch, "seconds": seconds, "loss": loss})
        if held_out is None:
            return False
        score = record.history[-1]["validation_score"] = held_out.score(self._encode)
        if score >= record.best_score:
            record.best_epoch = epoch if score > record.best_score else record.best_epoch
            record.best_score, record.best_weights = score, copy.deepcopy(self._whole.state_dict())
        return epoch - record.best_epoch >= self._settings.n_iter_no_change

    def _warn_if_collapsed(self) -> None:
        rows = self._supervision.rows
        encodings = self._encode(rows[spread_rows(len(rows), self._settings.batch_size)])
        if encodings.var(axis=0).sum() <= 0.01 * np.square(encodings).sum(axis=1).mean():
            warnings.warn(
                "The embedding has collapsed: all encodings are nearly equal. Hard mining does "
                "this when labels are noisy. Use mining='semi-hard' or the default loss.",
                stacklevel=6,
            )

    def run(self, started: float) -> Record:
        """``max_time`` counts from ``started``, a reading of ``time.perf_counter``."""
        settings, record, n_batches = self._settings, self._record, self._supervision.n_batches
        began = time.perf_counter()
        allowed = max(1e-9, (settings.max_time or np.inf) - (began - started))
        self._model.train()
        # Once glibc has freed a block this large, it reuses memory between steps, a fifth faster.
        np.empty(31 * 2**20, np.uint8)
        losses, progress = [], 0.0
        with progress_bar("Siamese", settings.verbose, total=100) as show, torch.enable_grad():
            while progress < 1:
                # Each step takes the learning rate of its own middle.
                losses.append(self._step(max(progress, (record.n_steps + 0.5) / self._most_steps)))
                # Time for the next step and the final check is kept in hand.
                spent = (time.perf_counter() - began) * (1 + 2 / record.n_steps)
                progress = max(record.n_steps / self._most_steps, spent / allowed)
                show(min(100, int(100 * progress)), f"loss={np.mean(losses[-50:]):.4g}")
                if len(losses) == n_batches or progress >= 1:
                    if self._end_epoch(float(np.mean(losses)), time.perf_counter() - started):
                        break
                    losses.clear()
        if record.best_weights is not None:
            self._whole.load_state_dict(record.best_weights)
        self._warn_if_collapsed()
        self._whole.cpu().eval()
        return record
