"""This module holds the estimator that adapts embeddings to a search task."""

import math
import warnings
from dataclasses import KW_ONLY
from itertools import islice
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse
from sklearn.base import BaseEstimator, clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.validation import check_is_fitted

from metriclearn._linalg import stable_keys
from metriclearn._typing import Array, SamplesLike
from metriclearn._validation import (
    check_count,
    check_flag_or_auto,
    check_number,
    check_option,
    make_generator,
    read_rows,
    unchanged_on_error,
)
from metriclearn.base import estimator_parameters
from metriclearn.distances import highest_scores
from metriclearn.metrics import queries_of, ranking_scores, read_matches
from metriclearn.retrieval._corpus import Corpus
from metriclearn.retrieval._inputs import (
    check_columns,
    check_n_features,
    column_names,
    encode,
    merge_queries,
    originals_of,
    read_texts,
    read_vectors,
)
from metriclearn.retrieval._lexical import LexicalIndex
from metriclearn.retrieval._maps import Maps, Shifts, project
from metriclearn.retrieval._one_table import (
    is_one_table,
    leave_out,
    own_rows,
    without_copies,
)
from metriclearn.retrieval._selection import (
    DEPTH,
    LEXICAL_WEIGHTS,
    SHIFTS,
    Setting,
    Validation,
)
from metriclearn.retrieval._training import Trainer


