"""Search from known matches: accuracy from embeddings, strings and few pairs, time and memory."""

import tempfile
import time
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.preprocessing import normalize

from benchmarks.data import DataSets
from benchmarks.report import rounded, seconds, table
from benchmarks.runner import run
from metriclearn import RetrievalAdapter, metrics

SETS = ("abt_buy", "banking_topics", "cranfield", "nl2bash")
MODEL = "sentence-transformers/all-MiniLM-L6-v2"
N_DRAWS = 10


class Task(NamedTuple):
    """Pairs name rows of all the queries, of which training and test have none in common."""

    queries: Any
    documents: Any
    pairs: np.ndarray
    test_pairs: np.ndarray

    def test_scores(self, ranking: np.ndarray) -> np.ndarray:
        return 100 * metrics.ranking_scores(ranking, self.test_pairs, average=False)["ndcg@10"]

    def unlearned(self, queries: Any, documents: Any) -> np.ndarray:
        products = queries @ documents.T
        products = products.toarray() if hasattr(products, "toarray") else products
        return self.test_scores(np.argsort(-products, kind="stable")[:, :10])

    def learned(self, **options: Any) -> tuple[np.ndarray, RetrievalAdapter]:
        warnings.filterwarnings("ignore", "Learning gave no clear gain")
        adapter = RetrievalAdapter(**options).fit(self.queries, self.documents, self.pairs)
        asked = np.unique(self.test_pairs[:, 0])
        ranking = np.full((len(self.queries), 10), -1)
        ranking[asked] = adapter.search(self.queries[asked])[0]
        return self.test_scores(ranking), adapter


def load_task(data: DataSets, name: str, texts: bool = False) -> Task:
    arrays = data.arrays(f"retrieval/{name}")
    pairs, is_test = arrays["pairs"], arrays["is_test"][arrays["pairs"][:, 0]]
    if texts:
        sides = arrays["query_texts"], arrays["document_texts"]
    else:
        sides = arrays["queries"].astype(np.float32), arrays["documents"].astype(np.float32)
    return Task(*sides, pairs[~is_test], pairs[is_test])


def _with_means(names: list[str], rows: list[list[float]]) -> list[list[str]]:
    figures = zip([*names, "**mean**"], [*rows, np.mean(rows, axis=0)], strict=True)
    return [[name, *(f"{value:.1f}" for value in row)] for name, row in figures]


def search_accuracy(data: DataSets) -> str:
    rows, errors = [], []
    for name in SETS:
        task = load_task(data, name)
        raw = task.unlearned(task.queries, task.documents)
        variants = {"side": "query"}, {}, {"n_components": 96}
        scores = [task.learned(**options)[0] for options in variants]
        rows.append([raw.mean(), *(each.mean() for each in scores)])
        errors.append(np.std(scores[1] - raw) / np.sqrt(len(raw)))
    errors.append(np.linalg.norm(errors) / len(SETS))
    lines = [
        [*line, f"{e:.1f}"] for line, e in zip(_with_means([*SETS], rows), errors, strict=True)
    ]
    header = ["Set", "Raw", '`side="query"`', "Defaults", "`n_components=96`", "Standard error"]
    return table(header, lines)


def search_strings(data: DataSets) -> str:
    from metriclearn import Pretrained

    rows = []
    for name in SETS:
        task = load_task(data, name, texts=True)
        tfidf = TfidfVectorizer(analyzer="char_wb", ngram_range=(3, 5), sublinear_tf=True)
        documents = tfidf.fit_transform(task.documents)
        lexical = task.unlearned(tfidf.transform(task.queries), documents)
        embedded = load_task(data, name).learned()[0]
        scores, adapter = task.learned(encoder=Pretrained(MODEL))
        means = (f"{each.mean():.1f}" for each in (lexical, embedded, scores))
        rows.append([name, *means, adapter.lexical_weight_])
    return table(["Set", "TF-IDF", "From embeddings", "From strings", "`lexical_weight_`"], rows)


def _fifty(pairs: np.ndarray, seed: int) -> np.ndarray:
    """Draw the first pairs of the file, single pairs, or queries with all of their pairs."""
    generator = np.random.default_rng(seed)
    if seed == 0:
        return pairs[:50]
    if seed % 2:
        return generator.permutation(pairs)[:50]
    return pairs[np.argsort(generator.permutation(pairs[:, 0].max() + 1)[pairs[:, 0]])[:50]]


