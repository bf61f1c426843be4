"""One network with shared weights."""

from typing import Any, Self

from numpy.typing import ArrayLike
from sklearn.utils.validation import check_is_fitted, validate_data

from metriclearn._typing import Array, SamplesLike
from metriclearn._validation import (
    check_indices,
    check_pair_labels,
    check_weights,
    encode_labels,
    unchanged_on_error,
)
from metriclearn.deep._base import BaseSiamese
from metriclearn.deep._readers.samples import (
    DatasetField,
    Source,
    as_samples,
    count,
    kind_of,
    labels_within,
)
from metriclearn.deep._supervision import Labels, Pairs, Triplets
from metriclearn.deep._towers import Tower, build_tower


class Siamese(BaseSiamese):
    """A neural network that encodes similar samples near each other. See :doc:`/siamese`.

    Samples are rows of numbers, pictures (arrays, files, PIL images or a torch Dataset), strings
    or lists of tokens. Encodings are float32.

    Parameters
    ----------
    network : str, Pretrained or torch.nn.Module, default="auto"
        "auto" takes "mlp" for tables, "cnn" for pictures, "text" for strings and "sequence" for
        lists of tokens. "linear" is one layer. A module is copied, and never trained in place.
    n_components : int or None, default=128
        The length of an encoding. A module with another width gets a linear layer, and None keeps
        its width.
    normalize : bool, default=True
        Scale each encoding to length 1.
    loss : str, default="supcon"
        Also "multi_similarity", "triplet", "contrastive", "cosine", "logistic" or "chi2".
    margin : float, optional
        Defaults to the loss's own. "logistic" and "chi2" have none.
    mining : {"semi-hard", "hard", "all"}, default="semi-hard"
        Which triplets of a labelled batch count, for ``loss="triplet"``.
    remine_every : int, optional
        Every so many steps, encode the training set, and from then on draw negatives from each
        row's closest rows of other classes. Needs labels.
    classification_weight : float, default=0.0
        The weight of an added cross-entropy head. Needs labels.
    width : int, optional
        The width of a built-in network. Each has its own default.
    image_size : int or (height, width), optional
        Defaults to the pictures' median size, which built-in networks reduce to at most 64 a side.
    augment : "auto", False or callable, default="auto"
        Applied to each training batch. "auto" is :class:`~metriclearn.deep.Augmentation` for
        pictures.
    batch_size : int, default=128
        Samples in a batch, in training and in ``transform``.
    n_per_class : int, default=4
        Samples of each class in a batch, or more where classes are few.
    learning_rate : float, optional
        The peak of a schedule that rises briefly and falls to zero. Each network has its default.
    max_epochs : int, optional
        With neither limit, a fit takes 30 epochs, or 150 steps if that is more.
    max_time : float, optional
        Seconds. The schedule ends at whichever limit comes first. Computing frozen features does
        not count. A fit that the clock bounds is not reproducible.
    early_stopping : bool, default=False
        Hold data out, stop when its score no longer improves, and keep the best weights.
    validation_fraction : float, default=0.1
    n_iter_no_change : int, default=10
        Epochs without improvement before stopping early.
    warm_start : bool, default=False
        Train the last fit's network further, with its vocabulary and scaling, on a new schedule.
    checkpoint : str or path, optional
        A file that keeps the state of the fit, and from which the same fit resumes.
        See :doc:`/large_problems`, also for training under ``torchrun``.
    checkpoint_every : int, default=500
        Steps between checkpoints.
    device : str or torch.device, default="auto"
        "auto" takes a GPU if there is one. ``transform`` uses the CPU if the device is absent.
    n_jobs : int, optional
        Threads for distances and re-mining. The network follows ``torch.set_num_threads``.
    verbose : bool, default=False
        Show a progress bar.
    random_state : int, RandomState or Generator, optional

    Attributes
    ----------
    network_ : torch.nn.Module
        The trained network, on the CPU.
    head_ : VerificationLoss or None
        The trained head of "logistic" or "chi2".
    history_ : list of dict
        "epoch", "seconds", "loss" and, with early stopping, "validation_score".
    best_validation_score_ : float or None
        The chance that a held-out similar pair is nearer than a dissimilar one.
    n_iter_ : int
        Epochs, of which the last may be partial.
    n_steps_ : int
    n_features_in_ : int
        Only for tables.
    feature_names_in_ : ndarray of str
        Only for tables with column names.

    Examples
    --------
    >>> from metriclearn import Siamese
    >>> texts = ["card lost", "lost my card", "reset pin", "pin forgotten"]
    >>> Siamese(max_epochs=5).fit(texts, [0, 0, 1, 1]).transform(["my pin"]).shape
    (1, 128)
    """

    def _training_samples(self, X: SamplesLike) -> Any:
        self._check_parameters()
        samples = as_samples(X)
        if self.warm_start and hasattr(self, "network_"):
            self._check_columns(samples)
            return samples
        self.__dict__.pop("n_features_in_", None)
        self.__dict__.pop("feature_names_in_", None)
        is_table = kind_of(samples) == "table" and not isinstance(samples, DatasetField)
        if is_table and self.network != "sequence":
            validate_data(self, samples, accept_sparse="csr")
        return samples

    def _check_columns(self, samples: Any) -> None:
        if hasattr(self, "n_features_in_"):
            validate_data(self, samples, accept_sparse="csr", reset=False)

    def _build_towers(self, domains: list[Any]) -> list[tuple[Tower, Source]]:
        return [build_tower(self.network, domains[0], self._wanted(), self._picture_size())]

    def fit(self, X: SamplesLike, y: ArrayLike | None = None) -> Self:
        """Learn from class labels.

        Parameters
        ----------
        X : samples
        y : array-like of shape (n_samples,)
            May be left out if X is a Dataset of ``(sample, label)``.

        Returns
        -------
        self
        """
        with unchanged_on_error(self):
            samples = self._training_samples(X)
            _, codes = encode_labels(labels_within(X) if y is None else y, count(samples))
            sizes = self.batch_size, self.n_per_class
            self._train([samples], lambda *rest: Labels(codes, *sizes, *rest))
        return self

    def fit_pairs(
        self,
        X: SamplesLike,
        pairs: ArrayLike,
        same: ArrayLike,
        sample_weight: ArrayLike | None = None,
    ) -> Self:
        """Learn from pairs that are marked similar or dissimilar. Both kinds weigh the same.

        Parameters
        ----------
        X : samples
        pairs : array-like of int, of shape (m, 2)
            Row indices into X.
        same : array-like of shape (m,)
            Booleans, 0 and 1, or -1 and +1. True and 1 mean similar.
        sample_weight : array-like of shape (m,), optional
            A weight of 0 drops a pair, and a weight of 2 repeats it.

        Returns
        -------
        self
        """
        with unchanged_on_error(self):
            samples = self._training_samples(X)
            listed = check_indices("pairs", pairs, 2, count(samples))
            marks = check_pair_labels(same, len(listed)), check_weights(sample_weight, len(listed))
            self._train([samples], lambda *rest: Pairs(listed, *marks, self.batch_size, *rest))
        return self

    def fit_triplets(
        self, X: SamplesLike, triplets: ArrayLike, sample_weight: ArrayLike | None = None
    ) -> Self:
        """Learn from triplets.

        Parameters
        ----------
        X : samples
        triplets : array-like of int, of shape (m, 3)
            Row indices into X: anchor, positive, negative.
        sample_weight : array-like of shape (m,), optional
            A weight of 0 drops a triplet, and a weight of 2 repeats it.

        Returns
        -------
        self
        """
        with unchanged_on_error(self):
            samples = self._training_samples(X)
            listed = check_indices("triplets", triplets, 3, count(samples))
            weights = check_weights(sample_weight, len(listed))
            self._train([samples], lambda *rest: Triplets(listed, weights, self.batch_size, *rest))
        return self

    def _embed(self, X: SamplesLike) -> Array:
        check_is_fitted(self, "network_")
        samples = as_samples(X)
        self._check_columns(samples)
        return self._encode(samples, 0)
