"""This module wraps Hugging Face models as networks."""

from dataclasses import KW_ONLY, dataclass
from os import PathLike
from typing import Any

import numpy as np
import torch
from PIL import Image
from sklearn.base import BaseEstimator
from torch import Tensor, nn

from metriclearn._images import channels_first, decode, is_file_or_pil
from metriclearn._optional import require
from metriclearn._typing import Array
from metriclearn._validation import check_flag
from metriclearn.base import estimator_parameters
from metriclearn.deep._readers.images import ImageReader
from metriclearn.deep._readers.samples import BatchLoader, as_strings, check_finite


@estimator_parameters
class Pretrained(BaseEstimator):
    """A pretrained Hugging Face image or text model serves as the ``network`` of an estimator.

    It brings its own preprocessing, and needs the extra ``pretrained``. The model is loaded by the
    fit, and code that comes with a model is never run.

    Parameters
    ----------
    name_or_folder : str or path
        The model's name on the hub, such as "facebook/dinov2-small", or a folder with its files.
    freeze : bool, default=True
        Whether to compute the model's features once and train a small network on them. False also
        fine-tunes the model itself, at a lower learning rate.

    Examples
    --------
    >>> from metriclearn import Pretrained, Siamese
    >>> model = Siamese(Pretrained("sentence-transformers/all-MiniLM-L6-v2"))
    >>> model.fit(texts, labels)  # doctest: +SKIP
    """

    name_or_folder: str | PathLike
    _: KW_ONLY
    freeze: bool = True


class Backbone(nn.Module):
    """A backbone pools a model's last layer to its mean, or to an image's class token."""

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
    """This reader tokenizes strings for a pretrained text model."""

    preprocessor: Any
    most_tokens: int

    def open(self, samples: Any) -> BatchLoader:
        strings = as_strings(samples)
        options = {"padding": True, "truncation": True, "max_length": self.most_tokens}
        return BatchLoader(
            len(strings),
            lambda rows: dict(
                self.preprocessor([strings[row] for row in rows], return_tensors="pt", **options)
            ),
        )


@dataclass
class ProcessingReader:
    """This reader prepares images for a pretrained model.

    ``black`` and ``white`` are the pixel range of images that come as arrays.
    """

    preprocessor: Any
    black: float
    white: float

    def _image(self, sample: Any, row: Array) -> Image.Image:
        if not is_file_or_pil(sample):
            values = channels_first(np.asarray(sample)[None]).astype(np.float32)
            check_finite(values, row[None])
            levels = (255 * (values[0] - self.black) / (self.white - self.black)).clip(0, 255)
            pixels = levels.round().astype(np.uint8).transpose(1, 2, 0)
            sample = Image.fromarray(pixels[..., 0] if len(levels) == 1 else pixels)
        return decode(sample)

    def open(self, samples: Any) -> BatchLoader:
        def take(rows: Array) -> dict[str, Tensor]:
            images = [self._image(samples[row], row) for row in rows]
            return {"pixel_values": self.preprocessor(images, return_tensors="pt").pixel_values}

        return BatchLoader(len(samples), take)


def load_preprocessor(folder: str, for_images: bool) -> Any:
    transformers = require("transformers", "pretrained")
    kind = transformers.AutoImageProcessor if for_images else transformers.AutoTokenizer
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
        levels = ImageReader.fit(samples, None)
        reader = ProcessingReader(load_preprocessor(name, True), levels.black, levels.white)
        return reader, Backbone(model)
    if model.main_input_name != "input_ids" or model.config.is_encoder_decoder:
        raise ValueError(f"{name} is not an encoder of text or images. Wrap it in a torch module.")
    tokenizer = load_preprocessor(name, False)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    most_tokens = min(
        tokenizer.model_max_length, getattr(model.config, "max_position_embeddings", 512)
    )
    return TokenizingReader(tokenizer, most_tokens), Backbone(model)
