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
from metriclearn.deep._aligned import draw_warps, warp
from metriclearn.deep._branches import Batch, Branches
from metriclearn.deep._checkpoints import write_checkpoint
from metriclearn.deep._devices import encode, gains_from_bfloat16, seeded, to_device
from metriclearn.deep._mirroring import choose_flip_and_turn, is_undecided
from metriclearn.deep._optimiser import Optimiser
from metriclearn.deep._readers.samples import Source, spread_rows
from metriclearn.deep._supervision import Criterion, Labels, Supervision
from metriclearn.deep._team import Team
from metriclearn.deep.networks import CNN
from metriclearn.deep.pretrained import Backbone

# With no limit given, a fit takes this many epochs, or this many steps if that is more.
DEFAULT_EPOCHS = 30
FEWEST_DEFAULT_STEPS = 150
MIRROR_TEST_PROGRESS = 0.2


@dataclass(frozen=True)
class Settings:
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
class Record:
    history: list[dict[str, float]] = field(default_factory=list)
    n_steps: int = 0
    seconds: float = 0.0
    progress: float = 0.0
    losses: list[float] = field(default_factory=list)  # of the current epoch
    flip_and_turn: tuple[bool, bool] | None = None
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
        team: Team,
        generator: np.random.Generator,
        is_aligned: bool,
    ) -> None:
        self._is_aligned = is_aligned
        self._model, self._criterion, self._source = model, criterion, source
        self._supervision, self._settings = supervision, settings
        self._team, self._device, self._generator = team, team.device, generator
        self._whole = nn.ModuleList([model, criterion]).to(team.device)
        team.align(self._whole)
        self._wrapped = team.wrap(model)
        is_heavy = any(isinstance(part, CNN | Backbone) for part in model.modules())
        self._is_mixed = is_heavy and gains_from_bfloat16(team.device)
        self._optimiser = Optimiser(self._whole, settings.learning_rate)
        self._record = Record()
        self._most_steps = (settings.max_epochs or np.inf) * supervision.n_batches
        if settings.max_epochs is None and settings.max_time is None:
            self._most_steps = max(DEFAULT_EPOCHS * supervision.n_batches, FEWEST_DEFAULT_STEPS)

    def _encode(self, rows: Array, source: Source | None = None) -> Array:
        self._team.align(self._model.eval())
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

    def _settle_augmentations(self) -> None:
        changes: list[Any] = self._model.augmentations
        if undecided := list(filter(is_undecided, changes)):
            chosen = choose_flip_and_turn(self._encode, self._source, self._supervision, changes)
            flip, turn = self._record.flip_and_turn = self._team.agree(chosen)
            self._apply(undecided, flip, turn)

    @staticmethod
    def _apply(changes: list[Any], flip: bool, turn: bool) -> None:
        for change in filter(is_undecided, changes):
            change.flip, change.turn = flip, turn if change.turn == "auto" else change.turn

    def _own_batch(self, rows: Array) -> Batch:
        share = self._team.share(len(rows))
        batch = to_device(self._source.take(rows[share]), self._device)
        if not self._is_aligned:
            return batch
        assert isinstance(self._supervision, Labels)
        # Drawn for the whole batch, since two processes may hold the halves of a pair.
        moves, signs = draw_warps(self._supervision.codes[rows], self._generator)
        return warp(batch, moves[share], signs[share])

    def _step(self, progress: float) -> float:
        every, record = self._settings.remine_every, self._record
        if every and record.n_steps and record.n_steps % every == 0:
            assert isinstance(self._supervision, Labels)
            rivals = self._supervision.rivals(self._encode, self._settings.n_jobs)
            self._supervision.sampler.rivals = self._team.agree(rivals)
        if record.n_steps and progress >= MIRROR_TEST_PROGRESS:
            self._settle_augmentations()
        record.n_steps += 1
        rows = self._supervision.draw()
        with seeded(self._generator, self._device, self._team.rank):
            batch = self._own_batch(rows)
            with torch.autocast(self._device.type, torch.bfloat16, enabled=self._is_mixed):
                own = self._wrapped(batch)
        encodings = self._team.gather(own, len(rows))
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
        score = record.history[-1]["validation_score"] = self._team.agree(
            held_out.score(self._encode)
        )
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

    def _identity(self) -> dict[str, Any]:
        """What tells this fit from another: its size, its first batch, and how that is encoded."""
        rows = copy.deepcopy(self._supervision).draw()
        probe = torch.from_numpy(self._encode(rows[:8]))
        return {"rows": [self._source.n_rows, *rows.tolist()], "probe": probe}

    def _state(self) -> dict[str, Any]:
        rivals = self._supervision.sampler.rivals if isinstance(self._supervision, Labels) else None
        return {
            "weights": self._whole.state_dict(),
            "optimiser": self._optimiser.state,
            "generator": self._generator.bit_generator.state,
            "record": vars(self._record),
            "rivals": None if rivals is None else torch.from_numpy(rivals),
        }

    def _resume(self, saved: dict[str, Any], identity: dict[str, Any]) -> None:
        is_same = all(saved[name] == identity[name] for name in ("parameters", "rows"))
        if not (is_same and torch.allclose(saved["probe"], identity["probe"], atol=1e-3)):
            raise ValueError(
                f"{self._settings.checkpoint} is the checkpoint of a fit with other data or "
                "parameters. Delete it, or use another path."
            )
        self._whole.load_state_dict(saved["weights"])
        for name, tensors in self._optimiser.state.items():
            for tensor, value in zip(tensors, saved["optimiser"][name], strict=True):
                tensor.copy_(value)
        self._generator.bit_generator.state = saved["generator"]
        vars(self._record).update(saved["record"])
        if self._record.flip_and_turn:
            self._apply(self._model.augmentations, *self._record.flip_and_turn)
        if saved["rivals"] is not None and isinstance(self._supervision, Labels):
            self._supervision.sampler.rivals = saved["rivals"].numpy()

    def run(self, started: float, origin: dict[str, Any], saved: dict[str, Any] | None) -> Record:
        """``max_time`` counts from ``started``, a reading of ``time.perf_counter``.

        ``origin`` goes into each checkpoint, and ``saved`` is one to resume.
        """
        settings, record, team = self._settings, self._record, self._team
        identity = origin | self._identity() if settings.checkpoint is not None else {}
        if saved is not None:
            self._resume(saved, identity)
        setup = time.perf_counter() - started
        began, allowed = (
            started + setup - record.seconds,
            max(1e-9, (settings.max_time or np.inf) - setup),
        )
        self._model.train()
        # Once glibc has freed a block this large, it reuses memory between steps, a fifth faster.
        np.empty(31 * 2**20, np.uint8)
        is_shown = settings.verbose and team.rank == 0
        with progress_bar("Siamese", is_shown, total=100) as show, torch.enable_grad():
            while record.progress < 1:
                # Each step takes the learning rate of its own middle.
                middle = (record.n_steps + 0.5) / self._most_steps
                record.losses.append(self._step(max(record.progress, middle)))
                record.seconds = team.agree(time.perf_counter() - began)
                # Time for the next step and the final check is kept in hand.
                spent = record.seconds * (1 + 2 / record.n_steps)
                record.progress = float(max(record.n_steps / self._most_steps, spent / allowed))
                show(
                    min(100, int(100 * record.progress)), f"loss={np.mean(record.losses[-50:]):.4g}"
                )
                if len(record.losses) == self._supervision.n_batches or record.progress >= 1:
                    if self._end_epoch(float(np.mean(record.losses)), setup + record.seconds):
                        record.progress = 1.0
                    record.losses.clear()
                is_due = record.n_steps % settings.checkpoint_every == 0 or record.progress >= 1
                if identity and is_due and team.rank == 0:
                    write_checkpoint(settings.checkpoint, identity | self._state())
        if record.best_weights is not None:
            self._whole.load_state_dict(record.best_weights)
        self._warn_if_collapsed()
        self._whole.cpu().eval()
        return record
