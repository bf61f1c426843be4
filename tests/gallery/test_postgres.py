"""Roles, schemas, passwords and limits, on a private server."""

import pickle
import traceback

import numpy as np
import psycopg
import pytest

from metriclearn import Gallery


def run(url, *statements):
    with psycopg.connect(url, autocommit=True) as connection:
        for statement in statements:
            connection.execute(statement)


@pytest.mark.parametrize("index", ["flat", "hnsw"])
def test_a_role_needs_only_grants_and_pgvector_may_be_in_any_schema(server, index):
    run(server, f"CREATE DATABASE {index}", *(f"CREATE ROLE {index}_{r} LOGIN" for r in "rw"))
    url, tables = f"{server}&dbname={index}", "ALL TABLES IN SCHEMA public"
    run(url, 'CREATE SCHEMA "My %s?"', 'CREATE EXTENSION vector SCHEMA "My %s?"')
    Gallery(None, store=url)
    run(
        url,
        'GRANT USAGE ON SCHEMA "My %s?" TO PUBLIC',
        f"GRANT SELECT ON {tables} TO PUBLIC",
        f"GRANT INSERT, UPDATE, DELETE ON {tables} TO {index}_w",
    )
    writer = Gallery(None, store=f"{url}&user={index}_w", index=index)
    writer.enroll([[0]], "a").remove("a").enroll(np.eye(2), ["a", "b"])
    reader = Gallery(None, store=f"{url}&user={index}_r", index=index)
    assert (reader.search([[0, 1]], 1)[0], reader.ef_search_) == ("b", None)
    Gallery(None, store=url, index=index)  # the owner builds the graph
    writer.enroll([[2, 2]], "c").calibrate([[9, 9]], false_accept_rate=0.5)
    assert reader.identify([[2, 2]]) == "c"
    assert reader.ef_search_ == (200 if index == "hnsw" else None)
    with pytest.raises(PermissionError, match="INSERT, UPDATE and DELETE"):
        reader.remove("a")


SPELLINGS = ["S3cret%pass", "S3cret%25pass", "S3cret?pass#", "S3cret:pass&gallery=pass"]


@pytest.mark.parametrize(
    ("login", "options"),
    [
        *((f"test:{password}@", "") for password in SPELLINGS),
        *((f"test:S3cret{odd}pass@", "") for odd in ("@", "/", "%00", "%ff", "/?")),
        ("test@", "&password=S3cret%pass"),
        ("test@", "&password=S3cret&pass"),
        ("test@", "&sslpassword=S3cret"),
    ],
)
def test_no_error_holds_a_password(tmp_path, login, options):
    url = f"postgresql://{login}/none?host={tmp_path}{options}"
    for call in (lambda: Gallery(None, store=url), lambda: Gallery(url)):
        with pytest.raises((ValueError, psycopg.OperationalError)) as refusal:
            call()
        told = "".join(traceback.format_exception(refusal.value))
        assert "S3cret" not in told
        assert "pass@" not in told


@pytest.mark.parametrize("password", SPELLINGS)
def test_no_pickle_or_repr_holds_a_password(server, password):
    url = server.replace("test@", f"test:{password}@") + "&gallery=secret&sslpassword=S3cret"
    gallery = Gallery(None, store=url).enroll([[0]], "a")
    assert gallery._store._connection.info.password == password.replace("%25", "%")
    assert b"S3cret" not in pickle.dumps(gallery) + repr(gallery).encode()
    assert pickle.loads(pickle.dumps(gallery)).identities == ["a"]


def test_it_connects_again_after_it_lost_the_server(server):
    gallery = Gallery(None, store=f"{server}&application_name=lost").enroll([[0]], "a")
    backends = "FROM pg_stat_activity WHERE application_name = 'lost'"
    run(server, f"SELECT pg_terminate_backend(pid, 5000) {backends}")
    with pytest.raises(psycopg.OperationalError):
        len(gallery)
    assert gallery.search([[0]])[0] == "a"


def test_pgvectors_limits_are_named(server):
    for index, width, message in (("hnsw", 2001, "2,000"), ("flat", 16_001, "16,000")):
        gallery = Gallery(None, store=f"{server}&gallery=wide", index=index)
        with pytest.raises(ValueError, match=message):
            gallery.enroll(np.zeros((1, width)), "a")
        assert len(gallery) == 0
    with pytest.raises(ValueError, match="gallery= takes"):
        Gallery(None, store=f"{server}&gallery=a;b")
