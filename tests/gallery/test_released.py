"""The galleries of every release open whole. ``released.py`` wrote the records."""

import gzip
import json
import os
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psycopg
import pytest

from metriclearn import Gallery, load, save
from metriclearn.gallery._stores import _hnsw
from tests.gallery.released import X, answers
from tests.postgres import PROGRAMS
from tests.released import user_module

FOLDER = Path(__file__).parents[1] / "fixtures" / "galleries_0_2"


def recorded(name):
    return json.loads((FOLDER / f"{name}.json").read_text())


def unpacked(name):
    return gzip.decompress((FOLDER / f"{name}.gz").read_bytes())


def assert_works_as_recorded(gallery, name):
    """The first change upgrades the layout. The calibration is known for one size alone."""
    assert answers(gallery) == recorded(name)
    with pytest.warns(UserWarning, match="outgrows"):
        gallery.enroll(X[-1:], "new")
    with pytest.raises(ValueError, match="calibrate again"):
        gallery.identify(X[:1])
    assert answers(gallery.remove("new")) == recorded(name)


@pytest.mark.parametrize("index", ["flat", "hnsw"])
def test_an_sqlite_file(tmp_path, monkeypatch, index):
    monkeypatch.setattr(_hnsw.Graph, "_link", lambda *_: pytest.fail("The file has the links."))
    (path := tmp_path / "g").write_bytes(unpacked(f"{index}.db"))
    gallery = Gallery(load(FOLDER / "model.mlearn"), store=f"sqlite:///{path}", index=index)
    assert_works_as_recorded(gallery, index)
    gallery.remove(1)
    path.write_bytes(unpacked(f"{index}.db"))  # a backup from before the upgrade
    assert_works_as_recorded(gallery, index)
    assert os.listdir(tmp_path) == ["g"]


@contextmanager
def without_privileges():
    os.seteuid((before := os.geteuid()) or 65534)
    try:
        yield
    finally:
        os.seteuid(before)


@pytest.mark.skipif(not hasattr(os, "seteuid"), reason="needs POSIX permissions")
@pytest.mark.parametrize("is_upgraded", [False, True])
def test_an_sqlite_file_in_a_read_only_folder(is_upgraded):
    model = load(FOLDER / "model.mlearn")
    answers(load(FOLDER / "calibrated.mlearn"))  # which loads the kernels
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "g")).write_bytes(unpacked("flat.db"))
        if is_upgraded:
            Gallery(model, store=f"sqlite:///{path}").remove([]).close()
        path.chmod(0o666)
        os.chmod(folder, 0o555)
        with without_privileges():
            found = answers(gallery := Gallery(model, store=f"sqlite:///{path}"))
            with pytest.raises(PermissionError, match="read-only"):
                gallery.remove(1)
    assert found == recorded("flat")


def test_a_postgresql_dump(server):
    with psycopg.connect(server, autocommit=True) as connection:
        connection.execute("CREATE DATABASE released")
    command = [PROGRAMS / "psql", "-vON_ERROR_STOP=1", url := f"{server}&dbname=released"]
    subprocess.run(command, input=unpacked("postgresql.sql"), capture_output=True, check=True)
    gallery = Gallery(load(FOLDER / "model.mlearn"), store=f"{url}&gallery=released", index="hnsw")
    assert_works_as_recorded(gallery, "flat")


def test_a_saved_gallery(tmp_path):
    save(gallery := load(FOLDER / "calibrated.mlearn"), tmp_path / "again")
    assert_works_as_recorded(gallery, "flat")
    assert_works_as_recorded(load(tmp_path / "again"), "flat")
    with pytest.raises(ValueError, match="grown too far from the 38"):
        load(FOLDER / "grown.mlearn").identify(X[:1])


@pytest.mark.parametrize(("name", "digest"), recorded("fingerprints").items())
def test_a_released_model_keeps_the_digest_that_its_stores_hold(tmp_path, name, digest):
    model = load(FOLDER.with_name("release_0_2") / f"{name}.mlearn", network=user_module())
    save(model, tmp_path / "again")
    again = load(tmp_path / "again", network=user_module())
    assert Gallery(model).fingerprint == Gallery(again).fingerprint
    assert Gallery(model).fingerprint.startswith(digest)


def test_a_released_table_model_loses_its_digest_when_it_is_fitted_again():
    model = load(FOLDER.with_name("release_0_2") / "TableEncoder.mlearn")
    assert Gallery(model).fingerprint != Gallery(model.fit(X)).fingerprint
