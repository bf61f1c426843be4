"""Thresholds on people whom the model has not seen, and a very large gallery."""

import warnings

import numpy as np
from sklearn.decomposition import PCA
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from benchmarks.data import DataSets
from benchmarks.jobs import images
from benchmarks.report import megabytes, rounded, table
from benchmarks.runner import run
from metriclearn import LMNN, Gallery, PairClassifier, Siamese, metrics
from metriclearn.constraints import pairs_from_labels

RATES = (0.01, 0.1)


def _one_draw(embeddings: np.ndarray, y: np.ndarray, seed: int) -> list[float]:
    """A third of the people are enrolled by one image, a third calibrate and a third intrude."""
    generator = np.random.default_rng(seed)
    members, helpers, strangers = (
        np.isin(y, third) for third in np.array_split(generator.permutation(np.unique(y)), 3)
    )
    shuffled = generator.permutation(np.flatnonzero(members))
    enrolled = shuffled[np.unique(y[shuffled], return_index=True)[1]]
    probes = np.setdiff1d(shuffled, enrolled)
    gallery = Gallery(None).enroll(embeddings[enrolled], y[enrolled])
    results = [np.mean(gallery.identify(embeddings[probes]) == y[probes])]
    for rate in RATES:
        gallery.calibrate(embeddings[helpers], y[helpers], rate)
        results.append(
            np.mean([name is not None for name in gallery.identify(embeddings[strangers])])
        )

    def pairs_among(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        pairs, same = pairs_from_labels(y[rows], 3000, random_state=seed)
        return embeddings[rows][pairs], same

    (known, same), (new, new_same) = pairs_among(members | helpers), pairs_among(strangers)
    for rate in RATES:
        verifier = PairClassifier(
            FrozenEstimator(FunctionTransformer()), threshold="false_accept", false_accept_rate=rate
        )
        results.append(verifier.fit(known, same).predict(new[~new_same]).mean())
    return results


def false_accepts(data: DataSets) -> str:
    warnings.filterwarnings("ignore", "A false-accept rate")  # ORL is too small, as the docs say
    rows = []
    for name in ("orl_faces", "yaleb_faces", "lfw_crop"):
        arrays = data.arrays(name)
        X, y = images(arrays), arrays["y"]
        is_seen = y % 2 == 0
        if name == "lfw_crop":
            is_seen = (y % 4 > 0) | (np.bincount(y)[y] > 20)
        if name == "orl_faces":
            X = X.reshape(len(X), -1)
            model = make_pipeline(PCA(100, random_state=0), LMNN())
        else:
            model = Siamese(max_time=60, random_state=0)
        embeddings = model.fit(X[is_seen], y[is_seen]).transform(X[~is_seen])
        results = np.mean([_one_draw(embeddings, y[~is_seen], seed) for seed in range(30)], axis=0)
        enrolled = -(-len(set(y[~is_seen])) // 3)
        rows.append([name, enrolled, *(f"{share:.1%}" for share in results)])
    asked = [f"{kind}, {rate:.0%} asked" for kind in ("Gallery", "Pairs") for rate in RATES]
    return table(["Set", "Enrolled", "Rank-1", *asked], rows)


def large_gallery(data: DataSets) -> str:
    results = {
        library: run("galleries.million", {"size": 10**6}, repeat=False, library=library)
        for library in ("metriclearn", "faiss")
    }
    rows = []
    for library, result in results.items():
        times = (rounded(1e3 * result[key]) for key in ("single", "batch", "early", "late"))
        agreement = np.mean(result["nearest"] == results["faiss"]["nearest"])
        rows.append([library, *times, megabytes(result, "added"), f"{agreement:.1%}"])
    times_of = ["One query, ms", "1,000 queries", "Enrol one, at 1,000", "at a million"]
    return table(["Library", *times_of, "Peak MB added", "Same matches"], rows)


def retrieval_scores(data: DataSets) -> str:
    from pytorch_metric_learning.utils.accuracy_calculator import AccuracyCalculator

    split = data.full_size("digits")
    names = "precision_at_1", "r_precision", "mean_average_precision_at_r"
    theirs = AccuracyCalculator(names).get_accuracy(split.X, split.y)
    scores = metrics.precision_at_1, metrics.r_precision, metrics.map_at_r
    rows = [
        [f"`{score.__name__}`", f"{score(split.X, split.y):.6f}", f"{theirs[name]:.6f}"]
        for score, name in zip(scores, names, strict=True)
    ]
    return table(["Score", "metriclearn", "pytorch-metric-learning"], rows)
