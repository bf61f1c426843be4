"""
Predict a number from neighbours
================================

:class:`~metriclearn.MLKR` learns a distance under which neighbours have similar targets. The
target here is a nonlinear function of five features, and ten more features are noise.
"""

# %%
# Fit k-NN with and without a learned distance
# --------------------------------------------
from matplotlib import pyplot
from sklearn.datasets import make_friedman1
from sklearn.model_selection import train_test_split
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from metriclearn import MLKR, plot

X, y = make_friedman1(900, n_features=15, noise=0.5, random_state=0)
X_train, X_test, y_train, y_test = train_test_split(X, y, random_state=0)
models = {
    "Scaled features": make_pipeline(StandardScaler(), KNeighborsRegressor()),
    "MLKR": make_pipeline(MLKR(), KNeighborsRegressor()),
}

figure, axes = pyplot.subplots(1, 2, figsize=(8, 3.8), sharey=True, layout="constrained")
for panel, (name, model) in zip(axes, models.items(), strict=True):
    model.fit(X_train, y_train)
    panel.scatter(y_test, model.predict(X_test), s=12)
    panel.axline((15, 15), slope=1, color="grey")
    panel.set(title=f"{name}: R² = {model.score(X_test, y_test):.2f}", xlabel="true target")
axes[0].set_ylabel("prediction for a test row")

# %%
# See which features count
# ------------------------
# The weight of the matrix lies on the first five features, which are the informative ones.
plot.MatrixDisplay.from_estimator(models["MLKR"][0], X_train)
