"""The Siamese estimators: training, scikit-learn and processes."""

import copy
import os
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import count

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.datasets import make_circles
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.utils import estimator_checks
from torch import nn

import metriclearn
from metriclearn import Siamese, load, save
from metriclearn._torch_devices import choose_device
from metriclearn.constraints import pairs_from_labels, triplets_from_labels
from metriclearn.deep import losses
from metriclearn.deep._devices import copy_on
from metriclearn.deep._training import plan, supervision, validation
from metriclearn.deep._training.criterion import HEADS, LOSSES, Criterion
from metriclearn.deep._training.fit import Fit
from metriclearn.deep.networks import CNN
from metriclearn.metrics import precision_at_1
from tests.support import blobs, held_out_accuracy, make_images, run_python

X, Y = blobs()
quick = partial(Siamese, max_epochs=2, width=16, random_state=0)
small = partial(Siamese, max_epochs=25, width=32, n_components=16, random_state=0)


@estimator_checks.parametrize_with_checks([quick()])
def test_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.filterwarnings("ignore:X .* feature names")
@pytest.mark.parametrize(
    "check",
    [
        "check_dataframe_column_names_consistency",
        "check_get_feature_names_out_error",
        "check_set_output_transform_pandas",
        "check_transformer_get_feature_names_out_pandas",
    ],
)
def test_checks_that_are_not_run_by_default(check):
    getattr(estimator_checks, check)("Siamese", quick())


def test_the_defaults_learn_an_unscaled_table():
    assert held_out_accuracy(Siamese(random_state=0), lambda X: X * np.r_[np.ones(9), 1e4]) > 0.95


@pytest.mark.parametrize("change", [lambda X: X * 1e-4, lambda X: X * 1e6, lambda X: X + 1e6])
def test_units_do_not_matter(change):
    assert_allclose(quick().fit_transform(change(X), Y), quick().fit_transform(X, Y), atol=1e-3)


@pytest.mark.parametrize("loss", [*LOSSES, *HEADS])
@pytest.mark.parametrize("given", ["labels", "pairs", "triplets"])
def test_every_loss_learns_from_every_supervision(loss, given):
    model = small(loss=loss, learning_rate=0.02, max_epochs=20 if given == "labels" else 3)
    if given == "labels":
        model.fit(X, Y)
    elif given == "pairs":
        model.fit_pairs(X, *pairs_from_labels(Y, 400, random_state=0))
    else:
        model.fit_triplets(X, triplets_from_labels(Y, 500, random_state=0))
    X_test, y_test = blobs(1)
    assert precision_at_1(model.transform(X_test), y_test) > 0.88


@pytest.mark.parametrize("loss", HEADS)
def test_the_head_scores_stored_embeddings(loss):
    model, (pairs, same) = small(loss=loss, learning_rate=0.02).fit(X, Y), pairs_from_labels(Y, 99)
    embeddings = model.transform(X)
    assert np.mean((model.score_embeddings(*embeddings[pairs.T]) > 0) == same) > 0.9
    assert loss != "chi2" or embeddings.min() >= 0
    assert not hasattr(quick().fit(X, Y), "score_embeddings")


@pytest.mark.parametrize(
    "options",
    [
        {"margin": 0.1},
        {"classification_weight": 2.0},
        {"remine_every": 1},
        {"normalize": False},
        {"learning_rate": 0.01},
        {"network": "linear"},
    ],
)
def test_each_option_changes_the_result(options):
    # Both fits have a classification head, since merely building one changes the random draws.
    model, y = quick(classification_weight=1.0), np.arange(150) % 50
    base, changed = model.fit_transform(X, y), model.set_params(**options).fit_transform(X, y)
    assert np.abs(base - changed).max() > 1e-4
    assert_allclose(np.linalg.norm(base, axis=1), 1, rtol=1e-5)


