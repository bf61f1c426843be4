"""This module starts the trained layers of a tower from its data, and runs frozen ones once."""

import copy

import torch
from torch import Tensor, nn

from metriclearn._typing import Array
from metriclearn.deep._devices import embed
from metriclearn.deep._readers.samples import BatchLoader, evenly_spaced_rows
from metriclearn.deep._towers import FeatureScaler, Tower
from metriclearn.deep.networks import MLP, Encoder

# Layers start from at most this many rows, or from fewer if each must pass a pretrained model.
MOST_ROWS, MOST_ROWS_TO_EMBED = 2000, 512


def frozen_features(
    tower: Tower, loader: BatchLoader, device: torch.device, batch_size: int, n_workers: int
) -> BatchLoader:
    """Run a frozen body over all the samples, and return a loader of its outputs."""
    body = tower.encoder.body
    try:
        features = embed(body.eval().to(device), loader, device, batch_size, None, n_workers)
    finally:
        body.cpu()  # an earlier fit may share it
    return BatchLoader(len(features), lambda rows: torch.from_numpy(features[rows]))


def trained_part(tower: Tower) -> Encoder:
    """Return the encoder, or if its body is frozen, a view of it that takes the body's outputs."""
    if not tower.config.frozen:
        return tower.encoder
    head = copy.copy(tower.encoder)
    head._modules = {"body": nn.Identity(), "projection": tower.encoder.projection}
    return head


def copy_towers(towers: list[Tower]) -> list[Tower]:
    """Copy all that training changes, which a frozen body is not."""
    bodies = [tower.encoder.body for tower in towers if tower.config.frozen]
    encoders = copy.deepcopy([tower.encoder for tower in towers], {id(b): b for b in bodies})
    return [tower._replace(encoder=new) for tower, new in zip(towers, encoders, strict=True)]


def _identity(rows: Tensor, n_components: int) -> Tensor:
    """Return the matrix with ``n_components`` rows that keeps the distances of such rows."""
    n_features = rows.shape[1]
    if n_components == n_features:
        return torch.eye(n_features)
    if n_components > n_features:
        return nn.init.orthogonal_(torch.empty(n_components, n_features))
    n_axes = min(n_components, len(rows) - 1)
    _, spreads, axes = torch.svd_lowrank(rows, min(2 * n_axes, *rows.shape), niter=4)
    variances, axes = spreads[:n_axes].square(), axes[:, :n_axes]
    # Few rows span few directions. New samples have others, which random axes stand in for.
    basis = torch.linalg.qr(torch.cat([axes, torch.randn(n_features, n_components - n_axes)], 1)).Q
    basis[:, n_axes:] *= ((n_features - n_axes) / max(1, n_components - n_axes)) ** 0.5
    # The dropped axes held more of a new class than of these rows, so the leading ones count less.
    basis[:, :n_axes] *= (variances / variances.mean().clamp(min=1e-30) + 0.02) ** -(1 / 6)
    return basis.T


def _kept_offset(rows: Tensor, mean: Tensor) -> Tensor:
    """Return the part of their former ``mean`` that a head should add back to centred rows.

    A few rows pull their mean toward themselves. Seen from there they point apart and all new
    samples point one way, so that a later class would draw the queries of the first ones.
    """
    n_rows, spread = len(rows.unique(dim=0)), rows.var(dim=0).sum().sqrt()
    length = spread * max(0, 12 / n_rows - 0.2)  # which is 0 from 60 rows
    return mean * (length / mean.norm().clamp(min=1e-30)).clamp(max=1)


@torch.no_grad()
def start_from_data(
    towers: list[Tower],
    loaders: list[BatchLoader],
    trained_rows: Array,
    device: torch.device,
    batch_size: int,
) -> None:
    """Fit the scalers, and start each head and MLP as a projection that keeps the distances.

    A head sees only ``trained_rows``, which run through all the loaders, so that held-out classes
    are as new to it as those of a gallery.
    """
    starts: list[tuple[nn.Module, Tensor, bool]] = []
    offset: Tensor | float = 0.0
    for tower, loader in zip(towers, loaders, strict=True):
        body, projection = tower.encoder.body, tower.encoder.projection
        is_head = tower.config.kind in ("pretrained", "module")
        own = trained_rows[(trained_rows >= 0) & (trained_rows < loader.n_rows)]
        trained_rows = trained_rows - loader.n_rows
        rows = evenly_spaced_rows(loader.n_rows, MOST_ROWS)
        if tower.config.frozen:
            assert isinstance(projection, nn.Sequential)
            scaler, head = projection
            assert isinstance(scaler, FeatureScaler)
            rows = own[evenly_spaced_rows(len(own), MOST_ROWS)] if is_head and len(own) else rows
            scaler.fit(features := loader.take(rows))
            starts.append((head, scaler(features), is_head))
            if len(towers) == 1:
                offset = _kept_offset(scaler(features), scaler.means * scaler.scale)
        elif isinstance(body, MLP):
            starts.append((body, loader.take(rows), False))
        elif tower.config.kind == "pretrained" and isinstance(projection, nn.Linear):
            rows = evenly_spaced_rows(loader.n_rows, MOST_ROWS_TO_EMBED)
            outputs = embed(body.eval().to(device), loader, device, batch_size, rows)
            starts.append((projection, torch.from_numpy(outputs), True))
    if len(starts) > 1 and next(starts[0][0].parameters()) is next(starts[1][0].parameters()):
        starts = [(starts[0][0], torch.cat([features for _, features, _ in starts]), starts[0][2])]
    for layers, features, is_head in starts:
        if isinstance(layers, MLP) and not is_head:
            layers.start_from(features)
            continue
        linear = layers.direct if isinstance(layers, MLP) else layers
        assert isinstance(linear, nn.Linear)
        mean = features.mean(dim=0)
        linear.weight.copy_(_identity(features - mean, linear.out_features))
        linear.bias.copy_(linear.weight @ (offset - mean))
        if isinstance(layers, MLP) and layers.hidden is not None:
            for weight in layers.hidden[-1].parameters():
                weight.zero_()
