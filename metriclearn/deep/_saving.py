"""This module converts fitted networks to plain values and arrays, and back."""

import copy
import dataclasses
import json
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from metriclearn._optional import require
from metriclearn._schema import check_fields
from metriclearn._typing import Array
from metriclearn.deep._backbones import (
    PROBE as PROBE_IMAGE,
    Backbone,
    ProcessingReader,
    TokenizingReader,
    load_image_processor,
    timm_processor,
)
from metriclearn.deep._devices import CPU, embed, seeded
from metriclearn.deep._model_files import CANNOT_SAVE, inert, outputs_agree
from metriclearn.deep._readers.images import ImageReader
from metriclearn.deep._readers.sequences import SequenceReader
from metriclearn.deep._readers.signals import SignalReader
from metriclearn.deep._readers.summary import InputSummary
from metriclearn.deep._readers.tables import PassthroughReader, TableReader
from metriclearn.deep._readers.text import TextReader
from metriclearn.deep._readers.trees import TreeReader
from metriclearn.deep._sentence_models import PROBE as PROBE_TEXTS, SentenceModel
from metriclearn.deep._towers import Tower, TowerConfig, build_encoder
from metriclearn.deep.augmentation import Augmentation
from metriclearn.deep.losses import VerificationLoss

_READERS: dict[str, Any] = {
    "table": TableReader,
    "plain": PassthroughReader,
    "images": ImageReader,
    "signals": SignalReader,
    "text": TextReader,
    "sequence": SequenceReader,
    "tree": TreeReader,
    "tokenizer": TokenizingReader,
    "image_processor": ProcessingReader,
}
_TOKENIZER_SETTINGS = ("pad_token", "padding_side", "truncation_side", "model_input_names")


def _weights(module: nn.Module) -> dict[str, Array]:
    return {name: tensor.numpy() for name, tensor in module.state_dict().items()}


def _fields_of(record: Any) -> dict[str, Any]:
    return {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}


def _record_from(kind: Any, fields: dict[str, Any]) -> Any:
    """Build a reader or a config from exactly its fields, so that none takes a default."""
    check_fields(kind.__name__, fields, [field.name for field in dataclasses.fields(kind)])
    return kind(**fields)


def _probe(tower: Tower) -> Array | None:
    """Embed made-up samples, if the tower has code that a file does not hold. None if it cannot."""
    if tower.config.kind not in ("module", "pretrained"):
        return None
    samples: Any = [PROBE_IMAGE] if tower.reads_images else PROBE_TEXTS
    if isinstance(tower.reader, PassthroughReader) and tower.reader.dtype != "str":
        shape = (tower.summary and tower.summary.shape) or [7]
        waves = np.sin(np.arange(2 * np.prod(shape)) ** 2).reshape(2, *shape)
        samples = waves > 0 if tower.reader.dtype == "int64" else waves
    try:
        with seeded(np.random.default_rng(0), CPU):
            return embed(tower.encoder, tower.reader.open(samples), CPU, 2)
    except Exception:  # a user's module may refuse anything but its own kind of sample
        return None


def _gives(tower: Tower, probe: Array | None) -> bool:
    return probe is None or ((found := _probe(tower)) is not None and outputs_agree(probe, found))


def _export_tower(tower: Tower) -> dict[str, Any]:
    fields = _fields_of(tower.reader)
    kind = next(name for name, reader in _READERS.items() if isinstance(tower.reader, reader))
    if kind == "tokenizer":
        tokenizer = fields["preprocessor"]
        settings = {name: getattr(tokenizer, name) for name in _TOKENIZER_SETTINGS}
        fields["preprocessor"] = settings | {"json": tokenizer.backend_tokenizer.to_str()}
    elif kind == "image_processor":
        processor = fields["preprocessor"]
        fields["preprocessor"] = (
            getattr(processor, "data_config", None) or processor.to_json_string()
        )
    body, weights = tower.encoder.body, _weights(tower.encoder)
    pretrained: Any = None
    if isinstance(body, Backbone) and isinstance(body.model, SentenceModel):
        pretrained = body.model.to_files()  # with its weights
        weights = {name: array for name, array in weights.items() if not name.startswith("body.")}
    elif isinstance(body, Backbone):
        pretrained = body.model.config.to_json_string(False)
    probe = _probe(tower)
    saved = {
        "reader": (kind, fields),
        "config": _fields_of(tower.config),
        "pretrained_config": pretrained,
        "weights": weights,
        "summary": tower.summary and _fields_of(tower.summary),
        # The user supplies a module to load, which checks it unless its outputs are random.
        "probe": probe if pretrained is None and _gives(tower, probe) else None,
    }
    if pretrained is not None:
        try:
            rebuilt = _restore_tower(saved, None)
        except RuntimeError as error:
            raise TypeError(CANNOT_SAVE) from error
        if not _gives(rebuilt, probe):
            raise TypeError(CANNOT_SAVE)
    return saved


