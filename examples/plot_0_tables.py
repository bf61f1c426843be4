"""
Predict from a table, and see why
=================================

:class:`~metriclearn.MetricRegressor` takes a table as pandas read it. These are Kristen Gorman's
field records of 344 penguins (Palmer Station LTER; CC0), and the job is to predict body mass.
"""

# %%
# Fit the table as it is
# ----------------------
# It has gaps, categories, dates, notes and constant columns.
import numpy as np
from matplotlib import pyplot
from sklearn.decomposition import PCA
from sklearn.model_selection import train_test_split

from metriclearn import MetricRegressor, plot
from metriclearn.tables import load_penguins

table = load_penguins().dropna(subset="Body Mass (g)")
X, y = table.drop(columns="Body Mass (g)"), table["Body Mass (g)"]
X_train, X_test, y_train, y_test = train_test_split(X, y, random_state=0)
model = MetricRegressor().fit(X_train, y_train)
for column, kind in model.encoder_.kinds_.items():
    print(f"{column:<22}{kind}")

# %%
# Predict with intervals
# ----------------------
predicted = model.predict(X_test)
low, high = model.predict_interval(X_test, coverage=0.9).T
is_covered = (low <= y_test) & (y_test <= high)

figure, axes = pyplot.subplots(figsize=(7, 3.8), layout="constrained")
rank = predicted.argsort().argsort()
axes.vlines(rank, low, high, color="lightgrey", label="90% interval")
axes.scatter(rank, predicted, s=8, label="predicted")
axes.scatter(rank, y_test, s=14, marker="x", label="true")
axes.set(xlabel="test penguins, by predicted mass", ylabel="body mass (g)")
axes.set_title(f"R² = {model.score(X_test, y_test):.2f}, and {is_covered.mean():.0%} are covered")
axes.legend()

# %%
# See which columns count
# -----------------------
plot.ImportanceDisplay.from_estimator(model, max_features=10)

# %%
# Show the rows behind a prediction
# ---------------------------------
# These are the five training penguins nearest to the first test penguin, in the distance that made
# the prediction. The right panel shows which columns keep each of them apart from it.
similar = model.explain(X_test[:1])
rows, shares = similar.indices[0], similar.shares[0]
shown = ["label", "weight", "contribution", "prediction", "Sex", "Flipper Length (mm)"]
print(similar.to_frame()[shown].round(2))

figure, (space, parts) = pyplot.subplots(1, 2, figsize=(10, 4), layout="constrained")
plane = PCA(2, random_state=0).fit(model.transform(X_train))
points, query = (plane.transform(model.transform(part)) for part in (X_train, X_test[:1]))
figure.colorbar(space.scatter(*points.T, c=y_train, s=14), label="body mass (g)")
space.scatter(*points[rows].T, s=70, facecolor="none", edgecolor="red", label="most similar")
space.scatter(*query.T, s=130, marker="*", color="red", label="test penguin")
space.set(title="The learned space, by PCA", xticks=[], yticks=[])
space.legend()

largest = np.argsort(-shares.mean(axis=0))[:6]
figure.colorbar(parts.imshow(shares[:, largest].T, cmap="Blues", aspect="auto"))
parts.set_xticks(range(len(rows)), [f"{mass:.0f} g" for mass in similar.labels[0]])
parts.set_yticks(range(len(largest)), X.columns[largest])
parts.set(title="Share of the squared distance", xlabel="similar penguins, nearest first")
