"""What the similar rows contribute to a prediction, and the table that shows it."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import metriclearn as ml
from metriclearn import MetricClassifier, MetricRegressor, TableEncoder
from tests.released import TABLE
from tests.tables.support import QUICK

RNG = np.random.default_rng(0)
HOUSES = pd.DataFrame(
    {
        "area": RNG.integers(40, 200, size=80),
        "Town": RNG.choice(np.array(["Oslo", "BERGEN", None]), 80),
        "distance": RNG.normal(size=80),
        "sold": np.datetime64("2024-01-01") + np.arange(80),
        "owner": RNG.choice(["Ada", "Bo"], 80),
    }
)
PRICES = HOUSES.area.to_numpy() + 5 * np.arange(80.0)
OPTIONS = QUICK | {"encoder": TableEncoder(kinds={"owner": "ignored"})}


@pytest.mark.parametrize("rule", ["kernel", "knn"])
def test_the_weights_of_all_rows_give_the_prediction(rule):
    rows = np.r_[:60, 3, 3]
    model = MetricRegressor(rule=rule, time=None, **OPTIONS).fit(HOUSES.iloc[rows], PRICES[rows])
    found = model.explain(HOUSES[60:], n_neighbors=62)
    mean = PRICES[rows].mean()
    expected = mean + (found.weights * (found.labels - mean)).sum(axis=1)
    assert_allclose(model.predict(HOUSES[60:]), expected, rtol=1e-4)
    own = model.predict(HOUSES.iloc[rows])[found.indices]
    assert_allclose(own + found.adjustments, expected.repeat(62).reshape(-1, 62), rtol=1e-4)


def test_the_frame_shows_own_values_and_adds_up():
    model = MetricRegressor(**OPTIONS | {"n_steps": 10}).fit(HOUSES[:60], PRICES[:60])
    frame = model.explain(HOUSES[70:], n_neighbors=2).to_frame()
    assert list(frame.loc[0].index) == ["query", 1, 2, "rest", "trend"]
    assert_allclose(frame.contribution.groupby("query").sum(), model.predict(HOUSES[70:]))
    assert_allclose(frame.weight.groupby("query").sum(), 1)
    assert_allclose(frame.prediction.dropna(), model.predict(HOUSES[70:]))
    assert "owner" not in frame
    for rank, shown in ("query", HOUSES[70:]), (2, HOUSES.iloc[frame.row.xs(2, level="rank")]):
        lines = frame.xs(rank, level="rank")
        assert_array_equal(lines[["area", "distance (column)"]], shown[["area", "distance"]])
        assert list(lines.Town.fillna("")) == list(shown.Town.fillna(""))
        assert_array_equal(pd.to_datetime(lines.sold), shown.sold)


def test_contributions_add_up_to_the_probability_of_each_predicted_class():
    labels = pd.DataFrame({"dear": PRICES > 300, "town": HOUSES.Town.fillna("?")})
    model = MetricClassifier(**OPTIONS).fit(HOUSES[::2], labels[::2])
    frame = model.explain(HOUSES[1::2]).to_frame()
    for output, probabilities in enumerate(model.predict_proba(HOUSES[1::2])):
        sums = frame[f"contribution {output}"].groupby("query").sum()
        assert_allclose(sums, probabilities.max(axis=1))
    assert list(frame["prediction 1"].dropna()) == list(model.predict(HOUSES[1::2])[:, 1])


def test_a_released_model_gains_novelty_and_contributions():
    model = ml.load(Path(__file__).parents[1] / "fixtures/release_0_2/MetricRegressor.mlearn")
    frame = model.explain(TABLE[:3]).to_frame()
    assert_allclose(frame.contribution.groupby("query").sum(), model.predict(TABLE[:3]))
    assert not model.novelty(TABLE[:3]).any()
