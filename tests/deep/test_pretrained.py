"""Pretrained models, as tiny checkpoints with random weights."""

import json
import pickle
import shutil

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch
import transformers
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline

from metriclearn import Gallery, Pretrained, RetrievalAdapter, Siamese, load, save
from metriclearn.persistence import _container

TEXTS = ["my card", "a pin is lost", "card", "my pin broke a card is lost", "", "lost", "pin ключ"]
LABELS = [0, 1, 0, 1, 0, 0, 1]
WORDS = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "[MASK]", *sorted(set(" ".join(TEXTS).split()))]
IMAGES = np.random.default_rng(0).integers(256, size=(4, 16, 16, 3), dtype=np.uint8)
SIZES = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
TEXT = {"vocab_size": len(WORDS), "max_position_embeddings": 32, "pad_token_id": 1, **SIZES}
VISION = {"image_size": 16, "patch_size": 8, **SIZES}
PROMPTS = {"query": "my ", "document": "is lost "}


def checkpoint(folder, model_type, config, **tokenizer_settings):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        settings = transformers.AutoConfig.for_model(model_type, **config)
        transformers.AutoModel.from_config(settings).save_pretrained(folder)
    if "image_size" not in config:
        vocabulary = {word: number for number, word in enumerate(WORDS)}
        transformers.BertTokenizer(vocabulary, **tokenizer_settings).save_pretrained(folder)
    if "image_size" in config or "vision_config" in config:
        processor = {"image_processor_type": "ViTImageProcessor", "size": 16}
        (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return folder


@pytest.fixture(scope="module")
def sentence_folder(tmp_path_factory):
    """A model with all that a plain mean of the tokens would get wrong."""
    bert = checkpoint(tmp_path_factory.mktemp("bert"), "bert", TEXT | {"initializer_range": 0.5})
    parts = [modules.Transformer(str(bert)), modules.Pooling(16, "cls"), modules.Dense(16, 12)]
    model = SentenceTransformer(modules=[*parts, modules.Normalize()], prompts=PROMPTS)
    model.save(str(folder := tmp_path_factory.mktemp("sentences")), create_model_card=False)
    return folder


def change(path, **settings):
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


def assert_close(actual, expected):
    assert_allclose(actual, expected, atol=2e-5)


def assert_independent_of_the_batch(model, samples):
    together = model.transform(samples)
    assert_close(together, [model.transform([sample])[0] for sample in samples])
    assert_array_equal(model.transform(samples), together)
    assert len(np.unique(together.round(4), axis=0)) == len(samples)


def test_text_gets_the_embeddings_of_sentence_transformers(sentence_folder):
    ours, theirs = Pretrained(sentence_folder), SentenceTransformer(str(sentence_folder))
    assert_array_equal(ours.transform(TEXTS), theirs.encode(TEXTS))
    assert_array_equal(ours.transform_queries(pd.Series(TEXTS)), theirs.encode_query(TEXTS))
    assert_array_equal(ours.transform_documents(np.array(TEXTS)), theirs.encode_document(TEXTS))
    assert not np.allclose(ours.transform_queries(TEXTS), ours.transform(TEXTS), atol=1e-3)

    ours.set_params(prompts={"own": "pin "}, prompt_name="own", max_tokens=4)
    theirs.max_seq_length = 4
    assert_array_equal(ours.transform(TEXTS), theirs.encode(TEXTS, prompt="pin "))
    with pytest.raises(ValueError, match="prompt_name must be one of 'query', 'document', 'own'"):
        ours.set_params(prompt_name="other").transform(TEXTS)


@pytest.mark.parametrize("name", ["passage", "corpus"])
def test_a_document_s_prompt_holds_under_any_of_its_names(sentence_folder, tmp_path, name):
    expected = Pretrained(sentence_folder).transform([f"pin {text}" for text in TEXTS])
    given = Pretrained(sentence_folder, prompts={name: "pin "})
    assert_close(given.transform_documents(TEXTS), expected)
    folder = shutil.copytree(sentence_folder, tmp_path / "model")
    change(folder / "config_sentence_transformers.json", prompts={name: "pin "})
    assert_close(Pretrained(folder).transform_documents(TEXTS), expected)
    with pytest.raises(ValueError, match="Nothing would use the prompt 'doc'"):
        given.set_params(prompts={"doc": "pin "}).fit()


@pytest.mark.parametrize(
    "limits",
    [
        {"document_length": 20, "query_length": 20},
        {"processing_kwargs": {"text": {"max_length": 9}}},
    ],
)
def test_max_tokens_holds_over_the_model_s_own_limits(sentence_folder, tmp_path, limits):
    folder = shutil.copytree(sentence_folder, tmp_path / "model")
    change(folder / "sentence_bert_config.json", **limits)
    save(Pretrained(folder, max_tokens=5).fit(), tmp_path / "saved")
    model = load(tmp_path / "saved")
    for method in (model.transform, model.transform_queries, model.transform_documents):
        assert_close(*method(["my card is lost", "my card is pin pin"]))


def test_max_tokens_holds_for_static_embeddings(sentence_folder, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(sentence_folder)
    static = modules.StaticEmbedding(tokenizer, embedding_dim=4)
    SentenceTransformer(modules=[static]).save(str(tmp_path), create_model_card=False)
    assert_close(*Pretrained(tmp_path, max_tokens=2).transform(["my card", "my card is lost"]))


@pytest.mark.parametrize(("model_type", "config"), [("bert", TEXT), ("vit", VISION)])
def test_a_checkpoint_that_lacks_weights_in_use_is_refused(tmp_path, model_type, config):
    path = checkpoint(tmp_path, model_type, config) / "model.safetensors"
    change(tmp_path / "config.json", auto_map={"AutoModel": "own_code.Model"})
    weights = safetensors.torch.load(path.read_bytes())
    safetensors.torch.save_file({k: w for k, w in weights.items() if "pooler" not in k}, path)
    with torch.inference_mode():
        assert not any(w.is_inference() for w in Pretrained(tmp_path).fit().model_.parameters())
    renamed = {k.replace("attention", "mixer"): weight for k, weight in weights.items()}
    safetensors.torch.save_file(renamed, path)
    with pytest.raises(ValueError, match=r"lacks \d+ of the weights .* such as .*attention"):
        Pretrained(tmp_path).fit()


@pytest.mark.parametrize(("model_type", "config"), [("bert", TEXT), ("vit", VISION)])
def test_a_save_that_would_change_the_embeddings_is_refused(
    tmp_path, monkeypatch, model_type, config
):
    folder = checkpoint(tmp_path / "model", model_type, config | {"layer_norm_eps": 1.0})
    samples = TEXTS[:4] if config is TEXT else IMAGES
    encoder = Pretrained(folder).fit()
    network = Siamese(encoder, max_epochs=1).fit(samples, LABELS[:4])

    for module in ("_model_files", "_saving"):
        monkeypatch.setattr(
            f"metriclearn.deep.{module}.inert",
            lambda settings: {key: settings[key] for key in settings.keys() - {"layer_norm_eps"}},
        )
    for model in (encoder, network):
        with pytest.raises(TypeError, match="gives other embeddings"):
            save(model, tmp_path / "saved")
    assert not (tmp_path / "saved").exists()


def test_it_works_untrained_in_a_pipeline_and_a_gallery(sentence_folder):
    encoder = Pretrained(sentence_folder)
    gallery = Gallery(encoder, threshold=1e-2).enroll(TEXTS[:2], ["card", "pin"])
    assert list(gallery.identify([TEXTS[1], TEXTS[0], "lost"])) == ["pin", "card", None]
    pipeline = make_pipeline(encoder, KNeighborsClassifier(1)).set_output(transform="pandas")
    assert pipeline.fit(TEXTS, LABELS).predict(TEXTS).tolist() == LABELS
    assert list(encoder.transform(TEXTS).columns) == [f"pretrained{i}" for i in range(12)]
    assert_close(pickle.loads(pickle.dumps(encoder)).transform(TEXTS), encoder.transform(TEXTS))


def test_a_gallery_knows_the_model_by_its_weights_and_prompt(sentence_folder, tmp_path):
    used = Pretrained(shutil.copytree(sentence_folder, tmp_path / "moved"), batch_size=2).fit()
    save(used, tmp_path / "saved")
    expected = Pretrained(sentence_folder)._defining_values()
    assert used._defining_values() == load(tmp_path / "saved")._defining_values() == expected
    assert used.set_params(prompt_name="query")._defining_values() != expected
    assert Pretrained(checkpoint(tmp_path / "other", "bert", TEXT))._defining_values() != expected


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        ("my card", "single sample"),
        (["my card", None], "row 1 is None"),
        (pd.DataFrame({"a": TEXTS, "b": TEXTS}), "is a table"),
    ],
)
def test_what_is_not_a_list_of_strings_is_refused(sentence_folder, samples, message):
    with pytest.raises(ValueError, match=message):
        Pretrained(sentence_folder).transform(samples)


