"""This module loads pretrained models, each with the reader that prepares its samples."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from metriclearn._images import (
    channels_first,
    decode,
    has_high_depth,
    is_file_or_pil,
    open_image,
    to_8_bits,
    white_of_type,
)
from metriclearn._optional import require
from metriclearn._typing import Array
from metriclearn.deep._model_files import Files, check_all_loaded, pack, unpacked
from metriclearn.deep._readers.images import ImageReader
from metriclearn.deep._readers.samples import BatchLoader, as_strings, check_finite
from metriclearn.deep._sentence_models import SentenceModel

# An image with no symmetry, in no model's own size.
PROBE = Image.fromarray((np.arange(40 * 56 * 3).reshape(40, 56, 3) ** 1.5 % 251).astype(np.uint8))


class Backbone(nn.Module):
    """A backbone embeds a batch with a text model, or pools the last layer of an image model."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, batch: Any) -> Tensor:
        if isinstance(self.model, SentenceModel):
            return self.model(batch)
        batch = {"pixel_values": batch} if isinstance(batch, Tensor) else batch
        if self.model.config.model_type == "timm_wrapper":
            return self.model(**batch, do_pooling=True).pooler_output
        if hasattr(self.model, "get_image_features"):
            return self.model.get_image_features(**batch).pooler_output
        if self.model.config.model_type == "vit_mae":
            batch = batch | self._unmasked(batch["pixel_values"])
        states = self.model(**batch).last_hidden_state
        if "attention_mask" in batch:  # a text model from a version 1 file
            mask = batch["attention_mask"][..., None]
            return (states * mask).sum(dim=1) / mask.sum(dim=1).clamp(min=1)
        if states.ndim == 4:
            return states.mean(dim=(2, 3))
        has_class_token = hasattr(getattr(self.model, "embeddings", None), "cls_token")
        return states[:, 0] if has_class_token else states.mean(dim=1)

    def _unmasked(self, pixels: Tensor) -> dict[str, Tensor]:
        """Keep a masked autoencoder from dropping and shuffling its patches at random."""
        self.model.config.mask_ratio = 0.0
        n_patches = self.model.embeddings.patch_embeddings.num_patches
        order = torch.arange(n_patches, device=pixels.device)
        return {"noise": order.expand(len(pixels), -1)}


@dataclass
class TokenizingReader:
    """This reader tokenizes strings for a text model from a version 1 file."""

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

    ``black``, ``white`` and ``covers_files`` are those of an ``ImageReader``. If ``white`` is None,
    each image's type gives its range.
    """

    preprocessor: Any
    black: float = 0.0
    white: float | None = None
    covers_files: bool = False

    @classmethod
    def fit(cls, preprocessor: Any, samples: Any) -> Self:
        levels = ImageReader.fit(samples, None)
        return cls(preprocessor, levels.black, levels.white, levels.covers_files)

    def _image(self, sample: Any, row: Array) -> Image.Image:
        if is_file_or_pil(sample) and not (
            self.covers_files and has_high_depth(sample := open_image(sample))
        ):
            return decode(sample)
        values = channels_first(np.asarray(sample)[None])
        check_finite(values, row[None])
        white = white_of_type(values, f"image {row}") if self.white is None else self.white
        return decode(to_8_bits(values[0], self.black, white))

    def open(self, samples: Any) -> BatchLoader:
        def take(rows: Array) -> Tensor:
            images = [self._image(samples[row], row) for row in rows]
            return self.preprocessor(images, return_tensors="pt").pixel_values

        return BatchLoader(len(samples), take)

    def output_shape(self) -> tuple[int, ...]:
        """Return the channels, height and width that the model gets of a square image."""
        return tuple(self.open([Image.new("RGB", (32, 32))]).take(np.arange(1)).shape[1:])


def timm_processor(settings: dict[str, Any]) -> Any:
    """Return the preprocessing that a timm model's ``pretrained_cfg`` describes."""
    require("timm", "timm")
    return require("transformers", "timm").TimmWrapperImageProcessor(settings)


def load_image_processor(name_or_folder: str) -> Any:
    kind = require("transformers", "pretrained").AutoImageProcessor
    return kind.from_pretrained(name_or_folder, trust_remote_code=False)


class ImageModel(NamedTuple):
    """An image model comes with its own preprocessing."""

    preprocessor: Any
    backbone: Backbone

    @classmethod
    def load(cls, name_or_folder: str) -> Self:
        transformers = require("transformers", "pretrained")
        config = transformers.AutoConfig.from_pretrained(name_or_folder, trust_remote_code=False)
        # timm saves the size of a classifier, which transformers also passes, to leave it out.
        (getattr(config, "model_args", None) or {}).pop("num_classes", None)
        model = transformers.AutoModel.from_pretrained(
            name_or_folder, config=config, trust_remote_code=False, dtype=torch.float32
        )
        loaded = cls(load_image_processor(name_or_folder), Backbone(model).eval())
        check_all_loaded(name_or_folder, model, loaded._embed_probe)
        return loaded

    def _embed_probe(self) -> Tensor:
        return self.backbone(ProcessingReader(self.preprocessor).open([PROBE]).take(np.arange(1)))

    @torch.no_grad()
    def probe(self) -> Array:
        """Return the embedding of a fixed image, by which a saved copy is checked."""
        return self._embed_probe().numpy()

    def to_files(self) -> Files:
        return pack(self.preprocessor.save_pretrained, self.backbone.model.save_pretrained)

    @classmethod
    def from_files(cls, files: Files) -> Self:
        with unpacked(files) as folder:
            return cls.load(folder)


def kinds_read_by(name_or_folder: str) -> list[str]:
    """Return "text", "images" or both, from a model's configuration alone."""
    transformers = require("transformers", "pretrained")
    model_type = transformers.PreTrainedConfig.get_config_dict(name_or_folder)[0].get("model_type")
    if model_type == "timm_wrapper":
        require("timm", "timm")
        return ["images"]
    # Some folders of sentence-transformers have no such configuration.
    if model_type not in transformers.CONFIG_MAPPING:
        return ["text"]
    architecture = transformers.MODEL_MAPPING.get(transformers.CONFIG_MAPPING[model_type], None)
    if hasattr(architecture, "get_image_features") and hasattr(architecture, "get_text_features"):
        return ["text", "images"]
    main_input = getattr(architecture, "main_input_name", "input_ids")
    if main_input not in ("input_ids", "pixel_values"):
        raise ValueError(
            f"{name_or_folder} is not an encoder of text or images. Wrap it in a torch module."
        )
    return ["images" if main_input == "pixel_values" else "text"]
