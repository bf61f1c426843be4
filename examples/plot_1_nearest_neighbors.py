"""
Classify with k-NN
==================

k-NN is only as good as its distance. This example learns one with :class:`~metriclearn.LMNN`, on
wines whose 13 measurements are mixed with 20 columns of noise.
"""

# %%
# Compare three distances by cross-validation
# -------------------------------------------
# Raw Euclidean distance follows the columns with the largest units. Scaling cures that, but gives
# the noise as much say as the measurements. LMNN takes the place of the scaler in the pipeline.
import numpy as np
from sklearn.datasets import load_wine
from sklearn.model_selection import cross_val_score
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from metriclearn import LMNN, plot

X, y = load_wine(return_X_y=True, as_frame=True)
X[[f"noise {number}" for number in range(20)]] = np.random.default_rng(0).normal(size=(178, 20))

for name, step in {"Euclidean": None, "scaled": StandardScaler(), "LMNN": LMNN()}.items():
    scores = cross_val_score(make_pipeline(step, KNeighborsClassifier(3)), X, y)
    print(f"{name:>9}: accuracy {scores.mean():.1%}, deviation over folds {scores.std():.1%}")

# %%
# See what was learned
# --------------------
# The training rows of each class now lie together, and the matrix shows which columns count.
lmnn = LMNN().fit(X, y)
plot.EmbeddingDisplay.from_estimator(lmnn, X, y)

# %%
plot.MatrixDisplay.from_estimator(lmnn, X)

# %%
# Check that it converged
# -----------------------
# The duality gap bounds how far the objective can be above its minimum. Each pass chooses the
# target neighbours again, under the metric of the pass before.
plot.ConvergenceDisplay.from_estimator(lmnn)
print(f"duality gap: {lmnn.duality_gap_:.2%}")
