"""No estimator keeps a view of what it was fitted on, so later edits cannot reach it."""

import pickle
from inspect import signature

import numpy as np
import pandas as pd
import polars as pl
import pytest

import metriclearn as ml
from metriclearn import compat
from tests.saved_models import INDICES, SAME, TINY, X, Y

pytestmark = pytest.mark.filterwarnings("ignore")

PUBLIC = [getattr(ml, name) for name in [*ml.__all__, "Siamese", "CrossDomainSiamese"]]
PUBLIC += [getattr(compat, name) for name in compat.__all__]
FITS = {
    f"{'compat.' * kind.__module__.startswith(compat.__name__)}{kind.__name__}.{method}": (
        kind,
        method,
    )
    for kind in PUBLIC
    for method in ("fit", "partial_fit", "fit_pairs", "fit_triplets", "enroll")
    if isinstance(kind, type) and hasattr(kind, method)
}
QUICK = TINY | {"max_iter": 2, "n_steps": 1, "n_passes": 1, "max_passes": 1, "n_clusters": 3}
QUICK |= {"n_chunks": 6, "n_basis": 8, "k_genuine": 2, "k_impostor": 2, "model": None}
TRIPLETS = np.add(np.arange(21)[:, None], [0, 3, 1])
ARGUMENTS = {
    **dict.fromkeys(["X", "X_a", "X_b", "A", "B", "queries", "documents", "left", "right"], X),
    **dict.fromkeys(["y", "ids", "chunks"], Y),
    **{"pairs": INDICES, "same": SAME, "triplets": TRIPLETS},
}
SPECIAL = {
    "PairClassifier.fit": {"pairs": X[INDICES], "y": SAME},
    "compat.LSML.fit": {"quadruplets": X[TRIPLETS[:, [0, 1, 0, 2]]]},
    "compat.SCML.fit": {"triplets": X[TRIPLETS]},
    **{
        f"compat.{name}.fit": {"pairs": X[INDICES], "y": 2 * SAME - 1}
        for name in ("ITML", "MMC", "SDML")
    },
}


def read_only(array):
    view = array.view()
    view.flags.writeable = False
    return view


# Each makes a container that shares the memory of an array.
CONTAINERS = {
    "array": read_only,
    "pandas": lambda array: [pd.Series, pd.DataFrame][array.ndim - 1](array, copy=False),
    "polars": lambda array: [pl.Series, pl.DataFrame][array.ndim - 1](array),
}


@pytest.mark.parametrize("name", FITS)
def test_overwriting_the_input_of_a_fit_changes_nothing(name):
    kind, method = FITS[name]
    options = {key: QUICK[key] for key in QUICK.keys() & signature(kind).parameters}
    options |= {"learner": ml.RCA()} if kind is ml.PairClassifier else {}
    wanted = signature(getattr(kind(**options), method)).parameters
    given = {key: ARGUMENTS[key] for key in wanted if key in ARGUMENTS} | SPECIAL.get(name, {})
    if "sample_weight" in wanted:
        given["sample_weight"] = np.ones(len(given.get("pairs", given.get("triplets", X))))
    for form, wrap in CONTAINERS.items():
        order = "C" if form == "array" else "F"
        arrays = {key: np.array(array, order=order) for key, array in given.items()}
        model = kind(**options)
        getattr(model, method)(**{k: wrap(a) if a.ndim < 3 else a for k, a in arrays.items()})
        before = pickle.dumps(model)
        for array in arrays.values():
            array[...] = 0
        assert pickle.dumps(model) == before, form
