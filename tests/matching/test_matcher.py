import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings, strategies as st
from pandas.testing import assert_frame_equal
from scipy.special import expit
from sklearn.exceptions import NotFittedError
from sklearn.feature_extraction.text import HashingVectorizer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from metriclearn import RecordMatcher, load, save
from metriclearn.constraints import Answers
from tests.matching.people import (
    EVERYONE,
    KNOWN,
    LEFT,
    RIGHT,
    TRUTH,
    f1,
    pairs_of,
    people,
    retyped,
)


@pytest.fixture(scope="module")
def matcher():
    return RecordMatcher().fit(LEFT, RIGHT, KNOWN)


@pytest.fixture(scope="module")
def duplicates():
    """Sixty people have three records, sixty have two, and sixty have one."""
    table = pd.concat([EVERYONE[:180], retyped(EVERYONE[:120]), retyped(EVERYONE[:60], 2)])
    who = table.index.to_numpy()
    truth = np.argwhere(np.triu(who[:, None] == who, 1))
    known = np.random.default_rng(0).permutation(truth)[:60]
    return RecordMatcher().fit(table, pairs=known), truth


def test_matches_alone_find_the_rest_and_leave_strangers_alone(matcher):
    assert f1(matcher.matches_, TRUTH) > 0.98
    assert matcher.one_to_one_
    assert matcher.candidate_recall_ == 1
    assert matcher.matches_["probability"][: len(KNOWN)].eq(1).all()
    assert len(matcher.candidates_) < len(LEFT) * len(RIGHT) / 10
    assert matcher.column_weights_["born"] > 5 * matcher.column_weights_["shoe"]


def test_probabilities_are_calibrated_where_the_columns_leave_doubt():
    everyone = people(1500)[["first", "town", "last", "shoe"]]
    everyone["last"] = everyone["last"].str[:4]
    truth = np.column_stack([np.arange(500, 1000), np.arange(500)])
    found = RecordMatcher().fit(everyone[:1000], retyped(everyone)[500:], truth[:150]).candidates_
    doubtful = found[found["probability"].between(0.05, 0.95)]
    assert len(doubtful) > 50
    is_right = doubtful["left"] == doubtful["right"] + 500
    assert is_right.mean() == pytest.approx(doubtful["probability"].mean(), abs=0.1)


def test_easy_or_mistaken_known_matches_do_not_mislead():
    everyone = people(600)
    left, right = everyone[:500], retyped(everyone)[100:]
    truth = np.column_stack([np.arange(100, 500), np.arange(400)])
    names = ["first", "last", "town", "born"]
    is_exact = (left[names][100:] == right[names][:400]).all(axis=1).to_numpy()
    assert f1(RecordMatcher().fit(left, right, truth[is_exact]).matches_, truth) > 0.97
    mistaken = [*truth[:100], *((row, 400 + row) for row in range(10))]
    assert f1(RecordMatcher().fit(left, right, mistaken).matches_, truth) > 0.97


def test_the_tables_may_have_other_columns_and_spellings():
    right = pd.DataFrame(
        {
            "Row": range(len(RIGHT)),
            "who": (RIGHT["last"].fillna("") + ", " + RIGHT["first"].fillna("")).str.upper(),
            "birthday": pd.to_datetime(RIGHT["born"]).dt.strftime("%d %b %Y"),
            "city": RIGHT["town"].str.replace("e", "é"),
        }
    )
    matcher = RecordMatcher().fit(LEFT.reset_index(), right, KNOWN)
    assert {("born", "birthday"), ("town", "city")} <= set(matcher.column_pairs_)
    assert not {"index", "Row"} & set(matcher.column_weights_)
    assert f1(matcher.matches_, TRUTH) > 0.98


