"""What MetricClassifier and MetricRegressor share."""

from dataclasses import KW_ONLY
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import clone
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, validate_data

from metriclearn._lazy import in_memory
from metriclearn._threads import Workers, row_blocks, start_workers
from metriclearn._typing import Array, SamplesLike
from metriclearn._validation import (
    check_count,
    check_option,
    check_weights,
    make_generator,
    unchanged_on_error,
)
from metriclearn.base import MetricLearner, estimator_parameters
from metriclearn.distances import nearest_neighbors
from metriclearn.kernel_machine import KernelMachine, Targets
from metriclearn.tables._encoder import TableEncoder
from metriclearn.tables._explanation import Explanation, column_importances, distance_shares
from metriclearn.tables._frames import as_frame
from metriclearn.tables._selection import Selection, Selector, embed_rows
from metriclearn.tables._units import arrange

# The encoded rows and their embeddings may take 8 GiB each.
MOST_ENCODED_ENTRIES = 2**31
MOST_COLUMNS = 16_384
# The kernel matrix of so many rows takes 1.6 GB.
MOST_EXACT_ROWS = 20_000
STORED: tuple[str, ...] = (
    *("n_features_in_", "encoder_", "learner_", "rule_", "validation_errors_"),
    *("n_neighbors_", "bandwidth_", "exponent_", "ridge_", "feature_importances_"),
    *("n_outputs_", "_rows", "_points", "_places", "_labels", "_predictor", "_calibration"),
)


