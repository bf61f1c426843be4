"""One suite for every store and index. The oracle is a plain list of rows."""

import itertools
import os
import pickle
import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import HealthCheck, given, settings
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist
from sklearn.preprocessing import normalize

from metriclearn import RCA, Gallery, load, save
from metriclearn.distances import _segments
from metriclearn.gallery._stores import _hnsw, _id_map, _postgres, _sql
from metriclearn.gallery._stores._base import Rows
from tests.support import blobs, run_python, seeds

DURABLE = pytest.mark.parametrize("new_url", ["sqlite", "postgresql"], indirect=True)
EACH_INDEX = pytest.mark.parametrize("index", ["flat", "hnsw"])


def true_distances(queries, rows):
    return cdist(np.asarray(queries, float), np.asarray(rows, float))


@EACH_INDEX
@settings(max_examples=4, suppress_health_check=list(HealthCheck))
@given(seed=seeds)
def test_any_history_of_changes_matches_a_plain_list(new_url, index, monkeypatch, seed):
    """The rows are few, so both indexes are exact, and on a grid, so there are many ties."""
    monkeypatch.setattr(_segments, "_SEGMENT_ENTRIES", 1)
    rng, url = np.random.default_rng(seed), new_url()
    offset, dtype = rng.choice([0, 1e7]), rng.choice(["f4", "f8"])
    gallery = Gallery(None, threshold=1.2, n_jobs=int(rng.integers(1, 3)), store=url, index=index)
    writer = Gallery(None, store=url) if url else gallery
    rows, ids, sites = np.empty((0, 3)), np.empty(0, int), np.empty(0, int)
    queries, claims = rng.integers(-2, 22, (4, 3)) / 2 + offset, rng.integers(-2, 22, 4)
    for size, where in zip(rng.integers(60, 200, 3), ([0, 2], [1], [0, 1, 2]), strict=True):
        new, names = rng.integers(0, 9, (size, 3)) + offset, rng.integers(-2, 20, size)
        new_sites = rng.integers(0, 3, size)
        writer.enroll(new.astype(dtype), names, {"site": new_sites}).remove(names[0])
        kept = np.r_[ids, names] != names[0]
        rows, ids = np.vstack([rows, new])[kept], np.r_[ids, names][kept]
        sites = np.r_[sites, new_sites][kept]
        assert (len(gallery), gallery.identities) == (len(ids), list(dict.fromkeys(ids)))

        table = np.where(np.isin(sites, where), true_distances(queries, rows), np.inf)
        order, asked = (
            table.argsort(kind="stable"),
            {"where": {"site": where} if len(where) < 3 else None},
        )
        found, distances, metadata = gallery.search(queries, 7, return_metadata=True, **asked)
        assert_array_equal(found, ids[order[:, :7]])
        assert_allclose(distances, np.sort(table)[:, :7])
        assert [record["site"] for record in metadata.flat] == sites[order[:, :7]].ravel().tolist()
        different, _ = gallery.search(queries, 5, distinct=True, **asked)
        assert different.tolist() == [list(dict.fromkeys(row))[:5] for row in ids[order]]
        named = np.where(table.min(axis=1) <= 1.2, found[:, 0], None)
        assert_array_equal(gallery.identify(queries, **asked), named)
        is_own = (table <= 1.2) & (claims[:, None] == ids)
        assert_array_equal(gallery.verify(queries, claims, **asked), is_own.any(axis=1))


def test_ids_and_metadata_come_back_as_they_went_in(new_url):
    texts = [
        "'; DROP TABLE metriclearn_rows; --",
        "%s ? {} $1 \\",
        "a\0b",
        "\ud800",
        "",
        "é" * 9000,
    ]
    ids = [*texts, "1", 1, 2.5, 2**70, 2**70 + 1, -np.inf, False]
    metadata = [{text: name, "all": None} for text, name in zip(itertools.cycle(texts), ids)]
    X = np.arange(len(ids))[:, None]
    gallery = Gallery(None, threshold=0, store=new_url()).enroll(X, ids, metadata)
    found, _, records = gallery.search(X, 1, return_metadata=True)
    assert repr((found.ravel().tolist(), records.ravel().tolist())) == repr((ids, metadata))
    for name, record in zip(ids, metadata, strict=True):
        assert gallery.search([[0]], 9, where=record)[0].tolist() == [[name]]
    assert gallery.verify(X, ids).all()
    records[0, 0].clear()
    assert gallery.search([[0]], 1, return_metadata=True)[2][0, 0] == metadata[0]
    assert gallery.remove([*texts, 1.0, 0]).identities == ["1", 2.5, 2**70, 2**70 + 1, -np.inf]


