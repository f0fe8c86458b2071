"""Exports, and compares ONNX Runtime with `predict`."""

import numpy as np
import onnx
import onnxruntime

from dlplugins.core.trees import flatten_tree
from dlplugins.onnx import export
from tests.helpers import context

PLAIN = context(machine="numpy")


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(shape).normal(size=shape).astype(dtype)


def leaves(tree):
    return flatten_tree(tree)[0]


class Exported:
    def __init__(self, model, example, folder, **options):
        self.model, self.path = model, folder / "model.onnx"
        export(model, example, self.path, **options)
        self.proto = onnx.load(self.path)
        onnx.checker.check_model(self.proto, full_check=True)
        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads = 1
        self.session = onnxruntime.InferenceSession(self.path, settings, ["CPUExecutionProvider"])

    @property
    def operators(self):
        return {node.op_type for node in self.proto.graph.node}

    def run(self, inputs):
        names = [each.name for each in self.session.get_inputs()]
        given = flatten_tree(inputs, lambda tree: isinstance(tree, list))[0]
        arrays = [np.array(x, order="C") for x in given if not isinstance(x, bool)]
        return self.session.run(None, dict(zip(names, arrays, strict=True)))

    def check(self, inputs, tolerance=1e-5):
        arguments = inputs if isinstance(inputs, tuple) else (inputs,)
        with np.errstate(all="ignore"):
            outputs = [PLAIN.constant(x) for x in leaves(self.model(*arguments))]
            expected = PLAIN.predict(outputs)
        assert_same(self.run(inputs), expected, tolerance)


def assert_same(found, expected, tolerance=1e-5, name=""):
    for ours, theirs in zip(found, map(np.asarray, expected), strict=True):
        if theirs.dtype.kind == "f":
            allowed = max(tolerance, 2 * np.finfo(theirs.dtype).eps)
            np.testing.assert_allclose(ours, theirs, allowed, allowed, err_msg=name, strict=True)
        else:
            np.testing.assert_array_equal(ours, theirs, err_msg=name, strict=True)
