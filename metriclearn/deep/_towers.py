"""This module chooses a reader and a network for the samples, and joins them into a tower."""

import copy
from dataclasses import dataclass, replace
from inspect import signature
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from metriclearn._images import is_file_or_pil
from metriclearn.deep._backbones import ProcessingReader, timm_processor
from metriclearn.deep._devices import CPU, embed
from metriclearn.deep._readers.images import ImageReader, check_batch_axis
from metriclearn.deep._readers.samples import (
    BatchLoader,
    DatasetField,
    Reader,
    evenly_spaced_rows,
    kind_of,
    kind_to_fit,
)
from metriclearn.deep._readers.sequences import SequenceReader
from metriclearn.deep._readers.signals import SignalReader, looks_like_signals
from metriclearn.deep._readers.summary import EightBitImages, InputSummary, holds_floats
from metriclearn.deep._readers.tables import PassthroughReader, TableReader
from metriclearn.deep._readers.text import TextReader
from metriclearn.deep._readers.trees import TreeReader
from metriclearn.deep.networks import (
    CNN,
    MLP,
    Encoder,
    SequenceNetwork,
    SignalNetwork,
    TextNetwork,
    TreeNetwork,
)
from metriclearn.deep.pretrained import Pretrained, load_backbone

NETWORKS = ("auto", "mlp", "linear", "cnn", "signal", "text", "sequence", "tree")
_FOR_KIND = {"table": "mlp", "images": "cnn"}  # the other kinds are named as their networks
N_COMPONENTS = 128
# As a requested n_components, this keeps a module's width, within N_COMPONENTS and MOST_KEPT.
BOUNDED_WIDTH, MOST_KEPT = -1, 2048
_CLASSES = {
    "cnn": CNN,
    "signal": SignalNetwork,
    "text": TextNetwork,
    "sequence": SequenceNetwork,
    "tree": TreeNetwork,
}


class ImageOptions(NamedTuple):
    """These are the user's choices for reading images, or None to take them from the data."""

    size: Any  # (height, width)
    levels: tuple[float, float] | None  # black and white


@dataclass(frozen=True)
class TowerConfig:
    """A tower's config holds what is needed to rebuild its encoder, besides reader and weights."""

    kind: str  # a built-in network, "module" or "pretrained"
    n_components: int
    width: int | None
    normalize: bool
    non_negative: bool
    n_outputs: int = 0  # of a module or a pretrained model
    frozen: bool = False
    mirror: bool = False


class Tower(NamedTuple):
    """A tower takes one domain's samples through a reader and an encoder to their embeddings."""

    reader: Reader
    config: TowerConfig
    encoder: Encoder
    summary: InputSummary | None  # a version 1 file has none

    @property
    def reads_images(self) -> bool:
        return isinstance(self.reader, ImageReader | ProcessingReader)

    @property
    def can_mirror(self) -> bool:
        has_images = self.summary is not None and self.summary.kind == "images"
        return (self.reads_images or has_images) and not self.config.frozen

    @property
    def width(self) -> int | None:
        kind = self.config.kind
        is_foreign = kind in ("module", "pretrained") and not self.config.frozen
        if kind == "linear" or is_foreign or self.config.width == 0:
            return None
        return self.config.width or signature(_CLASSES.get(kind, MLP)).parameters["width"].default

    @property
    def image_size(self) -> tuple[int, ...] | None:
        if isinstance(self.reader, ProcessingReader):
            return self.reader.output_shape()[1:]
        return tuple(self.reader.shape[1:]) if isinstance(self.reader, ImageReader) else None

    @property
    def pixel_range(self) -> tuple[Any, Any] | None:
        reader: Any = self.reader
        return (reader.black, reader.white) if self.reads_images else None

    def open(self, samples: Any) -> BatchLoader:
        """Compare samples with those of the fit, and return their loader."""
        if self.summary is None:
            may_hold_files = self.reads_images and getattr(samples, "ndim", 1) == 1
            return self.reader.open(EightBitImages(samples) if may_hold_files else samples)
        self.summary.check_kind(samples)
        if self.reads_images:
            check_batch_axis(samples, getattr(self.reader, "shape", self.summary.shape))
        elif self.summary.kind == "images" and np.ndim(samples[0]) != len(self.summary.shape):
            raise ValueError(
                f"The module was fitted on arrays of shape {tuple(self.summary.shape)}, and needs "
                "a batch of such arrays. Put a single one in a list."
            )
        loader = self.reader.open(samples)
        self.summary.check_scale(samples, getattr(self.reader, "white", None))
        return loader


