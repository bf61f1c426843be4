"""This module holds the estimator with one network."""

from dataclasses import KW_ONLY
from functools import partial
from typing import Any, Self

from numpy.typing import ArrayLike
from sklearn.utils.validation import check_is_fitted, validate_data

from metriclearn._lazy import in_memory
from metriclearn._samples import count
from metriclearn._typing import Array, SamplesLike
from metriclearn._validation import (
    check_complete,
    check_indices,
    check_number,
    check_pair_labels,
    check_weights,
    encode_labels,
    unchanged_on_error,
)
from metriclearn.base import estimator_parameters
from metriclearn.deep._auxiliary import Auxiliary, kind_of_head, predict, read_targets
from metriclearn.deep._base import BaseSiamese
from metriclearn.deep._readers.samples import (
    BatchLoader,
    DatasetField,
    as_samples,
    kind_of,
    labels_within,
)
from metriclearn.deep._towers import Tower, TowerConfig, build_tower
from metriclearn.deep._training.auxiliary import shared_features
from metriclearn.deep._training.plan import Constrained, Labelled
from metriclearn.deep._training.supervision import (
    MatchSupervision,
    PairSupervision,
    TripletSupervision,
)
from metriclearn.validation import read_groups


@estimator_parameters
class Siamese(BaseSiamese):
    """A Siamese network learns an embedding in which similar samples lie near each other.

    Samples are rows of numbers, images (arrays, files, PIL images or a folder), signals, strings,
    lists of tokens or trees, or a torch Dataset of any of those. Embeddings are float32. See
    :doc:`/siamese`, and :doc:`/training` for the rule behind each "auto" and None.

    Parameters
    ----------
    network : str, Pretrained or torch.nn.Module, default="auto"
        The network to train. "auto" takes "mlp" for tables, "cnn" for images, "signal" for time
        series, "text" for strings, "sequence" for lists of tokens, and "tree" for nested tuples
        and ``ast`` nodes. "tree" also reads strings of Python. "linear" is one layer. A module is
        copied, and never trained in place.
    n_components : int, "auto" or None, default="auto"
        The length of an embedding. A module with another output width gets a linear layer, and
        None keeps its width. "auto" is 128, but a head on a frozen network that stops early keeps
        a greater width, up to 2,048.
    matryoshka_dims : sequence of int, optional
        Shorter lengths that also train, so that the first numbers of an embedding work alone.
    normalize : bool, default=True
        Whether to scale each embedding to length 1.
    loss : str or callable, default="supcon"
        One of "supcon", "multi_similarity", "triplet", "contrastive", "cosine", "arcface",
        "proxy_anchor", "logistic" and "chi2". The last two also train a head for
        ``score_embeddings``. An object, such as a loss of pytorch-metric-learning, is copied and
        called as ``loss(embeddings, labels)``, and its weights train too.
    margin : float, optional
        The margin of a named loss. Each has its own default, and "logistic" and "chi2" have none.
    mining : {"semi-hard", "hard", "all"} or callable, default="semi-hard"
        Which triplets of a labelled batch count, for ``loss="triplet"``. An object, such as a miner
        of pytorch-metric-learning, is called as ``miner(embeddings, labels)`` for any loss of
        pairs or triplets.
    remine_every : int, optional
        The number of steps between searches of the whole training set for hard negatives, which
        later batches then include. It needs class labels. By default there is no such search.
    classification_weight : float, default=0.0
        The weight of an added cross-entropy loss on the classes. It needs class labels.
    width : int, optional
        The number of hidden units or channels in a built-in network. Each has its own default,
        and a head that stops early is linear.
    input_noise : float or "auto", default="auto"
        The deviation of the noise that training adds to standardised rows, signals or frozen
        features, or the share of a text's or a sequence's tokens that it hides. 0 turns it off.
    image_size : int or tuple of (height, width), optional
        The size to which images are resized. The default is their median size, which built-in
        networks reduce to at most 64 pixels a side. A pretrained model has its own.
    pixel_range : tuple of (black, white), optional
        The range of the values in arrays of images. By default it is taken from the data.
    augment : "auto", False or callable, default="auto"
        The function applied to each training batch. "auto" is
        :class:`~metriclearn.deep.Augmentation` for images, and none for other samples or for a
        pretrained model.
    mirror : bool or "auto", default="auto"
        Whether an embedding is the mean over an image and its flip. "auto" is True if training
        flipped the images.
    batch_size : int, default=128
        The number of samples in a batch, in training and in ``transform``.
    n_per_class : int, default=4
        The number of samples of each class in a batch. It is raised where classes are few.
    optimizer : {"auto", "adamw", "muon"} or callable, default="auto"
        "auto" is "muon" for the "cnn" and "signal" networks, and otherwise "adamw". A class of
        ``torch.optim``, or a ``functools.partial`` of one, is called with the parameter groups.
    learning_rate : float, optional
        The peak learning rate. The default is the network's, or that of your own optimizer.
    weight_decay : float, optional
        The decay of weight matrices. The default is the network's, or that of your own optimizer.
    backbone_lr_factor : float, default=0.03
        The share of the learning rate at which a ``Pretrained`` that is not frozen trains.
    scheduler : {"auto", "linear", "cosine", "constant"} or callable, default="auto"
        "linear" and "cosine" rise over the first 5% of the fit, and then fall. "auto" is "linear",
        or "constant" in ``partial_fit`` and for a head that stops early. A class of
        ``torch.optim.lr_scheduler``, or a ``functools.partial`` of one, is called with the
        optimizer.
    scheduler_interval : {"epoch", "step"}, default="epoch"
        How often your own scheduler steps.
    max_epochs : int, optional
        The limit on epochs. With neither limit, a fit takes 30 epochs, or 150 steps if that is
        more, or 2,000 for a head that stops early.
    max_time : float, optional
        The limit in seconds. The schedule ends at whichever limit comes first. Computing frozen
        features does not count. A fit that the clock bounds is not reproducible.
    early_stopping : bool or "auto", default="auto"
        Whether to stop when the validation score no longer improves, and restore the weights of
        the best epoch. "auto" does so if ``X_val`` is given, or for a head on a frozen network.
        With fewer than 5 classes, that head instead takes at most 10 steps.
    validation_fraction : float, default=0.1
        The share of the data that early stopping holds out, if no ``X_val`` is given.
    validation_split : {"auto", "classes", "rows"}, default="auto"
        Whether to hold out whole classes, or some rows of each.
    scoring : {"auto", "auc", "map_at_r"}, default="auto"
        The validation score. "auc" is the chance that a similar pair is nearer than a dissimilar
        one. With "map_at_r", held-out classes are searched for among the trained ones.
    n_iter_no_change : int, default=10
        The number of epochs without improvement after which early stopping ends the fit.
    score_tolerance : float or "auto", default="auto"
        Early stopping keeps the last epoch that scores within this much of the highest score.
        "auto" is 0.005 for a head on a frozen network, unless it holds out some of fewer than 20
        classes, and otherwise 0.
    refit : bool or "auto", default="auto"
        Whether to train again with the held-out data, for the best number of epochs. "auto" does
        so for a head on a frozen network.
    callbacks : callable or list of callable, optional
        Each is called after every epoch as ``callback(estimator, entry)``, with the new entry of
        ``history_``, which it may add to. It may call ``transform``, and returns True to stop.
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
    precision : {"auto", "float32", "bfloat16"}, default="auto"
        The precision of the network in training. "auto" is "bfloat16" for the CNN and pretrained
        models, where the hardware has it. Losses and ``transform`` use at least float32.
    n_workers : int, default=0
        The number of DataLoader processes that read batches ahead. It does not change the result.
    cache_size : float, default=100
        The megabytes of decoded image files that training keeps. The rest are read each time.
    n_jobs : int, optional
        The number of threads for distances and for the search for hard negatives. The network
        follows ``torch.set_num_threads``.
    verbose : bool, default=False
        Whether to show a progress bar.
    random_state : int, RandomState or Generator, optional
        The seed of the initial weights, the batches and the augmentation.
    auxiliary_weight : float, default=0.05
        The weight of all the auxiliary targets together, relative to the slope of the embedding's
        loss. With 0, they are predicted and do not change the network.
    auxiliary_kinds : dict, optional
        "category" or "number", for any auxiliary target whose values would be taken for the other.

    Attributes
    ----------
    network_ : torch.nn.Module
        The trained network, on the CPU.
    head_ : VerificationLoss or None
        The trained head of the "logistic" or "chi2" loss.
    auxiliary_kinds_ : dict
        The kind of each auxiliary target, if the last fit had some.
    loss_ : callable
        The loss, with any weights that it has learned. A saved file does not keep it.
    history_ : list of dict
        One entry for each epoch, with "epoch", "seconds", "loss", "learning_rate" and, if there is
        validation data, "validation_score". A refit adds none.
    best_epoch_ : int or None
        The epoch whose weights early stopping kept. It is 0 if no epoch improved on a head's start.
    best_validation_score_ : float or None
        The validation score at that epoch. It is None without early stopping.
    n_iter_ : int
        The number of epochs in ``history_``, of which the last may be partial.
    n_steps_ : int
        The number of optimiser steps, which after a refit are those of the refit.
    n_components_ : int
        The length of an embedding.
    network_type_, width_, image_size_, pixel_range_, mirror_, augment_, input_noise_ : object
        What the parameters of the network and its input came to, or None where they do not apply.
    optimizer_, learning_rate_, weight_decay_, scheduler_, max_epochs_, device_, precision_ : object
        What the parameters of the optimisation came to.
    margin_, n_per_class_ : object
        What the parameters of the loss and the batches came to.
    early_stopping_, validation_split_, scoring_, score_tolerance_, refit_ : object
        What the parameters of the validation came to.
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

    _stored = ("auxiliary_kinds_?", "_auxiliary_heads?")

    _: KW_ONLY
    auxiliary_weight: float = 0.05
    auxiliary_kinds: dict[Any, str] | None = None

    def _training_samples(self, X: SamplesLike, is_partial: bool = False) -> Any:
        self._check_parameters()
        check_number("auxiliary_weight", self.auxiliary_weight, allow_low=True)
        # The heads belong to the features as they were.
        self.__dict__.pop("auxiliary_kinds_", None)
        self.__dict__.pop("_auxiliary_heads", None)
        samples = as_samples(X)
        if (self.warm_start or is_partial) and hasattr(self, "network_"):
            self._check_columns(samples)
            return samples
        self.__dict__.pop("n_features_in_", None)
        self.__dict__.pop("feature_names_in_", None)
        is_table = kind_of(samples) == "table" and not isinstance(samples, DatasetField)
        if is_table and self.network not in ("sequence", "signal", "tree"):
            validate_data(self, check_complete(samples), accept_sparse="csr")
        return samples

    def _check_columns(self, samples: Any) -> None:
        if hasattr(self, "n_features_in_") and kind_of(samples) == "table":
            validate_data(self, check_complete(samples), accept_sparse="csr", reset=False)

    def _build_towers(
        self, domains: list[Any], requested: TowerConfig
    ) -> list[tuple[Tower, BatchLoader]]:
        return [build_tower(self.network, domains[0], requested, self._image_options())]

    def _labelled(self, X: SamplesLike, samples: Any, y: ArrayLike | None) -> Labelled:
        labels = labels_within(X, samples) if y is None else y
        return Labelled([samples], *encode_labels(labels, count(samples)))

    def _validation(self, X_val: SamplesLike, y_val: ArrayLike | None) -> Labelled | None:
        if X_val is None and y_val is None:
            return None
        try:
            self._check_columns(samples := as_samples(X_val))
            return self._labelled(X_val, samples, y_val)
        except ValueError as error:
            raise ValueError(f"In X_val and y_val: {error}") from error

    def fit(
        self,
        X: SamplesLike,
        y: ArrayLike | None = None,
        *,
        auxiliary: Any = None,
        groups: ArrayLike | None = None,
        X_val: SamplesLike = None,
        y_val: ArrayLike | None = None,
    ) -> Self:
        """Learn from class labels.

        Parameters
        ----------
        X : samples
            A table, a collection of images, strings or lists of tokens, or the path of a folder
            with one subfolder of images for each class.
        y : array-like of shape (n_samples,)
            The class of each sample. It may be left out if X is such a folder, or a Dataset of
            ``(sample, label)``.
        auxiliary : dict or data frame, optional
            Further targets by name, each with a class or a number for every sample, or None or NaN
            in a gap. They train the same network, and ``predict_auxiliary`` answers them.
            Cross-validation splits a frame with the rows.
        groups : array-like of shape (n_samples,), optional
            The source of each sample, such as a patient. Early stopping holds out whole groups.
        X_val, y_val : samples and array-like, optional
            Labelled validation data, which is scored after each epoch. Its classes may be new.

        Returns
        -------
        self
            The fitted estimator.
        """
        with unchanged_on_error(self):
            X, y = in_memory(X, y)
            data = self._labelled(X, self._training_samples(X), y)
            if groups is not None:
                data = data._replace(groups=read_groups(groups, len(data.codes)))
            if targets := read_targets(auxiliary, len(data.codes), self.auxiliary_kinds):
                data = data._replace(auxiliary=Auxiliary(targets, float(self.auxiliary_weight)))
            if heads := self._train(data, self._validation(X_val, y_val)).auxiliary_heads:
                self.auxiliary_kinds_ = {name: kind_of_head(head) for name, head in heads.items()}
                self._auxiliary_heads = heads
        return self

    def partial_fit(
        self,
        X: SamplesLike,
        y: ArrayLike | None = None,
        classes: ArrayLike | None = None,
        *,
        X_val: SamplesLike = None,
        y_val: ArrayLike | None = None,
    ) -> Self:
        """Train for one more epoch, on these samples.

        The optimiser carries on from the last call. The first call, or an earlier fit, sets the
        scaling, the vocabulary and the size of images. ``max_epochs``, ``max_time`` and
        ``checkpoint`` do not apply.

        Parameters
        ----------
        X : samples
            Samples of at least two classes, as for ``fit``.
        y : array-like of shape (n_samples,)
            The class of each sample. New classes may come at any time.
        classes : array-like, optional
            All the classes that will come. The first call needs them if the loss has weights for
            each class, as with "arcface", "proxy_anchor" or a ``classification_weight``.
        X_val, y_val : samples and array-like, optional
            Labelled validation data, which is scored after each epoch. Its classes may be new.

        Returns
        -------
        self
            The fitted estimator.
        """
        with unchanged_on_error(self):
            X, y = in_memory(X, y)
            data = self._labelled(X, self._training_samples(X, is_partial=True), y)
            self._train(data, self._validation(X_val, y_val), True, classes)
        return self

    def fit_pairs(
        self,
        X: SamplesLike,
        pairs: ArrayLike,
        same: ArrayLike,
        sample_weight: ArrayLike | None = None,
        *,
        X_val: SamplesLike = None,
        y_val: ArrayLike | None = None,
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
        X_val, y_val : samples and array-like, optional
            Labelled validation data, which is scored after each epoch. Its classes may be new.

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
            alike, unlike = (listed[(weights > 0) & kind] for kind in (similar, ~similar))
            supervise: partial[Any]
            if len(unlike):
                supervise = partial(PairSupervision, listed, similar, weights, self.batch_size)
            else:
                supervise = partial(
                    MatchSupervision, listed, weights, count(samples), self.batch_size
                )
            data = Constrained([samples], supervise, alike, unlike if len(unlike) else None)
            self._train(data, self._validation(X_val, y_val))
        return self

    def fit_triplets(
        self,
        X: SamplesLike,
        triplets: ArrayLike,
        sample_weight: ArrayLike | None = None,
        *,
        X_val: SamplesLike = None,
        y_val: ArrayLike | None = None,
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
        X_val, y_val : samples and array-like, optional
            Labelled validation data, which is scored after each epoch. Its classes may be new.

        Returns
        -------
        self
            The fitted estimator.
        """
        with unchanged_on_error(self):
            samples = self._training_samples(X)
            listed = check_indices("triplets", triplets, 3, count(samples))
            weights = check_weights(sample_weight, len(listed))
            supervise = partial(TripletSupervision, listed, weights, self.batch_size)
            data = Constrained([samples], supervise, listed[weights > 0, :2])
            self._train(data, self._validation(X_val, y_val))
        return self

    def _queries(self, X: SamplesLike) -> Any:
        check_is_fitted(self, "network_")
        self._check_columns(samples := as_samples(X, self._towers[0].reads_images))
        return samples

    def _embed(self, X: SamplesLike) -> Array:
        return self._embed_domain(self._queries(X), 0)

    def predict_auxiliary(self, X: SamplesLike) -> dict[Any, Array]:
        """Predict the auxiliary targets of the last fit.

        Parameters
        ----------
        X : samples
            Samples of the kind that ``fit`` was given.

        Returns
        -------
        dict of ndarray of shape (n_samples,)
            The classes or the numbers, under the name of each target.
        """
        message = "The last training of this %(name)s had no auxiliary targets. Give them to fit."
        check_is_fitted(self, "auxiliary_kinds_", msg=message)
        features = self._embed_domain(self._queries(X), 0, shared_features)
        return {name: predict(head, features) for name, head in self._auxiliary_heads.items()}