def test_grid_search_over_the_margin():
    pipeline = make_pipeline(small(loss="triplet", learning_rate=0.02), KNeighborsClassifier(3))
    search = GridSearchCV(pipeline, {"siamese__margin": [0.1, 0.5]}, cv=2, refit=False).fit(X, Y)
    assert search.best_score_ > 0.85


def test_weights_and_label_codings_mean_what_they_do_elsewhere():
    (pairs, same), weights = pairs_from_labels(Y, 30, random_state=0), np.arange(60) % 3
    repeated = quick().fit_pairs(X, *(np.repeat(part, weights, 0) for part in (pairs, same)))
    weighted = quick().fit_pairs(X, pairs, 2 * same - 1, weights)
    assert_array_equal(weighted.transform(X), repeated.transform(X))
    model = quick(classification_weight=1.0)
    assert_array_equal(model.fit_transform(X, np.array(list("zyx"))[Y]), model.fit_transform(X, Y))


def test_fits_in_threads_are_reproducible_and_leave_global_state_alone():
    before = torch.get_rng_state()
    with ThreadPoolExecutor(3) as pool:
        first, *others = pool.map(lambda _: quick().fit_transform(*make_images()), range(3))
    assert all((first == other).all() for other in others)
    assert torch.equal(before, torch.get_rng_state())


@pytest.mark.parametrize(("n_components", "width"), [(128, 128), (None, 5)])
def test_the_callers_module_is_never_trained(n_components, width):
    module = nn.Sequential(nn.Linear(10, 5), nn.BatchNorm1d(5))
    before = copy.deepcopy(module.state_dict())
    model = quick(module, n_components=n_components).fit(X, Y)
    torch.testing.assert_close(module.state_dict(), before)
    assert module.training
    assert not torch.equal(model.network_.body[0].weight, module[0].weight)
    assert model.transform(X).shape == (150, width)


def test_frozen_features_are_computed_once():
    class Counting(nn.Module):
        seen = 0

        def forward(self, rows):
            Counting.seen += len(rows)
            return rows

    quick(Counting(), max_epochs=5).fit(X, Y)
    assert 150 <= Counting.seen < 160


def test_the_schedule_fits_the_time_budget(monkeypatch):
    ticks = count()
    monkeypatch.setattr("time.perf_counter", lambda: next(ticks))
    *_, last = quick(max_epochs=None, max_time=100, learning_rate=1e-3).fit(X, Y).history_
    assert 90 < last["seconds"] <= 103
    assert 0 < last["learning_rate"] < 5e-5


def test_early_stopping_restores_the_weights_of_the_best_epoch(monkeypatch, capsys):
    scores, embeddings = iter([0.6, 0.9, 0.7, 0.8, 0.7]), []

    def scripted_score(self, embed):
        embeddings.append(embed(np.arange(len(X))))
        return next(scores)

    monkeypatch.setattr(validation.ValidationPairs, "score", scripted_score)
    options = {"early_stopping": True, "n_iter_no_change": 3, "verbose": True}
    model = quick(max_epochs=20, **options).fit(X, Y)
    assert (model.n_iter_, model.best_validation_score_) == (5, 0.9)
    gaps = [np.abs(model.transform(X) - epoch).max() for epoch in embeddings]
    assert [gap < 1e-6 for gap in gaps] == [False, True, False, False, False]
    assert "loss=" in capsys.readouterr().err


@pytest.mark.parametrize(("matched", "expected"), [(False, 3 / 4), (True, 1.0)])
def test_the_validation_score_is_the_chance_that_a_similar_pair_is_nearer(matched, expected):
    points = np.array([[0.0], [1.0], [3.0], [2.0], [4.0]])
    similar, dissimilar = np.array([[0, 1], [0, 2]]), np.array([[0, 3], [0, 4]])
    pairs = validation.ValidationPairs(similar, dissimilar, matched)
    assert pairs.score(points.__getitem__) == expected


