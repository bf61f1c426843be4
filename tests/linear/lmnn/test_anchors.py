"""With ``max_anchors``, the loss runs over some rows, and its neighbours come from all."""

import os
import signal
import tracemalloc

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import Client
from hypothesis import given, settings, strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.special import softmax
from sklearn.exceptions import ConvergenceWarning

from metriclearn import LMNN, MLKR, NCA, LMNNClassifier
from metriclearn.backends import partitions
from metriclearn.constraints._anchors import stratified_counts, stratified_rows
from metriclearn.linear.lmnn import _pool
from tests.oracles import LargeMarginProblem, all_triplets, squared_distances, target_pairs
from tests.support import assert_same_metric, blobs, seeds, small_problem

X, Y = small_problem(0, n_rows=6000, n_features=5, n_classes=4, apart=1.5)
ANCHORED = {"max_anchors": 100, "random_state": 0}


@pytest.fixture(autouse=True, scope="module")
def small_sample():
    """Otherwise these rows would all be in memory from the start."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_pool, "PRIOR_ROWS", 10)
        yield


@given(seeds, st.integers(1, 60))
def test_a_sample_gives_each_class_its_share(seed, size):
    rng = np.random.default_rng(seed)
    counts = rng.integers(1, 40, 5) + 12 * np.eye(5, dtype=int)[0] * 5
    y = rng.permutation(np.repeat(np.arange(5), counts))
    rows = stratified_rows(y, size, rng)
    assert len(set(rows)) == size
    for drawn in (np.bincount(y[rows], minlength=5), stratified_counts(counts, size, rng)):
        assert drawn.sum() == size
        assert np.abs(drawn - size * counts / counts.sum()).max() < 1 + 1e-9


@pytest.mark.filterwarnings("ignore:.*fewer target neighbours")
@pytest.mark.parametrize("form", ["array", "sparse", "dask"])
@settings(max_examples=4)
@given(seeds, st.sampled_from([0.3, 1, 4]))
def test_the_certificate_is_for_the_anchors_against_all_rows(form, seed, apart):
    rows, y = small_problem(seed, 120, apart=apart)
    y[:3] = 7, 8, 8
    rows[:, 2] *= np.arange(120) > 110  # the sample may miss this feature
    given = {"array": rows, "sparse": sparse.csr_array(rows), "dask": da.from_array(rows, 35)}[form]
    model = LMNN(alpha=0, n_passes=1, max_anchors=8, tol=1e-3, random_state=seed).fit(given, y)
    targets = target_pairs(rows, y)
    triplets = all_triplets(targets[np.isin(targets[:, 0], model.anchors_)], y)
    problem = LargeMarginProblem(rows, y, triplets=triplets)
    assert len(model.anchors_) == 8
    assert model.objective_ == pytest.approx(problem.value(model.components_), rel=1e-6, abs=1e-9)
    assert model.duality_gap_ <= 1e-3
    assert model.objective_ * (1 - model.duality_gap_) <= problem.optimum() * (1 + 1e-5) + 1e-7


def test_as_many_anchors_as_rows_give_the_whole_problem():
    rows, y = blobs()
    whole = LMNN(tol=1e-6, prior="diagonal", n_passes=1).fit(rows, y)
    assert whole.anchors_ is None
    for form in (rows, da.from_array(rows, 40)):
        model = LMNN(**whole.get_params() | {"max_anchors": 150}).fit(form, y)
        assert_same_metric(model, whole, 1e-2)


@pytest.mark.parametrize("options", [{}, {"n_components": 2}, {"solver": "projected_gradient"}])
def test_a_few_anchors_learn_about_as_well_as_all(options):
    (rows, y), (test, y_test) = blobs(0, 3000), blobs(1, 600)
    model = LMNNClassifier(max_anchors=150, random_state=0, **options).fit(rows, y)
    assert model.converged_
    assert np.isnan(model.duality_gap_) == ("n_components" in options)
    assert model.score(test, y_test) > 0.97


def test_the_classifier_finds_every_rows_targets_only_for_the_energy_rule():
    (rows, y), (test, y_test) = blobs(0, 900), blobs(1, 300)
    model = LMNNClassifier(**ANCHORED).fit(rows, y).set_params(rule="energy")
    with pytest.raises(ValueError, match="before fit"):
        model.predict(test)
    assert model.fit(rows, y).score(test, y_test) > 0.95


def test_threads_and_a_memmap_change_nothing(tmp_path):
    np.save(tmp_path / "rows.npy", rows := X.astype(np.float32))
    mapped = np.load(tmp_path / "rows.npy", mmap_mode="r")
    model = LMNN(n_jobs=2, **ANCHORED).fit(mapped, Y)
    assert_same_metric(model, LMNN(n_jobs=1, **ANCHORED).fit(rows, Y), 0)
    assert_allclose(model.transform(mapped), model.transform(rows))
    assert_allclose([model.mean_, model.var_], [X.mean(axis=0), X.var(axis=0)], rtol=1e-5)


def test_a_memmap_is_not_copied(tmp_path, monkeypatch):
    monkeypatch.setattr(partitions, "PARTITION_ENTRIES", 2**16)
    rows, y = small_problem(0, 100_000, 32, apart=1)
    np.save(tmp_path / "rows.npy", rows.astype(np.float32))
    mapped = np.load(tmp_path / "rows.npy", mmap_mode="r")
    model = LMNN(n_passes=1, n_jobs=1, **ANCHORED)
    model.fit(mapped[:1000], y[:1000])
    tracemalloc.start()
    model.fit(mapped, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < mapped.nbytes / 2


def test_a_full_pool_stops_the_fit_with_its_true_gap(monkeypatch):
    monkeypatch.setattr(_pool, "MOST_POOL_ENTRIES", 0)
    monkeypatch.setattr(_pool, "MOST_ROWS_PER_ANCHOR", 4)
    with pytest.warns(ConvergenceWarning, match="limit of 400 rows"):
        model = LMNN(n_passes=1, **ANCHORED).fit(X, Y)
    best = LMNN(n_passes=1, **ANCHORED)
    monkeypatch.undo()
    assert (
        model.objective_ * (1 - model.duality_gap_) < best.fit(X, Y).objective_ < model.objective_
    )


@pytest.mark.parametrize(
    ("rows", "y", "message"),
    [
        (np.where(np.arange(6000)[:, None] == 5000, np.nan, X), Y, "NaN"),
        (pd.DataFrame(X).add_prefix("x").assign(kind="a"), Y, "TableEncoder"),
        (X, Y[:-1], "inconsistent numbers"),
        (X, np.arange(6000), "only one sample"),
        (da.from_array(X, 1000), da.from_array(Y[:3000], 1000), "6 partitions and y has 3"),
        (da.from_array(X, 1000), da.zeros(6000), "1 class"),
    ],
)
def test_bad_data_is_named(rows, y, message):
    with pytest.raises(ValueError, match=message):
        LMNN(**ANCHORED).fit(rows, y)


@pytest.fixture
def parquet(tmp_path):
    frame = pd.DataFrame(X).add_prefix("x").assign(label=np.array(list("abcd"))[np.sort(Y)])
    frame.iloc[:, :5] = X[np.argsort(Y, kind="stable")]  # most partitions lack most classes
    dd.from_pandas(frame, npartitions=5).to_parquet(tmp_path)
    table = dd.read_parquet(tmp_path)
    return table.drop(columns="label"), table["label"]


def test_a_dask_frame_keeps_its_names_and_stays_lazy(parquet):
    rows, y = parquet
    model = LMNN(**ANCHORED).fit(rows, y)
    assert list(model.feature_names_in_) == list(rows.columns)
    assert_same_metric(model, LMNN(**ANCHORED).fit(rows, y.compute()), 0)
    mapped = model.transform(rows)
    assert isinstance(mapped, da.Array)
    assert_allclose(mapped.compute(), model.transform(rows.compute()))
    with pytest.raises(ValueError, match="same order"):
        model.transform(rows[list(rows.columns[::-1])])


def test_a_worker_killed_in_the_last_scan_changes_nothing(parquet, monkeypatch):
    model = LMNN(n_passes=1, **ANCHORED)
    find_impostors, scans = _pool.find_impostors, []

    def scan(*arguments):
        scans.append(None)
        if len(scans) == last:
            os.kill(victim, signal.SIGKILL)
        return find_impostors(*arguments)

    monkeypatch.setattr(_pool, "find_impostors", scan)
    last = 0
    expected = model.fit(*parquet).components_
    last = 2 * len(scans)
    with Client(n_workers=2, threads_per_worker=1, dashboard_address=None) as client:
        victim = min(client.run(os.getpid).values())
        assert_array_equal(model.fit(*client.persist(list(parquet))).components_, expected)
        assert victim not in client.run(os.getpid).values()
        on_threads = model.fit(X, Y).components_
        assert_array_equal(model.set_params(backend="dask").fit(X, Y).components_, on_threads)


@pytest.mark.parametrize("learner", [NCA, MLKR])
def test_the_soft_loss_is_that_of_the_anchors_among_all_rows(learner):
    rows, y = blobs()
    model = learner(alpha=0, max_anchors=30, tol=0.1, random_state=0).fit(rows, y)
    assert_array_equal(np.bincount(y[model.anchors_]), [10, 10, 10])
    distances = squared_distances(*[model.transform(rows)] * 2) + np.diag([np.inf] * 150)
    chances, target = softmax(-distances, axis=1), (y - y.mean()) / y.std()
    wrong_class = (chances * (y[:, None] != y)).sum(axis=1)
    errors = wrong_class if learner is NCA else (chances @ target - target) ** 2
    assert model.objective_ == pytest.approx(errors[model.anchors_].sum(), rel=1e-6, abs=1e-9)
