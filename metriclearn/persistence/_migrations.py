"""The steps that bring a model from an older file to the current format.

A table's key is the name of a class, or of any of its bases. The parts of a network are "tower",
"config", and "<kind> reader" for each kind in ``deep/_saving.py``.
"""

import copy
from collections.abc import Callable
from dataclasses import asdict, replace
from inspect import signature
from typing import Any, NamedTuple

import numpy as np

from metriclearn import tables
from metriclearn._schema import declared_fields
from metriclearn.distances import nearest_neighbors
from metriclearn.tables import Spelling, TableFormat

Fields = dict[str, Any]

# The name in version 1, and the name in version 2 or None if it is no longer stored.
RENAMED_IN_2: dict[str, dict[str, str | None]] = {
    "Augmentation": {"turn": "rotate90"},
    "BaseSiamese": {"towers": "_towers", "head": "head_"},
    "tower": {"config": "pretrained_config", "blueprint": "config"},
    "reader": {"pictures": "images"},
}
# Parameters and fields that version 1 lacks, with the value that keeps such a model's behaviour.
# A function is called with the model's other parameters and fields, in one dict.
ADDED_IN_2: dict[str, Fields] = {
    "LinearLearner": {"center": False},
    "Covariance": {
        "variance_floor": False,
        "added_variance_": lambda saved: np.zeros(saved["n_features_in_"]),
    },
    "ITML": {"_waiting": None},
    "LSML": {"alpha_": lambda saved: float(saved["alpha"])},
    "MMC": {"scale": "sum", "alpha_": lambda saved: float(saved["alpha"])},
    "RCA": {"shrinkage_": lambda saved: float(saved["shrinkage"])},
    "SCML": {"impostors": "nearest"},
    "BaseLMNN": {"backend": "threads", "device": "auto", "max_anchors": None, "anchors_": None},
    "SoftNeighborLearner": {"max_anchors": None, "anchors_": None},
    "Augmentation": {"class_warp": 0.0},
    "BaseSiamese": {
        **dict.fromkeys(["checkpoint", "callbacks", "matryoshka_dims", "pixel_range"]),
        **dict.fromkeys(["input_noise", "mirror", "optimizer", "scheduler", "precision"], "auto"),
        **dict.fromkeys(["validation_split", "scoring", "score_tolerance", "refit"], "auto"),
        **{"weight_decay": None, "backbone_lr_factor": 0.03, "scheduler_interval": "epoch"},
        **{"checkpoint_every": 500, "n_workers": 0, "cache_size": 100},
    },
    "Pretrained": {
        **dict.fromkeys(["prompts", "prompt_name", "max_tokens"]),
        **{"batch_size": 32, "device": "auto"},
    },
    "CrossDomainSiamese": {"aligned": False, "aligned_": False},
    "Gallery": {"store": None, "index": "flat", "ef_search": "auto"},
    "tower": {"summary": None},
}
# The same two tables, from version 2 to version 3.
RENAMED_IN_3: dict[str, dict[str, str | None]] = {}
ADDED_IN_3: dict[str, Fields] = {
    "BaseLMNN": {"trim": False, "n_trimmed_": 0},
    "Kernel": {"group_variance": 0.0},
    "MetricPredictor": {"time": None, "time_": None, "novelty_fallback": False, "_timeline": None},
    "MetricRegressor": {
        **{"target_range": None, "drop_wild_targets": False, "_trend": None},
        "wild_rows_": np.empty(0, np.intp),
        "trend_": lambda saved: np.zeros(saved["n_outputs_"]),
        "target_range_": lambda saved: np.tile([-np.inf, np.inf], (saved["n_outputs_"], 1)),
    },
    "Pretrained": {"strings": "auto"},
    "TableEncoder": {"n_topics": 32, "text_encoder": None, "text_encoder_": None},
    "RetrievalAdapter": {"new_document_tolerance": None, "exclude_self": False, "_keys": None},
    "Siamese": {"auxiliary_weight": 0.05, "auxiliary_kinds": None},
}