def test_a_filter_that_few_rows_pass_gives_only_those(new_url):
    gallery = Gallery(None, threshold=9, store=new_url()).enroll([[0], [1]], "a", {"n": 1})
    gallery.enroll([[2]], "b").enroll([[3]], "c", {"n": None})
    cases = [
        ({"n": 1.0}, "aa"),
        ({"n": None}, "c"),
        ({"n": "1"}, ""),
        ({"n": []}, ""),
        ({}, "aabc"),
    ]
    for where, expected in cases:
        assert "".join(gallery.search([[0]], 10**9, where=where)[0][0]) == expected
        different = gallery.search([[0]], 10**9, where=where, distinct=True)[0]
        assert "".join(different[0]) == expected.replace("aa", "a")
    assert gallery.identify([[0]], where={"other": 1}).tolist() == [None]


def test_different_ids_are_found_behind_a_crowd_of_one(new_url):
    X, ids = np.arange(302)[:, None], ["crowd"] * 300 + ["b", "c"]
    found, distances = (
        Gallery(None, store=new_url()).enroll(X, ids).search(X[::301], 2, distinct=True)
    )
    assert (found.tolist(), distances.tolist()) == (
        [["crowd", "b"], ["c", "b"]],
        [[0, 300], [0, 1]],
    )


@EACH_INDEX
@pytest.mark.parametrize("scale", [1e-30, 1, 1e40])
def test_neighbours_are_right_where_float32_cannot_tell_them_apart(new_url, index, scale):
    """The first row is float32 and far from the others, so its dtype and origin mislead."""
    rng = np.random.default_rng(0)
    rows, queries = np.split(
        scale * (rng.normal(size=(1105, 4)) + np.array([1.7e9, 0, 0, 0])), [1100]
    )
    gallery = Gallery(None, store=new_url(), index=index).enroll(np.ones((1, 4), "f4"), -1)
    assert_allclose(gallery.search(queries, 1)[1], true_distances(queries, np.ones((1, 4))))
    found, distances = gallery.enroll(rows, range(1100)).search(queries, 5)
    assert_array_equal(found, true_distances(queries, rows).argsort()[:, :5])
    assert_allclose(distances, np.sort(true_distances(queries, rows))[:, :5])


@pytest.mark.parametrize(("offset", "dtype"), [(1e5, "f4"), (1.7e9, "f8")])
def test_hnsw_finds_nearly_all_through_changes_without_a_scan(new_url, monkeypatch, offset, dtype):
    rng, url = np.random.default_rng(0), new_url()
    X = (rng.normal(size=(2430, 6)) + offset).astype(dtype)
    rows, queries, is_kept = X[:2400], X[2400:], np.arange(2400) % 5 > 0
    gallery = Gallery(None, store=url, index="hnsw", ef_search=40)
    gallery.enroll(rows[:2390], range(2390), {"even": np.arange(2390) % 2 == 0}).close()
    gallery.remove(np.flatnonzero(~is_kept[:2390]))
    is_kept[2390:] = True
    gallery.enroll(rows[2390:], range(2390, 2400), {"even": [True, False] * 5})
    gallery = Gallery(None, store=url, index="hnsw", ef_search=20) if url else gallery

    def fetch(self, vector, where, count, by_graph, original=_postgres.PostgresStore._fetch):
        assert by_graph or where
        return original(self, vector, where, count, by_graph)

    def link(*_):
        pytest.fail("The links are in the file, and ten new rows can wait.")

    monkeypatch.setattr(_postgres.PostgresStore, "_fetch", fetch)
    monkeypatch.setattr(_hnsw.Graph, "_link", link)
    exact, scans = _id_map.IdMap.search, []
    monkeypatch.setattr(_id_map.IdMap, "search", lambda *given: scans.append(1) or exact(*given))
    for where, passes in ((None, is_kept), ({"even": True}, is_kept & (np.arange(2400) % 2 == 0))):
        found, distances, metadata = gallery.search(queries, 10, where=where, return_metadata=True)
        assert [record["even"] for record in metadata.flat] == list(found.ravel() % 2 == 0)
        table = np.where(passes, true_distances(queries, rows), np.inf)
        assert_allclose(distances, np.take_along_axis(table, found.astype(int), axis=1))
        assert np.mean(distances <= np.sort(table)[:, 9:10] * (1 + 1e-9)) >= 0.95
        assert where or not scans


