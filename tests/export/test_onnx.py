"""Exported graphs, run by onnxruntime, against the models' own outputs."""

import json
from functools import partial
from itertools import product

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from hypothesis import given, strategies as st
from numpy.testing import assert_allclose
from sklearn import preprocessing
from sklearn.base import clone
from sklearn.cluster import KMeans
from sklearn.compose import ColumnTransformer
from sklearn.cross_decomposition import PLSRegression
from sklearn.datasets import load_breast_cancer
from sklearn.decomposition import PCA
from sklearn.exceptions import NotFittedError
from sklearn.feature_extraction.text import TfidfTransformer, TfidfVectorizer
from sklearn.feature_selection import SelectKBest
from sklearn.frozen import FrozenEstimator
from sklearn.impute import SimpleImputer
from sklearn.kernel_approximation import Nystroem
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import FeatureUnion, make_pipeline
from transformers import AutoTokenizer

import metriclearn as ml
from metriclearn import LFDA, compat, export_onnx
from metriclearn.deep import Augmentation
from tests.deep.test_pretrained import LABELS, TEXT, TEXTS as SENTENCES, checkpoint
from tests.saved_models import FRAME, TEXTS, TINY, X, Y
from tests.support import LEARNERS, build, make_images, seeds


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("onnx") / "model.onnx"


def exported(model, path, **options):
    """Export a model, and return the graph as a function."""
    export_onnx(model, path, **options)
    onnx.checker.check_model(path, full_check=True)
    session = onnxruntime.InferenceSession(path)
    (given,), (_,) = session.get_inputs(), session.get_outputs()
    dtype = {"float": "f4", "double": "f8", "int64": "i8", "string": "O"}[given.type[7:-1]]
    return lambda X: session.run(None, {"X": np.asarray(X, dtype)})[0]


def input_type(path):
    return onnxruntime.InferenceSession(path).get_inputs()[0].type


def assert_agree(graph, transform, X, tolerance=1e-5):
    for batch in (X[:1], X[:3], X):
        expected = np.asarray(transform(batch))
        assert_allclose(graph(batch), expected, atol=tolerance * np.abs(expected).max())


@pytest.mark.parametrize("kind", [*LEARNERS, ml.RFM, compat.LFDA])
def test_every_linear_learner(kind, path):
    model = (build(kind) if kind in LEARNERS else kind()).fit(X, Y)
    assert_agree(exported(model, path), model.transform, X)
    (output,) = onnxruntime.InferenceSession(path).get_outputs()
    assert output.shape == ["batch", len(model.components_)]


@given(seeds, st.booleans(), st.sampled_from([0, 1e3, 1.7e9]), st.sampled_from([1e-6, 1, 1e6]))
def test_float64_keeps_the_differences_at_any_offset(path, seed, center, offset, unit):
    rows = unit * (X + np.random.default_rng(seed).normal(size=X.shape) + [offset, 0, 0, 0])
    model = LFDA(center=center).fit(rows, Y)
    found, expected = exported(model, path, dtype="float64")(rows), model.transform(rows)
    assert np.abs(found - expected).max() < 1e-5 * np.ptp(expected)


@pytest.mark.parametrize(
    "first",
    [
        None,
        preprocessing.StandardScaler(),
        preprocessing.RobustScaler(),
        preprocessing.MinMaxScaler(),
        SimpleImputer(),
        PCA(svd_solver="full"),
        ColumnTransformer([("b", preprocessing.StandardScaler(), [1])], remainder="passthrough"),
    ],
)
@pytest.mark.parametrize("deviation", [1e2, 1e7])
def test_timestamps_are_exact_by_default(path, first, deviation):
    rows = X * [deviation, 1, 1, 1] + [1.7e9, 0, 0, 0]
    model = make_pipeline(clone(first) if first else None, LFDA(center=True)).fit(rows, Y)
    assert_agree(exported(model, path), model.transform, rows, 1e-6)
    assert input_type(path) == "tensor(double)"


def test_a_small_difference_of_two_large_columns_is_exact_by_default(path):
    start = 3e6 + 1e6 * X[:, 1]
    rows = np.c_[start, start + X[:, 0]]
    model = ml.Covariance().fit(rows)
    assert_agree(exported(model, path), model.transform, rows)


@pytest.mark.parametrize("first", [None, preprocessing.StandardScaler(), SimpleImputer(), PCA(9)])
def test_ordinary_columns_in_mixed_units_stay_in_float32(path, first):
    rows, labels = load_breast_cancer(return_X_y=True)
    export_onnx(make_pipeline(first, LFDA()).fit(rows, labels), path)
    assert input_type(path) == "tensor(float)"


@pytest.mark.filterwarnings("ignore:Skipping features")
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("gap", [np.nan, -9])
@pytest.mark.parametrize("keeps", [False, True])
def test_imputers_with_indicators_and_empty_columns(path, dtype, gap, keeps):
    rows = np.c_[np.where(X > 2.5, gap, X), np.full(24, gap)]
    imputer = SimpleImputer(missing_values=gap, add_indicator=True, keep_empty_features=keeps)
    assert_agree(exported(imputer.fit(rows), path, dtype=dtype), imputer.transform, rows[::-1])


