"""Hugging Face models as networks."""

from dataclasses import dataclass
from os import PathLike
from typing import Any

import numpy as np
import torch
from PIL import Image
from sklearn.base import BaseEstimator
from torch import Tensor, nn

from metriclearn._images import channels_first, decode, is_encoded
from metriclearn._optional import require
from metriclearn._typing import Array
from metriclearn._validation import check_flag
from metriclearn.deep._readers.pictures import PictureReader
from metriclearn.deep._readers.samples import Source, as_strings, check_finite


class Pretrained(BaseEstimator):
    """A Hugging Face image or text model, with its own preprocessing, as a ``network``.

    It needs the extra ``pretrained``. The model is loaded by the fit, and code that comes with a
    model is never run.

    Parameters
    ----------
    name_or_folder : str or path
        Such as "facebook/dinov2-small" or "sentence-transformers/all-MiniLM-L6-v2".
    freeze : bool, default=True
        Compute the model's features once and train a small network on them. False also tunes the
        model itself, at a lower learning rate.
    """

    def __init__(self, name_or_folder: str | PathLike, *, freeze: bool = True) -> None:
        self.name_or_folder = name_or_folder
        self.freeze = freeze


class Backbone(nn.Module):
    """Pools a model's last layer: the mean over its places, or a picture's class token."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, batch: dict[str, Tensor]) -> Tensor:
        outputs = self.model(**batch)
        states = outputs.last_hidden_state
        if "attention_mask" in batch:
            mask = batch["attention_mask"][..., None]
            return (states * mask).sum(dim=1) / mask.sum(dim=1).clamp(min=1)
        if states.ndim == 4:
            return states.mean(dim=(2, 3))
        has_class_token = hasattr(getattr(self.model, "embeddings", None), "cls_token")
        return states[:, 0] if has_class_token else states.mean(dim=1)


@dataclass
class TokenizingReader:
    preprocessor: Any
    most_tokens: int

    def open(self, samples: Any) -> Source:
        strings = as_strings(samples)
        options = {"padding": True, "truncation": True, "max_length": self.most_tokens}
        return Source(
            len(strings),
            lambda rows: dict(
                self.preprocessor([strings[row] for row in rows], return_tensors="pt", **options)
            ),
        )


@dataclass
class ProcessingReader:
    """``black`` and ``white`` are the range of pictures that come as arrays."""

    preprocessor: Any
    black: float
    white: float

    def _picture(self, sample: Any, row: Array) -> Image.Image:
        if not is_encoded(sample):
            values = channels_first(np.asarray(sample)[None]).astype(np.float32)
            check_finite(values, row[None])
            levels = (255 * (values[0] - self.black) / (self.white - self.black)).clip(0, 255)
            pixels = levels.round().astype(np.uint8).transpose(1, 2, 0)
            sample = Image.fromarray(pixels[..., 0] if len(levels) == 1 else pixels)
        return decode(sample)

    def open(self, samples: Any) -> Source:
        def take(rows: Array) -> dict[str, Tensor]:
            pictures = [self._picture(samples[row], row) for row in rows]
            return {"pixel_values": self.preprocessor(pictures, return_tensors="pt").pixel_values}

        return Source(len(samples), take)


def load_preprocessor(folder: str, for_pictures: bool) -> Any:
    transformers = require("transformers", "pretrained")
    kind = transformers.AutoImageProcessor if for_pictures else transformers.AutoTokenizer
    return kind.from_pretrained(folder, trust_remote_code=False)


def load_pretrained(
    pretrained: Pretrained, samples: Any
) -> tuple[TokenizingReader | ProcessingReader, Backbone]:
    check_flag("freeze", pretrained.freeze)
    transformers, name = require("transformers", "pretrained"), str(pretrained.name_or_folder)
    model = transformers.AutoModel.from_pretrained(
        name, trust_remote_code=False, dtype=torch.float32
    )
    model.requires_grad_(not pretrained.freeze)
    if model.main_input_name == "pixel_values":
        levels = PictureReader.fit(samples, None)
        reader = ProcessingReader(load_preprocessor(name, True), levels.black, levels.white)
        return reader, Backbone(model)
    if model.main_input_name != "input_ids" or model.config.is_encoder_decoder:
        raise ValueError(
            f"{name} is not an encoder of text or pictures. Wrap it in a torch module."
        )
    tokenizer = load_preprocessor(name, False)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    most_tokens = min(
        tokenizer.model_max_length, getattr(model.config, "max_position_embeddings", 512)
    )
    return TokenizingReader(tokenizer, most_tokens), Backbone(model)
