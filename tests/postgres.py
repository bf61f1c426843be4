"""A PostgreSQL server with pgvector, which lives in a temporary folder and listens on no port."""

import os
import shutil
import stat
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

PROGRAMS = Path(
    os.environ.get("METRICLEARN_POSTGRES") or Path(__file__).parent.parent / ".postgres", "bin"
).resolve()


@contextmanager
def running_server():
    """Start a server, and yield its URL."""
    if not (PROGRAMS / "pg_ctl").exists():
        # .ci/run sets the variable, so that these tests cannot be skipped there.
        missing = pytest.fail if os.environ.get("METRICLEARN_POSTGRES") else pytest.skip
        missing(f"{PROGRAMS} has no PostgreSQL. Run: make postgres")
    with tempfile.TemporaryDirectory() as folder:
        programs, as_user = PROGRAMS, {}
        if os.geteuid() == 0:
            as_user = {"user": "nobody"}  # PostgreSQL refuses root
            shutil.chown(folder, "nobody")
            if not all(parent.stat().st_mode & stat.S_IXOTH for parent in PROGRAMS.parents):
                programs = Path(folder, "bin")  # that user cannot enter the checkout
                for part in ("bin", "lib", "share"):
                    shutil.copytree(PROGRAMS.parent / part, Path(folder, part), symlinks=True)

        def run(program, *arguments):
            command = [programs / program, "-D", f"{folder}/data", *arguments]
            done = subprocess.run(command, cwd=folder, capture_output=True, text=True, **as_user)
            assert done.returncode == 0, done.stderr

        run("initdb", "--username=test", "--auth=trust", "--no-sync", "--no-locale", "-EUTF8")
        options = f"-c listen_addresses='' -c unix_socket_directories='{folder}' -c fsync=off"
        run("pg_ctl", "start", "--wait", "--log", f"{folder}/log", "--options", options)
        try:
            yield f"postgresql://test@/postgres?host={folder}"
        finally:
            run("pg_ctl", "stop", "--mode=immediate")
