"""A table held as text. Run under a release, this saves models of it, and their outputs."""

import sys
from pathlib import Path

import numpy as np
import pandas as pd

import metriclearn as ml

ROWS = np.arange(36)
AMOUNTS = np.round(40 + 1500 * np.sin(ROWS**2.0) ** 2, 2)
DAYS = pd.Timestamp("2021-01-14 09:30") + pd.to_timedelta(31 * 24 * ROWS + 5 * ROWS, "h")
WRITTEN = pd.DataFrame(
    {
        "dollars": [f"${x:,.2f}" for x in AMOUNTS],
        "euros": [f"{x:.2f} €".replace(".", ",") for x in AMOUNTS[::-1]],
        "distance": [f"{int(x)} kms" if row % 9 else "ask" for row, x in enumerate(AMOUNTS)],
        "thousands": [f"{row} k" for row in ROWS],
        "weight": [f"{1 + x / 1000:.3f} kg" for x in AMOUNTS],
        "european": DAYS.strftime("%d/%m/%Y"),
        "american": DAYS.strftime("%m/%d/%y %I:%M %p"),
        "long ago": (DAYS - pd.Timedelta(days=11_000)).strftime("%d-%b-%y"),
        "spelled": DAYS.strftime("%A, %B %d, %Y"),
        "clock": DAYS.strftime("%H:%M"),
        "offset": DAYS.strftime("%Y-%m-%dT%H:%M:%S+05:30"),
        "zoned": DAYS.tz_localize("UTC").tz_convert("America/Los_Angeles"),
        "code": np.take(["01", "02", "2A"], ROWS % 3),
        "town": pd.Categorical(np.take(["Oslo", "oslo ", "Bergen", "NA"], ROWS % 4)),
        "member": np.take(["Yes", "no"], ROWS % 2),
        "note": [f"note number {row}" for row in ROWS],
        "order_id": ROWS,
    }
)


def output_of(model, table):
    return getattr(model, "predict_proba", getattr(model, "predict", model.transform))(table)


if __name__ == "__main__":
    folder, small = Path(sys.argv[1]), {"encoder": ml.TableEncoder(n_bins=1), "n_steps": 5}
    folder.mkdir(exist_ok=True)
    for model, y in [
        (ml.TableEncoder(n_bins=2), None),
        (ml.MetricClassifier(**small), ROWS % 3),
        (ml.MetricRegressor(**small), AMOUNTS),
    ]:
        ml.save(model.fit(WRITTEN, y), path := folder / f"{type(model).__name__}.mlearn")
        np.save(path.with_suffix(".npy"), output_of(model, WRITTEN).astype(np.float32))
