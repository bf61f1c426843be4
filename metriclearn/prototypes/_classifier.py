"""The classifier that compares a sample with the prototypes of each class."""

import warnings
from collections.abc import Iterator
from dataclasses import KW_ONLY
from functools import partial
from os import PathLike
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import softmax
from sklearn.base import BaseEstimator, ClassifierMixin, clone
from sklearn.pipeline import Pipeline
from sklearn.utils import Tags, get_tags
from sklearn.utils.validation import check_is_fitted, has_fit_parameter, validate_data

from metriclearn._lazy import in_memory
from metriclearn._models import check_model, embed, has_two_domains, is_empty, is_frozen
from metriclearn._samples import as_indexable, copies_among, count, take
from metriclearn._typing import Array, SamplesLike
from metriclearn._validation import (
    check_complete,
    check_number,
    encode_labels,
    make_generator,
    read_labels,
    unchanged_on_error,
)
from metriclearn.base import LinearLearner, estimator_parameters
from metriclearn.prototypes._prototypes import PrototypeTable, prototypes_by_class
from metriclearn.prototypes._temperature import best_temperature, cross_validated, prior_temperature
from metriclearn.validation import find_copies, join_units, read_groups

# partial_fit calibrates again when the rows have grown by this factor, so that its cost stays low.
GROWTH = 1.1


def _without_linear_learner(model: Any) -> Any:
    if isinstance(model, Pipeline):
        return Pipeline([(name, _without_linear_learner(step)) for name, step in model.steps])
    needs_positives = isinstance(model, LinearLearner) and get_tags(model).target_tags.required
    return None if needs_positives else model


def _fitted(model: Any, X: Any, y: Array, groups: Array | None) -> Any:
    if len(set(y)) == len(y):
        # A network can still learn from the noise that it adds to two copies of a sample.
        model, twice = _without_linear_learner(model), np.arange(len(y)).repeat(2)
        X, y, groups = take(X, twice), y[twice], None
    model = clone(model, safe=False)
    if hasattr(model, "fit"):
        takes_groups = groups is not None and has_fit_parameter(model, "groups")
        model.fit(X, y, **({"groups": groups} if takes_groups else {}))
    return model


