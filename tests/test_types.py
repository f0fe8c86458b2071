"""What mypy tells a user: nothing about the manual's examples, and the line of each mistake."""

import os
import re
import subprocess
import sys

import pytest

from dlplugins import Builtins, Factory, Layer, Weight
from tests.test_docs import PAGES, ROOT, blocks

SETTINGS = """
[mypy]
check_untyped_defs = True
follow_imports = silent

[mypy-cupy.*,llvmlite.*,onnxruntime.*,scipy.*,sklearn.*]
ignore_missing_imports = True
"""

SETUP = """
import numpy as np

from dlplugins import Builtins, Dataset, Factory, Layer, Models, Weight, Weights, nn
from plugins_contrib import Adam

class Scaled(nn.Model):
    def forward(self, x: Layer, factor: float = 2.0) -> Layer:
        return x * factor

def penalty(weight: Weight) -> Layer:
    return (weight * weight).sum()

hp = Factory(Builtins, Adam).new()
x, y = np.ones((4, 3)), np.arange(4)
dense, weight = hp.Dense(3, 4), hp.NDArrayWeight(np.ones((3, 4)))
model = nn.Sequential(dense, nn.relu)
trainer = hp.Trainer(model, nn.cross_entropy)
"""

RIGHT = [
    "hp.learning_rate = 1e-4",
    "penalty(weight).train()",
    "np.mean(np.tanh(x @ weight)).train()",
    "np.sum(np.ones(4) * weight).train()",
    "(np.ones(4) * weight).predict()",
    "abs(-weight).T[0].reshape(2, -1).predict()",
    "Scaled()(weight, factor=3).train()",
    "array: np.ndarray = nn.softmax(x)",
    "(2 * nn.softmax(dense(x).predict())).tolist()",
    "np.mean(nn.relu(weight)).train()",
    "np.mean((model(x) - x) ** 2).train()",
    "np.mean(dense.weight).train()",
    "np.tanh(hp.constant(x)).predict()",
    "hp.Layer(np.stack([weight, weight])).train()",
    "assert isinstance(held := dense.weight, Adam.Weight) and held.first_moment.any()",
    "nn.mse_loss([weight.sum(), 1.0], (0, 1)).train()",
    "nn.conv2d(x, weight, stride=(1, np.int64(2)), padding='same')",
    "hp.LSTM(3, 4)(x, lengths=[1, 2])[0].predict()",
    "nn.Sequential(model, Scaled(), np.tanh)",
    "class Wide(Models.Dense): ...",
]

WRONG = {
    "nn.cross_entropy(model(x), y).trian()": "trian",
    "hp.constant(x).sum().trian()": "trian",
    "model(x).predcit()": "predcit",
    "(2 * dense(x) + 1).mean().trian()": "trian",
    "(weight * 2).data": "data",
    "weight.dta": "dta",
    "weight.trainabel = False": "trainabel",
    "dense.weight.dta": "dta",
    "model.weights()['0.weight'].dta": "dta",
    "penalty(dense(x))": "arg-type",
    "weight.sum().train(onyl=model)": "onyl",
    "nn.softmax(x, dim=1)": "dim",
    "nn.relu(model)": "arg-type",
    "nn.cross_entropy(x, y, reduction='average')": "arg-type",
    "nn.max_pool2d(x, 2.5)": "arg-type",
    "nn.init.he_normal(gian=2)": "gian",
    "hp.Dense(3, '4')": "arg-type",
    "hp.Conv2d(3, 4, kernel=3)": "kernel",
    "hp.seed = 'zero'": "assignment",
    "dense(x, training=True)": "training",
    "Scaled()(weight, factor='2')": "arg-type",
    "hp.Trainer(nn.cross_entropy, model)": "arg-type",
    "hp.Trainer(model, nn.cross_entropy, metric=[nn.accuracy])": "metric",
    "trainer.fit(Dataset(x, y, batch_size=2), epoch=3)": "epoch",
    "trainer.fit(Dataset(x, y, batch_size=2), epochs=2.5)": "arg-type",
    "class Late(Weights.Optimizer): stage = 3": "assignment",
}
STATEMENTS = [*SETUP.splitlines(), *RIGHT, *WRONG]
EXAMPLES = {f"page_{page.stem}": page for page in PAGES if blocks(page, "python")}


def as_module(page):
    """Its examples, each on the lines that it has on the page."""
    code = ""
    for block in blocks(page, "python"):
        code += "\n" * (block.string.count("\n", 0, block.start(2)) - code.count("\n")) + block[2]
    return code


@pytest.fixture(scope="module")
def errors(tmp_path_factory):
    """`(module, line, message)` for each, from one run of mypy."""
    folder = tmp_path_factory.mktemp("types")
    modules = {name: as_module(page) for name, page in EXAMPLES.items()}
    modules["statements"] = "\n".join(STATEMENTS)
    for name, code in modules.items():
        (folder / f"{name}.py").write_text(code, encoding="utf-8")
    (folder / "mypy.ini").write_text(SETTINGS)
    run = subprocess.run(
        [sys.executable, "-m", "mypy", "."],
        cwd=folder,
        env=os.environ | {"MYPYPATH": str(ROOT)},
        capture_output=True,
        text=True,
    )
    assert f"(checked {len(modules)} source files)" in run.stdout, run.stdout + run.stderr
    found = re.findall(r"^(\w+)\.py:(\d+): error: (.*)", run.stdout, re.MULTILINE)
    return [(module, int(line), message) for module, line, message in found]


def test_the_manual_passes_and_only_mistakes_are_reported(errors):
    on_pages = [error for error in errors if error[0] != "statements"]
    assert on_pages == []
    reported = [(STATEMENTS[line - 1], message) for _, line, message in errors]
    assert [pair for pair in reported if pair[0] not in WRONG] == []
    caught = {code for code, message in reported if WRONG[code] in message}
    assert set(WRONG) - caught == set()


def test_the_types_hold_at_run_time_in_any_context():
    weight = Factory(Builtins).new().DoubleWeight(1.0)
    assert isinstance(weight, Weight) and isinstance(weight, Layer)
    assert isinstance(weight * 2, Layer) and not isinstance(weight * 2, Weight)
