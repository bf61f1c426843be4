"""This module exports a tower, with as much of its preprocessing as a graph can hold."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from metriclearn._images import channels_first
from metriclearn.deep._backbones import ProcessingReader
from metriclearn.deep._readers.images import ImageReader
from metriclearn.deep._readers.sequences import SequenceReader
from metriclearn.deep._readers.signals import SignalReader
from metriclearn.deep._readers.tables import PassthroughReader, TableReader
from metriclearn.deep._sentence_models import SentenceModel
from metriclearn.deep._towers import Tower


class ExportedTower(NamedTuple):
    """An exported tower is an ONNX model, with the shape and the type of a sample that it takes."""

    model: Any
    shape: tuple[Any, ...]
    dtype: str
    tokens: dict[str, int] | None  # for sequences, the number of each token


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


def export_tower(tower: Tower, shape: tuple[int, ...] | None, opset: int) -> ExportedTower:
    """Export a tower for batches of any size. Rows and signals must come standardised."""
    reader, dtype, tokens = tower.reader, "float32", None
    prepare: Callable[[Tensor], Any] = nn.Identity()
    encoder = copy.deepcopy(tower.encoder)
    text_model = getattr(encoder.body, "model", None)
    shape = tuple(shape or (tower.summary.shape if tower.summary else ()))
    free_axes = {0: torch.export.Dim.DYNAMIC}
    match reader:
        case TableReader():
            shape = reader.means.shape
        case SignalReader():
            prepare = partial(torch.reshape, shape=(-1, shape[0], len(reader.means)))
        case ImageReader():
            n_channels, *sides = reader.shape
            shape = shape or (*sides, *[n_channels] * (n_channels > 1))
            prepare = _image_preparation(reader, shape)
        case ProcessingReader():
            shape = reader.output_shape()
        case SequenceReader():
            if "" in reader.tokens:
                raise ValueError('The graph pads with "", so fit the model without that token.')
            tokens = {"": 0} | {token: n for n, token in enumerate(reader.tokens, start=2)}
            shape, dtype, free_axes[1] = (7,), "int64", torch.export.Dim.DYNAMIC
        case PassthroughReader() if isinstance(text_model, SentenceModel):
            encoder.body = _OnTokens(text_model)
            shape, dtype, free_axes[1] = (7,), "int64", torch.export.Dim.DYNAMIC
        case PassthroughReader(dtype="float32" | "int64"):
            dtype = reader.dtype
            if not shape:
                raise ValueError("The shape of the module's input is not recorded. Pass example.")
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
    return ExportedTower(
        program.model_proto, ("length",) if 1 in free_axes else shape, dtype, tokens
    )
