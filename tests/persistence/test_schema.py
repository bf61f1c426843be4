"""Saved files hold what each class declares, no more and no less."""

import copy
from inspect import signature
from pathlib import Path

import pytest

from metriclearn import LMNN, linear, load, save
from metriclearn._schema import declared_fields
from metriclearn.persistence import _container, _migrations
from tests.saved_models import MODELS, X, Y

FIXTURES = Path(__file__).parents[1] / "fixtures" / "version_1"


def undeclared(model):
    kind = type(model)
    known = {*signature(kind).parameters, *declared_fields(kind)}
    return set(vars(model)) - known - set(declared_fields(kind, "_transient"))


@pytest.mark.parametrize("name", [name for name in MODELS if name not in ("pipeline", "gallery")])
def test_a_fit_sets_only_declared_attributes(name):
    assert undeclared(MODELS[name][0]()) == set()


def test_every_linear_learner_has_a_saved_example():
    assert set(linear.__all__) - set(MODELS) <= {"LMNNClassifier"}


def test_an_undeclared_attribute_is_not_dropped_in_silence(tmp_path):
    model = LMNN().fit(X, Y)
    model.note_ = 1
    assert undeclared(model) == {"note_"}
    with pytest.warns(UserWarning, match="does not store note_"):
        save(model, tmp_path / "model")


def records_in(model):
    """Each dict of named fields in a saved model."""
    yield from (model["parameters"], model["state"])
    for tower in model["state"].get("_towers", []):
        parts = tower["dict"]
        yield from (parts, parts["config"]["dict"], parts["reader"]["tuple"][1]["dict"])


@pytest.mark.parametrize("name", ["ITML", "classifier", "pairs", "gallery", "cnn"])
def test_any_missing_or_unknown_field_is_an_error(tmp_path, name):
    model, path = load(FIXTURES / f"{name}.mlearn"), tmp_path / "model"
    save(model, path)
    _, original, arrays = _container.read_container(path)
    optional = {field for field, needed in declared_fields(type(model)).items() if not needed}
    for number, record in enumerate(records_in(original["model"])):
        for field in {*record, "surprise"} - optional:
            root = copy.deepcopy(original)
            changed = list(records_in(root["model"]))[number]
            if field in changed:
                del changed[field]
            else:
                changed[field] = 1
            _container.write_container(path, root, arrays)
            with pytest.raises(ValueError, match=f"field '{field}'"):
                load(path)


def test_the_tables_reach_old_files_only(monkeypatch):
    renamed = {"LMNN": {"k": "n_neighbors", "retired": None}}
    added = {"margin": 2.0, "foreign": 1, "n_iter_": lambda saved: saved["n_neighbors"] + 1}
    monkeypatch.setattr(_migrations, "STEPS", [_migrations.Step(renamed, {"LMNN": added}, {})])
    old = {"k": 5, "retired": 0}, {"objective_": 0.5}
    new = {"n_neighbors": 5, "margin": 2.0}, {"objective_": 0.5, "n_iter_": 6}
    assert _migrations.migrate(1, LMNN, *old) == new
    assert _migrations.migrate(1, LMNN, old[0], {}) == (new[0], {})
    assert _migrations.migrate(2, LMNN, *old) == old