@pytest.mark.parametrize("new_url", ["memory", "sqlite"], indirect=True)
def test_new_rows_are_found_once_each_before_and_after_they_join_the_graph(new_url, monkeypatch):
    monkeypatch.setattr(_hnsw, "MOST_WAITING", 3)
    X = np.random.default_rng(0).normal(size=(1512, 2)).astype("f4")
    gallery = Gallery(None, store=new_url(), index="hnsw").enroll(X[:1500], range(1500), {"n": 0})
    monkeypatch.setattr(_id_map.IdMap, "search", lambda *_: pytest.fail("Every row was scanned."))
    table = np.where(np.arange(1512) < 1500, distances := true_distances(X[1500:], X), np.inf)
    for row in range(1500, 1512):
        gallery.enroll(X[row : row + 1], row, {"n": row % 2})
        table[:, row] = distances[:, row]
        if row % 5 == 1:
            gallery.remove([row - 1, row - 1000])
            table[:, [row - 1, row - 1000]] = np.inf
        assert_array_equal(gallery.search(X[1500:], 3)[0], table.argsort()[:, :3])
        even = np.where((np.arange(1512) > 1500) & (np.arange(1512) % 2 == 1), np.inf, table)
        found, _, metadata = gallery.search(X[[row]], 3, where={"n": 0}, return_metadata=True)
        assert metadata.tolist() == [[{"n": 0}] * 3]
        assert_array_equal(found[0], even[row - 1500].argsort()[:3])
    assert 1505 < len(gallery._store._graph._keys) <= 1512


@settings(max_examples=20, suppress_health_check=list(HealthCheck))
@given(seed=seeds)
def test_candidates_are_ranked_as_a_sort_would_rank_them(monkeypatch, seed):
    """The rows span several segments, with ties and gaps, and some candidates are in none."""
    monkeypatch.setattr(_segments, "_SEGMENT_ENTRIES", 1)
    rng, keys = np.random.default_rng(seed), np.arange(3 * _segments.TILE_WIDTH)
    X, k = rng.integers(0, 4, (len(keys), 3)).astype(rng.choice(["f4", "f8"])), rng.integers(1, 30)
    removed = rng.choice(keys, rng.integers(len(keys)), replace=False)
    rows = Rows(X, keys.astype(object), np.full(len(keys), {}))
    id_map, key_of = _id_map.IdMap().plus(rows, keys).without(removed), rng.permutation(keys)
    nodes = np.array([rng.choice(len(keys) + 1, 30, replace=False) - 1 for _ in range(3)])
    key_of[np.isin(key_of, common := keys[-5:])] = -1
    found, is_full = id_map.rank(X[:3], nodes, key_of, common, int(k))
    for query, own, ids, distances in zip(X, nodes, found.ids, found.distances, strict=False):
        live = np.setdiff1d(key_of[own[own >= 0]], [-1, *removed])
        live = np.union1d(live, np.setdiff1d(common, removed)) if len(live) >= k else live
        expected = true_distances([query], X[live])[0]
        order = expected.argsort(kind="stable")[:k]
        assert_array_equal(ids[: len(order)], live[order])
        assert_allclose(distances, np.r_[expected[order], [np.inf] * (k - len(order))])
    assert is_full == np.isfinite(found.distances).all()


