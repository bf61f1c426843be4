"""A fingerprint changes when the embeddings may, and at no other time."""

import copy
from pathlib import Path

import numpy as np
import pytest
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import make_pipeline, make_union
from sklearn.preprocessing import FunctionTransformer, Normalizer, StandardScaler
from sklearn.random_projection import GaussianRandomProjection, SparseRandomProjection

from metriclearn import ITML, LMNN, RCA, Gallery, Pretrained, Siamese, load
from tests.deep.test_pretrained import TEXT, checkpoint
from tests.saved_models import TEXTS, TINY, X, Y

FIXTURES = Path(__file__).parents[1] / "fixtures" / "version_1"


def fused_step(model):
    weights = list(model.network_.parameters())
    for weight in weights:
        weight.grad = torch.ones_like(weight)
    torch.optim.AdamW(weights, fused=True).step()


def on_module(activation):
    torch.manual_seed(0)
    return Siamese(torch.nn.Sequential(torch.nn.Linear(X.shape[1], 4), activation), max_epochs=1)


def fingerprint(model):
    return Gallery(model).fingerprint


@pytest.mark.parametrize(
    ("name", "recorded"),
    [("LMNN", "dcfecdb41b02"), ("pipeline", "22f3abbafd9c"), ("cnn", "604dd9dde54f")],
)
def test_fingerprints_never_change_since_users_stores_hold_them(name, recorded):
    assert fingerprint(load(FIXTURES / f"{name}.mlearn")).startswith(recorded)


@pytest.mark.parametrize(
    ("model", "change"),
    [
        (LMNN(), lambda model: model.fit(X[3:], Y[3:])),
        (ITML(), lambda model: model.partial_fit(X[3:] * 2, Y[3:])),
        (RCA(), lambda model: np.multiply(model.components_, 2, out=model.components_)),
        (RCA(), lambda model: model.set_params(center=True)),
        (Normalizer(), lambda model: model.set_params(norm="l1")),
        (SparseRandomProjection(3, random_state=0), lambda m: m.set_params(random_state=1).fit(X)),
        (FunctionTransformer(np.sin), lambda model: model.set_params(func=np.cos)),
        (FunctionTransformer(lambda X: X * 2), lambda m: m.set_params(func=lambda X: X * 3)),
        (make_pipeline(StandardScaler(), RCA()), lambda model: model[0].partial_fit(X + 1)),
        (make_union(RCA(), Normalizer()), lambda m: m.transformer_list[0][1].fit(X[3:], Y[3:])),
        (Siamese(warm_start=True, **TINY), lambda model: model.fit(X, Y)),
        (Siamese(**TINY), lambda model: torch.nn.init.ones_(next(model.network_.parameters()))),
        (Siamese(**TINY), fused_step),
        (Siamese(**TINY), lambda model: next(model.network_.parameters()).data.mul_(2)),
        (Siamese(**TINY), lambda model: setattr(model.network_, "normalize", False)),
        (on_module(torch.nn.ReLU()), lambda m: m.network_.body.__setitem__(1, torch.nn.Tanh())),
        (GaussianRandomProjection(9000), lambda model: model.components_[:, 0].fill(0)),
    ],
)
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.DataDimensionalityWarning")
def test_every_change_of_the_embeddings_is_noticed(model, change):
    gallery = Gallery(FrozenEstimator(model.fit(X, Y))).enroll(X, Y)
    assert gallery.fingerprint == fingerprint(copy.deepcopy(model))
    gallery.search(X)
    change(model)
    with pytest.raises(ValueError, match="enrol again"):
        gallery.search(X)


def test_a_function_counts_by_its_outputs_up_to_rounding(tmp_path):
    def model(factor):
        def scale(rows):
            return factor * rows

        return FunctionTransformer(scale).fit(X)

    Gallery(model(2), store=(url := f"sqlite:///{tmp_path}/g")).enroll(X, Y)
    assert len(Gallery(model(2.002), store=url)) == len(X)
    with pytest.raises(ValueError, match="another model"):
        Gallery(model(2.1), store=url)


def test_a_pretrained_model_counts_by_its_pooling_and_tokenizer(tmp_path):
    def model(name, pooling, **tokenizer):
        bert = checkpoint(tmp_path / name, "bert", TEXT, **tokenizer)
        parts = [modules.Transformer(str(bert)), modules.Pooling(16, pooling)]
        SentenceTransformer(modules=parts).save(str(bert / "whole"), create_model_card=False)
        return Pretrained(bert / "whole")

    url, mean = f"sqlite:///{tmp_path}/g", model("mean", "mean")
    gallery = Gallery(mean, store=url).enroll(["my card"], "a")
    assert Gallery(model("again", "mean"), store=url).fingerprint == gallery.fingerprint
    for other in (model("cls", "cls"), model("cased", "mean", do_lower_case=False)):
        assert fingerprint(other) != gallery.fingerprint
        with pytest.raises(ValueError, match="another model"):
            Gallery(other, store=url)


def test_weights_that_a_vectorizer_keeps_privately_count():
    fits = (TfidfVectorizer().fit(texts) for texts in (TEXTS, TEXTS, TEXTS + TEXTS[:1]))
    first, same, other = map(fingerprint, fits)
    assert first == same != other


def test_how_a_model_runs_does_not_count():
    model = make_pipeline(StandardScaler(), LMNN(random_state=0)).fit(X, Y)
    gallery = Gallery(model).enroll(X, range(24))
    model.set_params(lmnn__n_jobs=1, standardscaler__copy=True, verbose=True).fit(X, Y)
    assert gallery.search(X, 1)[0].ravel().tolist() == list(range(24))


def test_a_users_own_model_may_count_its_calls():
    class Scale:
        def __init__(self, factor):
            self.factor, self.calls = factor, 0

        def transform(self, X):
            self.calls += 1
            return X * self.factor

    gallery = Gallery(Scale(2)).enroll(X, Y)
    assert gallery.search(X[:1], 1)[1] == 0
    assert gallery.fingerprint != fingerprint(Scale(3))
