"""This module holds the public function, which writes only a graph that it has checked."""

from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from metriclearn._files import replacing
from metriclearn._optional import require
from metriclearn._validation import check_option


def export_onnx(
    model: Any,
    path: str | PathLike,
    *,
    example: Any = None,
    domain: str | None = None,
    dtype: Any = "auto",
) -> None:
    """Write a model's ``transform`` as an ONNX file, which runs without Python.

    The graph has one input, "X", and one output, "embeddings", for a batch of any size. It needs
    the extra ``onnx``. See :doc:`/onnx` for the input that each model takes.

    The file is written only if onnxruntime agrees with the model on made-up samples like those of
    the fit, to a thousandth of the embeddings' spread.

    Parameters
    ----------
    model : fitted estimator
        A linear learner, ``KernelLMNN``, a network, a ``RetrievalAdapter``, or a Pipeline or a
        search that holds them. Other scikit-learn transformers among the steps are converted by
        skl2onnx.
    path : str or path
        The file to write or replace. An export that fails leaves an earlier file whole.
    example : array-like, optional
        A few numeric samples, on which the graph is checked too. They set the shape of the input,
        which is otherwise that of the fit.
    domain : {"a", "b", "queries", "documents"}, optional
        Which side of a ``CrossDomainSiamese`` or a ``RetrievalAdapter`` to export. The default is
        "a" or "queries".
    dtype : {"auto", "float32", "float64"}, default="auto"
        The type of the input and the output. "auto" is float32, unless that fails the check or
        rounds a column coarsely, as it does timestamps.

    Raises
    ------
    TypeError
        If the model, or a step of it, has no ONNX form.
    ValueError
        If the graph and the model disagree.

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
    from metriclearn.export._checking import checked_graph

    dtype = dtype if isinstance(dtype, str) and dtype == "auto" else np.dtype(dtype).name
    check_option("dtype", dtype, ("auto", "float32", "float64"))
    content = checked_graph(model, example, domain, dtype)
    with replacing(Path(path)) as file:
        file.write(content)