def test_held_out_triplets_score_a_fit():
    triplets = triplets_from_labels(Y, 900, random_state=0)
    model = small(max_epochs=3, learning_rate=0.02, early_stopping=True).fit_triplets(X, triplets)
    assert model.best_validation_score_ > 0.9


@pytest.mark.parametrize(("n_classes", "by_identity"), [(3, False), (100, True)])
def test_validation_holds_out_identities_where_classes_are_many(n_classes, by_identity):
    y = np.arange(600) % n_classes
    labels = supervision.LabelSupervision(
        y, 32, 4, validation.HoldOut(0.1), np.random.default_rng(0)
    )
    held = labels.validation.similar.ravel()
    assert not set(held) & set(labels.rows)
    assert set(y[held]).isdisjoint(y[labels.rows]) == by_identity


@pytest.mark.parametrize("kind", ["near copies", "texts", "images", "groups"])
def test_held_out_rows_have_no_copy_or_group_in_training(kind):
    (rows, y), source = blobs(0, 60), np.arange(180) % 60
    noise = np.random.default_rng(0).normal(size=(180, 10))
    samples = {
        "near copies": rows[source] + 1e-3 * noise,
        "texts": [f"{'Text' if row < 60 else 'text '} {row % 60}" for row in range(180)],
        "images": list(make_images(side=4)[0][source]),
        "groups": rows[source] + noise,
    }[kind]
    data = plan.Labelled([samples], np.arange(3), y[source], source if kind == "groups" else None)
    planned = plan.Plan(quick(early_stopping=True), data, None, None, False, None)
    labels = planned.supervision(planned.stopping.hold_out, np.random.default_rng(0))
    assert set(source[labels.validation.similar].flat).isdisjoint(source[labels.rows])
    assert len(labels.rows) == 162
    assert kind == "groups" or np.not_equal(*source[labels.validation.similar.T]).all()


def test_groups_reach_the_hold_out():
    model = quick(early_stopping=True, max_epochs=1)
    assert model.fit(X, Y, groups=np.arange(150) % 12).n_steps_ == 1  # half of the rows are left
    with pytest.raises(ValueError, match="too little data"):
        model.fit(X, Y, groups=Y)


def test_a_held_out_pair_is_not_trained_on_in_reverse_or_as_copies():
    pairs, copies = np.arange(40).reshape(20, 2), np.arange(80) % 40
    listed = np.vstack([pairs, pairs[:, ::-1], pairs + 40])
    options = validation.HoldOut(0.2, copies=copies)
    sampler = supervision._ConstraintSampler(listed, np.ones(60), options, np.random.default_rng(0))
    assert len(sampler.held) == 12
    assert set(copies[sampler.held].flat).isdisjoint(copies[sampler.listed].flat)


def test_a_warm_start_goes_on_from_the_last_fit():
    model = small(warm_start=True, max_epochs=8, learning_rate=0.02).fit(X, Y)
    first = model.history_
    assert model.fit(X, Y).history_[0]["loss"] < (first[0]["loss"] + first[-1]["loss"]) / 2
    with pytest.raises(ValueError, match="warm_start"):
        model.set_params(n_components=3).fit(X, Y)


def test_hard_mining_on_wrong_labels_warns_and_the_default_does_not_collapse(recwarn):
    rng = np.random.default_rng(0)
    rows, y = blobs(0, 900)
    y = np.where(rng.random(900) < 0.4, (y + rng.integers(1, 3, 900)) % 3, y)
    assert small(max_epochs=15).fit_transform(rows, y).var(axis=0).sum() > 0.02
    assert not recwarn
    with pytest.warns(UserWarning, match="collapsed"):
        small(loss="triplet", mining="hard", learning_rate=0.02).fit(rows, y)


def test_a_small_spread_that_separates_the_classes_is_no_collapse(recwarn):
    rings, y = make_circles(400, noise=0.1, factor=0.5, random_state=0)
    embeddings = Siamese(max_epochs=10, random_state=0).fit_transform(rings, y)
    assert embeddings.var(axis=0).sum() < 0.01
    assert precision_at_1(embeddings, y) > 0.95
    assert not recwarn