def test_the_automatic_ef_search_follows_the_difficulty_of_the_data(monkeypatch):
    monkeypatch.setattr(_hnsw, "N_LINKS", 4)
    rng = np.random.default_rng(0)
    easy, hard = (rng.normal(size=(1550, width)) for width in (2, 200))
    for X, expected in ((easy, _hnsw.LEAST_EF), (hard, None)):
        gallery = Gallery(None, index="hnsw").enroll(X[:1500], range(1500))
        nearest = true_distances(X[1500:], X[:1500]).argsort()[:, :10]
        assert gallery.ef_search_ == expected
        assert np.mean(np.sort(gallery.search(X[1500:], 10)[0]) == np.sort(nearest)) > 0.95


@EACH_INDEX
def test_a_refitted_model_is_refused_until_the_gallery_is_emptied(new_url, index):
    (X, y), model, url = blobs(), RCA(), new_url()
    gallery = Gallery(model, store=url, index=index)
    model.fit(X, y)
    gallery.enroll(X[:3], y[:3]).calibrate(X[3:], false_accept_rate=0.1).search(X[:1])
    model.set_params(n_components=2).fit(*blobs(1))
    calls = [gallery.search, gallery.identify, gallery.calibrate, partial(gallery.verify, ids=0)]
    calls += [partial(gallery.enroll, ids=9), lambda _: gallery.copy()]
    calls += [lambda _: Gallery(model, store=url), lambda _: Gallery(None, store=url)] * bool(url)
    for call in calls:
        with pytest.raises(ValueError, match="enrol again"):
            call(X)
    gallery.remove(gallery.identities).enroll(X[:3], y[:3])
    assert gallery.threshold is None
    assert gallery.search(X[:3], 1)[0].ravel().tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda g: g.enroll([[1, 1, 1]], "b"), "2 numbers"),
        (lambda g: g.search([[1, 1, 1]]), "2 numbers"),
        (lambda g: g.enroll([[1, 1e200]], "b"), "overflow"),
        (lambda g: g.remove(["a", "z"]), "'z' is not enrolled"),
    ],
)
def test_a_refused_call_changes_nothing(new_url, call, message):
    gallery = Gallery(None, store=new_url()).enroll([[0, 0]], "a")
    with pytest.raises(ValueError, match=message):
        call(gallery)
    assert gallery.search([[0, 0]])[0].tolist() == [["a"]]


@EACH_INDEX
def test_queries_see_whole_changes_while_others_write(new_url, index):
    url = new_url()
    shared = Gallery(None, index=index)
    opened = partial(Gallery, None, store=url, index=index) if url else lambda: shared

    def change(first):
        gallery = opened()
        for step in range(first, 20, 2):
            gallery.enroll(np.full((5, 2), step), step)
            if step % 3 == 0:
                gallery.remove(step)

    def query(_):
        gallery = opened()
        for _ in range(15):
            ids, distances = gallery.search([[0, 0]], 1000)
            assert ids.size % 5 == 0
            assert_allclose(distances, np.sqrt(2) * ids.astype(float))

    with ThreadPoolExecutor(4) as pool:
        for task in [pool.submit(work, first) for work in (change, query) for first in (1, 2)]:
            task.result()
    assert sorted(opened().identities) == [step for step in range(20) if step % 3]


def test_a_gallery_moves_between_files_and_stores(new_url, tmp_path):
    X, y = blobs()
    original = Gallery(RCA().fit(X, y), store=new_url()).enroll(X[:6], y[:6], {"n": range(6)})
    save(original.calibrate(X[6:], false_accept_rate=0.2), tmp_path / "file")
    assert b"://" not in (tmp_path / "file").read_bytes()
    copied = load(tmp_path / "file").copy(store=new_url(), index="hnsw")
    for other in (copied, pickle.loads(pickle.dumps(copied))):
        assert other.threshold == original.threshold
        for both in zip(
            *(g.search(X[:9], return_metadata=True) for g in (other, original)), strict=True
        ):
            assert_allclose(*both) if both[0].dtype == float else assert_array_equal(*both)


