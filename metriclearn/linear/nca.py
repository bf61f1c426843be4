"""Neighbourhood components analysis."""

from typing import Self

from numpy.typing import ArrayLike

from metriclearn._typing import SamplesLike
from metriclearn._validation import unchanged_on_error
from metriclearn.linear._fit_context import in_class_order, open_context
from metriclearn.linear._soft_neighbors import SoftNeighborLearner


class NCA(SoftNeighborLearner):
    """A map under which a randomly picked near neighbour is likely to be of the same class.

    Row i picks row j with a chance p(i, j) in proportion to exp(-‖L (xᵢ - xⱼ)‖²). It minimises::

        Σ p(i, j) over pairs of different classes
            +  alpha (tr(L A₀⁻¹ Lᵀ) - log det(L A₀⁻¹ Lᵀ) - rank)

    ``alpha=0`` is the problem of Goldberger et al. (2004). It is not convex, so ``duality_gap_``
    is NaN. The parameters and attributes not listed here are those of :class:`LMNN`.

    Parameters
    ----------
    alpha : float, default=0.3
        The strength of the pull towards the prior, which curbs overfitting.
    init : ndarray of shape (n_components, n_features), optional
        The first L. Defaults to the prior, or its most useful directions.
    tol : float, default=3e-3
        Stop once three steps have each gained less than this share of the objective.
    max_iter : int, default=500

    Examples
    --------
    >>> from sklearn.datasets import load_wine
    >>> from metriclearn import NCA
    >>> NCA(n_components=2).fit_transform(*load_wine(return_X_y=True)).shape
    (178, 2)
    """

    def fit(self, X: SamplesLike, y: ArrayLike) -> Self:
        """Learn from class labels, with X of shape (n_samples, n_features)."""
        with unchanged_on_error(self):
            self._check_parameters()
            X, n_components = self._validate_training_samples(X)
            X, classes = in_class_order(X, y)
            with open_context(self, X, self.prior, classes) as context:
                self._solve(context, classes.of_each_row()[:, 0], False, n_components)
        return self
