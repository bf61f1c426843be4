"""The gallery, which recognises samples by their distance to enrolled embeddings."""

import copy
import warnings
from typing import Any, Self

import numpy as np

from metriclearn._linalg import BLOCK_ENTRIES
from metriclearn._models import check_model, embed, embed_usable, warn_of_unusable
from metriclearn._threads import row_blocks, start_workers
from metriclearn._typing import Array, SamplesLike
from metriclearn._validation import check_count, check_flag, check_number
from metriclearn.gallery._calibration import Calibration
from metriclearn.gallery._fingerprint import Fingerprinter
from metriclearn.gallery._ids import check_ids
from metriclearn.gallery._metadata import check_metadata, check_where, passes
from metriclearn.gallery._stores import Neighbors, Query, Rows, open_store
from metriclearn.metrics import gallery_thresholds, nearest_other_ids
from metriclearn.validation import find_copies

_PARAMETERS = ("model", "threshold", "n_jobs", "store", "index", "ef_search")


class Gallery:
    """A set of enrolled embeddings that recognises their identities and rejects strangers.

    It keeps embeddings, and no raw samples. Queries may run in several threads while others enrol
    or remove, and each sees the gallery either before or after a change. See :doc:`/verification`
    and :doc:`/stores`.

    Parameters
    ----------
    model : fitted estimator or None
        Any learner, or a Pipeline that ends in one. The gallery records its fingerprint, and
        refuses to compare the embeddings of another or a refitted model. With None, X holds
        embeddings. With a ``CrossDomainSiamese``, queries are of domain "a" and enrolled samples
        of domain "b".
    threshold : float, optional
        The largest distance that is a match, for this object only. The default follows from
        the last call of :meth:`calibrate` on the store, and from how far it has grown since.
    n_jobs : int, optional
        Threads for each search.
    store : str, optional
        Where the embeddings are kept: ``"sqlite:///people.db"``, ``"postgresql://user@host/name"``
        or by default in memory. A store that does not exist is created. An SQLite URL that ends
        in ``?mode=ro`` opens the file read-only.
    index : {"flat", "hnsw"}, default="flat"
        Search exactly, or approximately by an HNSW graph. The distances are exact either way.
    ef_search : int or "auto", default="auto"
        How many candidates an HNSW search keeps. More are slower and miss less. "auto" measures
        the number that finds 97% of the ten nearest and 99% of the enrolled rows themselves, or
        with PostgreSQL takes 200.

    Attributes
    ----------
    identities : list
        Each enrolled id once, in the order of enrolment.
    fingerprint : str
        A digest of the model's weights and outputs as they are now. Saving and loading keep it.
    ef_search_ : int or None
        The number of candidates in use, or None while searches are exact.

    References
    ----------
    Phillips, Grother and Micheals (2011). Evaluation methods in face recognition. Handbook of Face
    Recognition, 2nd edition.

    Angelopoulos, Bates, Fisch, Lei and Schuster (2024). Conformal risk control. ICLR.

    Malkov and Yashunin (2020). Efficient and robust approximate nearest neighbor search using
    hierarchical navigable small world graphs. IEEE TPAMI 42(4).

    Examples
    --------
    >>> from metriclearn import Gallery
    >>> gallery = Gallery(None, threshold=1.0).enroll([[0, 0], [5, 5]], ["left", "right"])
    >>> gallery.identify([[0.5, 0], [2, 2]]).tolist()
    ['left', None]
    """

    _stored = ("calibration", "contents")

    def __init__(
        self,
        model: Any,
        *,
        threshold: float | None = None,
        n_jobs: int | None = None,
        store: str | None = None,
        index: str = "flat",
        ef_search: int | str = "auto",
    ) -> None:
        if isinstance(model, str):  # which is not quoted, since it may hold a password
            raise ValueError("model must be a learner or None, not a string. Pass a URL as store=.")
        check_model("model", model)
        self.model, self.threshold, self.n_jobs = model, threshold, n_jobs
        self.store, self.index, self.ef_search = store, index, ef_search
        self._store, self._fingerprinter = open_store(store, index, ef_search), Fingerprinter()
        if (header := self._store.header()).size:
            header.check(self.fingerprint)

    @property
    def threshold(self) -> float | None:
        """The largest distance that is a match, or None until it is set or calibrated."""
        return self._store.header().threshold if self._threshold is None else self._threshold

    @threshold.setter
    def threshold(self, value: float | None) -> None:
        if value is not None and value != np.inf:
            check_number("threshold", value, low=-np.inf)
        self._threshold = value

    def _required_threshold(self) -> float:
        if (threshold := self.threshold) is not None:
            return threshold
        if calibration := self._store.header().calibration:
            raise ValueError(
                f"The gallery has grown too far from the {calibration.size:,} embeddings with "
                "which it was calibrated to keep its false-accept rate. Call calibrate again. "
                "More people in the calibration leave more room to grow."
            )
        raise ValueError(
            "The gallery has no threshold, so it cannot tell a stranger. Call calibrate, or set "
            "threshold. If there are no strangers, threshold=float('inf') names the nearest id."
        )

    @property
    def identities(self) -> list[Any]:
        """Each enrolled id once, in the order of enrolment."""
        return self._store.identities()

    @property
    def fingerprint(self) -> str:
        """A digest of the model's weights and outputs as they are now."""
        return self._fingerprinter(self.model)

    @property
    def ef_search_(self) -> int | None:
        """The number of candidates in use, or None while searches are exact."""
        return self._store.ef_search

    def __len__(self) -> int:
        return self._store.header().size

    def __repr__(self) -> str:
        return f"Gallery({len(self):,} embeddings, threshold={self.threshold})"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _rows(self, embeddings: Array | None = None, ids: Array | None = None) -> list[Rows]:
        """Read stored rows, and check that they can be compared with the model's embeddings."""
        blocks = self._store.rows(ids)
        if (header := self._store.header()).size:
            header.check(self.fingerprint, embeddings)
        return blocks

    def _export_state(self, parameters: Any, state: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        """A file holds the rows, and not the store's URL, so that loading connects to nothing."""
        contents = [
            (embeddings, ids.tolist(), metadata.tolist() if any(metadata) else None)
            for embeddings, ids, metadata in self._rows()
        ]
        state = {"calibration": (found := self._store.header().calibration) and tuple(found)}
        parameters = parameters | {"store": None, "threshold": self._threshold}
        return parameters, state | {"contents": contents}

    def _restore_state(self, state: dict[str, Any]) -> None:
        for rows, ids, metadata in state["contents"]:
            block = (
                embed(None, rows),
                check_ids(ids, len(rows)),
                check_metadata(metadata, len(rows)),
            )
            self._store.add(Rows(*block), self.fingerprint)
        if state["calibration"]:
            self._store.set_calibration(Calibration(*state["calibration"]))

    def __getstate__(self) -> tuple[dict[str, Any], dict[str, Any]]:
        parameters = {name: getattr(self, name) for name in _PARAMETERS}
        if self.store is None:
            return self._export_state(parameters, {})
        return parameters | {"store": self._store.url, "threshold": self._threshold}, {}

    def __setstate__(self, saved: tuple[dict[str, Any], dict[str, Any]]) -> None:
        Gallery.__init__(self, **saved[0])
        if saved[1]:
            self._restore_state(saved[1])

    def copy(self, *, store: str | None = None, index: str = "flat") -> "Gallery":
        """Copy the embeddings, their ids and metadata, and the threshold to another store.

        Parameters
        ----------
        store : str, optional
            The URL of a new or empty store. The default is memory.
        index : {"flat", "hnsw"}, default="flat"
            The index of the copy.

        Returns
        -------
        Gallery
            A gallery on that store, which shares this one's model.
        """
        options: Any = {"n_jobs": self.n_jobs, "ef_search": self.ef_search}
        other = Gallery(self.model, threshold=self._threshold, store=store, index=index, **options)
        if len(other):
            raise ValueError(f"The store already holds {len(other):,} embeddings. Name a new one.")
        if blocks := self._rows():
            other._store.add(
                Rows(*map(np.concatenate, zip(*blocks, strict=True))), self.fingerprint
            )
        if calibration := self._store.header().calibration:
            other._store.set_calibration(calibration)
        return other

    def close(self) -> None:
        """Release the connection to the store. A later call connects again."""
        self._store.close()

    def enroll(self, X: SamplesLike, ids: Any, metadata: Any = None) -> Self:
        """Store the embeddings of samples, with one id for each or one id for all.

        A call that raises, even by Ctrl-C, has stored none of them. A sample with no embedding,
        such as a photo with no face, is an error.

        Parameters
        ----------
        X : samples
            In any form that the model's ``transform`` takes.
        ids : id or array-like of shape (n_samples,)
            An id is a string or a number, and may be enrolled any number of times.
        metadata : dict, list of dict or data frame, optional
            Fields to filter searches by: one dict for all samples, one for each, or columns. A
            value is a string, a number, a boolean or None.

        Returns
        -------
        self
            This gallery.
        """
        embeddings = embed(self.model, X, second_domain=True)
        count = len(embeddings)
        rows = Rows(embeddings, check_ids(ids, count), check_metadata(metadata, count))
        if count == 0:
            return self
        fingerprint, before = self.fingerprint, self._store.header()
        if self._threshold is None and before.threshold is not None:
            after = self._store.header_after(before, rows, fingerprint)
            if after.calibration and after.threshold is None:
                warnings.warn(
                    "With these samples the gallery outgrows its calibration, so identify and "
                    "verify will refuse until you call calibrate again.",
                    stacklevel=2,
                )
        self._store.add(rows, fingerprint)
        return self

    def remove(self, ids: Any) -> Self:
        """Erase every embedding of one id or several.

        Parameters
        ----------
        ids : id or array-like of ids
            If one is not enrolled, that is an error and nothing is removed.

        Returns
        -------
        self
            This gallery.
        """
        self._store.remove(check_ids(ids))
        return self

    def search(
        self,
        X: SamplesLike,
        k: int = 5,
        *,
        where: dict[str, Any] | None = None,
        distinct: bool = False,
        return_metadata: bool = False,
    ) -> tuple[Array, ...]:
        """Find the k nearest stored embeddings of each sample, or all if there are fewer.

        Parameters
        ----------
        X : samples
            In any form that the model's ``transform`` takes.
        k : int, default=5
            The number of neighbours.
        where : dict, optional
            Search only the rows whose metadata has all these values. A list allows any of its
            values, as in ``{"site": ["north", "south"], "active": True}``.
        distinct : bool, default=False
            Find the k nearest different ids, each by its nearest embedding.
        return_metadata : bool, default=False
            Return the neighbours' metadata too.

        Returns
        -------
        ids : ndarray of object, of shape (n_samples, k)
            They are None for a sample with no embedding, such as a photo with no face.
        distances : ndarray of shape (n_samples, k)
            In rising order, or infinite for such a sample. Ties go to the earlier enrolment.
        metadata : ndarray of dict, of shape (n_samples, k)
            Only if ``return_metadata`` is true.
        """
        check_count("k", k)
        check_flag("distinct", distinct)
        check_flag("return_metadata", return_metadata)
        conditions = check_where(where)
        embeddings, is_usable = embed_usable(self.model, X)
        query = Query(
            embeddings, self.fingerprint, int(k), conditions, self.n_jobs, return_metadata
        )
        if len(embeddings) == 0:
            found = Neighbors.none(0, min(k, len(self)))
        else:
            found = self._nearest_ids(query) if distinct else self._store.search(query)
        if len(embeddings) < len(is_usable):
            usable, found = found, Neighbors.none(len(is_usable), found.ids.shape[1])
            found.put(is_usable, usable)
        if return_metadata:
            return found.ids, found.distances, np.frompyfunc(copy.copy, 1, 1)(found.metadata)
        return found.ids, found.distances

    def _nearest_ids(self, query: Query) -> Neighbors:
        """Ask for ever more rows, until each query has k different ids or has seen every row."""
        k = min(query.k, max(1, len(self)))
        found, width = Neighbors.none(len(query.embeddings), k), k
        pending, n_rows = list(range(len(query.embeddings))), 4 * k
        while pending:
            asked, pending = pending, []
            for block in row_blocks(len(asked), BLOCK_ENTRIES // n_rows):
                embeddings = query.embeddings[asked[block]]
                nearest = self._store.search(query._replace(embeddings=embeddings, k=n_rows))
                for row, ids, *columns in zip(asked[block], *nearest, strict=True):
                    firsts = dict(zip(ids[::-1], range(len(ids))[::-1], strict=True))
                    places = sorted(firsts.values())[:k]
                    if len(places) < k and len(ids) == n_rows:
                        pending.append(row)
                    else:
                        chosen = Neighbors(*(column[places] for column in (ids, *columns)))
                        found.put((row, slice(len(places))), chosen)
                        width = min(width, len(places))
            n_rows *= 4
        return Neighbors(*(column[:, :width] for column in found))

    def identify(self, X: SamplesLike, *, where: dict[str, Any] | None = None) -> Array:
        """Return each sample's nearest id, or None for a stranger.

        Parameters
        ----------
        X : samples
            In any form that the model's ``transform`` takes.
        where : dict, optional
            A filter on the rows' metadata, as for :meth:`search`.

        Returns
        -------
        ndarray of object, of shape (n_samples,)
            A sample with no embedding gives None too.

        Raises
        ------
        ValueError
            If there is no threshold, or the gallery has outgrown its calibration.
        """
        threshold, (ids, distances) = self._required_threshold(), self.search(X, 1, where=where)
        if ids.size == 0:
            return np.full(len(ids), None)
        # Another writer may have enrolled in between, which tightens the threshold.
        ids[distances > min(threshold, self._required_threshold())] = None
        return ids[:, 0]

    def verify(self, X: SamplesLike, ids: Any, *, where: dict[str, Any] | None = None) -> Array:
        """Say whether each sample is within the threshold of an embedding of its claimed id.

        The comparison is exact, whatever the index.

        Parameters
        ----------
        X : samples
            In any form that the model's ``transform`` takes.
        ids : id or array-like of shape (n_samples,)
            Who each sample claims to be.
        where : dict, optional
            A filter on the rows' metadata, as for :meth:`search`.

        Returns
        -------
        ndarray of bool, of shape (n_samples,)
            A claim to an id that is not enrolled is False, as is a sample with no embedding.
        """
        threshold, conditions = self._required_threshold(), check_where(where)
        embeddings, is_usable = embed_usable(self.model, X)
        claims, accepted = check_ids(ids, len(is_usable))[is_usable], np.zeros(len(is_usable), bool)
        if len(claims) == 0:
            return accepted
        own: dict[Any, list[Array]] = {}
        for block in self._rows(embeddings, claims):
            for embedding, name, record in zip(*block, strict=True):
                if passes(record, conditions):
                    own.setdefault(name, []).append(embedding)
        stored = {name: np.array(rows, float) for name, rows in own.items()}
        accepted[is_usable] = [
            claim in stored and np.linalg.norm(stored[claim] - row, axis=1).min() <= threshold
            for row, claim in zip(embeddings, claims, strict=True)
        ]
        return accepted

    def calibrate(self, X: SamplesLike, ids: Any = None, false_accept_rate: float = 0.01) -> Self:
        """Set a threshold at which a search of the gallery admits at most this share of strangers.

        Each sample plays a stranger: it is searched against every id but its own. The rate is a
        bound on the mean over calibration sets, for new people who are like these. Use people on
        whom the model was not trained.

        The store keeps the result, for every process that opens it. As the gallery grows, the
        threshold tightens to keep the rate, for new members who are like the old. Once the people
        are too few to assure that, :meth:`identify` and :meth:`verify` refuse until the next
        calibration. No embedding of these samples is kept.

        Parameters
        ----------
        X : samples
            Samples of at least ``1 / false_accept_rate - 1`` people who are not enrolled, or of
            twice as many who are. Ten times that gives a steadier threshold, and lets the gallery
            grow tenfold.
        ids : array-like of shape (n_samples,), optional
            Who they really are. Each sample without an id, or with None, counts as a different
            person who is not enrolled, unless it is a copy or a near copy of another.
        false_accept_rate : float, default=0.01
            The share of strangers that may be admitted.

        Returns
        -------
        self
            This gallery.

        Raises
        ------
        ValueError
            If there are too few people for this rate. The message says how many more are needed.
        """
        check_number("false_accept_rate", false_accept_rate, high=1)
        embeddings, is_usable = embed_usable(self.model, X)
        names = check_ids(ids, len(is_usable), allow_none=True)[is_usable]
        warn_of_unusable(is_usable, "samples")
        if len(names) == 0:
            raise ValueError("There is no sample with an embedding to calibrate on.")
        blocks = self._rows(embeddings)
        with start_workers(self.n_jobs) as workers:
            distances, enrolled = nearest_other_ids(blocks, embeddings, names, workers)
        copies = find_copies(embeddings)
        steps = gallery_thresholds(distances, names, copies, enrolled, false_accept_rate)
        size = sum(len(block.ids) for block in blocks)
        self._store.set_calibration(Calibration(steps, size, len(enrolled)))
        self._threshold = None
        return self
