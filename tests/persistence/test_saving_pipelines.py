"""Pipelines and searches that mix our estimators with scikit-learn's pass through skops."""

import collections
import pickle
import sys

import numpy as np
import pytest
import skops.io
import torch
from numpy.testing import assert_array_equal
from scipy import stats
from sklearn import compose, ensemble, model_selection, preprocessing
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.feature_selection import SelectKBest
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.svm import SVC

from metriclearn import LMNN, RCA, Gallery, LMNNClassifier, Siamese, compat, load, metrics, save
from metriclearn.persistence import _container, _foreign
from tests.saved_models import FRAME, INDICES, SAME, TEXTS, TINY, X, Y

TABLE = FRAME.assign(
    text=TEXTS, kind=np.array(list("uv"))[np.arange(24) % 2], gap=[np.nan, 1, 2] * 8
)
pytestmark = pytest.mark.filterwarnings("error:The file names", "error:.*does not store")


def columns():
    return compose.make_column_transformer(
        (preprocessing.OneHotEncoder(), ["kind"]),
        (TfidfVectorizer(max_features=3), "text"),
        (SimpleImputer(), compose.make_column_selector("gap", dtype_include=np.number)),
        (RCA(), FRAME.columns[:3]),
        (preprocessing.FunctionTransformer(np.tanh), slice(0, 2)),
        remainder="passthrough",
    )


def knn():
    return make_pipeline(RCA(), KNeighborsClassifier(3))


MODELS = {
    "knn": lambda: make_pipeline(LMNN(), KNeighborsClassifier(3)).fit(X, Y.astype("u2")),
    "columns": lambda: make_pipeline(columns(), knn()).fit(TABLE, Y),
    "metric": lambda: KNeighborsClassifier(3, metric=RCA().fit(X, Y).get_metric()).fit(X, Y),
    "grid": lambda: model_selection.GridSearchCV(
        knn(),
        {"rca": [RCA(n_components=2), "passthrough"], "kneighborsclassifier__p": range(1, 3)},
        cv=model_selection.StratifiedKFold(2),
        scoring={"first": "accuracy", "second": "f1_macro"},
        refit="first",
    ).fit(X, Y),
    "random": lambda: model_selection.RandomizedSearchCV(
        LMNN(),
        {"margin": stats.loguniform(0.5, 2), "n_neighbors": stats.randint(low=1, high=3)},
        n_iter=2,
        cv=2,
        scoring=metrics.scorer("map_at_r"),
        random_state=0,
    ).fit(X, Y),
    "forest": lambda: make_pipeline(
        SelectKBest(k=3), RCA(), ensemble.RandomForestClassifier(2, random_state=0)
    ).fit(X, Y),
    "calibrated": lambda: CalibratedClassifierCV(make_pipeline(RCA(), SVC()), cv=2).fit(X, Y),
    "weights": lambda: make_pipeline(
        RCA(), LogisticRegression(class_weight={False: 1, True: 9})
    ).fit(X, Y > 1),
    **{
        f"labels of {dtype}": lambda dtype=dtype: LMNNClassifier().fit(X, Y.astype(dtype))
        for dtype in ("u2", "u8", "datetime64[D]")
    },
}


def outputs(model, samples):
    methods = [name for name in ("predict", "predict_proba", "transform") if hasattr(model, name)]
    return {name: getattr(model, name)(samples) for name in methods}


@pytest.mark.parametrize("name", MODELS)
def test_a_loaded_model_answers_and_fits_again_as_the_original_does(tmp_path, monkeypatch, name):
    model, samples = MODELS[name](), TABLE if name == "columns" else X
    save(model, tmp_path / "model")
    with monkeypatch.context() as patch:
        for reader in ("load", "loads", "Unpickler"):
            patch.delattr(pickle, reader)
        loaded = load(tmp_path / "model")
    labels = Y > 1 if name == "weights" else Y
    for pair in ([loaded, model], [clone(m).fit(samples, labels) for m in (loaded, model)]):
        found, expected = (outputs(one, samples) for one in pair)
        for method, values in expected.items():
            assert_array_equal(found[method], values, strict=True)


