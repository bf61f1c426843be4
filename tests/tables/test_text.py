"""Columns of text."""

import uuid

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings, strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.feature_extraction.text import HashingVectorizer, TfidfVectorizer

from metriclearn import MetricClassifier, MetricRegressor, Pretrained, TableEncoder, load, save
from metriclearn.tables._text_coding import TextCode
from tests.deep.test_pretrained import TEXT, checkpoint


def reviews(n_rows, seed, n_words=6):
    """One word in each review is of praise or of blame. There are forty such, so each is rare."""
    generator = np.random.default_rng(0)
    words = np.array(["".join(w) for w in generator.choice(list("abcdefghijkl"), (200, 6))])
    generator = np.random.default_rng(seed)
    telling, others = (
        generator.integers(40, size=n_rows),
        generator.integers(40, 200, (n_rows, n_words)),
    )
    texts = [" ".join(row) for row in words[np.c_[telling, others]]]
    return pd.DataFrame({"review": texts, "price": generator.random(n_rows)}), telling % 2


X, Y = reviews(300, 0)


@pytest.fixture(scope="module")
def encoder():
    return TableEncoder().fit(X, Y)


@pytest.mark.parametrize(
    ("make", "kind"),
    [
        (lambda n: f"Red kettle, model {n}", "text"),
        (lambda n: f"東京都{n}番地", "text"),
        (lambda n: f"Brand-{n % 50}", "text"),
        (lambda n: f"Brand-{n % 20}", "category"),
        (lambda n: f"Z{n % 50}", "category"),
        (lambda n: f"AB-{n:05}", "identifier"),
        (lambda n: str(uuid.uuid5(uuid.NAMESPACE_OID, str(n))), "identifier"),
    ],
)
def test_words_are_text_and_codes_are_not(make, kind):
    table = pd.DataFrame({"a": list(map(make, range(100))), "b": range(100)})
    assert TableEncoder().fit(table).kinds_["a"] == kind
    assert TableEncoder(kinds={"a": "text"}).fit(table).kinds_["a"] == "text"


def test_the_parts_of_words_are_weighted_as_scikit_learn_does():
    texts = np.array([*X.review[:40], "Café  café\tCAFE a", "cafés a", ""], object)
    code = TextCode.learn(texts, np.ones(43), None, None, 2, None)
    options = {"strip_accents": "unicode", "sublinear_tf": True, "min_df": 2}
    oracle = TfidfVectorizer(analyzer="char_wb", ngram_range=(3, 4), **options).fit(texts)
    for asked in (texts, [""]):
        found = code._tf_idf("char_wb", asked)
        assert_allclose(found.toarray(), oracle.transform(asked).toarray(), atol=1e-6)


def test_rows_that_differ_by_an_edit_of_their_text_are_held_out_together():
    rng = np.random.default_rng(5)
    words = ["".join(rng.choice(list("abcdefghiklmnoprstu"), 6)) for _ in range(500)]
    texts = [" ".join(rng.choice(words, 8)) for _ in range(550)]
    table = pd.DataFrame({"title": texts, "size": rng.normal(size=550)})
    y = rng.normal(table["size"])
    relisted = pd.concat([table[:150], table[:150].assign(title=table.title + " new")])
    model = MetricRegressor(n_steps=10).fit(relisted, np.tile(y[:150], 2))
    low, high = model.predict_interval(table[150:]).T
    assert np.mean((low <= y[150:]) & (y[150:] <= high)) > 0.8


@pytest.mark.parametrize("n_words", [6, 21])
def test_rare_words_predict_and_the_column_gets_the_credit(n_words):
    model = MetricClassifier(n_steps=10).fit(*reviews(500, 0, n_words))
    assert model.score(*reviews(200, 1, n_words)) > 0.85
    assert model.feature_importances_[0] > 0.9
    assert model.explain(X[:1]).to_frame()["review"].iloc[0] == X.review[0]


@pytest.mark.parametrize("grouped", [False, True])
def test_a_text_does_not_carry_its_own_target_into_the_intervals(grouped):
    """The target is noise, and the rows of a group share it and most of their words."""
    table, groups = X, np.arange(300) // (5 if grouped else 1)
    if grouped:
        table = X.assign(review=X.review.to_numpy()[groups] + " " + X.review.str[:6])
    y, new = np.random.default_rng(0).normal(size=(2, 300))
    model = MetricRegressor(n_steps=10).fit(table, y[groups], groups=groups if grouped else None)
    low, high = model.predict_interval(reviews(300, 1)[0]).T
    assert np.mean((low <= new) & (new <= high)) > 0.8


def test_no_score_holds_its_own_rows_target():
    noise = np.random.default_rng(0).normal(size=300)
    encoder = TableEncoder().set_output(transform="pandas")
    scores = encoder.fit_transform(X, 2 * Y + noise)["review score 1"]
    assert abs(np.corrcoef(scores, noise)[0, 1]) < 0.15 < 0.5 < np.corrcoef(scores, Y)[0, 1]
    assert "review score 1" not in encoder.fit_transform(X, noise)


@settings(max_examples=8)
@given(st.lists(st.one_of(st.none(), st.text(), st.sampled_from(list(X.review))), min_size=1))
def test_any_text_is_encoded_whatever_its_batch(encoder, texts):
    table = pd.DataFrame({"review": texts, "price": 0.5})
    together = encoder.transform(table)
    assert np.isfinite(together).all()
    assert_allclose(encoder.transform(table[-1:]), together[-1:], atol=1e-5)


def test_the_order_of_the_rows_case_and_accents_change_nothing(encoder):
    written = X.assign(review=X.review.str.upper() + " ")[::-1]
    assert_allclose(
        TableEncoder().fit(written, Y[::-1]).transform(X), encoder.transform(X), atol=1e-3
    )
    new = reviews(5, 1)[0]
    accented = new.assign(review=new.review.str.replace("e", "é"))
    assert_array_equal(encoder.transform(accented), encoder.transform(new))


def test_the_users_encoder_replaces_tf_idf_and_is_saved(encoder, tmp_path):
    pretrained = Pretrained(checkpoint(tmp_path, "bert", TEXT))
    for given_encoder in (HashingVectorizer(n_features=8), pretrained):
        own = TableEncoder(text_encoder=given_encoder, n_topics=5).fit(X[:50], Y[:50])
        assert sum("topic" in name for name in own.get_feature_names_out()) == 5
    for each in (own, encoder):
        save(each, tmp_path / "encoder")
        assert_array_equal(load(tmp_path / "encoder").transform(X[:9]), each.transform(X[:9]))
    with pytest.raises(ValueError, match="text_encoder must be"):
        TableEncoder(text_encoder="minilm").fit(X)


def test_a_unit_with_no_number_is_a_gap():
    encoder = TableEncoder().fit(pd.DataFrame({"power": ["66.1 bhp", "69 bhp", "115 bhp"]}))
    assert encoder.format_.read(pd.DataFrame({"power": [" bhp", "null bhp"]})).power.isna().all()
