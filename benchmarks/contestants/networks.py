"""metriclearn's networks, and pytorch-metric-learning in a plain loop with the same time."""

import time
from typing import Any

import numpy as np
import torch
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.pipeline import make_union
from torch import nn
from torch.nn import functional

import metriclearn
from benchmarks.contestants import Fit, Problem


def ours(**options: Any) -> Fit:
    one, two = metriclearn.Siamese, metriclearn.CrossDomainSiamese

    def fit(problem: Problem) -> dict[str, Any]:
        if "X_b" in problem:
            model = two(random_state=0, **options).fit(problem["X"], problem["X_b"])
            return {"embeddings": list(map(model.transform, problem["asked"], "ab"))}
        model = one(random_state=0, **options).fit(problem["X"], problem["y"])
        return {"embeddings": list(map(model.transform, problem["asked"]))}

    return fit


def _image_network(X: np.ndarray) -> tuple[nn.Module, Any]:
    """Four blocks of convolution, batch norm, pooling and ReLU, with small shifts."""
    layers: list[nn.Module] = []
    for n_in, n_out in zip((1, 16, 32, 64), (16, 32, 64, 64), strict=True):
        layers += [nn.Conv2d(n_in, n_out, 3, padding=1), nn.BatchNorm2d(n_out)]
        layers += [nn.MaxPool2d(2, ceil_mode=True), nn.ReLU()]
    network = nn.Sequential(*layers, nn.Flatten()).to(memory_format=torch.channels_last)
    network.append(nn.LazyLinear(128))

    def read(samples: np.ndarray) -> torch.Tensor:
        batch = torch.tensor(samples / 255, dtype=torch.float32)[:, None]
        return (
            batch.roll(torch.randint(-2, 3, (2,)).tolist(), (2, 3)) if network.training else batch
        )

    return network, read


class _Bag(nn.EmbeddingBag):
    def forward(self, rows: Any) -> torch.Tensor:
        terms, offsets, weights = map(torch.from_numpy, (rows.indices, rows.indptr[:-1], rows.data))
        return super().forward(terms, offsets, functional.dropout(weights, 0.2, self.training))


def _letters(X: np.ndarray) -> tuple[nn.Module, Any]:
    """A one-dimensional CNN that keeps position."""
    layers = nn.Conv1d(4, 32, 5, padding=2), nn.ReLU(), nn.Conv1d(32, 32, 5, padding=2), nn.ReLU()

    def read(samples: np.ndarray) -> torch.Tensor:
        letters = samples.astype("U60").view("U1").reshape(len(samples), 1, -1)
        return torch.tensor(letters == np.array(list("ACGT"))[:, None], dtype=torch.float32)

    return nn.Sequential(*layers, nn.Flatten(), nn.Dropout(0.2), nn.LazyLinear(128)), read


def peer(max_time: float, network: str = "auto") -> Fit:
    """Adam with cosine decay, class-balanced batches and the multi-similarity loss."""
    from pytorch_metric_learning.losses import MultiSimilarityLoss
    from pytorch_metric_learning.samplers import MPerClassSampler

    def fit(problem: Problem) -> dict[str, Any]:
        torch.manual_seed(0)
        np.random.seed(0)  # noqa: NPY002  (the sampler draws from it)
        X, asked, started = problem["X"], problem["asked"], time.perf_counter()
        y = problem["y"] if "y" in problem else np.tile(np.arange(len(X)), 2)
        X = np.concatenate([X, problem["X_b"]]) if "X_b" in problem else X
        if X.ndim == 3:
            model, read = _image_network(X)
        elif network == "sequence":
            model, read = _letters(X)
        else:
            words = TfidfVectorizer(ngram_range=(1, 2), dtype=np.float32)
            n_grams = TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 4), dtype=np.float32)
            union = make_union(words, n_grams)
            X, read = union.fit_transform(X), lambda rows: rows
            model = _Bag(X.shape[1], 128, mode="sum")
            nn.init.normal_(model.weight, std=0.05)
            paused = time.perf_counter()
            asked = list(map(union.transform, asked))
            started += time.perf_counter() - paused
        model(read(X[:2]))  # sizes the lazy layers
        optimiser, loss = torch.optim.Adam(model.parameters(), fused=True), MultiSimilarityLoss()
        usable = np.flatnonzero(np.bincount(y)[y] > 1)
        per_class = min(max(4, 128 // len(set(y))), np.bincount(y).max())
        sampler, batches = MPerClassSampler(y[usable], per_class, None, 20_000), []
        while (progress := (time.perf_counter() - started) / max_time) < 1:
            batches = batches or np.array_split(
                usable[list(sampler)], range(128, len(sampler) - 127, 128)
            )
            rows = batches.pop()
            optimiser.param_groups[0]["lr"] = 1.5e-3 * (1 + np.cos(np.pi * progress))
            optimiser.zero_grad()
            loss(model(read(X[rows])), torch.tensor(y[rows])).backward()
            optimiser.step()
        with torch.no_grad():
            model.eval()
            return {
                "embeddings": [functional.normalize(model(read(part))).numpy() for part in asked]
            }

    return fit