@pytest.mark.parametrize("name", [n for n in compat.__all__ if hasattr(getattr(compat, n), "fit")])
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_every_compat_class_is_saved(tmp_path, name):
    model = getattr(compat, name)(preprocessor=X)
    options = {"max_iter": 2, "n_chunks": 6, "n_basis": 8, "k_genuine": 2, "k_impostor": 2}
    model.set_params(**{key: options[key] for key in options.keys() & model.get_params()})
    rows = np.arange(21)[:, None]
    special = {
        "LSML": (np.add(rows, [0, 3, 0, 1]),),
        "SCML": (np.add(rows, [0, 3, 1]),),
        "Covariance": (X,),
    }
    special |= dict.fromkeys(["ITML", "MMC", "SDML"], (INDICES, 2 * SAME - 1))
    save(model.fit(*special.get(name, (X, Y))), tmp_path / "model")
    loaded = load(tmp_path / "model")
    assert (type(loaded), vars(loaded).keys()) == (type(model), vars(model).keys())
    assert_array_equal(loaded.pair_distance(INDICES), model.pair_distance(INDICES))


def test_our_estimators_keep_their_own_format_inside_a_foreign_one(tmp_path):
    network = Siamese(torch.nn.Linear(4, 3), **TINY)
    model = compose.make_column_transformer((network, list("abcd"))).fit(FRAME, Y)
    save(model, tmp_path / "model")
    assert "_towers" in str(_container.read_container(tmp_path / "model")[1])
    loaded = load(tmp_path / "model", network=torch.nn.Linear(4, 3))
    assert_array_equal(loaded.transform(FRAME), model.transform(FRAME))
    assert Gallery(loaded).fingerprint == Gallery(model).fingerprint


def test_saving_keeps_the_fingerprint_of_a_foreign_pipeline(tmp_path):
    save(model := make_pipeline(columns(), RCA()).fit(TABLE, Y), tmp_path / "model")
    assert Gallery(load(tmp_path / "model")).fingerprint == Gallery(model).fingerprint


def doubled(X):
    return 2 * X


def test_a_users_function_is_not_imported_until_it_is_trusted(tmp_path, monkeypatch):
    with pytest.warns(UserWarning, match="trusted=.*doubled"):
        save(make_pipeline(preprocessing.FunctionTransformer(doubled)), tmp_path / "model")
    for trusted in ([doubled], [f"{__name__}.doubled"]):
        assert load(tmp_path / "model", trusted=trusted).transform([[1]]) == [[1], [1]]
    monkeypatch.delitem(sys.modules, __name__)
    with pytest.raises(ValueError, match=r"not trusted.*doubled"):
        load(tmp_path / "model")
    assert __name__ not in sys.modules


@pytest.mark.parametrize(
    "name",
    [
        *("builtins.eval", "functools.partial", "numpy.load", "sklearn.datasets.fetch_openml"),
        *("sklearn.model_selection._validation.cross_val_score", "sklearn.pipeline.islice"),
        *("sklearn.pipeline.Counter", "sklearn.pipeline.Pipeline.fit", "sklearn.absent.Class"),
        *("scipy.stats._continuous_distns.norm_gen", "metriclearn.gallery._gallery.Gallery"),
    ],
)
def test_what_could_run_code_is_not_trusted(name):
    assert not _foreign._is_trusted(name)


def test_an_archive_is_checked_before_anything_is_built():
    with pytest.raises(ValueError, match=r"not trusted.*norm_gen"):
        _foreign.load_foreign(skops.io.dumps(type(stats.norm)), [], ())


@pytest.mark.parametrize(
    "table",
    [
        {1: "number", "1": "string"},
        collections.defaultdict(int, a=1),
        collections.deque([1, 2]),
        np.fromiter([(1, 2), (3, 4)], object),
        np.array(["2020-01-01", "NaT"], "datetime64[D]"),
    ],
    ids=repr,
)
def test_a_foreign_value_comes_back_equal_or_is_refused(tmp_path, table):
    try:
        save(preprocessing.FunctionTransformer(kw_args={"table": table}), tmp_path / "model")
    except TypeError:
        assert not (tmp_path / "model").exists()
    else:
        loaded = load(tmp_path / "model", trusted=[int])
        assert repr(loaded.kw_args["table"]) == repr(table)


def test_labels_that_are_tuples_stay_labels(tmp_path):
    model = LMNNClassifier().fit(X, Y)
    model.classes_ = np.fromiter([("a", 1), ("a", 2), ("b", 1)], object)
    save(model, tmp_path / "model")
    assert load(tmp_path / "model").predict(X).tolist() == model.predict(X).tolist()


def test_a_replaced_method_is_refused(tmp_path):
    model = RCA().fit(X, Y)
    model.transform = np.tanh
    with pytest.raises(TypeError, match="transform has been replaced"):
        save(make_pipeline(model), tmp_path / "model")
