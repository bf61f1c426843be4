"""Small models of every kind that can be saved, and the questions that they must answer."""

import numpy as np
import pandas as pd
from sklearn import decomposition, preprocessing
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import make_pipeline

import metriclearn as ml
from tests.support import LEARNERS, build

# Formulas, because a release of NumPy may change what a seed gives.
Y = np.arange(24) % 3
X = np.sin(np.arange(96).reshape(24, 4) ** 2) + Y[:, None] * [2, 0, -1, 0]
FRAME = pd.DataFrame(X, columns=list("abcd"))
IMAGES = np.sin(np.arange(24 * 64).reshape(24, 8, 8) ** 2) + np.eye(8)[Y][:, None]
TEXTS = [f"{['card', 'pin', 'ключ'][label]} {row}" for row, label in enumerate(Y)]
RECORDS = FRAME.round(2).assign(text=TEXTS)
FORMULAE = [f"x {'+-*'[label]} f({row % 5}, y, z)" for row, label in enumerate(Y)]
INDICES = np.column_stack(np.triu_indices(24, 1))
SAME = np.equal(*Y[INDICES.T])
TINY = {"width": 4, "n_components": 4, "max_epochs": 2, "random_state": 0}


def scaled(output):
    pipeline = make_pipeline(
        preprocessing.RobustScaler(),
        preprocessing.QuantileTransformer(n_quantiles=9),
        preprocessing.MinMaxScaler(),
        preprocessing.MaxAbsScaler(),
        preprocessing.StandardScaler(),
        preprocessing.Normalizer(),
        decomposition.PCA(4, whiten=True),
        decomposition.TruncatedSVD(3, random_state=np.random.RandomState(0)),
        ml.LMNN(),
    )
    return pipeline.set_output(transform=output).fit(FRAME, Y)


def frozen_head():
    network = FrozenEstimator(ml.Siamese(loss="chi2", **TINY).fit(X, Y))
    return ml.PairClassifier(network).fit(X[INDICES], SAME)


# The name, how to make the model, and the samples to ask about.
MODELS = {
    **{kind.__name__: (lambda kind=kind: build(kind).fit(X, Y), X) for kind in LEARNERS},
    "LMNNCV": (lambda: ml.LMNNCV(2, alphas=[1, 10], max_passes=1).fit(FRAME, Y), FRAME),
    "MMCCV": (lambda: ml.MMCCV(n_neighbors=[None, 3], alphas=2, random_state=0).fit(X, Y), X),
    "KernelLMNN": (lambda: ml.KernelLMNN(n_steps=2).fit(FRAME, Y), FRAME),
    "clusters": (lambda: ml.ConstrainedKMeans(3).fit(X, INDICES[:9], SAME[:9]), X),
    "RFM": (lambda: ml.RFM(n_steps=2).fit(X, Y), X),
    "table": (lambda: ml.MetricClassifier(n_steps=2).fit(FRAME, Y), FRAME),
    "table_vote": (lambda: ml.MetricRegressor(ml.RCA(), rule="knn", n_steps=2).fit(X, Y), X),
    "classifier": (lambda: ml.LMNNClassifier(rule="energy").fit(X, np.array(list("xyz"))[Y]), X),
    "pipeline": (lambda: scaled("pandas"), FRAME),
    "pairs": (lambda: ml.PairClassifier(ml.MMC()).fit(X[INDICES], 2 * SAME - 1), X[INDICES[:9]]),
    "gallery": (
        lambda: ml.Gallery(scaled("default"), threshold=2.0).enroll(FRAME[:3], ["a", 1, 2.5]),
        FRAME,
    ),
    "prototypes": (
        lambda: ml.PrototypeClassifier(ml.RCA()).fit(X[Y > 0], Y[Y > 0]).partial_fit(X[:1], [0]),
        X,
    ),
    "matcher": (lambda: ml.RecordMatcher().fit(RECORDS, RECORDS[::-1], [(0, 23)]), RECORDS),
    "head": (frozen_head, X[INDICES[:9]]),
    "cnn": (lambda: ml.Siamese(**TINY).fit(IMAGES, Y), IMAGES),
    "flat": (lambda: ml.Siamese("linear", **TINY).fit(IMAGES, Y), IMAGES),
    "text": (lambda: ml.Siamese(**TINY).fit(TEXTS, Y), TEXTS),
    "sequence": (lambda: ml.Siamese("sequence", **TINY).fit(TEXTS, Y), TEXTS),
    "tree": (lambda: ml.Siamese("tree", **TINY).fit(FORMULAE, Y, auxiliary={"a": Y}), FORMULAE),
    "towers": (lambda: ml.CrossDomainSiamese(shared=True, **TINY).fit(X, X * 2, Y), X),
}
SINCE_FORMAT_2 = [
    "KernelLMNN",
    "clusters",
    "matcher",
    "prototypes",
    "LMNNCV",
    "MMCCV",
    "RFM",
    "table",
    "table_vote",
    "tree",
]


def answers(name, model):
    samples = MODELS[name][1]
    if isinstance(model, ml.Gallery):
        return np.c_[
            model.search(samples)[1], [str(found) == "a" for found in model.identify(samples)]
        ]
    if isinstance(model, ml.RecordMatcher):
        return np.r_[model.match(samples), model.matches_]
    if isinstance(model, ml.PairClassifier):
        return np.c_[model.predict_proba(samples), model.predict(samples)]
    if isinstance(model, ml.LMNNClassifier | ml.MetricClassifier | ml.PrototypeClassifier):
        return np.c_[model.predict_proba(samples), model.predict(samples) == "x"]
    return np.c_[model.transform(samples), getattr(model, "_embed_other", model.transform)(samples)]
