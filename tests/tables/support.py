"""What the tests of the table models share."""

import numpy as np

QUICK = {"n_folds": 2, "n_steps": 2, "n_jobs": 1}


def coverage(model, X, y):
    low, high = model.predict_interval(X).T
    return np.mean((low <= y) & (y <= high))
