"""Siamese on several processes, and resumed from a checkpoint."""

import shutil
import signal
import textwrap
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_array_equal
from PIL import Image
from scipy import sparse

from metriclearn import Siamese
from metriclearn.deep import Augmentation
from metriclearn.deep._training.checkpoints import digest_of
from metriclearn.deep._training.optimisation import Optimisation
from metriclearn.deep._training.trainer import Trainer
from tests.support import blobs, make_images, run_process

ROOT = Path(__file__).parents[2]
OPTIONS = {
    "width": 16,
    "max_epochs": 6,
    "batch_size": 16,
    "remine_every": 5,
    "early_stopping": True,
}


def first_gradient():
    """Of a loss that mines across the batch, for a network with no randomness of its own."""
    module, gradients, step = torch.nn.Linear(10, 6), [], Optimisation.step
    module.load_state_dict({"weight": torch.arange(60.0).view(6, 10).sin(), "bias": torch.ones(6)})

    def watched(self):
        gradients.append(torch.cat([weight.grad.flatten() for weight in self.weights]))
        step(self)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Optimisation, "step", watched)
        options = {"loss": "triplet", "classification_weight": 0.5, "batch_size": 25}
        (X, y), model = blobs(), Siamese(module, max_epochs=1, random_state=0, **options)
        model.fit(X, y, auxiliary={"a": X[:, 2]})
    return torch.cat(gradients[:2])  # an auxiliary head starts at zero


def with_prelude(program):
    # Rounding depends on the threads, and starting a Dask cluster changes the environment's count.
    threads = f"torch.set_num_threads({torch.get_num_threads()})\n"
    return "from tests.deep.test_long_runs import *\n" + threads + textwrap.dedent(program)


def test_two_ranks_give_the_gradient_of_one_process_and_one_set_of_weights(tmp_path):
    program = """
        gradient = first_gradient()
        model = Siamese(verbose=True, checkpoint="state", **OPTIONS).fit(*make_images())
        rank = torch.distributed.get_rank()
        torch.save((gradient, model.network_.state_dict()), f"rank{rank}")
        torch.distributed.destroy_process_group()
    """
    (script := tmp_path / "program.py").write_text(with_prelude(program))
    options = ["--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    options += ["--local-addr=127.0.0.1", "--start-method=fork", "--run-path", str(script)]
    done = run_process(f"from torch.distributed.run import main; main({options})", tmp_path)
    assert done.returncode == 0, done.stderr
    first, second = (torch.load(tmp_path / f"rank{rank}") for rank in (0, 1))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    torch.testing.assert_close(first[0], first_gradient())
    assert done.stderr.count("0/100 [00:00<?, ?it/s]") == 1


def test_a_killed_run_resumes_to_the_weights_of_an_uninterrupted_one(tmp_path, monkeypatch):
    program = """
        steps, step = iter(range(14)), Optimisation.step

        def dying(*arguments):
            if next(steps, None) is None:
                signal.raise_signal(signal.SIGKILL)
            step(*arguments)

        Optimisation.step = dying
        model = Siamese(checkpoint="state", checkpoint_every=11, random_state=0, **OPTIONS)
        model.fit(*make_images())
    """
    assert run_process(with_prelude(program), tmp_path).returncode == -signal.SIGKILL
    (X, y), steps, step = make_images(), [], Optimisation.step
    whole = Siamese(random_state=0, **OPTIONS).fit(X, y)
    monkeypatch.setattr(Optimisation, "step", lambda *arguments: steps.append(step(*arguments)))
    resumed = Siamese(checkpoint=tmp_path / "state", random_state=0, **OPTIONS).fit(X, y)
    assert len(steps) == whole.n_steps_ - 11
    assert_array_equal(resumed.transform(X), whole.transform(X))
    assert [entry["loss"] for entry in resumed.history_] == [e["loss"] for e in whole.history_]


def test_a_checkpoint_of_another_fit_is_refused_and_kept(tmp_path):
    (X, y), path = blobs(), tmp_path / "state"
    model = Siamese(max_epochs=2, checkpoint=path)
    expected, content = model.fit_transform(X, y), path.read_bytes()
    assert_array_equal(model.fit_transform(X, y), expected)
    for other, data in (
        (model, blobs(1)),
        (model, (X, np.roll(y, 1) % 2)),
        (Siamese(checkpoint=path), (X, y)),
    ):
        with pytest.raises(ValueError, match="other data or parameters"):
            other.fit(*data)
    assert path.read_bytes() == content
    path.write_bytes(content[:99])
    with pytest.raises(ValueError, match="not a checkpoint"):
        model.fit(X, y)


def test_a_checkpoint_of_version_1_resumes(tmp_path, monkeypatch):
    """The file was written at step 7 of this fit's 12."""
    path = shutil.copy(ROOT / "tests" / "fixtures" / "checkpoint_1.state", tmp_path)
    y = np.arange(24) % 3
    X = np.sin(np.arange(24 * 64).reshape(24, 8, 8) ** 2) + np.eye(8)[y][:, None]
    options = {"width": 2, "n_components": 4, "max_epochs": 4, "batch_size": 8, "remine_every": 2}
    model = Siamese(augment=Augmentation(), checkpoint=path, random_state=0, **options)
    steps, step = [], Optimisation.step
    monkeypatch.setattr(Optimisation, "step", lambda *arguments: steps.append(step(*arguments)))
    assert model.fit(X, y).n_steps_ == 12
    assert len(steps) == 5


def test_a_finished_checkpoint_notices_a_change_in_any_row(tmp_path):
    X, _ = blobs(0, 900)
    pairs, same = np.arange(900).reshape(-1, 2), np.arange(450) % 2
    options = {"max_epochs": 1, "batch_size": 300, "width": 4, "checkpoint": tmp_path / "state"}
    model = Siamese(torch.nn.Linear(10, 2), **options)
    expected = model.fit_pairs(X, pairs, same).transform(X)
    assert_array_equal(model.fit_pairs(X.copy(), pairs, same).transform(X), expected)
    for row in range(3):
        for data in (
            (X + (np.arange(900) == row)[:, None], pairs, same),
            (X, pairs, same, 1 + 1e-6 * (np.arange(450) == row)),
        ):
            with pytest.raises(ValueError, match="other data"):
                model.fit_pairs(*data)


def test_the_digest_of_the_data_covers_the_contents_of_files(tmp_path):
    (path := tmp_path / "face.png").write_bytes(b"one")
    tokens = [["a", "b"], ["c"]], [["a"], ["b", "c"]]
    tables = sparse.eye_array(3), 2 * sparse.eye_array(3), pd.DataFrame({"a": [1], "b": [True]})
    images = Image.new("P", (2, 2)), Image.new("RGB", (2, 2), "red")
    digests = {digest_of([data], True) for data in ([path], *tokens, *tables, *images)}
    path.write_bytes(b"two")
    assert len(digests | {digest_of([[path]], True)}) == 9
    as_text = digest_of([[str(path)]], False)
    path.unlink()
    assert digest_of([[str(path)]], False) == as_text


def test_a_resume_compares_the_untrained_network_whatever_the_device_rounds(tmp_path, monkeypatch):
    (X, y), module = blobs(), torch.nn.Linear(10, 4)
    model = Siamese(module, max_epochs=1, checkpoint=tmp_path / "state")
    expected, embed = model.fit_transform(X, y), Trainer.embed
    monkeypatch.setattr(Trainer, "embed", lambda *arguments: embed(*arguments).round(1))
    assert_array_equal(model.fit_transform(X, y), expected)
    module.reset_parameters()
    with pytest.raises(ValueError, match="other data or parameters"):
        model.fit(X, y)
