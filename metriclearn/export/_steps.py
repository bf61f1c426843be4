"""This module turns each kind of fitted transformer into ONNX operators."""

import warnings
from typing import Any

import numpy as np
from onnx import ModelProto
from sklearn.base import is_classifier, is_regressor
from sklearn.compose import ColumnTransformer
from sklearn.pipeline import FeatureUnion
from sklearn.preprocessing import (
    FunctionTransformer,
    MaxAbsScaler,
    MinMaxScaler,
    RobustScaler,
    StandardScaler,
)
from sklearn.utils.validation import check_is_fitted

from metriclearn._models import steps_of
from metriclearn._optional import require
from metriclearn._typing import Array
from metriclearn._validation import check_option
from metriclearn.base import LinearLearner, MetricLearner
from metriclearn.export._graph import OPSET, Graph
from metriclearn.retrieval import RetrievalAdapter, project
from metriclearn.tables import MetricPredictor, TableEncoder

Scaler = StandardScaler | RobustScaler | MinMaxScaler | MaxAbsScaler
_CONVERTED_HERE = MetricLearner | Scaler | ColumnTransformer | FeatureUnion | FunctionTransformer
# These go by name, since importing them needs their extras.
_REFUSED = {
    "FaceEncoder": "dlib runs its models.",
    "Pretrained": "it is exported only within a Siamese. In a pipeline, export pipeline[1:].",
}


def _domains_of(step: Any) -> tuple[str, ...]:
    if isinstance(step, RetrievalAdapter):
        return "queries", "documents"
    return ("a", "b") if getattr(step, "_has_two_domains", False) else ()


def _adapter_map(adapter: RetrievalAdapter, domain: str | None) -> Array | None:
    return adapter.document_components_ if domain == "documents" else adapter.query_components_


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
    if name in _REFUSED:
        raise TypeError(f"{name} has no ONNX form, because {_REFUSED[name]}")
    author = getattr(getattr(step, "transform", step), "__module__", "")
    if isinstance(step, _CONVERTED_HERE) and not author.startswith(("metriclearn.", "sklearn.")):
        raise TypeError(f"{name} has no ONNX form, because it has a transform of its own.")
    check_is_fitted(step)


def reference_output(model: Any, X: Any, domain: str | None) -> Any:
    """Return what the model itself gives, for the input that its graph takes."""
    for step in steps_of(model):
        if isinstance(step, RetrievalAdapter):
            X = project(np.asarray(X), _adapter_map(step, domain))
        else:
            X = step.transform(X, domain) if domain and _domains_of(step) else step.transform(X)
    return X


