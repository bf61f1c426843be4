"""This module holds the public function, which checks a graph before it writes it."""

import json
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from metriclearn._files import replacing
from metriclearn._linalg import dense
from metriclearn._optional import require
from metriclearn._typing import Array
from metriclearn._validation import check_complete, check_option

# The largest error that a check allows, as a share of the spread of the embeddings.
TOLERANCE = 1e-3


def _check_agreement(found: Array, expected: Array) -> None:
    if found.shape != expected.shape:
        raise ValueError(f"The graph gives the shape {found.shape}, not {expected.shape}.")
    error = np.abs(found - expected).max()
    if not error <= TOLERANCE * (np.ptp(expected, axis=0).max() or np.abs(expected).max()):
        raise ValueError(
            f"On the example, the graph differs from the model by up to {error:.3g}, so nothing "
            "was written. Try dtype='float64', or export the steps one by one to find the cause."
        )


def export_onnx(
    model: Any,
    path: str | PathLike,
    *,
    example: Any = None,
    domain: str | None = None,
    dtype: Any = "float32",
) -> None:
    """Write a model's ``transform`` as an ONNX file, which runs without Python.

    The graph has one input, "X", and one output, "embeddings", for a batch of any size. It needs
    the extra ``onnx``. See :doc:`/onnx` for the input that each model takes.

    Parameters
    ----------
    model : fitted estimator
        A linear learner, a network, a ``RetrievalAdapter``, or a Pipeline or a search that holds
        them. Other scikit-learn transformers among the steps are converted by skl2onnx.
    path : str or path
        The file to write or replace. An export that fails leaves an earlier file whole.
    example : array-like, optional
        A few numeric samples. They set the shape of the input, which is otherwise that of the
        fit, and the file is written only if onnxruntime agrees with the model on them.
    domain : {"a", "b", "queries", "documents"}, optional
        Which side of a ``CrossDomainSiamese`` or a ``RetrievalAdapter`` to export. The default is
        "a" or "queries".
    dtype : {"float32", "float64"}, default="float32"
        The type of the input and the output. Columns such as timestamps need "float64".

    Raises
    ------
    TypeError
        If the model, or a step of it, has no ONNX form.
    ValueError
        If the graph and the model disagree on ``example``.

    Examples
    --------
    >>> import tempfile
    >>> import onnxruntime
    >>> from sklearn.datasets import load_wine
    >>> from metriclearn import LFDA, export_onnx
    >>> X, y = load_wine(return_X_y=True)
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     export_onnx(LFDA(n_components=2).fit(X, y), f"{folder}/wine.onnx", example=X)
    ...     session = onnxruntime.InferenceSession(f"{folder}/wine.onnx")
    >>> session.run(None, {"X": X[:5].astype("float32")})[0].shape
    (5, 2)
    """
    require("onnx", "onnx")
    runtime = require("onnxruntime", "onnx")
    from metriclearn.export._steps import Converter, reference_output

    check_option("dtype", np.dtype(dtype).name, ("float32", "float64"))
    samples = None if example is None else np.asarray(dense(check_complete(example, "example")))
    if samples is not None and (samples.dtype.kind in "US" or samples.ndim < 2 or not samples.size):
        raise ValueError("example must be a batch of numeric samples, such as X[:100].")
    converter = Converter(np.dtype(dtype), domain)
    graph = converter.convert(model, None if samples is None else samples.shape[1:])
    if (names := getattr(model, "feature_names_in_", None)) is not None:
        graph.metadata_props.add(key="feature_names", value=json.dumps(list(names)))
    if samples is not None:
        expected = np.asarray(dense(reference_output(model, example, domain)))
    content = graph.SerializeToString()
    try:
        session = runtime.InferenceSession(content, providers=["CPUExecutionProvider"])
    except Exception as error:  # the runtime's errors have no base class of their own
        raise TypeError(f"onnxruntime cannot run a step in {np.dtype(dtype)}: {error}") from error
    if samples is not None:
        (found,) = session.run(None, {"X": samples.astype(converter.input_type)})
        _check_agreement(found, expected)
    with replacing(Path(path)) as file:
        file.write(content)
