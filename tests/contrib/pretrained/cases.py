"""Tiny models of each family and head, their inputs, and what is compared for each."""

import json
import shutil
import zlib
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

from dlplugins import nn
from plugins_contrib import AdamW, Pretrained
from tests.helpers import context

RECORDED = Path(__file__).parent / "recorded"
TOKENS, POSITIONS, PAD, END = 40, 80, 1, 2
PROMPT_LENGTHS = 1, 2, 3, 4, 31, 32, 33, 34, 36, 70
NEW_TOKENS, STEPS, DECAY = 10, 3, 0.1

_TEXT = {"vocab_size": TOKENS, "pad_token_id": PAD, "bos_token_id": 0, "eos_token_id": END}
_BLOCKS = {
    "hidden_size": 12,
    "intermediate_size": 20,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
_BERT = _TEXT | _BLOCKS | {"max_position_embeddings": 16}
_ROBERTA = _BERT | {"type_vocab_size": 1, "layer_norm_eps": 1e-5}
_DISTILLED = _TEXT | {"dim": 12, "hidden_dim": 20, "n_layers": 2, "n_heads": 2}
_DISTILLED |= {"max_position_embeddings": 16}
_GPT2 = _TEXT | {"n_embd": 12, "n_inner": 20, "n_layer": 2, "n_head": 2, "n_positions": POSITIONS}
_LLAMA = _TEXT | _BLOCKS | {"max_position_embeddings": POSITIONS}
_GROUPED = _LLAMA | {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 6}
_VIT = _BLOCKS | {"image_size": 8, "patch_size": 4}
_RESNET = {"embedding_size": 4, "hidden_sizes": [8, 12], "depths": [2, 1]}
_THREE, _UNTIED = {"num_labels": 3}, {"tie_word_embeddings": False}


def _rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 100.0, "factor": 4.0, **settings}}


_LLAMA3 = _rope(
    "llama3", low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=64
)

# The class in Transformers, and its config.
TINY = {
    "bert": ("BertModel", _BERT),
    "bert-sequence": ("BertForSequenceClassification", _BERT | _THREE),
    "bert-token": ("BertForTokenClassification", _BERT | _THREE | {"hidden_act": "relu"}),
    "bert-masked": ("BertForMaskedLM", _BERT),
    "bert-untied": ("BertForMaskedLM", _BERT | _UNTIED),
    "bert-pretraining": ("BertForPreTraining", _BERT),
    "roberta-sequence": ("RobertaForSequenceClassification", _ROBERTA | _THREE),
    "roberta-token": ("XLMRobertaForTokenClassification", _ROBERTA | _THREE),
    "roberta-masked": ("RobertaForMaskedLM", _ROBERTA),
    "distilbert-sequence": ("DistilBertForSequenceClassification", _DISTILLED | _THREE),
    "distilbert-token": ("DistilBertForTokenClassification", _DISTILLED | _THREE),
    "distilbert-masked": ("DistilBertForMaskedLM", _DISTILLED),
    "gpt2": ("GPT2LMHeadModel", _GPT2),
    "gpt2-sequence": ("GPT2ForSequenceClassification", _GPT2 | _THREE),
    "gpt2-token": ("GPT2ForTokenClassification", _GPT2 | _THREE | {"scale_attn_weights": False}),
    "llama": ("LlamaForCausalLM", _GROUPED | {"tie_word_embeddings": True}),
    "llama-sharded": ("LlamaForCausalLM", _GROUPED | _LLAMA3 | _UNTIED),
    "llama-sequence": (
        "LlamaForSequenceClassification",
        _LLAMA | _THREE | _rope("linear") | {"attention_bias": True, "mlp_bias": True},
    ),
    "llama-token": (
        "LlamaForTokenClassification",
        _GROUPED | _THREE | _rope("dynamic") | {"num_key_value_heads": 1},
    ),
    "vit": ("ViTModel", _VIT | {"qkv_bias": False}),
    "vit-image": ("ViTForImageClassification", _VIT | _THREE),
    "resnet": ("ResNetModel", _RESNET | {"layer_type": "basic", "downsample_in_first_stage": True}),
    "resnet-image": (
        "ResNetForImageClassification",
        _RESNET | _THREE | {"downsample_in_bottleneck": True},
    ),
}
FILE_TYPES = {"llama": "bfloat16", "llama-sharded": "bfloat16", "gpt2-token": "float16"}
SEEDED = {"timm-resnet": "resnet10t"}
"""timm's, whose weights are too many to keep. They are drawn again from their names and shapes."""
NAMES = [*TINY, *SEEDED]
GENERATING = ["gpt2", "llama", "llama-sharded"]


