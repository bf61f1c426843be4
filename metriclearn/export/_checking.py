"""This module compares a graph with its model, and finds a type in which the two agree."""

import json
import warnings
from contextlib import suppress
from typing import Any

import numpy as np

from metriclearn._linalg import dense
from metriclearn._optional import require
from metriclearn._typing import Array
from metriclearn._validation import unwrap
from metriclearn.export._steps import Converter, reference_output

# The largest error that a check allows, as a share of the spread of the embeddings.
TOLERANCE = 1e-3


class _Imprecise(ValueError):
    """This error says that a graph is unfit, where one in a wider type might not be."""


def _check_agreement(found: Array, expected: Array, where: str) -> None:
    if found.shape != expected.shape:
        raise ValueError(f"The graph gives the shape {found.shape}, not {expected.shape}.")
    error, largest = np.abs(found - expected).max(), np.abs(expected).max()
    own_rounding = 100 * np.finfo(np.result_type(expected, "f")).eps * largest
    if not error <= max(TOLERANCE * (np.ptp(expected, axis=0).max() or largest), own_rounding):
        remedy = "Try dtype='float64', or export" if found.dtype == np.float32 else "Export"
        raise _Imprecise(
            f"On {where}, the graph differs from the model by up to {error:.3g}, so nothing was "
            f"written. {remedy} the steps one by one to find the cause."
        )


def _is_coarse(rows: Array) -> bool:
    """Say whether float32 rounds a column by more than 1, or by much of its deviation."""
    columns = np.ma.masked_invalid(rows.astype(np.float64))
    gaps, deviations = np.spacing(np.abs(columns).max(axis=0).astype("f")), columns.std(axis=0)
    varies = np.ma.ptp(columns, axis=0) > 0
    return bool((varies & (gaps > np.minimum(1, TOLERANCE * deviations))).filled(False).any())


def _answered_probe(model: Any, probe: Any, domain: str | None) -> tuple[Array, Array]:
    """Return the graph's input and the model's output, for the samples that the model accepts."""
    samples, inputs = probe
    if (names := getattr(model, "feature_names_in_", None)) is not None and samples is inputs:
        samples = require("pandas", "onnx").DataFrame(samples, columns=names)
    with suppress(ValueError):
        if np.isfinite(outputs := reference_output(model, samples, domain)).all():
            return inputs, outputs
    accepted = {}
    for row in range(len(inputs)):
        with suppress(ValueError):
            if np.isfinite(output := reference_output(model, samples[row : row + 1], domain)).all():
                accepted[row] = output[0]
    return inputs[list(accepted)], np.array(list(accepted.values()))


def _graph_in(model: Any, example: Any, domain: str | None, dtype: str, is_auto: bool) -> bytes:
    """Return the graph in this type, if onnxruntime then agrees with the model."""
    samples = None if example is None else np.asarray(dense(unwrap(example)))
    if samples is not None and (samples.dtype.kind in "US" or samples.ndim < 2 or not samples.size):
        raise ValueError("example must be a batch of numeric samples, such as X[:100].")
    converter = Converter(np.dtype(dtype), domain)
    graph = converter.convert(model, None if samples is None else samples.shape[1:])
    if (names := getattr(model, "feature_names_in_", None)) is not None:
        graph.metadata_props.add(key="feature_names", value=json.dumps(list(names)))
    checks = {}
    if samples is not None:
        checks["the example"] = samples, reference_output(model, example, domain)
    content, runtime = graph.SerializeToString(), require("onnxruntime", "onnx")
    try:
        session = runtime.InferenceSession(content, providers=["CPUExecutionProvider"])
    except Exception as error:  # the runtime's errors have no base class of their own
        raise TypeError(f"onnxruntime cannot run a step in {dtype}: {error}") from error
    if len((probe := _answered_probe(model, converter.probe, domain))[0]) > 1:
        checks["made-up samples"] = probe
    if not checks:
        raise ValueError("The model accepts no made-up sample to check its graph on. Pass example.")
    for where, (inputs, expected) in checks.items():
        if (
            is_auto
            and converter.input_type == np.float32
            and inputs.ndim == 2
            and _is_coarse(inputs)
        ):
            raise _Imprecise("float32 rounds a column coarsely. To accept that, pass that dtype.")
        (found,) = session.run(None, {"X": inputs.astype(converter.input_type)})
        _check_agreement(found, expected, where)
    return content


def checked_graph(model: Any, example: Any, domain: str | None, dtype: str) -> bytes:
    # The steps would warn of the made-up samples, which the user never sees.
    with warnings.catch_warnings(action="ignore"):
        if dtype != "auto":
            return _graph_in(model, example, domain, dtype, is_auto=False)
        try:
            return _graph_in(model, example, domain, "float32", is_auto=True)
        except _Imprecise as error:
            try:
                return _graph_in(model, example, domain, "float64", is_auto=False)
            except TypeError as refusal:
                raise ValueError(f"{error} {refusal}") from refusal
