"""The ``python`` blocks of each page run in order, as one program. ``py`` blocks need a model."""

import re
from contextlib import suppress

import pytest

import metriclearn as ml
from tests.support import ROOT, program_of

MODEL = "sentence-transformers/all-MiniLM-L6-v2"


PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PROGRAMS = {page.name: program for page in PAGES if (program := program_of(page))}


@pytest.mark.parametrize("page", PROGRAMS)
def test_the_examples_run(page, tmp_path, monkeypatch):
    program = PROGRAMS[page]
    if re.search("Siamese|deep", program):
        pytest.importorskip("torch")
    monkeypatch.chdir(tmp_path)
    exec(compile(program, page, "exec"), {"__name__": "example"})


def require_model(name):
    """Use the hub's cache, or else download the model, or else skip the test."""
    pytest.importorskip("sentence_transformers")
    for is_offline in (True, False):
        with pytest.MonkeyPatch.context() as patch, suppress(OSError):
            patch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", is_offline)
            return ml.Pretrained(name).fit()
    pytest.skip(f"{name} is not cached, and cannot be downloaded")


@pytest.mark.filterwarnings("ignore:Learning gave no clear gain")
def test_the_search_example_runs_on_its_model(tmp_path, monkeypatch):
    require_model(MODEL)
    topics = ["a lost card", "a new PIN", "late transfers", "loan rates", "our opening hours"]
    articles = [f"All about {topic}" for topic in topics]
    questions = [f"{start} {topic}?" for start in ("What of", "Who knows of") for topic in topics]
    pairs = [(row, row % 5) for row in range(10)]
    names = {"questions": questions, "articles": articles, "pairs": pairs}
    monkeypatch.chdir(tmp_path)
    exec(program_of(ROOT / "docs" / "search.md", "py"), names)
    assert names["rows"][0, 0] == ml.load("help.mlearn").search(["I forgot my PIN"])[0][0, 0] == 1
    assert names["index"].ntotal == 6


def test_the_demo_shows_that_learning_helps(capsys, monkeypatch):
    from metriclearn.__main__ import main

    monkeypatch.setattr("sys.argv", ["metriclearn"])
    main()
    wine = capsys.readouterr().out.split("digits")[0]
    euclidean, *learned = map(float, re.findall(r"^  [A-Z].*?([\d.]+)%", wine, re.M))
    assert len(learned) == 3
    assert min(learned) > euclidean + 15