@estimator_parameters
class PrototypeClassifier(ClassifierMixin, BaseEstimator):
    """A classifier for few examples of each class, which takes new classes without training again.

    It embeds the examples, and sums up each class by a prototype: its mean, and the directions in
    which its examples vary, along which a difference counts less. A large class gets several. A
    sample goes to the class of the nearest prototype. See :doc:`/transfer`.

    Parameters
    ----------
    model : estimator, optional
        Any learner or encoder, or a Pipeline that ends in one. ``fit`` trains a copy, unless it is
        a ``FrozenEstimator`` or needs no fit. With None, the samples are embeddings.
    alpha : float, default=0.5
        The ridge on a prototype's scatter, as a share of the examples' mean squared distance from
        their prototypes. A large one compares with the means alone.
    temperature : float or "auto", default="auto"
        A class's probability is proportional to its squared distance to the power of
        ``-1 / temperature``. "auto" calibrates it on held-out examples. For that, a model that
        learns is fitted once more, or up to three times if there are fewer than 450 examples.
    random_state : int, RandomState or Generator, default=0
        The seed of the folds for calibration.

    Attributes
    ----------
    model_ : estimator or None
        The fitted copy of ``model``. If no class had two examples, a linear learner had nothing to
        learn from, and is left out.
    classes_ : ndarray of shape (n_classes,)
        The sorted classes.
    class_count_ : ndarray of shape (n_classes,)
        The number of examples of each class.
    temperature_ : float
        The temperature of the probabilities.
    n_features_in_ : int
        The number of columns, if X was a table.
    feature_names_in_ : ndarray of str
        The names of the columns, if X was a table that had them.

    References
    ----------
    Snell, Swersky and Zemel (2017). Prototypical Networks for Few-shot Learning. NeurIPS.

    Vincent and Bengio (2001). K-Local Hyperplane and Convex Distance Nearest Neighbor Algorithms.
    NeurIPS.

    Examples
    --------
    >>> from metriclearn import PrototypeClassifier
    >>> classifier = PrototypeClassifier().fit([[0, 0], [0, 1], [5, 5]], ["low", "low", "high"])
    >>> classifier.partial_fit([[9, 0]], ["right"]).predict([[1, 0], [8, 1]]).tolist()
    ['low', 'right']
    """

    _stored = (
        *("model_", "classes_", "class_count_", "temperature_", "_embeddings", "_codes"),
        *("_groups", "_alpha", "_n_learned", "_learned_temperature", "_n_calibrated"),
        *("n_features_in_?", "feature_names_in_?"),
    )
    _transient = ("_by_class", "_table")

    model: Any = None
    _: KW_ONLY
    alpha: float = 0.5
    temperature: float | str = "auto"
    random_state: Any = 0

    def _check_parameters(self) -> None:
        check_model("model", self.model)
        if has_two_domains(self.model):
            raise ValueError("model must embed one kind of sample, but it has two domains.")
        check_number("alpha", self.alpha)
        if self.temperature != "auto":
            check_number("temperature, unless 'auto',", self.temperature)

    def _embed(self, X: SamplesLike, reset: bool = False) -> Array:
        if self.model_ is None:
            X = validate_data(self, check_complete(X), accept_sparse="csr", reset=reset)
        elif is_empty(X):
            raise ValueError("X has no samples.")
        return embed(self.model_, X)

    def _summarise(self, kept: dict[int, Any], rows: Any = slice(None)) -> None:
        self._by_class = kept | prototypes_by_class(self._embeddings[rows], self._codes[rows])
        self._table = PrototypeTable.of(self._by_class, self._alpha)

    def _set_classes(self, classes: Array, codes: Array) -> None:
        self.classes_, self._codes = classes, codes
        self.class_count_ = np.bincount(codes, minlength=len(classes))

    def _units(self, copies: Array) -> Array:
        """Join the last rows' copies with their groups, and give earlier rows the unit -1."""
        n_earlier = len(self._codes) - len(copies)
        return np.append(np.full(n_earlier, -1), join_units(copies, self._groups[n_earlier:]))

    def _cross_validate(self, embed_without: Any, copies: Array) -> float:
        data = self._codes, self._units(copies), self._alpha, make_generator(self.random_state)
        evidence = cross_validated(embed_without, *data)
        return best_temperature(evidence, prior_temperature(self._table))

    def _embed_without(self, X: Any, has_groups: bool, held: Array) -> Array | None:
        kept = np.setdiff1d(np.arange(len(self._codes)), held)
        model = clone(self.model, safe=False)
        if isinstance(model, BaseEstimator):  # a checkpoint belongs to the fit on all the rows
            names = [name for name in model.get_params() if name.split("__")[-1] == "checkpoint"]
            model.set_params(**dict.fromkeys(names))
        y, groups = self.classes_[self._codes[kept]], self._groups[kept] if has_groups else None
        try:
            with warnings.catch_warnings(action="ignore"):  # the first fit has given them
                return embed(_fitted(model, take(X, kept), y, groups), X)
        except ValueError:  # the model took all the rows, so these are too few for it
            return None

    def _calibrate(self) -> None:
        """Score the rows that the model has not learned from, and pool that with the others'."""
        later, n_rows = self._embeddings[self._n_learned :], len(self._codes)
        if self.temperature != "auto":
            self.temperature_ = float(self.temperature)
            return
        self.temperature_, self._n_calibrated = self._learned_temperature, n_rows
        if len(later):
            found = self._cross_validate(lambda _: self._embeddings, find_copies(later))
            self.temperature_ *= (found / self.temperature_) ** (len(later) / n_rows)

    def _start(self, X: Any, classes: Array, codes: Array, groups: ArrayLike | None) -> None:
        self.__dict__.pop("n_features_in_", None)
        self.__dict__.pop("feature_names_in_", None)
        has_groups, self._alpha = groups is not None, float(self.alpha)
        self._groups = np.arange(len(codes)) if groups is None else read_groups(groups, len(codes))
        self.model_ = _fitted(self.model, X, classes[codes], self._groups if has_groups else None)
        for name in ("n_features_in_", "feature_names_in_"):
            if hasattr(self.model_, name):
                setattr(self, name, getattr(self.model_, name))
        self._embeddings = self._embed(X, reset=True).copy()
        self._set_classes(classes, codes)
        self._summarise({})
        self._n_learned = 0 if is_frozen(self.model_) else len(codes)
        self._learned_temperature, self._n_calibrated = prior_temperature(self._table), 0
        if self._n_learned and self.temperature == "auto":
            # The model has drawn its own rows together, so their distances would look too good.
            embed_without = partial(self._embed_without, X, has_groups)
            self._learned_temperature = self._cross_validate(embed_without, copies_among(X))
        self._calibrate()

    def _read(self, X: SamplesLike, y: ArrayLike | None) -> tuple[Any, Any]:
        self._check_parameters()
        X, y = in_memory(X, y)
        if isinstance(X, str | PathLike):
            raise ValueError("X must list samples. For a folder, pass list_images(folder) as X, y.")
        return as_indexable(X), y

    def fit(self, X: SamplesLike, y: ArrayLike, groups: ArrayLike | None = None) -> Self:
        """Fit the model, and make these samples the only examples.

        Parameters
        ----------
        X : samples
            Samples of any kind that the model takes.
        y : array-like of shape (n_samples,)
            The class of each sample. One sample of a class is enough.
        groups : array-like of shape (n_samples,), optional
            The source of each sample, such as its author. The probabilities are then calibrated
            for new sources.

        Returns
        -------
        self
            The fitted classifier.
        """
        with unchanged_on_error(self):
            X, y = self._read(X, y)
            self._start(X, *encode_labels(y, count(X)), groups)
        return self

    def partial_fit(self, X: SamplesLike, y: ArrayLike, classes: ArrayLike | None = None) -> Self:
        """Add examples, of known classes or new ones, and leave the model as it is.

        A first call with no earlier ``fit`` has to fit the model.

        Parameters
        ----------
        X : samples
            Samples of any kind that the model takes.
        y : array-like of shape (n_samples,)
            The class of each sample.
        classes : array-like, optional
            Further classes to list in ``classes_``. Without examples, their probability is 0.

        Returns
        -------
        self
            The classifier.
        """
        with unchanged_on_error(self):
            X, y = self._read(X, y)
            names, codes = read_labels(y, count(X))
            known = getattr(self, "classes_", names[:0])
            declared = names[:0] if classes is None else read_labels(classes)[0]
            merged, places = read_labels([*names, *known, *declared])
            codes, moved = places[codes], places[len(names) :]
            if not len(known):
                self._start(X, merged, codes, None)
                return self
            self._embeddings = np.vstack([self._embeddings, self._embed(X)])
            self._groups = np.append(self._groups, self._groups.max() + 1 + np.arange(len(codes)))
            self._set_classes(merged, np.append(moved[self._codes], codes))
            earlier = {int(moved[code]): each for code, each in self._by_class.items()}
            self._summarise(earlier, np.isin(self._codes, codes))
            if len(self._codes) >= GROWTH * self._n_calibrated or self.temperature != "auto":
                self._calibrate()
        return self

    def _log_distances(self, X: SamplesLike) -> Iterator[Array]:
        check_is_fitted(self, "classes_")
        return self._table.log_distances(self._embed(in_memory(X)[0]))

    def predict(self, X: SamplesLike) -> Array:
        """Give each sample the class of its nearest prototype.

        Parameters
        ----------
        X : samples
            Samples of any kind that the model takes.

        Returns
        -------
        ndarray of shape (n_samples,)
            Labels from ``classes_``.
        """
        nearest = np.concatenate([logs.argmin(axis=1) for logs in self._log_distances(X)])
        return self.classes_[self._table.classes[nearest]]

    def predict_proba(self, X: SamplesLike) -> Array:
        """Estimate the probability of each class, taking the classes as about equally common.

        Parameters
        ----------
        X : samples
            Samples of any kind that the model takes.

        Returns
        -------
        ndarray of shape (n_samples, n_classes)
            The columns follow ``classes_``.
        """
        logs = np.vstack(list(self._log_distances(X)))
        probabilities = np.zeros((len(logs), len(self.classes_)))
        probabilities[:, self._table.classes] = softmax(logs / -self.temperature_, axis=1)
        return probabilities

    def _restore_state(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._summarise({})

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        if hasattr(self.model, "__sklearn_tags__"):
            tags.input_tags = get_tags(self.model).input_tags
        else:
            tags.input_tags.sparse = True
        return tags
