"""
Cluster from a few pairs
========================

Data can often be grouped in more than one way. A few pairs that are marked as similar or
dissimilar tell :class:`~metriclearn.MMC` which grouping is wanted.
"""

# %%
# Make data with two groupings
# ----------------------------
# The points form four groups. We want the top ones apart from the bottom ones, but the gap
# between left and right is clearer, so k-means finds that one, even after scaling.
import numpy as np
from matplotlib import pyplot
from sklearn.cluster import KMeans
from sklearn.metrics import adjusted_rand_score
from sklearn.preprocessing import scale

from metriclearn import MMC
from metriclearn.constraints import pairs_from_labels

rng = np.random.default_rng(0)
side, wanted = rng.integers(2, size=(2, 400))
X = np.column_stack([10 * side + rng.normal(0, 0.7, 400), 2 * wanted + rng.normal(0, 0.35, 400)])

# %%
# Learn from 20 pairs of each kind
# --------------------------------
# A pair is two row numbers. Here they are drawn from the labels; in practice, someone marks them.
pairs, same = pairs_from_labels(wanted, 20, random_state=0)
mmc = MMC().fit_pairs(X, pairs, same)

figure, axes = pyplot.subplots(1, 2, figsize=(9, 3.5), sharey=True, layout="constrained")
spaces = {"Scaled features": scale(X), "MMC": mmc.transform(X)}
for panel, (name, points) in zip(axes, spaces.items(), strict=True):
    clusters = KMeans(2, n_init=5, random_state=0).fit_predict(points)
    panel.scatter(*X.T, c=np.array(["tab:blue", "tab:orange"])[clusters], s=12)
    panel.set_title(f"{name}: adjusted Rand index {adjusted_rand_score(wanted, clusters):.2f}")
lines = axes[1].plot(*X[pairs[same]].T, color="black", linewidth=0.5)
axes[1].legend(lines[:1], ["similar pair"], loc="center")
