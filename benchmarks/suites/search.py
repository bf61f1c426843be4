"""Search from known matches: the adapter beside the raw embedding and TF-IDF."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils.extmath import safe_sparse_dot

from benchmarks.data import DataSets
from benchmarks.report import table
from metriclearn import RetrievalAdapter, metrics

SETS = ("abt_buy", "banking_topics", "cranfield", "nl2bash")


class Task(NamedTuple):
    """Pairs name rows of all the queries, of which training and test have none in common."""

    embeddings: tuple[np.ndarray, np.ndarray]
    texts: tuple[np.ndarray, np.ndarray]
    pairs: np.ndarray
    test_pairs: np.ndarray

    @classmethod
    def load(cls, data: DataSets, name: str) -> "Task":
        arrays = data.arrays(f"retrieval/{name}")
        pairs, is_test = arrays["pairs"], arrays["is_test"][arrays["pairs"][:, 0]]
        embeddings = arrays["queries"].astype(np.float32), arrays["documents"].astype(np.float32)
        texts = arrays["query_texts"], arrays["document_texts"]
        return cls(embeddings, texts, pairs[~is_test], pairs[is_test])

    def scores(self, search: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """Return each test query's nDCG@10, given a function from their rows to their results."""
        asked, places = np.unique(self.test_pairs[:, 0], return_inverse=True)
        pairs = np.column_stack([places, self.test_pairs[:, 1]])
        return 100 * metrics.ranking_scores(search(asked), pairs, average=False)["ndcg@10"]

    def unlearned(self, queries: Any, documents: Any) -> np.ndarray:
        def search(rows: np.ndarray) -> np.ndarray:
            products = safe_sparse_dot(queries[rows], documents.T, dense_output=True)
            return np.argsort(-products, kind="stable")[:, :10]

        return self.scores(search)

    def tfidf(self) -> np.ndarray:
        vectorizer = TfidfVectorizer(analyzer="char_wb", ngram_range=(3, 5), sublinear_tf=True)
        documents = vectorizer.fit_transform(self.texts[1])
        return self.unlearned(vectorizer.transform(self.texts[0]), documents)

    def learned(self, from_strings: bool = False) -> tuple[np.ndarray, float]:
        """Return the test scores of a default adapter, and the CPU seconds of its fit."""
        adapter, sides = RetrievalAdapter(), self.embeddings
        if from_strings:
            # The encoder looks up the stored embeddings, so that no model has to run.
            stored = dict(zip(np.concatenate(self.texts), np.vstack(sides), strict=True))
            encoder = FunctionTransformer(lambda texts: np.array([stored[t] for t in texts]))
            adapter, sides = RetrievalAdapter(encoder=encoder), self.texts
        started = time.process_time()
        adapter.fit(*sides, self.pairs)
        seconds = time.process_time() - started
        return self.scores(lambda rows: adapter.search(sides[0][rows])[0]), seconds

    def change_for_new_documents(self) -> float:
        """Return the gain of documents whose matches are all kept from the fit, in three draws."""
        gains = []
        for seed in range(3):
            is_new = np.random.default_rng(seed).random(len(self.embeddings[1])) < 0.3
            known, wanted = ~is_new[self.pairs[:, 1]], is_new[self.test_pairs[:, 1]]
            task = self._replace(pairs=self.pairs[known], test_pairs=self.test_pairs[wanted])
            gains.append(task.learned()[0].mean() - task.unlearned(*self.embeddings).mean())
        return float(np.mean(gains))


def search_accuracy(data: DataSets) -> str:
    rows = []
    for name in SETS:
        task = Task.load(data, name)
        raw, (embedded, seconds) = task.unlearned(*task.embeddings), task.learned()
        scores = raw, task.tfidf(), embedded, task.learned(from_strings=True)[0]
        rows.append([*(each.mean() for each in scores), task.change_for_new_documents(), seconds])
    figures = zip([*SETS, "**mean**"], [*rows, np.mean(rows, axis=0)], strict=True)
    header = ["Set", "Raw", "TF-IDF", "From embeddings", "From strings", "New documents", "CPU s"]
    return table(header, [[name, *(f"{value:.1f}" for value in row)] for name, row in figures])