def decodes_files(tower: Tower, samples: Any) -> bool:
    """Return whether reading is slow and always gives the same. A Dataset's samples may vary."""
    return (
        tower.reads_images and not isinstance(samples, DatasetField) and is_file_or_pil(samples[0])
    )


def _summarise(reader: Reader, samples: Any) -> InputSummary:
    if isinstance(reader, ImageReader | ProcessingReader):
        return InputSummary.of(samples, "images", is_numeric=True)
    if isinstance(reader, SignalReader):
        return InputSummary.of(samples, "signals", is_numeric=True)
    kind = "tree" if isinstance(reader, TreeReader) else kind_of(samples)
    if isinstance(reader, SequenceReader) and kind == "table" and not holds_floats(samples):
        kind = "sequence"
    is_numeric = isinstance(reader, TableReader) or getattr(reader, "dtype", "") == "float32"
    return InputSummary.of(samples, kind, is_numeric)


class FeatureScaler(nn.Module):
    """This layer centres features, and scales them all by one factor to a mean variance of 1."""

    def __init__(self, n_features: int) -> None:
        super().__init__()
        self.means, self.scale = nn.Buffer(torch.zeros(n_features)), nn.Buffer(torch.ones(()))

    def fit(self, rows: Tensor) -> None:
        self.means.copy_(rows.mean(dim=0))
        self.scale.copy_(rows.var(dim=0).mean().clamp(min=1e-30).rsqrt())

    def forward(self, rows: Tensor) -> Tensor:
        return (rows - self.means) * self.scale


def build_encoder(config: TowerConfig, reader: Any, body: nn.Module | None = None) -> Encoder:
    """Build an untrained encoder. ``body`` is the user's module or the pretrained model."""
    kind, n_components = config.kind, config.n_components
    sizes: dict[str, Any] = {} if config.width is None else {"width": config.width}
    sizes |= {"width": 0} if kind == "linear" else {}
    projection: nn.Module | None = None
    if kind == "cnn":
        body = CNN(reader.shape, n_components, **sizes)
    elif kind == "signal":
        body = SignalNetwork(len(reader.means), reader.length, n_components, **sizes)
    elif kind == "text":
        body = TextNetwork(reader.n_terms, n_components, **sizes)
    elif kind == "sequence":
        body = SequenceNetwork(len(reader.tokens) + 2, reader.n_positions, n_components, **sizes)
    elif kind == "tree":
        body = TreeNetwork(reader.n_symbols, n_components, **sizes)
    elif isinstance(reader, TableReader):
        body = MLP(len(reader.means), n_components, **sizes)
    elif config.frozen:
        if isinstance(reader, SignalReader):
            body = nn.Identity()
        elif body is None:
            # Flat images lose their own brightness and contrast, as in normalised correlation.
            body = nn.GroupNorm(1, reader.shape[0], affine=False)
        head = MLP(config.n_outputs, n_components, **sizes)
        projection = nn.Sequential(FeatureScaler(config.n_outputs), head)
    elif config.n_outputs != n_components:
        projection = nn.Linear(config.n_outputs, n_components)
    assert body is not None
    flags = {name: getattr(config, name) for name in ("normalize", "non_negative", "mirror")}
    return Encoder(body, projection, **flags)


def _are_raw_images(samples: Any) -> bool:
    """Floats may have been prepared for the model already, which files and bytes have not."""
    return is_file_or_pil(samples[0]) or np.asarray(samples[0]).dtype == np.uint8


def _read_for_module(module: nn.Module, samples: Any, size: tuple[int, int] | None) -> Reader:
    kind = kind_to_fit(samples)
    if kind == "images" and hasattr(module, "pretrained_cfg") and _are_raw_images(samples):
        settings: Any = module.pretrained_cfg
        resized = {"input_size": (settings["input_size"][0], *size)} if size else {}
        return ProcessingReader.fit(timm_processor(settings | resized), samples)
    if kind == "images" and (size or is_file_or_pil(samples[0])):
        convolutions = (layer for layer in module.modules() if isinstance(layer, nn.Conv2d))
        reader = ImageReader.fit(samples, size, longest=np.inf)
        reader.shape[0] = next((layer.in_channels for layer in convolutions), reader.shape[0])
        return reader
    if kind == "text":
        return PassthroughReader("str")
    if kind == "sequence":
        raise ValueError("Lists of tokens need network='sequence'. Give a module token numbers.")
    if any(isinstance(part, nn.Embedding | nn.EmbeddingBag) for part in module.modules()):
        first = samples[:1] if hasattr(samples, "shape") else samples[0]
        if np.asarray(first).dtype.kind in "iu":
            return PassthroughReader("int64")
    return PassthroughReader("float32")


