"""This module holds the estimator that finds the rows which describe the same thing."""

from dataclasses import KW_ONLY
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, clone
from sklearn.utils.validation import check_is_fitted

from metriclearn._typing import Array, SamplesLike
from metriclearn._validation import (
    check_count,
    check_flag_or_auto,
    check_indices,
    check_number,
    check_pair_labels,
    make_generator,
    unchanged_on_error,
)
from metriclearn.base import estimator_parameters
from metriclearn.constraints import Answers, name_pairs
from metriclearn.matching import _candidates, _columns, _partners
from metriclearn.matching._clusters import best_clusters, cluster
from metriclearn.matching._examples import Examples, pick_examples
from metriclearn.matching._explanation import column_weights, explain_pairs
from metriclearn.matching._features import Comparison
from metriclearn.matching._index import Index
from metriclearn.matching._learning import Learner
from metriclearn.matching._partners import STRICT, Graph
from metriclearn.matching._questions import choose_questions
from metriclearn.matching._records import Records, as_table, learn_formats
from metriclearn.matching._sides import embed, prepare, sentences
from metriclearn.matching._work import Work, start_work


def _frame_of(pairs: Array, probabilities: Array) -> Any:
    left, right = pairs.astype(np.intp, copy=False).T
    return pd.DataFrame({"left": left, "right": right, "probability": probabilities})


def _is_like_pairs(given: Any) -> bool:
    array = np.asarray(given)
    return array.dtype.kind in "iu" and array.shape[1:] == (2,)


def _read_pairs(pairs: Any, sizes: tuple[int, ...]) -> Array:
    """Validate row positions. Of a frame such as ``matches_``, the two named columns count."""
    if isinstance(pairs, pd.DataFrame) and {"left", "right"} <= set(pairs.columns):
        pairs = pairs[["left", "right"]]
    if pairs is None or not len(pairs):
        return np.empty((0, 2), np.intp)
    hint = "Turn ids into row positions, as with left.index.get_indexer(ids)."
    try:
        positions = check_indices("pairs", pairs, 2, max(sizes))
    except ValueError as error:
        raise ValueError(f"{error} {hint}") from None
    for name, rows, size in zip(("left", "right"), positions.T, sizes, strict=False):
        if rows.max() >= size:
            raise ValueError(
                f"pairs holds the {name} row {rows.max()}, but that table's rows are numbered 0 "
                f"to {size - 1}. Each pair starts with its left row. {hint}"
            )
    return positions


