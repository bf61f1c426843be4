"""This module exports a tower, with as much of its preprocessing as a graph can hold."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional

from metriclearn._images import channels_first
from metriclearn._typing import Array
from metriclearn.deep._backbones import ProcessingReader
from metriclearn.deep._readers.images import ImageReader
from metriclearn.deep._readers.sequences import SequenceReader
from metriclearn.deep._readers.signals import SignalReader
from metriclearn.deep._readers.tables import PassthroughReader, TableReader
from metriclearn.deep._readers.trees import TreeReader
from metriclearn.deep._sentence_models import SentenceModel
from metriclearn.deep._towers import Tower

_TEXTS = ["a", "the card is lost", "How long does a transfer to another bank take?", "12 red pins"]


class ExportedTower(NamedTuple):
    """An exported tower is an ONNX model, with the shape and the type of a sample that it takes."""

    model: Any
    shape: tuple[Any, ...]
    dtype: str
    tokens: dict[str, int] | None  # for sequences, the number of each token
    probe: tuple[Any, Array]  # made-up samples, and the same as the whole graph takes them


class _Prepared(nn.Module):
    def __init__(self, prepare: Callable[[Tensor], Any], encoder: nn.Module) -> None:
        super().__init__()
        self.prepare, self.encoder = prepare, encoder

    def forward(self, batch: Tensor) -> Tensor:
        return self.encoder(self.prepare(batch))


class _OnTokens(nn.Module):
    """This module runs a pretrained text model on its token numbers, padded with -1."""

    def __init__(self, text_model: SentenceModel) -> None:
        super().__init__()
        model = self.model = text_model.transformer
        # What a model needs beside the tokens, such as a prompt's length, is the same for any text.
        features = model.preprocess(["a"], prompt=model.prompts.get(model.default_prompt_name))
        if "attention_mask" not in features:
            raise TypeError("This text model takes no padded tokens, so it has no ONNX form.")
        self.settings = {k: value for k, value in features.items() if not torch.is_tensor(value)}
        self.padding = model.tokenizer.pad_token_id

    def tokens(self, texts: list[str]) -> Array:
        prompt = self.model.prompts.get(self.model.default_prompt_name)
        features = self.model.preprocess(texts, prompt=prompt)
        return np.where(features["attention_mask"], features["input_ids"], -1)

    def forward(self, tokens: Tensor) -> Tensor:
        present = tokens >= 0
        batch = {"input_ids": tokens.where(present, self.padding), "attention_mask": present.long()}
        return self.model(self.settings | batch)["sentence_embedding"]


def _resizing(old: int, new: int) -> Tensor:
    """Return the matrix that resizes one side as the reader does. Runtimes' own resizing varies."""
    identity = torch.eye(old)[None, None]
    return functional.interpolate(identity, (new, old), mode="bilinear", antialias=True)[0, 0]


def _image_preparation(reader: ImageReader, shape: tuple[int, ...]) -> Callable[[Tensor], Tensor]:
    laid_out = channels_first(np.empty((0, *shape))).shape[1:]
    down, across = map(_resizing, laid_out[1:], reader.shape[1:])

    def prepare(images: Tensor) -> Tensor:
        if laid_out != shape:
            images = images[:, None] if len(shape) == 2 else images.permute(0, 3, 1, 2)
        if list(laid_out[1:]) != reader.shape[1:]:
            images = down @ images @ across.T
        return reader.convert_channels((images - reader.black) / (reader.white - reader.black))

    return prepare


def _around_means(reader: TableReader | SignalReader, shape: tuple[int, ...]) -> Array:
    noise = np.random.default_rng(0).normal(size=shape)
    return reader.means + noise / np.where(reader.scales, reader.scales, np.inf)


def _levels(shape: tuple[int, ...]) -> Array:
    """Make up samples from 0 to 1, which run from bright to dark so that they embed apart."""
    generator = np.random.default_rng(0)
    return np.stack([generator.random(shape) ** power for power in np.geomspace(0.2, 5, 8)])


def export_tower(tower: Tower, shape: tuple[int, ...] | None, opset: int) -> ExportedTower:
    """Export a tower for batches of any size. Rows and signals must come standardised."""
    reader, dtype, tokens = tower.reader, "float32", None
    prepare: Callable[[Tensor], Any] = nn.Identity()
    samples: Any
    inputs = None
    encoder = copy.deepcopy(tower.encoder).cpu()
    text_model = getattr(encoder.body, "model", None)
    shape = tuple(shape or (tower.summary.shape if tower.summary else ()))
    free_axes = {0: torch.export.Dim.DYNAMIC}
    match reader:
        case TableReader():
            shape = reader.means.shape
            samples = _around_means(reader, (64, *shape))
        case SignalReader():
            prepare = partial(torch.reshape, shape=(-1, shape[0], len(reader.means)))
            samples = _around_means(reader, (8, *shape))
        case ImageReader():
            n_channels, *sides = reader.shape
            shape = shape or (*sides, *[n_channels] * (n_channels > 1))
            prepare = _image_preparation(reader, shape)
            samples = reader.black + (reader.white - reader.black) * _levels(shape)
        case ProcessingReader():
            samples = list(map(Image.fromarray, (255 * _levels((32, 32, 3))).astype(np.uint8)))
            inputs = reader.open(samples).take(np.arange(len(samples))).numpy()
            shape = inputs.shape[1:]
        case SequenceReader():
            if "" in reader.tokens:
                raise ValueError('The graph pads with "", so fit the model without that token.')
            tokens = {"": 0} | {token: n for n, token in enumerate(reader.tokens, start=2)}
            draw = np.random.default_rng(0).choice
            samples = [draw([*reader.tokens, "unseen token"], n).tolist() for n in range(1, 40, 5)]
            inputs = np.array([row + [""] * (len(samples[-1]) - len(row)) for row in samples])
            shape, dtype, free_axes[1] = (7,), "int64", torch.export.Dim.DYNAMIC
        case PassthroughReader() if isinstance(text_model, SentenceModel):
            encoder.body = _OnTokens(text_model)
            samples, inputs = _TEXTS, encoder.body.tokens(_TEXTS)
            shape, dtype, free_axes[1] = (7,), "int64", torch.export.Dim.DYNAMIC
        case PassthroughReader(dtype="float32" | "int64"):
            dtype = reader.dtype
            if not shape:
                raise ValueError("The shape of the module's input is not recorded. Pass example.")
            samples = _levels(shape) * max((tower.summary and tower.summary.magnitudes) or [1])
            if dtype == "int64":
                tables = [
                    m for m in encoder.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag)
                ]
                samples = (_levels(shape) * min(m.num_embeddings for m in tables)).astype(np.int64)
        case TreeReader():
            raise TypeError(
                "The 'tree' network has no ONNX form, because each tree sets its graph."
            )
        case _:
            raise TypeError(
                "This network has no ONNX form, because Python code splits its strings. For text, "
                "train on a Pretrained model, or on embeddings from a model that has one."
            )
    module = _Prepared(prepare, encoder).eval().requires_grad_(False)
    batch = torch.ones(2, *shape, dtype=getattr(torch, dtype))
    try:
        program: Any = torch.onnx.export(
            module,
            (batch,),
            dynamic_shapes=[free_axes],
            opset_version=opset,
            dynamo=True,
            verbose=False,
        )
    except torch.onnx.OnnxExporterError as error:
        raise TypeError("torch cannot export this network for batches of any size.") from error
    axes = ("length",) if 1 in free_axes else shape
    probe = samples, samples if inputs is None else inputs
    return ExportedTower(program.model_proto, axes, dtype, tokens, probe)
