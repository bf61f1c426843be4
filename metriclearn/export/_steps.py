"""This module turns each kind of fitted transformer into ONNX operators."""

import copy
from typing import Any

import numpy as np
from onnx import ModelProto
from sklearn.base import is_classifier, is_regressor
from sklearn.compose import ColumnTransformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import FeatureUnion
from sklearn.preprocessing import (
    FunctionTransformer,
    MaxAbsScaler,
    MinMaxScaler,
    Normalizer,
    RobustScaler,
    StandardScaler,
)
from sklearn.utils.validation import check_is_fitted

from metriclearn._linalg import dense
from metriclearn._models import steps_of
from metriclearn._optional import is_instance, require
from metriclearn._typing import Array
from metriclearn._validation import check_option, is_missing
from metriclearn.base import LinearLearner, MetricLearner
from metriclearn.export._graph import OPSET, Graph
from metriclearn.export._kernel_machine import add_machine
from metriclearn.export._probe import positions, probe_rows
from metriclearn.linear import KernelLMNN
from metriclearn.retrieval import SAME_DOCUMENT, RetrievalAdapter, unit_rows
from metriclearn.tables import MetricPredictor, TableEncoder

_EACH_ROW = np.array([1], np.int64)
Scaler = StandardScaler | RobustScaler | MinMaxScaler | MaxAbsScaler
_CONVERTED_HERE = (
    *(MetricLearner, Scaler, Normalizer, SimpleImputer),
    *(ColumnTransformer, FeatureUnion, FunctionTransformer),
)


def _domains_of(step: Any) -> tuple[str, ...]:
    if isinstance(step, RetrievalAdapter):
        return "queries", "documents"
    return ("a", "b") if getattr(step, "_has_two_domains", False) else ()


def _is_compat(step: Any) -> bool:
    return is_instance(step, "metriclearn.compat.base_metric", "BaseMetricLearner")


def _check_exportable(step: Any) -> None:
    """Refuse a step whose output comes from Python code that no graph here reproduces."""
    name = type(step).__name__
    if not (hasattr(step, "transform") or isinstance(step, RetrievalAdapter)):
        raise TypeError(
            f"{name} has no transform to export. Export the learner, as in pipeline[:-1], "
            "gallery.model or classifier.learner_, and search its embeddings in an index."
        )
    if isinstance(step, TableEncoder | MetricPredictor):
        raise TypeError(
            f"{name} has no ONNX form, because pandas reads its columns. Export what follows the "
            "TableEncoder, such as pipeline[1:] or model.learner_, and feed it encoded rows."
        )
    if is_instance(step, "metriclearn.faces", "FaceEncoder"):
        raise TypeError(f"{name} has no ONNX form, because dlib runs its models.")
    if is_instance(step, "metriclearn.deep", "Pretrained"):
        raise TypeError(
            f"{name} is exported only within a Siamese. In a pipeline, export pipeline[1:]."
        )
    author = getattr(getattr(step, "transform", step), "__module__", "")
    is_converted_here = isinstance(step, _CONVERTED_HERE) or _is_compat(step)
    if is_converted_here and not author.startswith(("metriclearn.", "sklearn.")):
        raise TypeError(f"{name} has no ONNX form, because it has a transform of its own.")
    check_is_fitted(step)


def reference_output(model: Any, X: Any, domain: str | None) -> Array:
    """Return what the model itself gives on the CPU, since an accelerator may round coarsely."""
    for step in map(copy.copy, steps_of(model)):
        if hasattr(step, "device"):
            step.device = "cpu"
        if isinstance(step, RetrievalAdapter):
            step.encoder_ = None  # the graph takes raw embeddings
            X = step.transform_documents(X) if domain == "documents" else step.transform_queries(X)
        else:
            X = step.transform(X, domain) if domain and _domains_of(step) else step.transform(X)
    return np.asarray(dense(X))


