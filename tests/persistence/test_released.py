"""Files from every release open whole. ``released.py`` wrote the records."""

import json
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

from metriclearn import load, save
from tests.released import outputs_of, parameters_of, user_module

RELEASES = sorted((Path(__file__).parents[1] / "fixtures").glob("release_*"))
FILES = {
    f"{folder.name}-{path.stem}": path
    for folder in RELEASES
    for path in sorted(folder.glob("*.mlearn"))
}
# Parameters that have a new name.
RENAMED = {"turn": "rotate90"}


def within(recorded, current):
    """The current parameters, without those that were added since the record."""
    if isinstance(recorded, dict):
        return {
            name: within(old, current[RENAMED.get(name, name)]) for name, old in recorded.items()
        }
    if isinstance(recorded, list):
        return [within(*pair) for pair in zip(recorded, current, strict=True)]
    if str(recorded).startswith("Sequential(") and current == str(user_module()):
        return recorded  # how a module prints depends on the version of torch
    return current


@pytest.mark.parametrize("name", FILES)
def test_a_released_file_keeps_its_parameters_and_outputs_even_if_saved_again(tmp_path, name):
    record = json.loads(FILES[name].with_suffix(".json").read_text())
    save(model := load(FILES[name], network=user_module()), tmp_path / "again")
    for loaded in (model, load(tmp_path / "again", network=user_module())):
        assert within(record["parameters"], parameters_of(loaded)) == record["parameters"]
        outputs = outputs_of(loaded, *record["samples"])
        for method, expected in record["outputs"].items():
            if method in ("ids", "identify"):
                assert outputs[method] == expected
            else:
                assert_allclose(outputs[method], expected, atol=1e-5 * np.abs(expected).max())
