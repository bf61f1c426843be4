"""These suites check that each linear learner's defaults do no worse than scaled Euclidean."""

import numpy as np
import pandas as pd
from sklearn.cluster import KMeans
from sklearn.metrics import adjusted_rand_score, roc_auc_score
from sklearn.model_selection import train_test_split
from sklearn.neighbors import KNeighborsClassifier
from sklearn.preprocessing import StandardScaler, scale

import metriclearn
from benchmarks.data import DataSets
from benchmarks.report import table
from metriclearn.constraints import pairs_from_labels

FROM_PAIRS = ["MMC", "ITML", "LSML", "SDML", "RCA"]
FROM_LABELS = ["LMNN", "NCA", "MLKR", "SCML", "LFDA", *FROM_PAIRS, "Covariance"]
# The tables that have classes and categorical columns.
TABLES = ["attrition", "chess", "churn", "credit", "hpc_jobs", "hypothyroid"]
CLUSTERING_SETS = ["iris", "wine", "breast_cancer", "digits", "pendigits", "segment"]
N_SEEDS = 10


def seeded(name: str):
    learner = getattr(metriclearn, name)()
    return learner.set_params(random_state=0) if "random_state" in learner.get_params() else learner


def marked(scores: np.ndarray, baseline: np.ndarray, error: float, digits: int) -> str:
    """Write a mean score, in bold if it is over two standard errors below the baseline."""
    text = f"{np.mean(scores):.{digits}f}"
    return f"**{text}**" if np.mean(baseline) - np.mean(scores) > 2 * error else text


def dummy_coded(data: DataSets) -> str:
    columns = {}
    for name in TABLES:
        frame, labels = data.table(name)
        X, y = pd.get_dummies(frame).astype(float), np.unique(labels, return_inverse=True)[1]
        X, X_test, y, y_test = train_test_split(X, y, test_size=0.3, stratify=y, random_state=0)
        X, X_test = (part.fillna(X.median()).fillna(0).to_numpy() for part in (X, X_test))
        standardised = 1 / StandardScaler().fit(X).scale_
        maps = {
            "numbers scaled": np.diag(np.where(np.isin(X, [0, 1]).all(axis=0), 1, standardised)),
            "all columns scaled": np.diag(standardised),
            **{f"`{kind}`": seeded(kind).fit(X, y).components_ for kind in FROM_LABELS},
        }
        # The first sample is the test part itself, and the others give the paired error.
        samples = np.random.default_rng(0).integers(len(y_test), size=(50, len(y_test)))
        samples[0], truth, aucs = np.arange(len(y_test)), np.eye(y.max() + 1)[y_test], {}
        for method, L in maps.items():
            votes = KNeighborsClassifier(15).fit(X @ L.T, y).predict_proba(X_test @ L.T)
            aucs[method] = np.array([roc_auc_score(truth[s], votes[s]) for s in samples])
        baseline = aucs["numbers scaled"]
        columns[name] = [
            marked(auc[0], baseline[0], np.std(auc - baseline, ddof=1), 3) for auc in aucs.values()
        ]
    return table(["Metric", *columns], zip(maps, *columns.values(), strict=True))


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
                row.append(marked(scores, scaled, error, 2))
            rows.append(row)
    return table(["Set", "Pairs", "Raw", "Scaled", *(f"`{kind}`" for kind in FROM_PAIRS)], rows)
