"""The retrieval adapter, on small tasks whose best map is known."""

import pickle
import tracemalloc
from functools import partial

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings, strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import approx_fprime
from scipy.special import log_softmax
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.feature_extraction.text import HashingVectorizer
from sklearn.preprocessing import normalize

from metriclearn import RetrievalAdapter, load, save
from metriclearn.distances import _ranking
from metriclearn.metrics import _corpus, corpus_scores
from metriclearn.retrieval import _lexical, _selection, _training
from tests.persistence.test_schema import undeclared

ROWS = np.arange(400)
PAIRS = np.c_[ROWS, ROWS]


def task(noise=(3, 0.2), seed=0):
    """Each query is its document plus noise, of one size in 4 features and another in 12."""
    documents, errors = np.random.default_rng(seed).normal(size=(2, 400, 16))
    return normalize(documents + errors * np.repeat(noise, [4, 12])), normalize(documents)


QUERIES, DOCUMENTS = task()


def fitted(queries=QUERIES, documents=DOCUMENTS, n_pairs=200, **parameters):
    return RetrievalAdapter(**parameters).fit(queries, documents, PAIRS[:n_pairs])


def unseen_score(adapter, queries=QUERIES):
    return adapter.score(queries[200:], PAIRS[200:] - [200, 0])


def raw_score(queries=QUERIES, documents=DOCUMENTS):
    return corpus_scores(queries, documents, PAIRS[200:])["ndcg@10"]


@pytest.fixture(scope="module")
def topics():
    """Each of 40 documents says little about its 15 queries, and 8 features cannot map them all."""
    generator = np.random.default_rng(0)
    centres, labels = generator.normal(size=(40, 8)), np.arange(600) % 40
    queries = centres[labels] + 0.3 * generator.normal(size=(600, 8))
    documents, pairs = centres + 1.5 * generator.normal(size=(40, 8)), np.c_[range(600), labels]
    return RetrievalAdapter().fit(queries, documents, pairs[:400]), queries, documents, pairs[400:]


@pytest.mark.parametrize("side", ["both", "query"])
def test_learning_helps_unseen_queries_as_validation_predicts(side):
    adapter = fitted(side=side)
    assert adapter.adapted_
    assert unseen_score(adapter) > 0.95 > 0.75 > raw_score()
    before = corpus_scores(QUERIES, DOCUMENTS, PAIRS[:200])["ndcg@10"]
    assert adapter.validation_scores_["before"] == pytest.approx(before)
    assert adapter.validation_scores_["after"] == pytest.approx(unseen_score(adapter), abs=0.03)


@pytest.mark.parametrize("side", ["both", "query"])
def test_it_learns_a_rotation_between_queries_and_documents(side):
    queries = task((0.3, 0.3))[0] @ np.linalg.qr(np.random.default_rng(1).normal(size=(16, 16)))[0]
    assert unseen_score(fitted(queries, side=side), queries) > 0.9 > 0.1 > raw_score(queries)


@pytest.mark.parametrize("side", ["both", "query"])
def test_a_direction_that_all_embeddings_share_does_not_hinder_it(side):
    queries, documents = (normalize(np.c_[rows, np.full(400, 4)]) for rows in (QUERIES, DOCUMENTS))
    assert unseen_score(fitted(queries, documents, side=side), queries) > 0.93


def test_the_query_side_leaves_an_index_of_any_lengths_as_it_is():
    documents = DOCUMENTS * np.linspace(50, 70, 400)[:, None]
    adapter = fitted(documents=documents, side="query")
    assert adapter.transform_documents(documents, rows=ROWS) is documents
    expected = adapter.transform_queries(QUERIES) @ documents.T
    assert_allclose(adapter.search(QUERIES, 3)[1], np.sort(expected)[:, :-4:-1], rtol=1e-5)
    assert unseen_score(adapter) > raw_score(documents=documents) + 0.2


