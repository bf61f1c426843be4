"""The recursive feature machine."""

from dataclasses import KW_ONLY
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from metriclearn._lazy import in_memory
from metriclearn._linalg import content_keys, dense, take_rows
from metriclearn._threads import Workers, start_workers
from metriclearn._typing import Array, SamplesLike
from metriclearn._validation import (
    check_count,
    check_flag,
    check_option,
    make_generator,
    unchanged_on_error,
)
from metriclearn.base import LinearLearner, estimator_parameters
from metriclearn.kernel_machine import (
    KernelMetric,
    MetricTrainer,
    Targets,
    class_targets,
    holds_classes,
    number_targets,
    read_classes,
    read_numbers,
)
from metriclearn.linear._prior import choose_prior
from metriclearn.linear._working_basis import MOST_DIMENSIONS, WorkingBasis

# Batches are drawn from a dense sample of the rows that holds at most this many numbers.
MOST_SAMPLE_ENTRIES = 2**25


@estimator_parameters
class RFM(LinearLearner):
    """A Mahalanobis distance learned through a kernel machine, for classes or numbers.

    The machine is kernel ridge regression f, on one-hot classes or standardised numbers, with::

        k(u, v) = exp(-(‖L (u - v)‖ / bandwidth) ** exponent)

    The fit has three stages. Each works on batches of a few hundred rows, so its cost depends
    little on the number of rows.

    1. The recursive feature machine fits f, and sets the diagonal of A = LᵀL to the square root of
       that of the average gradient outer product Σᵢ ∇f(xᵢ) ∇f(xᵢ)ᵀ.
    2. Gradient descent on the leave-one-out loss of f refines that diagonal, the bandwidth, the
       exponent and the ridge.
    3. Unless ``diagonal``, A gains the eight leading eigenvectors of the outer product, and
       descent refines all of it.

    See :doc:`/tables`.

    Parameters
    ----------
    center : bool, default=False
        Subtract ``mean_`` in ``transform``. Distances stay the same, and survive a cast to float32
        even if a feature lies far from zero.
    diagonal : bool, default=False
        Learn only a weight for each feature. Otherwise A is a diagonal plus a matrix of low rank.
    n_components : int, optional
        Keep this many rows of L, those of most variance. Defaults to the number of features.
    target_type : {"auto", "classes", "numbers"}, default="auto"
        What y holds. "auto" reads whole numbers as classes if at most 10 differ, or if they are
        consecutive and each occurs more than once. Text and booleans are always classes.
    prior : {"diagonal", "isotropic"}, default="diagonal"
        Start from Euclidean distance on standardised features ("diagonal") or on the features as
        given ("isotropic").
    n_rounds : int, default=1
        The number of rounds of the first stage.
    n_steps : int, optional
        The number of steps of the second stage. The third takes half as many. Defaults to one for
        every 40 rows, but at least 80 and at most 800.
    random_state : int, RandomState, Generator or None, default=0
        The seed of the batches.

    Attributes
    ----------
    components_ : ndarray of shape (n_components, n_features)
        The map L, whose outputs fall in variance. If ``diagonal``, each row scales one feature.
    bandwidth_, exponent_, ridge_ : float
        The kernel and the ridge that were learned with the full L.
    target_type_ : str
        "classes" or "numbers".
    n_steps_ : int
        The number of steps of the second stage.
    prior_ : str
        The kind of prior that was used.
    mean_, var_ : ndarray of shape (n_features,)
        The mean and the variance of each feature in the fit.
    n_features_in_ : int
        The number of features in the fit.
    feature_names_in_ : ndarray of str
        Their names, if X had column names.

    References
    ----------
    Radhakrishnan, Beaglehole, Pandit and Belkin (2024). Mechanism for feature learning in neural
    networks and backpropagation-free machine learning models. Science 383, 1461-1467.

    Rasmussen and Williams (2006). Gaussian Processes for Machine Learning, section 5.4. MIT Press.

    Examples
    --------
    >>> import numpy as np
    >>> from metriclearn import RFM
    >>> X = np.random.default_rng(0).normal(size=(100, 5))
    >>> L = RFM(diagonal=True, n_components=1).fit(X, np.sin(2 * X[:, 3])).components_
    >>> np.flatnonzero(L)
    array([3])
    """

    _: KW_ONLY
    diagonal: bool = False
    n_components: int | None = None
    target_type: str = "auto"
    prior: str = "diagonal"
    n_rounds: int = 1
    n_steps: int | None = None
    random_state: Any = 0

    _learns_from_classes = False
    _stored = ("bandwidth_", "exponent_", "ridge_", "target_type_", "n_steps_")

    def fit(self, X: SamplesLike, y: ArrayLike) -> Self:
        """Learn from classes or numbers.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The training rows.
        y : array-like of shape (n_samples,) or (n_samples, n_outputs)
            A class or a number for each row and output.

        Returns
        -------
        self
            The fitted learner.
        """
        with unchanged_on_error(self), start_workers(1) as workers:
            self._check_parameters()
            X, y = in_memory(X, y)
            X, n_components = self._validate_training_samples(X)
            if not self.diagonal and X.shape[1] > MOST_DIMENSIONS:
                raise ValueError(
                    f"A full matrix is limited to {MOST_DIMENSIONS:,} features, and X has "
                    f"{X.shape[1]:,}. Set diagonal=True, or reduce them with PCA or TruncatedSVD."
                )
            targets, generator = (
                self._read_targets(y, X.shape[0]),
                make_generator(self.random_state),
            )
            # Shuffling the rows must not change the result.
            order = np.lexsort((content_keys(targets.values), content_keys(X)))
            order = generator.permutation(order)[: MOST_SAMPLE_ENTRIES // X.shape[1]]
            sample = dense(take_rows(X, order))
            scales = choose_prior(sample, self.prior, None, workers).scales
            inputs = ((sample - sample.mean(axis=0)) * scales).astype(np.float32)
            trainer = MetricTrainer(inputs, targets.take(order), generator, self.n_steps)
            metric = trainer.diagonal(self.n_rounds)
            metric = metric if self.diagonal else trainer.full(metric)
            self._store(sample, scales, metric, n_components)
            self._store_settings(targets, trainer.n_steps)
        return self

    def _check_parameters(self) -> None:
        check_flag("diagonal", self.diagonal)
        check_option("target_type", self.target_type, ("auto", "classes", "numbers"))
        check_option("prior", self.prior, ("diagonal", "isotropic"))
        check_count("n_rounds", self.n_rounds)
        check_count("n_steps", self.n_steps, allow_none=True)

    def _read_targets(self, y: ArrayLike | None, n_rows: int) -> Targets:
        if self.target_type == "classes" or (self.target_type == "auto" and holds_classes(y)):
            classes, codes = read_classes(y, n_rows)
            return class_targets(codes, np.array(list(map(len, classes))), np.ones(n_rows))
        numbers = read_numbers(y, n_rows).reshape(n_rows, -1)
        if (numbers == numbers[0]).all():
            raise ValueError("y is the same in every row, so there is no distance to learn.")
        return number_targets(numbers, np.ones(n_rows))

    def _store(self, X: Array, scales: Array, metric: KernelMetric, n_components: int) -> None:
        """Set the map, from a metric on the features times ``scales``."""
        if self.diagonal:
            weights = scales * metric.scales
            order = np.argsort(-weights * X.std(axis=0), kind="stable")[:n_components]
            self.components_ = np.zeros((n_components, len(weights)))
            self.components_[np.arange(n_components), order] = weights[order]
        else:
            factor = np.vstack([np.diag(metric.scales), metric.directions.T])[:, scales > 0]
            basis = WorkingBasis(X, scales, Workers(), reduce=False)
            self.components_ = basis.components(np.linalg.qr(factor).R, n_components)
        kernel = metric.kernel
        self.bandwidth_, self.exponent_ = kernel.bandwidth, kernel.exponent
        self.ridge_ = kernel.ridge

    def _store_settings(self, targets: Targets, n_steps: int) -> None:
        self.target_type_ = "numbers" if targets.n_classes is None else "classes"
        self.prior_, self.n_steps_ = self.prior, n_steps

    def _adopt(self, X: Array, targets: Targets, metric: KernelMetric, n_steps: int) -> Self:
        """Become the fitted learner of a metric that was trained elsewhere, on the rows X."""
        X, n_components = self._validate_training_samples(X[:: 1 + len(X) // MOST_DIMENSIONS])
        self._store(X, np.ones(X.shape[1]), metric, n_components)
        self._store_settings(targets, n_steps)
        return self
