"""The numeric features of a column of text: its topics, and what it says about the target."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.feature_extraction.text import CountVectorizer, TfidfTransformer
from sklearn.linear_model import Ridge
from sklearn.preprocessing import normalize
from sklearn.utils.extmath import randomized_svd

from metriclearn._linalg import stable_keys
from metriclearn._threads import row_blocks
from metriclearn._typing import Array, Samples
from metriclearn.constraints import linked_groups
from metriclearn.distances import nearest_neighbors
from metriclearn.tables._coding import LEAST_DEVIATION, CategoryCode
from metriclearn.validation import assured_gain

MOST_TERMS, MOST_TEXTS, MOST_SCORES, MOST_LEVELS, N_FOLDS = 20_000, 30_000, 32, 100, 5
# The accepted chance of keeping scores of no use, whose chance fit would narrow the intervals.
LUCK_RISK = 1e-3
# Parts of words catch typos, compounds and model numbers. Longer texts have words enough.
MOST_WORDS_FOR_CHARACTERS = 20
# Texts with one target are edits of each other from this cosine on, in TF-IDF and in an embedding.
EDIT_COSINES = 0.8, 0.95
# More edits than this are rather a template, which new rows will follow too.
MOST_EDITS = 20
ANALYZERS: dict[str, Any] = {
    "word": {"token_pattern": r"\w+", "ngram_range": (1, 2)},
    "char_wb": {"ngram_range": (3, 4)},
}


def _counter(analyzer: str, terms: list[str] | None = None) -> CountVectorizer:
    options = ANALYZERS[analyzer] | {"strip_accents": "unicode", "dtype": np.float32}
    return CountVectorizer(analyzer=analyzer, vocabulary=terms, **options)


def _count_terms(counter: CountVectorizer, texts: Array) -> Samples:
    """Count the counter's terms, or all if it has none. Each distinct word is cut up only once."""
    count = counter.fit_transform if counter.vocabulary is None else counter.transform
    if counter.analyzer == "word":
        return count(texts)
    split = [text.split() for text in texts]
    places, words = pd.factorize(np.array([word for each in split for word in each], object))
    arrays = np.ones(len(places), np.float32), places, np.cumsum([0, *map(len, split)])
    return sparse.csr_array(arrays, (len(texts), len(words))) @ sparse.csr_array(count(words))


class Texts(NamedTuple):
    """A column's distinct texts, in the order of their keys, and each row's place among them."""

    texts: Array
    keys: Array
    places: Array

    @classmethod
    def of(cls, values: Array) -> "Texts":
        places, texts = pd.factorize(values)
        keys, order, ranks = np.unique(stable_keys(texts), return_index=True, return_inverse=True)
        return cls(texts[order], keys, ranks[places])


def score_targets(values: Array, are_classes: bool) -> Array:
    """Return centred columns with a total variance of 1, for the texts to predict."""
    if are_classes:
        counts = values.max(axis=0) + 1
        drawn = np.random.default_rng(0).normal(size=(counts.sum(), min(counts.sum(), MOST_SCORES)))
        axes = np.linalg.qr(drawn).Q.astype(np.float32)
        values = axes[values + np.cumsum(counts) - counts].sum(axis=1)
    else:  # ranks, so that a wild target teaches no more than another
        values = pd.DataFrame(values[:, :MOST_SCORES]).rank().to_numpy()
    return (values - values.mean(axis=0)) / (np.sqrt(values.var(axis=0).sum()) or 1)


