import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from sklearn.base import clone
from sklearn.datasets import load_wine
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import Pipeline
from sklearn.utils import estimator_checks

from metriclearn import LMNN, MMC, LMNNClassifier
from tests.support import LEARNERS, blobs, build

VARIANTS = [
    *(learner() for learner in LEARNERS),
    LMNN(alpha=0, n_passes=1),
    MMC(alpha=0),
    MMC(diagonal=True),
    LMNNClassifier(),
    LMNNClassifier(rule="energy", n_passes=1),
]
pytestmark = pytest.mark.filterwarnings("ignore:Skipped", "ignore:.*fewer target neighbours")


@estimator_checks.parametrize_with_checks(VARIANTS)
def test_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.filterwarnings("ignore:X .* feature names")
@pytest.mark.parametrize("learner", [*LEARNERS, LMNNClassifier])
@pytest.mark.parametrize(
    "check",
    [
        "check_dataframe_column_names_consistency",
        "check_get_feature_names_out_error",
        "check_global_output_transform_pandas",
        "check_global_set_output_transform_polars",
        "check_set_output_transform",
        "check_set_output_transform_pandas",
        "check_set_output_transform_polars",
        "check_transformer_get_feature_names_out",
        "check_transformer_get_feature_names_out_pandas",
    ],
)
def test_checks_that_are_not_run_by_default(learner, check):
    # These checks are about names and containers, for which a rough fit is enough.
    getattr(estimator_checks, check)(learner.__name__, build(learner, tol=0.5, n_passes=1))


@pytest.mark.parametrize("learner", [LMNN, MMC])
def test_nested_cross_validation_in_two_processes(learner):
    pipeline = Pipeline([("metric", build(learner)), ("knn", KNeighborsClassifier(3))])
    search = GridSearchCV(
        pipeline, {"metric__alpha": [0.5, 5]}, cv=2, n_jobs=2, error_score="raise"
    )
    assert cross_val_score(search, *load_wine(return_X_y=True), cv=3, n_jobs=2).mean() > 0.9


@pytest.mark.parametrize("learner", LEARNERS)
def test_pickle_then_clone(learner):
    X, y = blobs()
    model = build(learner).fit(X, y)
    loaded = pickle.loads(pickle.dumps(model))
    assert_array_equal(loaded.transform(X), model.transform(X))
    assert_array_equal(clone(loaded).fit(X, y).transform(X), model.transform(X))


@pytest.mark.parametrize("learner", LEARNERS)
def test_an_unfitted_model_says_so(learner):
    X = np.eye(2)
    model = learner()
    for call in (
        model.get_metric,
        model.get_mahalanobis_matrix,
        lambda: model.paired_distances(X, X),
    ):
        with pytest.raises(NotFittedError):
            call()
