"""The networks' accuracy in a fixed time."""

from typing import Any

from benchmarks import jobs
from benchmarks.data import DataSets
from benchmarks.report import table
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
