"""This module reads sequences, which are strings of characters or lists of tokens."""

from collections import Counter
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch

from metriclearn._typing import Array
from metriclearn.deep._readers.samples import BatchLoader

MAX_TOKENS = 50_000
MAX_POSITIONS = 512
MAX_LENGTH = 20_000


def _token_lists(samples: Any) -> list[Any]:
    samples = np.asarray(samples) if hasattr(samples, "columns") else samples
    for row, sample in enumerate(samples):
        if not isinstance(sample, str | list | tuple | np.ndarray):
            raise ValueError(f"Row {row} is {sample!r:.60}, not a string or a list of tokens.")
        if len(sample) > MAX_LENGTH:
            raise ValueError(
                f"Row {row} has {len(sample):,} tokens, past the limit of {MAX_LENGTH:,}. "
                "Cut it into parts, or use network='text'."
            )
    return [sample if isinstance(sample, str) else list(map(str, sample)) for sample in samples]


@dataclass
class SequenceReader:
    """This reader numbers the commonest tokens from 2, since 0 pads and 1 stands for others."""

    tokens: list[str]
    n_positions: int

    @classmethod
    def fit(cls, samples: Any) -> Self:
        sequences = _token_lists(samples)
        counts = Counter(token for sequence in sequences for token in sequence)
        if not counts:
            raise ValueError("Every sequence is empty, so there is no distance to learn.")
        tokens = [token for token, _ in counts.most_common(MAX_TOKENS)]
        return cls(tokens, min(MAX_POSITIONS, max(map(len, sequences))))

    def open(self, samples: Any) -> BatchLoader:
        lists = _token_lists(samples)
        if any(isinstance(s, str) for s in lists) and max(map(len, self.tokens)) > 1:
            raise ValueError(
                "The model reads lists of tokens, and would take a string for single characters. "
                "Split each string into its tokens."
            )
        numbers = {token: number for number, token in enumerate(self.tokens, start=2)}
        sequences = [
            np.array([numbers.get(token, 1) for token in sequence], np.int32) for sequence in lists
        ]

        def take(rows: Array) -> torch.Tensor:
            batch = np.zeros((len(rows), max(1, *(len(sequences[row]) for row in rows))), np.int64)
            for padded, row in zip(batch, rows, strict=True):
                padded[: len(sequences[row])] = sequences[row]
            return torch.from_numpy(batch)

        return BatchLoader(len(sequences), take)
