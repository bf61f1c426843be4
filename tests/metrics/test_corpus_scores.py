"""Scores for queries against a corpus, with trec_eval as the oracle."""

import numpy as np
import pytest
import pytrec_eval
from hypothesis import given, strategies as st
from numpy.testing import assert_allclose

from metriclearn.distances import _ranking
from metriclearn.metrics import corpus_scores, ranking_scores


def trec_eval(ranking, pairs, grades, k):
    """Score each query that has a match."""
    judged = {str(query): {} for query in pairs[grades > 0, 0]}
    for (query, document), grade in zip(pairs, grades, strict=True):
        judged.get(str(query), {})[str(document)] = int(grade)
    run = {str(q): {str(d): -float(i) for i, d in enumerate(row)} for q, row in enumerate(ranking)}
    names = {f"ndcg@{k}": f"ndcg_cut_{k}", f"recall@{k}": f"recall_{k}", "mrr": "recip_rank"}
    names["map"] = "map"
    found = pytrec_eval.RelevanceEvaluator(judged, set(names.values())).evaluate(run)
    return {ours: [found[q][name] for q in sorted(found, key=int)] for ours, name in names.items()}


@given(st.integers(0, 999), st.integers(1, 40), st.integers(1, 12), st.sampled_from("bfd"))
def test_the_scores_are_those_of_trec_eval(seed, n_documents, k, dtype):
    generator = np.random.default_rng(seed)
    # Small integers give many ties.
    queries, documents = (generator.integers(-2, 3, (n, 3)).astype(dtype) for n in (9, n_documents))
    pairs = generator.permutation(np.argwhere(generator.random((9, n_documents)) < 0.4))
    pairs = np.vstack([pairs[pairs[:, 0] > 0], [0, 0]])
    grades = np.append(generator.integers(4, size=len(pairs) - 1), 1)
    ranking = np.argsort(-(queries @ documents.T), kind="stable")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_ranking, "MOST_QUERIES", 2)
        patch.setattr(_ranking, "BLOCK_ENTRIES", 20)
        found = corpus_scores(queries, documents, pairs, grades, k=k, average=False)
    means = corpus_scores(queries, documents, pairs, grades, k=k)
    for name, expected in trec_eval(ranking, pairs, grades, k).items():
        assert_allclose(found[name], expected, atol=1e-6)
        assert means[name] == pytest.approx(np.mean(expected), abs=1e-6)

    page = np.pad(ranking, [(0, 0), (0, 13)], constant_values=-1)[:, : k + 1]
    found = ranking_scores(page, pairs, grades, k=k, average=False)
    for name, expected in trec_eval(ranking[:, : k + 1], pairs, grades, k).items():
        assert_allclose(found[name], expected, atol=1e-6)


def test_a_repeated_pair_counts_once_with_its_highest_grade():
    repeated = ranking_scores([[0, 1]], [[0, 1], [0, 0], [0, 1]], [3, 2, 1], k=2)
    assert repeated == ranking_scores([[0, 1]], [[0, 1], [0, 0]], [3, 2], k=2)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"pairs": [[0, 3]]}, "documents in pairs include the index 3"),
        ({"pairs": [[-1, 0]]}, "queries in pairs include the index -1"),
        ({"pairs": [[0, 0.5]]}, "whole row numbers"),
        ({"pairs": [["a", "b"]]}, "whole row numbers"),
        ({"pairs": [0, 1]}, r"shape \(n_pairs, 2\)"),
        ({"relevance": [1, 1]}, "a grade for each of 1 pairs"),
        ({"relevance": [-1]}, "not negative"),
        ({"relevance": [0]}, "positive for some pair"),
        ({"documents": np.diag([1, np.inf, 1])}, "Row 1 of documents"),
        ({"documents": np.ma.masked_equal(np.eye(3), 1)}, "missing value"),
        ({"queries": np.eye(2)}, "2 features, and the documents 3"),
        ({"k": 0}, "k must be"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises(ValueError, match=message):
        corpus_scores(**{"queries": np.eye(3), "documents": np.eye(3), "pairs": [[0, 0]]} | change)


def test_a_search_shallower_than_k_is_refused():
    with pytest.raises(ValueError, match="depth of at least k=10"):
        ranking_scores([[0, 1]], [[0, 1]])