@DURABLE
def test_a_calibration_is_shared_and_a_given_threshold_is_not(new_url):
    X, url = blobs()[0], new_url()
    follower, strict = Gallery(None, store=url), Gallery(None, store=url, threshold=0.1)
    with Gallery(None, store=url) as gallery:
        gallery.enroll(X[:2], [0, 1]).calibrate(X[2:])
    assert (follower.threshold, strict.threshold) == (gallery.threshold, 0.1)
    with pytest.warns(UserWarning, match="outgrows its calibration"):
        follower.enroll(X[2:5], 2)
    assert (gallery.threshold, strict.threshold) == (None, 0.1)
    with pytest.raises(ValueError, match="already holds 5"):
        gallery.copy(store=url)


@DURABLE
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_kill_before_any_statement_loses_nothing_acknowledged_and_leaves_no_half(new_url):
    """The gallery is opened before each fork, and so reads what the killed process left."""
    program = f"""
        import itertools, os, signal
        from metriclearn import Gallery
        from metriclearn.gallery._stores._sql import SqlStore

        def die_after(statements, execute=SqlStore._execute):
            def counted(*arguments):
                if next(statements, None) is None:
                    os.kill(os.getpid(), signal.SIGKILL)
                return execute(*arguments)
            SqlStore._execute = counted

        gallery = Gallery(None, store={new_url()!r}).enroll([[0.0]], "first")
        for change in (lambda: gallery.enroll([[1.0]] * 5, "new"), lambda: gallery.remove("new")):
            for n_statements in itertools.count():
                size = len(gallery)
                if os.fork() == 0:
                    die_after(iter(range(n_statements)))
                    change()
                    os.kill(os.getpid(), signal.SIGTERM)
                was_acknowledged = os.wait()[1] == signal.SIGTERM
                assert gallery.search([[0.0]], 99)[0].size == len(gallery)
                assert len(gallery.identities) == 1 + (len(gallery) > 1)
                print(len(gallery), end="")
                if was_acknowledged or len(gallery) != size:
                    break
    """
    assert re.fullmatch("1{4,}6{6,}1", run_python(program))


@pytest.mark.parametrize(
    ("new_url", "index", "moment"),
    [
        *((store, "hnsw", "graph") for store in ("memory", "sqlite", "postgresql")),
        *(("sqlite", "hnsw", "commit"), ("sqlite", "flat", "commit")),
        ("postgresql", "flat", "commit"),
    ],
    indirect=["new_url"],
)
def test_an_interrupted_enrolment_stores_nothing(new_url, index, moment, monkeypatch):
    X, url = np.random.default_rng(0).normal(size=(1003, 2)), new_url()
    gallery = Gallery(None, store=url, index=index).enroll(X[:3], range(3))
    owner, name = (_sql.SqlStore, "_execute") if moment == "commit" else (_hnsw.Graph, "_tune")
    if moment == "graph" and url and url.startswith("postgresql"):
        owner, name = _postgres.PostgresStore, "_may_build_graph"

    original = getattr(owner, name)

    def interrupted(self, *arguments):
        result = original(self, *arguments)
        if moment == "graph" or (arguments[0] == "COMMIT" and len(gallery) > 3):
            monkeypatch.undo()
            raise KeyboardInterrupt
        return result

    monkeypatch.setattr(owner, name, interrupted)
    with pytest.raises(KeyboardInterrupt):
        gallery.enroll(X[3:], range(3, 1003), {"try": 1})
    assert (len(gallery), sorted(gallery.search(X[:1], 9)[0][0])) == (3, [0, 1, 2])
    gallery.enroll(X[3:], range(3, 1003), {"try": 2})
    assert gallery.search(X[:1], where={"try": 1})[0].size == 0
    assert gallery.search(X[::50], 1)[0].ravel().tolist() == list(range(0, 1003, 50))