@pytest.mark.parametrize("loss", ["supcon", "triplet", "contrastive", "logistic"])
def test_similar_pairs_alone_are_enough(loss):
    (pairs, same), (unseen, y) = pairs_from_labels(Y, 600, random_state=0), blobs(1)
    model = small(loss=loss, max_epochs=10, learning_rate=0.02)
    model.fit_pairs(X, pairs[same][:100], np.ones(100))
    assert precision_at_1(model.transform(unseen), y) > precision_at_1(unseen, y) + 0.2


def test_known_matches_and_their_matches_are_never_negatives():
    class Masks(losses.Loss):
        def reduce(self, table, positive, negative, listed):
            return [{*map(tuple, rows[mask.triu().nonzero()])} for mask in (positive, negative)]

    pairs, rows = np.array([[0, 1], [2, 1], [3, 4]]), np.array([0, 1, 2, 3, 4, 4])
    matches = supervision.MatchSupervision(
        pairs, np.r_[1, 1, 0], 5, 8, validation.HoldOut(), np.random.default_rng(0)
    )
    positive, negative = matches.loss(Criterion(Masks(), None, 0), torch.eye(6), rows)
    assert positive == {(0, 1), (1, 2)}
    assert negative == {(a, b) for a in range(4) for b in (3, 4) if a != b}
    with pytest.raises(ValueError, match="none is left as a negative"):
        quick().fit_pairs(X[:3], pairs[:2], [1, 1])


def test_similar_pairs_alone_can_stop_early():
    pairs = np.column_stack([np.arange(147), np.arange(3, 150)])
    model = small(max_epochs=8, learning_rate=0.02, early_stopping=True)
    order = np.argsort(Y, kind="stable").reshape(3, 50).T.ravel()
    assert model.fit_pairs(X[order], pairs, np.ones(147)).best_validation_score_ > 0.7


@pytest.mark.parametrize("is_inference", [False, True])
def test_the_copy_on_a_device_follows_the_network(is_inference):
    with torch.inference_mode(is_inference):
        network, device = nn.Linear(2, 2), torch.device("meta")
        first = copy_on(network, device)
        assert copy_on(network, device) is first
        network.bias.grad = torch.ones(2)
        torch.optim.AdamW(network.parameters(), fused=True).step()  # which keeps their versions
    assert copy_on(network, device) is not first


def test_a_model_that_is_fitted_or_loaded_under_inference_mode_trains_further(tmp_path):
    with torch.inference_mode():
        save(model := quick(loss="logistic").fit(X, Y), tmp_path / "model")
        loaded = load(tmp_path / "model")
    assert_array_equal(model.transform(X), quick(loss="logistic").fit_transform(X, Y))
    assert not any(weight.is_inference() for weight in loaded.network_.parameters())
    assert loaded.partial_fit(X, Y).n_iter_ == 3


@pytest.mark.parametrize("network", ["mlp", nn.Identity()])
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_callback_transforms_scores_and_saves_the_current_weights(
    tmp_path, monkeypatch, network, device
):
    def look(model, entry):
        save(model, tmp_path / "model")
        loaded = load(tmp_path / "model", network=nn.Identity())
        assert_array_equal(found := model.transform(X), loaded.transform(X))
        seen.append((model.network_, found, model.score_embeddings(found, found[:1])))

    def as_if_on_the_device(self, *arguments):
        with monkeypatch.context() as patch:
            patch.setattr(self._group, "device", torch.device(device))
            return call_back(self, *arguments)

    seen, call_back = [], Fit._call_back
    monkeypatch.setattr(Fit, "_call_back", as_if_on_the_device)
    with pytest.warns(UserWarning, match="callbacks is code"):
        model = quick(network, loss="logistic", early_stopping=False, callbacks=look).fit(X, Y)
    (network, first, _), (_, last, scores) = seen
    assert not np.allclose(first, last)
    assert_array_equal(last, model.transform(X))
    assert_array_equal(scores, model.score_embeddings(last, last[:1]))
    assert (network is model.network_) == (device == "cpu")  # elsewhere, a copy on the CPU


