"""Thresholds on people whom the model has not seen."""

import warnings

import numpy as np
from scipy.stats import sem
from sklearn.decomposition import PCA
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import Normalizer

from benchmarks.data import DataSets
from benchmarks.report import table
from metriclearn import RCA, Gallery, PairClassifier
from metriclearn.constraints import pairs_from_labels

RATES = (0.01, 0.15)
N_DRAWS = 100


def _one_draw(embeddings: np.ndarray, y: np.ndarray, rate: float, seed: int) -> list[float]:
    """A third of the people are enrolled by one image, a third calibrate and a third intrude."""
    generator = np.random.default_rng(seed)
    members, volunteers, strangers = (
        np.isin(y, third) for third in np.array_split(generator.permutation(np.unique(y)), 3)
    )
    shuffled = generator.permutation(np.flatnonzero(members))
    enrolled = shuffled[np.unique(y[shuffled], return_index=True)[1]]
    gallery, results = Gallery(None).enroll(embeddings[enrolled], y[enrolled]), []
    for known in (volunteers, members):
        try:
            gallery.calibrate(embeddings[known], y[known], rate)
        except ValueError:  # too few people
            results.append(np.nan)
            continue
        found = gallery.identify(embeddings[strangers])
        results.append(np.mean([name is not None for name in found]))

    def pairs_among(rows: np.ndarray) -> tuple[np.ndarray, ...]:
        pairs, same = pairs_from_labels(y[rows], 1000, random_state=seed)
        return embeddings[rows][pairs], same, y[rows][pairs]

    new, new_same, _ = pairs_among(strangers)
    verifier = PairClassifier(None, threshold="false_accept", false_accept_rate=rate)
    verifier.fit(*pairs_among(members | volunteers))
    return [*results, verifier.predict(new[~new_same]).mean()]


def false_accepts(data: DataSets) -> str:
    warnings.filterwarnings("ignore", "A false-accept rate")  # two sets have few people
    rows = []
    for name in ("orl_faces", "yaleb_faces", "lfw_crop"):
        arrays = data.arrays(name)
        X, y = arrays["X"].astype(np.float32), arrays["y"]
        is_seen = y % 2 == 0
        if name == "lfw_crop":
            is_seen = (y % 4 > 0) | (np.bincount(y)[y] > 20)
        model = make_pipeline(PCA(100, random_state=0), RCA(), Normalizer())
        embeddings = model.fit(X[is_seen], y[is_seen]).transform(X[~is_seen])
        for rate in RATES:
            draws = np.array([_one_draw(embeddings, y[~is_seen], rate, n) for n in range(N_DRAWS)])
            shares = [
                "refused" if np.isnan(mean) else f"{100 * mean:.2f} ± {100 * error:.2f}"
                for mean, error in zip(draws.mean(axis=0), sem(draws), strict=True)
            ]
            rows.append([name, -(-len(set(y[~is_seen])) // 3), f"{100 * rate:g}", *shares])
    kinds = ["Gallery, by volunteers", "Gallery, by members", "PairClassifier"]
    return table(["Set", "Enrolled", "Asked, %", *kinds], rows)