@estimator_parameters
class RetrievalAdapter(BaseEstimator):
    """A retrieval adapter learns linear maps of fixed embeddings from known matches alone.

    The maps start from a whitening of the matches' differences. They then minimise the
    cross-entropy of each query's softmax over the documents in its batch. Cross-validation over
    the queries and the documents chooses how far to move from the raw embedding. Unless the gain in
    nDCG@10 stands clear of its sampling error, the adapter is the identity, and warns.

    Parameters
    ----------
    side : {"both", "query"}, default="both"
        Which embeddings change. With "query" the documents, and so an existing index, stay as
        they are.
    n_components : int, optional
        The length of the mapped vectors, which is that of the embeddings by default. Shorter
        vectors need ``side="both"``.
    alpha : "auto" or float, default="auto"
        How much of the raw embedding to keep: a learned map W becomes (W + alpha I) / (1 + alpha).
        A number is used even if the held-out queries show no gain.
    encoder : Pretrained or transformer, optional
        Embeds the queries and the documents, which are then lists of strings. A clone of it is
        fitted on the documents.
    shift : "auto" or float, default="auto"
        How far each matched document moves toward the mean direction of its queries, relative to
        its own length. It needs ``side="both"``, and helps where a document answers many queries.
    lexical_weight : "auto" or float, default="auto"
        The share, from 0 to 1, of TF-IDF on character n-grams in the score of ``search``. It
        needs an encoder.
    new_document_tolerance : float or None, default=0.01
        The most nDCG@10 that the automatic choices may cost documents with no known match. None
        suits a corpus that will not grow, and whose every document is matched.
    exclude_self : "auto" or bool, default="auto"
        Leave a row of the corpus out of its own search. "auto" does so if the queries of the fit
        are the documents, and no pair joins a row with itself.
    max_iter : int, default=2000
        The most training steps, each on up to 256 queries. Training stops earlier once the
        held-out queries gain no more.
    random_state : int, Generator, RandomState or None, default=0
        Seeds the folds and the batches.

    Attributes
    ----------
    validation_scores_ : dict
        The mean nDCG@10, from 0 to 1, of the held-out queries in the whole corpus: "before" for
        the raw embedding, "after" for the adapted one, and "search" with the lexical score mixed
        in. "new_before" and "new_after" count only the documents with no match to learn from, and
        are NaN if there were none. The same queries chose the settings, so the scores are a little
        optimistic.
    exclude_self_ : bool
        Whether a row is left out of its own search.
    adapted_ : bool
        Whether learning is used. If not, both transforms return the raw embedding, or its leading
        principal components if ``n_components`` is set.
    query_components_ : ndarray of shape (n_components, n_features) or None
        The queries' map. None is the identity.
    document_components_ : ndarray of shape (n_components, n_features) or None
        The documents' map. None is the identity.
    alpha_ : float
        The value of ``alpha`` in use, which is infinite for the identity.
    shift_ : float
        The value of ``shift`` in use.
    shifted_rows_ : ndarray of shape (n_shifted,)
        The rows of the documents that move.
    shift_vectors_ : ndarray of shape (n_shifted, n_components)
        What is added to each of those, before it is normalised again.
    lexical_weight_ : float
        The value of ``lexical_weight`` in use.
    n_iter_ : int
        The number of training steps.
    converged_ : bool
        False, with a warning, if the held-out queries were still gaining at ``max_iter``.
    documents_ : ndarray of shape (n_documents, n_features)
        The raw embeddings of the corpus, for ``search``. They are a copy, unless they came as a
        read-only memmap.
    encoder_ : transformer or None
        The fitted encoder.
    n_features_in_ : int
        The length of the raw embeddings.
    feature_names_in_ : ndarray of str
        The column names, if the queries and the documents came as data frames with the same ones.
        In any case, a later frame must have the columns that its side had in the fit.

    References
    ----------
    .. [1] M. Henderson et al., "Efficient natural language response suggestion for Smart Reply",
       arXiv:1705.00652, 2017.
    .. [2] S. Zeighami, Z. Wellmer and A. Parameswaran, "NUDGE: lightweight non-parametric
       fine-tuning of embeddings for retrieval", arXiv:2409.02343, 2024.

    Examples
    --------
    Each query is its document, with heavy noise in a quarter of the features.

    >>> import numpy as np
    >>> from metriclearn import RetrievalAdapter
    >>> generator = np.random.default_rng(0)
    >>> documents, noise = generator.normal(size=(2, 300, 16))
    >>> queries = documents + noise * np.repeat([4, 0.1], [4, 12])
    >>> pairs = np.column_stack([np.arange(200), np.arange(200)])
    >>> adapter = RetrievalAdapter().fit(queries[:200], documents, pairs)
    >>> adapter.validation_scores_["before"] < 0.6 < 0.9 < adapter.validation_scores_["after"]
    True
    >>> rows, scores = adapter.search(queries[200:203], k=1)
    >>> rows.ravel()
    array([200, 201, 202])
    """

    _stored = (
        *("query_components_", "document_components_", "shifted_rows_", "shift_vectors_"),
        *("adapted_", "alpha_", "shift_", "lexical_weight_", "n_iter_", "validation_scores_"),
        *("documents_", "encoder_", "n_features_in_", "feature_names_in_?", "converged_"),
        *("_columns", "_lexical", "_keys"),
    )
    _transient = ("_corpus",)

    _: KW_ONLY
    side: str = "both"
    n_components: int | None = None
    alpha: float | str = "auto"
    encoder: Any = None
    shift: float | str = "auto"
    lexical_weight: float | str = "auto"
    new_document_tolerance: float | None = 0.01
    exclude_self: bool | str = "auto"
    max_iter: int = 2000
    random_state: Any = 0

    def _candidates(self, name: str, grid: tuple[float, ...]) -> tuple[float, ...]:
        """Return the values of a parameter among which validation chooses."""
        value = getattr(self, name)
        if isinstance(value, str):
            check_option(name, value, ["auto"])
            return grid
        check_number(name, value, allow_low=True)
        return (float(value),)

    def _check_parameters(self) -> tuple[tuple[float, ...], ...]:
        """Return the candidates for shift and lexical_weight."""
        check_option("side", self.side, ["both", "query"])
        check_count("n_components", self.n_components, allow_none=True)
        check_count("max_iter", self.max_iter)
        check_flag_or_auto("exclude_self", self.exclude_self)
        if self.new_document_tolerance is not None:
            check_number("new_document_tolerance", self.new_document_tolerance, allow_low=True)
        has_encoder = self.encoder is not None
        if has_encoder and not hasattr(self.encoder, "transform"):
            raise ValueError(
                f"encoder must be a Pretrained or another transformer, not {self.encoder!r:.80}."
            )
        shifts = self._candidates("shift", SHIFTS if self.side == "both" else (0.0,))
        weights = self._candidates("lexical_weight", LEXICAL_WEIGHTS if has_encoder else (0.0,))
        if self.side == "query" and any(shifts):
            raise ValueError("side='query' leaves the documents as they are, so shift must be 0.")
        if max(weights) > 1:
            raise ValueError(f"lexical_weight must be from 0 to 1, not {self.lexical_weight!r}.")
        if any(weights) and not has_encoder:
            raise ValueError("lexical_weight needs the texts. Pass strings, and an encoder.")
        self._candidates("alpha", ())
        return shifts, weights

    def _check_sizes(self, queries: Array) -> None:
        n_features = self.n_features_in_
        self._check_width("queries", queries)
        check_n_features(n_features)
        if (self.n_components or 0) > n_features:
            raise ValueError(f"n_components={self.n_components} exceeds the {n_features} features.")
        if self.side == "query" and self.n_components not in (None, n_features):
            raise ValueError("Only side='both' can shorten the vectors, as n_components asks.")

    def _check_width(self, name: str, embeddings: Array) -> None:
        if embeddings.shape[1] != self.n_features_in_:
            raise ValueError(
                f"The {name} have {embeddings.shape[1]} features, but the corpus has "
                f"{self.n_features_in_}. Embed both with the same model."
            )

    def fit(
        self,
        queries: SamplesLike,
        documents: SamplesLike,
        pairs: ArrayLike,
        relevance: ArrayLike | None = None,
    ) -> Self:
        """Learn from known matches, and keep the corpus for ``search``.

        Parameters
        ----------
        queries : array-like of shape (n_queries, n_features), or list of str
            The queries. Those with no match are ignored, and copies of one are merged.
        documents : array-like of shape (n_documents, n_features), or list of str
            The whole corpus, matched or not, with each document once. It may be a memmap.
        pairs : array-like of shape (n_pairs, 2)
            The matches, each a query's row and a document's row. Either may recur.
        relevance : array-like of shape (n_pairs,), optional
            The grade of each pair, 1 by default. A pair of grade 0 is no match.

        Returns
        -------
        self
            The fitted adapter.
        """
        shifts, weights = self._check_parameters()
        generator = make_generator(self.random_state)
        with unchanged_on_error(self):
            self._lexical: LexicalIndex | None = None
            self._keep_columns(queries, documents)
            read: Any = read_vectors if self.encoder is None else read_texts
            asked, corpus = read("queries", queries), read("documents", documents)
            rows, own, matches = self._read_matches(asked, corpus, pairs, relevance)
            texts: list[str] = []
            if self.encoder is None:
                is_shared = isinstance(documents, np.memmap) and documents.mode == "r"
                self.encoder_, self.documents_ = None, corpus if is_shared else corpus.copy()
                asked = asked[rows].astype(np.float32)
            else:
                texts = [asked[row] for row in rows]
                self._lexical = LexicalIndex.build(corpus, texts) if any(weights) else None
                self.encoder_ = clone(self.encoder).fit(corpus)
                self.documents_ = encode(self.encoder_, "documents", corpus)
                asked = encode(self.encoder_, "queries", texts)
            originals = originals_of(corpus)
            self.n_features_in_ = self.documents_.shape[1]
            self._check_sizes(asked)
            n_components = self.n_components or self.n_features_in_
            task = asked, own, self.documents_
            trainer = Trainer(*task, matches, self.side, n_components, generator)
            tolerance = self.new_document_tolerance
            validation = Validation(trainer, *task, originals, matches, tolerance, generator)
            setting = self._validate(validation, shifts)
            self.lexical_weight_ = 0.0
            if self._lexical is not None:
                choice = validation.choose_lexical_weight(setting, self._lexical, texts, weights)
                self.lexical_weight_, self.validation_scores_["search"] = choice
                self._lexical = self._lexical if self.lexical_weight_ else None
            self._refit(trainer, setting, asked, originals, matches)
        if not self.converged_:
            warnings.warn(
                f"RetrievalAdapter was still improving at max_iter={self.max_iter}. Raise it.",
                ConvergenceWarning,
                stacklevel=2,
            )
        return self

    def _keep_columns(self, queries: Any, documents: Any) -> None:
        self._columns = {"queries": column_names(queries), "documents": column_names(documents)}
        self.__dict__.pop("feature_names_in_", None)
        if (names := self._columns["queries"]) and names == self._columns["documents"]:
            self.feature_names_in_ = np.array(names, object)

    def _read_matches(
        self, asked: Any, corpus: Any, pairs: ArrayLike, relevance: ArrayLike | None
    ) -> tuple[Array, Array, sparse.csr_array]:
        """Return the distinct matched queries, their own rows in the corpus, and their matches."""
        matches = read_matches(pairs, relevance, len(asked), len(corpus))
        excludes = self.exclude_self
        if excludes == "auto":
            pairs_itself = (queries_of(matches) == matches.indices).any()
            excludes = not pairs_itself and is_one_table(asked, corpus)
        self._keys, own = None, np.full(len(asked), -1)
        if excludes:
            self._keys, keys = stable_keys(corpus), stable_keys(asked)
            matches, own = without_copies(matches, keys, self._keys), own_rows(keys, self._keys)
        rows, matches = merge_queries(originals_of(asked), matches)
        return rows, own[rows], matches

    @property
    def exclude_self_(self) -> bool:
        """Whether a row is left out of its own search."""
        return self._keys is not None

    def _validate(self, validation: Validation, shifts: tuple[float, ...]) -> Setting | None:
        """Return the setting to use, or None for the raw embedding."""
        alpha = None if self.alpha == "auto" else float(self.alpha)
        chosen = validation.choose(alpha, shifts, self.max_iter)
        self.converged_ = chosen.n_iter < self.max_iter
        setting: Setting | None = chosen
        before, after = validation.scores(None), validation.scores(setting)
        is_shortened = (self.n_components or math.inf) < self.n_features_in_
        fallback = Setting() if is_shortened else None
        unlearned = validation.scores(fallback) if is_shortened else before
        is_forced = alpha is not None or self.shift not in ("auto", 0)
        self.adapted_ = is_forced or validation.shows_gain(after.typical, unlearned.typical)
        if not self.adapted_:
            kept = "its leading principal components" if is_shortened else "the identity"
            warnings.warn(
                f"Learning gave no clear gain on {len(after.typical)} held-out queries (nDCG@10 "
                f"{unlearned.typical.mean():.3f} without it, {after.typical.mean():.3f} with it), "
                f"so the embedding's map is {kept}. More matches may help.",
                stacklevel=3,
            )
            setting, after = fallback, unlearned
        scores = {"before": before.typical, "after": after.typical, "search": after.typical}
        scores |= {"new_before": before.new, "new_after": after.new}
        self.validation_scores_ = {
            name: float(each.mean()) if len(each) else math.nan for name, each in scores.items()
        }
        return setting

    def _refit(
        self,
        trainer: Trainer,
        setting: Setting | None,
        queries: Array,
        originals: Array,
        matches: sparse.csr_array,
    ) -> None:
        self.n_iter_, self.alpha_, self.shift_ = setting or Setting()
        maps = Maps()
        if setting is not None:
            weights = next(islice(trainer.descend(matches), self.n_iter_, None))
            maps = trainer.maps(weights, self.alpha_)
        self.query_components_, self.document_components_ = maps
        shifts = Shifts.toward_queries(
            project(queries, maps.query), matches, originals, self.shift_
        )
        self.shifted_rows_, self.shift_vectors_ = shifts
        self._corpus = Corpus(self.documents_, maps.document, shifts)

    def _embed(self, name: str, samples: SamplesLike) -> tuple[Array, list[str]]:
        """Return the raw embeddings of "queries" or "documents", and their texts if any."""
        check_is_fitted(self)
        texts: list[str] = [] if self.encoder_ is None else read_texts(name, samples)
        if not texts and (self.encoder_ is not None or (type(samples) is list and not samples)):
            embeddings = self.documents_[:0]
        elif self.encoder_ is None:
            check_columns(name, samples, self._columns[name])
            embeddings = read_vectors(name, samples)
        else:
            embeddings = encode(self.encoder_, name, texts)
        self._check_width(name, embeddings)
        return embeddings, texts

    def transform_queries(self, Q: SamplesLike) -> Array:
        """Map queries to vectors that rank the mapped documents by inner product.

        Parameters
        ----------
        Q : array-like of shape (n_queries, n_features), or list of str
            Queries of the kind that ``fit`` was given.

        Returns
        -------
        ndarray of shape (n_queries, n_components)
            Unit vectors in float32, or the raw embeddings if the map is the identity.
        """
        return project(self._embed("queries", Q)[0], self.query_components_)

    def transform_documents(self, D: SamplesLike, rows: ArrayLike | None = None) -> Array:
        """Map documents to the vectors that an inner-product index should hold.

        Parameters
        ----------
        D : array-like of shape (n_documents, n_features), or list of str
            Documents of the kind that ``fit`` was given.
        rows : array-like of shape (n_documents,), optional
            Each document's row in the fitted corpus, which gives it its shift, or -1 for no shift.
            By default a fitted document is recognised by its embedding, so this is needed only
            for one that has been edited.

        Returns
        -------
        ndarray of shape (n_documents, n_components)
            Unit vectors in float32, or the raw embeddings if the map is the identity, as it
            always is with ``side="query"``.
        """
        embeddings = self._embed("documents", D)[0]
        if rows is None:
            rows = self._corpus.moved_rows_of(embeddings)
        places = read_rows("rows", rows, len(self.documents_), lowest=-1)
        if places.shape != (len(embeddings),):
            raise ValueError(
                f"rows must give a row for each of {len(embeddings)} documents, "
                f"but its shape is {places.shape}."
            )
        mapped = project(embeddings, self.document_components_)
        Shifts(self.shifted_rows_, self.shift_vectors_).apply(mapped, places)
        return mapped

    def search(self, queries: SamplesLike, k: int = 10) -> tuple[Array, Array]:
        """Find each query's best documents in the fitted corpus, exactly.

        The score is the inner product of the mapped vectors. With a lexical weight w, it is
        (1 - w) times their cosine plus w times that of the texts' TF-IDF vectors.

        Parameters
        ----------
        queries : array-like of shape (n_queries, n_features), or list of str
            Queries of the kind that ``fit`` was given.
        k : int, default=10
            How many documents to return for each query, at most all of them.

        Returns
        -------
        rows : ndarray of shape (n_queries, k)
            The documents' rows, best first. Ties go to the lower row.
        scores : ndarray of shape (n_queries, k)
            Their scores, in falling order.
        """
        check_count("k", k)
        embeddings, texts = self._embed("queries", queries)
        self._corpus.check_unchanged()
        asked, size = project(embeddings, self.query_components_), len(self.documents_)
        own = np.full(len(asked), -1)
        if self._keys is not None:
            own = own_rows(stable_keys(texts or embeddings), self._keys)
        return highest_scores(
            lambda block: leave_out(self._scores(asked[block], texts[block]), own[block]),
            *(len(asked), size, min(k, size - self.exclude_self_)),
        )

    def _scores(self, queries: Array, texts: list[str]) -> Array:
        if self._lexical is None:
            return self._corpus.scores(queries)
        weight = self.lexical_weight_
        return (1 - weight) * self._corpus.cosines(queries) + weight * self._lexical.scores(texts)

    def score(
        self, queries: SamplesLike, pairs: ArrayLike, relevance: ArrayLike | None = None
    ) -> float:
        """Return the mean nDCG@10 of ``search``, for queries with known matches.

        Parameters
        ----------
        queries : array-like of shape (n_queries, n_features), or list of str
            Queries that the fit has not seen.
        pairs : array-like of shape (n_pairs, 2)
            The matches, each a row of ``queries`` and a row of the fitted corpus.
        relevance : array-like of shape (n_pairs,), optional
            The grade of each pair, 1 by default.

        Returns
        -------
        float
            The score, from 0 to 1.
        """
        found = self.search(queries, DEPTH)[0]
        read_matches(pairs, relevance, len(found), len(self.documents_))
        found = np.pad(found, [(0, 0), (0, DEPTH - found.shape[1])], constant_values=-1)
        return ranking_scores(found, pairs, relevance, k=DEPTH)[f"ndcg@{DEPTH}"]

    def _export_state(
        self, parameters: dict[str, Any], state: dict[str, Any]
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        if state:
            # A clone leaves out the weights, which encoder_ already holds.
            parameters["encoder"] = self.encoder and clone(self.encoder)
            state["_lexical"] = self._lexical and self._lexical.to_fields()
        return parameters, state

    def _restore_state(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        fields = state["_lexical"]
        self._lexical = fields and LexicalIndex.from_fields(fields, len(self.documents_))
        shifts = Shifts(self.shifted_rows_, self.shift_vectors_)
        self._corpus = Corpus(self.documents_, self.document_components_, shifts)
