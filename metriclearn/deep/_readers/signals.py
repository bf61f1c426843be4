"""This module reads time series, and tells them from grey images."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from sklearn.preprocessing import StandardScaler

from metriclearn._images import is_file_or_pil
from metriclearn._linalg import dense
from metriclearn._typing import Array
from metriclearn.deep._readers.samples import BatchLoader, check_finite, evenly_spaced_rows


def looks_like_signals(samples: Any, if_unsure: bool | None = None) -> bool:
    """Say whether samples of two axes are signals or images, and refuse if they could be either."""
    probed = [samples[row] for row in evenly_spaced_rows(len(samples), 9)]
    if any(is_file_or_pil(sample) or np.ndim(sample) != 2 for sample in probed):
        return False
    first, second = np.median([np.shape(sample) for sample in probed], axis=0).astype(int).tolist()
    short, long = sorted([first, second])
    if long <= short * (1.5 if short <= 4 else 3 if short <= 16 else 10):
        return False
    if second <= 16 and first >= 8 * second:
        return True
    if if_unsure is not None:
        return if_unsure
    raise ValueError(
        f"Samples of shape ({first}, {second}) could be signals or images. Pass network='signal' "
        "for (time, channels), after X.transpose(0, 2, 1) if the channels come first, or "
        "network='cnn' for grey images of (height, width)."
    )


def _signal(samples: Any, row: Any) -> Array:
    """Return one sample as (time, channels)."""
    values = np.asarray(samples[row])
    if values.dtype.kind not in "biuf" or values.ndim not in (1, 2) or values.size == 0:
        raise ValueError(
            "A signal must be numbers of shape (time,) or (time, channels), but row "
            f"{row} is {values.dtype} of shape {values.shape}."
        )
    if values.shape == (1,):
        raise ValueError(f"Row {row} is one number. A single signal goes in a list.")
    check_finite(values[None], row[None])
    return values.reshape(len(values), -1).astype(np.float64)


def _indexable(samples: Any) -> Any:
    return np.asarray(dense(samples)) if hasattr(samples, "shape") else samples


@dataclass
class SignalReader:
    """This reader standardises each channel, and pads a batch's shorter signals with NaN."""

    means: Array
    scales: Array
    length: int  # the median in the fit
    allows_other_lengths: bool

    @classmethod
    def fit(cls, samples: Any, allows_other_lengths: bool) -> Self:
        samples, scaler = _indexable(samples), StandardScaler()
        lengths: list[int] = []
        n_channels = _signal(samples, np.intp(0)).shape[1]
        for rows in np.array_split(evenly_spaced_rows(len(samples), 512), min(16, len(samples))):
            signals = [cls._checked(samples, row, n_channels) for row in rows]
            scaler.partial_fit(np.vstack(signals))
            lengths += map(len, signals)
        varies = scaler.var_ > (1e-13 * scaler.mean_) ** 2
        if not varies.any():
            raise ValueError("Every channel of X is constant, so there is no distance to learn.")
        scales = varies / np.sqrt(np.where(varies, scaler.var_, 1))
        return cls(scaler.mean_, scales, int(np.median(lengths)), allows_other_lengths)

    @staticmethod
    def _checked(samples: Any, row: Any, n_channels: int) -> Array:
        if (signal := _signal(samples, row)).shape[1] != n_channels:
            raise ValueError(
                f"Row {row} has {signal.shape[1]} channel(s), but the fit {n_channels}. A signal "
                "is (time, channels), and a single one goes in a list."
            )
        return signal

    def open(self, samples: Any) -> BatchLoader:
        samples, n_channels = _indexable(samples), len(self.means)

        def take(rows: Array) -> torch.Tensor:
            signals = [self._checked(samples, row, n_channels) for row in rows]
            if not self.allows_other_lengths and {*map(len, signals)} != {self.length}:
                raise ValueError("Signals of different lengths need network='signal'.")
            batch = np.full((len(rows), max(map(len, signals)), n_channels), np.nan, np.float32)
            for padded, signal in zip(batch, signals, strict=True):
                padded[: len(signal)] = (signal - self.means) * self.scales
            return torch.from_numpy(batch)

        return BatchLoader(len(samples), take)