@pytest.mark.parametrize(
    ("new_url", "centre", "spread", "ef_search"),
    [
        *(("memory", 0, 0, 32), ("sqlite", 1, 0, 32), ("memory", 0, 1e-3, "auto")),
        *(("postgresql", 0, 0, "auto"), ("postgresql", 0, 1e-3, "auto")),
    ],
    indirect=["new_url"],
)
def test_a_crowd_of_rows_in_one_place_hides_no_others(new_url, centre, spread, ef_search):
    rng, url = np.random.default_rng(0), new_url()
    X = normalize(rng.normal(size=(1500, 32))).astype("f4")
    crowd = centre * X[0] + spread * rng.normal(size=(300, 32)).astype("f4")
    opened = partial(Gallery, None, store=url, index="hnsw", ef_search=ef_search)
    gallery = opened().enroll(X, range(1500))
    gallery.enroll(crowd, "crowd").search(X[:1])
    for each in (gallery, opened() if url else gallery):
        assert np.mean(each.search(X[::5], 1)[0].ravel() == np.arange(0, 1500, 5)) >= 0.99
        assert "crowd" in each.search(crowd[:1], 2)[0]


@pytest.mark.parametrize("new_url", ["memory", "sqlite"], indirect=True)
def test_copies_are_scanned_beside_the_graph(new_url, monkeypatch):
    X, url = np.random.default_rng(0).normal(size=(1300, 2)), new_url()
    X[::50] = 0
    gallery = Gallery(None, store=url, index="hnsw").enroll(X, range(1300), {"n": X[:, 0] == 0})
    gallery.remove([0, 100])
    gallery = Gallery(None, store=url, index="hnsw") if url else gallery
    monkeypatch.setattr(_id_map.IdMap, "search", lambda *_: pytest.fail("Every row was scanned."))
    assert gallery.search(X[:2], 3)[0][0].tolist() == [50, 150, 200]
    assert gallery.search(X[:1], 1, where={"n": False})[1] > 0
    assert len(gallery._store._graph._keys) == 1300 - 26


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_can_search_and_grow_a_graph():
    program = """
        import os, signal
        import numpy as np
        from metriclearn import Gallery

        X = np.random.default_rng(0).normal(size=(2400, 2))
        gallery = Gallery(None, index="hnsw", n_jobs=2).enroll(X[:1200], range(1200))
        gallery.search(X[:99])
        if os.fork() == 0:
            signal.alarm(60)
            found = gallery.enroll(X[1200:], range(1200, 2400)).search(X[::9], 1)[0]
            os._exit(int(found.ravel().tolist() != list(range(0, 2400, 9))))
        print(os.wait()[1], end="")
    """
    assert run_python(program) == "0"


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"store": "people.db"}, ValueError, "sqlite:///"),
        ({"store": "sqlite:///:memory:"}, ValueError, "needs a file"),
        ({"store": "sqlite:///no/folder.db"}, FileNotFoundError, "folder"),
        ({"store": "sqlite:///notes.txt"}, ValueError, "not a database"),
        ({"store": "sqlite:///new.db?mode=ro"}, FileNotFoundError, "new.db'"),
        ({"store": "sqlite:///new.db?timeout=5"}, ValueError, "one option"),
        ({"store": "sqlite:///file:new.db?mode=ro&uri=true"}, ValueError, "one option"),
        ({"index": "ivf"}, ValueError, "'hnsw'"),
        ({"ef_search": 0}, ValueError, "ef_search"),
    ],
)
def test_a_store_that_cannot_be_opened_is_named(tmp_path, monkeypatch, options, error, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes.txt").write_text(text := "These are somebody's notes." * 9)
    with pytest.raises(error, match=message):
        Gallery(None, **options)
    assert [path.read_text() for path in tmp_path.iterdir()] == [text]


@pytest.mark.parametrize("form", [dict, pd.DataFrame, pl.DataFrame])
def test_metadata_may_be_columns(form):
    gallery = Gallery(None).enroll(
        [[0], [1]], "a", form({"site": ["x", None], "n": [2**60 + 1, 3]})
    )
    records = gallery.search([[0]], return_metadata=True)[2]
    assert records.tolist() == [[{"site": "x", "n": 2**60 + 1}, {"site": None, "n": 3}]]
