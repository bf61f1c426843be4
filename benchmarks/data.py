"""The data sets, from a folder of .npz files or else from OpenML, and their splits."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn import datasets
from sklearn.decomposition import PCA
from sklearn.feature_extraction.text import TfidfTransformer, TfidfVectorizer
from sklearn.model_selection import StratifiedShuffleSplit, train_test_split
from sklearn.preprocessing import normalize

ACCURACY_SETS = [
    *("iris", "wine", "breast_cancer", "digits", "balance", "pendigits", "letter"),
    *("orl_faces", "yaleb_faces", "isolet", "mnist", "usps"),
]
# OpenML's number for the set, and how many of its last rows are the customary test part.
ON_OPENML = {
    "balance": (11, 0),
    "isolet": (300, 1559),
    "letter": (6, 4000),
    "mnist": (554, 10_000),
    "pendigits": (32, 3498),
    "usps": (41082, 2007),
}
COMPONENTS_FOR_SPEED = {"isolet": 172, "mnist": 164}


class Split(NamedTuple):
    X: np.ndarray
    X_test: np.ndarray
    y: np.ndarray
    y_test: np.ndarray

    @property
    def training(self) -> dict[str, Any]:
        return {"X": self.X, "y": self.y}


class DataSets:
    def __init__(self, folder: Path | None) -> None:
        self._folder = folder

    def has(self, name: str) -> bool:
        return bool(self._folder) or name in ON_OPENML or hasattr(datasets, f"load_{name}")

    def arrays(self, name: str) -> dict[str, np.ndarray]:
        if hasattr(datasets, f"load_{name}"):
            X, y = getattr(datasets, f"load_{name}")(return_X_y=True)
            return {"X": X, "y": y}
        if self._folder:
            return dict(np.load(self._folder / f"{name}.npz"))
        if name not in ON_OPENML:
            raise SystemExit(f"{name} is not on OpenML. Pass a folder with {name}.npz as --data.")
        number, n_test = ON_OPENML[name]
        X, labels = datasets.fetch_openml(data_id=number, return_X_y=True, as_frame=False)
        is_test = np.arange(len(X)) >= len(X) - n_test
        return {"X": X, "y": np.unique(labels, return_inverse=True)[1], "is_test": is_test}

    def table(self, name: str, kind: str = "tables") -> tuple[pd.DataFrame, pd.Series]:
        """Read the features and the last column of ``kind/name.csv.gz`` in the folder."""
        if not self._folder:
            raise SystemExit(f"Pass a folder with {kind}/{name}.csv.gz as --data.")
        frame = pd.read_csv(self._folder / kind / f"{name}.csv.gz")
        return frame.iloc[:, :-1], frame.iloc[:, -1]

    def matching(self, name: str) -> tuple[list[pd.DataFrame], np.ndarray]:
        """Read the one or two tables in ``matching/name``, and the positions of their matches."""
        if not self._folder:
            raise SystemExit(f"Pass a folder with matching/{name} as --data.")
        folder = self._folder / "matching" / name
        tables = list(map(pd.read_csv, sorted(folder.glob("*.csv.gz"))))
        return tables, pd.read_csv(folder / "matches.csv").to_numpy()

    def full_size(self, name: str) -> Split:
        """A problem whose target neighbours have no ties, so that its optimum is one number."""
        arrays = self.arrays(name)
        X, y = arrays["X"].astype(float), arrays["y"].astype(int)
        if name in COMPONENTS_FOR_SPEED:
            X, held = X / abs(X).max(), arrays["is_test"]
            reduce = PCA(COMPONENTS_FOR_SPEED[name], svd_solver="covariance_eigh").fit(X[~held])
            return Split(reduce.transform(X[~held]), reduce.transform(X[held]), y[~held], y[held])
        jitter = 1e-4 * X.std(axis=0) * np.random.RandomState(0).randn(*X.shape)
        return Split(*train_test_split(X + jitter, y, test_size=0.3, stratify=y, random_state=0))

    def full_width(self, name: str) -> Split:
        """At most 10,000 training rows with all their features. Texts become sparse TF-IDF rows."""
        arrays = self.arrays(name)
        X, y, held = arrays["X"], arrays["y"].astype(int), arrays["is_test"]
        if X.dtype.kind == "U":
            words = TfidfVectorizer(ngram_range=(1, 2), min_df=2, sublinear_tf=True)
            return Split(words.fit_transform(X[~held]), words.transform(X[held]), y[~held], y[held])
        X = X / float(abs(X).max())
        return Split(X[~held][:10_000], X[held], y[~held][:10_000], y[held])

    def small_splits(self, name: str) -> list[tuple[Split, np.ndarray]]:
        """Return 70/30 splits of at most 2,500 rows and 100 components, with their test rows."""
        arrays = self.arrays(name)
        n_rows = len(arrays["y"])
        rows = np.random.RandomState(0).permutation(n_rows)[:2500] if n_rows > 2500 else slice(None)
        X, y = arrays["X"][rows].astype(float), arrays["y"][rows].astype(int)
        splitter = StratifiedShuffleSplit(2 if n_rows >= 1000 else 5, test_size=0.3, random_state=0)
        splits = []
        for fitted, held in splitter.split(X, y):
            parts = [X[fitted], X[held]]
            if X.shape[1] > 100:
                parts = list(map(PCA(100, random_state=0).fit(parts[0]).transform, parts))
            splits.append((Split(*parts, y[fitted], y[held]), held))
        return splits


def with_pairs(X: np.ndarray, y: np.ndarray, n_each: int) -> dict[str, Any]:
    """A problem of ``n_each`` random similar pairs and as many dissimilar ones."""
    drawn = np.random.RandomState(0).randint(len(y), size=(2, 200 * n_each)).T
    drawn = drawn[drawn[:, 0] != drawn[:, 1]]
    alike = np.equal(*y[drawn.T])
    pairs = np.vstack([drawn[alike][:n_each], drawn[~alike][:n_each]])
    return {"X": X, "pairs": pairs, "same": np.equal(*y[pairs.T])}


def gaussian_classes(n_rows: int, n_features: int, apart: float) -> dict[str, Any]:
    """Ten classes of unit noise, whose means have the deviation ``apart``."""
    generator, y = np.random.default_rng(0), np.arange(n_rows) % 10
    means = apart * generator.normal(size=(10, n_features))
    return {"X": means[y] + generator.normal(size=(n_rows, n_features)), "y": y}


def embeddings(n_rows: int, n_features: int) -> dict[str, Any]:
    """Unit rows in 50 classes, whose variance falls as 1 / k along the k-th of some random axes."""
    generator, y = np.random.default_rng(0), np.arange(n_rows) % 50
    axes = np.linalg.qr(generator.normal(size=(n_features, n_features)))[0]
    axes /= np.sqrt(np.arange(1, n_features + 1))[:, None]
    means = 0.25 * generator.normal(size=(50, n_features))
    return {"X": normalize((means[y] + generator.normal(size=(n_rows, n_features))) @ axes), "y": y}


def sparse_topics(n_rows: int, n_features: int) -> dict[str, Any]:
    """TF-IDF rows of 50 words by Zipf's law. A fifth of them follow their class's own ranking."""
    generator, y = np.random.default_rng(0), np.arange(n_rows) % 20
    rankings = np.array([generator.permutation(n_features) for _ in range(20)])
    ranks = ((n_features / 10) ** generator.random((n_rows, 50)) * 10).astype(int) - 10
    words = np.where(generator.random(ranks.shape) < 0.2, rankings[y[:, None], ranks], ranks)
    entries = np.ones(words.size), (np.repeat(np.arange(n_rows), 50), words.ravel())
    counts = sparse.csr_array(entries, (n_rows, n_features))
    return {"X": TfidfTransformer().fit_transform(counts), "y": y}


# Fitted first and untimed, to load the compiled kernels.
WARM_UP = gaussian_classes(300, 8, 1)
