"""Record what a release saves, for later code to honour.

With the release on PYTHONPATH, run ``python tests/released.py tests/fixtures/release_<version>``.
"""

import inspect
import json
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from sklearn.base import BaseEstimator
from sklearn.decomposition import PCA
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import metriclearn as ml


def noise(*shape):
    """A formula, because a release of NumPy may change what a seed gives."""
    return np.sin(np.arange(np.prod(shape), dtype=float) ** 2).reshape(shape)


Y = np.arange(60) % 5
X = (noise(60, 13) + 0.7 * noise(5, 13)[Y]) * np.geomspace(0.1, 30, 13) + np.arange(13)
FRAME = pd.DataFrame(X, columns=[f"column {number}" for number in range(13)])
IMAGES = (128 + 40 * noise(60, 20, 14, 3) + 80 * noise(5, 20, 14, 3)[Y]).astype(np.uint8)
WORDS = ["card", "pin", "ключ", "loan", "rate"]
TEXTS = [f"{WORDS[label]} {'is lost ' * (row % 3)}{row % 7}" for row, label in enumerate(Y)]
INDICES = np.column_stack(np.triu_indices(60, 1))[::3]
SAME = np.equal(*Y[INDICES.T])
SAMPLES = {"X": X, "frame": FRAME, "images": IMAGES, "grey": IMAGES[..., 0] / 255, "texts": TEXTS}
TABLE = FRAME.iloc[:, :3].mask(noise(60, 3) > 0.95)
TABLE = TABLE.assign(word=np.take(WORDS, Y), day=pd.date_range("2020-01-01", periods=60, freq="5D"))
SAMPLES |= {
    "pairs": X[INDICES[:20]],
    "table": TABLE,
    "signals": noise(60, 24, 3) + Y[:, None, None],
    "formulae": [f"x {'+-*/%'[label]} f({row % 7}, y)" for row, label in enumerate(Y)],
    "notes": TABLE.assign(
        note=[f"{text} {WORDS[row // 12]} again" for row, text in enumerate(TEXTS)],
        price=[f"{number:.2f} €".replace(".", ",") for number in X[:, 12]],
    ),
    "later": TABLE.assign(day=TABLE["day"] + pd.Timedelta(days=280)),
}


def user_module():
    return torch.nn.Sequential(
        torch.nn.Linear(13, 21), torch.nn.BatchNorm1d(21), torch.nn.Tanh(), torch.nn.Linear(21, 9)
    )


def write_pretrained(folder):
    """Tiny models with random weights, in the folders "bert" and "vit"."""
    import transformers

    sizes = {"num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 28}
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *sorted(set(" ".join(TEXTS).split()))]
    tokenizer = transformers.BertTokenizer({word: number for number, word in enumerate(words)})
    tokenizer.save_pretrained(folder / "bert")
    bert = transformers.BertConfig(
        vocab_size=len(words), hidden_size=18, max_position_embeddings=32, **sizes
    )
    vit = transformers.ViTConfig(image_size=16, patch_size=8, hidden_size=22, **sizes)
    for name, config in (("bert", bert), ("vit", vit)):
        transformers.AutoModel.from_config(config).save_pretrained(folder / name)
    settings = '{"image_processor_type": "ViTImageProcessor", "size": 16}'
    (folder / "vit" / "preprocessor_config.json").write_text(settings)


def linear_models():
    iterative = {"n_components": 6, "tol": 0.05, "max_iter": 3000, "n_jobs": 1, "random_state": 3}
    paired = {"n_pairs": 150, "n_neighbors": 4, **iterative}
    lmnn = {"margin": 2.0, "push_weight": 0.4, "alpha": 3.0, "n_passes": 2, **iterative}
    learners = [
        ml.LMNN(4, prior="diagonal", solver="lbfgs", warm_start=True, **lmnn),
        ml.LMNNClassifier(2, rule="energy", **lmnn),
        ml.MMC(alpha=0.5, squared=True, diagonal=True, prior="diagonal", **paired),
        ml.ITML(gamma=0.3, bounds=(2.0, 40.0), prior=np.diag(1 / X.var(axis=0)), **paired),
        ml.LSML(alpha=2.0, prior="diagonal", **paired),
        ml.SDML(balance=0.001, sparsity=0.02, prior="diagonal", **paired),
        ml.SCML(2, n_impostors=5, beta=0.003, n_basis=31, **iterative),
        ml.NCA(alpha=0.1, prior="diagonal", **iterative),
        ml.MLKR(alpha=0.2, init=np.diag(1 / X.std(axis=0))[:6], **iterative),
        ml.LFDA(5, embedding="orthonormalized", shrinkage=0.3, n_components=4),
        ml.RCA(shrinkage=0.4, prior="isotropic", n_components=7),
        ml.Covariance(n_components=8, n_jobs=1),
        ml.RFM(diagonal=False, n_components=5, center=True, random_state=3),
        ml.LMNNCV(n_components=6, random_state=3),
        ml.MMCCV(n_components=6, random_state=3),
        ml.KernelLMNN(n_components=6, random_state=3),
        ml.PrototypeClassifier(ml.RCA()),
    ]
    return {type(learner).__name__: (learner.fit(FRAME, Y), "frame") for learner in learners} | {
        "ConstrainedKMeans": (ml.ConstrainedKMeans(5).fit(X, INDICES[:40], SAME[:40]), "X"),
    }


