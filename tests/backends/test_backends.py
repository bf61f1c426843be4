"""LMNN on Dask, with real processes on loopback, and on torch."""

import os
import signal
import time

import dask.array as da
import numpy as np
import pytest
from distributed import Client
from numpy.testing import assert_allclose

from metriclearn import LMNN
from metriclearn.backends.on_dask import DaskBackend, DaskHinge
from metriclearn.objectives import impostor_hinge
from tests.oracles import LargeMarginProblem
from tests.support import small_problem

X, Y = small_problem(0, n_rows=900, n_features=6, n_classes=4)


def assert_same_optimum(model, rows=X, y=Y):
    expected = LMNN(**model.get_params() | {"backend": "threads", "tol": 1e-4}).fit(rows, y)
    assert model.duality_gap_ <= model.tol
    assert model.objective_ >= expected.objective_ * (1 - expected.duality_gap_)
    assert model.objective_ * (1 - model.duality_gap_) <= expected.objective_


def test_without_a_client_the_error_shows_how_to_start_one():
    with pytest.raises(ValueError, match=r"client = Client\(\)"):
        LMNN(backend="dask").fit(X, Y)


def test_two_workers_reach_the_optimum_even_if_one_is_killed(monkeypatch):
    with Client(n_workers=2, threads_per_worker=1, dashboard_address=None) as client:
        model = LMNN(n_passes=1, backend="dask").fit(da.from_array(X, 200), da.from_array(Y, 200))
        assert_same_optimum(model)

        calls, backends, victims = [], [], []
        evaluate, start_pass = DaskHinge.evaluate, DaskBackend.__call__

        def kill_the_only_holder_of(rows):
            # By default the memory manager does this every two seconds.
            for _ in range(200):
                client.amm.run_once()
                if len(holders := client.who_has([rows])[rows.key]) == 1:
                    break
                time.sleep(0.05)
            (holder,) = holders
            victims.append(client.run(os.getpid)[holder])
            os.kill(victims[0], signal.SIGKILL)

        def killing(*arguments):
            calls.append(None)
            if len(calls) == 6:
                kill_the_only_holder_of(backends[0]._rows)
            return evaluate(*arguments)

        def recording(backend, *arguments):
            backends.append(backend)
            return start_pass(backend, *arguments)

        monkeypatch.setattr(DaskBackend, "__call__", recording)
        monkeypatch.setattr(DaskHinge, "evaluate", killing)
        assert model.objective_ == pytest.approx(model.fit(X, Y).objective_, rel=1e-9)
        assert len(calls) > 6
        assert victims[0] not in client.run(os.getpid).values()


def test_transform_of_a_dask_array_stays_lazy():
    model, seen = LMNN(n_components=2).fit(X, Y), []
    rows = da.from_array(X, (200, 4)).map_blocks(
        lambda b: seen.append(1) or b, meta=np.empty((0, 0))
    )
    mapped = model.transform(rows)
    assert (mapped.shape, seen) == ((900, 2), [])
    assert_allclose(mapped.compute(scheduler="sync"), model.transform(X))
    with pytest.raises(ValueError, match="features"):
        model.transform(rows[:, :3])


@pytest.mark.parametrize("options", [{"alpha": 0}, {}, {"solver": "projected_gradient"}])
def test_torch_reaches_the_optimum(options):
    assert_same_optimum(LMNN(n_passes=1, backend="torch", device="cpu", **options).fit(X, Y))


@pytest.mark.filterwarnings("ignore:.*fewer target neighbours")
@pytest.mark.parametrize("streams", [False, True])
def test_torch_counts_every_triplet_with_tiny_classes_and_with_no_room(monkeypatch, streams):
    if streams:
        monkeypatch.setattr(impostor_hinge, "MOST_PAIRS_PER_ROW", 32)
        monkeypatch.setattr(impostor_hinge, "MOST_PAIRS_IF_FEW_ROWS", 0)
    rows, y = small_problem(1, n_rows=150, apart=0.2)
    y[:3] = 7, 8, 8
    model = LMNN(alpha=0, n_passes=1, backend="torch", device="cpu").fit(rows, y)
    assert model.objective_ == pytest.approx(LargeMarginProblem(rows, y).value(model.components_))
    assert_same_optimum(model, rows, y)