@pytest.mark.parametrize("side", ["both", "query"])
@pytest.mark.parametrize("case", ["perfect", "even noise", "wrong matches", "two matches"])
def test_where_learning_cannot_help_it_is_the_identity_and_says_so(side, case):
    queries = {"perfect": DOCUMENTS, "even noise": task((1, 1))[0]}.get(case, QUERIES[::-1])
    with pytest.warns(UserWarning, match="no clear gain .* is the identity"):
        adapter = fitted(queries, n_pairs=2 if case == "two matches" else 200, side=side)
    assert (adapter.adapted_, adapter.alpha_, adapter.n_iter_) == (False, np.inf, 0)
    assert adapter.validation_scores_["after"] == adapter.validation_scores_["before"]
    assert_array_equal(adapter.transform_queries(queries), queries)
    assert_array_equal(adapter.transform_documents(DOCUMENTS, ROWS), DOCUMENTS)


def test_copies_of_a_query_do_not_make_wrong_matches_look_right():
    repeated = np.tile(QUERIES[:20], (20, 1))
    with pytest.warns(UserWarning, match="on 20 held-out queries"):
        RetrievalAdapter().fit(repeated, DOCUMENTS, np.c_[ROWS, 100 + ROWS % 20])


def test_alpha_blends_the_map_with_the_identity():
    assert_allclose(fitted(alpha=1e6).query_components_, np.eye(16), atol=1e-5)
    assert unseen_score(fitted(alpha=0)) > unseen_score(fitted(alpha=3)) > raw_score()


def test_shorter_vectors_keep_the_features_that_match():
    adapter = fitted(n_components=12)
    assert adapter.transform_queries(QUERIES).shape == (400, 12)
    assert adapter.transform_documents(DOCUMENTS, ROWS).shape == (400, 12)
    assert unseen_score(adapter) > 0.95
    with pytest.warns(UserWarning, match="leading principal components"):
        unlearned = fitted(DOCUMENTS, n_components=12).document_components_
    assert_allclose(unlearned @ unlearned.T, np.eye(12), atol=1e-5)


def test_grades_decide_which_match_comes_first():
    # One half of a query copies a document of the first kind, and the other one of the second.
    queries = normalize(np.random.default_rng(0).normal(size=(400, 16)))
    documents = normalize(np.vstack([queries * np.repeat(keep, 8) for keep in ([1, 0], [0, 1])]))
    pairs = np.vstack([PAIRS[:200], PAIRS[:200] + np.array([0, 400])])
    for grades, offset in (([5, 1], 0), ([1, 5], 400)):
        adapter = RetrievalAdapter(side="query")
        adapter.fit(queries, documents, pairs, np.repeat(grades, 200))
        assert np.mean(adapter.search(queries[200:], 1)[0][:, 0] == ROWS[200:] + offset) > 0.6


def test_a_pair_of_grade_zero_or_a_repeated_pair_changes_nothing():
    pairs = np.vstack([PAIRS[:200], PAIRS[:50], [[3, 7], [300, 9]]])[::-1]
    adapter = RetrievalAdapter().fit(QUERIES, DOCUMENTS, pairs, [0, 0] + [1] * 250)
    assert_array_equal(adapter.query_components_, fitted().query_components_)


def test_documents_with_many_queries_move_toward_them(topics):
    adapter, queries, documents, unseen = topics
    unmoved = clone(adapter).set_params(shift=0)
    unmoved.fit(queries, documents, np.c_[ROWS, ROWS % 40])
    assert adapter.shift_ > 0
    assert adapter.score(queries, unseen) > unmoved.score(queries, unseen) + 0.05

    moved = adapter.transform_documents(documents, rows=range(40))
    plain = adapter.transform_documents(documents, rows=[-1] * 40)
    assert_allclose(plain, normalize(documents @ adapter.document_components_.T), atol=1e-6)
    some = adapter.transform_documents(documents[[7, 2, 5]], rows=[7, -1, 5])
    assert_allclose(some, [moved[7], plain[2], moved[5]], atol=1e-6)


@given(st.lists(st.integers(0, 39), min_size=1), st.sampled_from(["f2", "f4", "f8"]))
def test_a_fitted_document_gets_its_shift_however_it_is_passed(topics, rows, dtype):
    adapter, queries, documents, _ = topics
    mixed = np.vstack([documents[rows], queries[:3]]).astype(dtype)
    expected = adapter.transform_documents(mixed, [*rows, -1, -1, -1])
    assert_array_equal(adapter.transform_documents(mixed), expected)


