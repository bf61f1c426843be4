import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.cluster import KMeans
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler

from metriclearn import (
    LMNN,
    MLKR,
    MMC,
    NCA,
    RCA,
    LMNNClassifier,
    PairClassifier,
    Siamese,
    compat,
    plot,
)
from metriclearn.constraints import pairs_from_labels
from tests.support import blobs, make_images

X, Y = blobs()


@pytest.fixture(autouse=True)
def close_figures():
    yield
    pyplot.close("all")


@pytest.mark.parametrize("n_components", [1, None])
def test_the_embedding_is_drawn_before_and_after(n_components):
    display = plot.EmbeddingDisplay.from_estimator(RCA(n_components=n_components).fit(X, Y), X, Y)
    assert [axes.get_title() for axes in display.ax_] == ["Before learning", "After learning"]
    assert_array_equal(display.ax_[1].collections[0].get_offsets(), display.after)


def test_strings_have_no_before_and_a_network_has_a_loss_curve():
    texts, y = ["a b", "a c", "d e", "d f"], [0, 0, 1, 1]
    model = Siamese(max_epochs=3).fit(texts, y)
    assert plot.EmbeddingDisplay.from_estimator(model, texts, y).ax_.get_title() == "After learning"
    assert plot.ConvergenceDisplay.from_estimator(model).ax_.get_ylabel() == "loss"
    with pytest.raises(ValueError, match="not linear"):
        plot.MatrixDisplay.from_estimator(model)


def test_the_matrix_has_feature_names_through_a_pipeline():
    frame = pd.DataFrame(X).add_prefix("f")
    model = make_pipeline(StandardScaler(), RCA()).fit(frame, Y)
    heat, spectrum = plot.MatrixDisplay.from_estimator(model, frame).ax_
    A = model[-1].get_mahalanobis_matrix()
    assert [label.get_text() for label in heat.get_yticklabels()] == list(frame)
    assert_allclose(heat.images[0].get_array(), A)
    assert_allclose(spectrum.lines[0].get_ydata(), np.linalg.eigvalsh(A)[::-1])


def test_convergence_shows_each_pass_and_a_gap_only_where_there_is_one():
    model = LMNN().fit(X, Y)
    objective, gap = plot.ConvergenceDisplay.from_estimator(model).ax_
    assert objective.lines[2].get_ydata()[-1] == model.objective_
    assert gap.lines[-1].get_ydata()[0] == model.tol
    assert len(plot.ConvergenceDisplay.from_estimator(NCA().fit(X, Y)).figure_.axes) == 1


def test_verification_shows_the_threshold_on_the_callers_axes():
    pairs, same = pairs_from_labels(Y, 100, random_state=0)
    model, (_, axes) = PairClassifier(MMC()).fit(X[pairs], same), pyplot.subplots()
    plot.VerificationDisplay.from_estimator(model, X[pairs], same, ax=axes)
    assert axes.lines[0].get_xdata()[0] == model.threshold_
    assert f"{model.predict(X[pairs[~same]]).mean():.1%}" in axes.get_legend().texts[1].get_text()


def test_matches_are_the_nearest_images():
    images, y = make_images()
    rows = images.reshape(60, -1)
    options = {"k": 3, "labels": y[2:], "image_shape": (16, 16)}
    display = plot.MatchesDisplay.from_estimator(RCA().fit(rows, y), rows[:2], rows[2:], **options)
    assert [[axes.get_title()[0] for axes in row] for row in display.ax_] == [
        list("q000"),
        list("q111"),
    ]


def knn_pipeline():
    return make_pipeline(LMNN(), KNeighborsClassifier())


@pytest.mark.parametrize(
    "model",
    [
        knn_pipeline(),
        GridSearchCV(knn_pipeline(), {"kneighborsclassifier__n_neighbors": [3]}, cv=2),
        make_pipeline("passthrough", GridSearchCV(LMNNClassifier(), {}, cv=2)),
        make_pipeline(LMNN(), KMeans(3)),
    ],
)
def test_the_learner_is_found_before_a_predictor_and_inside_a_search(model):
    with pytest.raises(NotFittedError):
        plot.MatrixDisplay.from_estimator(model)
    lmnn = LMNN().fit(X, Y)
    model.fit(X, Y)
    assert_allclose(plot.MatrixDisplay.from_estimator(model).matrix, lmnn.get_mahalanobis_matrix())
    assert plot.ConvergenceDisplay.from_estimator(model).history[-1]["objective"] == lmnn.objective_
    assert_allclose(*(plot.EmbeddingDisplay.from_estimator(m, X, Y).after for m in (model, lmnn)))
    matches = plot.MatchesDisplay.from_estimator(model, X[:1], X[1:], k=1, image_shape=(2, 5))
    assert matches.captions[0][1] == f"{lmnn.pairwise_distances(X[:1], X[1:]).min():.3g}"


def test_the_learner_is_found_in_a_pair_classifier_and_in_an_adapter():
    pairs, same = pairs_from_labels(Y, 100, random_state=0)
    for model in (PairClassifier(MMC()), compat.MMC()):
        history = model.fit(X[pairs], same).learner_.history_
        assert plot.ConvergenceDisplay.from_estimator(model).history is history


def test_a_model_without_a_learner_is_named():
    with pytest.raises(ValueError, match="no metric learner"):
        plot.EmbeddingDisplay.from_estimator(KNeighborsClassifier().fit(X, Y), X, Y)
    with pytest.raises(ValueError, match="refit=False"):
        plot.MatrixDisplay.from_estimator(GridSearchCV(knn_pipeline(), {}, refit=False).fit(X, Y))


@pytest.mark.parametrize(("learner", "target"), [(MLKR(), X[:, 0].round()), (None, X[:, 0])])
def test_a_numeric_target_gets_a_colour_bar(learner, target):
    model = learner.fit(X, target) if learner else RCA().fit(X, Y)
    axes = plot.EmbeddingDisplay.from_estimator(model, X, target).ax_[1]
    assert_array_equal(axes.collections[0].colorbar.mappable.get_array(), target)
    assert plot.EmbeddingDisplay.from_estimator(model, X, Y, continuous=False).ax_[1].get_legend()


def test_class_names_stay_text_and_dummy_columns_have_a_before():
    frame, names = pd.DataFrame(X).add_prefix("f").assign(dummy=Y > 0), ["$1^^$", "_b", "c"]
    display = plot.EmbeddingDisplay.from_estimator(RCA().fit(frame, Y), frame, np.take(names, Y))
    display.figure_.draw_without_rendering()
    assert [text.get_text() for text in display.ax_[1].get_legend().texts] == names


@pytest.mark.parametrize(("n_features", "step"), [(73, 1), (160, 2)])
def test_many_features_are_named_without_overlap(n_features, step):
    rows = np.random.default_rng(0).normal(size=(150, n_features))
    frame = pd.DataFrame(rows).add_prefix("price in $ or $^^ of item ")
    display = plot.MatrixDisplay.from_estimator(RCA().fit(frame, Y))
    display.figure_.draw_without_rendering()
    labels = display.ax_[0].get_yticklabels()
    assert [label.get_text() for label in labels] == list(frame)[::step]
    assert labels[0].get_window_extent().y0 >= labels[1].get_window_extent().y1


def test_a_step_without_feature_names_leaves_the_matrix_unnamed():
    model = make_pipeline(FunctionTransformer(np.asarray), RCA())
    model.fit(pd.DataFrame(X).add_prefix("f"), Y)
    assert plot.MatrixDisplay.from_estimator(model).feature_names is None
