"""Record the galleries that a release writes, for later code to honour.

Once ``tests/released.py`` has recorded its models, and with the release on PYTHONPATH, run this
file as a module with ``tests/fixtures/galleries_<version>``.
"""

import gzip
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from metriclearn import RCA, Gallery, load, save
from tests.postgres import PROGRAMS, running_server
from tests.released import user_module

# A formula, because a release of NumPy may change what a seed gives.
X = np.sin(np.arange(1400 * 3, dtype=float) ** 2).reshape(-1, 3)


def filled(gallery, size):
    ids = [number if number % 2 else f"é{number}" for number in range(size)]
    gallery.enroll(X[:size], ids, {"site": np.arange(size) % 3}).remove([3, 5])
    return gallery.calibrate(X[1200:], false_accept_rate=0.2)


def answers(gallery):
    queries = np.vstack([X[:8], X[1200:1220]])
    ids, distances, metadata = gallery.search(queries, 2, where={"site": 1}, return_metadata=True)
    return {
        "header": [len(gallery), gallery.identities[:9], round(gallery.threshold, 9)],
        "search": [ids.tolist(), distances.round(9).tolist(), metadata[0].tolist()],
        "identify": gallery.identify(queries).tolist(),
        "verify": gallery.verify(queries[:8], 1).tolist(),
    }


def write(folder):
    folder.mkdir()
    save(model := RCA().fit(X[:60], np.arange(60) % 3), folder / "model.mlearn")
    with tempfile.TemporaryDirectory() as scratch, running_server() as server:
        for name, size in (("flat", 40), ("hnsw", 1100)):
            with Gallery(model, store=f"sqlite:///{scratch}/{name}", index=name) as gallery:
                (folder / f"{name}.json").write_text(json.dumps(answers(filled(gallery, size))))
            (folder / f"{name}.db.gz").write_bytes(gzip.compress(Path(scratch, name).read_bytes()))
        filled(Gallery(model, store=f"{server}&gallery=released", index="hnsw"), 40)
        dump = subprocess.check_output([PROGRAMS / "pg_dump", "--no-owner", server])
        (folder / "postgresql.sql.gz").write_bytes(gzip.compress(dump))
    save(filled(Gallery(model), 40), folder / "calibrated.mlearn")
    files = folder.with_name(folder.name.replace("galleries", "release")).glob("*.mlearn")
    models = {path.stem: load(path, network=user_module()) for path in sorted(files)}
    digests = {
        name: Gallery(model).fingerprint[:12]
        for name, model in models.items()
        if hasattr(model, "transform") and name != "unfitted"
    }
    (folder / "fingerprints.json").write_text(json.dumps(digests, indent=0) + "\n")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
