"""Classification from similar rows."""

from dataclasses import KW_ONLY
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import ClassifierMixin
from sklearn.utils import Tags
from sklearn.utils.class_weight import compute_sample_weight

from metriclearn._threads import Workers
from metriclearn._typing import Array, SamplesLike
from metriclearn.base import estimator_parameters
from metriclearn.kernel_machine import Targets, class_targets, read_classes
from metriclearn.tables._base import Account, MetricPredictor
from metriclearn.tables._evidence import Evidence, Queries
from metriclearn.tables._probabilities import Probabilities


@estimator_parameters
class MetricClassifier(ClassifierMixin, MetricPredictor):
    """A classifier for tables that learns a distance, and predicts from similar rows.

    It takes a table as it was read, with gaps, categories and dates. The kind of matrix and the
    rule are chosen, and the probabilities calibrated, on rows that the metric has not seen.
    :meth:`explain` shows the training rows that are most like a new one. See :doc:`/tables`.

    Parameters
    ----------
    learner : "auto" or learner, default="auto"
        "auto" trains a diagonal and a full :class:`RFM` on each fold, and averages the matrices of
        the kind that predicts better. Any other learner, such as ``LMNN()``, is cloned and fitted
        on each fold, and then on all rows. Several outputs reach it as one class for each
        combination.
    rule : {"auto", "knn", "kernel"}, default="auto"
        Predict by a distance-weighted vote of the nearest rows ("knn"), or by kernel ridge
        regression ("kernel"). "auto" takes the one that predicts held-out rows better.
    encoder : TableEncoder, optional
        The encoder to clone. Defaults to ``TableEncoder()``, with ``n_bins=1`` if a learner is
        given.
    time : "auto", str or None, default="auto"
        The column of dates or numbers that says when a row was observed. Rows later than all
        training rows then get probabilities that are calibrated on later rows.
        "auto" takes the date column, or the latest of several.
    novelty_fallback : bool, default=True
        Whether probabilities fall back, in the end to the classes' base rates,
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
    class_weight : "balanced", dict or list of dict, optional
        A factor for the weights of each class's rows, with a dict for each output. "balanced"
        gives every class the same total. The probabilities then describe the reweighted rows.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,), or a list of those for several outputs
        The class labels, sorted.
    encoder_ : TableEncoder
        The fitted encoder. Its ``kinds_`` says how each column was read.
    learner_ : learner
        The fitted metric, on the encoder's features.
    time_ : str or None
        The time column.
    rule_ : str
        "knn" or "kernel".
    n_neighbors_ : int or None
        The number of rows that vote, under "knn".
    bandwidth_, exponent_, ridge_ : float or None
        Under "kernel", the similarity exp(-(distance / bandwidth) ** exponent) and the ridge.
    validation_errors_ : dict
        The root mean squared error on held-out rows of each kind of matrix ("diagonal", "full")
        and each rule ("kernel", "knn") that was tried, in the probabilities.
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

    Examples
    --------
    >>> from sklearn.datasets import load_wine
    >>> from metriclearn import MetricClassifier
    >>> X, y = load_wine(return_X_y=True, as_frame=True)
    >>> MetricClassifier().fit(X[::2], y[::2]).score(X[1::2], y[1::2]) > 0.9
    True
    """

    _: KW_ONLY
    class_weight: Any = None

    _stored = ("classes_",)

    def _classes_by_output(self) -> list[Array]:
        return self.classes_ if isinstance(self.classes_, list) else [self.classes_]

    def _labels_of(self, codes: Array) -> Array:
        named = zip(self._classes_by_output(), codes.T, strict=True)
        labels = [classes[column] for classes, column in named]
        is_uniform = len({column.dtype.kind for column in labels}) == 1
        stacked = np.stack(labels, axis=1, dtype=None if is_uniform else object)
        return stacked if len(labels) > 1 else labels[0]

    def _read_y(self, y: ArrayLike, weights: Array) -> tuple[Array, Array]:
        classes, codes = read_classes(y, len(weights))
        self.classes_: Any = classes if len(classes) > 1 else classes[0]
        self._labels = self._labels_of(codes)
        if self.class_weight == "balanced":
            for column in codes.T:
                totals = np.bincount(column, weights)[column]
                weights = weights / np.where(totals > 0, totals, 1)
        elif self.class_weight is not None:
            weights = weights * compute_sample_weight(self.class_weight, self._labels)
            if not (np.isfinite(weights).all() and weights.min() >= 0):
                raise ValueError("class_weight must be finite and not negative.")
        if len(np.unique(codes[weights > 0], axis=0)) < 2:
            raise ValueError("Only 1 class has any weight, and learning needs at least two.")
        return codes, weights

    def _as_targets(self, y: Array, weights: Array) -> Targets:
        return class_targets(y, np.array(list(map(len, self._classes_by_output()))), weights)

    def _calibrate(self, evidence: Evidence, workers: Workers) -> Any:
        return Probabilities.learn(evidence)

    def _by_output(self, table: Array) -> list[Array]:
        return np.split(table, np.cumsum(self._calibration.usual.n_classes)[:-1], axis=-1)

    def _probabilities(self, X: SamplesLike) -> list[Array]:
        queries = self._queries(*self._encode(X))
        return self._by_output(self._calibration(queries))

    def _account(self, queries: Queries, indices: Array, scores: Array) -> Account:
        probabilities, n_classes = self._calibration(queries), self._calibration.usual.n_classes
        best = np.column_stack([each.argmax(axis=1) for each in self._by_output(probabilities)])
        predictions, columns = self._labels_of(best), best + np.cumsum(n_classes) - n_classes
        agrees = (self._labels[indices] == predictions[:, None]).reshape(*indices.shape, -1)
        output = np.take_along_axis(queries.scores, columns, axis=1)
        additions = {"calibration": np.take_along_axis(probabilities, columns, axis=1) - output}
        outputs = np.take_along_axis(scores, columns[:, None], axis=2)
        return Account(agrees, output, outputs, additions, predictions)

    def predict_proba(self, X: SamplesLike) -> Array | list[Array]:
        """Estimate the probability of each class.

        Parameters
        ----------
        X : table
            Rows with the columns of the fit.

        Returns
        -------
        ndarray of shape (n_samples, n_classes), or a list of those for several outputs
            Calibrated probabilities, in the order of ``classes_``.
        """
        probabilities = self._probabilities(X)
        return probabilities if len(probabilities) > 1 else probabilities[0]

    def predict(self, X: SamplesLike) -> Array:
        """Predict the most probable class.

        Parameters
        ----------
        X : table
            Rows with the columns of the fit.

        Returns
        -------
        ndarray of shape (n_samples,) or (n_samples, n_outputs)
            The classes.
        """
        best = [probabilities.argmax(axis=1) for probabilities in self._probabilities(X)]
        return self._labels_of(np.column_stack(best))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags
