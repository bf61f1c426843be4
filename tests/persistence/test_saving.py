import hashlib
import json
import os
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings, strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.pipeline import make_pipeline, make_union
from sklearn.preprocessing import FunctionTransformer

from metriclearn import ITML, LMNN, MMC, Gallery, PairClassifier, Siamese, load, save
from metriclearn.persistence import _container
from tests.saved_models import INDICES, MODELS, SAME, SINCE_FORMAT_2, TINY, X, Y, answers
from tests.support import run_python

FIXTURES = Path(__file__).parents[1] / "fixtures" / "version_1"


def test_every_model_answers_identically_in_a_new_process_without_pickle(tmp_path):
    prints = {}
    for name, (make, _) in MODELS.items():
        save(model := make(), tmp_path / name)
        if hasattr(model, "transform"):
            prints[name] = Gallery(model).fingerprint
        np.save(tmp_path / f"{name}.npy", answers(name, model))
    program = f"""
        import os, sys
        import numpy as np
        from metriclearn import Gallery, deep, load
        from tests.saved_models import MODELS, answers

        os.chdir({str(tmp_path)!r})
        events = []
        sys.addaudithook(lambda event, _: events.append(event))
        models = {{name: load(name) for name in MODELS}}
        assert "pickle.find_class" not in events
        assert [Gallery(models[n]).fingerprint for n in {list(prints)}] == {list(prints.values())}
        print([n for n, m in models.items() if (answers(n, m) != np.load(n + ".npy")).any()])
    """
    assert run_python(program, cwd=Path(__file__).parents[2]).strip() == "[]"


@pytest.mark.parametrize("name", [name for name in MODELS if name not in SINCE_FORMAT_2])
def test_version_1_files_still_open(name):
    expected = np.load(FIXTURES / "answers.npz")[name]
    assert_allclose(answers(name, load(FIXTURES / f"{name}.mlearn")), expected, atol=1e-4)


@pytest.mark.parametrize(
    "model",
    [
        LMNN(warm_start=True),
        MMC(warm_start=True, random_state=np.random.default_rng(0)),
        ITML(prior=np.eye(4), bounds=(1, 9)),
        Siamese(warm_start=True, loss="logistic", **TINY),
    ],
)
def test_a_loaded_model_trains_on_as_the_original_does(tmp_path, model):
    save(model, tmp_path / "model")
    assert (
        repr(load(tmp_path / "model")).split("random_state")[0]
        == repr(model).split("random_state")[0]
    )
    save(model.fit(X, Y), tmp_path / "model")
    both = [load(tmp_path / "model"), model]
    assert_array_equal(*(getattr(m, "partial_fit", m.fit)(X[3:], Y[3:]).transform(X) for m in both))


def test_a_users_module_is_supplied_at_load_time(tmp_path):
    model = PairClassifier(Siamese(torch.nn.Linear(4, 3), **TINY)).fit(X[INDICES], SAME)
    save(model, tmp_path / "model")
    for network in (None, torch.nn.Linear(4, 9)):
        with pytest.raises(ValueError, match="network="):
            load(tmp_path / "model", network=network)
    fresh = torch.nn.Linear(4, 3)
    weight = fresh.weight.clone()
    loaded = load(tmp_path / "model", network=fresh)
    assert_array_equal(loaded.decision_function(X[INDICES]), model.decision_function(X[INDICES]))
    assert torch.equal(fresh.weight, weight)


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("mutations") / "model"


@settings(max_examples=300)
@given(st.data())
def test_a_mutated_file_is_a_clean_error_or_the_same_model(scratch, data):
    original = (FIXTURES / "gallery.mlearn").read_bytes()
    start = data.draw(st.integers(0, 60) | st.integers(0, len(original)))
    end = start + data.draw(st.sampled_from([0, 1, 2, 8, 10**6]))
    scratch.write_bytes(
        mutated := original[:start] + data.draw(st.binary(max_size=8)) + original[end:]
    )
    if mutated == original:
        assert len(load(scratch)) == 3
    else:
        with pytest.raises(ValueError, match=r"cut short|corrupted|not a metriclearn file"):
            load(scratch)


def forged(manifest, version=1, payload=b""):
    text = json.dumps(manifest).encode()
    content = _container._header(version, len(text), 68 + len(text) + len(payload)) + text + payload
    return content + hashlib.sha256(content).digest()


def model_of(name):
    return {"arrays": [], "root": {"model": {"class": name, "parameters": {}, "state": {}}}}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "cut short"),
        (forged(model_of("LMNN"))[:-1], "cut short"),
        (forged(model_of("LMNN")), "lacks the field"),
        (forged(model_of("LMNN")).replace(b"LMNN", b"ITML"), "checksum"),
        (pickle.dumps(LMNN()), "not a metriclearn file"),
        (forged(model_of("LMNN"), version=_container.VERSION + 1), "Upgrade metriclearn"),
        (forged(model_of("os.system")), "does not know"),
        (forged(model_of("Gallery")), "no valid model"),
        (
            forged(
                {"arrays": [{"dtype": "float64", "shape": [10**7] * 2, "order": "C"}], "root": 0}
            ),
            "declares",
        ),
        (
            forged({"arrays": [{"dtype": "object", "shape": [1]}], "root": 0}, 1, bytes(8)),
            "invalid",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_fault_is_named(tmp_path, content, message):
    (tmp_path / "model").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        load(tmp_path / "model")


def test_a_network_larger_than_its_weights_is_refused_before_it_is_built(tmp_path):
    save(load(FIXTURES / "cnn.mlearn"), tmp_path / "model")
    _, root, arrays = _container.read_container(tmp_path / "model")
    root["model"]["state"]["_towers"][0]["dict"]["config"]["dict"]["width"] = 10**6
    _container.write_container(tmp_path / "model", root, arrays)
    with pytest.raises(ValueError, match="do not fit"):
        load(tmp_path / "model")


def test_what_cannot_be_saved_is_named_and_leaves_the_earlier_file(tmp_path):
    save(LMNN(7), tmp_path / "model")
    subclass = type("Mine", (LMNN,), {})
    for model, message in (
        (make_pipeline(FunctionTransformer(lambda X: X), LMNN()), "FunctionTransformer.*lambda"),
        (make_union(subclass()), "Mine.*subclass"),
        ({"model": LMNN()}, "Pass an estimator"),
    ):
        with pytest.raises(TypeError, match=message):
            save(model, tmp_path / "model")
    assert load(tmp_path / "model").n_neighbors == 7
    assert os.listdir(tmp_path) == ["model"]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_save_killed_at_any_line_leaves_a_whole_file(tmp_path):
    program = """
        import itertools, os, signal, sys
        from metriclearn import Gallery, load, save

        def die_after(lines):
            def trace(frame, event, argument):
                if frame.f_code.co_name in ("write_container", "replacing"):
                    if next(lines, None) is None:
                        os.kill(os.getpid(), signal.SIGKILL)
                    return trace
            sys.settrace(trace)

        old, new = (Gallery(None).enroll([[0.0] * 999] * size, "a") for size in (1, 9))
        save(old, "model")
        for n_lines in itertools.count():
            if os.fork() == 0:
                die_after(iter(range(n_lines)))
                os._exit(save(new, "model") or 0)
            status = os.wait()[1]
            print(len(load("model")), end="")
            if status == 0:
                break
    """
    sizes = run_python(program, cwd=tmp_path)
    assert sizes.startswith("1" * 20)
    assert set(sizes.lstrip("1")) == {"9"}
