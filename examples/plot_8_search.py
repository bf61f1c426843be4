"""
Search from known matches
=========================

:class:`~metriclearn.RetrievalAdapter` improves a search from a few hundred known matches. Here a
query is the sentence that describes a function of SciPy, and its document is the function's name
and the rest of its documentation.
"""

# %%
# Collect the queries and the documents
# -------------------------------------
from importlib import import_module
from inspect import getdoc

import matplotlib.pyplot as plt
import numpy as np
from sklearn.decomposition import TruncatedSVD
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import Normalizer

from metriclearn import RetrievalAdapter, metrics

names, queries, documents = [], [], []
for topic in ("linalg", "ndimage", "optimize", "signal", "special", "stats"):
    module = import_module(f"scipy.{topic}")
    for name in module.__all__:
        paragraphs = (getdoc(getattr(module, name)) or "").split("\n\n")
        # Some functions open with their signature, which is not a sentence.
        sentences = [text for text in paragraphs if text[:1].isupper()]
        if len(sentences) > 1:
            names.append(f"{topic}.{name}")
            queries.append(sentences[0])
            documents.append(" ".join([name, *sentences[1:]])[:600])

pairs = np.column_stack([np.arange(len(queries))] * 2)
known, unseen = train_test_split(pairs, random_state=0)

# %%
# Fit the adapter
# ---------------
# Latent semantic analysis stands in for a pretrained model, so that nothing is downloaded. In
# practice, pass ``encoder=Pretrained("sentence-transformers/all-MiniLM-L6-v2")``.
encoder = make_pipeline(TfidfVectorizer(), TruncatedSVD(128, random_state=0), Normalizer())
adapter = RetrievalAdapter(encoder=encoder).fit(queries, documents, known)
print({name: round(score, 3) for name, score in adapter.validation_scores_.items()})
print(f"{adapter.n_iter_} steps, lexical weight {adapter.lexical_weight_}")

# %%
# Score the unseen queries
# ------------------------
# The adapted vectors are what an index such as faiss would hold. ``search`` also mixes in the
# similarity of the texts' character n-grams.
raw = adapter.encoder_.transform(queries), adapter.encoder_.transform(documents)
adapted = (
    adapter.transform_queries(queries),
    adapter.transform_documents(documents, rows=range(len(documents))),
)
results = {
    "raw embedding": metrics.corpus_scores(*raw, unseen, average=False),
    "adapted embedding": metrics.corpus_scores(*adapted, unseen, average=False),
    "search": metrics.ranking_scores(adapter.search(queries)[0], unseen, average=False),
}
ndcg = np.array([scores["ndcg@10"] for scores in results.values()])

_, ax = plt.subplots(figsize=(6, 2.5), layout="constrained")
ax.barh(list(results), ndcg.mean(axis=1), xerr=ndcg.std(axis=1) / np.sqrt(len(unseen)))
ax.invert_yaxis()
ax.set_xlabel("nDCG@10 of unseen queries, with its standard error")

# %%
# Ask a new question
# ------------------
rows, scores = adapter.search(["find the peaks in a signal"], k=3)
for row, score in zip(rows[0], scores[0], strict=True):
    print(f"{score:.2f} {names[row]}")
