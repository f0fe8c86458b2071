"""What cannot be loaded or computed is refused, with its cause."""

import json

import numpy as np
import pytest
from huggingface_hub import constants

from dlplugins import ArgumentError, CheckpointError, DTypeError, ShapeError, UnsupportedError
from tests.contrib.pretrained.cases import RECORDED, edited, loader, text, tiny

CODE = {"auto_map": {"AutoModel": "modeling.Model"}}


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("bert", {"model_type": "t5"}, "'t5', is not implemented.*llama"),
        ("bert", CODE, "code of its own.*never run"),
        ("bert", CODE | {"model_type": "ours"}, "code of its own.*never run"),
        ("bert", {"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ("bert", {"is_decoder": True}, "is_decoder"),
        ("bert", {"is_causal": True}, "is_causal"),
        ("bert", {"hidden_act": "xielu"}, "hidden_act.*xielu"),
        ("bert", {"pruned_heads": {"0": [1]}}, "pruned_heads"),
        ("bert", {"architectures": ["BertForQuestionAnswering"]}, "QuestionAnswering.*classes="),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "inverse_layer"),
        ("llama", {"is_causal": False}, "is_causal"),
        ("llama", {"rope_scaling": {"type": "yarn", "factor": 2}}, "yarn"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"quantization_config": {"bits": 4}}, "quantization_config"),
        ("timm-resnet", {"architecture": "seresnet50"}, "seresnet50"),
        ("timm-resnet", {"global_pool": "max"}, "global_pool"),
        ("timm-resnet", {"model_args": {"output_stride": 8}}, "output_stride"),
    ],
)
def test_what_is_not_implemented(name, settings, message, tmp_path):
    folder = edited(name, tmp_path, **settings)
    (folder / "modeling.py").write_text("raise SystemExit")
    with pytest.raises(UnsupportedError, match=message):
        loader().pretrained(folder)


def adding(name, like):
    return {"tensors": lambda found: found.update({name: found[like] + 1})}


@pytest.mark.parametrize("options", [{}, {"classes": 2}])
@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("gpt2", {"tensors": lambda x: x.pop("transformer.ln_f.bias")}, "missing.*ln_f.bias"),
        ("gpt2", {"n_layer": 3}, r"missing.*h\.2"),
        ("gpt2", {"n_layer": 1}, r"unused.*h\.1"),
        ("gpt2", adding("transformer.extra.bias", "transformer.ln_f.bias"), "unused.*extra"),
        ("gpt2", adding("lm_head.weight", "transformer.wte.weight"), "tie_word_embeddings"),
        ("gpt2", {"vocab_size": 41}, r"wte.*\(40, 12\).*\(41, 12\)"),
        ("gpt2", {"n_head": 5}, "5 heads"),
        ("gpt2", {"n_layer": "2"}, "n_layer.*positive integer"),
        ("llama", {"num_key_value_heads": 3}, "3 heads"),
        ("llama", {"rope_scaling": {"type": "linear", "factor": 0}}, "factor"),
        ("resnet", {"depths": [2]}, "differ in length"),
    ],
)
def test_tensors_that_do_not_fit_the_config(name, changes, message, options, tmp_path):
    with pytest.raises(CheckpointError, match=message):
        loader().pretrained(edited(name, tmp_path, **changes), **options)


def test_no_head_is_left_random_unasked(tmp_path):
    folder = edited("bert", tmp_path, architectures=["BertForSequenceClassification"])
    with pytest.raises(CheckpointError, match=r"missing.*classifier.*classes="):
        loader().pretrained(folder)
    for head in ("masked-word", "token"):
        with pytest.raises(CheckpointError, match="missing"):
            tiny("bert", head=head)


@pytest.mark.parametrize("kept", [0, 5, 200, -3])
@pytest.mark.parametrize("file", ["config.json", "model.safetensors.index.json", "model-00002*"])
def test_a_truncated_file(file, kept, tmp_path):
    (path,) = edited("llama-sharded", tmp_path).glob(file)
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(CheckpointError, match=f"{path.name}.*(truncated|damaged)"):
        loader().pretrained(path.parent)