def test_a_series_or_a_list_is_one_column():
    left, right = (table["first"].fillna("") + " " + table["born"] for table in (LEFT, RIGHT))
    matcher = RecordMatcher().fit(left, list(right), KNOWN)
    assert f1(matcher.matches_, TRUTH) > 0.95
    assert pairs_of(matcher.match([right[200]])) == {(0, 125)}


def test_noisy_readings_match_with_no_text_in_common():
    exact, noise = np.random.default_rng(0).normal(size=(2, 150, 4))
    truth = np.column_stack([np.arange(150)] * 2)
    matcher = RecordMatcher().fit(exact, exact + noise / 50, truth[:30])
    assert f1(matcher.matches_, truth) > 0.98


@pytest.mark.parametrize("n_orders", [2, 3])
def test_many_rows_may_share_a_partner(n_orders):
    orders = pd.concat([retyped(EVERYONE[:60], seed) for seed in range(n_orders)])
    truth = np.column_stack([np.arange(len(orders)), orders.index])
    matcher = RecordMatcher().fit(orders, EVERYONE, truth[:30])
    assert not matcher.one_to_one_
    assert f1(matcher.matches_, truth) > 0.97
    forced = RecordMatcher(one_to_one=True, threshold=0.1).fit(orders, EVERYONE, truth[:30])
    assert forced.matches_["right"].is_unique
    assert len(forced.matches_) > 50


def test_a_row_whose_partner_has_a_copy_is_still_matched():
    right = pd.concat([RIGHT, RIGHT[100:102]])
    assert {175, 176} <= set(RecordMatcher().fit(LEFT, right, KNOWN).matches_["left"])


def test_duplicates_form_clusters(duplicates):
    matcher, truth = duplicates
    assert f1(matcher.matches_, truth) > 0.98
    together = np.argwhere(np.triu(matcher.labels_[:, None] == matcher.labels_, 1))
    assert together.tolist() == matcher.matches_[["left", "right"]].to_numpy().tolist()
    found = matcher.match(EVERYONE.iloc[[5, 250, 130]])
    assert pairs_of(found) == {(0, 5), (0, 185), (0, 305), (2, 130)}


def test_copies_join_however_many_and_blank_rows_stay_alone():
    blank = EVERYONE[:0].reindex(range(3))
    table = pd.concat([EVERYONE[:100], retyped(EVERYONE[:40]), EVERYONE.iloc[[99] * 200], blank])
    labels = RecordMatcher().fit(table, pairs=[(row, 100 + row) for row in range(20)]).labels_
    assert np.bincount(labels)[labels[[99, -3, -2, -1]]].tolist() == [201, 1, 1, 1]


def test_third_records_join_where_most_duplicates_come_in_twos():
    table = pd.concat([EVERYONE, retyped(EVERYONE[:80]), retyped(EVERYONE[70:80], 2)])
    truth = np.argwhere(np.triu(table.index.to_numpy()[:, None] == table.index.to_numpy(), 1))
    assert f1(RecordMatcher().fit(table, pairs=truth[:8]).matches_, truth) > 0.98


def test_without_answers_strangers_get_no_match():
    assert RecordMatcher().fit(EVERYONE[:150], EVERYONE[150:]).matches_.empty
    assert RecordMatcher().fit([["ab"], ["cd"]]).match([["ab"], ["x"]])["left"].tolist() == [0]
    assert RecordMatcher().fit(EVERYONE).labels_.tolist() == list(range(300))


def test_an_encoder_matches_rows_that_share_no_text():
    shifted = str.maketrans("bdfgklmnprstvzaeiou", "бдфгклмнпрствзаеиоу")
    left = EVERYONE[:100][["first", "last"]]
    right = left.map(lambda cell: cell.translate(shifted))
    translate = FunctionTransformer(lambda texts: [text.translate(shifted) for text in texts])
    encoder = make_pipeline(translate, HashingVectorizer(n_features=512))
    truth = np.column_stack([np.arange(100)] * 2)
    matcher = RecordMatcher(encoder=encoder).fit(left, right, truth[:30])
    assert f1(matcher.matches_, truth) > 0.95
    assert pairs_of(matcher.match(left[90:92])) == {(0, 90), (1, 91)}
    assert max(matcher.column_weights_, key=matcher.column_weights_.get) == "(embedding)"


