"""
Retrieve similar items
======================

Retrieval needs every item of the query's class to rank high, and not only the nearest one. This
example learns 12 numbers for each handwritten digit, and searches them with held-out queries.
"""

# %%
# Score the ranking
# -----------------
# Precision at 1 looks at the first match. MAP@R looks at as many as the class has items, and
# that is where the learned distance gains.
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from metriclearn import LMNN, metrics, plot

X, y = load_digits(return_X_y=True)
items, queries, item_labels, query_labels = train_test_split(X, y, stratify=y, random_state=0)
lmnn = LMNN(n_neighbors=10, n_components=12).fit(items, item_labels)

spaces = {
    "64 pixels": (queries, items),
    "12 learned": (lmnn.transform(queries), lmnn.transform(items)),
}
for name, (asked, searched) in spaces.items():
    references = searched, item_labels
    first = metrics.precision_at_1(asked, query_labels, references=references)
    ranking = metrics.map_at_r(asked, query_labels, references=references)
    print(f"{name:>10}: precision at 1 {first:.1%}, MAP@R {ranking:.1%}")

# %%
# Look at the matches
# -------------------
# Each match is shown with its label and its distance from the query.
plot.MatchesDisplay.from_estimator(
    lmnn, queries[:3], items, k=6, labels=item_labels, image_shape=(8, 8)
)
