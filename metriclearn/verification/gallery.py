"""The gallery, which recognises samples by their distance to enrolled embeddings."""

import threading
import warnings
from typing import Any, Self

import numpy as np

from metriclearn._threads import start_workers
from metriclearn._typing import Array, SamplesLike
from metriclearn._validation import check_count, check_number
from metriclearn.verification._calibration import gallery_threshold, nearest_other_ids
from metriclearn.verification._id_map import IdMap
from metriclearn.verification._ids import check_ids
from metriclearn.verification._models import check_model, embed, is_empty


class Gallery:
    """A set of enrolled embeddings that recognises their identities and rejects strangers.

    It keeps embeddings, and no raw samples. Queries may run in several threads while others enrol
    or remove, and each sees the gallery either before or after a change. See :doc:`/verification`.

    Parameters
    ----------
    model : fitted estimator or None
        Any learner, or a Pipeline that ends in one. Do not fit it again, since the stored
        embeddings would no longer match. With None, X holds embeddings. With a
        ``CrossDomainSiamese``, queries are of domain "a" and enrolled samples of domain "b".
    threshold : float, optional
        The largest distance that is a match. :meth:`calibrate` sets it.
    n_jobs : int, optional
        Threads for each search.

    Attributes
    ----------
    identities : list
        Each enrolled id once, in the order of enrolment.

    References
    ----------
    Phillips, Grother and Micheals (2011). Evaluation methods in face recognition. Handbook of Face
    Recognition, 2nd edition.

    Angelopoulos, Bates, Fisch, Lei and Schuster (2024). Conformal risk control. ICLR.

    Examples
    --------
    >>> from metriclearn import Gallery
    >>> gallery = Gallery(None, threshold=1.0).enroll([[0, 0], [5, 5]], ["left", "right"])
    >>> gallery.identify([[0.5, 0], [2, 2]]).tolist()
    ['left', None]
    """

    _stored = ("calibrated_size", "contents")

    def __init__(
        self, model: Any, *, threshold: float | None = None, n_jobs: int | None = None
    ) -> None:
        check_model("model", model)
        self.model, self.threshold, self.n_jobs = model, threshold, n_jobs
        self._id_map, self._lock = IdMap(), threading.Lock()
        self._calibrated_size: int | None = None

    @property
    def threshold(self) -> float | None:
        """The largest distance that is a match, or None if there is no limit."""
        return self._threshold

    @threshold.setter
    def threshold(self, value: float | None) -> None:
        if value is not None and value != np.inf:
            check_number("threshold", value, low=-np.inf)
        self._threshold, self._calibrated_size = value, None

    @property
    def identities(self) -> list[Any]:
        """Each enrolled id once, in the order of enrolment."""
        return list(dict.fromkeys(name for _, ids in self._id_map.contents() for name in ids))

    def __len__(self) -> int:
        return len(self._id_map)

    def __repr__(self) -> str:
        return f"Gallery({len(self):,} embeddings, threshold={self.threshold})"

    def _export_state(self, parameters: Any, state: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        contents = [(rows, ids.tolist()) for rows, ids in self._id_map.contents()]
        return parameters, {"calibrated_size": self._calibrated_size, "contents": contents}

    def _restore_state(self, state: dict[str, Any]) -> None:
        for rows, ids in state["contents"]:
            self._id_map = self._id_map.plus(embed(None, rows), check_ids(ids, len(rows)))
        self._calibrated_size = state["calibrated_size"]

    def __getstate__(self) -> dict[str, Any]:
        settings = {name: getattr(self, name) for name in ("model", "threshold", "n_jobs")}
        return settings | self._export_state(settings, {})[1]

    def __setstate__(self, state: dict[str, Any]) -> None:
        Gallery.__init__(self, state["model"], threshold=state["threshold"], n_jobs=state["n_jobs"])
        self._restore_state(state)

    def enroll(self, X: SamplesLike, ids: Any) -> Self:
        """Store the embeddings of samples, with one id for each or one id for all.

        Parameters
        ----------
        X : samples
            In any form that the model's ``transform`` takes.
        ids : id or array-like of shape (n_samples,)
            An id is a string or a number, and may be enrolled any number of times.

        Returns
        -------
        self
            This gallery.
        """
        if is_empty(X):
            check_ids(ids, 0)
            return self
        embeddings = embed(self.model, X, second_domain=True)
        names = check_ids(ids, len(embeddings))
        with self._lock:
            before, self._id_map = len(self), self._id_map.plus(embeddings, names)
        if self._calibrated_size and before <= 2 * self._calibrated_size < len(self):
            warnings.warn(
                "The gallery has doubled since it was calibrated, which raises its false-accept "
                "rate. Call calibrate again.",
                stacklevel=2,
            )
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
        names = check_ids(ids)
        with self._lock:
            if unknown := set(names) - set(self._id_map.embeddings_of(names)):
                raise ValueError(f"{unknown.pop()!r} is not enrolled, so nothing was removed.")
            self._id_map = self._id_map.without(names)
        return self

    def search(self, X: SamplesLike, k: int = 5) -> tuple[Array, Array]:
        """Find the k nearest stored embeddings of each sample, or all if there are fewer.

        Parameters
        ----------
        X : samples
            In any form that the model's ``transform`` takes.
        k : int, default=5
            The number of neighbours.

        Returns
        -------
        ids : ndarray of object, of shape (n_samples, k)
            An id appears once for each of its embeddings.
        distances : ndarray of shape (n_samples, k)
            In rising order. Ties go to the earlier enrolment.
        """
        check_count("k", k)
        if is_empty(X):
            return np.empty(shape := (0, min(k, len(self))), object), np.empty(shape)
        embeddings = embed(self.model, X)
        with start_workers(self.n_jobs) as workers:
            return self._id_map.search(embeddings, k, workers)

    def identify(self, X: SamplesLike) -> Array:
        """Return each sample's nearest id, or None for a stranger.

        Parameters
        ----------
        X : samples
            In any form that the model's ``transform`` takes.

        Returns
        -------
        ndarray of object, of shape (n_samples,)
            With no threshold, no sample is a stranger, and a warning says so.
        """
        threshold, (ids, distances) = self.threshold, self.search(X, 1)
        if ids.size == 0:
            return np.full(len(ids), None)
        if threshold is None:
            warnings.warn(
                "The gallery has no threshold, so identify will name a stranger as the nearest "
                "id. Call calibrate, or set threshold=float('inf') if there are no strangers.",
                stacklevel=2,
            )
        else:
            ids[distances > threshold] = None
        return ids[:, 0]

    def verify(self, X: SamplesLike, ids: Any) -> Array:
        """Say whether each sample is within the threshold of an embedding of its claimed id.

        Parameters
        ----------
        X : samples
            In any form that the model's ``transform`` takes.
        ids : id or array-like of shape (n_samples,)
            Who each sample claims to be.

        Returns
        -------
        ndarray of bool, of shape (n_samples,)
            A claim to an id that is not enrolled is False.
        """
        id_map, threshold = self._id_map, self.threshold
        if threshold is None:
            raise ValueError("verify needs a threshold. Call calibrate, or set threshold.")
        if is_empty(X):
            return np.zeros(len(check_ids(ids, 0)), bool)
        embeddings = id_map.conform(embed(self.model, X))
        claims = check_ids(ids, len(embeddings))
        stored = {
            name: np.array(rows, float) for name, rows in id_map.embeddings_of(claims).items()
        }
        return np.array(
            [
                claim in stored and np.linalg.norm(stored[claim] - row, axis=1).min() <= threshold
                for row, claim in zip(embeddings, claims, strict=True)
            ]
        )

    def calibrate(self, X: SamplesLike, ids: Any = None, false_accept_rate: float = 0.01) -> Self:
        """Set a threshold at which a search of the gallery admits at most this share of strangers.

        Each sample plays a stranger: it is searched against every id but its own. The rate is a
        bound on the mean over calibration sets, for new people who are like these. Use people on
        whom the model was not trained, and calibrate again as the gallery grows.

        Parameters
        ----------
        X : samples
            Samples of at least ``1 / false_accept_rate - 1`` people who are not enrolled, or of
            twice as many who are. Ten times that gives a looser and steadier threshold.
        ids : array-like of shape (n_samples,), optional
            Who they really are. Each sample without an id, or with None, counts as a different
            person who is not enrolled.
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
        id_map = self._id_map
        embeddings = id_map.conform(embed(self.model, X))
        names = check_ids(ids, len(embeddings), allow_none=True)
        with start_workers(self.n_jobs) as workers:
            distances, enrolled = nearest_other_ids(id_map.contents(), embeddings, names, workers)
        self.threshold = gallery_threshold(distances, names, enrolled, false_accept_rate)
        self._calibrated_size = len(id_map)
        return self