def deep_models(folder):
    def siamese(network, samples, **options):
        model = ml.Siamese(network, **shared | options)
        return model.fit(SAMPLES[samples], Y), samples

    shared = {"n_components": 11, "width": 24, "max_epochs": 3, "batch_size": 20, "random_state": 5}
    augment = ml.deep.Augmentation(shift=0.1, rotation=3.0, flip=True, rotate90=False)
    towers = ml.CrossDomainSiamese("mlp", network_b="cnn", shared=False, **shared | {"width": 12})
    twins = ml.CrossDomainSiamese(aligned=True, **shared | {"width": 10})
    tree, auxiliary = ml.Siamese("tree", **shared), {"word": TABLE["word"], "size": X[:, 0]}
    return {
        "tree": (tree.fit(SAMPLES["formulae"], Y, auxiliary=auxiliary), "formulae"),
        "mlp": siamese("mlp", "frame", loss="triplet", margin=0.3, mining="hard", normalize=False),
        "cnn": siamese("cnn", "images", image_size=(16, 12), augment=augment, width=14),
        "flat": siamese("linear", "grey", loss="contrastive", early_stopping=True),
        "text": siamese("text", "texts", loss="multi_similarity", learning_rate=0.01, width=16),
        "sequence": siamese("sequence", "texts", loss="cosine", classification_weight=0.5),
        "signal": siamese("signal", "signals", loss="arcface"),
        "module": siamese(user_module(), "X", loss="logistic"),
        "bert": siamese(ml.Pretrained(folder / "bert", freeze=False), "texts"),
        "vit": siamese(ml.Pretrained(folder / "vit"), "images"),
        "towers": (towers.fit(FRAME, IMAGES, Y), "frame", "images"),
        "twins": (twins.fit(IMAGES, 255 - IMAGES), "images", "images"),
    }


def table_and_search_models():
    matches, notes = np.column_stack([np.arange(60), Y]), SAMPLES["notes"]
    adapter = ml.RetrievalAdapter(n_components=7, random_state=0).fit(X, noise(5, 13), matches)
    return {
        "TableEncoder": (ml.TableEncoder().fit(TABLE), "table"),
        "MetricClassifier": (
            ml.MetricClassifier(rule="knn", random_state=0).fit(TABLE, Y),
            "table",
        ),
        "MetricRegressor": (ml.MetricRegressor(random_state=0).fit(TABLE, X[:, 0]), "table"),
        "RetrievalAdapter": (adapter, "X"),
        "notes": (ml.MetricClassifier().fit(notes, Y, groups=np.arange(60) // 6), "notes"),
        "trend": (ml.MetricRegressor().fit(TABLE, X[:, 0] + np.arange(60)), "later"),
        "RecordMatcher": (ml.RecordMatcher().fit(notes, notes[::-1], [(0, 59), (7, 52)]), "notes"),
    }


def verification_models():
    pipeline = make_pipeline(StandardScaler(), PCA(9), ml.LMNN(n_components=5)).fit(X, Y)
    gallery = ml.Gallery(pipeline, n_jobs=1).enroll(X[:7], ["a", 1, 2.5, "ключ", 2**70, "a", 1])
    verifier = ml.PairClassifier(ml.MMC(n_components=7), threshold="f_beta", beta=2.0)
    head = ml.Siamese(loss="chi2", n_components=7, width=19, max_epochs=3, random_state=0).fit(X, Y)
    frozen = ml.PairClassifier(
        FrozenEstimator(head), threshold="false_accept", false_accept_rate=0.2
    )
    return {
        "Gallery": (gallery.calibrate(X[7:], -1 - Y[7:], 0.4), "X"),
        "PairClassifier": (verifier.fit(X[INDICES], 2 * SAME - 1), "pairs"),
        "chi2": (frozen.fit(X[INDICES], SAME), "pairs"),
        "unfitted": (ml.ITML(gamma=0.7, n_pairs=12),),
    }


def outputs_of(model, first=None, second=None):
    """What a model says about the named samples, as lists by the name of the method."""
    if first is None:
        return {}
    samples = SAMPLES[first][:8]
    methods = "transform", "predict", "predict_proba", "decision_function", "identify"
    methods += "predict_interval", "transform_queries", "transform_documents", "novelty", "match"
    found = {name: getattr(model, name)(samples) for name in methods if hasattr(model, name)}
    if isinstance(model, ml.Gallery):
        found["ids"], found["distances"] = model.search(samples, 7)
    if getattr(model, "auxiliary_kinds_", None):
        found["auxiliary"] = model.predict_auxiliary(samples)["size"]
    if second:
        found["second domain"] = model.transform(SAMPLES[second][:8], "b")
    if hasattr(model, "score_embeddings"):
        found["head"] = model.score_embeddings(found["transform"], found["transform"][:1])
    return {name: np.asarray(values).tolist() for name, values in found.items()}


def parameters_of(value):
    """A model's parameters as JSON values, down through the models that it holds."""
    if isinstance(value, BaseEstimator | ml.Gallery):
        names = inspect.signature(type(value)).parameters
        return {name: parameters_of(getattr(value, name)) for name in names}
    if isinstance(value, list | tuple | np.ndarray):
        return [parameters_of(item) for item in value]
    return value if isinstance(value, int | float | None) else str(value)


def write(folder):
    folder.mkdir(exist_ok=True)
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        write_pretrained(Path())
        models = linear_models() | deep_models(Path()) | verification_models()
        models |= table_and_search_models()
    for name, (model, *samples) in models.items():
        ml.save(model, folder / f"{name}.mlearn")
        record = {"parameters": parameters_of(model), "outputs": outputs_of(model, *samples)}
        (folder / f"{name}.json").write_text(json.dumps({"samples": samples, **record}) + "\n")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
