"""A few numbers that sum up a model's outputs for made-up samples.

Equal weights can give different embeddings, by another pooling, tokenizer, activation or function.
The samples come from formulas, which must never change, so a store keeps no real one.
"""

import warnings
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
from sklearn.preprocessing import FunctionTransformer

from metriclearn._linalg import dense
from metriclearn._models import embed
from metriclearn._typing import Array

# Outputs that differ by about this share are another model's. A GPU's rounding stays well below.
TOLERANCE = 0.01
_TEXTS = ["My Card is LOST.", " ".join(f"Café {n} opens at a quarter past" for n in range(99))]


def _noise(*shape: int) -> Array:
    return np.sin(np.arange(1, np.prod(shape) + 1, dtype=float) ** 2).reshape(shape)


def _candidates(model: Any) -> Iterator[list[Any]]:
    """Yield lists of batches, each of which a model may or may not take.

    A batch is one sample, so that no batch size changes the rounding.
    """
    shapes = [[n] for n in [getattr(model, "n_features_in_", None)] if n]
    for tower in getattr(model, "_towers", ()):
        if tower.summary and tower.summary.shape:
            shapes.append(tower.summary.shape)
    for shape in shapes:
        yield list(1 + _noise(2, 1, *shape) / 2)
    if not shapes:
        yield [[text] for text in _TEXTS]
        yield [(128 + 127 * _noise(1, 48, 64, 3)).astype(np.uint8)]


def _outputs(model: Any) -> Array:
    outputs = [np.empty(0)]
    for batches in _candidates(model):
        for is_second in (False, True)[: 1 + getattr(model, "_has_two_domains", False)]:
            # A model refuses the kinds of sample that it does not read, each in its own way.
            with suppress(Exception), warnings.catch_warnings(action="ignore"):
                run = model._embed_other if is_second else model.transform
                found = [np.asarray(dense(run(batch.copy()))).reshape(1, -1) for batch in batches]
                outputs += [embed(None, output)[0] for output in found]
    return np.concatenate(outputs)


def sketch_of(model: Any) -> Array | None:
    """Return the logarithm of the outputs' size and seven projections of their direction.

    The result is None if the digest settles the outputs, or if the model takes no made-up sample.
    """
    package, _, module = type(model).__module__.partition(".")
    is_network = package == "metriclearn" and module.startswith("deep.")
    is_foreign = package not in ("metriclearn", "sklearn") or isinstance(model, FunctionTransformer)
    if not (hasattr(model, "transform") and (is_network or is_foreign)):
        return None
    size = np.linalg.norm(outputs := _outputs(model))
    # A user's model may be random by design.
    if size == 0 or (is_foreign and not np.allclose(outputs, _outputs(model), atol=1e-4 * size)):
        return None
    return np.r_[np.log(size), _noise(7, len(outputs)) @ outputs / size]
