"""What MetricClassifier and MetricRegressor share."""

from dataclasses import KW_ONLY
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import clone, is_classifier
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, validate_data

from metriclearn._lazy import in_memory
from metriclearn._threads import Workers, row_blocks, start_workers
from metriclearn._typing import Array, SamplesLike
from metriclearn._validation import (
    check_count,
    check_flag,
    check_option,
    check_weights,
    make_generator,
    unchanged_on_error,
)
from metriclearn.base import MetricLearner, estimator_parameters
from metriclearn.distances import nearest_neighbors
from metriclearn.kernel_machine import KernelMachine, Targets
from metriclearn.tables._blanks import blank_cells, learn_surprises
from metriclearn.tables._column_shares import column_importances, distance_shares
from metriclearn.tables._encoder import TableEncoder
from metriclearn.tables._evidence import Evidence, Queries
from metriclearn.tables._explanation import Explanation, plain_cells, side_by_side
from metriclearn.tables._forecasts import forecast
from metriclearn.tables._frames import as_frame
from metriclearn.tables._groups import find_groups
from metriclearn.tables._neighbor_vote import nearest_supports, neighbor_weights
from metriclearn.tables._novelty import Reach, overshoots, predict_strangers
from metriclearn.tables._selection import Selection, embed_rows, select
from metriclearn.tables._time import Timeline
from metriclearn.tables._units import arrange

# The encoded rows and their embeddings may take 8 GiB each.
MOST_ENCODED_ENTRIES = 2**31
MOST_COLUMNS = 16_384
# The kernel matrix of so many rows takes 1.6 GB.
MOST_EXACT_ROWS = 20_000
# So many of the nearest rows vote for a rare class.
N_NEAREST = 5
# A number outside its range counts for this share even in a column that the model does not use.
LEAST_EFFECT = 0.15
STORED: tuple[str, ...] = (
    *("n_features_in_", "encoder_", "learner_", "rule_", "validation_errors_", "time_"),
    *("n_neighbors_", "bandwidth_", "exponent_", "ridge_", "feature_importances_"),
    *("n_outputs_", "_rows", "_points", "_places", "_labels", "_predictor", "_calibration"),
    *("_cells", "_weights", "_units", "_timeline", "_reach", "_surprises"),
)


class Account(NamedTuple):
    """A prediction in the user's terms, with an axis for the outputs.

    ``values`` are the neighbours' labels as numbers. ``output`` is the rule's for the query, and
    ``outputs`` its own for each neighbour. ``additions`` lead from the output to the answer.
    """

    values: Array
    output: Array
    outputs: Array
    additions: dict[str, Array]
    predictions: Array