@pytest.mark.parametrize("norm", ["l1", "l2", "max"])
def test_normalizers_take_negative_and_empty_rows(path, norm):
    model, rows = preprocessing.Normalizer(norm).fit(X), np.vstack([X - 1, np.zeros(4)])
    assert_agree(exported(model, path), model.transform, rows)


@pytest.mark.parametrize(
    "step",
    [
        preprocessing.PowerTransformer("box-cox"),
        preprocessing.PolynomialFeatures(include_bias=False),
        preprocessing.KBinsDiscretizer(3, encode="ordinal", strategy="uniform"),
        SelectKBest(k=2),
        preprocessing.Binarizer(threshold=4),
    ],
)
def test_the_probe_suits_steps_that_take_only_some_values(path, step):
    model = make_pipeline(step, LFDA()).fit(X + 3, Y)
    assert_agree(exported(model, path), model.transform, X + 3, 1e-3)


@pytest.mark.parametrize("kind", ["StandardScaler", "RobustScaler", "MinMaxScaler", "MaxAbsScaler"])
def test_scalers_agree_under_any_options_beyond_the_fitted_range(path, kind):
    scaler, rows = getattr(preprocessing, kind)(), np.c_[X, np.full(len(X), 7)]
    flags = [name for name, value in scaler.get_params().items() if isinstance(value, bool)]
    if kind == "MinMaxScaler":
        scaler.set_params(feature_range=(2, 5))
    for values in product([False, True], repeat=len(flags)):
        scaler.set_params(**dict(zip(flags, values, strict=True)) | {"copy": True}).fit(rows)
        assert_agree(exported(scaler, path), scaler.transform, 3 * rows - 1)


PIPELINES = {
    "scaled": make_pipeline(preprocessing.RobustScaler(), PCA(3), LFDA()),
    "after": make_pipeline(LFDA(), "passthrough", preprocessing.Normalizer(), KMeans(2, n_init=1)),
    "nested": make_pipeline(make_pipeline(preprocessing.StandardScaler(), LFDA()), LFDA()),
    "union": FeatureUnion(
        [("a", LFDA()), ("b", PCA(2)), ("c", "drop"), ("d", "passthrough")],
        transformer_weights={"a": 3},
    ),
    "columns": ColumnTransformer(
        [
            ("names", make_pipeline(preprocessing.MinMaxScaler(), LFDA()), ["c", "a"]),
            ("range", PCA(1), slice("a", "b")),
            ("mask", preprocessing.StandardScaler(), [False, True, True, False]),
            ("none", PCA(), []),
        ],
        remainder="passthrough",
    ),
    "search": GridSearchCV(LFDA(), {"n_components": [2]}, scoring=lambda *_: 0, cv=2),
}


@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", PIPELINES)
def test_pipelines(name, dtype, path):
    model = FrozenEstimator(PIPELINES[name].fit(FRAME, Y))
    assert_agree(exported(model, path, dtype=dtype, example=FRAME), model.transform, FRAME)
    metadata = onnxruntime.InferenceSession(path).get_modelmeta().custom_metadata_map
    assert json.loads(metadata["feature_names"]) == list("abcd")


def test_numbered_categories_are_encoded_in_the_graph(path):
    frame = FRAME.assign(b=np.arange(24) % 2 * 5)
    encoder = ColumnTransformer(
        [("b", preprocessing.OneHotEncoder(), ["b"])], remainder="passthrough"
    )
    model = make_pipeline(encoder, LFDA()).fit(frame, Y)
    assert_agree(exported(model, path), model.transform, frame)


@pytest.mark.parametrize(("side", "shift"), [("both", 0), ("both", 0.5), ("query", 0)])
def test_both_sides_of_an_adapter(side, shift, path):
    pairs = np.column_stack([np.arange(24)] * 2)
    model = ml.RetrievalAdapter(side=side, alpha=0.1, shift=shift)
    model.fit(X[:, ::-1], X, pairs)
    rows = np.vstack([X, X + 0.1, np.zeros(4)])
    assert np.abs(model.transform_queries(rows) - model.transform_documents(rows)).max() > 0.01
    assert_agree(exported(model, path, example=rows), model.transform_queries, rows)
    documents = exported(model, path, domain="documents")
    assert_agree(documents, model.transform_documents, rows)
    assert_allclose(documents(X), model.transform_documents(X, range(24)), atol=1e-5)


def test_a_table_network_between_other_steps(path):
    network = ml.Siamese(loss="chi2", **TINY)
    model = make_pipeline(preprocessing.MaxAbsScaler(), network, PCA(2)).fit(X, Y)
    assert_agree(exported(model, path), model.transform, X, 1e-4)


