"""Choose a reader and a network for the samples, and join them into a tower."""

import copy
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from metriclearn._images import is_encoded
from metriclearn._typing import Array
from metriclearn.deep._devices import encode
from metriclearn.deep._readers.pictures import PictureReader
from metriclearn.deep._readers.samples import Reader, Source, kind_of, spread_rows
from metriclearn.deep._readers.sequences import SequenceReader
from metriclearn.deep._readers.tables import PlainReader, TableReader
from metriclearn.deep._readers.text import TextReader
from metriclearn.deep.networks import CNN, MLP, Encoder, SequenceNetwork, TextNetwork
from metriclearn.deep.pretrained import Pretrained, load_pretrained

NETWORKS = ("auto", "mlp", "linear", "cnn", "text", "sequence")
_FOR_KIND = {"table": "mlp", "pictures": "cnn", "text": "text", "sequence": "sequence"}


@dataclass(frozen=True)
class Blueprint:
    """All that is needed to build an encoder again, apart from its reader and weights."""

    kind: str  # a built-in network, "module" or "pretrained"
    n_components: int
    width: int | None
    normalize: bool
    non_negative: bool
    n_outputs: int = 0  # of a module or a pretrained model
    frozen: bool = False
    mirror: bool = False


class Tower(NamedTuple):
    reader: Reader
    blueprint: Blueprint
    encoder: Encoder


class Centre(nn.Module):
    """Centres features, and gives them a mean variance of 1 without changing their balance."""

    def __init__(self, n_features: int) -> None:
        super().__init__()
        self.means, self.scale = nn.Buffer(torch.zeros(n_features)), nn.Buffer(torch.ones(()))

    def fit(self, rows: Tensor) -> None:
        self.means.copy_(rows.mean(dim=0))
        self.scale.copy_(rows.var(dim=0).mean().clamp(min=1e-30).rsqrt())

    def forward(self, rows: Tensor) -> Tensor:
        return (rows - self.means) * self.scale


def assemble(blueprint: Blueprint, reader: Any, body: nn.Module | None = None) -> Encoder:
    """An untrained encoder. ``body`` is the module or the pretrained model, if there is one."""
    kind, n_components = blueprint.kind, blueprint.n_components
    sizes: dict[str, Any] = {} if blueprint.width is None else {"width": blueprint.width}
    sizes |= {"width": 0} if kind == "linear" else {}
    projection: nn.Module | None = None
    if kind == "cnn":
        body = CNN(reader.shape, n_components, **sizes)
    elif kind == "text":
        body = TextNetwork(reader.n_terms, n_components, **sizes)
    elif kind == "sequence":
        body = SequenceNetwork(len(reader.tokens) + 2, reader.n_positions, n_components, **sizes)
    elif isinstance(reader, TableReader):
        body = MLP(len(reader.means), n_components, **sizes)
    elif blueprint.frozen:
        # Flat pictures lose their own brightness and contrast, as in normalised correlation.
        body = body or nn.GroupNorm(1, reader.shape[0], affine=False)
        head = MLP(blueprint.n_outputs, n_components, **sizes)
        projection = nn.Sequential(Centre(blueprint.n_outputs), head)
    elif blueprint.n_outputs != n_components:
        projection = nn.Linear(blueprint.n_outputs, n_components)
    assert body is not None
    flags = {name: getattr(blueprint, name) for name in ("normalize", "non_negative", "mirror")}
    return Encoder(body, projection, **flags)


def _read_for_module(module: nn.Module, samples: Any, size: tuple[int, int] | None) -> Reader:
    kind = kind_of(samples)
    if kind == "pictures" and (size or is_encoded(samples[0])):
        convolutions = (layer for layer in module.modules() if isinstance(layer, nn.Conv2d))
        reader = PictureReader.fit(samples, size, longest=np.inf)
        reader.shape[0] = next((layer.in_channels for layer in convolutions), reader.shape[0])
        return reader
    if kind == "text":
        return PlainReader("str")
    if kind == "sequence":
        raise ValueError("Lists of tokens need network='sequence'. Give a module token numbers.")
    if any(isinstance(part, nn.Embedding | nn.EmbeddingBag) for part in module.modules()):
        first = samples[:1] if hasattr(samples, "shape") else samples[0]
        if np.asarray(first).dtype.kind in "iu":
            return PlainReader("int64")
    return PlainReader("float32")


