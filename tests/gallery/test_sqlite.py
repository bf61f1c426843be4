"""The file decides who is enrolled, whatever happens to it."""

import os
import shutil
import sqlite3
from contextlib import closing

import numpy as np
import pytest

from metriclearn import Gallery

A, B, C = PEOPLE = 100 * np.eye(3)[:, None]


def backup(source, target):
    with closing(sqlite3.connect(source)) as first, closing(sqlite3.connect(target)) as second:
        first.backup(second)


def recreate(source, target):
    os.remove(target)
    shutil.copy(source, target)


@pytest.mark.parametrize("index", ["flat", "hnsw"])
@pytest.mark.parametrize("restore", [backup, os.replace, shutil.copy2, recreate])
def test_a_restored_file_decides(tmp_path, restore, index):
    url, crowd = f"sqlite:///{tmp_path}/live", np.random.default_rng(0).normal(size=(1000, 3))
    writer, reader = (Gallery(None, threshold=1, store=url, index=index) for _ in range(2))
    writer.enroll(A, "A")
    backup(tmp_path / "live", tmp_path / "backup")
    for gallery in (writer.enroll(B + crowd / 9, "B"), reader):
        assert gallery.identify(B) == "B"
    restore(tmp_path / "backup", tmp_path / "live")
    writer.enroll(C + crowd / 9, "C")
    reader.close()
    for gallery in (writer, reader, Gallery(None, threshold=1, store=url, index=index)):
        assert gallery.identities == ["A", "C"]
        assert gallery.identify(PEOPLE[:, 0]).tolist() == ["A", None, "C"]


def test_what_another_program_does_to_the_rows_counts(tmp_path):
    gallery = Gallery(None, threshold=1, store=f"sqlite:///{tmp_path}/g")
    gallery.enroll(PEOPLE[:, 0], [1, 2, 3]).identify(A)
    for change, expected in (
        ("DELETE FROM metriclearn_rows WHERE id = '2'", [1, None, 3]),
        ("UPDATE metriclearn_rows SET id = '7' WHERE id = '1'", [7, None, 3]),
    ):
        with closing(sqlite3.connect(tmp_path / "g", isolation_level=None)) as other:
            other.execute(change)
        assert gallery.identify(PEOPLE[:, 0]).tolist() == expected
    os.remove(tmp_path / "g")
    with pytest.raises(FileNotFoundError):
        gallery.identify(A)


def test_a_search_reads_only_the_changes(tmp_path):
    writer, reader = (Gallery(None, store=f"sqlite:///{tmp_path}/g") for _ in range(2))
    writer.enroll(A, "A").enroll(B, "B")
    reader.search(A)
    reader._store._forget = lambda: pytest.fail("The whole file was read again.")
    writer.enroll(C, "C").remove("A")
    assert reader.search(A)[0].tolist() == [["B", "C"]]


def test_a_read_only_url_searches_and_refuses_to_write(tmp_path):
    writer = Gallery(None, store=f"sqlite:///{tmp_path}/g").enroll(A, "A")
    reader = Gallery(None, threshold=1, store=f"{writer.store}?mode=ro", index="hnsw")
    writer.enroll(B + np.random.default_rng(0).normal(size=(1000, 3)) / 9, "B")
    assert reader.identify(PEOPLE[:, 0]).tolist() == ["A", "B", None]
    for change in (lambda: reader.enroll(C, "C"), lambda: reader.remove("A")):
        with pytest.raises(PermissionError, match="read-only"):
            change()
    reader.close()
    assert (os.listdir(tmp_path), writer.identities) == (["g"], ["A", "B"])


def test_readers_go_on_during_a_write_and_a_removal_leaves_no_trace(tmp_path):
    X, url = np.random.default_rng(0).normal(size=(1100, 4)).astype("f4"), f"sqlite:///{tmp_path}/g"
    gallery = Gallery(None, store=url, index="hnsw")
    gallery.enroll(X, [f"person {n}." for n in range(1100)])
    with closing(sqlite3.connect(tmp_path / "g", isolation_level=None)) as writer:
        assert writer.execute("PRAGMA journal_mode").fetchall() == [("delete",)]
        writer.executescript("BEGIN IMMEDIATE; DELETE FROM metriclearn_rows")
        assert Gallery(None, store=url, index="hnsw").search(X[7:8], 1)[0] == "person 7."
    gallery.remove("person 7.")
    content = b"".join(path.read_bytes() for path in tmp_path.iterdir())
    for row, is_kept in ((7, False), (8, True)):
        assert (X[row].tobytes() in content) == (b"person %d." % row in content) == is_kept
