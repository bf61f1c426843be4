"""The learners from pairs, given very few, beside scaled Euclidean distance."""

import numpy as np
from sklearn.cluster import KMeans
from sklearn.metrics import adjusted_rand_score
from sklearn.preprocessing import scale

import metriclearn
from benchmarks.data import DataSets
from benchmarks.report import table
from metriclearn.constraints import pairs_from_labels

FROM_PAIRS = ["MMC", "ITML", "LSML", "SDML", "RCA"]
CLUSTERING_SETS = ["iris", "wine", "breast_cancer", "digits", "pendigits", "segment"]
N_SEEDS = 10


def seeded(name: str):
    learner = getattr(metriclearn, name)()
    return learner.set_params(random_state=0) if "random_state" in learner.get_params() else learner


def marked(scores: np.ndarray, baseline: np.ndarray, error: float) -> str:
    """Write a mean score, in bold if it is over two standard errors below the baseline."""
    text = f"{np.mean(scores):.2f}"
    return f"**{text}**" if np.mean(baseline) - np.mean(scores) > 2 * error else text


def few_pairs(data: DataSets) -> str:
    rows = []
    for name in CLUSTERING_SETS:
        X, y = data.table(name) if name == "segment" else map(data.arrays(name).get, "Xy")
        X, y = np.asarray(X, float)[:2500], np.asarray(y)[:2500]

        def agreement(points: np.ndarray, seed: int, y: np.ndarray = y) -> float:
            k_means = KMeans(len(set(y)), n_init=3, random_state=seed)
            return adjusted_rand_score(y, k_means.fit_predict(points))

        raw, scaled = (np.array([agreement(Z, s) for s in range(N_SEEDS)]) for Z in (X, scale(X)))
        for n_pairs in (15, 40, 100):
            row = [name, n_pairs, f"{raw.mean():.2f}", f"{scaled.mean():.2f}"]
            for kind in FROM_PAIRS:
                drawn = (pairs_from_labels(y, n_pairs, random_state=s) for s in range(N_SEEDS))
                mapped = (seeded(kind).fit_pairs(X, *pairs).transform(X) for pairs in drawn)
                scores = np.array([agreement(Z, seed) for seed, Z in enumerate(mapped)])
                error = np.std(scores - scaled, ddof=1) / np.sqrt(N_SEEDS)
                row.append(marked(scores, scaled, error))
            rows.append(row)
    return table(["Set", "Pairs", "Raw", "Scaled", *(f"`{kind}`" for kind in FROM_PAIRS)], rows)