def _is_code(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_is_code, value))
    return callable(value) and type(value) is not Augmentation


def export_state(
    model: Any, parameters: dict[str, Any], state: dict[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    plain = {"loss": model._head_kind() or "supcon", "mining": "semi-hard", "augment": False}
    plain |= {"optimizer": "auto", "scheduler": "auto", "callbacks": None}
    custom = [name for name in plain if _is_code(parameters[name])]
    if custom:
        warnings.warn(
            f"A custom {' or '.join(custom)} is code, and is not saved. It acts only in training, "
            "so set it again before a further fit.",
            stacklevel=2,
        )
    parameters |= {name: plain[name] for name in custom}
    if state:
        if _is_code(state.get("augment_")):
            del state["augment_"]
        head = state["head_"]
        state["head_"] = head and {"kind": head.kind, "weights": _weights(head)}
        state["_towers"] = [_export_tower(tower) for tower in model._towers]
    return parameters, state


def _filled(build: Callable[[], Any], weights: dict[str, Array]) -> Any:
    """Build a module and load its weights.

    The shapes are checked on the meta device first, so a file cannot claim more than it holds.
    """
    with torch.device("meta"):
        shapes = {name: tuple(tensor.shape) for name, tensor in build().state_dict().items()}
    if shapes != {name: array.shape for name, array in weights.items()}:
        raise RuntimeError("the saved weights do not fit the network")
    with seeded(np.random.default_rng(0), CPU):
        module = build()
    module.load_state_dict({name: torch.from_numpy(array) for name, array in weights.items()})
    return module.eval()


def _restore_reader(kind: str, fields: dict[str, Any]) -> Any:
    fields = dict(fields)
    if kind == "tokenizer":
        settings = {name: fields["preprocessor"][name] for name in _TOKENIZER_SETTINGS}
        rules = require("tokenizers", "pretrained").Tokenizer.from_str(
            fields["preprocessor"]["json"]
        )
        wrapper = require("transformers", "pretrained").PreTrainedTokenizerFast
        fields["preprocessor"] = wrapper(tokenizer_object=rules, **settings)
    elif kind == "image_processor" and isinstance(fields["preprocessor"], dict):
        fields["preprocessor"] = timm_processor(fields["preprocessor"])
    elif kind == "image_processor":
        with tempfile.TemporaryDirectory() as folder:
            text = json.dumps(inert(json.loads(fields["preprocessor"])))
            Path(folder, "preprocessor_config.json").write_text(text)
            fields["preprocessor"] = load_image_processor(folder)
    return _record_from(_READERS[kind], fields)


def _restore_tower(saved: dict[str, Any], network: Any) -> Tower:
    parts = ["reader", "config", "pretrained_config", "weights", "summary", "probe"]
    check_fields("tower", saved, parts)
    reader, config = _restore_reader(*saved["reader"]), _record_from(TowerConfig, saved["config"])
    text_model, weights = None, dict(saved["weights"])
    if isinstance(saved["pretrained_config"], dict):
        text_model = Backbone(SentenceModel.from_files(saved["pretrained_config"]))
        weights |= _weights(nn.ModuleDict({"body": text_model.requires_grad_(not config.frozen)}))

    def build() -> nn.Module:
        body = copy.deepcopy(network).cpu().float() if config.kind == "module" else text_model
        if config.kind == "pretrained" and text_model is None:
            transformers = require("transformers", "pretrained")
            settings = inert(json.loads(saved["pretrained_config"]))
            architecture = transformers.AutoConfig.for_model(**settings)
            model = transformers.AutoModel.from_config(architecture, trust_remote_code=False)
            body = Backbone(model.float().requires_grad_(not config.frozen))
        return build_encoder(config, reader, body)

    summary = saved["summary"] and _record_from(InputSummary, saved["summary"])
    tower = Tower(reader, config, _filled(build, weights), summary)
    if not _gives(tower, saved["probe"]):
        raise ValueError(
            "With the saved weights, the module gives other embeddings than when it was saved. "
            "Pass one with the same code and settings as load(path, network=...)."
        )
    return tower


@torch.inference_mode(False)
def restore_state(model: Any, state: dict[str, Any]) -> None:
    vars(model).update(state)
    second = getattr(model, "network_b", None)
    networks = model.network, model.network if second is None else second
    towers = list(map(_restore_tower, state["_towers"], networks))
    if getattr(model, "shared_", False):
        twin = towers[1].encoder
        for name, weight in towers[0].encoder.named_parameters(remove_duplicate=False):
            owner, _, attribute = name.rpartition(".")
            setattr(twin.get_submodule(owner), attribute, weight)
    head, width = state["head_"], towers[0].config.n_components
    if head is not None:
        check_fields("head", head, ["kind", "weights"])
    model._store(
        towers, head and _filled(lambda: VerificationLoss(width, head["kind"]), head["weights"])
    )
