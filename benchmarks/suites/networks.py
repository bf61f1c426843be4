"""The networks' accuracy in a fixed time, their memory, and the cost of the triplet loss."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from sklearn.neighbors import KNeighborsClassifier
from sklearn.preprocessing import normalize

from benchmarks import jobs
from benchmarks.data import DataSets
from benchmarks.report import megabytes, rounded, slowdown, table
from benchmarks.runner import run

JOBS: dict[str, tuple[Any, dict[str, Any]]] = {
    "Omniglot, 20-way one-shot": (jobs.omniglot, {"max_time": 300}),
    "Yale B, AUC on unseen people": (jobs.yale_b, {"max_time": 45}),
    "LFW crops, pairs of unseen people": (jobs.lfw, {"max_time": 300}),
    "Banking77 from strings": (jobs.banking77, {"max_time": 45}),
    "Banking77, 10-shot, frozen MiniLM": (
        jobs.banking77_ten_shot,
        {"max_time": 30, "pretrained": jobs.MINI_LM},
    ),
    "The same, with `early_stopping=False`": (
        jobs.banking77_ten_shot,
        {"max_time": 30, "pretrained": jobs.MINI_LM, "early_stopping": False},
    ),
    "splice": (jobs.splice, {"max_time": 30, "network": "sequence"}),
    "CUFS, sketch to photo, rank-1": (jobs.cufs, {"max_time": 60}),
}
LOSSES = ("multi_similarity", "supcon", "triplet", "contrastive", "cosine", "logistic", "chi2")


def _score(contestant: str, job: jobs.Job, **options: Any) -> str:
    embeddings = run(f"networks.{contestant}", job.problem, repeat=False, **options)["embeddings"]
    return f"{job.score(*embeddings):.1f}"


def networks(data: DataSets) -> str:
    rows = []
    for name, (make_job, options) in JOBS.items():
        job = make_job(data)
        shared = {key: value for key, value in options.items() if key != "early_stopping"}
        scores = [_score("ours", job, **options), _score("peer", job, **shared)]
        rows.append([name, options["max_time"], *scores])
        print(*rows[-1], flush=True)
    return table(["Job, in percent", "Seconds", "metriclearn", "pytorch-metric-learning"], rows)


def losses(data: DataSets) -> str:
    job = jobs.omniglot(data)
    scores = [_score("ours", job, loss=loss, max_time=60, threads=1) for loss in LOSSES]
    return table([f"`{loss}`" for loss in LOSSES], [scores])


HEADS: dict[str, dict[str, Any]] = {
    "Defaults": {},
    "`n_components=None`": {"n_components": None},
    "`early_stopping=False`": {"early_stopping": False},
}


def _gallery_accuracies(gallery: Any, y: Any, queries: Any, truth: Any, is_new: Any) -> list[float]:
    """Score the trained and the new classes among all, and then the new ones among themselves."""
    found = []
    for n_neighbors in (1, 3):
        right = KNeighborsClassifier(n_neighbors).fit(gallery, y).predict(queries) == truth
        found += [right[~is_new[truth]].mean(), right[is_new[truth]].mean()]
    alone = KNeighborsClassifier(1).fit(gallery[is_new[y]], y[is_new[y]])
    return [*found, alone.score(queries[is_new[truth]], truth[is_new[truth]])]


def new_classes(data: DataSets) -> str:
    """A head trains on ten texts of 60 intents, and a gallery then holds ten of all 77."""
    from torch import nn

    from metriclearn import Pretrained, Siamese

    arrays = data.arrays("banking77")
    y, held = arrays["y"], arrays["is_test"]
    # A frozen module on the model's outputs trains as the frozen model does, and embeds them once.
    features = Pretrained(jobs.MINI_LM).transform(arrays["X"])
    scores: dict[str, list[list[float]]] = {name: [] for name in ("No training", *HEADS)}
    for seed in range(5):
        generator = np.random.default_rng(seed)
        members = (np.flatnonzero(~held & (y == label)) for label in range(77))
        shots = np.concatenate([generator.choice(rows, 10, replace=False) for rows in members])
        is_new = generator.permutation(77) < 17
        trained = shots[~is_new[y[shots]]]
        for name, own in scores.items():
            gallery, queries = features[shots], features[held]
            if name in HEADS:
                model = Siamese(nn.Identity(), random_state=seed, **HEADS[name])
                model.fit(features[trained], y[trained])
                gallery, queries = model.transform(gallery), model.transform(queries)
            own.append(_gallery_accuracies(gallery, y[shots], queries, y[held], is_new))
    raw = 100 * np.array(scores.pop("No training"))
    rows = [["No training", *(f"{mean:.1f}" for mean in raw.mean(axis=0))]]
    for name, own in scores.items():
        found = 100 * np.array(own)
        errors = (found - raw).std(axis=0, ddof=1) / 5**0.5
        rows.append([name, *map("{:.1f} ± {:.1f}".format, found.mean(axis=0), errors)])
    columns = [f"{kind}, {k}-NN" for k in (1, 3) for kind in ("Trained", "New")]
    return table(["Head", *columns, "New alone, 1-NN"], rows)


def image_folder(data: DataSets) -> str:
    """One epoch on a growing folder of random 32 × 32 colour images, 50 to a class."""
    generator, rows, n_written = np.random.default_rng(0), [], 0
    with tempfile.TemporaryDirectory() as folder:
        for n_images in (5_000, 12_500, 50_000):
            for number in range(n_written, n_images):
                (own := Path(folder, str(number // 50))).mkdir(exist_ok=True)
                pixels = generator.integers(256, size=(32, 32, 3), dtype=np.uint8)
                Image.fromarray(pixels).save(own / f"{number}.jpg")
            n_written = n_images
            result = run("networks.on_folder", {"folder": folder}, repeat=False)
            decoded = f"{n_images * 32 * 32 * 3 * 4 / 1e6:,.0f}"
            rows.append([f"{n_images:,}", decoded, megabytes(result)])
    return table(["Images", "MB if all were decoded", "Peak MB of the process"], rows)


def triplet_step(data: DataSets) -> str:
    def batch(n_rows: int) -> dict[str, Any]:
        X = normalize(np.random.default_rng(0).normal(size=(n_rows, 128))).astype(np.float32)
        return {"X": X, "y": np.arange(n_rows) // 4}

    rows = []
    for n_rows in (256, 1024):
        ours, peer = (
            run("networks.triplet_step", batch(n_rows), warm_up=batch(16), library=library)
            for library in ("ours", "peer")
        )
        for library, result in (("metriclearn", ours), ("pytorch-metric-learning", peer)):
            cost = rounded(1e3 * result.seconds), slowdown(result, ours), megabytes(result, "added")
            rows.append([f"{n_rows:,}", library, *cost, f"{result['loss']:.5f}"])
    return table(["Batch", "Library", "Milliseconds", "Ratio", "MB added", "Loss"], rows)