def test_a_clone_without_its_large_files(tmp_path):
    folder = edited("bert", tmp_path)
    (folder / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(CheckpointError, match="git lfs pull"):
        loader().pretrained(folder)


@pytest.mark.parametrize(
    ("name", "file", "message"),
    [
        ("bert", "model.safetensors", "pickle.*never read"),
        ("bert", "config.json", "no config.json"),
        ("llama-sharded", "model-00002*", "model-00002.*index"),
    ],
)
def test_a_missing_file(name, file, message, tmp_path):
    (path,) = edited(name, tmp_path).glob(file)
    path.rename(path.with_name("pytorch_model.bin"))
    with pytest.raises(CheckpointError, match=message):
        loader().pretrained(path.parent)


def test_names_that_are_no_folder(tmp_path):
    for name in (tmp_path / "absent", str(tmp_path / "absent"), "./absent"):
        with pytest.raises(CheckpointError, match="no folder"):
            loader().pretrained(name)
    with pytest.raises(CheckpointError, match="is a file"):
        loader().pretrained(RECORDED / "bert" / "config.json")


def test_without_a_network_only_the_cache_serves(monkeypatch, tmp_path):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(CheckpointError, match=r"not in the cache.*network"):
        loader().pretrained("someone/tiny")
    cached, commit = tmp_path / "models--someone--tiny", "a" * 40
    (cached / "refs").mkdir(parents=True)
    (cached / "refs" / "main").write_text(commit)
    folder = edited("gpt2", cached / "snapshots").rename(cached / "snapshots" / commit)
    config = json.loads((folder / "config.json").read_text())
    assert loader().pretrained("someone/tiny").config == config


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"classes": 0}, "classes"),
        ({"classes": "three"}, "classes"),
        ({"head": "answer"}, "head"),
        ({"head": "image"}, "no 'image' head"),
        ({"head": "none", "classes": 2}, "no `classes`"),
        ({"dropout": 2}, "dropout"),
        ({"revision": "main"}, "revision"),
    ],
)
def test_mistaken_arguments(options, message):
    with pytest.raises(ArgumentError, match=message):
        tiny("bert", **options)


IDS, MASK = text()


@pytest.mark.parametrize(
    ("name", "inputs", "error", "message"),
    [
        ("bert", [np.ones((1, 17), int)], ShapeError, "too long.*17.*16"),
        ("roberta-masked", [np.full((1, 15), 3)], ShapeError, "too long.*15.*14"),
        ("llama", [np.ones((1, 81), int)], ShapeError, "too long"),
        ("bert", [[3, 4]], ShapeError, r"\(batch, length\)"),
        ("bert", [[[3, 4], [5]]], ShapeError, "differ in length"),
        ("bert", [np.array([[3, 4], [5]], object)], ShapeError, "differ in length"),
        ("bert", [["some text"]], DTypeError, "tokenizer"),
        ("bert", [IDS / 1], DTypeError, "integers"),
        ("bert", [MASK], DTypeError, "integers"),
        ("bert", [{"input_ids": IDS}], ArgumentError, "apart"),
        ("bert", [IDS, MASK[:, 1:]], ShapeError, "shape of `ids`"),
        ("bert", [MASK * 1, IDS], ArgumentError, "`mask` must be"),
        ("bert", [IDS + 40], IndexError, "0 to 39"),
        ("bert", [IDS - 100], IndexError, "0 to 39"),
        ("gpt2", [IDS, MASK, IDS], ArgumentError, "token_types"),
        ("vit", [np.zeros((1, 3, 12, 12))], ShapeError, "batch, 3, 8, 8"),
        ("resnet", [np.zeros((1, 8, 8, 3))], ShapeError, "batch, 3, height"),
        ("resnet", [np.zeros((1, 3, 8, 8), np.uint8)], DTypeError, "normalised"),
    ],
)
def test_mistaken_inputs(name, inputs, error, message):
    with pytest.raises(error, match=message):
        tiny(name)(*inputs).predict()


def test_a_part_that_the_family_lacks_is_not_saved(tmp_path):
    model = tiny("bert")
    model.extra = model.tokens.hp.Dense(12, 2)
    with pytest.raises(UnsupportedError, match=r"no place for `extra\.weight`"):
        model.save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_part_of_another_size_is_not_saved(tmp_path):
    model = tiny("bert-sequence")
    model.head.output = model.tokens.hp.Dense(12, 7)
    with pytest.raises(UnsupportedError, match=r"classifier\.weight.*classes="):
        model.save_pretrained(tmp_path)