class Converter:
    """A converter builds the graph of one model, step by step."""

    def __init__(self, dtype: np.dtype, domain: str | None) -> None:
        self._graph, self._dtype, self._domain = Graph(), dtype, domain
        self.input_type = dtype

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
        return self._graph.finish(self._shape or (), self.input_type, output, self._dtype)

    def _add(self, step: Any, X: str) -> str:
        name = type(step).__name__
        _check_exportable(step)
        if hasattr(step, "_towers"):
            return self._network(step, X)
        is_compat = type(step).__module__.startswith("metriclearn.compat")
        if X == "X" and not self._shape:
            width = step.components_.shape[1] if is_compat else getattr(step, "n_features_in_", 0)
            if not width:
                raise TypeError(f"{name} does not take rows of numbers, so it has no ONNX form.")
            self._shape = (width,)
        if isinstance(step, LinearLearner) or is_compat:
            return self._linear(step, X)
        if isinstance(step, RetrievalAdapter):
            return self._adapter(step, X)
        if isinstance(step, ColumnTransformer | FeatureUnion):
            return self._side_by_side(step, X)
        if isinstance(step, FunctionTransformer) and step.func is None:
            return self._graph.apply("Identity", X)
        if isinstance(step, Scaler):
            return self._scaler(step, X)
        return self._foreign(step, X)

    def _warn_of_rounding(self, means: Array, deviations: Array) -> None:
        gaps = np.spacing(np.abs(means).astype(self._dtype))
        is_coarse = (gaps > np.minimum(1, deviations / 1000)) & (deviations > 0)
        if self._dtype == np.float32 and is_coarse.any():
            column = is_coarse.argmax()
            warnings.warn(
                f"Column {column} has values near {means[column]:.3g}, which float32 rounds to "
                f"multiples of {gaps[column]:.3g}. If such differences matter, pass "
                "dtype='float64'.",
                stacklevel=2,
            )

    def _centred(self, X: str, means: Array) -> str:
        """Subtract the means in two parts, so that their own rounding costs no digits."""
        rounded = means.astype(self._dtype)
        remainder = (means - rounded).astype(self._dtype)
        return self._graph.apply("Sub", self._graph.apply("Sub", X, rounded), remainder)

    def _standardised(self, X: str, means: Array, factors: Array, varies: Array) -> str:
        self._warn_of_rounding(means, varies / np.where(varies, factors, 1))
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
        # A constant column has the factor 1.
        X = self._standardised(X, origins, factors, factors != 1)
        if isinstance(step, MinMaxScaler):
            X = self._graph.apply("Add", X, np.array(low, self._dtype))
        if getattr(step, "clip", False):
            X = self._graph.apply("Clip", X, *(np.array(end, self._dtype) for end in (low, high)))
        return X

    def _linear(self, step: Any, X: str) -> str:
        weights = step.components_.T
        if not hasattr(step, "mean_"):
            return self._graph.apply("MatMul", X, weights.astype(self._dtype))
        self._warn_of_rounding(step.mean_, np.sqrt(step.var_) * weights.any(axis=1))
        # Centring first keeps large offsets out of the sums, even if they are then put back.
        mapped = self._graph.apply(
            "MatMul", self._centred(X, step.mean_), weights.astype(self._dtype)
        )
        if step.center:
            return mapped
        return self._graph.apply("Add", mapped, (step.mean_ @ weights).astype(self._dtype))

    def _adapter(self, step: RetrievalAdapter, X: str) -> str:
        apply = self._graph.apply
        if (components := _adapter_map(step, self._domain)) is None:
            return apply("Identity", X)
        mapped = apply("MatMul", X, components.T.astype(self._dtype))
        norms = apply("Sqrt", apply("ReduceSumSquare", mapped, np.array([1], np.int64)))
        return apply("Div", mapped, apply("Max", norms, np.array(1e-30, self._dtype)))

    def _side_by_side(self, step: Any, X: str) -> str:
        """Join the branches here, since skl2onnx knows no learner and wants an input per name."""
        outputs, is_union = [], isinstance(step, FeatureUnion)
        for name, branch, *chosen in step.transformer_list if is_union else step.transformers_:
            columns = _positions(step, *chosen)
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
        if is_classifier(step) or is_regressor(step):
            raise TypeError(f"skl2onnx exports only the predictions of a {type(step).__name__}.")
        try:
            probe = np.zeros((1, step.n_features_in_), self._dtype)
            converted = to_onnx(step, probe, target_opset=OPSET)
        except (AttributeError, RuntimeError, TypeError, ValueError) as error:
            reason = str(error).partition("\n")[0]
            if "Unable to find" in reason:
                reason = "skl2onnx has no converter for it."
            raise TypeError(f"Cannot export the {type(step).__name__}: {reason:.200}") from error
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
            self._shape = exported.shape
        if exported.tokens is not None:
            self.input_type = np.dtype(str)
            X = self._graph.look_up(X, exported.tokens, default=1)
        elif exported.dtype == "int64" and is_first:
            self.input_type = np.dtype("int64")
        elif (scales := getattr(tower.reader, "scales", None)) is not None:
            X = self._standardised(X, tower.reader.means, scales, scales > 0)
        output = self._graph.include(exported.model, self._graph.cast(X, exported.dtype))
        return self._graph.cast(output, self._dtype)


def _positions(step: Any, chosen: Any = slice(None)) -> Array:
    """Return the positions of the columns that a fitted ColumnTransformer's branch takes."""
    positions = np.arange(step.n_features_in_, dtype=np.int64)
    names = {name: place for place, name in enumerate(getattr(step, "feature_names_in_", ()))}
    if isinstance(chosen, slice):  # a slice of names includes its end
        start, stop = names.get(chosen.start, chosen.start), chosen.stop
        return positions[start : names[stop] + 1 if stop in names else stop : chosen.step]
    return positions[[names.get(column, column) for column in np.ravel(chosen).tolist()]]