def test_copies_of_a_document_move_together():
    documents = np.vstack([DOCUMENTS, DOCUMENTS[:5]])
    adapter = RetrievalAdapter(shift=0.5).fit(QUERIES, documents, [*PAIRS[1:99], [300, 402]])
    expected = adapter.transform_documents(documents, range(405))
    assert_allclose(adapter.transform_documents(documents), expected, atol=1e-6)


def test_a_memmap_whose_file_changes_is_refused(tmp_path):
    np.save(path := tmp_path / "corpus.npy", DOCUMENTS)
    shared, copied = (fitted(documents=np.load(path, mmap_mode=mode)) for mode in ("r", "r+"))
    expected = shared.search(QUERIES)
    np.load(path, mmap_mode="r+")[:] = QUERIES
    assert_array_equal(copied.search(QUERIES), expected)
    with pytest.raises(ValueError, match="has changed since the fit"):
        shared.search(QUERIES)


@given(st.integers(1, 50), st.integers(0, 20))
def test_search_is_the_inner_product_of_the_transforms(topics, k, n_queries):
    adapter, queries, documents, _ = topics
    rows, scores = adapter.search(queries[:n_queries], k)
    products = adapter.transform_queries(queries[:n_queries])
    products = products @ adapter.transform_documents(documents, rows=range(40)).T
    assert_allclose(scores, -np.sort(-products)[:, :k], atol=1e-5)
    assert_allclose(scores, np.take_along_axis(products, rows, axis=1), atol=1e-5)


def test_ties_go_to_the_lower_row_and_zeros_stay_finite():
    documents = np.vstack([DOCUMENTS[:399], np.zeros(16)])
    rows, scores = fitted(documents=documents).search(np.zeros((1, 16)), 400)
    assert_array_equal(rows[0], ROWS)
    assert not scores.any()


@pytest.mark.parametrize("side", ["both", "query"])
def test_the_gradient_is_that_of_the_cross_entropy(side):
    generator = np.random.default_rng(0)
    matches = _corpus.read_matches([[0, 0], [0, 1], [1, 1], [2, 2]], [1, 3, 1, 1], 3, 3)
    sides = QUERIES[:3, :4], np.full(3, -1), DOCUMENTS[:3, :4]
    trainer = _training.Trainer(*sides, matches, side, 4, generator)
    trainer._query_directions, trainer._document_directions = trainer._queries, trainer._documents
    rows, found, targets = next(trainer._batches(matches))

    def loss(flat):
        weights, documents = flat.reshape(-1, 4, 4), trainer._documents[found]
        documents = normalize(documents @ weights[1]) if side == "both" else documents
        logits = normalize(trainer._queries[rows] @ weights[0]) @ documents.T
        return -np.sum(targets * log_softmax(_training.SHARPNESS[side] * logits, axis=1))

    weights = generator.normal(size=(2 if side == "both" else 1, 4, 4))
    expected = approx_fprime(weights.ravel(), loss).reshape(weights.shape)
    expected += _training.COUPLING * expected[::-1] * (side == "both")
    gradients = _training.SHARPNESS[side] * trainer._gradients(weights, rows, found, targets)
    assert_allclose(gradients, expected, atol=1e-4)


@settings(max_examples=4)
@given(st.sampled_from([2.0**-40, 2.0**40]), st.permutations(range(200)))
def test_units_and_the_order_of_the_pairs_do_not_matter(scale, order):
    adapter = RetrievalAdapter().fit(QUERIES * scale, DOCUMENTS * scale, PAIRS[order])
    assert_array_equal(adapter.search(QUERIES * scale)[0], fitted().search(QUERIES)[0])


