"""Models that return a derivative, as one of forces or of saliency does."""

import numpy as np
import pytest

from dlplugins import grad, nn, recompute
from dlplugins.onnx.constants import is_same
from tests.onnx.support import PLAIN, Exported, normal

MODELS = {
    "layer norm": lambda: PLAIN.LayerNorm(8),
    "attention": lambda: lambda x: nn.attention(x, x, x),
    "transformer": lambda: PLAIN.TransformerBlock(8, 2, dropout=0.1, causal=True),
    "recomputed": lambda: recompute(PLAIN.TransformerBlock(8, 2, causal=True)),
}


@pytest.mark.parametrize("is_free", [False, True], ids=["fixed", "free"])
@pytest.mark.parametrize("name", MODELS)
def test_a_gradient_over_a_long_sequence(name, is_free, tmp_path):
    first, model = PLAIN.Dense(8, 8), MODELS[name]()

    def slope(x):
        return grad(np.sin(model(x := first(x))).sum(), x)

    axes = {"input": {1: "length"}} if is_free else None
    exported = Exported(slope, normal(2, 200, 8), tmp_path, dynamic_axes=axes)
    for length in (5, 260) if is_free else (200,):
        exported.check(normal(3, length, 8), 1e-4)


def test_filled_constants_are_compared_without_being_made():
    zeros, ones = (np.broadcast_to(np.float32(x), (10**6, 10**6)) for x in (0, 1))
    assert is_same(zeros, zeros[::-1])
    assert not is_same(zeros, ones)
    assert not is_same(zeros[:2, :2], np.array([[0, 0], [0, 1]], np.float32))