@pytest.mark.parametrize("freeze", [True, False])
def test_a_network_starts_from_the_model_s_own_pooling_and_prompt(sentence_folder, freeze):
    encoder = Pretrained(sentence_folder, freeze=freeze, prompt_name="query")
    model = Siamese(encoder, max_epochs=1, learning_rate=1e-9, random_state=0).fit(TEXTS, LABELS)
    assert_close(model.network_.body(TEXTS).detach(), encoder.transform(TEXTS))


@pytest.mark.filterwarnings("ignore:Learning gave no clear gain")
def test_saved_files_hold_the_model(sentence_folder, tmp_path):
    folder = shutil.copytree(sentence_folder, tmp_path / "text")
    encoder = Pretrained(folder, prompts={"query": "pin "}, prompt_name="query", max_tokens=5)
    save(encoder, tmp_path / "unused")
    adapter = RetrievalAdapter(encoder=encoder).fit(TEXTS, TEXTS, [[0, 2], [1, 5], [3, 6]])
    assert_close(adapter.documents_, encoder.transform_documents(TEXTS))
    vision = Pretrained(checkpoint(tmp_path / "vit", "vit", VISION)).fit()
    for name, model in {"encoder": encoder, "adapter": adapter, "vision": vision}.items():
        save(model, tmp_path / name)
    assert (tmp_path / "unused").stat().st_size < 1000
    assert (tmp_path / "adapter").stat().st_size < 1.5 * (tmp_path / "encoder").stat().st_size
    shutil.rmtree(folder), shutil.rmtree(tmp_path / "vit")

    assert_array_equal(load(tmp_path / "encoder").transform(TEXTS), encoder.transform(TEXTS))
    assert_array_equal(load(tmp_path / "adapter").search(TEXTS), adapter.search(TEXTS))
    assert_array_equal(load(tmp_path / "vision").transform(IMAGES), vision.transform(IMAGES))
    for name, model in {"encoder": encoder, "vision": vision}.items():
        assert Gallery(load(tmp_path / name)).fingerprint == Gallery(model).fingerprint
    unused = Pretrained(sentence_folder, prompts={"query": "pin "}, prompt_name="query")
    assert Gallery(unused).fingerprint != Gallery(encoder).fingerprint
    assert Gallery(unused.set_params(max_tokens=5)).fingerprint == Gallery(encoder).fingerprint


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("../outside.json", "{}"),
        ("pytorch_model.bin", ""),
        ("modules.json", '[{"type": "own_code.Pooling"}]'),
    ],
)
def test_a_saved_model_holds_only_data(sentence_folder, tmp_path, name, content):
    save(Pretrained(sentence_folder).fit(), path := tmp_path / "saved")
    _, root, arrays = _container.read_container(path)
    root["model"]["state"]["_loaded"]["dict"]["text"]["dict"][name] = {"array": len(arrays)}
    _container.write_container(path, root, [*arrays, np.frombuffer(content.encode(), np.uint8)])
    with pytest.raises(ValueError, match="A saved model cannot hold"):
        load(path)


