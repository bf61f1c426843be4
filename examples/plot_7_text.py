"""
Embed text by topic
===================

:class:`~metriclearn.Siamese` takes raw strings. This example learns to tell which part of SciPy a
function belongs to, from the first line of its documentation.
"""

# %%
# Collect the sentences
# ---------------------
from importlib import import_module
from inspect import getdoc

from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.model_selection import train_test_split

from metriclearn import Siamese, metrics, plot
from metriclearn.distances import nearest_neighbors

topics = {}
for topic in ("linalg", "ndimage", "optimize", "signal", "special", "stats"):
    module = import_module(f"scipy.{topic}")
    for name in module.__all__:
        paragraphs = (getdoc(getattr(module, name)) or "").split("\n\n")
        # Some functions open with their signature, which is not a sentence.
        sentences = [text for text in paragraphs if text[:1].isupper()]
        if sentences:
            topics[" ".join(sentences[0].split())] = topic

texts, queries, labels, query_labels = train_test_split(
    list(topics), list(topics.values()), random_state=0
)

# %%
# Compare with TF-IDF
# -------------------
# Both find a first match of the right topic for most queries. The network also brings together
# sentences of one topic that share no word, which MAP@R rewards.
siamese = Siamese(max_epochs=5, random_state=0).fit(texts, labels)
for name, model in {"TF-IDF": TfidfVectorizer().fit(texts), "Siamese": siamese}.items():
    asked, references = model.transform(queries), (model.transform(texts), labels)
    first = metrics.precision_at_1(asked, query_labels, references=references)
    ranking = metrics.map_at_r(asked, query_labels, references=references)
    print(f"{name:>7}: precision at 1 {first:.0%}, MAP@R {ranking:.0%}")

plot.EmbeddingDisplay.from_estimator(siamese, queries, query_labels)

# %%
# Search with a new sentence
# --------------------------
question = siamese.transform(["design a low-pass filter"])
_, nearest = nearest_neighbors(siamese.transform(texts), question, n_neighbors=3)
for row in nearest[0]:
    print(f"{labels[row]}: {texts[row]}")
