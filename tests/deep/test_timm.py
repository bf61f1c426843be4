"""The image models of timm, with random weights. timm needs torchvision, which is optional."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from metriclearn import Pretrained, Siamese, load, save
from metriclearn.deep import Augmentation

timm = pytest.importorskip("timm")
PIXELS = np.random.default_rng(0).integers(256, size=(4, 40, 56, 3), dtype=np.uint8)
IMAGES, Y = list(map(Image.fromarray, PIXELS)), [0, 0, 1, 1]


def tiny(architecture, **options):
    overlay = {"mean": (0.2, 0.5, 0.7), "std": (0.3, 0.2, 0.1), "crop_pct": 0.8}
    model = timm.create_model(architecture, pretrained_cfg_overlay=overlay, **options)
    model.reset_classifier(0)
    return model.eval()


@torch.no_grad()
def as_timm_embeds(model):
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    return model(torch.stack(list(map(prepare, IMAGES))))


@pytest.mark.parametrize(
    ("architecture", "options"),
    [("test_resnet", {}), ("test_vit", {}), ("test_vit", {"global_pool": "avg"})],
)
def test_a_folder_gives_timm_s_own_embeddings_also_after_saving(tmp_path, architecture, options):
    from timm.models._hub import save_for_hf

    original = tiny(architecture, **options)
    save_for_hf(original, tmp_path / "model", model_args=options, safe_serialization=True)
    encoder = Pretrained(tmp_path / "model")
    assert_allclose(encoder.transform(PIXELS), as_timm_embeds(original), atol=1e-5)
    tuned = Siamese(Pretrained(tmp_path / "model", freeze=False), augment=Augmentation(flip=True))
    for model in (encoder, Siamese(encoder, max_epochs=1), tuned.set_params(max_epochs=1)):
        save(model.fit(IMAGES, Y), tmp_path / "saved")
        assert_array_equal(load(tmp_path / "saved").transform(IMAGES), model.transform(IMAGES))


def test_a_module_gets_its_own_preprocessing_unless_the_images_are_floats(tmp_path):
    module = tiny("test_resnet").requires_grad_(False)
    model = Siamese(module, max_epochs=1).fit(IMAGES, Y)
    assert model.image_size_ == module.pretrained_cfg["input_size"][1:]
    expected = model.network_.projection(as_timm_embeds(module))
    assert_allclose(
        model.transform(PIXELS), torch.nn.functional.normalize(expected).data, atol=1e-4
    )
    save(model, tmp_path / "saved")
    assert_array_equal(
        load(tmp_path / "saved", network=module).transform(IMAGES), model.transform(IMAGES)
    )
    assert model.set_params(image_size=64).fit(IMAGES, Y).image_size_ == (64, 64)
    prepared = PIXELS.transpose(0, 3, 1, 2) / 255
    assert Siamese(module, max_epochs=1).fit(prepared, Y).image_size_ is None
