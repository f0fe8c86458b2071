"""Padding on either side, names of classes, and the files that travel with a model."""

import json
import shutil

import numpy as np
import pytest

from plugins_contrib import Pretrained
from tests.contrib.pretrained import cases
from tests.helpers import context


@pytest.mark.parametrize("classes", [None, 3])
@pytest.mark.parametrize("name", ["bert", "distilbert-token", "gpt2", "llama"])
def test_a_row_padded_on_the_left_gives_what_it_gives_alone(name, classes):
    model = context(Pretrained).pretrained(
        cases.RECORDED / name, classes=classes, head=None if classes else "none"
    )
    ids, mask = np.array([[4, 4, 5, 6, 7], [3, 4, 5, 6, 8]]), np.array([[0, 0, 1, 1, 1], [1] * 5])
    padded, alone = model(ids, mask).predict()[0], model(ids[:1, 2:]).predict()[0]
    np.testing.assert_allclose(padded[2:] if padded.ndim == 2 else padded, alone, atol=1e-5)


def test_names_of_classes_and_the_tokenizer_are_saved(tmp_path):
    source = shutil.copytree(cases.RECORDED / "bert", tmp_path / "source")
    (source / "tokenizer.json").write_text("{}")
    model = context(Pretrained).pretrained(source, classes=np.array(["spam", "ham"]))
    model.save_pretrained(tuned := tmp_path / "tuned")
    assert json.loads((tuned / "config.json").read_text())["id2label"] == {"0": "spam", "1": "ham"}
    assert (tuned / "tokenizer.json").read_text() == "{}"
    (tuned / "tokenizer.json").write_text("[]")
    model.save_pretrained(tuned)
    assert (tuned / "tokenizer.json").read_text() == "[]"