def test_new_rows_match_as_fitted_ones_do(matcher):
    new = retyped(EVERYONE[225:], 5)[["shoe", "born", "town", "last", "first"]]
    assert f1(matcher.match(new), np.column_stack([range(75), range(150, 225)])) > 0.97
    assert matcher.match(people(20, seed=9)).empty
    assert matcher.match(LEFT[:0].reindex([0])).empty
    assert pairs_of(matcher.match(pl.DataFrame(LEFT[200:201].to_dict("list")))) == {(0, 125)}


def test_explain_shows_the_column_that_differs():
    right = RIGHT.copy()
    right.iloc[100] = LEFT.iloc[175]
    right.iloc[100, right.columns.get_loc("born")] = "1931-02-03"
    matcher = RecordMatcher(one_to_one=False).fit(LEFT, right, KNOWN)
    shown = matcher.explain([(175, 100)]).loc[175, 100]
    assert shown.loc["born"].tolist()[:2] == [LEFT["born"][175], "1931-02-03"]
    assert shown["contribution"][list(LEFT)].idxmin() == "born"
    some = matcher.candidates_.query("1e-4 < probability < 1")
    log_odds = matcher.explain(some)["contribution"].groupby(["left", "right"]).sum()
    assert expit(log_odds.to_numpy()) == pytest.approx(some["probability"].to_numpy(), abs=1e-4)


@pytest.mark.parametrize("is_within", [False, True])
def test_no_question_follows_from_the_others_and_every_answer_holds(is_within):
    tables = [pd.concat([LEFT, RIGHT, retyped(RIGHT[:99], 3)])] if is_within else [LEFT, RIGHT]
    who = [tables[0].index, tables[-1].index]
    pairs, same = [], []
    for _ in range(2):
        matcher = RecordMatcher().fit(*tables, pairs=pairs, same=same)
        questions = matcher.suggest_pairs(30)
        assert questions.shape == (30, 2)
        for pair in questions:
            assert Answers(pairs, same, *map(len, tables)).implied(pair[None]) == 0
            pairs, same = [*pairs, pair], [*same, who[0][pair[0]] == who[1][pair[1]]]
    found = pairs_of(matcher.fit(*tables, pairs=pairs, same=same).matches_)
    assert [tuple(pair) in found for pair in pairs] == same
    assert np.mean([who[0][one] == who[1][other] for one, other in found]) > 0.98
    assert len(found) > 0.97 * (150 + 174 * is_within)


def test_a_refusal_holds_against_the_text():
    matcher = RecordMatcher().fit(LEFT, RIGHT, [*KNOWN, (200, 125)], [True] * 30 + [False])
    assert (200, 125) not in pairs_of(matcher.matches_)


def test_threads_and_the_order_of_answers_change_nothing(matcher):
    other = RecordMatcher(n_jobs=2).fit(LEFT, RIGHT, [*KNOWN[::-1], KNOWN[0]])
    assert_frame_equal(other.candidates_, matcher.candidates_, check_exact=True)


def test_a_saved_or_pickled_matcher_answers_alike(duplicates, tmp_path):
    matcher = duplicates[0]
    found = matcher.match(RIGHT)
    save(matcher, tmp_path / "matcher")
    for other in (load(tmp_path / "matcher"), pickle.loads(pickle.dumps(matcher))):
        assert_frame_equal(other.matches_, matcher.matches_)
        assert_frame_equal(other.match(RIGHT), found)
        assert_frame_equal(other.explain(KNOWN), matcher.explain(KNOWN))
        assert np.array_equal(other.suggest_pairs(5), matcher.suggest_pairs(5))


