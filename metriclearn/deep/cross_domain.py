"""This module holds the estimator with two towers."""

from collections.abc import Callable
from dataclasses import KW_ONLY, replace
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils.validation import check_is_fitted

from metriclearn._typing import Array, SamplesLike
from metriclearn._validation import (
    check_flag_or_auto,
    check_option,
    encode_labels,
    unchanged_on_error,
)
from metriclearn.base import estimator_parameters
from metriclearn.deep._base import BaseSiamese, check_network
from metriclearn.deep._paired_warps import look_aligned, slight_augmentation
from metriclearn.deep._readers.samples import BatchLoader, as_samples, count, kind_of
from metriclearn.deep._supervision import LabelSupervision, Supervision
from metriclearn.deep._towers import Tower, build_tower, share_tower
from metriclearn.deep.augmentation import Augmentation

DOMAINS = ("a", "b")


@estimator_parameters
class CrossDomainSiamese(BaseSiamese):
    """A two-tower network embeds two kinds of sample, such as sketches and photos, in one space.

    In ``paired_distances(A, B)`` and ``pairwise_distances(A, B)``, A is of the first domain and B
    of the second. See :doc:`/cross_domain`.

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
    network_b : str, Pretrained or torch.nn.Module, optional
        The network of the second tower, if it differs from the first.
    shared : bool or "auto", default="auto"
        Whether the towers share their weights. Each still has its own scaling and batch
        statistics. "auto" shares them if both domains are images, text or sequences alike.
    aligned : bool or "auto", default="auto"
        Whether the two images of each object line up. Training then warps and flips them
        alike. "auto" does so if the correlation of pixels alone finds most partners.

    Attributes
    ----------
    network_ : torch.nn.ModuleList
        The two trained towers, on the CPU.
    shared_ : bool
        Whether the towers share their weights.
    aligned_ : bool
        Whether training warped the two images of each object alike.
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

    References
    ----------
    Radford et al. (2021). Learning Transferable Visual Models From Natural Language Supervision.
    ICML.

    Khosla et al. (2020). Supervised Contrastive Learning. NeurIPS.

    Examples
    --------
    >>> from metriclearn import CrossDomainSiamese
    >>> words, numbers = ["one", "two", "three"], [[1.0], [2.0], [3.0]]
    >>> model = CrossDomainSiamese(random_state=0).fit(words, numbers)
    >>> model.pairwise_distances(words, numbers).argmin(axis=1)
    array([0, 1, 2])
    """

    _has_two_domains = True
    _stored = ("shared_", "aligned_", "_columns")  # type: ignore[assignment]

    _: KW_ONLY
    network_b: Any = None
    shared: bool | str = "auto"
    aligned: bool | str = "auto"

    def _check_parameters(self) -> None:
        super()._check_parameters()
        check_flag_or_auto("shared", self.shared)
        check_flag_or_auto("aligned", self.aligned)

    def _build_towers(self, domains: list[Any]) -> list[tuple[Tower, BatchLoader]]:
        first, second = domains
        may_share = self.network_b is None and kind_of(first) == kind_of(second)
        if self.shared == "auto":
            self.shared_ = may_share and kind_of(first) != "table"
        elif self.shared and not may_share:
            raise ValueError(
                "shared=True needs one kind of sample in both domains, and no network_b."
            )
        else:
            self.shared_ = bool(self.shared)
        requested, size = self._requested_config(), self._image_size()
        if self.shared_ and kind_of(first) in ("text", "sequence"):
            tower, _ = build_tower(self.network, [*first, *second], requested, size)
            return [(tower, tower.reader.open(samples)) for samples in domains]
        built = build_tower(self.network, first, requested, size)
        if self.shared_:
            return [built, share_tower(built[0], second)]
        network = self.network if self.network_b is None else self.network_b
        check_network("network_b", network)
        requested = replace(requested, n_components=built[0].config.n_components)
        return [built, build_tower(network, second, requested, size)]

    def _augmentations(
        self, built: list[tuple[Tower, BatchLoader]], supervision: Supervision
    ) -> list[Callable | None]:
        assert isinstance(supervision, LabelSupervision)
        augmentations = super()._augmentations(built, supervision)
        first, second = (loader for _, loader in built)
        has_default_augment = self.augment in ("auto", True)
        # In a larger class, a shared warp would give the label away.
        is_paired = np.array_equal(supervision.codes, np.tile(np.arange(first.n_rows), 2))
        may_warp = is_paired and all(isinstance(each, Augmentation) for each in augmentations)
        if self.aligned == "auto":
            self.aligned_ = may_warp and has_default_augment and look_aligned(first, second)
        elif self.aligned and not may_warp:
            raise ValueError(
                "aligned=True needs paired images without y, and the built-in augmentation "
                "in both towers."
            )
        else:
            self.aligned_ = bool(self.aligned)
        if self.aligned_ and has_default_augment:
            return [slight_augmentation(), slight_augmentation()]
        return augmentations

    def fit(
        self,
        X_a: SamplesLike,
        X_b: SamplesLike,
        y: ArrayLike | None = None,
        *,
        y_b: ArrayLike | None = None,
    ) -> Self:
        """Learn from paired rows, or from labels that the domains share.

        Parameters
        ----------
        X_a, X_b : samples
            The two domains. Row i of each shows one object, unless ``y_b`` is given.
        y : array-like of shape (n_samples_a,), optional
            The class of each row. By default each object is its own class.
        y_b : array-like of shape (n_samples_b,), optional
            The classes of X_b, if its rows are not paired with those of X_a.

        Returns
        -------
        self
            The fitted estimator.
        """
        with unchanged_on_error(self):
            self._check_parameters()
            domains = [as_samples(X_a), as_samples(X_b)]
            n_a, n_b = map(count, domains)
            if y_b is not None:
                (names_a, in_a), (names_b, in_b) = encode_labels(y, n_a), encode_labels(y_b, n_b)
                if not set(names_a) & set(names_b):
                    raise ValueError("y and y_b have no class in common.")
                _, codes = encode_labels([*names_a[in_a].tolist(), *names_b[in_b].tolist()])
            elif n_a == n_b:
                codes = np.tile(encode_labels(np.arange(n_a) if y is None else y, n_a)[1], 2)
            else:
                raise ValueError(
                    f"X_a has {n_a} rows and X_b has {n_b}. Pair them row by row, or pass y_b."
                )
            sizes, is_b = (self.batch_size, self.n_per_class), np.arange(n_a + n_b) >= n_a
            self._train(domains, partial(LabelSupervision, codes, *sizes, domains=is_b))
            self._columns = [list(map(str, getattr(X, "columns", []))) for X in domains]
        return self

    def _embed(self, X: SamplesLike, domain: str = "a") -> Array:
        check_is_fitted(self, "network_")
        check_option("domain", domain, DOMAINS)
        samples, expected = as_samples(X), self._columns[DOMAINS.index(domain)]
        if expected and list(map(str, getattr(samples, "columns", expected))) != expected:
            raise ValueError(f"Domain {domain!r} must have the fit's columns, in the same order.")
        return self._embed_domain(samples, DOMAINS.index(domain))

    def _embed_other(self, B: SamplesLike) -> Array:
        return self._embed(B, "b")

    def transform(self, X: SamplesLike, domain: str = "a") -> Array:
        """Embed samples of one domain.

        Parameters
        ----------
        X : samples
            Samples of the kind that this domain had in ``fit``.
        domain : {"a", "b"}, default="a"
            Whether they are like ``X_a`` or like ``X_b``.

        Returns
        -------
        ndarray of shape (n_samples, n_components)
            The embeddings.
        """
        return self._embed(X, domain)
