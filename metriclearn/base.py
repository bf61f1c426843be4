"""The base classes, which give every learner the same methods."""

import warnings
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any, TypeVar, dataclass_transform

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import Tags, check_array
from sklearn.utils.validation import check_is_fitted, validate_data

from metriclearn import distances
from metriclearn._kernels.metric import compiled_distance
from metriclearn._lazy import check_repeats, in_fixed_order, in_memory, is_lazy
from metriclearn._linalg import BLOCK_ENTRIES, column_moments, dense, map_rows, squared_norms
from metriclearn._optional import require
from metriclearn._threads import row_blocks
from metriclearn._typing import Array, Samples, SamplesLike
from metriclearn._validation import (
    check_complete,
    check_count,
    check_flag,
    check_number,
    has_gaps_or_text,
)
from metriclearn.solvers.solution import History, Solution

# Sparse input with no more entries than this is faster to treat as dense.
MOST_ENTRIES_DENSIFIED = 2**22
# components_ may take 2 GiB.
MOST_COMPONENT_ENTRIES = 2**28
# Between these, the estimated rounding error is added to the gap. Above them, no gap is claimed.
LEAST_ROUNDING, MOST_ROUNDING = 1e-10, 1e-3

Estimator = TypeVar("Estimator", bound=type)


@dataclass_transform(eq_default=False)
def estimator_parameters(estimator: Estimator) -> Estimator:
    """Write an estimator's ``__init__`` from its annotated names, as a dataclass does."""
    dataclass(eq=False, repr=False)(estimator)
    return estimator


