"""Each family and head computes, trains and saves as its library was recorded to."""

import numpy as np
import pytest
from safetensors.numpy import load_file

from dlplugins import CheckpointError, open_tensors
from plugins_contrib import Pretrained
from tests.contrib.pretrained.cases import (
    NAMES,
    RECORDED,
    TINY,
    assert_near,
    edited,
    folder_of,
    inputs_for,
    loader,
    losses_of,
    output_of,
    rate_for,
    recorded,
    text,
    tiny,
)
from tests.helpers import context

ON_BOTH = ["roberta-masked", "gpt2-sequence", "llama", "vit-image", "resnet-image"]
RUNS = [(name, "numpy") for name in NAMES] + [(name, "native") for name in ON_BOTH]


@pytest.mark.parametrize(("name", "where"), RUNS)
def test_outputs_and_fine_tuning_match_the_recording(name, where, tmp_path):
    hp = loader(machine=where, learning_rate=rate_for(name))
    model = hp.pretrained(folder_of(name, tmp_path), dropout=0)
    inputs, expected = inputs_for(name), recorded(name)
    assert_near(output_of(model, inputs), expected["output"])
    assert_near(losses_of(model, inputs), expected["losses"])
    # Adam moves a weight whose gradient is only rounding error, as some before a batch norm have.
    assert_near(
        output_of(model, inputs), expected["tuned output"], 1e-2 if "resnet" in name else 1e-3
    )


@pytest.mark.parametrize("name", TINY)
def test_it_saves_the_tensors_that_it_loaded(name, tmp_path):
    (model := tiny(name)).save_pretrained(tmp_path)
    saved = load_file(tmp_path / "model.safetensors")
    with open_tensors(max((RECORDED / name).glob("model.safetensors*"))) as original:
        assert saved.keys() == original.keys()
        for key, tensor in original.items():
            np.testing.assert_array_equal(saved[key], np.asarray(tensor), key)
    assert loader().pretrained(tmp_path).config == model.config
    assert model.config["dtype"] == "float32"
    assert type(model).__name__ in repr(model)


@pytest.mark.parametrize(
    ("name", "options", "shape"),
    [
        ("bert", {"classes": 5}, (3, 5)),
        ("bert-pretraining", {"classes": 5}, (3, 5)),
        ("bert-masked", {"classes": 5, "head": "token"}, (3, 7, 5)),
        ("bert-token", {"classes": np.int64(1)}, (3, 7, 1)),
        ("bert-pretraining", {"head": "none"}, (3, 7, 12)),
        ("roberta-masked", {"classes": 5}, (3, 5)),
        ("distilbert-masked", {"classes": 5}, (3, 5)),
        ("gpt2", {"classes": 5}, (3, 5)),
        ("gpt2", {"head": "none"}, (3, 7, 12)),
        ("llama-sharded", {"classes": 5}, (3, 5)),
        ("vit", {"classes": 5}, (2, 5)),
        ("resnet-image", {"classes": 5}, (4, 5)),
        ("resnet-image", {"head": "none"}, (4, 12, 5, 6)),
        ("timm-resnet", {"classes": 2}, (4, 2)),
        ("timm-resnet", {"head": "none"}, (4, 512)),
    ],
)
def test_another_head_keeps_the_body_and_is_saved(name, options, shape, tmp_path):
    hp, folder, inputs = loader(machine="numpy"), folder_of(name, tmp_path), inputs_for(name)
    model = hp.pretrained(folder, **options)
    assert_near(model.encode(*inputs).predict(), hp.pretrained(folder).encode(*inputs).predict(), 0)
    output = model(*inputs).predict()
    assert output.shape == shape and output.std() > 0
    model.save_pretrained(tmp_path / "saved")
    assert_near(hp.pretrained(tmp_path / "saved")(*inputs).predict(), output, 0)
    saved = load_file(tmp_path / "saved" / "model.safetensors")
    assert not [key for key in saved if key.startswith(("cls.", "lm_head", "vocab_"))]


@pytest.mark.parametrize(
    ("name", "dropout", "varies"),
    [
        ("bert", None, True),
        ("bert", 0, False),
        ("resnet-image", None, False),
        ("resnet-image", 0.5, True),
    ],
)
def test_dropout_is_the_configs_unless_it_is_given(name, dropout, varies):
    output = tiny(name, dropout=dropout)(*inputs_for(name))
    first, second = (output.hp.predict(output, training=True) for _ in range(2))
    assert (first != second).any() == varies


