"""Two networks into one space."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from os import PathLike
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
from metriclearn.deep._aligned import look_aligned, slight_augmentation
from metriclearn.deep._base import BaseSiamese, check_network
from metriclearn.deep._readers.samples import Source, as_samples, count, kind_of
from metriclearn.deep._supervision import Labels, Supervision
from metriclearn.deep._towers import Tower, build_tower, twin_of
from metriclearn.deep.augmentation import Augmentation

DOMAINS = ("a", "b")


class CrossDomainSiamese(BaseSiamese):
    """Encodes two kinds of sample, such as sketches and photos, into one space.

    It takes every parameter of :class:`Siamese`. In ``paired_distances(A, B)`` and
    ``pairwise_distances(A, B)``, A is of the first domain and B of the second.
    See :doc:`/cross_domain`.

    Parameters
    ----------
    network : str, Pretrained or torch.nn.Module, default="auto"
    network_b : str, Pretrained or torch.nn.Module, optional
        The second tower, if it differs from the first.
    shared : bool or "auto", default="auto"
        Whether the towers share their weights. Each still has its own scaling and batch
        statistics. "auto" shares them if both domains are pictures, text or sequences alike.
    aligned : bool or "auto", default="auto"
        Whether the two pictures of each object line up. Training then warps and mirrors them
        alike. "auto" does so if the correlation of pixels alone finds most partners.

    Attributes
    ----------
    network_ : torch.nn.ModuleList
        The two trained towers.
    shared_, aligned_ : bool

    Examples
    --------
    >>> from metriclearn import CrossDomainSiamese
    >>> words, numbers = ["one", "two", "three"], [[1.0], [2.0], [3.0]]
    >>> model = CrossDomainSiamese(random_state=0).fit(words, numbers)
    >>> model.pairwise_distances(words, numbers).argmin(axis=1)
    array([0, 1, 2])
    """

    _has_two_domains = True
    _stored = ("shared_", "aligned_", "_columns")

    def __init__(
        self,
        network: Any = "auto",
        *,
        network_b: Any = None,
        shared: bool | str = "auto",
        aligned: bool | str = "auto",
        n_components: int | None = 128,
        normalize: bool = True,
        loss: str = "supcon",
        margin: float | None = None,
        mining: str = "semi-hard",
        remine_every: int | None = None,
        classification_weight: float = 0.0,
        width: int | None = None,
        image_size: int | tuple[int, int] | None = None,
        augment: Any = "auto",
        batch_size: int = 128,
        n_per_class: int = 4,
        learning_rate: float | None = None,
        max_epochs: int | None = None,
        max_time: float | None = None,
        early_stopping: bool = False,
        validation_fraction: float = 0.1,
        n_iter_no_change: int = 10,
        warm_start: bool = False,
        checkpoint: str | PathLike | None = None,
        checkpoint_every: int = 500,
        device: Any = "auto",
        n_jobs: int | None = None,
        verbose: bool = False,
        random_state: Any = None,
    ) -> None:
        super().__init__(
            network,
            n_components=n_components,
            normalize=normalize,
            loss=loss,
            margin=margin,
            mining=mining,
            remine_every=remine_every,
            classification_weight=classification_weight,
            width=width,
            image_size=image_size,
            augment=augment,
            batch_size=batch_size,
            n_per_class=n_per_class,
            learning_rate=learning_rate,
            max_epochs=max_epochs,
            max_time=max_time,
            early_stopping=early_stopping,
            validation_fraction=validation_fraction,
            n_iter_no_change=n_iter_no_change,
            warm_start=warm_start,
            checkpoint=checkpoint,
            checkpoint_every=checkpoint_every,
            device=device,
            n_jobs=n_jobs,
            verbose=verbose,
            random_state=random_state,
        )
        self.network_b = network_b
        self.shared = shared
        self.aligned = aligned

    def _check_parameters(self) -> None:
        super()._check_parameters()
        check_flag_or_auto("shared", self.shared)
        check_flag_or_auto("aligned", self.aligned)

    def _build_towers(self, domains: list[Any]) -> list[tuple[Tower, Source]]:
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
        wanted, size = self._wanted(), self._picture_size()
        if self.shared_ and kind_of(first) in ("text", "sequence"):
            tower, _ = build_tower(self.network, [*first, *second], wanted, size)
            return [(tower, tower.reader.open(samples)) for samples in domains]
        built = build_tower(self.network, first, wanted, size)
        if self.shared_:
            return [built, twin_of(built[0], second)]
        network = self.network if self.network_b is None else self.network_b
        check_network("network_b", network)
        wanted = replace(wanted, n_components=built[0].blueprint.n_components)
        return [built, build_tower(network, second, wanted, size)]

    def _augmentations(
        self, built: list[tuple[Tower, Source]], supervision: Supervision
    ) -> list[Callable | None]:
        assert isinstance(supervision, Labels)
        changes = super()._augmentations(built, supervision)
        first, second = (source for _, source in built)
        has_default_augment = self.augment in ("auto", True)
        # In a larger class, a shared warp would give the label away.
        is_paired = np.array_equal(supervision.codes, np.tile(np.arange(first.n_rows), 2))
        may_warp = is_paired and all(isinstance(change, Augmentation) for change in changes)
        if self.aligned == "auto":
            self.aligned_ = may_warp and has_default_augment and look_aligned(first, second)
        elif self.aligned and not may_warp:
            raise ValueError(
                "aligned=True needs paired pictures without y, and the built-in augmentation "
                "in both towers."
            )
        else:
            self.aligned_ = bool(self.aligned)
        if self.aligned_ and has_default_augment:
            return [slight_augmentation(), slight_augmentation()]
        return changes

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
            Row i of each shows one object, unless ``y_b`` is given.
        y : array-like of shape (n_samples_a,), optional
            The class of each row. By default each object is its own class.
        y_b : array-like of shape (n_samples_b,), optional
            The classes of X_b, if its rows are not paired with those of X_a.

        Returns
        -------
        self
        """
        with unchanged_on_error(self):
            self._check_parameters()
            domains = [as_samples(X_a), as_samples(X_b)]
            n_a, n_b = map(count, domains)
            if y_b is not None:
                (names_a, in_a), (names_b, in_b) = encode_labels(y, n_a), encode_labels(y_b, n_b)
                if not set(names_a) & set(names_b):
                    raise ValueError("y and y_b have no class in common.")
                _, codes = encode_labels(np.concatenate([names_a[in_a], names_b[in_b]]))
            elif n_a == n_b:
                codes = np.tile(encode_labels(np.arange(n_a) if y is None else y, n_a)[1], 2)
            else:
                raise ValueError(
                    f"X_a has {n_a} rows and X_b has {n_b}. Pair them row by row, or pass y_b."
                )
            sizes, is_b = (self.batch_size, self.n_per_class), np.arange(n_a + n_b) >= n_a
            self._train(domains, partial(Labels, codes, *sizes, domains=is_b))
            self._columns = [list(map(str, getattr(X, "columns", []))) for X in domains]
        return self

    def _embed(self, X: SamplesLike, domain: str = "a") -> Array:
        check_is_fitted(self, "network_")
        check_option("domain", domain, DOMAINS)
        samples, expected = as_samples(X), self._columns[DOMAINS.index(domain)]
        if expected and list(map(str, getattr(samples, "columns", expected))) != expected:
            raise ValueError(f"Domain {domain!r} must have the fit's columns, in the same order.")
        return self._encode(samples, DOMAINS.index(domain))

    def _embed_other(self, B: SamplesLike) -> Array:
        return self._embed(B, "b")

    def transform(self, X: SamplesLike, domain: str = "a") -> Array:
        """Encode samples of one domain.

        Parameters
        ----------
        X : samples
        domain : {"a", "b"}, default="a"

        Returns
        -------
        ndarray of shape (n_samples, n_components)
        """
        return self._embed(X, domain)