@estimator_parameters
class MetricPredictor(MetricLearner):
    """Encodes a table, learns a metric, and predicts from similar rows."""

    learner: Any = "auto"
    _: KW_ONLY
    rule: str = "auto"
    encoder: TableEncoder | None = None
    n_folds: int = 4
    n_steps: int | None = None
    max_exact_rows: int = 5000
    n_jobs: int | None = None
    random_state: Any = 0

    _stored = STORED

    def _read_y(self, y: ArrayLike, weights: Array) -> tuple[Array, Array]:
        """Set ``_labels``. Return y as a column of numbers for each output, and the weights."""
        raise NotImplementedError

    def _as_targets(self, y: Array, weights: Array) -> Targets:
        raise NotImplementedError

    def _calibrate(self, selection: Selection, targets: Targets, workers: Workers) -> Any:
        raise NotImplementedError

    def _check_parameters(self) -> None:
        is_learner = hasattr(self.learner, "transform") and not isinstance(self.learner, type)
        if self.learner != "auto" and not is_learner:
            raise ValueError(
                f"learner must be 'auto' or a learner such as LMNN(), not {self.learner!r}."
            )
        if not isinstance(self.encoder, TableEncoder | None):
            raise ValueError(f"encoder must be None or a TableEncoder, not {self.encoder!r}.")
        check_option("rule", self.rule, ("auto", "knn", "kernel"))
        check_count("n_steps", self.n_steps, allow_none=True)
        check_count("n_folds", self.n_folds)
        check_count("max_exact_rows", self.max_exact_rows)
        if self.n_folds < 2:
            raise ValueError("n_folds must be at least 2, so that some rows are held out.")
        if not 10 <= self.max_exact_rows <= MOST_EXACT_ROWS:
            raise ValueError(
                f"max_exact_rows must be from 10 to {MOST_EXACT_ROWS:,}, not {self.max_exact_rows}."
            )

    def fit(self, X: SamplesLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Encode the table, learn the metric, and choose and calibrate the rule.

        Parameters
        ----------
        X : pandas or polars DataFrame, or array-like of shape (n_samples, n_columns)
            The training rows, which may have gaps, categories and dates.
        y : array-like of shape (n_samples,) or (n_samples, n_outputs)
            The classes or the numbers to predict.
        sample_weight : array-like of shape (n_samples,), optional
            The rows' relative weights. A row of weight 0 is left out. They reach every step but
            the fit of a ``learner`` that you pass.

        Returns
        -------
        self
            The fitted model.
        """
        with unchanged_on_error(self), start_workers(self.n_jobs) as workers:
            self._check_parameters()
            X, y, sample_weight = in_memory(X, y, sample_weight)
            weights = check_weights(sample_weight, len(frame := as_frame(X)), "row")
            validate_data(self, frame, skip_check_array=True)
            outputs, weights = self._read_y(y, weights)
            self.n_outputs_ = outputs.shape[1]
            self._rows = self._fit_encoder(X, weights)
            kept, self._places, units = arrange(self._rows, outputs, weights)
            self._rows, is_used = self._rows[kept], self._places >= 0
            weights = np.bincount(self._places[is_used], weights[is_used])
            targets = self._as_targets(outputs[kept], weights)._replace(groups=units)
            generator = make_generator(self.random_state)
            selector = Selector(self._rows, targets, self, generator, workers)
            is_auto = self.learner == "auto"
            selection = selector.with_rfm() if is_auto else selector.with_learner(self.learner)
            self._keep(selection, weights)
            self._calibration = self._calibrate(selection, targets, workers)
        return self

    def _default_encoder(self) -> TableEncoder:
        return TableEncoder(n_bins=None if self.learner == "auto" else 1)

    def set_params(self, **params: Any) -> Self:
        """Set parameters. One such as ``encoder__n_bins`` also reaches the default encoder.

        Parameters
        ----------
        **params : dict
            The parameters.

        Returns
        -------
        self
            The model.
        """
        nested = {name: params.pop(name) for name in list(params) if name.startswith("encoder__")}
        super().set_params(**params)
        if nested and self.encoder is None:
            self.encoder = self._default_encoder()
        return super().set_params(**nested)

    def _fit_encoder(self, X: SamplesLike, weights: Array) -> Array:
        self.encoder_ = clone(self.encoder or self._default_encoder())
        if self.n_features_in_ - len(self.encoder_.kinds or ()) > MOST_COLUMNS:
            raise ValueError(
                f"X has {self.n_features_in_:,} columns, past the limit of {MOST_COLUMNS:,} "
                "features. Drop columns, or reduce them first with PCA."
            )
        self.encoder_.fit(X, sample_weight=weights)
        n_features = len(self.encoder_.source_columns_)
        if max(len(weights), 8 * n_features) * n_features > MOST_ENCODED_ENTRIES:
            raise ValueError(
                f"{len(weights):,} rows of {n_features:,} encoded features are past the limit of "
                f"{MOST_ENCODED_ENTRIES:,} numbers or 16,384 features. Drop columns, or pass "
                "encoder=TableEncoder(n_bins=..., max_categories=...) with smaller values."
            )
        return self.encoder_._encode(X, np.float32)[0]

    def _keep(self, selection: Selection, weights: Array) -> None:
        self.learner_, self._points = selection.learner, selection.points
        self._predictor, self.validation_errors_ = selection.predictor, selection.errors
        is_kernel = isinstance(self._predictor, KernelMachine)
        self.rule_ = "kernel" if is_kernel else "knn"
        self.n_neighbors_ = getattr(self._predictor, "n_neighbors", None)
        kernel = getattr(self._predictor, "kernel", None)
        self.bandwidth_, self.exponent_, self.ridge_ = (
            getattr(kernel, name, None) for name in ("bandwidth", "exponent", "ridge")
        )

        def predict(rows: Array) -> Array:
            return self._scores(embed_rows(self.learner_, rows).astype(np.float64))

        self.feature_importances_ = column_importances(
            predict, self.encoder_.source_columns_, self.n_features_in_, self._rows, weights
        )

    def _encode(self, X: SamplesLike) -> Array:
        check_is_fitted(self, "learner_")
        return self.encoder_._encode(X, np.float32, type(self).__name__)[0]

    def _embed(self, X: SamplesLike) -> Array:
        rows = self._encode(X)
        return embed_rows(self.learner_, rows).astype(np.float64)

    @property
    def _n_features_out(self) -> int:
        return self._points.shape[1]

    def _scores(self, queries: Array) -> Array:
        with start_workers(self.n_jobs) as workers:
            return self._predictor.predict(self._points, queries, workers)

    def _nearest(self, queries: Array | None, n_neighbors: int) -> tuple[Array, Array]:
        used = np.flatnonzero(self._places >= 0)
        points = self._points[self._places[used]].astype(np.float64)
        distances, indices = nearest_neighbors(points, queries, n_neighbors, n_jobs=self.n_jobs)
        return distances, used[indices]

    def kneighbors(
        self, X: SamplesLike | None = None, n_neighbors: int = 5, return_distance: bool = True
    ) -> tuple[Array, Array] | Array:
        """Find the most similar training rows, under the metric that predicts.

        Parameters
        ----------
        X : table, optional
            Rows with the columns of the fit. Defaults to the training rows of positive weight,
            none of which is then its own neighbour.
        n_neighbors : int, default=5
            How many to find for each row.
        return_distance : bool, default=True
            Whether to return the distances too.

        Returns
        -------
        distances : ndarray of shape (n_queries, n_neighbors)
            In rising order, and only if ``return_distance``.
        indices : ndarray of shape (n_queries, n_neighbors)
            Positions in the training table, as ``iloc`` takes them.
        """
        check_is_fitted(self, "learner_")
        distances, indices = self._nearest(None if X is None else self._embed(X), n_neighbors)
        return (distances, indices) if return_distance else indices

    def explain(self, X: SamplesLike, n_neighbors: int = 5) -> Explanation:
        """Show the most similar training rows, and the columns in which they differ.

        Parameters
        ----------
        X : table
            Rows with the columns of the fit.
        n_neighbors : int, default=5
            How many training rows to show for each.

        Returns
        -------
        Explanation
            Their ``indices``, ``distances`` and ``labels``, and the ``shares`` of the ``columns``
            in each distance. Its ``to_frame()`` makes a table of them.
        """
        rows = self._encode(X)
        queries = embed_rows(self.learner_, rows).astype(np.float64)
        distances, indices = self._nearest(queries, n_neighbors)
        shares = np.empty((indices.size, self.n_features_in_))
        asked, found = np.arange(indices.size) // n_neighbors, self._places[indices.ravel()]
        for block in row_blocks(indices.size, 2048):
            pairs = rows[asked[block]], self._rows[found[block]]
            shares[block] = distance_shares(
                self.learner_, self.encoder_.source_columns_, self.n_features_in_, *pairs
            )
        shares = shares.reshape(*indices.shape, -1)
        columns = list(self.encoder_.kinds_)
        return Explanation(indices, distances, self._labels[indices], shares, columns)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        tags.target_tags.multi_output = True
        return tags
