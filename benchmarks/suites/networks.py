"""The networks' accuracy in a fixed time, with few examples, on formulae and with further tasks."""

import time
from typing import Any

import numpy as np
from sklearn.base import clone
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import r2_score
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import Pipeline, make_pipeline

import metriclearn
from benchmarks import jobs
from benchmarks.data import DataSets
from benchmarks.report import table
from benchmarks.runner import run

JOBS: dict[str, tuple[Any, dict[str, Any]]] = {
    "Omniglot, 20-way one-shot": (jobs.omniglot, {"max_time": 60}),
    "Yale B, AUC on unseen people": (jobs.yale_b, {"max_time": 15}),
    "LFW crops, pairs of unseen people": (jobs.lfw, {"max_time": 45}),
    "Banking77 from strings": (jobs.banking77, {"max_time": 10}),
    "splice": (jobs.splice, {"max_time": 5, "network": "sequence"}),
    "CUFS, sketch to photo, rank-1": (jobs.cufs, {"max_time": 15}),
}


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


def _with_later_classes(model: Any, X: np.ndarray, y: np.ndarray, is_first: np.ndarray) -> Any:
    """Train on the first classes and add the others. A model that cannot add any trains on all."""
    if not isinstance(model := clone(model), Pipeline | metriclearn.PrototypeClassifier):
        return model.fit(X, y)
    model.fit(X[is_first], y[is_first])
    if isinstance(model, Pipeline):
        model[-1].fit(model[0].transform(X), y)
    elif not is_first.all():
        model.partial_fit(X[~is_first], y[~is_first])
    return model


def few_examples(data: DataSets) -> str:
    from torch import nn

    arrays, encoder = data.arrays("banking77"), metriclearn.Pretrained(jobs.MINI_LM)
    texts, labels, held = arrays["X"], arrays["y"], arrays["is_test"]
    queries, truth = encoder.transform(texts[held]), labels[held]
    # This is the head that Siamese(encoder) trains, on features that are computed only once.
    head, prototypes = (
        metriclearn.Siamese(nn.Identity(), random_state=0),
        metriclearn.PrototypeClassifier,
    )
    models = {
        "Logistic regression, C = 100, refitted": LogisticRegression(C=100),
        "3-NN": KNeighborsClassifier(3),
        "The default head, and 3-NN": make_pipeline(head, KNeighborsClassifier(3)),
        "`PrototypeClassifier`": prototypes(),
        "`PrototypeClassifier` around the default head": prototypes(head),
        "The same, with `early_stopping=False`": prototypes(
            clone(head).set_params(early_stopping=False)
        ),
    }
    scores = np.zeros((len(models), 3, 4))
    for draw in range(3):
        generator = np.random.default_rng(draw)
        members = (np.flatnonzero(~held & (labels == label)) for label in range(77))
        shots = np.concatenate([generator.choice(rows, 10, replace=False) for rows in members])
        X, y, ranks = encoder.transform(texts[shots]), labels[shots], generator.permutation(77)
        for found, model in zip(scores[:, draw], models.values(), strict=True):
            for column, n_first in enumerate((77, 60, 10), start=1):
                fitted = _with_later_classes(model, X, y, ranks[y] < n_first)
                asked = ranks[truth] >= n_first % 77
                found[column] = fitted.score(queries[asked], truth[asked])
                if n_first == 77:
                    found[0] = fitted.predict_proba(queries).max(axis=1).mean()
    means = 100 * scores.mean(axis=1)[:, [1, 0, 2, 3]]
    header = ["Percent", "All 77", "Their confidence", "17 added to 60", "67 added to 10"]
    rows = zip(models, means, strict=True)
    return table(header, [[name, *(f"{score:.1f}" for score in row)] for name, row in rows])


def formulae(data: DataSets) -> str:
    job, rows = jobs.boolean_expressions(), []
    models = {
        "TF-IDF of 1 to 3 characters": TfidfVectorizer(analyzer="char", ngram_range=(1, 3)),
        '`Siamese("sequence")`, 10 epochs': metriclearn.Siamese(
            "sequence", max_epochs=10, random_state=0
        ),
        '`Siamese("tree")`': metriclearn.Siamese("tree", random_state=0),
    }
    for name, model in models.items():
        started = time.process_time()
        model.fit(job.problem["X"], job.problem["y"])
        seconds = time.process_time() - started
        score = job.score(*map(model.transform, job.problem["asked"]))
        rows.append([name, f"{score:.1f}", f"{seconds:.0f}"])
    return table(["Model", "Precision at 1, in percent", "CPU seconds"], rows)


def auxiliary_targets(data: DataSets) -> str:
    omniglot, yale_b, rows = data.arrays("omniglot"), data.arrays("yaleb_faces"), []
    for title, job, n_epochs, arrays, fitted, names in (
        ("Omniglot", jobs.omniglot(data), 5, omniglot, ~omniglot["is_test"], ["alphabet"]),
        ("Yale B", jobs.yale_b(data), 30, yale_b, yale_b["y"] < 28, ["azimuth", "elevation"]),
    ):
        # Every fifth row is a gap in the targets, and tests their prediction.
        X, is_gap = job.problem["X"], np.arange(fitted.sum()) % 5 == 0
        targets = {name: np.where(is_gap, np.nan, arrays[name][fitted]) for name in names}
        model, scores = metriclearn.Siamese(max_epochs=n_epochs, random_state=0), []
        for auxiliary in (None, targets):
            model.fit(X, job.problem["y"], auxiliary=auxiliary)
            scores.append(f"{job.score(*map(model.transform, job.problem['asked'])):.1f}")
        answers = []
        for name, found in model.predict_auxiliary(X[is_gap]).items():
            truth = arrays[name][fitted][is_gap]
            if model.auxiliary_kinds_[name] == "number":
                answers.append(f"{name}: R² {r2_score(truth, found):.2f}")
            else:
                answers.append(f"{name}: {np.mean(truth == found):.0%} right")
        rows.append([title, n_epochs, *scores, ", ".join(answers)])
    return table(["Job, in percent", "Epochs", "Plain", "With targets", "In the gaps"], rows)
