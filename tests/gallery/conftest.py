import itertools

import pytest

from tests.postgres import running_server

NUMBERS = itertools.count()


@pytest.fixture(scope="session")
def server():
    with running_server() as url:
        yield url


@pytest.fixture(params=["memory", "sqlite", "postgresql"])
def new_url(request, tmp_path):
    """A function that names a new store on each call."""
    if request.param == "postgresql":
        url = request.getfixturevalue("server")
        return lambda: f"{url}&gallery=g{next(NUMBERS)}"
    if request.param == "sqlite":
        return lambda: f"sqlite:///{tmp_path}/{next(NUMBERS)} ?#%.db"
    return lambda: None