@dataclass(frozen=True)
class TextCode:
    """Linear maps of a text's TF-IDF vector, or of its embedding by the user's encoder.

    ``axes`` give the topics. Each of the ``scorers`` predicts the target without one fold of the
    texts. A training text is always scored without its own fold, so that no feature holds its own
    row's target, and any other text gets their mean. The texts of one group, or the edits of one
    text, share one of the ``units``, and so a fold. The commonest texts are ``levels`` too.
    """

    terms: dict[str, list[str]]
    idf: dict[str, Array]
    axes: Array
    scorers: Array
    keys: Array
    units: Array
    levels: CategoryCode

    @classmethod
    def learn(
        cls,
        values: Array,
        weights: Array,
        targets: Array | None,
        groups: Array | None,
        n_topics: int,
        encoder: Any,
    ) -> "TextCode | None":
        """Return the code, or None if no two rows share a term."""
        texts, keys, places = Texts.of(values)
        units = np.arange(len(texts))
        if groups is not None:
            units = pd.Series(groups).groupby(places).first().to_numpy()
        terms, idf = ({}, {}) if encoder else _learn_terms(texts, places, groups)
        if not (encoder or terms):
            return None
        nothing = np.empty(0)
        levels = CategoryCode.learn(values, weights, MOST_LEVELS, groups)
        code = cls(terms, idf, nothing, nothing, keys, nothing, levels)

        vectors = code._vectors(texts[:MOST_TEXTS], encoder)
        totals = np.bincount(places, weights / weights.mean())[:MOST_TEXTS]
        weighted = sparse.diags_array(np.sqrt(totals, dtype=np.float32)) @ vectors
        n_topics = min(n_topics, *vectors.shape)
        axes = randomized_svd(weighted, n_topics, n_iter=3, random_state=0)[2].T
        scorers = np.zeros((N_FOLDS, len(axes), 0), np.float32)
        if targets is not None:
            sums = [np.bincount(places, each * weights / weights.mean()) for each in targets.T]
            means = np.column_stack(sums)[:MOST_TEXTS] / totals[:, None]
            if groups is None:
                units[:MOST_TEXTS] = _originals(vectors, means, EDIT_COSINES[encoder is not None])
            scorers = _fit_scorers(vectors, means, totals, units[:MOST_TEXTS])
        code = replace(code, axes=axes, scorers=scorers, units=units.astype(np.int32))
        parts = np.hsplit(code._mapped(vectors, keys[:MOST_TEXTS]), [axes.shape[1]])
        topic, score = (max(_deviation(part, totals), LEAST_DEVIATION) for part in parts)
        return replace(code, axes=axes / np.float32(topic), scorers=scorers / np.float32(score))

    @cached_property
    def _counters(self) -> dict[str, CountVectorizer]:
        return {name: _counter(name, terms) for name, terms in self.terms.items()}

    def _tf_idf(self, analyzer: str, texts: Array) -> Samples:
        weighting = TfidfTransformer(sublinear_tf=True)
        weighting.idf_ = self.idf[analyzer]
        return weighting.transform(_count_terms(self._counters[analyzer], texts))

    def _vectors(self, texts: Array, encoder: Any) -> Samples:
        if self.terms:
            parts = [self._tf_idf(analyzer, texts) for analyzer in self.terms]
            return normalize(sparse.hstack(parts, "csr"))
        return normalize(encoder.transform(list(texts))).astype(np.float32)

    def _mapped(self, vectors: Samples, keys: Array) -> Array:
        places = np.searchsorted(self.keys, keys).clip(max=len(self.keys) - 1)
        scores = np.stack([vectors @ scorer for scorer in self.scorers])
        own = scores[self.units[places] % N_FOLDS, np.arange(len(keys))]
        is_known = (self.keys[places] == keys)[:, None]
        return np.hstack([vectors @ self.axes, np.where(is_known, own, scores.mean(axis=0))])

    def features(self, values: Array, encoder: Any) -> Array:
        texts, keys, places = Texts.of(values)
        blocks = row_blocks(len(texts), MOST_TEXTS // 4)
        mapped = [self._mapped(self._vectors(texts[b], encoder), keys[b]) for b in blocks]
        filled = np.vstack(mapped) * (texts != "")[:, None]
        return np.hstack([filled, self.levels.features(texts)])[places]

    def first_edits(self, values: Array) -> Array:
        """Return for each row of a fit without groups the first row with an edit of its text."""
        _, keys, places = Texts.of(values)
        units = self.units[np.searchsorted(self.keys, keys).clip(max=len(self.keys) - 1)]
        _, firsts, sets = np.unique(units, return_index=True, return_inverse=True)
        return np.unique(places, return_index=True)[1][firsts[sets]][places]

    def suffixes(self) -> list[str]:
        topics = [f"topic {number + 1}" for number in range(self.axes.shape[1])]
        scores = [f"score {number + 1}" for number in range(self.scorers.shape[2])]
        return topics + scores + self.levels.suffixes()


def _originals(vectors: Samples, targets: Array, least_cosine: float) -> Array:
    """Number each text by the first of its edits, which would tell its target to a scorer."""
    each = np.arange(len(targets))
    if len(each) < 2:
        return each
    directions = np.random.default_rng(0).standard_normal((vectors.shape[1], 64), np.float32)
    points = normalize(vectors @ directions)
    nearest = nearest_neighbors(points, None, min(3, len(each) - 1), n_jobs=1)[1]
    pairs = np.column_stack([each.repeat(nearest.shape[1]), nearest.ravel()])
    pairs = pairs[np.isclose(*targets[pairs.T]).all(axis=1)]
    first, second = (sparse.csr_array(vectors[rows]) for rows in pairs.T)
    sets = linked_groups(pairs[(first * second).sum(axis=1) >= least_cosine], len(each))
    _, firsts, sets, sizes = np.unique_all(sets)
    return np.where(sizes[sets] <= MOST_EDITS, firsts[sets], each)


def _fit_scorers(vectors: Samples, targets: Array, weights: Array, units: Array) -> Array:
    """Fit a ridge regression without each fold. Keep no output unless they clearly predict."""
    scorers = np.zeros((N_FOLDS, vectors.shape[1], targets.shape[1]), np.float32)
    agreements, folds = np.zeros(len(targets)), units % N_FOLDS
    for fold in np.unique(folds) if np.ptp(folds) else ():
        rows, held = np.flatnonzero(folds != fold), np.flatnonzero(folds == fold)
        # A mean that took in the fold would tell on it.
        centred = targets - np.average(targets[rows], axis=0, weights=weights[rows])
        ridge = Ridge(fit_intercept=False, tol=1e-2).fit(
            vectors[rows], centred[rows], weights[rows]
        )
        scorers[fold] = np.atleast_2d(ridge.coef_).T
        agreements[held] = ((vectors[held] @ scorers[fold]) * centred[held]).sum(axis=1)
    is_clear = assured_gain(agreements, units=units, risk=LUCK_RISK) > 0
    return scorers if is_clear else scorers[:, :, :0]


def _deviation(rows: Array, weights: Array) -> float:
    squares = (rows - weights @ rows / weights.sum()) ** 2
    return float(np.sqrt(weights @ squares.sum(axis=1) / weights.sum()))


def _learn_terms(
    texts: Array, places: Array, groups: Array | None
) -> tuple[dict[str, list[str]], dict[str, Array]]:
    """Return the terms that two rows have, or two groups so that none names one, and their IDF."""
    if groups is None:
        documents = texts[:MOST_TEXTS].repeat(np.bincount(places)[:MOST_TEXTS].clip(max=2))
    else:
        uses = pd.DataFrame({"place": places, "group": groups}).drop_duplicates()
        uses = uses.sort_values("place", kind="stable")[: 2 * MOST_TEXTS]
        documents = pd.Series(texts[uses.place]).groupby(uses.group.to_numpy()).agg(" ".join)
    is_short = np.mean([text.count(" ") for text in texts]) < MOST_WORDS_FOR_CHARACTERS
    terms, idf = {}, {}
    for name in ANALYZERS if is_short else ["word"]:
        with suppress(ValueError):  # no term is left
            counts = _count_terms(counter := _counter(name), documents)
            shared = np.flatnonzero(np.bincount(counts.indices) > 1)
            totals = np.bincount(counts.indices, counts.data)[shared]
            kept = np.sort(shared[np.argsort(-totals, kind="stable")[:MOST_TERMS]])
            idf[name] = TfidfTransformer().fit(counts[:, kept]).idf_
            terms[name] = counter.get_feature_names_out()[kept].tolist()
    return terms, idf