def test_code_that_comes_with_a_model_is_not_run(sentence_folder, tmp_path):
    folder = shutil.copytree(sentence_folder, tmp_path / "model")
    (folder / "own_code.py").write_text("raise SystemExit\n")
    listing = json.loads((folder / "modules.json").read_text())
    listing[-1]["type"] = "own_code.Normalize"
    (folder / "modules.json").write_text(json.dumps(listing))
    with pytest.raises(ValueError, match="own_code"):
        Pretrained(folder).fit()


@pytest.mark.parametrize(
    ("model_type", "tokenizer_settings"),
    [
        ("bert", {"padding_side": "left"}),
        ("bert", {"model_input_names": ["input_ids"]}),
        ("fnet", {}),  # which has no mask at all
    ],
    ids=["left padding", "no mask", "fnet"],
)
def test_a_text_has_the_same_embedding_in_any_batch(tmp_path, model_type, tokenizer_settings):
    folder = checkpoint(tmp_path, model_type, TEXT, **tokenizer_settings)
    assert_independent_of_the_batch(Pretrained(folder), TEXTS)
    tuned = Siamese(Pretrained(folder, freeze=False), max_epochs=1).fit(TEXTS, LABELS)
    assert_independent_of_the_batch(tuned, TEXTS)
    with_gradients = tuned.network_(TEXTS).detach()
    assert_close(with_gradients, tuned.transform(TEXTS))


def test_t5_embeds_with_its_encoder(tmp_path):
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    folder = checkpoint(tmp_path, "t5", {"vocab_size": len(WORDS), **sizes})
    tokens = transformers.AutoTokenizer.from_pretrained(folder)(TEXTS[1], return_tensors="pt")
    states = transformers.T5EncoderModel.from_pretrained(folder)(tokens.input_ids)[0]
    assert_close(Pretrained(folder).transform(TEXTS)[1], states[0].mean(dim=0).detach())


