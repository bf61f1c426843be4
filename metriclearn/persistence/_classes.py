"""The classes that a file may hold, and how a model is split into stored values and rebuilt."""

import warnings
from importlib import import_module
from inspect import isfunction, signature
from typing import Any

from sklearn.pipeline import Pipeline

from metriclearn import linear
from metriclearn._schema import check_fields, declared_fields
from metriclearn.gallery import Gallery, keep_digest
from metriclearn.persistence._migrations import Fields, digested_fields, migrate

# Each class, under the module that it is imported from when a file names it.
_OWN = {
    "metriclearn.linear": linear.__all__,
    "metriclearn.deep": ["Augmentation", "CrossDomainSiamese", "Pretrained", "Siamese"],
    "metriclearn.clustering": ["ConstrainedKMeans"],
    "metriclearn.faces": ["FaceEncoder"],
    "metriclearn.matching": ["RecordMatcher", "Layout", "Records", "Scorer"],
    "metriclearn.prototypes": ["PrototypeClassifier"],
    "metriclearn.retrieval": ["RetrievalAdapter"],
    "metriclearn.tables": [
        *("MetricClassifier", "MetricRegressor", "TableEncoder"),
        *("CategoryCode", "NumberCode", "Spelling", "TableFormat", "TextCode"),
        *("NeighborVote", "Reach", "Timeline", "Trend"),
        *("ConformalErrors", "ConformalRatios", "ErrorSizes", "LaterErrors", "StrangerErrors"),
        *("Probabilities", "RareVotes", "SoftmaxCalibration"),
    ],
    "metriclearn.kernel_machine": ["Kernel", "KernelMachine"],
    "metriclearn.gallery": ["Gallery"],
    "metriclearn.verification": ["PairClassifier"],
}
# These are stored as plain arrays. All other foreign classes go to skops.
_SCIKIT_LEARN = {
    "sklearn.decomposition": ["PCA", "TruncatedSVD"],
    "sklearn.frozen": ["FrozenEstimator"],
    "sklearn.pipeline": ["Pipeline"],
    "sklearn.preprocessing": [
        *("MaxAbsScaler", "MinMaxScaler", "RobustScaler", "StandardScaler"),
        *("Normalizer", "QuantileTransformer"),
    ],
}
MODULES = {name: module for module, names in (_OWN | _SCIKIT_LEARN).items() for name in names}


def class_named(name: str) -> type:
    package, _, short = name.rpartition(".")
    if package == "compat" and short in (compat := import_module("metriclearn.compat")).__all__:
        return getattr(compat, short)
    if name not in MODULES:
        raise ValueError(
            f"The file holds a {name!r:.60}, which this release does not know. "
            "It is corrupted, or from a newer release: upgrade metriclearn."
        )
    return getattr(import_module(MODULES[name]), name)


def saved_name(model: Any) -> str | None:
    """Return the name under which a file holds a model, or None if its class is not listed."""
    kind = type(model)
    if kind.__module__.startswith("metriclearn.compat.") and hasattr(kind, "fit"):
        return f"compat.{kind.__name__}"
    is_listed = kind.__name__ in MODULES and kind.__module__.startswith(MODULES[kind.__name__])
    return kind.__name__ if is_listed and class_named(kind.__name__) is kind else None


def _is_own(kind: type) -> bool:
    return kind.__module__.startswith("metriclearn.")


def _fitted_attributes(attributes: Fields) -> Fields:
    names = [name for name in attributes if name.endswith("_") and not name.startswith("_")]
    return {name: attributes[name] for name in names}


def _check_state(kind: type, state: Fields) -> None:
    """An unfitted model has no state, and a fitted one has all that its class requires."""
    fields = declared_fields(kind)
    required = [name for name, is_required in fields.items() if is_required and state]
    check_fields(kind.__name__, state, required, fields)


def take_apart(model: Any) -> tuple[Fields, Fields]:
    """Return a model's parameters and its fitted state."""
    kind, state = type(model), _fitted_attributes(vars(model))
    parameters = {name: getattr(model, name) for name in signature(kind).parameters}
    for name in vars(model).keys() - parameters.keys():
        if isfunction(getattr(kind, name, None)):
            raise TypeError(f"Cannot save a {kind.__name__} whose method {name} has been replaced.")
    if kind is Pipeline:
        parameters["memory"] = None  # a cache is a folder of pickles
    if _is_own(kind):
        fields = declared_fields(kind)
        if lost := sorted(set(state) - {*fields, *declared_fields(kind, "_transient")}):
            warnings.warn(f"{kind.__name__} does not store {', '.join(lost)}.", stacklevel=2)
        state = {name: vars(model)[name] for name in fields if name in vars(model)}
        if hasattr(model, "_export_state"):
            parameters, state = model._export_state(parameters, state)
        _check_state(kind, state)
    if output := vars(model).get("_sklearn_output_config", {}).get("transform"):
        state["output"] = output
    if digests := vars(model).get("_former_digests"):
        state["former_digests"] = digests
    return parameters, state


def put_together(version: int, name: str, parameters: Fields, state: Fields) -> Any:
    """Rebuild a model from the parameters and the state in a file of the given version."""
    kind, output = class_named(name), state.pop("output", None)
    digests = state.pop("former_digests", None)
    digested = digested_fields(version, kind, parameters, state)
    parameters, state = migrate(version, kind, parameters, state)
    if _is_own(kind):
        check_fields(name, parameters, signature(kind).parameters)
        _check_state(kind, state)
        if kind is Gallery and parameters["store"] is not None:
            raise ValueError("The saved Gallery names a store, so it is corrupted.")
    else:
        # scikit-learn retires parameters. Those that it adds keep their defaults.
        known = set(signature(kind).parameters) - {"memory"}
        parameters = {key: value for key, value in parameters.items() if key in known}
        state = _fitted_attributes(state)
    model = kind(**parameters)
    if state and hasattr(kind, "_restore_state"):
        model._restore_state(state)
    else:
        vars(model).update(state)
    if digests:
        vars(model)["_former_digests"] = digests
    if digested:
        keep_digest(model, digested)
    return model.set_output(transform=output) if output else model