def test_containers_give_one_model_which_later_edits_do_not_reach():
    documents, state = DOCUMENTS.copy(), np.random.get_state()[1].copy()  # noqa: NPY002
    adapter = RetrievalAdapter().fit(QUERIES.tolist(), documents, pd.DataFrame(PAIRS[:200] / 1))
    documents[:] = 0
    assert_array_equal(adapter.search(pd.DataFrame(QUERIES)), fitted().search(QUERIES))
    assert_array_equal(np.random.get_state()[1], state)  # noqa: NPY002


@pytest.mark.parametrize(
    "form",
    [
        lambda X: pd.Series(list(X)),
        lambda X: pl.Series(X.tolist()),
        partial(pd.DataFrame, dtype="Float64"),
    ],
)
def test_embeddings_may_be_a_column_of_vectors_or_nullable(topics, form):
    adapter, queries, _, _ = topics
    assert_array_equal(adapter.search(form(queries)), adapter.search(queries))
    assert adapter.search([], 3)[0].shape == (0, 3)


def test_each_side_keeps_its_column_names(tmp_path):
    queries, documents = pd.DataFrame(QUERIES).add_prefix("q"), pl.DataFrame(DOCUMENTS)
    save(fitted(queries, documents), tmp_path / "adapter")
    adapter = load(tmp_path / "adapter")
    assert_array_equal(adapter.search(queries), adapter.search(QUERIES))
    with pytest.raises(ValueError, match="columns of the queries must be those of the fit"):
        adapter.search(queries.iloc[:, ::-1])
    with pytest.raises(ValueError, match="columns of the documents must be those of the fit"):
        adapter.transform_documents(documents[:, ::-1])
    adapter.fit(queries, pd.DataFrame(DOCUMENTS, columns=queries.columns), PAIRS[:99])
    assert list(adapter.feature_names_in_) == list(queries)
    assert not hasattr(adapter.fit(QUERIES, DOCUMENTS, PAIRS[:99]), "feature_names_in_")


def test_it_warns_if_it_was_still_improving_at_max_iter(topics):
    with pytest.warns(ConvergenceWarning, match="still improving at max_iter=4"):
        assert not fitted(QUERIES[:, ::-1], max_iter=4).converged_
    assert topics[0].converged_


def test_a_large_memmap_is_not_copied_and_is_scored_whole(tmp_path, monkeypatch):
    distractors = normalize(np.random.default_rng(1).normal(size=(100_000, 16)))
    np.save(tmp_path / "corpus.npy", np.vstack([DOCUMENTS, distractors]).astype(np.float32))
    corpus = np.load(tmp_path / "corpus.npy", mmap_mode="r")
    monkeypatch.setattr(_ranking, "MOST_SCORES", 2**18)
    monkeypatch.setattr(_ranking, "BLOCK_ENTRIES", 2**15)
    monkeypatch.setattr(_selection, "MOST_COMPARED", 1000)
    monkeypatch.setattr(_training, "MOST_SAMPLED", 1000)
    tracemalloc.start()
    adapter = fitted(documents=corpus, n_pairs=100)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 0.7 * corpus.nbytes
    before = corpus_scores(QUERIES, corpus, PAIRS[:100])["ndcg@10"]
    assert adapter.validation_scores_["before"] == pytest.approx(before)
    assert unseen_score(adapter) > before + 0.4


def test_queries_with_very_many_matches_keep_one_in_their_batch(monkeypatch):
    monkeypatch.setattr(_training, "MOST_BATCH_DOCUMENTS", 20)
    assert unseen_score(fitted()) > 0.95


def test_documents_with_no_known_match_are_measured_and_spared(topics):
    _, queries, documents, unseen = topics
    known = np.c_[range(400), np.arange(400) % 40]
    known, new = known[known[:, 1] >= 12], unseen[unseen[:, 1] < 12]
    raw = corpus_scores(queries, normalize(documents), new)["ndcg@10"]
    careless, careful = (
        RetrievalAdapter(new_document_tolerance=most).fit(queries, normalize(documents), known)
        for most in (1, 0.01)
    )
    assert careless.score(queries, new) < raw - 0.1 < raw - 0.05 < careful.score(queries, new)
    for adapter, is_harmed in ((careless, True), (careful, False)):
        scores = adapter.validation_scores_
        assert (scores["new_after"] < scores["new_before"] - 0.03) == is_harmed