@estimator_parameters
class RecordMatcher(BaseEstimator):
    """A record matcher finds the rows of two tables, or of one, that describe the same thing.

    An index of words and n-grams gives each row a few candidates, so that not all pairs are
    compared. A pair's score is linear in the agreement of its columns. The weights are those under
    which each known row best picks out its partner, and picks nothing once its partner is hidden.
    Where rows have one partner at most, their candidates then compete for them. Duplicates are
    joined by average linkage.

    Parameters
    ----------
    one_to_one : "auto" or bool, default="auto"
        Whether each row has one partner at most. "auto" finds that out for each of two tables, and
        also allows for a few exceptions. Within one table it allows any number of duplicates.
    encoder : Pretrained or transformer, optional
        Embeds each row's cells as one string. The embedding finds further candidates, and its
        cosine joins the score. A clone of it is fitted on the rows of the tables.
    threshold : float, default=0.5
        The probability above which a pair is a match.
    column_pairs : "auto", dict or list of pairs, default="auto"
        The names of the columns of ``left`` and of ``right`` that correspond. "auto" pairs them by
        name, and the rest by their contents. The words of other columns are still sought in the
        whole of the other row.
    n_candidates : "auto" or int, default="auto"
        How many similar rows each row is compared with. "auto" starts from 10, and takes up to 160
        if known matches are missed or rows have many near copies.
    decimal : {".", ","}, optional
        The decimal mark of numbers that are held as text, if their cells leave it open.
    dayfirst : bool, optional
        Whether 04/03/2024 is in March, if the other dates of its column leave that open.
    n_jobs : int, optional
        The number of threads, by default as many as BLAS has. It does not change the result.
    verbose : "auto" or bool, default="auto"
        Whether to draw progress bars. "auto" does once a call has taken ten seconds.
    random_state : int, Generator, RandomState or None, default=0
        Seeds the choice of the pairs that train the weights.

    Attributes
    ----------
    matches_ : pandas.DataFrame
        The matches, with the known ones, in the columns "left" and "right" (row positions) and
        "probability". For duplicates these are the pairs within clusters, with the lower row first.
        A cluster of over 1,000 rows lists only enough pairs to connect it.
    labels_ : ndarray of shape (n_rows,)
        Each row's cluster, if the fit had one table. A row with no duplicate is alone in one.
    candidates_ : pandas.DataFrame
        All the pairs that were compared, in the same columns as ``matches_``.
    one_to_one_ : bool
        Whether each row was held to one partner.
    column_pairs_ : list of tuple of str
        The columns that correspond.
    column_weights_ : dict
        The share that each column, the whole row and the embedding have in the lead of a match
        over its rivals.
    n_candidates_ : int
        The value of ``n_candidates`` in use.
    candidate_recall_ : float
        The share of the known matches that the search found unaided, or NaN if none was given.
    encoder_ : transformer or None
        The fitted encoder.

    Examples
    --------
    >>> import pandas as pd
    >>> from metriclearn import RecordMatcher
    >>> left = pd.DataFrame({"name": ["Arlo KX-200 radio", "Corvex T9 kettle", "Dunmore lamp"]})
    >>> right = pd.DataFrame({"title": ["kettle T9, Corvex", "Benning fan", "ARLO radio kx200"]})
    >>> matcher = RecordMatcher().fit(left, right, [(0, 2)])
    >>> matcher.matches_[["left", "right"]].to_numpy().tolist()
    [[0, 2], [1, 0]]
    """

    _stored = (
        *("matches_", "candidates_", "labels_?", "one_to_one_", "column_pairs_", "column_weights_"),
        *("n_candidates_", "candidate_recall_", "encoder_"),
        *("_tables", "_embeddings", "_layout", "_scorer", "_pairs", "_same"),
    )
    _transient = ("_comparison", "_index")

    _: KW_ONLY
    one_to_one: bool | str = "auto"
    encoder: Any = None
    threshold: float = 0.5
    column_pairs: Any = "auto"
    n_candidates: int | str = "auto"
    decimal: str | None = None
    dayfirst: bool | None = None
    n_jobs: int | None = None
    verbose: bool | str = "auto"
    random_state: Any = 0

    def _check_parameters(self) -> None:
        check_flag_or_auto("one_to_one", self.one_to_one)
        check_flag_or_auto("verbose", self.verbose)
        check_number("threshold", self.threshold, high=1)
        if self.n_candidates != "auto":
            check_count("n_candidates", self.n_candidates)
        if self.encoder is not None and not hasattr(self.encoder, "transform"):
            raise ValueError(
                f"encoder must be a Pretrained or another transformer, not {self.encoder!r:.80}."
            )

    def fit(
        self,
        left: SamplesLike,
        right: SamplesLike | None = None,
        pairs: ArrayLike | None = None,
        same: ArrayLike | None = None,
    ) -> Self:
        """Learn from the answers, and find the other matches.

        Parameters
        ----------
        left : data frame of shape (n_left, n_columns)
            A table as it was read, with up to 200 columns of text, codes, numbers and dates. A
            series or a list of strings is a table of one column.
        right : data frame of shape (n_right, n_other_columns), optional
            The table in which partners are sought. Without it, they are duplicates in ``left``.
        pairs : array-like of shape (n_pairs, 2), optional
            The row positions of the pairs whose answer is known, with the row of ``left`` first.
            Without any, the fit starts from the rows that are most alike.
        same : array-like of shape (n_pairs,), optional
            Whether each pair is a match. By default all are.

        Returns
        -------
        self
            The fitted matcher.
        """
        self._check_parameters()
        generator = make_generator(self.random_state)
        if pairs is None and not hasattr(right, "columns") and _is_like_pairs(right):
            raise ValueError("right looks like known matches. For duplicates, pass them as pairs=.")
        frames = [as_table(left)] if right is None else [as_table(left), as_table(right)]
        with unchanged_on_error(self), start_work(self.n_jobs, self.verbose) as work:
            for name in ("labels_", *self._transient):
                self.__dict__.pop(name, None)
            formats = learn_formats(frames, decimal=self.decimal, dayfirst=self.dayfirst)
            self._tables = list(map(Records.read, frames, formats))
            answers = self._read_answers(pairs, same)
            candidates, similarities, examples = self._compare(answers, work)
            learner = Learner(
                self._comparison, candidates, answers, examples, self.n_candidates_, work, generator
            )
            self._scorer, probabilities, leads = learner.learn(similarities, self.one_to_one)
            self.column_weights_ = column_weights(self._comparison, leads)
            self._decide(candidates, probabilities, answers)
            del self._comparison  # it is several times the size of the tables
        return self

    @property
    def _sizes(self) -> tuple[int, ...]:
        return tuple(map(len, self._tables))

    def _read_answers(self, pairs: ArrayLike | None, same: ArrayLike | None) -> Answers:
        given = _read_pairs(pairs, self._sizes)
        is_same = np.ones(len(given), bool) if same is None else check_pair_labels(same, len(given))
        answers = Answers(given, is_same, *self._sizes)
        if len(self._tables) == 1:
            is_proper = given[:, 0] != given[:, 1]
            given, is_same = np.sort(given[is_proper]), is_same[is_proper]
        known = _candidates.distinct(given[is_same])
        refused = _candidates.distinct(given[~is_same])
        is_shared = np.bincount(answers.groups)[answers.groups_of(known)[:, 0]] > 2
        if self.one_to_one != "auto" and self.one_to_one and is_shared.any():
            raise ValueError(
                f"one_to_one=True, but the known matches {name_pairs(known[is_shared])} share "
                "rows. Correct them, or leave one_to_one at 'auto'."
            )
        self._pairs = np.vstack([known, refused])
        self._same = np.arange(len(self._pairs)) < len(known)
        return self._answers()

    def _answers(self) -> Answers:
        return Answers(self._pairs, self._same, *self._sizes)

    def _compare(self, answers: Answers, work: Work) -> tuple[Array, Array, Examples]:
        """Lay out the comparison. Return the candidates, their similarities and the examples."""
        known = answers.pairs[answers.same]
        tables, is_auto = self._tables, isinstance(self.column_pairs, str)
        if is_auto and self.column_pairs == "auto":
            columns = _columns.pair_columns(tables, known)
        else:
            columns = _columns.read_column_pairs(tables, self.column_pairs)
        texts = _columns.text_columns(tables, known)
        self._fit_encoder(work)
        sides = prepare(tables, texts, self._embeddings, work)
        ranks = _candidates.quantities(sides[0], sides[-1], columns)
        found = _candidates.Search(sides, work).run(known, ranks, self.n_candidates)
        candidates, self.n_candidates_, is_numeric = found
        self.candidate_recall_ = _candidates.recall(candidates, known)
        is_found = _candidates.positions_in(candidates, known) >= 0
        candidates = _candidates.distinct(np.vstack([candidates, self._pairs]))

        ranks = ranks if is_numeric else {}
        similarities = _candidates.similarities(sides[0], sides[-1], ranks, candidates)
        graph, places = (
            Graph.of(candidates, self._sizes),
            _candidates.positions_in(candidates, known),
        )
        examples = pick_examples(graph, similarities, answers.implied(candidates), places, is_found)
        if is_auto and len(known) < _columns.FEWEST_MATCHES:
            columns = _columns.pair_columns(tables, candidates[np.concatenate(examples)])
        self._layout = _columns.Layout(texts, columns, is_numeric)
        self.column_pairs_ = [(tables[0].names[i], tables[-1].names[j]) for i, j in columns]
        self._comparison = Comparison(sides, self._layout)
        return candidates, similarities, examples

    def _fit_encoder(self, work: Work) -> None:
        self.encoder_: Any = None
        self._embeddings: list[Array | None] = [None] * len(self._tables)
        if self.encoder is not None:
            rows = [sentences(table, _columns.described_columns(table)) for table in self._tables]
            self.encoder_ = clone(self.encoder).fit(np.concatenate(rows).tolist())
            self._embeddings = [embed(self.encoder_, each, work) for each in rows]

    def _decide(self, candidates: Array, probabilities: Array, answers: Answers) -> None:
        is_strict = self._scorer.tolerances == STRICT
        self.one_to_one_ = bool(is_strict.all())
        self.candidates_ = _frame_of(candidates, probabilities)
        graph = Graph.of(candidates, self._sizes)
        is_match = _partners.accept(graph, probabilities, self.threshold, is_strict)
        if graph.is_within:
            strengths = probabilities * is_match if self.one_to_one_ else probabilities
            self.labels_, *joined = cluster(
                candidates, strengths, answers, self.threshold, self.n_candidates_
            )
            self.matches_ = _frame_of(*joined).sort_values(["left", "right"], ignore_index=True)
        else:
            self.matches_ = _frame_of(candidates[is_match], probabilities[is_match])

    @cached_property
    def _comparison(self) -> Comparison:
        with start_work(self.n_jobs, self.verbose) as work:
            sides = prepare(self._tables, self._layout.texts, self._embeddings, work)
        return Comparison(sides, self._layout)

    @cached_property
    def _index(self) -> Index:
        with start_work(self.n_jobs, self.verbose) as work:
            return Index(self._comparison.right.vectors, work)

    def match(self, new_left: SamplesLike) -> Any:
        """Find the partners of new rows in the right table, or in the only one.

        The rows of the fit's left table hold no claim on a partner. Where a right row has one
        partner at most, the new rows compete for it among themselves.

        Parameters
        ----------
        new_left : data frame of shape (n_rows, n_columns)
            Rows with the columns of ``left``.

        Returns
        -------
        pandas.DataFrame
            The matches, in the columns of ``matches_``. "left" is a position in ``new_left``. After
            a fit on one table, all the partners of a new row lie in one cluster.
        """
        check_is_fitted(self)
        self._check_parameters()
        records = Records.read(as_table(new_left), self._tables[0].table_format)
        comparison, index, texts = self._comparison, self._index, self._layout.texts[:1]
        right, k = comparison.right, self.n_candidates_
        with start_work(self.n_jobs, self.verbose) as work:
            embeddings = None
            if self.encoder_ is not None:
                columns = _columns.described_columns(self._tables[0])
                embeddings = embed(self.encoder_, sentences(records, columns), work)
            (new,) = prepare([records], texts, [embeddings], work, right.vectors.rarity)
            ranks = comparison.searched_ranks
            pairs = _candidates.search_new_rows(new, right, index, ranks, k, work)
            log_odds = self._scorer.log_odds(self._scorer.score_pairs(comparison, pairs, work, new))
        graph = Graph.of(pairs, (len(records), len(right.records)))
        tolerances = np.ones(2) if comparison.is_within else self._scorer.tolerances
        probabilities = _partners.probabilities(graph, log_odds, tolerances)
        is_match = _partners.accept(graph, probabilities, self.threshold, tolerances == STRICT)
        if comparison.is_within:
            is_match &= best_clusters(pairs, probabilities, self.labels_, self.threshold, k)
        return _frame_of(pairs[is_match], probabilities[is_match])

    def suggest_pairs(self, n: int = 10) -> Array:
        """Return the pairs that are most worth asking about.

        No pair's answer follows from the earlier ones. A row, or a cluster of duplicates, occurs
        twice only if there are too few others.

        Parameters
        ----------
        n : int, default=10
            The number of pairs.

        Returns
        -------
        ndarray of shape (n, 2)
            Row positions, the most useful pair first. There are fewer if fewer candidates are open.
        """
        check_is_fitted(self)
        check_count("n", n)
        pairs = self.candidates_[["left", "right"]].to_numpy()
        probabilities = self.candidates_["probability"].to_numpy()
        clusters = getattr(self, "labels_", None)
        return choose_questions(pairs, probabilities, self._answers(), clusters, n)

    def explain(self, pairs: ArrayLike) -> Any:
        """Show pairs side by side, with what each column adds to their log odds of matching.

        Parameters
        ----------
        pairs : array-like of shape (n_pairs, 2)
            Row positions in the fitted tables, or some rows of ``matches_``.

        Returns
        -------
        pandas.DataFrame
            The cells "left_value" and "right_value" and their "contribution", indexed by "left",
            "right" and "column". The last lines of a pair are "(whole row)", "(embedding)" if there
            is one, and "(baseline)". A pair's contributions sum to its log odds before the answers,
            the competition of its rivals and the clustering.
        """
        check_is_fitted(self)
        return explain_pairs(self._comparison, self._scorer, _read_pairs(pairs, self._sizes))

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        return {name: value for name, value in state.items() if name not in self._transient}

    def _export_state(
        self, parameters: dict[str, Any], state: dict[str, Any]
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        if state:
            # A clone leaves out the weights, which encoder_ already holds.
            parameters["encoder"] = self.encoder and clone(self.encoder)
            for name in ("matches_", "candidates_"):
                state[name] = {key: column.to_numpy() for key, column in state[name].items()}
        return parameters, state

    def _restore_state(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self.matches_, self.candidates_ = map(pd.DataFrame, (self.matches_, self.candidates_))