def search_few_pairs(data: DataSets) -> str:
    rows = []
    for name in SETS:
        task = load_task(data, name)
        raw, row = task.unlearned(task.queries, task.documents).mean(), [name]
        for side in ("query", "both"):
            draws = (task._replace(pairs=_fifty(task.pairs, seed)) for seed in range(N_DRAWS))
            fits = [draw.learned(side=side) for draw in draws]
            gains = [scores.mean() - raw for scores, _ in fits]
            n_adapted = sum(adapter.adapted_ for _, adapter in fits)
            row += [f"{np.mean(gains):+.1f}", f"{min(gains):+.1f}", f"{n_adapted} of {N_DRAWS}"]
        rows.append(row)
    columns = ["mean", "worst", "adapted"]
    return table(["Set", *(f"{s}: {c}" for s in ("Query", "Both") for c in columns)], rows)


def search_speed(data: DataSets) -> str:
    rows = []
    for name in SETS:
        task = load_task(data, name)
        sides = (
            run("search.adapter", task._asdict(), repeat=False, side=side)
            for side in ("query", "both")
        )
        rows.append(
            [name, f"{len(task.pairs):,}", f"{len(task.documents):,}", *map(seconds, sides)]
        )
    return table(["Set", "Pairs", "Documents", '`side="query"`', "Defaults"], rows)


def _write_corpus(path: Path, documents: np.ndarray, size: int) -> None:
    """Pad a corpus with draws from the normal distribution that has its mean and covariance."""
    corpus = np.lib.format.open_memmap(path, "w+", np.float32, (size, documents.shape[1]))
    corpus[: len(documents)] = documents
    generator, mean = np.random.default_rng(0), documents.mean(axis=0)
    factor = np.linalg.qr(documents - mean, mode="r") / len(documents) ** 0.5
    for start in range(len(documents), size, 10_000):
        block = corpus[start : start + 10_000]
        block[:] = normalize(mean + generator.standard_normal(block.shape, np.float32) @ factor)
    corpus.flush()


def search_large(data: DataSets, sizes: tuple[int, ...] = (100_000, 300_000, 1_000_000)) -> str:
    task, rows = load_task(data, "nl2bash"), []
    asked, places = np.unique(task.test_pairs[:, 0], return_inverse=True)
    problem = {"queries": task.queries, "pairs": task.pairs, "test_queries": task.queries[asked]}
    problem["test_pairs"] = np.column_stack([places, task.test_pairs[:, 1]])
    for size in sizes:
        with tempfile.TemporaryDirectory() as folder:
            _write_corpus(path := Path(folder, "corpus.npy"), task.documents, size)
            result = run("search.from_memmap", problem | {"path": path}, repeat=False)
        times = rounded(result["fit"]), rounded(1e3 * result["search"] / len(asked))
        memory = f"{result['map']:,.0f}", f"{result['peak'] - result['map']:,.0f}"
        scores = (f"{100 * result[key]:.1f}" for key in ("raw", "adapted"))
        rows.append([f"{size:,}", *times, *memory, *scores])
    header = ["Documents", "Fit, CPU s", "Search, CPU ms a query", "Map, MB", "Peak MB beyond it"]
    return table([*header, "Raw nDCG@10", "Adapted"], rows)


def text_embedding(data: DataSets) -> str:
    from sentence_transformers import SentenceTransformer

    from metriclearn import Pretrained

    texts = data.arrays("banking77")["X"][::24].tolist()
    encoders = {
        "sentence-transformers": SentenceTransformer(MODEL, device="cpu").encode,
        "`Pretrained`": Pretrained(MODEL, device="cpu").transform,
    }
    embeddings, times = {}, {name: [] for name in encoders}
    for name, encode in 3 * list(encoders.items()):
        started = time.process_time()
        embeddings[name] = encode(texts)
        times[name].append(time.process_time() - started)
    theirs = embeddings["sentence-transformers"]
    rows = [
        [name, rounded(len(texts) / np.median(own)), f"{abs(embeddings[name] - theirs).max():.1g}"]
        for name, own in times.items()
    ]
    return table(["Library", "Texts a CPU second", "Largest difference"], rows)