def _read_for_built_in(kind: str, samples: Any, size: tuple[int, int] | None) -> Reader:
    if kind == "text":
        return TextReader.fit(samples)
    if kind == "sequence":
        return SequenceReader.fit(samples)
    if kind_of(samples) == "pictures" or (kind == "cnn" and kind_of(samples) == "text"):
        return PictureReader.fit(samples, size)
    if kind == "cnn":
        raise ValueError(
            "network='cnn' needs pictures. Reshape flat rows to (n_samples, height, width), "
            "with or without an axis of channels."
        )
    return TableReader.fit(samples)


def build_tower(
    network: Any, samples: Any, wanted: Blueprint, size: tuple[int, int] | None
) -> tuple[Tower, Source]:
    """``wanted`` holds the user's choices. Its ``n_components`` is 0 to keep a module's width."""
    reader: Reader
    body: nn.Module | None = None
    if isinstance(network, Pretrained):
        kind, (reader, body) = "pretrained", load_pretrained(network, samples)
    elif isinstance(network, nn.Module):
        kind, body = "module", copy.deepcopy(network).cpu().float()
        reader = _read_for_module(body, samples, size)
    else:
        kind = _FOR_KIND[kind_of(samples)] if network == "auto" else network
        reader = _read_for_built_in(kind, samples, size)
    source, blueprint = reader.open(samples), replace(wanted, kind=kind)
    if body is not None:
        probe = encode(body.eval(), source, torch.device("cpu"), 2, spread_rows(source.n_rows, 2))
        frozen = not any(weight.requires_grad for weight in body.parameters())
        blueprint = replace(blueprint, n_outputs=probe.shape[1], frozen=frozen)
    elif isinstance(reader, PictureReader) and kind != "cnn":
        blueprint = replace(blueprint, n_outputs=int(np.prod(reader.shape)), frozen=True)
    blueprint = replace(blueprint, n_components=wanted.n_components or blueprint.n_outputs or 128)
    return Tower(reader, blueprint, assemble(blueprint, reader, body)), source


def twin_of(tower: Tower, samples: Any) -> tuple[Tower, Source]:
    """A tower for a second domain, with the same weights and its own statistics."""
    reader = tower.reader
    if isinstance(reader, TableReader):
        reader.open(samples)  # checks the number of features
        reader = TableReader.fit(samples)
    elif isinstance(reader, PictureReader):
        reader = replace(PictureReader.fit(samples, None), shape=reader.shape)
    encoder = copy.deepcopy(tower.encoder, {id(w): w for w in tower.encoder.parameters()})
    return Tower(reader, tower.blueprint, encoder), reader.open(samples)


def with_features_computed(
    tower: Tower, source: Source, device: torch.device, batch_size: int
) -> tuple[Encoder, Source]:
    """The part of a tower that trains, and its input. A frozen body runs once, here."""
    encoder = tower.encoder
    if not tower.blueprint.frozen:
        return encoder, source
    features = encode(encoder.body.eval().to(device), source, device, batch_size)
    encoder.body.cpu()
    head = copy.copy(encoder)
    head._modules = {"body": nn.Identity(), "projection": encoder.projection}
    return head, Source(len(features), lambda rows: torch.from_numpy(features[rows]))


def start_from_data(parts: list[tuple[Encoder, Source]], shared: bool) -> None:
    """Fit the centring, and start each perceptron as a projection that keeps the distances."""
    starts: list[tuple[MLP, Tensor]] = []
    for encoder, source in parts:
        rows: Array = spread_rows(source.n_rows, 2000)
        if isinstance(encoder.projection, nn.Sequential):
            centre, head = encoder.projection
            assert isinstance(centre, Centre)
            assert isinstance(head, MLP)
            centre.fit(features := source.take(rows))
            starts.append((head, centre(features)))
        elif isinstance(encoder.body, MLP):
            starts.append((encoder.body, source.take(rows)))
    if shared and starts:
        starts = [(starts[0][0], torch.cat([features for _, features in starts]))]
    for perceptron, features in starts:
        perceptron.start_from(features)
