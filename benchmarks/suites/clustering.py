"""Clustering from 100 yes-or-no answers, beside k-means."""

import numpy as np
from scipy.stats import sem
from sklearn.cluster import KMeans
from sklearn.metrics import adjusted_rand_score
from sklearn.preprocessing import scale

from benchmarks.data import DataSets
from benchmarks.report import table
from metriclearn import ConstrainedKMeans

N_ANSWERS, N_SEEDS = 100, 8


def _sets(data: DataSets) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    wine, digits, pens = map(data.arrays, ("wine", "digits", "pendigits"))
    segment, kinds = data.table("segment")
    return {
        "wine": (scale(wine["X"]), wine["y"]),
        "digits": (digits["X"], digits["y"]),
        "pendigits": (pens["X"][:2000].astype(float), pens["y"][:2000]),
        "segment": (scale(segment), kinds.to_numpy()),
    }


def _scores(X: np.ndarray, y: np.ndarray, seed: int) -> list[float]:
    model = ConstrainedKMeans(len(set(y)), random_state=seed)

    def labels_from(pairs: np.ndarray) -> np.ndarray:
        same = y[pairs[:, 0]] == y[pairs[:, 1]]
        labels = model.fit_predict(X, pairs, same)
        if ((labels[pairs[:, 0]] == labels[pairs[:, 1]]) != same).any():
            raise RuntimeError("The clusters break an answer.")
        return labels

    def asking(batch_size: int) -> np.ndarray:
        labels = labels_from(pairs := np.empty((0, 2), int))
        while len(pairs) < N_ANSWERS:
            labels = labels_from(pairs := np.vstack([pairs, model.suggest_pairs(batch_size)]))
        return labels

    plain = KMeans(model.n_clusters, n_init=10, random_state=seed).fit_predict(X)
    drawn = np.random.default_rng(seed).integers(len(y), size=(N_ANSWERS, 2))
    found = plain, labels_from(drawn), asking(N_ANSWERS), asking(10)
    return [adjusted_rand_score(y, labels) for labels in found]


def clustering(data: DataSets) -> str:
    sets = _sets(data)
    scores = np.array([[_scores(*each, seed) for seed in range(N_SEEDS)] for each in sets.values()])
    rows = [
        [name, *map("{:.2f} ± {:.2f}".format, own.mean(axis=0), sem(own))]
        for name, own in zip([*sets, "**mean**"], [*scores, scores.mean(axis=0)], strict=True)
    ]
    return table(["Set", "k-means", "Random questions", "Suggested at once", "In tens"], rows)
