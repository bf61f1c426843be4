"""The classes that a file may hold, and what is kept of each."""

from importlib import import_module
from inspect import signature
from typing import Any

from sklearn import decomposition, preprocessing
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline

from metriclearn import linear
from metriclearn.verification.gallery import Gallery
from metriclearn.verification.pair_classifier import PairClassifier

CLASSES: dict[str, type] = {
    kind.__name__: kind
    for kind in (
        *(getattr(linear, name) for name in linear.__all__),
        PairClassifier,
        Gallery,
        Pipeline,
        FrozenEstimator,
        preprocessing.MaxAbsScaler,
        preprocessing.MinMaxScaler,
        preprocessing.Normalizer,
        preprocessing.QuantileTransformer,
        preprocessing.RobustScaler,
        preprocessing.StandardScaler,
        decomposition.PCA,
        decomposition.TruncatedSVD,
    )
}
DEEP_CLASSES = ("Augmentation", "CrossDomainSiamese", "Pretrained", "Siamese")


def class_named(name: str) -> type:
    if name in DEEP_CLASSES:
        return getattr(import_module("metriclearn.deep"), name)
    if name not in CLASSES:
        raise ValueError(
            f"The file holds a {name!r:.60}, which this release does not know. "
            "It is from a newer metriclearn, or corrupted."
        )
    return CLASSES[name]


def is_savable(model: Any) -> bool:
    kind = type(model)
    is_deep = kind.__name__ in DEEP_CLASSES and kind.__module__.startswith("metriclearn.deep")
    return is_deep or CLASSES.get(kind.__name__) is kind


def _is_fitted_attribute(name: str) -> bool:
    return name.endswith("_") and not name.startswith("_")


def take_apart(model: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the parameters and the fitted state."""
    if isinstance(model, Gallery):
        return {}, model.__getstate__()
    parameters = {name: getattr(model, name) for name in signature(type(model)).parameters}
    if isinstance(model, Pipeline):
        parameters["memory"] = None  # a cache is a folder of pickles
    state = {name: value for name, value in vars(model).items() if _is_fitted_attribute(name)}
    private = getattr(type(model), "_saved_privately", ())
    state |= {name: vars(model)[name] for name in private if name in vars(model)}
    if output := vars(model).get("_sklearn_output_config", {}).get("transform"):
        state["output"] = output
    if type(model).__name__ in DEEP_CLASSES:
        from metriclearn.deep._saving import export

        return export(model, parameters, state)
    return parameters, state


def put_together(name: str, parameters: dict[str, Any], state: dict[str, Any]) -> Any:
    kind = class_named(name)
    if kind is Gallery:
        gallery = Gallery(None)
        gallery.__setstate__(state)
        return gallery
    # scikit-learn retires parameters. Those that it adds keep their defaults.
    known = set(signature(kind).parameters) - {"memory"}
    model = kind(**{key: value for key, value in parameters.items() if key in known})
    private = getattr(kind, "_saved_privately", ())
    vars(model).update({k: v for k, v in state.items() if _is_fitted_attribute(k) or k in private})
    if "output" in state:
        model.set_output(transform=state["output"])
    if "towers" in state and name in DEEP_CLASSES:
        from metriclearn.deep._saving import restore

        restore(model, state)
    return model
