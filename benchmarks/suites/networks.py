"""The networks' accuracy in a fixed time, and the cost of the triplet loss."""

from typing import Any

import numpy as np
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
        scores = [_score(contestant, job, **options) for contestant in ("ours", "peer")]
        rows.append([name, options["max_time"], *scores])
        print(*rows[-1], flush=True)
    return table(["Job, in percent", "Seconds", "metriclearn", "pytorch-metric-learning"], rows)


def losses(data: DataSets) -> str:
    job = jobs.omniglot(data)
    scores = [_score("ours", job, loss=loss, max_time=60, threads=1) for loss in LOSSES]
    return table([f"`{loss}`" for loss in LOSSES], [scores])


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
