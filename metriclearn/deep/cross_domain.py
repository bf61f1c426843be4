"""This module holds the estimator with two towers."""

import inspect
from collections.abc import Callable
from dataclasses import KW_ONLY, replace
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from sklearn.base import clone
from sklearn.utils.validation import check_is_fitted
from torch.nn import functional

from metriclearn._samples import count
from metriclearn._typing import Array, SamplesLike
from metriclearn._validation import (
    check_flag_or_auto,
    check_option,
    encode_labels,
    unchanged_on_error,
)
from metriclearn.base import estimator_parameters
from metriclearn.deep._base import BaseSiamese
from metriclearn.deep._parameters import check_network
from metriclearn.deep._readers.samples import (
    BatchLoader,
    as_samples,
    evenly_spaced_rows,
    kind_to_fit,
)
from metriclearn.deep._towers import Tower, TowerConfig, build_tower, share_tower
from metriclearn.deep._training.plan import Labelled
from metriclearn.deep._training.supervision import LabelSupervision, Supervision
from metriclearn.deep.augmentation import Augmentation
from metriclearn.deep.siamese import Siamese

DOMAINS = ("a", "b")
# With fewer pairs, pixels could find the partners by chance.
MIN_ALIGNED_PAIRS = 16
# Position tells aligned objects apart, so each image moves only slightly on its own.
FOR_ALIGNED = Augmentation(
    shift=0.02, rotation=2.0, scale=0.02, shear=0.02, flip=False, class_warp=0.025
)


def _pixel_patterns(loader: BatchLoader) -> torch.Tensor:
    images = loader.take(evenly_spaced_rows(loader.n_rows, 100)).mean(dim=1, keepdim=True)
    rows = functional.adaptive_avg_pool2d(images, 32).flatten(1)
    rows = functional.normalize(rows - rows.mean(dim=1, keepdim=True))
    return functional.normalize(rows - rows.mean(dim=0))


def _look_aligned(first: BatchLoader, second: BatchLoader) -> bool:
    """Return whether the correlation of their pixels alone finds most images' partners."""
    if first.n_rows < MIN_ALIGNED_PAIRS:
        return False
    found = (_pixel_patterns(first) @ _pixel_patterns(second).T).abs().argmax(dim=1)
    return bool((found == torch.arange(len(found))).float().mean() > 0.5)


def _labelled(X_a: SamplesLike, X_b: SamplesLike, y: Any, y_b: Any = None) -> Labelled:
    domains = [as_samples(X_a), as_samples(X_b)]
    n_a, n_b = map(count, domains)
    if y_b is not None:
        (names_a, in_a), (names_b, in_b) = encode_labels(y, n_a), encode_labels(y_b, n_b)
        if not set(names_a) & set(names_b):
            raise ValueError("y and y_b have no class in common.")
        return Labelled(domains, *encode_labels([*names_a[in_a].tolist(), *names_b[in_b].tolist()]))
    if n_a != n_b:
        raise ValueError(
            f"X_a has {n_a} rows and X_b has {n_b}. Pair them row by row, or pass y_b."
        )
    names, codes = encode_labels(np.arange(n_a) if y is None else y, n_a)
    return Labelled(domains, names, np.tile(codes, 2), np.tile(np.arange(n_a), 2))


def _with_shared_parameters(estimator: Any) -> Any:
    """Put the documentation of Siamese's parameters before that of the estimator's own."""
    if estimator.__doc__ and Siamese.__doc__:
        heading = "Parameters\n----------\n"
        shared = inspect.cleandoc(Siamese.__doc__).partition(heading)[2].partition("\n\n")[0]
        shared = shared.partition("\nauxiliary_weight :")[0]  # the rest is Siamese's own
        own = inspect.cleandoc(estimator.__doc__)
        estimator.__doc__ = own.replace(heading, f"{heading}{shared}\n") + "\n"
    return estimator