def test_roberta_with_no_stated_length_cuts_a_long_text(tmp_path):
    model = Pretrained(checkpoint(tmp_path, "roberta", TEXT))
    # Of 32 positions, RoBERTa reserves two, and two more hold the special tokens.
    long, cut, shorter = model.transform(["card " * 100, "card " * 28, "card " * 27])
    assert_close(long, cut)
    assert not np.allclose(long, shorter, atol=1e-4)


@pytest.mark.parametrize(
    ("model_type", "config", "message"),
    [
        ("dpr", TEXT, "DPR checkpoint holds one of two encoders"),
        ("wav2vec2", {}, "not an encoder of text or images"),
    ],
)
def test_an_unsupported_model_is_refused_by_name(tmp_path, model_type, config, message):
    if config:
        checkpoint(tmp_path, model_type, config)
    transformers.AutoConfig.for_model(model_type, **config).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=message):
        Pretrained(tmp_path).transform(TEXTS)


def test_a_masked_autoencoder_sees_the_whole_image(tmp_path):
    folder = checkpoint(tmp_path, "vit_mae", VISION)
    model, state = Pretrained(folder).fit(), torch.get_rng_state()
    assert_independent_of_the_batch(model, IMAGES)
    assert torch.equal(torch.get_rng_state(), state)
    network = Siamese(Pretrained(folder), max_epochs=1).fit(IMAGES, [0, 0, 1, 1])
    assert_independent_of_the_batch(network, IMAGES)


def test_clip_embeds_text_and_images_in_one_space(tmp_path):
    text = TEXT | {"bos_token_id": 2, "eos_token_id": 3}
    config = {"text_config": text, "vision_config": VISION, "projection_dim": 8}
    folder = checkpoint(tmp_path / "clip", "clip", config, model_input_names=["input_ids"])
    model = Pretrained(folder)
    tokens = transformers.AutoTokenizer.from_pretrained(folder)(TEXTS[1], return_tensors="pt")
    pixels = torch.tensor(IMAGES).permute(0, 3, 1, 2) / 127.5 - 1
    with torch.no_grad():
        outputs = transformers.CLIPModel.from_pretrained(folder)(tokens.input_ids, pixels)
    for found, expected in (
        (model.transform(TEXTS)[1:2], outputs.text_embeds),
        (model.transform(IMAGES), outputs.image_embeds),
    ):
        assert_close(found / np.linalg.norm(found, axis=1, keepdims=True), expected)
    # Among other texts, one that ends like an image file is still a text.
    assert model.transform([*TEXTS, "card " * 100, str(tmp_path / "absent.png")]).shape == (9, 8)
    Image.fromarray(IMAGES[0]).save(path := tmp_path / "image.png")
    with pytest.raises(ValueError, match="could be either"):
        model.transform([str(path)])
    as_image, as_text = model.transform([path])[0], model.transform([str(path), *TEXTS])[0]
    save(Pretrained(folder).fit([str(path)]), tmp_path / "saved")
    assert_close(load(tmp_path / "saved").transform([str(path)])[0], as_image)
    assert_close(model.fit(TEXTS).transform([str(path)])[0], as_text)
    assert_close(model.set_params(strings="paths").transform([str(path)])[0], as_image)
    assert Pretrained(folder).fit(IMAGES)._defining_values() == model._defining_values()

    network = Siamese(model, max_epochs=1).fit(IMAGES, [0, 0, 1, 1])
    save(network, tmp_path / "saved")
    assert_array_equal(load(tmp_path / "saved").transform(IMAGES), network.transform(IMAGES))


def test_an_image_s_type_gives_its_range(tmp_path):
    model = Pretrained(checkpoint(tmp_path, "vit", VISION))
    expected = model.transform(list(map(Image.fromarray, IMAGES)))
    for same in (IMAGES, IMAGES / 255, IMAGES.astype(np.uint16) * 257):
        assert_close(model.transform(same), expected)
    with pytest.raises(ValueError, match="float64 must run from 0 to 1"):
        model.transform(IMAGES.astype(float))
    with pytest.raises(ValueError, match="without a batch axis"):
        model.transform(IMAGES[0])


def test_a_network_reads_high_depth_files_in_the_range_of_its_fit(tmp_path):
    deep = IMAGES[..., 0].astype(np.uint16) * 16
    files = list(map(Image.fromarray, deep))
    model = Siamese(Pretrained(checkpoint(tmp_path, "vit", VISION)), max_epochs=1)
    model.fit(files, LABELS[:4])
    deep[:, 0, 0] = 5000
    assert_close(model.transform(list(map(Image.fromarray, deep))), model.transform(deep))
