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

FIXTURES = Path(__file__).parents[1] / "fixtures"
FOLDERS = sorted(FIXTURES.glob("galleries_*"))
LAYOUT_1 = FIXTURES / "galleries_0_2"


@pytest.fixture(params=FOLDERS, ids=lambda folder: folder.name)
def folder(request):
    return request.param


def recorded(folder, name):
    return json.loads((folder / f"{name}.json").read_text())


def unpacked(folder, name):
    return gzip.decompress((folder / f"{name}.gz").read_bytes())


def assert_works_as_recorded(gallery, folder, name):
    """The first change upgrades the layout. Layout 1 knows its calibration for one size alone."""
    assert answers(gallery) == recorded(folder, name)
    if folder == LAYOUT_1:
        with pytest.warns(UserWarning, match="outgrows"):
            gallery.enroll(X[-1:], "new")
        with pytest.raises(ValueError, match="calibrate again"):
            gallery.identify(X[:1])
    else:
        assert gallery.enroll(X[-1:], "new").identify(X[-1:]) == ["new"]
    assert answers(gallery.remove("new")) == recorded(folder, name)


@pytest.mark.parametrize("index", ["flat", "hnsw"])
def test_an_sqlite_file(tmp_path, monkeypatch, folder, index):
    monkeypatch.setattr(_hnsw.Graph, "_link", lambda *_: pytest.fail("The file has the links."))
    (path := tmp_path / "g").write_bytes(unpacked(folder, f"{index}.db"))
    gallery = Gallery(load(folder / "model.mlearn"), store=f"sqlite:///{path}", index=index)
    assert_works_as_recorded(gallery, folder, index)
    gallery.remove(1)
    path.write_bytes(unpacked(folder, f"{index}.db"))  # a backup from before the changes
    assert_works_as_recorded(gallery, folder, index)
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
    model = load(LAYOUT_1 / "model.mlearn")
    answers(load(LAYOUT_1 / "calibrated.mlearn"))  # which loads the kernels
    with tempfile.TemporaryDirectory() as scratch:
        (path := Path(scratch, "g")).write_bytes(unpacked(LAYOUT_1, "flat.db"))
        if is_upgraded:
            Gallery(model, store=f"sqlite:///{path}").remove([]).close()
        path.chmod(0o666)
        os.chmod(scratch, 0o555)
        with without_privileges():
            found = answers(gallery := Gallery(model, store=f"sqlite:///{path}"))
            with pytest.raises(PermissionError, match="read-only"):
                gallery.remove(1)
    assert found == recorded(LAYOUT_1, "flat")


def test_a_postgresql_dump(server, folder):
    with psycopg.connect(server, autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE {folder.name}")
    command = [PROGRAMS / "psql", "-vON_ERROR_STOP=1", url := f"{server}&dbname={folder.name}"]
    dump = unpacked(folder, "postgresql.sql")
    subprocess.run(command, input=dump, capture_output=True, check=True)
    gallery = Gallery(load(folder / "model.mlearn"), store=f"{url}&gallery=released", index="hnsw")
    assert_works_as_recorded(gallery, folder, "flat")


def test_a_saved_gallery(tmp_path, folder):
    save(gallery := load(folder / "calibrated.mlearn"), tmp_path / "again")
    assert_works_as_recorded(gallery, folder, "flat")
    assert_works_as_recorded(load(tmp_path / "again"), folder, "flat")


def test_a_gallery_that_was_saved_past_its_calibration_refuses():
    with pytest.raises(ValueError, match="grown too far from the 38"):
        load(LAYOUT_1 / "grown.mlearn").identify(X[:1])


@pytest.mark.parametrize(
    ("name", "digest"),
    [
        (f"{folder.name.replace('galleries', 'release')}/{name}", digest)
        for folder in FOLDERS
        for name, digest in recorded(folder, "fingerprints").items()
    ],
)
def test_a_released_model_keeps_the_digest_that_its_stores_hold(tmp_path, name, digest):
    model = load(FIXTURES / f"{name}.mlearn", network=user_module())
    save(model, tmp_path / "again")
    again = load(tmp_path / "again", network=user_module())
    assert Gallery(model).fingerprint == Gallery(again).fingerprint
    assert Gallery(model).fingerprint.startswith(digest)


def test_a_released_table_model_loses_its_digest_when_it_is_fitted_again():
    model = load(FIXTURES / "release_0_2" / "TableEncoder.mlearn")
    assert Gallery(model).fingerprint != Gallery(model.fit(X)).fingerprint
