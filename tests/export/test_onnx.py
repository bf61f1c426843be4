"""Exported graphs, run by onnxruntime, against the models' own outputs."""

import json
from functools import partial
from itertools import product

import numpy as np
import onnx
import onnxruntime
import pytest
from hypothesis import given, strategies as st
from numpy.testing import assert_allclose
from sklearn import preprocessing
from sklearn.cluster import KMeans
from sklearn.compose import ColumnTransformer
from sklearn.cross_decomposition import PLSRegression
from sklearn.decomposition import PCA
from sklearn.exceptions import NotFittedError
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.frozen import FrozenEstimator
from sklearn.impute import SimpleImputer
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
    ],
)
def test_float32_warns_of_timestamps_and_loses_no_more_than_their_rounding(path, first):
    rows = (X * [1e4, 1, 1, 1] + [1.7e9, 0, 0, 0]).astype(np.float32).astype(float)
    model = make_pipeline(first, LFDA(center=True)).fit(rows, Y)
    with pytest.warns(UserWarning, match="Column 0 .* multiples of 128"):
        assert_agree(exported(model, path), model.transform, rows)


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


@pytest.mark.parametrize("side", ["both", "query"])
def test_both_sides_of_an_adapter(side, path):
    pairs = np.column_stack([np.arange(24)] * 2)
    model = ml.RetrievalAdapter(side=side, alpha=0.1, shift=0)
    model.fit(X[:, ::-1], X, pairs)
    rows = np.vstack([X, np.zeros(4)])
    assert np.abs(model.transform_queries(rows) - model.transform_documents(rows)).max() > 0.01
    assert_agree(exported(model, path, example=rows), model.transform_queries, rows)
    documents = exported(model, path, domain="documents", example=rows)
    assert_agree(documents, model.transform_documents, rows)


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


@pytest.mark.filterwarnings("ignore:Column 0")
@pytest.mark.parametrize(
    ("make", "options", "error", "message"),
    [
        (LFDA, {}, NotFittedError, "not fitted"),
        (lambda: Doubled().fit(X, Y), {}, TypeError, "transform of its own"),
        (
            lambda: LFDA().fit(X + 1e6, Y),
            {"example": X + 1e6},
            ValueError,
            "differs from the model",
        ),
        (lambda: ml.TableEncoder().fit(FRAME), {}, TypeError, "encoded rows"),
        (lambda: ml.FaceEncoder("models"), {}, TypeError, "dlib"),
        (lambda: ml.Pretrained("model"), {}, TypeError, "within a Siamese"),
        (lambda: LFDA().fit(X, Y), {"example": X[0]}, ValueError, "batch of numeric"),
        (lambda: LFDA().fit(X, Y), {"example": X[:, :2]}, ValueError, "features"),
        (lambda: LFDA().fit(X, Y), {"domain": "b"}, ValueError, "domain"),
        (lambda: LFDA().fit(X, Y), {"dtype": "int8"}, ValueError, "dtype"),
        (lambda: SimpleImputer().fit(X), {"dtype": "float64"}, TypeError, "float64.*Imputer"),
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


def test_signals_in_their_own_units(path):
    signals = np.random.default_rng(0).normal(size=(6, 40, 2)) * [1, 100] + [0, 50]
    model = ml.Siamese(**TINY).fit(signals, [0, 1] * 3)
    assert_agree(exported(model, path), model.transform, signals)
