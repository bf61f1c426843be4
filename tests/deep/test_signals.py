"""Time series, and how they are told from images."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from metriclearn import Siamese, load, save
from metriclearn.metrics import precision_at_1

quick = partial(Siamese, max_epochs=1, width=8, n_components=8, random_state=0)


def waves(seed, n_rows=60, length=300):
    """The class is the frequency of one channel, at any phase. The others are noise."""
    generator, y = np.random.default_rng(seed), np.arange(n_rows) % 3
    X = generator.normal(size=(n_rows, length, 3))
    X[..., 0] += 2 * np.sin(np.outer(0.1 * (1 + y), np.arange(length)) + 9 * X[:, :1, 1])
    return X * [1, 1000, 0.001] + [0, 1e6, 0], y


X, Y = waves(0, 12, 64)


@pytest.fixture(scope="module")
def model():
    return quick().fit(X, Y)


def test_a_long_signal_in_any_units_learns_with_the_defaults():
    model, (unseen, y) = quick(max_epochs=20, width=16).fit(*waves(0)), waves(1)
    assert model.network_type_ == "signal"
    assert precision_at_1(model.transform(unseen), y) > 0.9


@pytest.mark.parametrize(
    ("shape", "network"),
    [((128, 9), "signal"), ((40, 1), "signal"), ((8, 8), "cnn"), ((32, 128), "cnn")],
)
def test_a_clear_shape_picks_its_network(shape, network):
    samples = np.random.default_rng(0).normal(size=(4, *shape))
    assert quick().fit(samples, [0, 0, 1, 1]).network_type_ == network


@pytest.mark.parametrize("shape", [(3, 1000), (8, 2), (60, 12), (1000, 32)])
def test_an_unclear_shape_is_refused_with_the_choices(shape):
    samples = np.random.default_rng(0).normal(size=(4, *shape))
    with pytest.raises(ValueError, match=r"network='signal'.*network='cnn'"):
        quick().fit(samples, [0, 0, 1, 1])
    for network in ("signal", "cnn", "mlp"):
        assert quick(network).fit_transform(samples, [0, 0, 1, 1]).shape == (4, 8)


@given(st.lists(st.integers(1, 64), min_size=1, max_size=4))
def test_a_signal_of_any_length_has_the_same_embedding_in_any_batch(model, lengths):
    signals = [X[row, :length] for row, length in enumerate(lengths)]
    alone = np.vstack([model.transform([signal]) for signal in signals])
    assert_allclose(model.transform(signals), alone, atol=1e-5)


def test_rows_of_a_table_and_ragged_lists_are_signals_of_one_channel():
    expected = quick().fit_transform(X[..., :1], Y)
    for samples in (X[..., 0], pd.DataFrame(X[..., 0]), X[..., 0].tolist()):
        assert_array_equal(quick("signal").fit_transform(samples, Y), expected)
    with pytest.raises(ValueError, match="goes in a list"):
        quick().fit(X[..., :1], Y).transform(X[0, :, :1])
    ragged = [signal[: 30 + row] for row, signal in enumerate(X)]
    assert quick().fit_transform(ragged, Y).shape == (12, 8)
    with pytest.raises(ValueError, match="different lengths"):
        quick("mlp").fit(ragged, Y)


def test_a_saved_model_reads_signals_and_names_other_input(model, tmp_path):
    save(model, tmp_path / "model")
    assert_array_equal((loaded := load(tmp_path / "model")).transform(X), model.transform(X))
    for other, message in (
        (X[0], "goes in a list"),
        (X.transpose(0, 2, 1), "64 channel"),
        (np.where(np.arange(12)[:, None, None] == 5, np.nan, X), "Row 5"),
        (["a text"], "fitted on signals"),
    ):
        with pytest.raises(ValueError, match=message):
            loaded.transform(other)