def as_old_files_have_them(tensors):
    for key in [key for key in tensors if "LayerNorm" in key]:
        tensors[key.replace("weight", "gamma").replace("bias", "beta")] = tensors.pop(key)
    tensors["bert.embeddings.position_ids"] = np.arange(16)[None]
    tensors["cls.predictions.decoder.weight"] = tensors["bert.embeddings.word_embeddings.weight"]
    tensors["cls.predictions.decoder.bias"] = tensors["cls.predictions.bias"]


def with_masks_and_no_prefix(tensors):
    for key in list(tensors):
        tensors[key.removeprefix("transformer.")] = tensors.pop(key)
    tensors["h.0.attn.bias"] = np.tri(4, dtype=bool)


def under_the_heads_name(tensors):
    tensors["lm_head.weight"] = tensors.pop("transformer.wte.weight")


def with_one_bias(tensors):
    tensors["cls.predictions.bias"] = tensors.pop("cls.predictions.decoder.bias")


def with_a_mask_token(tensors):
    tensors["vit.embeddings.mask_token"] = tensors["vit.embeddings.cls_token"]


OLD_ROPE = {"rope_parameters": None, "rope_theta": 100}


@pytest.mark.parametrize(
    ("name", "changes", "options"),
    [
        ("bert-masked", {"tensors": as_old_files_have_them}, {}),
        ("bert-untied", {"tensors": with_one_bias}, {}),
        ("gpt2", {"tensors": with_masks_and_no_prefix}, {}),
        ("gpt2", {"tensors": under_the_heads_name}, {}),
        ("vit-image", {"tensors": with_a_mask_token}, {}),
        ("llama", {"architectures": ["LLaMAForCausalLM"]}, {}),
        ("roberta-token", {"architectures": ["RobertaForTokenClassification"]}, {}),
        ("gpt2", {"architectures": ["GPT2Model"]}, {"head": "next-word"}),
        ("bert-masked", {"architectures": None}, {"head": "masked-word"}),
        ("bert-sequence", {"architectures": ["OurClassifier"]}, {"head": "sequence"}),
        ("llama", {"auto_map": {"AutoTokenizer": ["tokens.Tokenizer", None]}}, {}),
        ("llama-sequence", OLD_ROPE | {"rope_scaling": {"type": "linear", "factor": 4}}, {}),
        ("bert-sequence", {"id2label": None, "_num_labels": 3}, {}),
    ],
)
def test_other_spellings_of_a_model_give_the_same_outputs(name, changes, options, tmp_path):
    hp, inputs = loader(machine="numpy"), inputs_for(name)
    hp.pretrained(edited(name, tmp_path, **changes), **options).save_pretrained(tmp_path / "saved")
    assert_near(output_of(hp.pretrained(tmp_path / "saved"), inputs), recorded(name)["output"])


def test_asking_for_no_head_drops_one_that_the_config_does_not_name(tmp_path):
    folder = edited("bert-masked", tmp_path, architectures=["BertModel"])
    with pytest.raises(CheckpointError, match=r'unused.*cls\.predictions.*head="none"'):
        loader().pretrained(folder)
    assert loader().pretrained(folder, head="none")(*text()).shape == (3, 7, 12)


def test_saving_over_links_leaves_what_they_point_to(tmp_path):
    """The hub's cache is made of links to files that are named by their contents."""
    original, links = edited("gpt2", tmp_path), tmp_path / "links"
    links.mkdir()
    contents = {path: path.read_bytes() for path in original.iterdir()}
    for path in contents:
        (links / path.name).symlink_to(path)
    loader().pretrained(links, classes=2).save_pretrained(links)
    assert all(path.read_bytes() == content for path, content in contents.items())
    assert loader().pretrained(links).kind == "sequence"


def test_a_real_model_from_the_hub():
    try:
        model = context(Pretrained).pretrained("sentence-transformers/all-MiniLM-L6-v2")
    except CheckpointError as error:
        if "hub" not in str(error):
            raise
        pytest.skip(str(error))
    ids = np.array([[101, 7592, 2088, 102], [101, 7632, 102, 0]])
    from_transformers = [
        [0.17644, 0.03937, 0.0779, 0.25854],
        [-0.10105, 0.3089, -0.24376, -0.10873],
        [-0.84703, 0.15879, 0.11047, 0.90364],
    ]
    assert_near(model(ids, ids > 0).predict()[[0, 0, 1], [0, 2, 2], :4], from_transformers)
