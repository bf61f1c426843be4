"""Inputs that users bring, for every linear learner."""

import copy
import tracemalloc
from functools import cache, partial

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.exceptions import ConvergenceWarning

from metriclearn import LMNN, SCML, SDML, Covariance, base
from tests.support import (
    FROM_CLASSES,
    LEARNERS,
    PUBLISHED,
    assert_same_metric,
    assert_usable,
    blobs,
    build,
    held_out_accuracy,
    small_problem,
)


@pytest.fixture(params=LEARNERS)
def make(request):
    return partial(build, request.param)


@pytest.fixture(params=FROM_CLASSES)
def make_supervised(request):
    return partial(build, request.param)


def variants(learners):
    published = [(kind, PUBLISHED[kind]) for kind in learners if kind in PUBLISHED]
    return [
        pytest.param(
            partial(build, kind, **options), id=kind.__name__ + "-published" * bool(options)
        )
        for kind, options in [(kind, {}) for kind in learners] + published
    ]


ITERATIVE = [learner for learner in LEARNERS if hasattr(learner(), "max_iter")]


@pytest.fixture(params=variants(LEARNERS))
def make_either(request):
    return request.param


@cache
def usual_accuracy(make):
    return held_out_accuracy(make())


@cache
def fitted_on_a_frame(learner):
    frame = pd.DataFrame(blobs()[0]).add_prefix("x")
    model = build(learner).fit(frame, blobs()[1])
    return model, frame, model.transform(frame)


@pytest.mark.parametrize(("scale", "shift"), [(1e-4, 0), (1e3, 0), (1e6, 0), (1, 1e6), (1e-90, 0)])
def test_scale_and_shift_do_not_matter(make_either, scale, shift):
    changed = held_out_accuracy(make_either(), lambda X: X * scale + shift)
    assert changed == pytest.approx(usual_accuracy(make_either), abs=0.02)


@pytest.mark.parametrize("loudness", [1, 1e4, 1e12])
def test_one_loud_noise_column_does_not_matter(make_supervised, loudness):
    assert held_out_accuracy(make_supervised(), lambda X: X * np.r_[np.ones(9), loudness]) >= 0.95


def test_constant_and_redundant_columns_do_not_matter(make_either):
    def extend(X):
        return np.column_stack([X, np.full(len(X), 0.1), X[:, 2] + X[:, 3]])

    expected = usual_accuracy(make_either)
    assert held_out_accuracy(make_either(), extend) == pytest.approx(expected, abs=0.03)


@pytest.mark.parametrize(
    "case", ["wide", "duplicates", "many duplicates", "contradictions", "far apart", "one feature"]
)
def test_degenerate_data_gives_a_usable_metric(make_either, case):
    X, y = blobs()
    X, y = {
        "wide": small_problem(0, n_rows=30, n_features=200),
        "duplicates": (np.vstack([X, X]), np.tile(y, 2)),
        "many duplicates": (np.repeat(X[:30], 5, axis=0), np.repeat(y[:30], 5)),
        "contradictions": (np.vstack([X, X[:40]]), np.concatenate([y, (y[:40] + 1) % 3])),
        "far apart": (X + 1e4 * y[:, None], y),
        "one feature": (X[:, :1], y),
    }[case]
    model = make_either(n_pairs=None)
    if case == "contradictions" and hasattr(model, "n_pairs"):
        with pytest.warns(UserWarning, match="identical rows"):
            model.fit(X, y)
    else:
        model.fit(X, y)
    assert_usable(model, X)
    assert model.components_.shape == (X.shape[1], X.shape[1])


def test_classes_that_are_single_points_give_a_usable_metric(make_either):
    y = np.arange(30) % 3
    assert_usable(make_either().fit(np.eye(3)[y], y), np.eye(3))


@pytest.mark.filterwarnings("ignore:Skipped")
@pytest.mark.parametrize("dtype", [np.uint8, bool, np.float32])
def test_narrow_types_give_the_result_of_their_values(make, dtype):
    X, y = blobs()
    narrow = X > 0 if dtype is bool else np.clip(128 + 8 * X, 0, 255).astype(dtype)
    model, expected = make().fit(narrow, y), make().fit(narrow.astype(float), y)
    assert_same_metric(model, expected, 0)
    assert_allclose(
        model.get_metric()(*narrow[:2]), model.paired_distances(narrow[:1], narrow[1:2])
    )


