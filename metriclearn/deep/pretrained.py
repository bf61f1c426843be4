"""This module holds the transformer that embeds text or images with a Hugging Face model."""

import hashlib
from dataclasses import KW_ONLY
from os import PathLike, fspath
from typing import Any, Self

import numpy as np
import torch
from sklearn.utils import Tags

from metriclearn._torch_devices import choose_device
from metriclearn._typing import Array, SamplesLike
from metriclearn._validation import check_count, check_flag, check_option
from metriclearn.base import MetricLearner, estimator_parameters
from metriclearn.deep._backbones import Backbone, ImageModel, ProcessingReader, kinds_read_by
from metriclearn.deep._devices import CPU, copy_on, embed, seeded
from metriclearn.deep._model_files import CANNOT_SAVE, outputs_agree
from metriclearn.deep._readers.images import check_batch_axis
from metriclearn.deep._readers.samples import (
    as_samples,
    as_strings,
    ends_like_an_image,
    kind_of,
    kind_to_fit,
    mostly,
)
from metriclearn.deep._readers.tables import PassthroughReader
from metriclearn.deep._sentence_models import SentenceModel

_MODELS: dict[str, Any] = {"text": SentenceModel, "images": ImageModel}


@estimator_parameters
class Pretrained(MetricLearner):
    """A pretrained Hugging Face model embeds text or images, with no training.

    It is a transformer, for a pipeline or a ``Gallery``. It also serves as the ``network`` of a
    ``Siamese`` and the ``encoder`` of a ``RetrievalAdapter``. Text goes to sentence-transformers,
    and so gets the model's own pooling, prompts and normalisation. Images get the model's own
    preprocessing. It needs the extra ``pretrained``. The model is loaded on first use, and code
    that comes with a model is never run.

    Parameters
    ----------
    name_or_folder : str or path
        The model's name on the hub, such as "facebook/dinov2-small" or "timm/resnet18.a1_in1k", or
        a folder with its files. The models of timm need the extra ``timm``.
    freeze : bool, default=True
        As a ``network``, whether to compute the model's features once and train a small network on
        them. False also fine-tunes the model itself, at a lower learning rate.
    prompts : dict of str, optional
        Texts to put in front of the input, by name, which add to those of the model. The E5
        models need ``{"query": "query: ", "document": "passage: "}``. "passage" and "corpus" are
        other names for "document".
    prompt_name : str, optional
        The prompt for ``transform``. By default it is the model's own choice, which is often none.
    max_tokens : int, optional
        Longer texts are cut to this many tokens. The model's own limit always holds.
    strings : {"auto", "text", "paths"}, default="auto"
        What strings are to a model that reads both text and images, such as CLIP. "auto" takes
        them as ``fit`` found them, or else as text, and then refuses what looks like image files.
        A ``pathlib.Path`` is always an image.
    batch_size : int, default=32
        How many samples the transforms embed at once. It does not change the embeddings.
    device : str or torch.device, default="auto"
        Where the transforms run. "auto" takes an accelerator if there is one.

    Attributes
    ----------
    model_ : torch.nn.Module
        The SentenceTransformer, or the image model of transformers, once it has been loaded.
    strings_ : {"text", "paths"}
        What the strings were, if ``fit`` was given some.

    References
    ----------
    Reimers and Gurevych (2019). Sentence-BERT: sentence embeddings using Siamese BERT-networks.
    EMNLP.

    Examples
    --------
    >>> from metriclearn import Pretrained
    >>> encoder = Pretrained("sentence-transformers/all-MiniLM-L6-v2")
    >>> encoder.transform(["My card is lost", "Reset my PIN"]).shape  # doctest: +SKIP
    (2, 384)
    """

    _stored = ("_loaded?", "strings_?")

    name_or_folder: str | PathLike
    _: KW_ONLY
    freeze: bool = True
    prompts: dict[str, str] | None = None
    prompt_name: str | None = None
    max_tokens: int | None = None
    strings: str = "auto"
    batch_size: int = 32
    device: Any = "auto"

    def _settings(self) -> list[Any]:
        """List the parameters that a loaded model depends on."""
        check_count("max_tokens", self.max_tokens, allow_none=True)
        prompts = self.prompts or {}
        if not (isinstance(prompts, dict) and all(isinstance(p, str) for p in prompts.values())):
            raise ValueError(f"prompts must be a dict from names to strings, not {prompts!r:.80}.")
        return [fspath(self.name_or_folder), dict(prompts), self.prompt_name, self.max_tokens]

    def _models(self) -> dict[str, Any]:
        """Map each kind of sample that the model reads to the model, or to None until it loads."""
        if getattr(self, "_loaded", (None,))[0] != (settings := self._settings()):
            self._loaded = settings, dict.fromkeys(kinds_read_by(settings[0]))
        return self._loaded[1]

    @torch.inference_mode(False)
    def _load(self, kind: str) -> Any:
        name, *text_settings = self._settings()
        if kind == "images":
            return ImageModel.load(name)
        model = SentenceModel(name)
        model.configure(*text_settings)
        return model.eval()

    def _kind_for(self, kinds: list[str], samples: Any, if_auto: str | None) -> str:
        """The samples decide only for a model that reads both text and images."""
        check_option("strings", self.strings, ["auto", "text", "paths"])
        if len(kinds) == 1 or samples is None:
            return kinds[0]
        if (kind := kind_of(samples)) != "text":
            return "images" if kind == "images" else "text"
        strings = if_auto if self.strings == "auto" else self.strings
        if strings is None and mostly(samples, ends_like_an_image):
            raise ValueError(
                "This model reads both text and images, and these strings could be either. Pass "
                "images as pathlib.Path, or set strings='text' or strings='paths'."
            )
        return "images" if strings == "paths" else "text"

    def _model_for(self, samples: Any, strings: str | None) -> Any:
        models = self._models()
        kind = self._kind_for(list(models), samples, strings)
        if models[kind] is None:
            with seeded(np.random.default_rng(0), CPU):
                models[kind] = self._load(kind)
        return models[kind]

    @property
    def model_(self) -> Any:
        for model in vars(self).get("_loaded", (None, {}))[1].values():
            if model is not None:
                is_text = isinstance(model, SentenceModel)
                return model.transformer if is_text else model.backbone.model
        raise AttributeError("The model is not loaded yet. Call fit or transform first.")

    def fit(self, X: SamplesLike = None, y: Any = None) -> Self:
        """Load the model, which learns nothing. A saved file then holds the model itself.

        Parameters
        ----------
        X : samples, optional
            Strings or images. They matter only to a model that reads both, such as CLIP.
        y : None
            Ignored.

        Returns
        -------
        self
            The transformer.
        """
        samples = None if X is None else as_samples(X, "images" in self._models())
        strings = "paths" if isinstance(X, str) else _strings_in(samples, list(self._models()))
        model = self._model_for(samples, strings)
        if strings is not None:
            self.strings_ = "text" if isinstance(model, SentenceModel) else "paths"
        elif X is not None:
            self.__dict__.pop("strings_", None)
        return self

    def _embed(self, X: SamplesLike, method: str = "encode") -> Array:
        check_count("batch_size", self.batch_size)
        strings, kinds = vars(self).get("strings_"), list(self._models())
        takes_paths = "text" not in kinds or "paths" in (self.strings, strings)
        samples = as_samples(X, takes_paths or (isinstance(X, PathLike) and "images" in kinds))
        device = choose_device(self.device, required=False)
        if hasattr(samples, "columns"):
            raise ValueError("X is a table. Pass one column, or join each row into one string.")
        model = self._model_for(samples, strings)
        if isinstance(model, SentenceModel):
            text_model: Any = copy_on(model, device)
            return text_model.encode(as_strings(samples), method, self.batch_size)
        check_batch_axis(samples, [3, 0, 0])
        loader = ProcessingReader(model.preprocessor).open(samples)
        return embed(copy_on(model.backbone, device), loader, device, self.batch_size)

    def transform_queries(self, X: SamplesLike) -> Array:
        """Embed search queries, with the prompt named "query" if the model has one.

        Parameters
        ----------
        X : samples
            Strings or images.

        Returns
        -------
        ndarray of shape (n_samples, n_features)
            The embeddings.
        """
        return self._embed(X, "encode_query")

    def transform_documents(self, X: SamplesLike) -> Array:
        """Embed documents to search, with the prompt named "document" if the model has one.

        Parameters
        ----------
        X : samples
            Strings or images.

        Returns
        -------
        ndarray of shape (n_samples, n_features)
            The embeddings.
        """
        return self._embed(X, "encode_document")

    @property
    def _n_features_out(self) -> int:
        is_text = "text" in self._models()
        return self._embed(["a"] if is_text else np.zeros((1, 32, 32, 3), np.uint8)).shape[1]

    def _defining_values(self) -> list[Any]:
        """Return what a gallery knows the model by: its weights and prompt, and not its place."""
        if not any(self._models().values()):
            self.fit()
        # A checkpoint often lacks the pooler, which is unused and then gets random weights.
        weights = {
            hashlib.sha256(tensor.contiguous().numpy()).digest()
            for name, tensor in self.model_.state_dict().items()
            if "pooler." not in name
        }
        name = getattr(self.model_, "default_prompt_name", None)
        return [weights, name and self.model_.prompts[name], self.max_tokens]

    def _export_state(
        self, parameters: dict[str, Any], state: dict[str, Any]
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        if not state or state["_loaded"][0] != self._settings():
            return parameters, {}
        files = {kind: model and model.to_files() for kind, model in self._models().items()}
        for kind, copy in _from_files(files).items():
            if copy and not outputs_agree(self._models()[kind].probe(), copy.probe()):
                raise TypeError(CANNOT_SAVE)
        return parameters, state | {"_loaded": files}

    def _restore_state(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _loaded=(self._settings(), _from_files(state["_loaded"])))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.requires_fit = tags.target_tags.required = tags.input_tags.two_d_array = False
        tags.input_tags.string = True
        return tags


@torch.inference_mode(False)
def _from_files(saved: dict[str, Any]) -> dict[str, Any]:
    with seeded(np.random.default_rng(0), CPU):
        return {kind: files and _MODELS[kind].from_files(files) for kind, files in saved.items()}


def _strings_in(samples: Any, kinds: list[str]) -> str | None:
    """Return what a fit takes its strings for, or None if it has none."""
    if samples is None or kind_of(samples) != "text":
        return None
    return "paths" if "images" in kinds and kind_to_fit(samples) == "images" else "text"


def load_backbone(
    pretrained: Pretrained, samples: Any
) -> tuple[PassthroughReader | ProcessingReader, Backbone]:
    """Load a fresh copy of the model for a network to train, and return it with its reader."""
    check_flag("freeze", pretrained.freeze)
    kinds = kinds_read_by(fspath(pretrained.name_or_folder))
    kind = pretrained._kind_for(kinds, samples, _strings_in(samples, kinds))
    model, trains = pretrained._load(kind), not pretrained.freeze
    if kind == "text":
        return PassthroughReader("str"), Backbone(model).requires_grad_(trains)
    return ProcessingReader.fit(model.preprocessor, samples), model.backbone.requires_grad_(trains)
