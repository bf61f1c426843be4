"""The kernels and the competition, against literal loops."""

from itertools import product

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from scipy.special import expit

from metriclearn._kernels import records as kernels
from metriclearn.constraints import Answers
from metriclearn.matching._clusters import cluster
from metriclearn.matching._partners import STRICT, Graph, probabilities

QUICK = settings(max_examples=40, derandomize=True, deadline=None)
WORDS = st.text("abc", min_size=1, max_size=63)


def levenshtein(one, other):
    row = list(range(len(other) + 1))
    for i, letter in enumerate(one, 1):
        above, row = row, [i]
        for j, other_letter in enumerate(other):
            row.append(min(row[j] + 1, above[j + 1] + 1, above[j] + (letter != other_letter)))
    return row[-1]


@QUICK
@given(WORDS, WORDS)
def test_the_edit_similarity_is_levenshteins(one, other):
    texts = [
        (np.array(list(map(ord, t)), np.uint16), np.array([[0, len(t)]])) for t in (one, other)
    ]
    expected = 1 - levenshtein(one, other) / max(len(one), len(other))
    assert kernels.edit_similarities(*texts[0], *texts[1])[0] == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("tolerances", [(STRICT, STRICT), (STRICT, 1), (0.1, 0.01), (1, 1)])
def test_the_competition_on_a_tree_equals_the_sum_over_all_sets_of_matches(tolerances):
    pairs = np.array([[0, 0], [0, 1], [0, 2], [1, 2], [2, 2], [2, 3], [3, 4]])
    log_odds = np.random.default_rng(0).normal(1, 2, len(pairs))
    subsets = np.array(list(product([False, True], repeat=len(pairs))))
    weights = np.exp(subsets @ log_odds)
    for rows, tolerance in zip(pairs.T, tolerances, strict=True):
        weights *= [float(tolerance) ** (s.sum() - len(set(rows[s]))) for s in subsets]
    found = probabilities(Graph.of(pairs, (4, 5)), log_odds, np.array(tolerances, float))
    assert found == pytest.approx(weights @ subsets / weights.sum(), abs=1e-6)


def test_a_row_that_resembles_two_clusters_does_not_chain_them():
    pairs = np.array([[0, 1], [0, 2], [1, 2], [3, 4], [3, 5], [4, 5], [2, 3]])
    no_answers = Answers(np.empty((0, 2)), [], 6)
    labels, joined, _ = cluster(pairs, np.r_[np.full(6, 0.95), 0.9], no_answers, 0.5, 10)
    assert labels.tolist() == [0, 0, 0, 1, 1, 1]
    assert sorted(joined.tolist()) == pairs[:6].tolist()


@QUICK
@given(st.integers(0, 10_000))
def test_clusters_keep_every_answer(seed):
    generator, pairs = np.random.default_rng(seed), np.column_stack(np.triu_indices(9, 1))
    truth, asked = generator.integers(3, size=9), generator.permutation(pairs)[:8]
    answers = Answers(asked, np.equal(*truth[asked.T]), 9)
    labels, joined, _ = cluster(pairs, expit(generator.normal(1, 3, len(pairs))), answers, 0.5, 10)
    assert np.array_equal(np.equal(*labels[asked.T]), answers.same)
    assert sorted(joined.tolist()) == pairs[np.equal(*labels[pairs.T])].tolist()
