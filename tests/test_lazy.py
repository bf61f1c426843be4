"""No result relies on a Dask partition repeating its order or its contents."""

from itertools import count

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.frozen import FrozenEstimator
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline

from metriclearn import (
    ITML,
    LMNN,
    LSML,
    MMC,
    RCA,
    RFM,
    Gallery,
    LMNNClassifier,
    MetricClassifier,
    Siamese,
)
from metriclearn.constraints import pairs_from_labels, triplets_from_labels
from tests.oracles import LargeMarginProblem
from tests.support import LEARNERS, assert_same_metric, build, small_problem

X, Y = small_problem(0, n_rows=120, apart=3)
TABLE = pd.DataFrame(X).add_prefix("x").assign(label=Y)
COLUMNS = ["x0", "x1", "x2"]
READINGS = count()


def unsteady(table=TABLE, noise=0.0):
    """A frame whose partitions come in a new order, and with new noise, each time."""

    def read(start):
        rng = np.random.default_rng(next(READINGS))
        part = (
            table[40 * start : 40 * start + 40]
            .sample(frac=1, random_state=rng)
            .reset_index(drop=True)
        )
        return part.assign(x0=part["x0"] + rng.normal(0, noise, len(part))) if noise else part

    parts = [dask.delayed(read)(start) for start in range(3)]
    return dd.from_delayed(parts, meta=table[:0])


def rows_and_labels(frame):
    return frame[COLUMNS], frame["label"]


@pytest.mark.parametrize("learner", [*LEARNERS, LMNNClassifier])
def test_every_learner_keeps_rows_with_their_labels(learner):
    model = build(learner, n_pairs=300).fit(*rows_and_labels(unsteady()))
    assert_same_metric(model, build(learner, n_pairs=300).fit(X, Y))
    assert list(model.feature_names_in_) == COLUMNS


@pytest.mark.parametrize("noise", [0, 1e-9])
def test_scans_certify_the_true_objective(noise):
    model = LMNN(alpha=0, n_passes=1, max_anchors=120)
    model.fit(*rows_and_labels(unsteady(noise=noise)))
    assert model.converged_
    assert model.objective_ == pytest.approx(LargeMarginProblem(X, Y).value(model.components_))


@pytest.mark.parametrize("operation", ["merge", "shuffle"])
def test_a_merge_or_a_shuffle_on_two_threads_gives_the_persisted_result(operation):
    table = TABLE.assign(key=np.arange(120))
    frame = dd.from_pandas(table, 4).shuffle("key")
    if operation == "merge":
        left, right = (dd.from_pandas(table[["key", *c]], 4) for c in (COLUMNS, ["label"]))
        frame = left.merge(right, on="key", broadcast=False)
    with dask.config.set(scheduler="threads", num_workers=2):
        assert_same_metric(RCA().fit(*rows_and_labels(frame)), RCA().fit(X, Y))
        model = LMNN(alpha=0, n_passes=1, max_anchors=120).fit(*rows_and_labels(frame))
    assert model.objective_ == pytest.approx(LargeMarginProblem(X, Y).value(model.components_))


@pytest.mark.parametrize("model", [RFM(n_steps=2), MetricClassifier(), Siamese(max_epochs=5)])
def test_the_nonlinear_learners_do_too(model):
    model = model.set_params(random_state=0).fit(*rows_and_labels(unsteady()))
    if not hasattr(model, "score"):
        model = make_pipeline(FrozenEstimator(model), KNeighborsClassifier())
        model.fit(TABLE[COLUMNS], Y)
    assert model.score(TABLE[COLUMNS], Y) > 0.8


def test_the_classifier_keeps_and_scores_rows_with_their_labels():
    given = rows_and_labels(unsteady())
    model = LMNNClassifier(max_anchors=20, rule="energy", random_state=0).fit(*given)
    assert model.score(*given) == model.score(TABLE[COLUMNS], Y) > 0.8


def test_a_gallery_takes_a_frame_only_if_its_order_holds():
    gallery = Gallery(None, threshold=0)
    with pytest.raises(ValueError, match="persist"):
        gallery.enroll(*rows_and_labels(unsteady()))
    gallery.enroll(*rows_and_labels(unsteady().persist()))
    assert gallery.identify(TABLE[COLUMNS]).tolist() == list(Y)


def test_constraints_stay_with_their_labels_and_pairs_with_each_other():
    pairs, same = pairs_from_labels(Y, 60, random_state=0)
    listed = unsteady(pd.DataFrame(pairs, columns=["a", "b"]).assign(same=same))
    model = MMC(tol=1e-9).fit_pairs(da.from_array(X, 50), listed[["a", "b"]], listed["same"])
    assert_same_metric(model, MMC(tol=1e-9).fit_pairs(X, pairs, same), 1e-3)
    rows = unsteady()[COLUMNS]
    assert_allclose(RCA().fit(TABLE[COLUMNS], Y).paired_distances(rows, rows + 0), 0, atol=1e-12)


@pytest.mark.parametrize(
    "fit",
    [
        lambda rows, y: RCA().fit(rows, Y),
        lambda rows, y: RCA().fit(X, y),
        lambda rows, y: RCA().fit(rows, unsteady()["label"]),
        lambda rows, y: RCA().fit_chunks(rows, Y),
        lambda rows, y: ITML().partial_fit(rows, Y),
        lambda rows, y: MMC().fit_pairs(rows, *pairs_from_labels(Y, 20)),
        lambda rows, y: LSML().fit_triplets(rows, triplets_from_labels(Y, 20)),
        lambda rows, y: LMNN(max_anchors=20).fit(rows, Y),
        lambda rows, y: LMNN(max_anchors=20).fit(X, y),
        lambda rows, y: LMNN(max_anchors=20).fit(rows, unsteady(TABLE[::-1])["label"]),
        lambda rows, y: make_pipeline(RCA(), KNeighborsClassifier()).fit(rows, y),
    ],
)
def test_rows_that_nothing_ties_to_their_labels_are_refused(fit):
    with pytest.raises(ValueError, match="persist"):
        fit(*rows_and_labels(unsteady()))