@pytest.mark.parametrize(("present", "chosen"), [("cuda", "cuda"), ("mps", "cpu")])
def test_apples_gpu_is_used_only_on_request(monkeypatch, present, chosen):
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device(present))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 1)
    assert (choose_device("auto").type, choose_device(present).type) == (chosen, present)


@pytest.mark.parametrize("place", ["forward", "backward"])
def test_nan_is_an_error_at_its_step_and_leaves_the_model_as_it_was(place):
    class Failing(nn.Linear):
        calls = 0

        def forward(self, rows):
            self.calls += self.training
            outputs = super().forward(rows)
            if self.calls == 3 and place == "backward":
                outputs.register_hook(lambda gradient: gradient * torch.inf)
            return outputs * (torch.nan if self.calls == 3 and place == "forward" else 1)

    model = quick().fit(X, Y)
    before = model.transform(X)
    with pytest.raises(FloatingPointError, match="step 3"):
        model.set_params(network=Failing(10, 4)).fit(X, Y)
    assert_array_equal(model.transform(X), before)


@pytest.mark.parametrize(
    ("options", "y", "message"),
    [
        ({}, np.arange(150), "only one sample"),
        ({}, Y / 2, "continuous"),
        ({"loss": "hinge"}, Y, "loss"),
        ({"network": "cnn"}, Y, "Reshape"),
        ({"network": "text"}, Y, "string"),
        ({"network": len}, Y, "network"),
        ({"max_time": np.nan}, Y, "max_time"),
        ({"batch_size": 2}, Y, "batch_size"),
        ({"image_size": (1, 2, 3)}, Y, "image_size"),
        ({"device": "cuda:99"}, Y, "no device"),
        ({"early_stopping": True}, np.minimum(np.arange(150), 2) // 2, "too little"),
    ],
)
def test_bad_input_is_named(options, y, message):
    with pytest.raises(ValueError, match=message):
        quick(**options).fit(X, y)


def test_a_model_unpickles_and_runs_without_its_device():
    model = quick().fit(X, Y)
    expected = model.transform(X)
    loaded = pickle.loads(pickle.dumps(model.set_params(device="cuda:99")))
    assert_array_equal(loaded.transform(X), expected)
    assert_array_equal(clone(loaded).set_params(device="cpu").fit_transform(X, Y), expected)


def test_mixed_precision_trains(monkeypatch):
    monkeypatch.setattr(plan, "supports_bfloat16", lambda device: True)
    dtypes, forward = set(), CNN.forward

    def watched(self, images):
        outputs = forward(self, images)
        dtypes.add((self.training, outputs.dtype))
        return outputs

    monkeypatch.setattr(CNN, "forward", watched)
    history = quick(max_epochs=8).fit(*make_images()).history_
    assert dtypes == {(True, torch.bfloat16), (False, torch.float32)}
    assert history[-1]["loss"] < history[0]["loss"]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_fit_survives_a_fork():
    printed = run_python("""
        import os
        import numpy as np
        import metriclearn

        def fit():
            metriclearn.Siamese(max_epochs=1).fit(np.random.rand(64, 32, 32), np.arange(64) % 4)

        fit()
        if os.fork() == 0:
            os._exit(fit() or 0)
        print(os.wait()[1])
    """)
    assert printed.strip() == "0"


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.delitem(sys.modules, "metriclearn.deep")
    monkeypatch.delattr(metriclearn, "deep")
    with pytest.raises(ImportError, match=r'pip install ".\[deep\]"'):
        metriclearn.Siamese  # noqa: B018
