import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.ndimage import gaussian_filter

from metriclearn import CrossDomainSiamese, load, save
from metriclearn.deep import Augmentation
from metriclearn.deep._readers.samples import BatchLoader
from metriclearn.deep._training.class_warps import draw_warps, warp
from metriclearn.deep._training.multi_tower import concatenate_loaders
from metriclearn.metrics import precision_at_1
from tests.support import make_images


def two_views(seed, n_rows):
    first, second = np.random.default_rng(0).normal(size=(2, 4, 9))
    hidden = np.random.default_rng(seed).normal(size=(n_rows, 4))
    return hidden @ first, np.tanh(hidden @ second[:, :6] / 3) * 100, (hidden[:, 0] > 0).astype(int)


def test_two_towers_match_unseen_objects_across_domains():
    (A, B, _), (new_a, new_b, _) = two_views(1, 500), two_views(2, 30)
    model = CrossDomainSiamese(max_epochs=6, width=32, learning_rate=0.01, random_state=0).fit(A, B)
    distances = model.pairwise_distances(new_a, new_b)
    assert np.mean(distances.argmin(axis=1) == np.arange(30)) > 0.8
    gaps = model.transform(new_a) - model.transform(new_b, domain="b")
    assert_allclose(model.paired_distances(new_a, new_b), np.linalg.norm(gaps, axis=1), rtol=1e-5)
    with pytest.raises(ValueError, match="features"):
        model.transform(new_b)
    with pytest.raises(ValueError, match="row by row"):
        model.fit(A, new_b)


def test_two_towers_learn_from_shared_labels_alone():
    (A, _, y), (_, B, y_b) = two_views(1, 200), two_views(2, 90)
    model = CrossDomainSiamese(max_epochs=8, width=16, learning_rate=0.02, random_state=0)
    model.fit(A, B, y, y_b=y_b)
    assert precision_at_1(model.transform(A), y, references=(model.transform(B, "b"), y_b)) > 0.9


@pytest.mark.parametrize("shared", ["auto", False])
def test_towers_share_weights_and_never_statistics(shared):
    photos, _ = make_images(20, 1)
    model = CrossDomainSiamese("cnn", shared=shared, width=16, max_epochs=2).fit(
        photos // 4, photos
    )
    first, second = pickle.loads(pickle.dumps(model)).network_
    assert (next(first.parameters()) is next(second.parameters())) == (shared == "auto")
    name = "body.layers.2.running_mean"
    assert not torch.allclose(first.get_buffer(name), second.get_buffer(name))


def aligned_views(seed, n_objects):
    """Smooth random images, and the same with other tones and with noise."""
    generator = np.random.default_rng(seed)
    photos = gaussian_filter(generator.normal(size=(n_objects, 16, 16)), (0, 1.5, 1.5))
    return np.tanh(4 * photos) + 0.1 * generator.normal(size=photos.shape), photos


def test_few_aligned_images_are_enough_to_match_unseen_ones():
    model = CrossDomainSiamese(width=16, max_epochs=60, random_state=0).fit(*aligned_views(0, 20))
    found = model.pairwise_distances(*aligned_views(1, 50)).argmin(axis=1)
    assert model.aligned_
    assert np.mean(found == np.arange(50)) > 0.9


def test_images_are_warped_alike_only_if_paired_and_aligned():
    (A, B), model = aligned_views(0, 20), CrossDomainSiamese(width=8, max_epochs=1)
    assert not model.fit(A, B[::-1]).aligned_
    assert not model.fit(A[:5], B[:5]).aligned_
    assert not model.fit(A, B, np.arange(20) % 4).aligned_
    assert not model.set_params(augment=False).fit(A, B).aligned_
    with pytest.raises(ValueError, match="aligned=True needs"):
        model.set_params(aligned=True).fit(A, B)
    assert model.set_params(augment="auto").fit(A, B[::-1]).aligned_
    with pytest.raises(ValueError, match="aligned must be"):
        model.set_params(aligned="yes").fit(A, B)


@given(rows=st.lists(st.integers(0, 7), min_size=1, unique=True), cut=st.integers(0, 8))
def test_an_object_gets_one_warp_however_a_batch_is_shared_out(rows, cut):
    rows, photos = np.array(rows), torch.tensor(aligned_views(0, 4)[1][:, None])
    loader = concatenate_loaders([BatchLoader(4, photos.__getitem__)] * 2)
    moves, signs = draw_warps(rows % 4, 0.025, np.random.default_rng(0))
    shares = slice(0, cut), slice(cut, None)
    batches = (warp(loader.take(rows[s]), moves[s], signs[s]) for s in shares if len(rows[s]))
    warped = torch.cat([torch.cat(parts)[order] for parts, order in batches]).numpy()
    is_equal = np.abs(warped[:, None] - warped).max(axis=(2, 3, 4)) < 1e-9
    assert_array_equal(is_equal, rows[:, None] % 4 == rows % 4)
    assert not np.allclose(warped, photos[rows % 4])


def test_both_towers_get_the_same_rotation():
    seen = []

    class Watching(torch.nn.Linear):
        def forward(self, images):
            if self.training:
                seen.append(images[0, 0].flatten().argsort().tolist())
            return super().forward(images.flatten(1))

    images = np.arange(4.0).reshape(1, 1, 2, 2) + np.arange(4).reshape(4, 1, 1, 1)
    still = Augmentation(
        shift=0, rotation=0, scale=0, shear=0, lighting=0, flip=False, rotate90=True
    )
    model = CrossDomainSiamese(Watching(4, 2), augment=still, max_epochs=40, random_state=0)
    model.fit(images, images)
    assert seen[::2] == seen[1::2]
    assert len(set(map(tuple, seen))) == 8


def test_each_tower_is_loaded_into_its_own_module(tmp_path):
    class Curved(torch.nn.Linear):
        def __init__(self, curve):
            super().__init__(9, 4)
            self.curve = curve

        def forward(self, rows):
            return self.curve(super().forward(rows))

    def square_the_input(module):
        module.register_forward_pre_hook(lambda _, inputs: inputs[0] ** 2)

    A, path = two_views(0, 20)[0], tmp_path / "model"
    for curves in ((torch.sin, torch.tanh), (torch.nn.ReLU(), torch.nn.Tanh())):
        a, b = map(Curved, curves)
        save(model := CrossDomainSiamese(a, network_b=b, max_epochs=1).fit(A, A), path)
        loaded = load(path, network=[a, b])
        assert_array_equal(loaded.pairwise_distances(A, A), model.pairwise_distances(A, A))
    with pytest.raises(ValueError, match="gives other embeddings"):
        load(path, network=[a, Curved(torch.nn.Tanh()).apply(square_the_input)])
    assert_array_equal(load(path, network=[b, a]).transform(A, "b"), model.transform(A, "b"))
    with pytest.raises(ValueError, match="no module given has its layers"):
        load(path, network=a)
