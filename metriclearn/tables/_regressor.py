"""Regression from similar rows."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import RegressorMixin

from metriclearn._threads import Workers, start_workers
from metriclearn._typing import Array, SamplesLike
from metriclearn._validation import check_number
from metriclearn.kernel_machine import Targets, number_targets, read_numbers, target_moments
from metriclearn.tables._base import MetricPredictor
from metriclearn.tables._calibration import ConformalErrors
from metriclearn.tables._reading import read_target
from metriclearn.tables._selection import Selection


class MetricRegressor(RegressorMixin, MetricPredictor):
    """A regressor for tables that learns a distance, and predicts from similar rows.

    It takes a table as it was read, with gaps, categories and dates. The kind of matrix and the
    rule are chosen, and the intervals sized, on rows that the metric has not seen.
    :meth:`explain` shows the training rows that are most like a new one. See :doc:`/tables`.

    Parameters
    ----------
    learner : "auto" or learner, default="auto"
        "auto" trains a diagonal and a full :class:`RFM` on each fold, and averages the matrices of
        the kind that predicts better. Any other learner, such as ``LMNN()``, is cloned and fitted
        on each fold, and then on all rows. Unless it is an RFM, it gets the first principal
        component of the targets, cut into eight bins if it needs classes.
    rule : {"auto", "knn", "kernel"}, default="auto"
        Predict by a distance-weighted vote of the nearest rows ("knn"), or by kernel ridge
        regression ("kernel"). "auto" takes the one that predicts held-out rows better.
    encoder : TableEncoder, optional
        The encoder to clone. Defaults to ``TableEncoder()``, with ``n_bins=1`` if a learner is
        given.
    n_folds : int, default=4
        The number of folds.
    n_steps : int, optional
        The number of descent steps for each fold's metric or kernel, as in :class:`RFM`.
    max_exact_rows : int, default=5000
        With more rows, there is a single fold, and the kernel machine is approximated by landmarks
        and local blocks. From 10 to 20,000.
    n_jobs : int, optional
        The number of threads. None takes as many as BLAS is allowed, and -1 takes every core. The
        result does not depend on it.
    random_state : int, RandomState, Generator or None, default=0
        The seed of the folds and the batches.

    Attributes
    ----------
    encoder_ : TableEncoder
        The fitted encoder. Its ``kinds_`` says how each column was read.
    learner_ : learner
        The fitted metric, on the encoder's features.
    rule_ : str
        "knn" or "kernel".
    n_neighbors_ : int or None
        The number of rows that vote, under "knn".
    bandwidth_, exponent_, ridge_ : float or None
        Under "kernel", the similarity exp(-(distance / bandwidth) ** exponent) and the ridge.
    validation_errors_ : dict
        The root mean squared error on held-out rows of each kind of matrix ("diagonal", "full")
        and each rule ("kernel", "knn") that was tried, in deviations of the target.
    feature_importances_ : ndarray of shape (n_columns,)
        Each original column's share of the mean squared change in the rule's output when that
        column is shuffled, on a sample of the training rows.
    n_outputs_ : int
        The number of outputs.
    n_features_in_ : int
        The number of columns in the fit.
    feature_names_in_ : ndarray of str
        Their names, if X had column names.

    References
    ----------
    Radhakrishnan, Beaglehole, Pandit and Belkin (2024). Mechanism for feature learning in neural
    networks and backpropagation-free machine learning models. Science 383, 1461-1467.

    Snelson and Ghahramani (2007). Local and global sparse Gaussian process approximations.
    International Conference on Artificial Intelligence and Statistics.

    Lei, G'Sell, Rinaldo, Tibshirani and Wasserman (2018). Distribution-free predictive inference
    for regression. Journal of the American Statistical Association 113, 1094-1111.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from metriclearn import MetricRegressor
    >>> X, y = load_diabetes(return_X_y=True, as_frame=True)
    >>> MetricRegressor().fit(X[:100], y[:100]).predict_interval(X[100:103]).shape
    (3, 2)
    """

    _learns_from_classes = False
    _stored = ("_target_moments", "_target_spellings?")

    def _read_y(self, y: ArrayLike, weights: Array) -> tuple[Array, Array]:
        y, self._target_spellings = read_target(y, None, getattr(self.encoder, "decimal", None))
        self._labels = read_numbers(y, len(weights)).copy()
        return self._labels.reshape(len(weights), -1), weights

    def _as_targets(self, y: Array, weights: Array) -> Targets:
        self._target_moments = target_moments(y, weights)
        return number_targets(y, weights)

    def _calibrate(self, selection: Selection, targets: Targets, workers: Workers) -> Any:
        truth = targets.take(selection.held)
        errors = np.abs(selection.scores - truth.values).astype(np.float64)
        return ConformalErrors.learn(selection.points, selection.held, errors, truth, workers)

    def _in_target_units(self, scores: Array) -> Array:
        mean, deviation = self._target_moments
        return (mean + deviation * scores).reshape(len(scores), *self._labels.shape[1:])

    def predict(self, X: SamplesLike) -> Array:
        """Predict the target.

        Parameters
        ----------
        X : table
            Rows with the columns of the fit.

        Returns
        -------
        ndarray of shape (n_samples,) or (n_samples, n_outputs)
            The predictions.
        """
        return self._in_target_units(self._scores(self._embed(X)))

    def score(self, X: SamplesLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """Give the coefficient of determination, R².

        Parameters
        ----------
        X : table
            Rows with the columns of the fit.
        y : array-like of shape (n_samples,) or (n_samples, n_outputs)
            The true values. Text is read as it was in the fit.
        sample_weight : array-like of shape (n_samples,), optional
            The rows' weights.

        Returns
        -------
        float
            1 for exact predictions, and 0 for ones as good as the mean.
        """
        y, _ = read_target(y, getattr(self, "_target_spellings", None), None)
        return super().score(X, y, sample_weight)

    def predict_interval(self, X: SamplesLike, coverage: float = 0.9) -> Array:
        """Give conformal intervals, which are wider where similar rows were harder to predict.

        The coverage holds on average over rows that are drawn like the training rows, and for each
        output alone. It is not promised for any one row or subgroup.

        Parameters
        ----------
        X : table
            Rows with the columns of the fit.
        coverage : float, default=0.9
            The share of true values that the intervals should hold.

        Returns
        -------
        ndarray of shape (n_samples, 2) or (n_samples, n_outputs, 2)
            The lower and upper bounds, which lie equally far from the prediction.
        """
        check_number("coverage", coverage, high=1)
        queries = self._embed(X)
        with start_workers(self.n_jobs) as workers:
            reach = self._calibration.half_widths(self._points, queries, coverage, workers)
        scores = self._scores(queries)
        bounds = [self._in_target_units(scores + sign * reach) for sign in (-1, 1)]
        return np.stack(bounds, axis=-1)
