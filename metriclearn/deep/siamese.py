"""This module holds the estimator with one network."""

from functools import partial
from typing import Any, Self

from numpy.typing import ArrayLike
from sklearn.utils.validation import check_is_fitted, validate_data

from metriclearn._typing import Array, SamplesLike
from metriclearn._validation import (
    check_complete,
    check_indices,
    check_pair_labels,
    check_weights,
    encode_labels,
    unchanged_on_error,
)
from metriclearn.deep._base import BaseSiamese, Supervise
from metriclearn.deep._readers.samples import (
    BatchLoader,
    DatasetField,
    as_samples,
    count,
    kind_of,
    labels_within,
)
from metriclearn.deep._supervision import (
    LabelSupervision,
    MatchSupervision,
    PairSupervision,
    TripletSupervision,
)
from metriclearn.deep._towers import Tower, build_tower


class Siamese(BaseSiamese):
    """A Siamese network learns an embedding in which similar samples lie near each other.

    Samples are rows of numbers, images (arrays, files, PIL images or a torch Dataset), strings
    or lists of tokens. Embeddings are float32. See :doc:`/siamese`.

    Parameters
    ----------
    network : str, Pretrained or torch.nn.Module, default="auto"
        The network to train. "auto" takes "mlp" for tables, "cnn" for images, "text" for strings
        and "sequence" for lists of tokens. "linear" is one layer. A module is copied, and never
        trained in place.
    n_components : int or None, default=128
        The length of an embedding. A module with another output width gets a linear layer, and
        None keeps its width.
    normalize : bool, default=True
        Whether to scale each embedding to length 1.
    loss : str, default="supcon"
        One of "supcon", "multi_similarity", "triplet", "contrastive", "cosine", "logistic" and
        "chi2". The last two also train a head for ``score_embeddings``.
    margin : float, optional
        The margin of the loss. Each loss has its own default, and "logistic" and "chi2" have none.
    mining : {"semi-hard", "hard", "all"}, default="semi-hard"
        Which triplets of a labelled batch count, for ``loss="triplet"``.
    remine_every : int, optional
        The number of steps between searches of the whole training set for hard negatives, which
        later batches then include. It needs class labels. By default there is no such search.
    classification_weight : float, default=0.0
        The weight of an added cross-entropy loss on the classes. It needs class labels.
    width : int, optional
        The number of hidden units or channels in a built-in network. Each has its own default.
    image_size : int or tuple of (height, width), optional
        The size to which images are resized. The default is their median size, which built-in
        networks reduce to at most 64 pixels a side.
    augment : "auto", False or callable, default="auto"
        The function applied to each training batch. "auto" is
        :class:`~metriclearn.deep.Augmentation` for images, and none for other samples.
    batch_size : int, default=128
        The number of samples in a batch, in training and in ``transform``.
    n_per_class : int, default=4
        The number of samples of each class in a batch. It is raised where classes are few.
    learning_rate : float, optional
        The peak of a schedule that rises briefly and falls to zero. Each network has its default.
    max_epochs : int, optional
        The limit on epochs. With neither limit, a fit takes 30 epochs, or 150 steps if that is
        more.
    max_time : float, optional
        The limit in seconds. The schedule ends at whichever limit comes first. Computing frozen
        features does not count. A fit that the clock bounds is not reproducible.
    early_stopping : bool, default=False
        Whether to hold out validation data, stop when its score no longer improves, and restore
        the weights of the best epoch.
    validation_fraction : float, default=0.1
        The share of the data that early stopping holds out.
    n_iter_no_change : int, default=10
        The number of epochs without improvement after which early stopping ends the fit.
    warm_start : bool, default=False
        Whether to train the last fit's network further, with its vocabulary and scaling, on a new
        schedule.
    checkpoint : str or path, optional
        A file that keeps the state of the fit, and from which the same fit resumes.
        See :doc:`/large_problems`, also for training under ``torchrun``.
    checkpoint_every : int, default=500
        The number of steps between checkpoints.
    device : str or torch.device, default="auto"
        Where the network runs. "auto" takes a GPU if there is one, other than Apple's "mps".
        ``transform`` uses the CPU if the device is absent.
    n_jobs : int, optional
        The number of threads for distances and for the search for hard negatives. The network
        follows ``torch.set_num_threads``.
    verbose : bool, default=False
        Whether to show a progress bar.
    random_state : int, RandomState or Generator, optional
        The seed of the initial weights, the batches and the augmentation.

    Attributes
    ----------
    network_ : torch.nn.Module
        The trained network, on the CPU.
    head_ : VerificationLoss or None
        The trained head of the "logistic" or "chi2" loss.
    history_ : list of dict
        One entry for each epoch, with "epoch", "seconds", "loss" and, under early stopping,
        "validation_score".
    best_validation_score_ : float or None
        The chance that a held-out similar pair is nearer than a dissimilar one, at the best epoch.
        It is None without early stopping.
    n_iter_ : int
        The number of epochs, of which the last may be partial.
    n_steps_ : int
        The number of optimiser steps.
    n_features_in_ : int
        The number of columns, if X was a table.
    feature_names_in_ : ndarray of str
        The names of the columns, if X was a table that had them.

    References
    ----------
    Chopra, Hadsell and LeCun (2005). Learning a Similarity Metric Discriminatively, with
    Application to Face Verification. CVPR.

    Schroff, Kalenichenko and Philbin (2015). FaceNet: A Unified Embedding for Face Recognition and
    Clustering. CVPR.

    Khosla et al. (2020). Supervised Contrastive Learning. NeurIPS.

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
            validate_data(self, check_complete(samples), accept_sparse="csr")
        return samples

    def _check_columns(self, samples: Any) -> None:
        if hasattr(self, "n_features_in_") and kind_of(samples) == "table":
            validate_data(self, check_complete(samples), accept_sparse="csr", reset=False)

    def _build_towers(self, domains: list[Any]) -> list[tuple[Tower, BatchLoader]]:
        return [build_tower(self.network, domains[0], self._requested_config(), self._image_size())]

    def fit(self, X: SamplesLike, y: ArrayLike | None = None) -> Self:
        """Learn from class labels.

        Parameters
        ----------
        X : samples
            A table, a collection of images, strings or lists of tokens, or the path of a folder
            with one subfolder of images for each class.
        y : array-like of shape (n_samples,)
            The class of each sample. It may be left out if X is such a folder, or a Dataset of
            ``(sample, label)``.

        Returns
        -------
        self
            The fitted estimator.
        """
        with unchanged_on_error(self):
            samples = self._training_samples(X)
            _, codes = encode_labels(labels_within(X, samples) if y is None else y, count(samples))
            sizes = self.batch_size, self.n_per_class
            self._train([samples], partial(LabelSupervision, codes, *sizes))
        return self

    def fit_pairs(
        self,
        X: SamplesLike,
        pairs: ArrayLike,
        same: ArrayLike,
        sample_weight: ArrayLike | None = None,
    ) -> Self:
        """Learn from pairs that are marked similar or dissimilar. Both kinds weigh the same.

        If all pairs are similar, the negatives of a row are the other rows of X, less its known
        matches and their matches.

        Parameters
        ----------
        X : samples
            A table, or a collection of images, strings or lists of tokens.
        pairs : array-like of int, of shape (m, 2)
            Row indices into X.
        same : array-like of shape (m,)
            Booleans, 0 and 1, or -1 and +1. True and 1 mean similar.
        sample_weight : array-like of shape (m,), optional
            A weight of 0 drops a pair, and a weight of 2 repeats it.

        Returns
        -------
        self
            The fitted estimator.
        """
        with unchanged_on_error(self):
            samples = self._training_samples(X)
            listed = check_indices("pairs", pairs, 2, count(samples))
            similar = check_pair_labels(same, len(listed))
            weights = check_weights(sample_weight, len(listed))
            supervise: Supervise
            if weights[~similar].any():
                supervise = partial(PairSupervision, listed, similar, weights, self.batch_size)
            else:
                supervise = partial(
                    MatchSupervision, listed, weights, count(samples), self.batch_size
                )
            self._train([samples], supervise)
        return self

    def fit_triplets(
        self, X: SamplesLike, triplets: ArrayLike, sample_weight: ArrayLike | None = None
    ) -> Self:
        """Learn from triplets.

        Parameters
        ----------
        X : samples
            A table, or a collection of images, strings or lists of tokens.
        triplets : array-like of int, of shape (m, 3)
            Row indices into X: anchor, positive, negative.
        sample_weight : array-like of shape (m,), optional
            A weight of 0 drops a triplet, and a weight of 2 repeats it.

        Returns
        -------
        self
            The fitted estimator.
        """
        with unchanged_on_error(self):
            samples = self._training_samples(X)
            listed = check_indices("triplets", triplets, 3, count(samples))
            weights = check_weights(sample_weight, len(listed))
            self._train([samples], partial(TripletSupervision, listed, weights, self.batch_size))
        return self

    def _embed(self, X: SamplesLike) -> Array:
        check_is_fitted(self, "network_")
        samples = as_samples(X)
        self._check_columns(samples)
        return self._embed_domain(samples, 0)