class Step(NamedTuple):
    """The changes from one version to the next."""

    renamed: dict[str, dict[str, str | None]]
    added: dict[str, Fields]
    # Each takes a class's parameters and state, and makes the changes that the tables cannot.
    converters: dict[str, Callable[[Fields, Fields], tuple[Fields, Fields]]]

    def _rename(self, key: str, fields: Fields) -> Fields:
        names = {name: self.renamed.get(key, {}).get(name, name) for name in fields}
        return {new: fields[old] for old, new in names.items() if new is not None}

    def _add(self, key: str, fields: Fields, context: Fields, wanted: Any = None) -> None:
        for name, value in self.added.get(key, {}).items():
            if name not in fields and (wanted is None or name in wanted):
                fields[name] = value(context | fields) if callable(value) else copy.deepcopy(value)

    def _part(self, key: str, fields: Fields) -> Fields:
        self._add(key, fields := self._rename(key, fields), {})
        return fields

    def __call__(self, kind: type, parameters: Fields, state: Fields) -> tuple[Fields, Fields]:
        for key in (base.__name__ for base in reversed(kind.__mro__)):
            if key in self.converters:
                parameters, state = self.converters[key](parameters, state)
            parameters, state = self._rename(key, parameters), self._rename(key, state)
            self._add(key, parameters, state, signature(kind).parameters)
            if state:
                self._add(key, state, parameters, declared_fields(kind))
        for number, tower in enumerate(state.get("_towers", [])):
            state["_towers"][number] = tower = self._part("tower", tower)
            reader, fields = tower["reader"]
            reader = self.renamed.get("reader", {}).get(reader, reader)
            tower["reader"] = reader, self._part(f"{reader} reader", fields)
            tower["config"] = self._part("config", tower["config"])
        return parameters, state


def _gallery_to_2(parameters: Fields, state: Fields) -> tuple[Fields, Fields]:
    parameters = {name: state.pop(name) for name in ("model", "threshold", "n_jobs")}
    state["contents"] = [(*block, None) for block in state["contents"]]  # no metadata
    return parameters, state


def _adapter_to_3(parameters: Fields, state: Fields) -> tuple[Fields, Fields]:
    if state.get("_lexical"):
        state["_lexical"]["folds_accents"] = False
    return parameters, state


def _gallery_to_3(parameters: Fields, state: Fields) -> tuple[Fields, Fields]:
    size, state["calibration"] = state.pop("calibrated_size"), None
    if size:  # the threshold is known for that size alone
        state["calibration"] = [[1.0, parameters["threshold"]]], size
        parameters["threshold"] = None
    return parameters, state


def _network_to_3(parameters: Fields, state: Fields) -> tuple[Fields, Fields]:
    for tower in state.get("_towers", []):
        tower["probe"], (kind, reader) = None, tower["reader"]
        if kind in ("images", "image_processor"):
            # A summary has no shape after a fit on files, and only 255 if they had 8 bits.
            summary = tower["summary"] or {"shape": True}
            had_deep_files = not summary["shape"] and summary["magnitudes"] != [255, 255]
            is_usual = reader["black"] == 0 and reader["white"] in (1, 255)
            reader["covers_files"] = had_deep_files or not is_usual
    return parameters, state


def _spelling_to_3(parameters: Fields, state: Fields) -> tuple[Fields, Fields]:
    order = {None: "", True: "dmy", False: "mdy"}[parameters.pop("day_first")]
    # The model learned its weekdays and hours in UTC.
    return asdict(Spelling(**parameters, order=order, zone=None)), state


