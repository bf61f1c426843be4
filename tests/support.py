"""Data and helpers that several test files share."""

import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import numpy as np
from hypothesis import strategies as st
from sklearn.neighbors import KNeighborsClassifier

from metriclearn import ITML, LFDA, LMNN, LSML, MLKR, MMC, NCA, RCA, SCML, SDML, Covariance

# Every learner listed here gets the shared input, property and scikit-learn tests.
LEARNERS = [LMNN, MMC, ITML, LSML, SDML, SCML, NCA, LFDA, RCA, MLKR, Covariance]
FROM_CLASSES = [learner for learner in LEARNERS if learner not in (MLKR, Covariance)]
# The options under which a learner solves its published problem, where they differ.
PUBLISHED = {
    LMNN: {"alpha": 0, "n_passes": 1},
    MMC: {"alpha": 0},
    RCA: {"shrinkage": 0},
    LFDA: {"shrinkage": 0, "prior": "isotropic"},
}

TIMEOUT = 200
# Importing these takes most of the time of a short program, so one idle server does it for all.
PRELOADED = [__name__, "metriclearn.deep", "torch._dynamo", "pytest"]

ROOT = Path(__file__).parent.parent

seeds = st.integers(0, 2**31 - 1)


def build(learner, **options):
    """A seeded learner, with those of the options that it has."""
    known = learner().get_params()
    options = {"random_state": 0, "n_pairs": 3000} | options
    return learner(**{name: value for name, value in options.items() if name in known})


def make_images(n_classes=6, n_each=10, side=16, seed=0):
    """Each class is a smooth pattern, seen through noise. The patterns ignore the seed."""
    patterns = np.random.default_rng(99).uniform(40, 215, (n_classes, 4, 4))
    y = np.arange(n_classes * n_each) % n_classes
    noise = np.random.default_rng(seed).normal(0, 25, (len(y), side, side))
    return (np.kron(patterns, np.ones((side // 4,) * 2))[y] + noise).clip(0, 255).astype("u1"), y


def blobs(seed=0, n_rows=150):
    """Three classes told apart by two columns, among eight columns of louder noise."""
    rng = np.random.default_rng(seed)
    y = np.arange(n_rows) % 3
    means = 3 * np.column_stack([np.cos(2 * np.pi * y / 3), np.sin(2 * np.pi * y / 3)])
    return np.hstack([means + rng.normal(size=(n_rows, 2)), 5 * rng.normal(size=(n_rows, 8))]), y


def small_problem(seed, n_rows=24, n_features=3, n_classes=3, apart=1.0):
    """Overlapping classes with correlated features in mixed units."""
    rng = np.random.default_rng(seed)
    y = np.arange(n_rows) % n_classes
    X = rng.normal(size=(n_rows, n_features)) + apart * rng.normal(size=(n_classes, n_features))[y]
    mixing = np.eye(n_features) + 0.3 * rng.normal(size=(n_features, n_features))
    return X @ mixing * rng.uniform(0.5, 3, n_features), y


def held_out_accuracy(learner, change=lambda X: X):
    (X, y), (X_test, y_test) = blobs(0), blobs(1, 600)
    learner.fit(change(X), y)
    knn = KNeighborsClassifier(3).fit(learner.transform(change(X)), y)
    return knn.score(learner.transform(change(X_test)), y_test)


def assert_same_metric(first, second, tolerance=1e-7):
    A, B = first.get_mahalanobis_matrix(), second.get_mahalanobis_matrix()
    assert np.linalg.norm(A - B) <= tolerance * np.linalg.norm(A)


def assert_usable(learner, X):
    assert np.isrealobj(learner.components_)
    assert np.isfinite(learner.components_).all()
    assert learner.pairwise_distances(X).max() > 0


def run_in_new_interpreter(program):
    """Run a program that must start with nothing imported, and return what it printed."""
    command = [sys.executable, "-c", textwrap.dedent(program)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT)
    assert done.returncode == 0, done.stderr
    return done.stdout


def _execute(program, cwd, folder):
    for descriptor, name in ((1, "out"), (2, "err")):
        os.dup2(os.open(Path(folder, name), os.O_WRONLY | os.O_CREAT), descriptor)
    os.chdir(cwd)
    exec(textwrap.dedent(program), {"__name__": "__main__"})


def run_process(program, cwd="."):
    """Run a program in a process that has imported the libraries, but has never used them."""
    can_fork = "forkserver" in multiprocessing.get_all_start_methods()
    context = multiprocessing.get_context("forkserver" if can_fork else "spawn")
    context.set_forkserver_preload(PRELOADED)
    with tempfile.TemporaryDirectory() as folder:
        process = context.Process(target=_execute, args=(program, cwd, folder))
        process.start()
        process.join(TIMEOUT)
        process.kill()
        process.join()
        printed = (Path(folder, name).read_text("utf-8") for name in ("out", "err"))
        return subprocess.CompletedProcess(program, process.exitcode, *printed)


def run_python(program, cwd="."):
    """Run a program as ``run_process`` does, require success, and return what it printed."""
    done = run_process(program, cwd)
    assert done.returncode == 0, done.stderr
    return done.stdout


def program_of(page, language="python"):
    blocks = re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)
    return "\n".join(blocks)
