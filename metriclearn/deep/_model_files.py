"""This module packs the folder of a Hugging Face model into arrays, and checks what loads."""

import json
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from metriclearn._typing import Array

# The bytes of each file, by its name within the folder.
Files = dict[str, Array]

_MODULES = ("Transformer", "StaticEmbedding", "Pooling", "Dense", "LayerNorm", "Normalize")
_DATA_FILE = re.compile(r"(\w+/)?[\w-]+\.(json|safetensors|txt|model|codes|jinja)")
# These settings pass options to the loaders, or point outside the folder.
_LOADING = re.compile(r"(model|config|tokenizer|processor)_(kw)?args|.*_file|.*name_or_path")
CANNOT_SAVE = (
    "Cannot save this model: rebuilt from the data that a file may hold, it gives other "
    "embeddings. Keep its folder, or use pickle."
)


def inert(settings: Any) -> Any:
    """Drop the settings by which Hugging Face files can name code to fetch or import."""
    if not isinstance(settings, dict):
        return settings
    if ":" in str(settings.get("architecture", "")):  # timm would fetch "hf-hub:name"
        raise ValueError(f"A saved model cannot hold {settings['architecture']!r:.100}.")
    risky: tuple[str, ...] = (
        "implementation",
        "auto_map",
        "quantization",
        "kernel_config",
        "backbone",
        "custom_",
    )
    risky += ("checkpoint_path",)
    return {
        name: inert(value)
        for name, value in settings.items()
        if not (name.startswith("_") or any(word in name for word in risky))
    }


def _check(files: Files, error: type[Exception]) -> None:
    """Allow only data files inside the folder, and only modules from a fixed list."""
    strays = [name for name in files if not _DATA_FILE.fullmatch(name)]
    for module in json.loads(files["modules.json"].tobytes()) if "modules.json" in files else ():
        parts = module["type"].split(".")
        if parts[0] != "sentence_transformers" or parts[-1] not in _MODULES:
            strays.append(module["type"])
    if strays:
        raise error(
            f"A saved model cannot hold {strays[0]!r:.100}. It holds no code or pickle, and only "
            f"these modules of sentence-transformers: {', '.join(_MODULES)}."
        )


def pack(*writers: Callable[[str], Any]) -> Files:
    """Return the files that these functions write into a folder."""
    with tempfile.TemporaryDirectory() as folder:
        for write in writers:
            write(folder)
        paths = sorted(path for path in Path(folder).rglob("*") if path.is_file())
        files = {path.relative_to(folder).as_posix(): np.fromfile(path, np.uint8) for path in paths}
    _check(files, TypeError)
    return files


@contextmanager
def unpacked(files: Files) -> Iterator[str]:
    """Yield a temporary folder that holds the files."""
    _check(files, ValueError)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        for name, content in files.items():
            (path := Path(folder, name)).parent.mkdir(exist_ok=True)
            if name.endswith("config.json"):
                settings = inert(json.loads(content.tobytes()))
                kept = {key: settings[key] for key in settings if not _LOADING.fullmatch(key)}
                if settings.get("model_type") == "timm_wrapper":  # these shape its architecture
                    kept["model_args"] = settings.get("model_args")
                path.write_text(json.dumps(kept))
            else:
                content.tofile(path)
        yield folder


def check_all_loaded(name: str, model: nn.Module, run: Callable[[], Tensor]) -> None:
    """Refuse a model of transformers if ``run`` depends on weights that its checkpoint lacks.

    transformers marks the weights that it has read, and fills the others at random. That is
    harmless only for layers that are not used, such as BERT's pooler.
    """
    named = model.named_parameters()
    absent = {key: w for key, w in named if not getattr(w, "_is_hf_initialized", False)}
    if not absent:
        return
    with torch.enable_grad():
        gradients = torch.autograd.grad(run().sum(), list(absent.values()), allow_unused=True)
    if used := [key for key, found in zip(absent, gradients, strict=True) if found is not None]:
        raise ValueError(
            f"The checkpoint {name} lacks {len(used)} of the weights that its architecture uses, "
            f"such as {used[0]}, so they would be random. If it comes with its own code, which is "
            "never run here, load it yourself and pass it to Siamese as a torch module."
        )


def outputs_agree(first: Array, second: Array) -> bool:
    """Say whether two runs on a probe differ by no more than another processor's rounding."""
    if first.shape != second.shape:
        return False
    first, second = np.nan_to_num(first), np.nan_to_num(second)
    return bool(np.linalg.norm(first - second) <= 1e-3 * np.linalg.norm(first))
