"""
Recognise an image from one example
===================================

A :class:`~metriclearn.Siamese` network learns what makes two images alike, so it can recognise
classes that it never saw. A :class:`~metriclearn.Gallery` needs one example of each.
"""

# %%
# Invent an alphabet
# ------------------
# A character is a line through four random points. Each drawing of it is shaky and off centre.
import numpy as np
from PIL import Image, ImageDraw

from metriclearn import Gallery, Siamese, plot

rng = np.random.default_rng(0)


def draw(corners):
    points = corners + rng.normal(0, 0.5, corners.shape) + rng.uniform(-2.5, 2.5, 2)
    image = Image.new("L", (20, 20), "white")
    ImageDraw.Draw(image).line(points.ravel().tolist(), fill="black", width=2)
    return np.asarray(image)


characters = rng.uniform(3, 17, (120, 4, 2))
y = np.repeat(np.arange(120), 8)
X = np.array([draw(characters[label]) for label in y])

# %%
# Train on 100 characters, and enrol the other 20
# -----------------------------------------------
is_new = y >= 100
is_example = np.arange(len(y)) % 8 == 0
examples, queries = is_new & is_example, is_new & ~is_example
siamese = Siamese(max_epochs=8, augment=False, random_state=0).fit(X[~is_new], y[~is_new])

for name, (model, samples) in {
    "pixels": (None, X.reshape(-1, 400)),
    "Siamese": (siamese, X),
}.items():
    gallery = Gallery(model).enroll(samples[examples], y[examples])
    nearest, _ = gallery.search(samples[queries], k=1)
    print(f"{name:>7}: 20-way one-shot accuracy {np.mean(nearest[:, 0] == y[queries]):.0%}")

# %%
# Look at the matches
# -------------------
# The queries are drawings of the characters 100, 101 and 102.
plot.MatchesDisplay.from_estimator(siamese, X[queries][:21:7], X[examples], k=5, labels=y[examples])
