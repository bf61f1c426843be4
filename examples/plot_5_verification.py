"""
Decide whether two samples match
================================

:class:`~metriclearn.PairClassifier` learns a distance from labelled pairs and chooses a threshold
for it. Here it decides whether two images show the same digit.
"""

# %%
# Make pairs that share no image
# ------------------------------
# Split the images first, and draw pairs afterwards. Otherwise the test pairs would hold images
# that the model was trained on.
from matplotlib import pyplot
from sklearn.datasets import load_digits
from sklearn.metrics import RocCurveDisplay
from sklearn.model_selection import train_test_split

from metriclearn import MMC, PairClassifier, metrics, plot
from metriclearn.constraints import pairs_from_labels
from metriclearn.distances import paired_distances

X_train, X_test, y_train, y_test = train_test_split(*load_digits(return_X_y=True), random_state=0)
rows, same = pairs_from_labels(y_train, 2000, random_state=0)
test_rows, test_same = pairs_from_labels(y_test, 1000, random_state=0)
pairs, test_pairs = X_train[rows], X_test[test_rows]  # of shape (n_pairs, 2, 64)

# %%
# Choose a threshold for 5% of false accepts
# ------------------------------------------
# The legend gives the rates that the threshold has on the test pairs.
verifier = PairClassifier(MMC(), threshold="false_accept", false_accept_rate=0.05, random_state=0)
verifier.fit(pairs, same)
plot.VerificationDisplay.from_estimator(verifier, test_pairs, test_same)

# %%
# Compare all thresholds with the distance between pixels
# -------------------------------------------------------
figure, axes = pyplot.subplots(figsize=(4.5, 4.5), layout="constrained")
for name, distances in {
    "pixels": paired_distances(test_pairs[:, 0], test_pairs[:, 1]),
    "MMC": verifier.pair_distances(test_pairs),
}.items():
    RocCurveDisplay.from_predictions(test_same, -distances, name=name, ax=axes)
    print(f"{name:>6}: equal error rate {metrics.equal_error_rate(test_same, distances):.1%}")
axes.set(xlabel="false-accept rate", ylabel="true-accept rate")