@estimator_parameters
class MetricPredictor(MetricLearner):
    """Encodes a table, learns a metric, and predicts from similar rows."""

    learner: Any = "auto"
    _: KW_ONLY
    rule: str = "auto"
    encoder: TableEncoder | None = None
    time: str | int | None = "auto"
    novelty_fallback: bool = True
    n_folds: int = 4
    n_steps: int | None = None
    max_exact_rows: int = 5000
    n_jobs: int | None = None
    random_state: Any = 0

    _stored = STORED
    # With metadata routing on, groups that are passed for a splitter reach the model too.
    __metadata_request__fit = {"groups": True}  # noqa: RUF012

    def _read_y(self, y: ArrayLike, weights: Array) -> tuple[Array, Array]:
        """Set ``_labels``. Return y as a column of numbers for each output, and the weights."""
        raise NotImplementedError

    def _as_targets(self, y: Array, weights: Array) -> Targets:
        raise NotImplementedError

    def _screen(self, rows: Array, y: Array, weights: Array, times: Array | None) -> Array:
        """Return the weights, with 0 for any row that is not to be learned from."""
        return weights

    def _calibrate(self, evidence: Evidence, workers: Workers) -> Any:
        raise NotImplementedError

    def _account(self, queries: Queries, indices: Array, scores: Array) -> Account:
        """``scores`` are the rule's for the training rows at ``indices``."""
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
        check_flag("novelty_fallback", self.novelty_fallback)
        check_count("n_steps", self.n_steps, allow_none=True)
        check_count("n_folds", self.n_folds)
        check_count("max_exact_rows", self.max_exact_rows)
        if self.n_folds < 2:
            raise ValueError("n_folds must be at least 2, so that some rows are held out.")
        if not 10 <= self.max_exact_rows <= MOST_EXACT_ROWS:
            raise ValueError(
                f"max_exact_rows must be from 10 to {MOST_EXACT_ROWS:,}, not {self.max_exact_rows}."
            )

    def fit(
        self,
        X: SamplesLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        groups: ArrayLike | str | None = None,
    ) -> Self:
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
        groups : array-like of shape (n_samples,) or str, optional
            Each row's patient, customer or site, or the name of the column that holds it. The model
            is then trained, chosen and calibrated for new groups. There must be at least three.

        Returns
        -------
        self
            The fitted model.
        """
        with unchanged_on_error(self), start_workers(self.n_jobs) as workers:
            self._check_parameters()
            X, y, sample_weight, groups = in_memory(X, y, sample_weight, groups)
            weights = check_weights(sample_weight, len(frame := as_frame(X)), "row")
            validate_data(self, frame, skip_check_array=True)
            outputs, weights = self._read_y(y, weights)
            self.n_outputs_ = outputs.shape[1]
            codes, group_columns = find_groups(groups, frame, weights)
            asked = getattr(self.encoder, "kinds", None) or {}
            group_columns = [name for name in group_columns if name not in asked]
            self._rows, locations = self._fit_encoder(X, outputs, weights, codes, group_columns)
            self._cells = plain_cells(frame, self.encoder_.kinds_, group_columns)
            self._timeline = Timeline.find(self.time, self.encoder_, self._rows, locations, weights)
            self.time_ = self._timeline and list(self.encoder_.kinds_)[self._timeline.place]
            times = self._timeline.training_times(locations) if self._timeline else None
            weights = self._screen(self._rows, outputs, weights, times)
            unedited = self.encoder_._without_edits(X, self._rows) if codes is None else self._rows
            kept, self._places, self._units = arrange(self._rows, unedited, outputs, weights, codes)
            del unedited
            self._rows, is_used = self._rows[kept], self._places >= 0
            weights = np.bincount(self._places[is_used], weights[is_used])
            targets = self._as_targets(outputs[kept], weights)._replace(groups=self._units)
            self._weights, generator = targets.weights, make_generator(self.random_state)
            selection = select(self._rows, targets, self, generator, workers)
            self._keep(selection, weights)
            self._surprises = learn_surprises(self.encoder_, self._rows, self._units)
            times = None if times is None else times[kept]
            evidence = self._gather_evidence(selection, targets, times, generator, workers)
            self._reach = evidence.reach
            self._calibration = self._calibrate(evidence, workers)
        return self

    def _gather_evidence(
        self,
        selection: Selection,
        targets: Targets,
        times: Array | None,
        generator: np.random.Generator,
        workers: Workers,
    ) -> Evidence:
        points, held, units = self._points, selection.held, self._units
        squares, nearest = nearest_supports(
            self._predictor, points, points[held], N_NEAREST, workers, (units, units[held])
        )
        remoteness, zeros = np.sqrt(squares[:, 0]), np.zeros(len(held))
        strangers = predict_strangers(points, targets, selection.kernel, generator, workers)
        forecasts = None
        if self._timeline and times is not None:
            training = self._rows, targets, selection, self.max_exact_rows
            forecasts = forecast(self._timeline, times, *training, generator, workers)
        later = forecasts.late().distances if forecasts else remoteness
        reach = Reach.learn(remoteness, later, points, strangers.distance)
        standing = reach.novelty(remoteness), remoteness, zeros, zeros, zeros, zeros
        queries = Queries(points[held], selection.scores, nearest, *standing)
        return Evidence(points, targets, held, queries, reach, strangers, forecasts)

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

    def _fit_encoder(
        self,
        X: SamplesLike,
        y: Array,
        weights: Array,
        groups: Array | None,
        group_columns: list[str],
    ) -> tuple[Array, Array]:
        self.encoder_ = clone(self.encoder or self._default_encoder())
        if group_columns:
            kinds = dict.fromkeys(group_columns, "ignored") | dict(self.encoder_.kinds or {})
            self.encoder_.set_params(kinds=kinds)
        if self.n_features_in_ - len(self.encoder_.kinds or ()) > MOST_COLUMNS:
            raise ValueError(
                f"X has {self.n_features_in_:,} columns, past the limit of {MOST_COLUMNS:,} "
                "features. Drop columns, or reduce them first with PCA."
            )
        self.encoder_._fit(X, weights, groups, lambda: (y, is_classifier(self)))
        n_features = len(self.encoder_.source_columns_)
        if max(len(weights), 8 * n_features) * n_features > MOST_ENCODED_ENTRIES:
            raise ValueError(
                f"{len(weights):,} rows of {n_features:,} encoded features are past the limit of "
                f"{MOST_ENCODED_ENTRIES:,} numbers or 16,384 features. Drop columns, or pass "
                "encoder=TableEncoder(n_bins=..., max_categories=...) with smaller values."
            )
        return self.encoder_._encode(X, np.float32)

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
            return self._scores(self._embed_encoded(rows))

        self.feature_importances_ = column_importances(
            predict, self.encoder_.source_columns_, self.n_features_in_, self._rows, weights
        )

    def _encode(self, X: SamplesLike) -> tuple[Array, Array]:
        """Return the encoded rows, and the locations of their numbers in the training ranges."""
        check_is_fitted(self, "learner_")
        rows, locations = self.encoder_._encode(X, np.float32, type(self).__name__)
        return self._timeline.stop(rows) if self._timeline else rows, locations

    def _embed_encoded(self, rows: Array) -> Array:
        return embed_rows(self.learner_, rows).astype(np.float64)

    def _embed(self, X: SamplesLike) -> Array:
        return self._embed_encoded(self._encode(X)[0])

    def _horizons(self, locations: Array) -> Array:
        return self._timeline.horizons(locations) if self._timeline else np.zeros(len(locations))

    def _nearest_supports(self, points: Array) -> tuple[Array, Array]:
        """Return the distance to the nearest training row, and the nearest few."""
        with start_workers(self.n_jobs) as workers:
            found = nearest_supports(self._predictor, self._points, points, N_NEAREST, workers)
        return np.sqrt(found[0][:, 0]), found[1]

    def _queries(self, rows: Array, locations: Array) -> Queries:
        points, reach = self._embed_encoded(rows), self._reach
        distances, nearest = self._nearest_supports(points)
        horizons, beyond = self._horizons(locations), overshoots(locations)
        if self._timeline:
            # Later rows have their own calibration, which allows for the usual drift.
            beyond[np.ix_(horizons > 0, self._timeline.columns)] = 0
            distances[horizons > 0] /= reach.drift
        effects = np.sqrt(self.feature_importances_)
        remoteness = reach.remoteness(distances, beyond * np.clip(2 * effects, LEAST_EFFECT, 1))
        novelty = reach.novelty(remoteness)
        remoteness *= self.novelty_fallback
        overshoot = (beyond * effects).max(axis=1) * (horizons == 0) * self.novelty_fallback
        surprises = self._surprising_cells(rows, locations) * self.novelty_fallback
        unknown, blank = reach.unknown_share(remoteness), surprises**2 @ self.feature_importances_
        standing = novelty, remoteness, unknown, blank[:, None], overshoot, horizons
        return Queries(points, self._scores(points), nearest, *standing)

    def _surprising_cells(self, rows: Array, locations: Array) -> Array:
        return blank_cells(self.encoder_, rows, locations) * self._surprises

    def novelty(self, X: SamplesLike) -> Array:
        """Score how unlike the training rows each row is.

        Parameters
        ----------
        X : table
            Rows with the columns of the fit.

        Returns
        -------
        ndarray of shape (n_samples,)
            The share of held-out rows that lay nearer to a training row than this one does, in the
            learned distance. A number far outside its training range counts as distance too. The
            scores are about uniform on new rows like the training rows, and near 1 far from them.
            A new level or a gap scores near 1 too, in a column where held-out rows had none.
        """
        rows, locations = self._encode(X)
        distances = self._nearest_supports(self._embed_encoded(rows))[0]
        by_distance = self._reach.novelty(self._reach.remoteness(distances, overshoots(locations)))
        return np.maximum(by_distance, self._surprising_cells(rows, locations).max(axis=1))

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
        """Show the most similar training rows, how they differ, and what they contribute.

        Parameters
        ----------
        X : table
            Rows with the columns of the fit.
        n_neighbors : int, default=5
            How many training rows to show for each.

        Returns
        -------
        Explanation
            Its ``to_frame()`` is a table of each query and its similar rows, with their own values,
            their parts in the prediction, and each column's share of each distance.
        """
        rows, locations = self._encode(X)
        queries = self._queries(rows, locations)
        distances, indices = self._nearest(queries.points, n_neighbors)
        places, kinds = self._places[indices], self.encoder_.kinds_
        shares = np.empty((indices.size, self.n_features_in_))
        asked = np.arange(indices.size) // n_neighbors
        for block in row_blocks(indices.size, 2048):
            pairs = rows[asked[block]], self._rows[places.ravel()[block]]
            shares[block] = distance_shares(
                self.learner_, self.encoder_.source_columns_, self.n_features_in_, *pairs
            )
        training = self._points, Targets(self._weights[:, None], self._weights, None, self._units)
        with start_workers(self.n_jobs) as workers:
            weights = neighbor_weights(self._predictor, *training, queries.points, places, workers)
        weights /= np.bincount(self._places[self._places >= 0])[places]  # copies were merged
        scores = self._scores(self._points[places.ravel()].astype(np.float64))
        account = self._account(queries, indices, scores.reshape(*indices.shape, -1))
        contributions = weights[..., None] * account.values
        remainders = {"rest": account.output - contributions.sum(axis=1)}
        remainders |= {name: each for name, each in account.additions.items() if each.any()}
        labels, own = self._labels[indices], self.encoder_.format_.align(X, type(self).__name__)
        return Explanation(
            indices,
            distances,
            labels,
            shares.reshape(*indices.shape, -1),
            list(kinds),
            weights,
            contributions.reshape(labels.shape),
            (account.output[:, None] - account.outputs).reshape(labels.shape),
            {name: each.reshape(labels[:, 0].shape) for name, each in remainders.items()},
            account.predictions,
            {
                name: side_by_side(cells, self._cells.get(name), indices)
                for name, cells in plain_cells(own, kinds, self._cells).items()
            },
        )

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        tags.target_tags.multi_output = True
        return tags
