import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from metriclearn import LMNN, MMC, NCA, RCA, PairClassifier, Siamese, plot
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


def test_the_released_name_of_the_images_still_works():
    display = plot.MatchesDisplay(pictures=[[np.eye(2)]], captions=[["query"]])
    assert display.pictures is display.images
    display.pictures = [[np.eye(3)]]
    assert display.plot().ax_.images[0].get_array().shape == (3, 3)