@pytest.mark.parametrize("pooled", [False, True])
def test_in_one_table_a_row_is_left_out_of_its_own_search(pooled, monkeypatch, tmp_path):
    monkeypatch.setattr(_selection, "MOST_COMPARED", 100 if pooled else 1000)
    table, pairs = np.vstack([QUERIES, DOCUMENTS, QUERIES[-1:]]), PAIRS + np.array([0, 400])
    save(RetrievalAdapter().fit(table, table.copy(), pairs[:200]), tmp_path / "adapter")
    adapter = load(tmp_path / "adapter")
    found = adapter.search(table, 1)[0].ravel()
    assert adapter.exclude_self_
    assert np.mean(found[200:400] == pairs[200:, 1]) > 0.85
    assert adapter.validation_scores_["after"] > 0.9
    assert found[[399, 800]].tolist() == [800, 399]  # copies find each other
    assert_array_equal(adapter.search(table[7:9], 1)[0].ravel(), found[7:9])
    assert np.isfinite(adapter.search(table[:1], 1000)[1]).all()


CODES = [f"{code:06x}" for code in np.random.default_rng(0).integers(16**6, size=400)]
KINDS = ["radio", "kettle", "лампа", "camera"] * 100
LISTINGS = [f"{kind} x-{code}" for kind, code in zip(KINDS, CODES, strict=True)]
OFFERS = [f"new {kind} {code}b" for kind, code in zip(KINDS, CODES, strict=True)]
# It knows the kinds, and takes the two spellings of a code for unrelated words.
WORDS = HashingVectorizer(n_features=32)


@pytest.mark.filterwarnings("ignore:Learning gave no clear gain")
class TestStrings:
    def test_the_lexical_score_finds_what_the_embedding_misses(self):
        adapter = fitted(OFFERS, LISTINGS, encoder=WORDS)
        dense_only = fitted(OFFERS, LISTINGS, encoder=WORDS, lexical_weight=0)
        assert unseen_score(adapter, OFFERS) > 0.99 > 0.2 > unseen_score(dense_only, OFFERS)
        assert adapter.validation_scores_["search"] > 0.99 > adapter.validation_scores_["after"]

    def test_a_code_matches_however_it_is_punctuated(self):
        index = _lexical.LexicalIndex.build(["KX-1.2", "kx 12"], [])
        joined, apart = index.scores(["kx12"])[0]
        assert joined == pytest.approx(1)
        assert apart < 0.7

    def test_accents_make_no_difference(self):
        assert _lexical.LexicalIndex.build(["Café Noël"], []).scores(["cafe noel"]) > 0.999

    def test_easy_matches_keep_the_lexical_score_and_no_text_finds_itself(self):
        table = LISTINGS[:60] + [f"{listing} " for listing in LISTINGS[:60]]
        adapter = RetrievalAdapter(encoder=HashingVectorizer(n_features=256))
        adapter.fit(table, table, PAIRS[:30] + np.array([0, 60]))
        assert adapter.lexical_weight_ == 0.3
        assert adapter.search(table[40:42], 1)[0].ravel().tolist() == [100, 101]

    def test_search_mixes_the_two_cosines(self):
        adapter = fitted(OFFERS, LISTINGS, encoder=WORDS, lexical_weight=0.25, alpha=1)
        asked = [*OFFERS[:5], "", "未知"]
        vectorizer = _lexical._vectorizer().fit(LISTINGS + OFFERS[:200])
        lexical = (vectorizer.transform(asked) @ vectorizer.transform(LISTINGS).T).toarray()
        learned = adapter.transform_queries(asked) @ adapter.transform_documents(LISTINGS, ROWS).T
        expected = -np.sort(-(0.75 * learned + 0.25 * lexical))[:, :5]
        assert_allclose(adapter.search(pd.Series(asked), 5)[1], expected, atol=1e-5)
        assert adapter.search([], 5)[0].shape == (0, 5)

    @pytest.mark.parametrize(
        ("queries", "message"),
        [("a radio", "list of strings"), (["a", None], "row 1 is None"), (QUERIES, "list of str")],
    )
    def test_other_things_than_strings_are_refused(self, queries, message):
        with pytest.raises(ValueError, match=message):
            fitted(queries, LISTINGS, encoder=WORDS)

    def test_too_much_text_for_the_lexical_index_names_the_way_out(self, monkeypatch):
        monkeypatch.setattr(_lexical, "MOST_CHARACTERS", 100)
        with pytest.raises(ValueError, match="Pass lexical_weight=0"):
            fitted(OFFERS, LISTINGS, encoder=WORDS)