class MetricLearner(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """A transformer after which Euclidean distance is the learned distance."""

    _has_two_domains = False
    _learns_from_classes = True
    # What a saved file keeps. Each subclass lists only what it adds, and "?" marks the optional.
    _stored: tuple[str, ...] = ("n_features_in_?", "feature_names_in_?")

    def _embed(self, X: SamplesLike) -> Array:
        """Return the embeddings as an array, whatever ``set_output`` asks of ``transform``."""
        raise NotImplementedError

    def _embed_other(self, B: SamplesLike) -> Array:
        """Embed the second side of a comparison, which may be another domain."""
        return self._embed(B)

    def _validate_numbers(self, X: SamplesLike, **options: Any) -> Samples:
        """Return the samples in float64, or name the remedy for a table that is not all numbers."""
        try:
            return validate_data(
                self, check_complete(X), accept_sparse="csr", dtype=np.float64, **options
            )
        except (TypeError, ValueError) as error:
            if not has_gaps_or_text(X):
                raise
            if options.get("reset") is False:  # wrong columns are the likelier cause
                validate_data(self, X, reset=False, skip_check_array=True)
            cause = str(error).partition("\n")[0].removesuffix(".")
            raise ValueError(
                f"{type(self).__name__} needs numbers with no gaps ({cause:.200}). For a table "
                "with text, dates or missing values, put TableEncoder first, as in "
                f"make_pipeline(TableEncoder(), {type(self).__name__}())."
            ) from error

    def transform(self, X: SamplesLike) -> Array:
        """Map samples to the learned space.

        Parameters
        ----------
        X : samples
            Samples of the kind that ``fit`` was given.

        Returns
        -------
        ndarray of shape (n_samples, n_components)
            The embeddings.
        """
        return self._embed(X)

    def paired_distances(self, A: SamplesLike, B: SamplesLike) -> Array:
        """Compute the learned distance, not squared, from each row of A to the same row of B.

        Parameters
        ----------
        A, B : samples
            Two sets of as many samples, of the kind that ``fit`` was given.

        Returns
        -------
        ndarray of shape (n_pairs,)
            The distances.
        """
        (A, B), n_jobs = in_memory(A, B), getattr(self, "n_jobs", None)
        return distances.paired_distances(self._embed(A), self._embed_other(B), n_jobs=n_jobs)

    def pairwise_distances(self, A: SamplesLike, B: SamplesLike | None = None) -> Array:
        """Compute the learned distance, not squared, from every row of A to every row of B.

        Parameters
        ----------
        A : samples
            Samples of the kind that ``fit`` was given.
        B : samples, optional
            Further samples. Defaults to A.

        Returns
        -------
        ndarray of shape (n_a, n_b)
            The distances.
        """
        others = None if B is None else self._embed_other(B)
        n_jobs = getattr(self, "n_jobs", None)
        return distances.pairwise_distances(self._embed(A), others, n_jobs=n_jobs)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        return tags


class MahalanobisDistance:
    """The function ``f(u, v) = ‖L (u - v)‖``, as an object that pickles and that Numba can call."""

    def __init__(self, components: Array) -> None:
        self.components = components

    @property
    def _numba_type_(self) -> Any:
        """Let compiled code, such as UMAP's neighbour search, call a compiled twin."""
        if "_compiled" not in vars(self):
            self._compiled = compiled_distance(self.components)
        return self._compiled[1]

    def __reduce__(self) -> tuple[type, tuple[Array]]:
        return type(self), (self.components,)

    def __call__(self, u: ArrayLike, v: ArrayLike, squared: bool = False) -> float:
        first, second = (np.asarray(dense(row), dtype=np.float64).ravel() for row in (u, v))
        if not len(first) == len(second) == self.components.shape[1]:
            raise ValueError(
                f"u and v must each hold {self.components.shape[1]} features, "
                f"not {len(first)} and {len(second)}."
            )
        mapped = self.components @ (first - second)
        return float(mapped @ mapped if squared else np.sqrt(mapped @ mapped))


def _map_block(rows: Samples, components: Array, origin: Array | None) -> Array:
    rows = check_array(check_complete(rows), accept_sparse="csr", ensure_min_samples=0)
    return map_rows(rows, components, origin)


@estimator_parameters
class _Centring:
    """The parameter that every linear learner has."""

    _: KW_ONLY
    center: bool = False


class LinearLearner(_Centring, MetricLearner):
    """A learner whose ``transform`` is ``X @ components_.T``, less the mean if ``center``."""

    _stored: tuple[str, ...] = ("n_features_in_", "components_", "prior_", "mean_?", "var_?")

    components_: Array
    n_components: int | None
    n_features_in_: int

    def _default_components(self, X: Samples) -> int:
        return X.shape[1]

    def _validate_training_samples(self, X: SamplesLike) -> tuple[Samples, int]:
        """Return the samples in float64, and the number of components to learn."""
        check_count("n_components", self.n_components, allow_none=True)
        check_flag("center", self.center)
        X = self._validate_numbers(in_fixed_order(X), order="C", ensure_min_samples=2)
        n_rows, n_features = X.shape
        n_components = self.n_components or self._default_components(X)
        if n_components > n_features:
            raise ValueError(f"n_components={n_components} exceeds the {n_features} features of X.")
        if n_components * n_features > MOST_COMPONENT_ENTRIES:
            raise ValueError(
                f"A {n_components:,} × {n_features:,} matrix is past the limit of 2 GiB. Set "
                f"n_components to at most {MOST_COMPONENT_ENTRIES // n_features:,}, or reduce the "
                "features first with PCA or TruncatedSVD."
            )
        if sparse.issparse(X):
            # Many sparse operations sort their operand in place, so they get a copy.
            X = sparse.csr_array(X, copy=True)
            X.sum_duplicates()
            X = X.toarray() if n_rows * n_features <= MOST_ENTRIES_DENSIFIED else X
        self.mean_, self.var_ = column_moments(X)
        return X, n_components

    def fit_transform(self, X: SamplesLike, y: Any = None, **fit_params: Any) -> Array:
        if is_lazy(X) and y is not None:
            check_repeats(X)  # a pipeline's next step computes the result and y one by one
        return self.fit(X, y, **fit_params).transform(X)

    def _block_mapping(self) -> partial[Array]:
        check_is_fitted(self, "components_")
        origin = self._moments("center=True")[0] if self.center else None
        return partial(_map_block, components=self.components_, origin=origin)

    def _embed(self, X: SamplesLike) -> Array:
        mapping = self._block_mapping()
        if is_lazy(X) and X.ndim == 2:
            self._check_columns(X, reset=False)
            rows = X.to_dask_array() if hasattr(X, "to_dask_array") else X.rechunk({1: -1})
            shape = rows.chunks[0], (len(self.components_),)
            return rows.map_blocks(mapping, chunks=shape, meta=np.empty((0, 0)))
        if isinstance(X, np.memmap) and X.ndim == 2 and len(X):
            self._check_columns(X, reset=False)
            mapped = np.empty((len(X), len(self.components_)))
            for block in row_blocks(len(X), BLOCK_ENTRIES // X.shape[1]):
                mapped[block] = mapping(X[block])
            return mapped
        return map_rows(self._validate_numbers(X, reset=False), **mapping.keywords)

    def _check_columns(self, X: Any, reset: bool) -> None:
        """Record or compare the number and the names of the columns, without reading a row."""
        if is_lazy(X) and hasattr(X, "columns"):
            X = require("pandas", "dask").DataFrame(columns=X.columns)
        validate_data(self, X, skip_check_array=True, reset=reset)

    def _moments(self, purpose: str) -> tuple[Array, Array]:
        message = f"{purpose} needs the training rows' moments, which this %(name)s lacks. Fit it."
        check_is_fitted(self, "mean_", msg=message)
        return self.mean_, self.var_

    @property
    def feature_importances_(self) -> Array:
        """Each feature's share of how far the training rows move when its column is shuffled."""
        variances = self._moments("feature_importances_")[1]
        moves = variances * squared_norms(self.components_.T)
        return moves / (moves.sum() or 1.0)

    @property
    def n_components_(self) -> int:
        """The number of rows of ``components_``, and so of columns that ``transform`` returns."""
        check_is_fitted(self, "components_")
        return len(self.components_)

    @property
    def _n_features_out(self) -> int:
        return len(self.components_)

    def get_mahalanobis_matrix(self) -> Array:
        """Return A = LᵀL, for which the squared distance is (u - v)ᵀ A (u - v).

        Returns
        -------
        ndarray of shape (n_features, n_features)
            The positive semidefinite matrix A.
        """
        check_is_fitted(self, "components_")
        if self.n_features_in_**2 > MOST_COMPONENT_ENTRIES:
            raise ValueError(
                f"The matrix of {self.n_features_in_:,} features is past the limit of 2 GiB. "
                "Use components_ or transform instead."
            )
        return self.components_.T @ self.components_

    def get_metric(self) -> MahalanobisDistance:
        """Return the learned distance as a function of two rows.

        It pickles, and a later fit does not change it. ``transform`` is far faster for many rows.

        Returns
        -------
        callable
            The function ``f(u, v, squared=False) -> float``.
        """
        check_is_fitted(self, "components_")
        return MahalanobisDistance(self.components_.copy())

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags


class IterativeLearner(LinearLearner):
    """A linear learner that iterates to a proven gap, or if it is not convex to a local minimum."""

    _stored: tuple[str, ...] = (
        "objective_",
        "duality_gap_",
        "converged_",
        "n_iter_",
        "history_",
    )

    tol: float
    max_iter: int
    warm_start: bool
    verbose: Any

    def _check_solver_parameters(self) -> None:
        check_number("tol", self.tol, allow_low=True)
        check_count("max_iter", self.max_iter)
        check_flag("warm_start", self.warm_start)
        check_flag("verbose", self.verbose)

    def _starts_warm(self) -> bool:
        if not (self.warm_start and hasattr(self, "components_")):
            return False
        if self.components_.shape[1] != self.n_features_in_:
            raise ValueError(
                f"warm_start=True needs the {self.components_.shape[1]} features of the last fit, "
                f"but X has {self.n_features_in_}. Set warm_start=False to start afresh."
            )
        return True

    def _store(self, components: Array, solution: Solution, history: History) -> None:
        is_convex = not np.isnan(solution.gap)
        # An objective of 0 needs no bound.
        is_negligible = solution.rounding < LEAST_ROUNDING or solution.objective == 0
        slack = solution.rounding if is_convex and not is_negligible else 0.0
        slack = slack if slack <= MOST_ROUNDING else np.nan
        self.components_ = components
        self.objective_ = float(solution.objective)
        self.duality_gap_ = float(solution.gap + slack)
        self.converged_ = bool(solution.converged and slack <= self.tol)
        self.n_iter_ = history.n_iter
        self.history_ = [
            record | {"duality_gap": record["duality_gap"] + slack} for record in history.records
        ]
        if self.converged_:
            return
        if np.isnan(slack):
            problem = (
                "can prove no bound, so duality_gap_ is NaN: some features differ from a "
                "combination of others by little more than rounding error. Replace them by that "
                "difference, such as a duration for an end time, and look for huge cells."
            )
        else:
            if solution.obstacle:
                cause, remedy = solution.obstacle, "Raise tol"
            elif solution.n_iter >= self.max_iter:
                cause, remedy = f"reached max_iter={self.max_iter}", "Raise max_iter or tol"
            else:
                cause, remedy = "ran out of numerical precision", "Raise tol"
            gap = f" The duality gap is {self.duality_gap_:.2g}." if is_convex else ""
            problem = f"{cause} before meeting tol={self.tol}.{gap} {remedy}."
        warnings.warn(f"{type(self).__name__} {problem}", ConvergenceWarning, stacklevel=4)
