import shutil

import numpy as np
import pytest
from hypothesis import given, strategies as st
from numba import config, njit
from numpy.testing import assert_allclose
from scipy import sparse

from metriclearn._kernels import _compile
from metriclearn._kernels.hinge import hinge_slopes
from metriclearn._threads import Workers, row_blocks
from metriclearn.distances._flat_index import FlatIndex
from metriclearn.distances._pair_list import PairList
from metriclearn.distances._points import make_points
from metriclearn.distances._scatter import pair_scatter
from tests.oracles import squared_distances
from tests.support import seeds


@given(seeds, st.sampled_from([1, 7, 8, 41]), st.sampled_from(["float32", "float64", "sparse"]))
def test_pair_distances_and_scatter_match_literal_loops(seed, width, kind):
    rng = np.random.default_rng(seed)
    X, basis, L = rng.normal(size=(30, 5)), rng.normal(size=(5, width)), rng.normal(size=(3, width))
    pairs = rng.integers(30, size=(100, 2))
    pairs = pairs[np.argsort(pairs[:, 0])]
    weights = rng.normal(size=100) * (rng.random(100) < 0.7)
    differences = [(X[i] - X[j]) @ basis for i, j in pairs]
    scatter = sum(w * np.outer(v, v) for w, v in zip(weights, differences, strict=True))

    rows, dtype = (sparse.csr_array(X), "float64") if kind == "sparse" else (X, kind)
    points, listed = make_points(rows, basis, Workers()), PairList.from_sorted(pairs, 30)
    points.blocks = row_blocks(30, 8)
    close = {"atol": (1e-2 if kind == "float32" else 1e-9), "rtol": 100 * np.finfo(dtype).eps}
    assert_allclose(
        points.measure(L, listed, dtype), [sum((L @ v) ** 2) for v in differences], **close
    )
    assert_allclose(points.scatter_of(listed, weights, dtype), scatter, **close)
    assert_allclose(
        basis.T @ pair_scatter(rows, pairs, weights, Workers()) @ basis, scatter, **close
    )


@given(seeds, st.floats(0.01, 2))
def test_hinge_kernel_matches_a_literal_loop(seed, width):
    rng = np.random.default_rng(seed)
    n_targets, n_impostors = rng.integers(4, size=12), rng.integers(20, size=12)
    starts = np.concatenate([[0], np.cumsum(n_targets + n_impostors)])
    distances = rng.uniform(0, 3, starts[-1])
    expected, expected_weights = np.zeros(4), np.zeros(starts[-1])
    for row in range(12):
        for target in range(starts[row], starts[row] + n_targets[row]):
            for impostor in range(starts[row] + n_targets[row], starts[row + 1]):
                z = 0.7 + distances[target] - distances[impostor]
                if abs(z) < width / 2:
                    smoothed, slope = (z + width / 2) ** 2 / (2 * width), z / width + 0.5
                else:
                    smoothed, slope = max(z, 0), float(z > 0)
                expected += max(z, 0), smoothed, slope, slope * z
                expected_weights[target] += slope
                expected_weights[impostor] -= slope
    weights = np.full(starts[-1], np.nan)
    assert_allclose(hinge_slopes(distances, starts, n_targets, 0.7, width, weights), expected)
    assert_allclose(weights, expected_weights, atol=1e-12)


@given(seeds, st.integers(1, 6), st.sampled_from([np.float32, np.float64]), st.integers(1, 40))
def test_the_flat_index_finds_the_same_matches_with_any_bound(seed, n_leading, dtype, capacity):
    rng = np.random.default_rng(seed)
    X, radii = rng.normal(size=(700, 6)), rng.uniform(0, 6, 20)
    skipped = np.column_stack([rng.integers(250, size=20), rng.integers(520, 700, size=20)])
    matches = FlatIndex(X, n_leading, dtype).search(X[:20], radii, capacity, skipped)
    for query, squares in enumerate(squared_distances(X[:20], X)):
        squares[slice(*skipped[query])] = np.inf
        expected = [i for i in np.argsort(squares)[:capacity] if squares[i] < radii[query]]
        assert sorted(matches.indices[query, : matches.counts[query]]) == sorted(expected)


def test_the_hinge_loop_compiles_to_vector_instructions():
    fresh = njit(**_compile._OPTIONS)(hinge_slopes.py_func)
    fresh(np.ones(2), np.array([0, 2]), np.array([1]), 1.0, 1.0, np.ones(2))
    assert " x double>" in fresh.inspect_llvm(fresh.signatures[0])


@pytest.mark.filterwarnings("error")
def test_kernels_compile_where_no_cache_can_be_written():
    namespace = {}
    exec("def double(x): return 2 * x", namespace)  # it has no file, so no cache folder either
    assert _compile.kernel(namespace["double"])(4) == 8


def tripled(x):
    return 3 * x


@pytest.mark.parametrize("fault", ["folder is gone", "files are cut short"])
def test_kernels_run_after_their_cache_has_failed(tmp_path, monkeypatch, fault):
    monkeypatch.setattr(config, "CACHE_DIR", str(folder := tmp_path / "cache"))
    first, second, third = (_compile.kernel(tripled) for _ in range(3))
    assert first(1) == second(1) == 3
    assert second.stats.cache_hits
    if fault == "folder is gone":  # which, unlike a change of permissions, also stops root
        shutil.rmtree(folder)
        folder.touch()
    for file in folder.rglob("*.nb?"):
        file.write_bytes(file.read_bytes()[:30])
    assert third(2) == 6
