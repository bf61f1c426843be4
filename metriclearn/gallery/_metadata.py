"""Validation of the metadata that embeddings are enrolled with, and of filters on it."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from metriclearn._typing import Array
from metriclearn._validation import is_missing
from metriclearn.gallery._ids import as_python

# Each field, with the values of which a row must have one.
Where = dict[str, list[Any]]


def _is_several(value: Any) -> bool:
    return np.iterable(value) and not isinstance(value, str | bytes | Mapping)


def _check_value(field: Any, value: Any) -> Any:
    if not isinstance(field, str):
        raise ValueError(f"A metadata field's name must be a string, not {field!r:.60}.")
    if is_missing(value := as_python(value)):
        return None
    if not isinstance(value, str | int | float):
        raise ValueError(
            f"The metadata field {field!r:.60} must hold a string, a number, a boolean or None, "
            f"not {value!r:.60}. Convert dates and nested values to strings."
        )
    return value


def _check_record(record: Any) -> dict[str, Any]:
    if record is None:
        return {}
    if not isinstance(record, Mapping):
        raise ValueError(f"A sample's metadata must be a dict, not {record!r:.60}.")
    return {field: _check_value(field, value) for field, value in record.items()}


def check_metadata(metadata: Any, n_samples: int) -> Array:
    """Return a dict for each sample, from one dict, a list of dicts, or a table's columns."""
    if hasattr(metadata, "columns"):
        metadata = {field: metadata[field] for field in metadata.columns}
    if isinstance(metadata, Mapping) and any(map(_is_several, metadata.values())):
        columns = [list(v) if _is_several(v) else [v] * n_samples for v in metadata.values()]
        if wrong := {len(column) for column in columns} - {n_samples}:
            raise ValueError(f"X has {n_samples} samples, but a metadata column {wrong.pop()}.")
        metadata = [dict(zip(metadata, row, strict=True)) for row in zip(*columns, strict=True)]
    if not _is_several(metadata):
        return np.full(n_samples, _check_record(metadata), object)
    records = np.fromiter(map(_check_record, metadata), object)
    if len(records) != n_samples:
        raise ValueError(f"X has {n_samples} samples, but there is metadata for {len(records)}.")
    return records


def check_where(where: Any) -> Where:
    """Return a filter with a list of accepted values for each field."""
    if where is None:
        return {}
    if not isinstance(where, Mapping):
        raise ValueError(f"where must be a dict such as {{'site': 'north'}}, not {where!r:.60}.")
    return {
        field: [_check_value(field, one) for one in (value if _is_several(value) else [value])]
        for field, value in where.items()
    }


def passes(record: dict[str, Any], where: Where) -> bool:
    return all(field in record and record[field] in values for field, values in where.items())