def test_any_layout_is_accepted_and_left_alone(make, tmp_path):
    X, y = blobs()
    np.save(tmp_path / "X.npy", X)
    layouts = [
        np.asfortranarray(X),
        np.repeat(X, 2, axis=1)[:, ::2],
        np.load(tmp_path / "X.npy", mmap_mode="r"),
        X.tolist(),
    ]
    expected = make().fit(X.copy(), y)
    for layout in layouts:
        assert_same_metric(make().fit(layout, y), expected, 0)
        assert_array_equal(layout, X)


@pytest.mark.filterwarnings("ignore:Skipped")
def test_small_sparse_input_gives_exactly_the_dense_result(make):
    X, y = small_problem(0)
    X[np.abs(X) < 1] = 0
    assert_same_metric(make().fit(sparse.csc_array(X), y), make().fit(X, y), 0)


@pytest.mark.parametrize(
    ("container", "n_features"), [(sparse.csr_matrix, 10), (sparse.csc_array, 70)]
)
def test_sparse_input_gives_the_dense_result(make_either, monkeypatch, container, n_features):
    X, y = small_problem(0, n_rows=60, n_features=n_features)
    X[np.abs(X) < 1] = 0
    monkeypatch.setattr(base, "MOST_ENTRIES_DENSIFIED", 0)
    model, expected = make_either(tol=1e-5).fit(container(X), y), make_either(tol=1e-5).fit(X, y)
    if not np.isnan(getattr(model, "duality_gap_", np.nan)):
        assert model.objective_ == pytest.approx(expected.objective_, rel=1e-4)
    distances = expected.pairwise_distances(X)
    assert_allclose(model.pairwise_distances(container(X)), distances, atol=0.02 * distances.max())


