"""Live comparisons with Transformers and timm, on real models and on what we save."""

import numpy as np
import pytest

from plugins_contrib import LoRA
from tests.contrib.pretrained import cases
from tests.contrib.pretrained.cases import assert_near, images, loader, losses_of, output_of

TEXT = [
    "sentence-transformers/all-MiniLM-L6-v2",
    "cross-encoder/ms-marco-MiniLM-L6-v2",
    "dslim/bert-base-NER",
    "google-bert/bert-base-uncased",
    "FacebookAI/roberta-base",
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "distilbert/distilgpt2",
    "HuggingFaceTB/SmolLM2-135M",
]
IMAGES = [
    "google/vit-base-patch16-224",
    "microsoft/resnet-50",
    "timm/resnet18.a1_in1k",
    "timm/resnet50.a1_in1k",
]
RATE = 1e-5


@pytest.fixture
def peers():
    return pytest.importorskip("tests.contrib.pretrained.peers")


def real_inputs(peers, name):
    if name in IMAGES:
        return images(2, 3, 224, 224)
    tokenizer = peers.transformers.AutoTokenizer.from_pretrained(name, padding_side="right")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    texts = ["The museum in Paris opens at nine, and it closes early on Sundays.", "A dull film."]
    encoded = tokenizer(texts, padding=True, return_tensors="np")
    return encoded["input_ids"], encoded["attention_mask"]


def assert_loads_there(peers, model, inputs, folder):
    model.save_pretrained(folder)
    theirs = peers.load(folder, may_lack="pooler")
    assert_near(output_of(model, inputs), peers.output_of(theirs, inputs))


@pytest.mark.parametrize("name", TEXT + IMAGES)
def test_real_models_predict_train_and_save_as_in_torch(name, peers, tmp_path):
    model = loader(learning_rate=RATE).pretrained(name, dropout=0)
    theirs, inputs = peers.load(name), real_inputs(peers, name)
    assert_near(output_of(model, inputs), peers.output_of(theirs, inputs))
    if model.config.get("architectures") in (["GPT2LMHeadModel"], ["LlamaForCausalLM"]):
        prompts = [np.stack([x[0], np.roll(x[1], -inputs[1][1].sum())]) for x in inputs]
        expected = peers.generated(theirs, *prompts, max_new_tokens=20)
        np.testing.assert_array_equal(model.generate(*prompts), expected)
    tolerance = 1e-3 if "resnet" in name else 1e-4  # Statistics of two images magnify rounding.
    assert_near(losses_of(model, inputs), peers.losses_of(theirs, inputs, RATE), tolerance)
    assert_loads_there(peers, model, inputs, tmp_path)


@pytest.mark.parametrize("name", cases.NAMES)
def test_recordings_hold_and_every_head_loads_in_torch(name, peers, tmp_path):
    folder, inputs = cases.folder_of(name, tmp_path), cases.inputs_for(name)
    if name in cases.TINY:
        assert_near(peers.output_of(peers.load(folder), inputs), cases.recorded(name)["output"])
    variants = [{}, {"classes": 4}, {"head": "none"}]
    variants += [{"classes": 4, "head": "token"}] * (len(inputs) > 1)
    for at, options in enumerate(variants):
        for plugins in ([], [LoRA]) if "resnet" not in name else ([],):
            hp = loader(*plugins, machine="numpy", learning_rate=cases.rate_for(name))
            losses_of(model := hp.pretrained(folder, **options), inputs, steps=2)
            assert_loads_there(peers, model, inputs, tmp_path / f"{at} {len(plugins)}")


@pytest.mark.parametrize(
    ("architecture", "arguments"),
    [
        ("resnet14t", {"in_chans": 1, "drop_rate": 0.1}),
        ("resnet18d", {}),
        ("resnet26t", {}),
        ("resnet34", {"num_classes": 0}),
        ("resnet50c", {}),
        ("resnet50s", {}),
        ("resnext50_32x4d", {}),
        ("resnext50d_32x4d", {}),
        ("wide_resnet50_2", {"num_classes": 7}),
        ("vit_tiny_patch16_224", {}),
        ("vit_small_patch32_224", {"img_size": (64, 96), "in_chans": 2, "num_classes": 0}),
        ("deit_tiny_patch16_224", {"drop_path_rate": 0.1, "num_classes": 7}),
    ],
)
def test_timms_architectures_match_torch(architecture, arguments, peers, tmp_path):
    theirs = peers.save_timm(architecture, tmp_path, **arguments)
    size = (45, 67) if "res" in architecture else arguments.get("img_size", (224, 224))
    inputs, hp = images(2, arguments.get("in_chans", 3), *size), loader(machine="numpy")
    assert_near(output_of(hp.pretrained(tmp_path), inputs), peers.output_of(theirs, inputs))
    assert_loads_there(peers, hp.pretrained(tmp_path, classes=3), inputs, tmp_path / "saved")
