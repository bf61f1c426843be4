"""The ``python`` blocks of each page run in order, as one program."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PROGRAMS = {
    page.name: blocks
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if (blocks := re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.M | re.S))
}


@pytest.mark.parametrize("page", PROGRAMS)
def test_the_examples_run(page, tmp_path, monkeypatch):
    program = "\n".join(PROGRAMS[page])
    if re.search("Siamese|deep", program):
        pytest.importorskip("torch")
    monkeypatch.chdir(tmp_path)
    exec(compile(program, page, "exec"), {"__name__": "example"})


def test_the_demo_shows_that_learning_helps(capsys, monkeypatch):
    from metriclearn.__main__ import main

    monkeypatch.setattr("sys.argv", ["metriclearn"])
    main()
    wine = capsys.readouterr().out.split("digits")[0]
    euclidean, *learned = map(float, re.findall(r"^  [A-Z].*?([\d.]+)%", wine, re.M))
    assert len(learned) == 3
    assert min(learned) > euclidean + 15