@_with_shared_parameters
@estimator_parameters
class CrossDomainSiamese(BaseSiamese):
    """A two-tower network embeds two kinds of sample, such as sketches and photos, in one space.

    In ``paired_distances(A, B)`` and ``pairwise_distances(A, B)``, A is of the first domain and B
    of the second. See :doc:`/siamese`.

    Parameters
    ----------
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
    network_type_, width_, image_size_, pixel_range_, mirror_, augment_, input_noise_ : tuple
        What the parameters of the network and its input came to, for each tower.
    head_, loss_, history_, best_epoch_, best_validation_score_, n_iter_, n_steps_ : object
        As for :class:`~metriclearn.Siamese`.
    optimizer_, learning_rate_, weight_decay_, scheduler_, max_epochs_, device_, precision_ : object
        What the parameters of the optimisation came to.
    margin_, n_per_class_ : object
        What the parameters of the loss and the batches came to.
    early_stopping_, validation_split_, scoring_, score_tolerance_, refit_ : object
        What the parameters of the validation came to.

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

    def _build_towers(
        self, domains: list[Any], requested: TowerConfig
    ) -> list[tuple[Tower, BatchLoader]]:
        first, second = domains
        kind = kind_to_fit(first)
        may_share = self.network_b is None and kind == kind_to_fit(second)
        if self.shared == "auto":
            self.shared_ = may_share and kind != "table"
        elif self.shared and not may_share:
            raise ValueError(
                "shared=True needs one kind of sample in both domains, and no network_b."
            )
        else:
            self.shared_ = bool(self.shared)
        images = self._image_options()
        if self.shared_ and kind in ("text", "sequence", "tree"):
            tower, _ = build_tower(self.network, [*first, *second], requested, images)
            return [(tower, tower.reader.open(samples)) for samples in domains]
        built = build_tower(self.network, first, requested, images)
        if self.shared_:
            return [built, share_tower(built[0], second, images)]
        network = self.network if self.network_b is None else self.network_b
        check_network("network_b", network)
        requested = replace(requested, n_components=built[0].config.n_components)
        return [built, build_tower(network, second, requested, images)]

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
            self.aligned_ = may_warp and has_default_augment and _look_aligned(first, second)
        elif self.aligned and not may_warp:
            raise ValueError(
                "aligned=True needs paired images without y, and the built-in augmentation "
                "in both towers."
            )
        else:
            self.aligned_ = bool(self.aligned)
        if not self.aligned_:
            return augmentations
        augment = clone(FOR_ALIGNED if has_default_augment else self.augment)
        return [augment.set_params(class_warp=augment.class_warp or FOR_ALIGNED.class_warp)] * 2

    def _check_columns(self, samples: Any, domain: str) -> None:
        expected = self._columns[DOMAINS.index(domain)]
        if expected and list(map(str, getattr(samples, "columns", expected))) != expected:
            raise ValueError(f"Domain {domain!r} must have the fit's columns, in the same order.")

    def _fit(
        self, data: Labelled, X_val: Any, y_val: Any, is_partial: bool = False, classes: Any = None
    ) -> Self:
        with unchanged_on_error(self):
            self._check_parameters()
            validation = None
            if X_val is not None or y_val is not None:
                if not (isinstance(X_val, tuple | list) and len(X_val) == 2):
                    raise ValueError("X_val must hold the rows of both domains, as (A, B).")
                validation = _labelled(X_val[0], X_val[1], y_val)
            if not ((is_partial or self.warm_start) and hasattr(self, "network_")):
                self._columns = [list(map(str, getattr(X, "columns", []))) for X in data.domains]
            for part in filter(None, (data, validation)):
                for samples, domain in zip(part.domains, DOMAINS, strict=True):
                    self._check_columns(samples, domain)
            self._train(data, validation, is_partial, classes)
        return self

    def fit(
        self,
        X_a: SamplesLike,
        X_b: SamplesLike,
        y: ArrayLike | None = None,
        *,
        y_b: ArrayLike | None = None,
        X_val: Any = None,
        y_val: ArrayLike | None = None,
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
        X_val : tuple of (samples, samples), optional
            Paired validation rows of the two domains, which are scored after each epoch.
        y_val : array-like, optional
            The class of each validation pair. By default each object is its own class.

        Returns
        -------
        self
            The fitted estimator.
        """
        return self._fit(_labelled(X_a, X_b, y, y_b), X_val, y_val)

    def partial_fit(
        self,
        X_a: SamplesLike,
        X_b: SamplesLike,
        y: ArrayLike | None = None,
        *,
        y_b: ArrayLike | None = None,
        classes: ArrayLike | None = None,
        X_val: Any = None,
        y_val: ArrayLike | None = None,
    ) -> Self:
        """Train for one more epoch on these samples, as :meth:`Siamese.partial_fit` does.

        Parameters
        ----------
        X_a, X_b : samples
            The two domains. Row i of each shows one object, unless ``y_b`` is given.
        y : array-like of shape (n_samples_a,), optional
            The class of each row. By default each object is its own class.
        y_b : array-like of shape (n_samples_b,), optional
            The classes of X_b, if its rows are not paired with those of X_a.
        classes : array-like, optional
            All the classes that will come, for a loss that has weights for each.
        X_val : tuple of (samples, samples), optional
            Paired validation rows of the two domains, which are scored after each epoch.
        y_val : array-like, optional
            The class of each validation pair. By default each object is its own class.

        Returns
        -------
        self
            The fitted estimator.
        """
        if y is None and self._learns_classes():
            raise ValueError("This loss has weights for each class, so partial_fit needs y.")
        return self._fit(_labelled(X_a, X_b, y, y_b), X_val, y_val, True, classes)

    def _embed(self, X: SamplesLike, domain: str = "a") -> Array:
        check_is_fitted(self, "network_")
        check_option("domain", domain, DOMAINS)
        samples = as_samples(X, self._towers[DOMAINS.index(domain)].reads_images)
        self._check_columns(samples, domain)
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