def test_saving_and_pickling_keep_the_answers(topics, tmp_path):
    adapter, queries, documents, _ = topics
    assert undeclared(adapter) == set()
    save(adapter, tmp_path / "adapter")
    for copy in (load(tmp_path / "adapter"), pickle.loads(pickle.dumps(adapter))):
        assert_array_equal(copy.search(queries), adapter.search(queries))
        assert_array_equal(*(a.transform_documents(documents, range(40)) for a in (copy, adapter)))
        assert copy.validation_scores_ == adapter.validation_scores_


@pytest.mark.parametrize(
    ("parameters", "data", "message"),
    [
        ({"side": "document"}, {}, "side must be one of"),
        ({"alpha": -1}, {}, "alpha must be"),
        ({"alpha": "best"}, {}, "alpha must be"),
        ({"side": "query", "shift": 0.5}, {}, "shift must be 0"),
        ({"side": "query", "n_components": 4}, {}, "Only side='both' can shorten"),
        ({"n_components": 17}, {}, "exceeds the 16 features"),
        ({"lexical_weight": 0.5}, {}, "needs the texts"),
        ({"lexical_weight": 2}, {}, "from 0 to 1"),
        ({"encoder": "all-MiniLM-L6-v2"}, {}, "must be a Pretrained"),
        ({}, {"queries": OFFERS}, "need an encoder"),
        ({}, {"documents": DOCUMENTS[:, :5]}, "16 features, but the corpus has 5"),
        ({}, {"documents": np.where(ROWS[:, None] == 9, np.nan, DOCUMENTS)}, "Row 9 of documents"),
        ({}, {"documents": 1e30 * DOCUMENTS}, "Rescale the embeddings"),
        ({}, {"queries": 1e-30 * QUERIES}, "Rescale the embeddings"),
        ({}, {"queries": pd.Series([[1.0], [1.0, 2.0]])}, "a row for each embedding"),
        (
            {"encoder": HashingVectorizer(n_features=2**30)},
            {"queries": OFFERS, "documents": LISTINGS},
            "past the limit",
        ),
        ({}, {"pairs": [[0, 0], [0, 1]]}, "two different queries"),
        ({}, {"pairs": [[0, 0], [1, 400]]}, "out of range"),
        ({}, {"queries": np.eye(2, 5000), "documents": np.eye(2, 5000)}, "past the limit"),
    ],
)
def test_bad_input_is_named_and_leaves_the_fit_as_it_was(topics, parameters, data, message):
    adapter = pickle.loads(pickle.dumps(topics[0])).set_params(**parameters)
    with pytest.raises(ValueError, match=message):
        adapter.fit(**{"queries": QUERIES, "documents": DOCUMENTS, "pairs": PAIRS[:2]} | data)
    assert_array_equal(adapter.search(topics[1]), topics[0].search(topics[1]))


def test_bad_questions_are_named(topics):
    adapter, queries, documents, _ = topics
    with pytest.raises(NotFittedError):
        RetrievalAdapter().search(queries)
    with pytest.raises(ValueError, match="a row for each embedding"):
        adapter.search(queries[0])
    with pytest.raises(ValueError, match="a row for each of 40 documents"):
        adapter.transform_documents(documents, rows=[0])
    with pytest.raises(ValueError, match="rows include the index 40"):
        adapter.transform_documents(documents[:1], rows=[40])
    with pytest.raises(ValueError, match="pairs include the index 40"):
        adapter.score(queries, [[0, 40]])