def test_progress_is_shown_on_request(capsys):
    RecordMatcher().fit(LEFT[:20], RIGHT[:20])
    assert not capsys.readouterr().err
    RecordMatcher(verbose=True).fit(LEFT[:20], RIGHT[:20])
    assert "Searching: 100%" in capsys.readouterr().err


def test_an_unclear_column_is_named_until_an_option_settles_it():
    days = pd.to_datetime("2024-01-01") + pd.to_timedelta(np.arange(12), "D")
    left, right = LEFT[:12].assign(seen=days.strftime("%d/%m/%Y")), LEFT[:12].assign(seen=days)
    with pytest.warns(UserWarning, match="'seen'.*dayfirst"):
        RecordMatcher().fit(left, right)
    shown = RecordMatcher(dayfirst=True).fit(left, right).explain([(3, 3)]).loc[3, 3, "seen"]
    assert shown.tolist()[:2] == ["2024-01-04"] * 2


CELLS = st.sampled_from(
    [None, "", "a", "Ab 12", "ab-12", "é’ß", "東京 😀", "\0", "n/a", 3, 2.5, np.inf]
)
TABLES = st.lists(st.tuples(CELLS, CELLS), min_size=2, max_size=6).map(pd.DataFrame)


@settings(max_examples=20, derandomize=True, deadline=None)
@given(TABLES, st.none() | TABLES, st.sampled_from([True, False, None]))
def test_any_small_table_gives_a_consistent_result(left, right, answer):
    answers = () if answer is None else ([(0, 1)], [answer])
    matcher = RecordMatcher().fit(left, right, *answers)
    assert answer is None or ((0, 1) in pairs_of(matcher.matches_)) == answer
    assert matcher.candidates_["probability"].between(0, 1).all()
    assert matcher.match(left)["probability"].between(0.5, 1).all()
    assert np.isfinite(matcher.explain([(0, 1)])["contribution"]).all()
    assert len(matcher.suggest_pairs(100)) <= len(matcher.candidates_)


@pytest.mark.parametrize(
    ("options", "pairs", "same", "message"),
    [
        ({}, [(0, 100)], None, "right row 100.*0 to 49"),
        ({}, [("a7", "b7")], None, "get_indexer"),
        ({}, [(-1, 0)], None, "out of range"),
        ({}, [(0, 1)], [True, False], "a label for each"),
        ({}, [(0, 1), (0, 1)], [True, False], r"contradict.*\(0, 1\)"),
        ({"one_to_one": True}, [(0, 1), (2, 1), (3, 3)], None, r"\(0, 1\), \(2, 1\) share"),
        ({"one_to_one": "yes"}, None, None, "one_to_one must"),
        ({"threshold": 1}, None, None, "threshold must"),
        ({"decimal": ";"}, None, None, "decimal must"),
        ({"encoder": "bert"}, None, None, "encoder must"),
        ({"column_pairs": {"first": "name"}}, None, None, "column_pairs must"),
    ],
)
def test_bad_input_is_named_and_leaves_a_fit_as_it_was(matcher, options, pairs, same, message):
    other = pickle.loads(pickle.dumps(matcher)).set_params(**options)
    with pytest.raises(ValueError, match=message):
        other.fit(LEFT, RIGHT[:50], pairs, same)
    assert_frame_equal(other.matches_, matcher.matches_)
    assert other._sizes == (225, 225)


def test_limits_and_misuse_are_named(matcher):
    with pytest.raises(ValueError, match="limit of 200"):
        RecordMatcher().fit(np.zeros((3, 201)))
    with pytest.raises(ValueError, match="pairs="):
        RecordMatcher().fit(LEFT, KNOWN)
    with pytest.raises(ValueError, match="lacks the columns"):
        matcher.match(LEFT[["first"]])
    with pytest.raises(NotFittedError):
        RecordMatcher().suggest_pairs(3)