def _table_encoder_to_3(parameters: Fields, state: Fields) -> tuple[Fields, Fields]:
    """Complete each column's spelling from the levels or the dates that the fit saw."""
    if state:
        spellings = []
        saved = state.pop("_spellings"), state["_codes"], state["kinds_"].values()
        for spelling, code, kind in zip(*saved, strict=True):
            if kind == "category":
                spelling = replace(spelling, levels=[level for level in code.levels if level])
            elif kind == "date" and code.n_ramps:
                year = 1970 + int((code.knots[0] + code.knots[-1]) / 2 // (365.2425 * 86_400))
                is_clock = 0 <= code.knots[0] < code.knots[-1] <= 86_400
                order = "clock" if is_clock else spelling.order
                spelling = replace(spelling, first_year=year - 50, order=order)
            spellings.append(Spelling(kind) if kind == "identifier" else spelling)
        labels = list(state.get("feature_names_in_", []))
        state["format_"] = TableFormat(list(state["kinds_"]), labels, spellings)
    return parameters | {"yearfirst": False}, state


def _table_predictor_to_3(parameters: Fields, state: Fields) -> tuple[Fields, Fields]:
    """Measure the usual remoteness. The rows' own values, weights and copies were not stored."""
    if state:
        points = state["_points"]
        distances = nearest_neighbors(points, points[:: 1 + len(points) // 500], 2)[0][:, 1]
        state["_reach"], state["_cells"] = tables.Reach.learn(distances, distances, points, 0), {}
        state["_weights"], state["_units"] = np.ones(len(points)), np.arange(len(points))
        state["_surprises"] = np.zeros(state["n_features_in_"])
    return parameters, state


def _table_classifier_to_3(parameters: Fields, state: Fields) -> tuple[Fields, Fields]:
    if state:
        usual, no_classes = state["_calibration"], np.empty(0, np.intp)
        votes = tables.RareVotes(no_classes, np.empty((len(state["_points"]), 0), bool), no_classes)
        rates = 1 / usual.n_classes.repeat(usual.n_classes)
        state["_calibration"] = tables.Probabilities(usual, votes, usual, (0, 1), None, rates)
    return parameters, state


def _conformal_errors_to_3(parameters: Fields, state: Fields) -> tuple[Fields, Fields]:
    """Keep the widths in proportion to the errors nearby, with nothing known of strangers."""
    rows, errors = parameters["rows"], parameters["errors"]
    zeros = np.zeros((2, errors.shape[1]))
    usual = tables.ConformalRatios(parameters["ratios"], parameters["weights"], len(rows))
    return {
        "sizes": tables.ErrorSizes(rows, errors, zeros, np.eye(5)[[0] * errors.shape[1]]),
        "usual": usual,
        "strangers": tables.StrangerErrors(usual, zeros[0], zeros),
        "transition": (0, 1),
        "later": None,
    }, state


# The first step reads version 1, and each one's result is the next one's input.
STEPS = [
    Step(RENAMED_IN_2, ADDED_IN_2, {"Gallery": _gallery_to_2}),
    Step(
        RENAMED_IN_3,
        ADDED_IN_3,
        {
            "BaseSiamese": _network_to_3,
            "ConformalErrors": _conformal_errors_to_3,
            "Gallery": _gallery_to_3,
            "MetricClassifier": _table_classifier_to_3,
            "MetricPredictor": _table_predictor_to_3,
            "RetrievalAdapter": _adapter_to_3,
            "Spelling": _spelling_to_3,
            "TableEncoder": _table_encoder_to_3,
        },
    ),
]
VERSION = len(STEPS) + 1


def digested_fields(version: int, kind: type, parameters: Fields, state: Fields) -> Fields:
    """Return the fields by which galleries know an older model, if a migration may change them."""
    if version > 2 or kind.__module__.split(".")[1] not in ("tables", "kernel_machine"):
        return {}
    if declared_fields(kind):
        return dict(state)
    # These two were the only fields with a default, at which a field does not count.
    return {k: v for k, v in parameters.items() if k not in ("unit", "has_strays") or v}


def migrate(version: int, kind: type, parameters: Fields, state: Fields) -> tuple[Fields, Fields]:
    """Return a model's parameters and fitted state as the current format has them."""
    for step in STEPS[version - 1 :]:
        parameters, state = step(kind, parameters, state)
    return parameters, state
