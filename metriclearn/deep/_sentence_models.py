"""This module runs pretrained text models through sentence-transformers."""

from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from metriclearn._optional import require
from metriclearn._threads import row_blocks
from metriclearn._typing import Array
from metriclearn.deep._devices import to_device
from metriclearn.deep._model_files import Files, check_all_loaded, pack, unpacked

# A model that states no longest text gets this many tokens.
DEFAULT_TOKENS = 512
# The names under which models state the prompt of a document, in order of precedence.
DOCUMENT_PROMPTS = ("document", "passage", "corpus")
PROBE = ["A probe, in Words of 2 kinds: naïve ключ.", "is my card lost? " * 40]


def _token_limit(module: Any) -> int:
    """Return the longest input that a Transformer module's positions can hold."""
    stated = module.max_seq_length
    if stated > 10**9:  # the mark of a tokenizer that states none
        stated = getattr(module.config.get_text_config(), "max_position_embeddings", DEFAULT_TOKENS)
        stated = stated if stated > 0 else DEFAULT_TOKENS
    embeddings = getattr(module.model, "embeddings", None)
    positions: Any = getattr(embeddings, "position_embeddings", None)
    if getattr(positions, "padding_idx", None) is None:
        return stated
    # RoBERTa and its kin number the positions from just after the padding token.
    return min(stated, positions.num_embeddings - positions.padding_idx - 1)


def _make_reliable(module: Any) -> None:
    """Correct the settings that would crash a Transformer module, or tie a text to its batch."""
    if module.config.model_type == "dpr":
        raise ValueError(
            "A DPR checkpoint holds one of two encoders, which sentence-transformers cannot run. "
            "Use a conversion, such as "
            "sentence-transformers/facebook-dpr-ctx_encoder-single-nq-base."
        )
    tokenizer = module.tokenizer
    tokenizer.padding_side = "right"
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    if "attention_mask" not in tokenizer.model_input_names:
        tokenizer.model_input_names = [*tokenizer.model_input_names, "attention_mask"]
    module.max_seq_length = _token_limit(module)
    # A model that also reads images would otherwise open a text that looks like a file or a URL.
    kinds = [kind for kind in ("text", "message") if kind in module.modality_config]
    module.modality_config = {kind: module.modality_config[kind] for kind in kinds}
    module.input_formatter.supported_modalities = kinds


def _limit_tokens(module: Any, most: int) -> None:
    """Lower each of the limits that a Transformer module has, which override one another."""
    for name in ("max_seq_length", "query_length", "document_length"):
        if (limit := getattr(module, name, None)) is not None:
            setattr(module, name, min(limit, most))
    for options in module.processing_kwargs.values():
        if options.get("max_length"):
            options["max_length"] = min(options["max_length"], most)


class SentenceModel(nn.Module):
    """This module embeds a list of strings as its SentenceTransformer does, in any batch."""

    def __init__(self, name_or_folder: str, **options: Any) -> None:
        super().__init__()
        self.transformer = require("sentence_transformers", "pretrained").SentenceTransformer(
            name_or_folder,
            device="cpu",
            trust_remote_code=False,
            model_kwargs={"dtype": torch.float32},
            **options,
        )
        for module in self._modules_of_type("Transformer"):
            _make_reliable(module)
        self._can_pad = False
        for module in self._modules_of_type("Transformer"):
            check_all_loaded(name_or_folder, module.model, partial(self.eval(), ["a"]))
        # Some architectures, such as FNet and ConvBERT, let padding reach the other tokens.
        alone = self.transformer.encode(["a"])[0]
        padded = self.transformer.encode(["a", "a " * 24])[0]
        self._can_pad = bool(np.linalg.norm(padded - alone) <= 1e-4 * np.linalg.norm(alone))
        self.n_outputs = len(alone)

    def _modules_of_type(self, name: str) -> list[Any]:
        library = require("sentence_transformers.sentence_transformer.modules", "pretrained")
        return [part for part in self.modules() if isinstance(part, getattr(library, name))]

    def configure(
        self, prompts: dict[str, str], prompt_name: str | None, max_tokens: int | None
    ) -> None:
        model = self.transformer
        # sentence-transformers adds an empty "document" prompt, which would hide its other names.
        documents = [prompts[name] for name in DOCUMENT_PROMPTS if name in prompts]
        documents += filter(None, map(model.prompts.get, DOCUMENT_PROMPTS))
        model.prompts |= prompts | {"document": next(iter(documents), "")}
        if prompt_name is not None and prompt_name not in model.prompts:
            raise ValueError(
                f"prompt_name must be one of {', '.join(map(repr, model.prompts))}, not "
                f"{prompt_name!r}. Add others with prompts."
            )
        model.default_prompt_name = prompt_name or model.default_prompt_name
        unused = prompts.keys() - {"query", *DOCUMENT_PROMPTS, model.default_prompt_name}
        if unused and prompt_name is None:
            raise ValueError(
                f"Nothing would use the prompt {min(unused)!r}. Name it 'query' or 'document', "
                "or choose it with prompt_name."
            )
        if max_tokens is not None:
            for module in self._modules_of_type("Transformer"):
                _limit_tokens(module, max_tokens)
            for module in self._modules_of_type("StaticEmbedding"):
                own = module.tokenizer.truncation or {"max_length": max_tokens}
                module.tokenizer.enable_truncation(min(max_tokens, own["max_length"]))

    def encode(self, texts: list[str], method: str = "encode", batch_size: int = 32) -> Array:
        """Embed in batches of similar length, by "encode", "encode_query" or "encode_document"."""
        size = batch_size if self._can_pad else 1
        return getattr(self.transformer, method)(texts, batch_size=size, show_progress_bar=False)

    def forward(self, texts: list[str]) -> Tensor:
        model = self.transformer
        if not (self.training or torch.is_grad_enabled()):
            return torch.from_numpy(self.encode(texts)).to(model.device)
        prompt, parts = model.prompts.get(model.default_prompt_name), []
        for block in row_blocks(len(texts), len(texts) if self._can_pad else 1):
            features = dict(model.preprocess(texts[block], prompt=prompt))
            parts.append(model(to_device(features, model.device))["sentence_embedding"])
        return torch.cat(parts)

    def probe(self) -> Array:
        """Return the embeddings of fixed texts, by which a saved copy is checked."""
        methods = "encode", "encode_query", "encode_document"
        return np.vstack([self.encode(PROBE, method) for method in methods])

    def to_files(self) -> Files:
        return pack(partial(self.transformer.save, create_model_card=False))

    @classmethod
    def from_files(cls, files: Files) -> Self:
        with unpacked(files) as folder:
            return cls(folder, local_files_only=True)