def _choose_network(network: str, samples: Any, size: tuple[int, int] | None) -> str:
    if network != "auto":
        return network
    if (kind := kind_to_fit(samples)) == "images" and not size and looks_like_signals(samples):
        return "signal"
    return _FOR_KIND.get(kind, kind)


def _read_for_built_in(kind: str, samples: Any, size: tuple[int, int] | None) -> Reader:
    if kind == "tree":
        return TreeReader.fit(samples)
    if kind == "text":
        return TextReader.fit(samples)
    if kind == "sequence":
        return SequenceReader.fit(samples)
    if kind == "signal":
        return SignalReader.fit(samples, allows_other_lengths=True)
    if kind_to_fit(samples) == "images" or (kind == "cnn" and kind_of(samples) == "text"):
        # Flattened, a shape that could be either loses nothing by being read as a signal.
        if kind != "cnn" and not size and looks_like_signals(samples, if_unsure=True):
            return SignalReader.fit(samples, allows_other_lengths=False)
        return ImageReader.fit(samples, size)
    if kind == "cnn":
        raise ValueError(
            "network='cnn' needs images. Reshape flat rows to (n_samples, height, width), "
            "with or without an axis of channels."
        )
    return TableReader.fit(samples)


def _with_levels(reader: Reader, images: ImageOptions) -> Reader:
    if images.levels and isinstance(reader, ImageReader | ProcessingReader):
        return replace(reader, black=images.levels[0], white=images.levels[1], covers_files=True)
    return reader


def build_tower(
    network: Any, samples: Any, requested: TowerConfig, images: ImageOptions
) -> tuple[Tower, BatchLoader]:
    """Build an untrained tower for the samples, and return it with their loader.

    ``requested`` holds the user's choices. Its ``n_components`` is 0 to keep a module's width.
    """
    reader: Reader
    body: nn.Module | None = None
    if network not in ("auto", "tree") and kind_of(samples) == "tree":
        raise ValueError("X holds nested tuples or syntax trees, which need network='tree'.")
    if isinstance(network, Pretrained):
        kind, (reader, body) = "pretrained", load_backbone(network, samples)
    elif isinstance(network, nn.Module):
        kind, body = "module", copy.deepcopy(network).cpu().float()
        reader = _read_for_module(body, samples, images.size)
    else:
        kind = _choose_network(network, samples, images.size)
        reader = _read_for_built_in(kind, samples, images.size)
    reader = _with_levels(reader, images)
    loader, config = reader.open(samples), replace(requested, kind=kind)
    if body is not None:
        probe = embed(body.eval(), loader, CPU, 2, evenly_spaced_rows(loader.n_rows, 2))
        frozen = not any(weight.requires_grad for weight in body.parameters())
        config = replace(config, n_outputs=probe.shape[1], frozen=frozen)
    elif isinstance(reader, ImageReader | SignalReader) and kind in ("mlp", "linear"):
        config = replace(config, n_outputs=loader.take(np.arange(1)).numel(), frozen=True)
    n_components = requested.n_components or config.n_outputs or N_COMPONENTS
    if n_components == BOUNDED_WIDTH:
        n_components = min(max(config.n_outputs, N_COMPONENTS), MOST_KEPT)
    config = replace(config, n_components=n_components)
    encoder = build_encoder(config, reader, body)
    return Tower(reader, config, encoder, _summarise(reader, samples)), loader


def share_tower(tower: Tower, samples: Any, images: ImageOptions) -> tuple[Tower, BatchLoader]:
    """Build a second domain's tower, which shares the weights and has its own statistics."""
    reader = tower.reader
    if isinstance(reader, TableReader):
        reader.open(samples)  # checks the number of features
        reader = TableReader.fit(samples)
    elif isinstance(reader, ImageReader):
        reader = _with_levels(replace(ImageReader.fit(samples, None), shape=reader.shape), images)
    elif isinstance(reader, SignalReader):
        reader.open(samples).take(np.arange(1))  # checks the number of channels
        own = SignalReader.fit(samples, reader.allows_other_lengths)
        reader = replace(own, length=reader.length)
    encoder = copy.deepcopy(tower.encoder, {id(w): w for w in tower.encoder.parameters()})
    return Tower(reader, tower.config, encoder, _summarise(reader, samples)), reader.open(samples)
