"""Past the limit of a full matrix, LMNN and MMC learn a map of low rank."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline

from metriclearn import LMNN, MMC, load, save
from metriclearn.constraints import pairs_from_labels, triplets_from_labels
from metriclearn.linear import _working_basis
from tests.oracles import LargeMarginProblem
from tests.support import small_problem

N_WORDS = 20_000


def documents(seed, n_rows=120):
    """Return word counts with three of the class's ten words, among 30 that mean nothing."""
    rng, y = np.random.default_rng(seed), np.arange(n_rows) % 4
    own = 10 * y[:, None] + rng.integers(10, size=(n_rows, 3))
    words = np.hstack([own, rng.integers(40, 400, (n_rows, 30))]) * (N_WORDS // 400)
    entries = np.ones(words.size), (np.repeat(np.arange(n_rows), 33), words.ravel())
    return sparse.csr_array(entries, (n_rows, N_WORDS)), y


(X, Y), (X_TEST, Y_TEST) = documents(0, 240), documents(1)
FITS = {
    "LMNN": lambda **options: LMNN(**options).fit(X, Y),
    "anchors": lambda **options: LMNN(max_anchors=60, random_state=0, **options).fit(X, Y),
    "triplets": lambda **options: LMNN(**options).fit_triplets(
        X, triplets_from_labels(Y, 2000, random_state=0)
    ),
    "MMC": lambda **options: MMC(n_pairs=2000, random_state=0, **options).fit(X, Y),
    "pairs": lambda **options: MMC(**options).fit_pairs(
        X, *pairs_from_labels(Y, 2000, random_state=0)
    ),
}


def accuracy(embed):
    return KNeighborsClassifier(3).fit(embed(X), Y).score(embed(X_TEST), Y_TEST)


@pytest.mark.parametrize("fit", FITS.values(), ids=FITS)
def test_the_default_is_a_low_rank_map_that_beats_no_learning(fit):
    model = fit()
    assert model.components_.shape == (model.n_components_, N_WORDS) == (128, N_WORDS)
    assert model.converged_
    assert np.isnan([model.duality_gap_, *(each["duality_gap"] for each in model.history_)]).all()
    assert accuracy(model.transform) > 0.75 > 0.65 > accuracy(lambda rows: rows)
    covariance = np.cov(model.transform(X).T)
    assert_allclose(covariance, np.diag(np.diag(covariance)), atol=1e-4 * covariance.max())


@pytest.mark.parametrize("fit", FITS.values(), ids=FITS)
def test_a_given_rank_is_kept_by_threads_files_and_warm_starts(fit, tmp_path):
    model = fit(n_components=3, n_jobs=1)
    assert model.n_components_ == 3
    assert_array_equal(fit(n_components=3, n_jobs=2).components_, model.components_)
    save(model, tmp_path / "model.mlearn")
    assert_array_equal(load(tmp_path / "model.mlearn").transform(X), model.transform(X))
    model.set_params(warm_start=True, n_components=5).fit(X, Y)
    assert model.n_components_ == 5
    assert accuracy(model.transform) > 0.8


@pytest.mark.parametrize("learner", [LMNN, MMC])
def test_memory_follows_the_entries_and_the_rank(learner):
    rows, y = documents(0, 600)
    model = learner(n_components=4, n_jobs=1, random_state=0)
    model.fit(rows[:240], y[:240])
    tracemalloc.start()
    model.fit(rows, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * 600 * N_WORDS / 2


@pytest.mark.parametrize("alpha", [0, 3])
def test_at_full_rank_it_reaches_the_optimum_of_the_convex_problem(monkeypatch, alpha):
    monkeypatch.setattr(_working_basis, "MOST_FEATURES_IF_FEW_ROWS", 0)
    rows, y = small_problem(0, n_rows=30, n_features=4)
    triplets = triplets_from_labels(y, 150, random_state=0)
    problem = LargeMarginProblem(rows, y, alpha=alpha, triplets=triplets)
    model = LMNN(alpha=alpha, prior="diagonal", tol=1e-5).fit_triplets(rows, triplets)
    assert np.isnan(model.duality_gap_)
    assert model.objective_ == pytest.approx(problem.value(model.components_), rel=1e-4)
    assert model.objective_ == pytest.approx(problem.optimum(), rel=2e-3)


def test_few_dense_rows_keep_their_certificate_and_get_no_square_matrix():
    rows, y = small_problem(0, n_rows=24, n_features=5000)
    model = LMNN().fit(rows, y)
    assert model.components_.shape == (24, 5000)
    assert model.duality_gap_ <= model.tol
    padded = LMNN(n_components=30).fit(rows, y)
    assert_allclose(padded.pairwise_distances(rows), model.pairwise_distances(rows))


def test_a_grid_search_over_the_margin_reads_text():
    texts = [" ".join(f"w{word}" for word in X[[row]].indices) for row in range(120)]
    words = TfidfVectorizer(vocabulary=[f"w{word}" for word in range(N_WORDS)])
    model = make_pipeline(words, LMNN(n_components=8), KNeighborsClassifier(3))
    search = GridSearchCV(model, {"lmnn__margin": [0.3, 3]}, cv=2, error_score="raise")
    assert search.fit(texts, Y[:120]).best_score_ > 0.5


@pytest.mark.parametrize("options", [{"solver": "cvxpy"}, {"backend": "torch"}])
def test_what_needs_a_full_matrix_is_refused(options):
    with pytest.raises(ValueError, match="low-rank"):
        LMNN(**options).fit(X, Y)


@pytest.mark.parametrize("n_markers", [1500, 17_000])
def test_mmc_keeps_every_class_apart_on_genotypes(n_markers):
    rng, y = np.random.default_rng(0), np.arange(300) % 5
    frequencies = np.tile(rng.uniform(0.1, 0.5, n_markers), (5, 1))
    frequencies[:, :300] += rng.normal(0, 0.2, (5, 300))
    genotypes = rng.binomial(2, frequencies.clip(0.02, 0.98)[y]).astype(float)
    mmc = MMC(n_pairs=3000, random_state=0).fit(genotypes[:150], y[:150])
    raw, learned = (
        KNeighborsClassifier(3).fit(rows[:150], y[:150]).score(rows[150:], y[150:])
        for rows in (genotypes, mmc.transform(genotypes))
    )
    assert not mmc.near_pairs_
    assert learned >= raw
    assert MMC(random_state=0).fit(genotypes[:, :20], y).near_pairs_