@pytest.mark.parametrize(
    ("learner", "shape"),
    [(learner, (60, 400_000)) for learner in LEARNERS if learner is not SDML]
    + [(learner, (10_000, 700)) for learner in (LMNN, Covariance)],
)
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_large_sparse_input_is_not_made_dense(learner, shape):
    make = partial(build, learner, n_basis=3, n_passes=1, max_iter=2)
    rng = np.random.default_rng(0)
    y = np.arange(shape[0]) % 4
    noise = sparse.random_array((shape[0], shape[1] - 2), density=4 / shape[1], random_state=rng)
    X = sparse.hstack([8 * np.c_[y % 2, y // 2] + rng.normal(size=(len(y), 2)), noise], "csr")
    make(n_components=2).fit(*blobs())
    tracemalloc.start()
    model = make(n_components=2, tol=0.5, n_jobs=1).fit(X, y)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert_usable(model, X[:50])
    assert peak < 8 * shape[0] * shape[1]


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_frames_keep_their_names(make, library):
    X, y = blobs()
    names = [f"column {index}" for index in range(10)]
    if library == "pandas":
        frame = pd.DataFrame(X, columns=names, index=np.arange(150) + 7)
    else:
        frame = pl.DataFrame(X, schema=names)
    model = make(n_components=2).set_output(transform=library).fit(frame, y)
    output, prefix = model.transform(frame), type(model).__name__.lower()
    assert list(model.feature_names_in_) == names
    assert list(output.columns) == [f"{prefix}0", f"{prefix}1"]
    assert library == "polars" or output.index.equals(frame.index)
    assert isinstance(model.pairwise_distances(frame), np.ndarray)
    with pytest.raises(ValueError, match="same order"):
        model.transform(frame[names[::-1]])


def test_the_names_of_labels_do_not_matter(make_supervised):
    make, (X, y) = make_supervised, blobs()
    flags = y == 0
    expected = make().fit(X, flags)
    words = np.where(flags, "cat", "dog")
    for labels in (
        ~flags,
        words,
        list(words),
        pd.Categorical(words),
        pl.Series(words),
        2 * flags - 1,
    ):
        assert_same_metric(make().fit(X, labels), expected, 0)


@pytest.mark.parametrize("size", [1, 2, 3])
def test_a_tiny_class_is_accepted(make, recwarn, size):
    X, y = blobs()
    y[:size] = 9
    model = make().fit(X, y)
    assert_usable(model, X)
    assert len(recwarn) == isinstance(model, LMNN | SCML)


def test_many_small_classes_are_accepted(make):
    X, y = small_problem(0, n_rows=1200, n_features=10, n_classes=300, apart=2)
    assert_usable(make().fit(X, y), X[:9])


X_GOOD, Y_GOOD = small_problem(0)


@pytest.mark.parametrize(
    ("X", "y", "message"),
    [
        (X_GOOD, np.zeros(24), "1 class"),
        (X_GOOD, np.arange(24), "only one sample"),
        (X_GOOD, np.linspace(0, 1, 24), "continuous"),
        (X_GOOD, np.eye(3)[Y_GOOD], "Multi-label"),
        (X_GOOD, sparse.csr_array(np.eye(3)[Y_GOOD]), "Multi-label"),
        (X_GOOD, None, "requires y"),
        (X_GOOD, Y_GOOD[1:], "inconsistent"),
        (X_GOOD, np.where(Y_GOOD, Y_GOOD, np.nan), "missing"),
        (X_GOOD, ["a", "b", None] * 8, "missing"),
        (X_GOOD, ["a", "b", np.nan] * 8, "missing"),
        (X_GOOD, pd.array(["a", "b", pd.NA] * 8), "missing"),
        (X_GOOD, np.array(["a", 1] * 12, dtype=object), "mixes"),
        (X_GOOD * [1, 1, np.nan], Y_GOOD, "NaN"),
        (X_GOOD * [1, 1, np.inf], Y_GOOD, "infinity"),
        (X_GOOD * 1e200, Y_GOOD, "overflow"),
        (np.ones((24, 3)), Y_GOOD, "constant|identical"),
    ],
)
@pytest.mark.parametrize("learner", FROM_CLASSES)
def test_bad_data_is_named_and_leaves_a_fitted_model_as_it_was(learner, X, y, message):
    model, frame, before = copy.deepcopy(fitted_on_a_frame(learner))
    with pytest.raises(ValueError, match=message):
        model.fit(X, y)
    assert_array_equal(model.transform(frame), before)


@pytest.mark.parametrize("learner", FROM_CLASSES)
def test_a_matrix_past_the_limits_is_refused(learner):
    with pytest.raises(ValueError, match="n_components"):
        build(learner, n_components=3000).fit(sparse.eye_array(24, 100_000), Y_GOOD)
    if "LMNN" not in learner.__name__ and "MMC" not in learner.__name__:
        with pytest.raises(ValueError, match="PCA"):
            build(learner).fit(sparse.eye_array(5000), np.arange(5000) % 2)


@pytest.mark.parametrize(
    "options",
    [
        {"alpha": -1},
        {"alpha": np.nan},
        {"alpha": np.inf},
        {"tol": np.nan},
        {"max_iter": 0},
        {"n_components": 0},
        {"n_components": 11},
        {"n_jobs": 0},
        {"solver": "newton"},
        {"prior": "flat"},
        {"warm_start": "no"},
    ],
)
def test_a_bad_parameter_is_named(options):
    (name,) = options
    for learner in LEARNERS:
        if hasattr(learner(), name):
            with pytest.raises(ValueError, match=name):
                learner(**options).fit(*blobs())


@pytest.mark.parametrize("make_either", variants(ITERATIVE))
def test_reaching_max_iter_warns(make_either):
    with pytest.warns(ConvergenceWarning, match="max_iter=1 "):
        model = make_either(max_iter=1, tol=1e-9).fit(*blobs())
    assert model.converged_ is False
    assert not model.duality_gap_ <= model.tol


@pytest.mark.parametrize("make_either", variants(ITERATIVE))
def test_a_warm_start_needs_fewer_iterations_and_the_same_features(make_either):
    X, y = blobs()
    model = make_either(warm_start=True, tol=1e-4).fit(X, y)
    cold_iterations, cold_objective = model.n_iter_, model.objective_
    assert model.fit(X, y).n_iter_ < cold_iterations
    assert model.objective_ == pytest.approx(cold_objective, rel=0.05)
    with pytest.raises(ValueError, match="warm_start"):
        model.fit(X[:, :5], y)


@pytest.mark.parametrize("make", variants(ITERATIVE))
def test_verbose_shows_the_objective_and_the_gap(make, capsys):
    make().fit(*blobs())
    assert capsys.readouterr() == ("", "")
    model = make(verbose=True).fit(*blobs())
    assert (
        f"objective={model.objective_:.6g}, gap={model.duality_gap_:.2e}" in capsys.readouterr().err
    )
    assert model.history_[-1]["objective"] == model.objective_
    assert model.history_[-1]["iteration"] == model.n_iter_
