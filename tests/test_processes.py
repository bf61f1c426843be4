"""Threads, forks, interrupts, imports and memory."""

import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from threadpoolctl import threadpool_limits

from metriclearn import LMNN, MMC
from metriclearn._threads import _blas, start_workers
from tests.support import (
    LEARNERS,
    assert_same_metric,
    build,
    run_in_new_interpreter,
    run_python,
    small_problem,
)


def blas_threads():
    """Those of the libraries that fits use. Other tests load more, such as faiss's own."""
    return [entry["num_threads"] for entry in _blas().info()]


@pytest.mark.parametrize("learner", LEARNERS)
def test_the_result_does_not_depend_on_the_threads(learner):
    X, y = small_problem(0, 6000 if learner in (LMNN, MMC) else 700, 24, n_classes=5)
    assert_same_metric(*(build(learner, n_jobs=n_jobs).fit(X, y) for n_jobs in (1, 3)), 0)


@pytest.mark.parametrize("learner", LEARNERS)
def test_the_global_random_state_is_untouched(learner):
    before = np.random.get_state()  # noqa: NPY002
    learner().fit(*small_problem(0, n_rows=400))
    np.testing.assert_equal(np.random.get_state(), before)  # noqa: NPY002


@pytest.mark.parametrize("learner", LEARNERS)
def test_fits_from_several_threads_agree_and_restore_blas(learner):
    X, y = small_problem(0, n_rows=300, n_features=8)
    before = blas_threads()
    with ThreadPoolExecutor(3) as pool:
        first, *others = pool.map(lambda _: build(learner).fit(X, y), range(3))
    for other in others:
        assert_same_metric(first, other, 0)
    assert blas_threads() == before


@pytest.mark.parametrize("limit", [1, 2])
def test_the_default_follows_the_limit_on_blas(limit):
    import cvxpy  # noqa: F401  (loads a BLAS that has no threads)

    with threadpool_limits(limit), start_workers(None) as workers:
        assert workers.n_threads == limit


def test_blas_is_free_between_maps_only_while_no_other_fit_runs():
    with threadpool_limits(2):
        free = blas_threads()
        with start_workers(1) as workers, workers.blas_threads(True):
            assert blas_threads() == free
            assert max(workers.map(lambda _: blas_threads(), [0])[0]) == 1
            assert blas_threads() == free
            with start_workers(1):
                workers.map(print, [])
                assert max(blas_threads()) == 1
        assert blas_threads() == free


def test_an_error_in_one_task_stops_the_rest_and_leaves_no_thread():
    started, before = [], threading.active_count()

    def task(item):
        started.append(item)
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError), start_workers(3) as workers:
        workers.map(task, range(100))
    assert len(started) <= 3
    assert threading.active_count() == before


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_fit_imports_nothing_heavy_and_survives_a_fork():
    printed = run_in_new_interpreter("""
        import os, sys
        from sklearn.datasets import load_digits
        from metriclearn import LMNN, MMC

        def fit():
            X, y = load_digits(return_X_y=True)
            return LMNN(n_passes=1, n_jobs=2).fit(X, y).converged_ and MMC().fit(X, y).converged_

        fit()
        if os.fork() == 0:
            os._exit(0 if fit() else 1)
        print(os.wait()[1], {"torch", "cvxpy", "matplotlib"} & set(sys.modules))
    """)
    assert printed.strip() == "0 set()"


def test_ctrl_c_ends_a_fit_and_leaves_no_thread():
    printed = run_python("""
        import signal, threading
        import numpy as np
        from metriclearn import LMNN
        from metriclearn.distances._tree_index import TreeIndex

        signal.signal(signal.SIGINT, signal.default_int_handler)
        calls, search = [], TreeIndex.search

        def interrupting(*arguments):
            calls.append(None)
            if len(calls) == 20:
                signal.raise_signal(signal.SIGINT)
            return search(*arguments)

        TreeIndex.search = interrupting
        model = LMNN(n_jobs=2, verbose=True)
        try:
            model.fit(np.random.default_rng(0).normal(size=(50_000, 20)), np.arange(50_000) % 2)
        except KeyboardInterrupt:
            print(len(calls) < 40, threading.active_count(), hasattr(model, "n_features_in_"))
    """)
    assert printed.strip() == "True 1 False"


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_mid_sized_problems_take_under_500_mb():
    printed = run_python("""
        import re
        import numpy as np
        from metriclearn import LFDA, LMNN, MMC, NCA

        def peak():
            return int(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1]) / 1e3

        def data(n_rows, n_features):
            y = np.arange(n_rows) % 5
            return rng.normal(size=(n_rows, n_features)) + rng.normal(size=(5, n_features))[y], y

        before, rng = peak(), np.random.default_rng(0)
        for learner in (LMNN(n_passes=1), MMC(tol=0.3), LFDA(), NCA(max_iter=1)):
            learner.fit(*data(9000, 27))
        for n_rows, n_features, n_pairs in ((8000, 512, 4000), (30_000, 20, 20_000)):
            X, y = data(n_rows, n_features)
            pairs = rng.permutation(2 * n_pairs).reshape(-1, 2) % n_rows
            MMC(tol=0.3).fit_pairs(X, pairs, y[pairs[:, 0]] == y[pairs[:, 1]])
        print(peak() - before)
    """)
    assert float(printed) < 500
