"""The numeric features of a column of text: its topics, and what it says about the target."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import Ridge
from sklearn.preprocessing import normalize
from sklearn.utils.extmath import randomized_svd

from metriclearn._linalg import stable_keys
from metriclearn._threads import row_blocks
from metriclearn._typing import Array, Samples
from metriclearn.tables._coding import LEAST_DEVIATION, CategoryCode
from metriclearn.validation import assured_gain

MOST_TERMS, MOST_TEXTS, MOST_SCORES, MOST_LEVELS, N_FOLDS = 20_000, 30_000, 32, 100, 5
# The accepted chance of keeping scores of no use, whose chance fit would narrow the intervals.
LUCK_RISK = 1e-3
# Parts of words catch typos, compounds and model numbers. Longer texts have words enough.
MOST_WORDS_FOR_CHARACTERS = 20
ANALYZERS: dict[str, Any] = {
    "word": {"token_pattern": r"\w+", "ngram_range": (1, 2)},
    "char_wb": {"ngram_range": (3, 4)},
}


def _vectorizer(analyzer: str, **options: Any) -> TfidfVectorizer:
    options |= ANALYZERS[analyzer] | {"strip_accents": "unicode", "dtype": np.float32}
    return TfidfVectorizer(analyzer=analyzer, sublinear_tf=True, **options)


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
    row's target, and any other text gets their mean. The commonest texts are ``levels`` too.
    """

    terms: dict[str, list[str]]
    idf: dict[str, Array]
    axes: Array
    scorers: Array
    keys: Array
    folds: Array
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
        folds = units % N_FOLDS
        fitted = {} if encoder else _fit_vectorizers(texts, places, groups)
        if not (encoder or fitted):
            return None
        terms = {name: each.get_feature_names_out().tolist() for name, each in fitted.items()}
        idf = {name: each.idf_ for name, each in fitted.items()}
        nothing = np.empty(0), np.empty(0)
        levels = CategoryCode.learn(values, weights, MOST_LEVELS, groups)
        code = cls(terms, idf, *nothing, keys, folds.astype(np.int8), levels)

        vectors = code._vectors(texts[:MOST_TEXTS], encoder)
        totals = np.bincount(places, weights / weights.mean())[:MOST_TEXTS]
        weighted = sparse.diags_array(np.sqrt(totals, dtype=np.float32)) @ vectors
        n_topics = min(n_topics, *vectors.shape)
        axes = randomized_svd(weighted, n_topics, n_iter=3, random_state=0)[2].T
        scorers = np.zeros((N_FOLDS, len(axes), 0), np.float32)
        if targets is not None:
            sums = [np.bincount(places, each * weights / weights.mean()) for each in targets.T]
            means = np.column_stack(sums)[:MOST_TEXTS] / totals[:, None]
            scorers = _fit_scorers(vectors, means, totals, units[:MOST_TEXTS])
        code = replace(code, axes=axes, scorers=scorers)
        parts = np.hsplit(code._mapped(vectors, keys[:MOST_TEXTS]), [axes.shape[1]])
        topic, score = (max(_deviation(part, totals), LEAST_DEVIATION) for part in parts)
        return replace(code, axes=axes / np.float32(topic), scorers=scorers / np.float32(score))

    @cached_property
    def _vectorizers(self) -> list[TfidfVectorizer]:
        vectorizers = [_vectorizer(name, vocabulary=terms) for name, terms in self.terms.items()]
        for vectorizer, name in zip(vectorizers, self.terms, strict=True):
            vectorizer.idf_ = self.idf[name]
        return vectorizers

    def _vectors(self, texts: Array, encoder: Any) -> Samples:
        if self.terms:
            parts = [each.transform(texts) for each in self._vectorizers]
            return normalize(sparse.hstack(parts, "csr"))
        return normalize(encoder.transform(list(texts))).astype(np.float32)

    def _mapped(self, vectors: Samples, keys: Array) -> Array:
        places = np.searchsorted(self.keys, keys).clip(max=len(self.keys) - 1)
        scores = np.stack([vectors @ scorer for scorer in self.scorers])
        own = scores[self.folds[places], np.arange(len(keys))]
        is_known = (self.keys[places] == keys)[:, None]
        return np.hstack([vectors @ self.axes, np.where(is_known, own, scores.mean(axis=0))])

    def features(self, values: Array, encoder: Any) -> Array:
        texts, keys, places = Texts.of(values)
        blocks = row_blocks(len(texts), MOST_TEXTS // 4)
        mapped = [self._mapped(self._vectors(texts[b], encoder), keys[b]) for b in blocks]
        filled = np.vstack(mapped) * (texts != "")[:, None]
        return np.hstack([filled, self.levels.features(texts)])[places]

    def suffixes(self) -> list[str]:
        topics = [f"topic {number + 1}" for number in range(self.axes.shape[1])]
        scores = [f"score {number + 1}" for number in range(self.scorers.shape[2])]
        return topics + scores + self.levels.suffixes()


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


def _fit_vectorizers(texts: Array, places: Array, groups: Array | None) -> dict[str, Any]:
    """Keep the terms that two rows have, or two groups, so that no term names a group."""
    if groups is None:
        documents = texts[:MOST_TEXTS].repeat(np.bincount(places)[:MOST_TEXTS].clip(max=2))
    else:
        uses = pd.DataFrame({"place": places, "group": groups}).drop_duplicates()
        uses = uses.sort_values("place", kind="stable")[: 2 * MOST_TEXTS]
        documents = pd.Series(texts[uses.place]).groupby(uses.group.to_numpy()).agg(" ".join)
    is_short = np.mean([text.count(" ") for text in texts]) < MOST_WORDS_FOR_CHARACTERS
    fitted = {}
    for name in ANALYZERS if is_short else ["word"]:
        with suppress(ValueError):  # no term is left
            fitted[name] = _vectorizer(name, min_df=2, max_features=MOST_TERMS).fit(documents)
    return fitted