def drawn(name, shape):
    """Values for a tensor, of which none is 0 or 1, and which keep signals near unit size."""
    rng = np.random.default_rng(zlib.crc32(name.encode()))
    values = rng.random(shape, np.float32) * 2 - 1
    if len(shape) > 1:
        return values * np.float32(np.sqrt(3 / np.prod(shape[1:])))
    return 1 + values / 2 if name.endswith(("weight", "running_var")) else values / 4


def folder_of(name, scratch):
    if name in TINY:
        return RECORDED / name
    shapes = json.loads((RECORDED / name / "shapes.json").read_text())
    folder = shutil.copytree(RECORDED / name, scratch / name)
    save_file({x: drawn(x, shape) for x, shape in shapes.items()}, folder / "model.safetensors")
    return folder


def edited(name, scratch, tensors=None, **settings):
    """A copy of a folder with other settings. `tensors` changes a dict of them in place."""
    folder = shutil.copytree(RECORDED / name, scratch / name, dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | settings))
    if tensors:
        tensors(found := load_file(folder / "model.safetensors"))
        save_file(found, folder / "model.safetensors")
    return folder


def recorded(name):
    return load_file(RECORDED / name / "expected.safetensors")


def loader(*plugins, **settings):
    defaults = {"learning_rate": 1e-2, "weight_decay": DECAY}
    return context(AdamW, Pretrained, *plugins, **defaults | settings)


def tiny(name, *plugins, machine="numpy", **options):
    return loader(*plugins, machine=machine).pretrained(RECORDED / name, **options)


def rate_for(name):
    return 1e-2 if name in TINY else 1e-5


def text(pad=PAD, tokens=TOKENS):
    """A full row, and two that are padded on the right."""
    mask = np.arange(7) < np.array([[7], [4], [1]])
    return np.where(mask, np.random.default_rng(0).integers(3, tokens, mask.shape), pad), mask


def images(*shape):
    return (np.random.default_rng(0).normal(size=shape).astype(np.float32),)


def inputs_for(name):
    if "resnet" in name:
        return images(4, 3, 35, 41)
    if "vit" in name:
        return images(2, 3, 8, 8)
    return (*text(), text()[0] % 2) if name.startswith("bert") else text()


def prompt(length):
    return np.random.default_rng(length).integers(3, TOKENS, (1, length))


def padded_prompts():
    mask = np.arange(37) >= np.array([[0], [3], [33], [36]])
    return np.where(mask, np.random.default_rng(0).integers(3, TOKENS, mask.shape), PAD), mask


def scored(output, inputs):
    """The rows of an output that are not of padding, and a label for each."""
    is_per_token = len(inputs) > 1 and output.ndim == 3
    rows = output[np.nonzero(inputs[1])] if is_per_token else output.reshape(-1, output.shape[-1])
    return rows, np.random.default_rng(0).integers(0, rows.shape[1], len(rows))


def output_of(model, inputs):
    return scored(model(*inputs).predict(), inputs)[0]


def losses_of(model, inputs, steps=STEPS):
    loss = nn.cross_entropy(*scored(model(*inputs), inputs))
    return np.array([loss.train() for _ in range(steps)])


def assert_near(ours, theirs, tolerance=1e-4):
    """Relative to the largest value, where that is above 1."""
    bound = tolerance * max(1, np.abs(theirs).max())
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=bound)