class Converter:
    """A converter builds the graph of one model, step by step."""

    def __init__(self, dtype: np.dtype, domain: str | None) -> None:
        self._graph, self._dtype, self._domain = Graph(), dtype, domain
        self.input_type = dtype
        # Made-up samples as the model takes them, and the same as the graph takes them.
        self.probe: tuple[Any, Any] | None = None

    def convert(self, model: Any, shape: tuple[Any, ...] | None) -> ModelProto:
        """Return the whole graph. ``shape`` is that of one sample, by default as in the fit."""
        if not (steps := steps_of(model)):
            raise TypeError(f"{model!r} has no step to export.")
        if self._domain is not None:
            if not (domains := [name for step in steps for name in _domains_of(step)]):
                raise ValueError("domain applies only to CrossDomainSiamese and RetrievalAdapter.")
            check_option("domain", self._domain, domains)
        self._shape, output = shape, "X"
        for step in steps:
            output = self._add(step, output)
        if self.probe is None:
            self.probe = (probe_rows(steps),) * 2
        return self._graph.finish(self._shape or (), self.input_type, output, self._dtype)

    def _add(self, step: Any, X: str) -> str:
        name = type(step).__name__
        _check_exportable(step)
        if hasattr(step, "_towers"):
            return self._network(step, X)
        if X == "X" and not self._shape:
            if not (width := getattr(step, "n_features_in_", 0)):
                raise TypeError(f"{name} does not take rows of numbers, so it has no ONNX form.")
            self._shape = (width,)
        if isinstance(step, LinearLearner) or _is_compat(step):
            return self._linear(step, X)
        if isinstance(step, KernelLMNN):
            return self._kernel_lmnn(step, X)
        if isinstance(step, RetrievalAdapter):
            return self._adapter(step, X)
        if isinstance(step, ColumnTransformer | FeatureUnion):
            return self._side_by_side(step, X)
        if isinstance(step, FunctionTransformer) and step.func is None:
            return self._graph.apply("Identity", X)
        if isinstance(step, Scaler):
            return self._scaler(step, X)
        if isinstance(step, Normalizer):
            return self._normalised(X, step.norm)
        if isinstance(step, SimpleImputer):
            return self._imputer(step, X)
        return self._foreign(step, X)

    def _centred(self, X: str, means: Array) -> str:
        """Subtract the means in two parts, so that their own rounding costs no digits."""
        rounded = means.astype(self._dtype)
        remainder = (means - rounded).astype(self._dtype)
        return self._graph.apply("Sub", self._graph.apply("Sub", X, rounded), remainder)

    def _standardised(self, X: str, means: Array, factors: Array) -> str:
        return self._graph.apply("Mul", self._centred(X, means), factors.astype(self._dtype))

    def _scaler(self, step: Any, X: str) -> str:
        """Scale here, since skl2onnx loses digits at a large offset and may not clip."""
        ones = np.ones(step.n_features_in_)
        origins, factors, low, high = 0 * ones, ones, -1, 1
        if isinstance(step, MinMaxScaler):
            origins, factors, (low, high) = step.data_min_, step.scale_, step.feature_range
        elif step.scale_ is not None:
            factors = 1 / step.scale_
        if getattr(step, "with_mean", False):
            origins = step.mean_
        elif getattr(step, "with_centering", False):
            origins = step.center_
        X = self._standardised(X, origins, factors)
        if isinstance(step, MinMaxScaler):
            X = self._graph.apply("Add", X, np.array(low, self._dtype))
        if getattr(step, "clip", False):
            X = self._graph.apply("Clip", X, *(np.array(end, self._dtype) for end in (low, high)))
        return X

    def _linear(self, step: Any, X: str) -> str:
        weights = step.components_.T
        if not hasattr(step, "mean_"):
            return self._graph.apply("MatMul", X, weights.astype(self._dtype))
        # Centring first keeps large offsets out of the sums, even if they are then put back.
        mapped = self._graph.apply(
            "MatMul", self._centred(X, step.mean_), weights.astype(self._dtype)
        )
        if step.center:
            return mapped
        return self._graph.apply("Add", mapped, (step.mean_ @ weights).astype(self._dtype))

    def _kernel_lmnn(self, step: KernelLMNN, X: str) -> str:
        graph, views = self._graph, [self._linear(step.first_lmnn_, X)]
        if step._scales is not None:
            views.append(self._standardised(X, step.first_lmnn_.mean_, step._scales))
        parts = zip(views, step._machines, step._points, strict=True)
        scores = [add_machine(graph, graph.cast(v, "f8"), machine, p) for v, machine, p in parts]
        total = graph.cast(graph.apply("Sum", *scores), self._dtype)
        units = (step._units * [1, len(views)]).astype(self._dtype)[:, None]
        halves = graph.apply("Div", views[0], units[0]), graph.apply("Div", total, units[1])
        return self._linear(step.last_lmnn_, graph.apply("Concat", *halves, axis=1))

    def _normalised(self, X: str, norm: str = "l2") -> str:
        apply = self._graph.apply
        reduction = {"l1": "ReduceSum", "l2": "ReduceSumSquare", "max": "ReduceMax"}[norm]
        norms = apply(reduction, apply("Abs", X), _EACH_ROW)
        norms = apply("Sqrt", norms) if norm == "l2" else norms
        return apply("Div", X, apply("Max", norms, np.array(1e-30, self._dtype)))

    def _imputer(self, step: SimpleImputer, X: str) -> str:
        """Impute here, since skl2onnx leaves out the indicators and knows no float64."""
        apply, fills = self._graph.apply, step.statistics_.astype(self._dtype)
        if is_missing(step.missing_values):
            gaps = apply("IsNaN", X)
        else:
            gaps = apply("Equal", X, np.array(step.missing_values, self._dtype))
        filled = apply("Where", gaps, fills, X)
        parts = [apply("Gather", filled, np.flatnonzero(~np.isnan(fills)), axis=1)]
        if step.add_indicator:
            flags = self._graph.cast(gaps, self._dtype)
            parts.append(apply("Gather", flags, step.indicator_.features_, axis=1))
        return apply("Concat", *parts, axis=1)

    def _adapter(self, step: RetrievalAdapter, X: str) -> str:
        apply, is_documents = self._graph.apply, self._domain == "documents"
        components = step.document_components_ if is_documents else step.query_components_
        if components is None:
            return apply("Identity", X)
        mapped = self._normalised(apply("MatMul", X, components.T.astype(self._dtype)))
        if not (is_documents and len(step.shifted_rows_)):
            return mapped
        # As transform_documents does, recognise each moved document by its raw embedding.
        moved = unit_rows(step.documents_[step.shifted_rows_]).astype(self._dtype)
        X, known = self._normalised(X), apply("Identity", moved)
        cosines = apply("Gemm", X, known, transB=1)
        nearest = apply("ArgMax", cosines, axis=1, keepdims=0)
        apart = apply(
            "ReduceSumSquare", apply("Sub", X, apply("Gather", known, nearest)), _EACH_ROW
        )
        is_moved = apply("Less", apart, np.array(SAME_DOCUMENT**2, self._dtype))
        shifts = apply("Gather", step.shift_vectors_.astype(self._dtype), nearest)
        return apply("Where", is_moved, self._normalised(apply("Add", mapped, shifts)), mapped)

    def _side_by_side(self, step: Any, X: str) -> str:
        """Join the branches here, since skl2onnx knows no learner and wants an input per name."""
        outputs, is_union = [], isinstance(step, FeatureUnion)
        for name, branch, *chosen in step.transformer_list if is_union else step.transformers_:
            columns = positions(step, *chosen)
            if branch == "drop" or not len(columns):
                continue
            output = self._graph.apply("Gather", X, columns, axis=1)
            for part in steps_of(branch):
                output = self._add(part, output)
            weight = np.array((step.transformer_weights or {}).get(name, 1), self._dtype)
            outputs.append(self._graph.apply("Mul", output, weight))
        return self._graph.apply("Concat", *outputs, axis=1)

    def _foreign(self, step: Any, X: str) -> str:
        to_onnx = require("skl2onnx", "onnx").to_onnx
        from skl2onnx.common.exceptions import MissingConverter, MissingShapeCalculator

        if is_classifier(step) or is_regressor(step):
            raise TypeError(f"skl2onnx exports only the predictions of a {type(step).__name__}.")
        try:
            probe = np.zeros((1, step.n_features_in_), self._dtype)
            converted = to_onnx(step, probe, target_opset=OPSET)
        except (MissingConverter, MissingShapeCalculator) as error:
            raise TypeError(f"skl2onnx has no converter for {type(step).__name__}.") from error
        except (AttributeError, RuntimeError, TypeError, ValueError) as error:
            raise TypeError(f"Cannot export the {type(step).__name__}: {error!s:.200}") from error
        # Where a converter gives both, as for KMeans, the last output is that of transform.
        del converted.graph.output[:-1]
        return self._graph.cast(self._graph.include(converted, X), self._dtype)

    def _network(self, step: Any, X: str) -> str:
        require("onnxscript", "onnx")
        from metriclearn.deep.onnx_graph import export_tower

        tower = step._towers[int(self._domain == "b" and step._has_two_domains)]
        is_first = X == "X"
        flat = (step.n_features_in_,) if hasattr(step, "n_features_in_") else None
        exported = export_tower(tower, (is_first and self._shape) or flat, OPSET)
        if is_first:
            self._shape, self.probe = exported.shape, exported.probe
        if exported.tokens is not None:
            self.input_type = np.dtype(str)
            X = self._graph.look_up(X, exported.tokens, default=1)
        elif exported.dtype == "int64" and is_first:
            self.input_type = np.dtype("int64")
        elif (scales := getattr(tower.reader, "scales", None)) is not None:
            X = self._standardised(X, tower.reader.means, scales)
        output = self._graph.include(exported.model, self._graph.cast(X, exported.dtype))
        return self._graph.cast(output, self._dtype)
