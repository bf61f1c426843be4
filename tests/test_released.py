"""Programs and files from every release keep working. ``released.py`` wrote the records."""

import ast
import inspect
import json
import pkgutil
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

from metriclearn import load, save
from metriclearn._aliases import keyword_aliases
from tests.released import outputs_of, parameters_of, user_module

RELEASES = sorted((Path(__file__).parent / "fixtures").glob("release_*"))
FILES = {
    f"{folder.name}-{path.stem}": path
    for folder in RELEASES
    for path in sorted(folder.glob("*.mlearn"))
}
# Defaults that were changed on purpose, as (class or function, parameter): the reason.
CHANGED_DEFAULTS = {
    ("Siamese", "early_stopping"): "a head that trained to the end harmed the classes added later",
    ("CrossDomainSiamese", "early_stopping"): "it follows Siamese, and acts as before",
    ("LSML", "alpha"): "with rare categories, the result was worse than no learning",
    ("MMC", "alpha"): "with few pairs, the result was worse than no learning",
    ("RCA", "shrinkage"): "with few pairs, the result was worse than no learning",
}
# Parameters that have a new name, beside which the released one is an alias.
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


def aliases_of(function):
    """The old keywords that ``keyword_aliases`` keeps, with their new names."""
    function, found = function.__init__ if inspect.isclass(function) else function, {}
    while hasattr(function, "__wrapped__"):
        found |= inspect.getclosurevars(function).nonlocals.get("aliases", {})
        function = function.__wrapped__
    return found


def breaks(released, function, owner=""):
    """The ways in which a call that suited the released signature would now act differently."""
    old, aliases = ast.parse(f"def _{released}: ...").body[0].args, aliases_of(function)
    current = dict(inspect.signature(function).parameters)
    kinds = {parameter.kind.name: parameter for parameter in current.values()}
    positional = [name for name, found in current.items() if "POSITIONAL_O" in found.kind.name]
    defaults = [None] * (len(old.args) - len(old.defaults)) + old.defaults + old.kw_defaults
    for place, (argument, default) in enumerate(
        zip(old.args + old.kwonlyargs, defaults, strict=True)
    ):
        name = aliases.get(argument.arg, argument.arg)
        found = current.pop(name, None)
        if found is None or found.kind is found.POSITIONAL_ONLY:
            yield f"{name} is lost"
        elif place < len(old.args) and positional[place : place + 1] != [name]:
            yield f"{name} has moved"
        elif (owner, argument.arg) in CHANGED_DEFAULTS:
            continue
        elif default and repr(found.default) != ast.unparse(default):
            yield f"{name} has another default"
    for kind, variadic in (("VAR_POSITIONAL", old.vararg), ("VAR_KEYWORD", old.kwarg)):
        if variadic and kind not in kinds:
            yield f"{variadic.arg} is lost"
    for name, added in current.items():
        if added.default is added.empty and "VAR" not in added.kind.name:
            yield f"{name} is newly required"


@pytest.mark.parametrize("folder", RELEASES, ids=lambda folder: folder.name)
def test_no_public_signature_has_lost_or_changed_anything(folder):
    problems = {}
    for path, released in json.loads((folder / "signatures.json").read_text()).items():
        value = pkgutil.resolve_name(path)
        if released and (found := list(breaks(released, value, path.partition(":")[2]))):
            problems[path] = found
    assert problems == {}


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda a, b=1, extra=0, *, c=2, more=0: None, []),
        (keyword_aliases(b="new")(lambda a, new=1, *, c=2: None), []),
        (lambda a, new=1, *, c=2: None, ["b is lost"]),
        (lambda a, *, b=1, c=2: None, ["b has moved"]),
        (lambda a, c=2, b=1: None, ["b has moved"]),
        (lambda a, b=1, *, c=3: None, ["c has another default"]),
        (lambda a, b=1, *, c=2, d: None, ["d is newly required"]),
    ],
)
def test_the_comparison_of_signatures_sees_each_kind_of_break(function, expected):
    assert list(breaks("(a, b=1, *, c=2)", function)) == expected