def test_the_image_tower_of_two_resizes_and_flips_as_transform_does(path):
    grey = make_images()[0][:24]
    images = np.stack([grey, 255 - grey, grey // 2], axis=-1)[:, :, :13]
    model = ml.CrossDomainSiamese(image_size=(9, 8), augment=Augmentation(flip=True), **TINY)
    model.fit(grey, images)
    graph = exported(model, path, domain="b")
    assert_agree(graph, partial(model.transform, domain="b"), images, 1e-4)
    assert b"_cnn.py" not in path.read_bytes()


def test_a_sequence_network_takes_tokens_of_any_length(path):
    model = ml.Siamese("sequence", **TINY).fit(TEXTS, Y)
    graph = exported(model, path)
    for texts in (["p"], ["ключ 3", "", "pin?", "card " * 5]):
        padded = [[*text, *[""] * (max(map(len, texts)) - len(text))] for text in texts]
        assert_allclose(graph(padded), model.transform(texts), atol=1e-5)


def test_a_pretrained_text_model_takes_padded_token_ids(path, tmp_path):
    folder = checkpoint(tmp_path, "bert", TEXT | {"initializer_range": 0.5})
    model = ml.Siamese(ml.Pretrained(folder), **TINY).fit(SENTENCES, LABELS)
    batch = AutoTokenizer.from_pretrained(folder)(SENTENCES, padding=True, return_tensors="np")
    tokens = np.where(batch["attention_mask"], batch["input_ids"], -1)
    assert_allclose(exported(model, path)(tokens), model.transform(SENTENCES), atol=1e-4)


class Doubled(LFDA):
    def transform(self, X):
        return 2 * super().transform(X)


def test_a_table_model_is_refused_but_its_learner_takes_encoded_rows(path):
    model = ml.MetricClassifier(n_steps=1, n_folds=2).fit(FRAME, Y)
    with pytest.raises(TypeError, match=r"model\.learner_"):
        export_onnx(model, path)
    found = exported(model.learner_, path)(model.encoder_.transform(FRAME))
    assert_allclose(found, model.transform(FRAME), atol=1e-4)


@pytest.mark.parametrize(
    ("make", "options", "error", "message"),
    [
        (LFDA, {}, NotFittedError, "not fitted"),
        (lambda: Doubled().fit(X, Y), {}, TypeError, "transform of its own"),
        (lambda: LFDA().fit(X + 1e6, Y), {"dtype": "float32"}, ValueError, "Try dtype='float64'"),
        (
            lambda: TfidfTransformer(sublinear_tf=True).fit(X + 2),
            {},
            ValueError,
            "differs",
        ),
        (lambda: Nystroem(n_components=4).fit(X), {}, TypeError, "no converter for Nystroem"),
        (lambda: ml.TableEncoder().fit(FRAME), {}, TypeError, "encoded rows"),
        (lambda: ml.FaceEncoder("models"), {}, TypeError, "dlib"),
        (lambda: ml.Pretrained("model"), {}, TypeError, "within a Siamese"),
        (lambda: LFDA().fit(X, Y), {"example": X[0]}, ValueError, "batch of numeric"),
        (lambda: LFDA().fit(X, Y), {"example": X[:, :2]}, ValueError, "features"),
        (lambda: LFDA().fit(X, Y), {"domain": "b"}, ValueError, "domain"),
        (lambda: LFDA().fit(X, Y), {"dtype": "int8"}, ValueError, "dtype"),
        (lambda: ml.Siamese(**TINY).fit(TEXTS, Y), {}, TypeError, "splits its strings"),
        (lambda: PLSRegression().fit(X, Y), {}, TypeError, "only the predictions"),
        (lambda: TfidfVectorizer().fit(TEXTS), {}, TypeError, "rows of numbers"),
        (lambda: preprocessing.FunctionTransformer(np.sin).fit(X), {}, TypeError, "FunctionTrans"),
        (lambda: make_pipeline(LFDA(), KNeighborsClassifier()).fit(X, Y), {}, TypeError, r":-1\]"),
    ],
)
def test_a_refusal_names_its_cause_and_keeps_the_old_file(path, make, options, error, message):
    path.write_bytes(b"old")
    with pytest.raises(error, match=message):
        export_onnx(make(), path, **options)
    assert path.read_bytes() == b"old"


def test_a_module_whose_graph_differs_is_refused(path):
    class Fickle(torch.nn.Linear):
        def forward(self, rows):
            return super().forward(rows.flip(1) if torch.compiler.is_exporting() else rows)

    model = ml.Siamese(Fickle(4, 4), **TINY).fit(X, Y).set_params(device="meta")
    with pytest.raises(ValueError, match="differs from the model"):
        export_onnx(model, path, dtype="float32")


def test_signals_in_their_own_units(path):
    signals = np.random.default_rng(0).normal(size=(6, 40, 2)) * [1, 100] + [0, 50]
    model = ml.Siamese(**TINY).fit(signals, [0, 1] * 3)
    assert_agree(exported(model, path), model.transform, signals)
