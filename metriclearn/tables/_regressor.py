"""Regression from similar rows."""

import warnings
from dataclasses import KW_ONLY
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import RegressorMixin

from metriclearn._threads import Workers, start_workers
from metriclearn._typing import Array, SamplesLike
from metriclearn._validation import check_flag, check_number
from metriclearn.base import estimator_parameters
from metriclearn.kernel_machine import Targets, number_targets, read_numbers, target_moments
from metriclearn.tables._base import Account, MetricPredictor
from metriclearn.tables._evidence import Evidence, Queries
from metriclearn.tables._forecasts import Trend
from metriclearn.tables._intervals import ConformalErrors
from metriclearn.tables._reading import read_target
from metriclearn.tables._target_limits import find_range, find_wild_rows


@estimator_parameters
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
    time : "auto", str or None, default="auto"
        The column of dates or numbers that says when a row was observed. Rows later than all
        training rows then get the trend, and intervals that are calibrated on later rows.
        "auto" takes the date column, or the latest of several.
    novelty_fallback : bool, default=True
        Whether intervals widen, in the end to the target's own spread,
        as a row leaves the training rows.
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
    target_range : "auto", pair or None, default="auto"
        The bounds of predictions and intervals, such as ``(0, None)``. "auto" takes an extreme
        value that many rows have, 0 if no value is past it, and 1 for shares that come close to it.
        With a time column, an extreme value that only the later half of the rows reach is no bound.
    drop_wild_targets : bool, default=True
        Whether to leave out, with a warning, a few targets that lie beyond all others by three
        times the others' range, unless the columns account for them.

    Attributes
    ----------
    encoder_ : TableEncoder
        The fitted encoder. Its ``kinds_`` says how each column was read.
    learner_ : learner
        The fitted metric, on the encoder's features.
    time_ : str or None
        The time column.
    trend_ : ndarray of shape (n_outputs,)
        The change for each day, or each unit of a numeric time, after the last training row. For a
        trend in percent, it is the change at the target's mean.
    target_range_ : ndarray of shape (n_outputs, 2)
        The bounds that predictions and intervals keep to.
    wild_rows_ : ndarray of int
        The positions of the rows that were left out for a wild target.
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

    _: KW_ONLY
    target_range: Any = "auto"
    drop_wild_targets: bool = True

    _learns_from_classes = False
    _stored = (
        *("trend_", "target_range_", "wild_rows_"),
        *("_target_moments", "_target_spellings?", "_trend"),
    )

    def _read_y(self, y: ArrayLike, weights: Array) -> tuple[Array, Array]:
        y, self._target_spellings = read_target(y, None, getattr(self.encoder, "decimal", None))
        self._labels = read_numbers(y, len(weights)).copy()
        return self._labels.reshape(len(weights), -1), weights

    def _screen(self, rows: Array, y: Array, weights: Array, times: Array | None) -> Array:
        check_flag("drop_wild_targets", self.drop_wild_targets)
        self.wild_rows_ = find_wild_rows(rows, y, weights * self.drop_wild_targets)
        if len(wild := self.wild_rows_):
            warnings.warn(
                f"y is far beyond all other values in {len(wild):,} of the rows, such as "
                f"{self._labels[wild[0]]} at position {wild[0]}. The fit leaves them out, and "
                "wild_rows_ lists them. If they are right, pass drop_wild_targets=False.",
                stacklevel=3,
            )
            weights = np.where(np.isin(np.arange(len(y)), wild), 0, weights)
        used = weights > 0
        is_early = True if times is None else ~(times[used] > np.nanmedian(times[used]))
        self.target_range_ = find_range(self.target_range, y[used], is_early)
        return weights

    def _as_targets(self, y: Array, weights: Array) -> Targets:
        self._target_moments = target_moments(y, weights)
        return number_targets(y, weights)

    def _calibrate(self, evidence: Evidence, workers: Workers) -> Any:
        self._trend: Trend | None = None
        self.trend_ = np.zeros(self.n_outputs_)
        if evidence.forecasts and self._timeline:
            mean, deviation = self._target_moments
            # Only a target that is never negative can change by a percentage.
            has_level = (self.target_range_[:, 0] >= 0) & (mean > 0)
            gain = deviation / np.where(has_level, mean, np.inf)
            self._trend = Trend.learn(evidence.forecasts, evidence.targets, gain)
            self.trend_ = self._trend.slope * deviation / self._timeline.span
        return ConformalErrors.learn(evidence, self._trend, workers)

    def _with_trend(self, scores: Array, horizons: Array) -> Array:
        return scores + self._trend(scores, horizons) if self._trend else scores

    def _in_target_units(self, scores: Array) -> Array:
        mean, deviation = self._target_moments
        return mean + deviation * scores

    def _answers(self, scores: Array) -> Array:
        numbers = np.clip(self._in_target_units(scores), *self.target_range_.T)
        return numbers.reshape(len(scores), *self._labels.shape[1:])

    def _account(self, queries: Queries, indices: Array, scores: Array) -> Account:
        moved = self._with_trend(queries.scores, queries.horizons)
        output, unbounded = self._in_target_units(queries.scores), self._in_target_units(moved)
        answers = self._answers(moved)
        additions = {"trend": unbounded - output, "range": answers.reshape(moved.shape) - unbounded}
        values = self._labels[indices].reshape(scores.shape)
        return Account(values, output, self._in_target_units(scores), additions, answers)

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
        rows, locations = self._encode(X)
        scores = self._scores(self._embed_encoded(rows))
        return self._answers(self._with_trend(scores, self._horizons(locations)))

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
        output alone. It is not promised for any one row or subgroup. An interval widens as a row
        leaves the training rows, and as it lies further in the future.

        Parameters
        ----------
        X : table
            Rows with the columns of the fit.
        coverage : float, default=0.9
            The share of true values that the intervals should hold.

        Returns
        -------
        ndarray of shape (n_samples, 2) or (n_samples, n_outputs, 2)
            The lower and upper bounds. They lie equally far from the prediction, but stop at
            ``target_range_``.
        """
        check_number("coverage", coverage, high=1)
        queries = self._queries(*self._encode(X))
        mean, deviation = self._target_moments
        bounds = (self.target_range_.T - mean) / deviation
        scores = np.clip(self._with_trend(queries.scores, queries.horizons), *bounds)
        queries = queries._replace(scores=scores)
        with start_workers(self.n_jobs) as workers:
            reach = self._calibration.half_widths(self._points, queries, coverage, workers)
        return np.stack([self._answers(scores + sign * reach) for sign in (-1, 1)], axis=-1)
