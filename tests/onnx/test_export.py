"""What `export` takes, what it names, what it refuses, and what it leaves alone."""

import itertools
import subprocess
import sys
import tracemalloc
from types import SimpleNamespace

import numpy as np
import onnx
import pandas as pd
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

from dlplugins import (
    ArgumentError,
    Builtins,
    DeepLearning,
    MissingExtraError,
    ShapeError,
    State,
    Tape,
    TracingError,
    cond,
    instance,
    nn,
    operation,
    save,
    scan,
)
from dlplugins.onnx import ExportError, export
from tests.helpers import context
from tests.onnx.support import normal
from tests.training.runs import read_file

X = normal(4, 3)


def initializers(file):
    return {each.name: onnx.numpy_helper.to_array(each) for each in file.proto.graph.initializer}


class Named(nn.Model):
    def __init__(self, hp):
        self.body = nn.Sequential(hp.Dense(3, 3), hp.BatchNorm(3))
        self.again = self.body[0]

    def forward(self, x):
        return {"logits": self.again(self.body(x))}


def test_initializers_are_named_by_their_paths_and_tied_ones_are_once(exported, hp):
    model = Named(hp)
    model.body[1].running_mean = X[0]
    file = exported(model, X)
    expected = {path: weight.data for path, weight in model.weights().items()}
    expected |= {"body.1.running_mean": X[0], "body.1.running_var": np.ones(3)}
    found = {name: x for name, x in initializers(file).items() if not name.startswith("constant")}
    np.testing.assert_equal(found, expected)
    assert [each.name for each in file.proto.graph.output] == ["output_logits"]
    assert (file.proto.ir_version, file.proto.opset_import[0].version) == (9, 20)


def test_weights_of_one_name_stay_apart(exported, hp):
    first, second = hp.Dense(3, 3), hp.Dense(3, 3)
    file = exported(lambda x: second(first(x)), X, input_names="weight", output_names="bias")
    file.check(X)
    assert len(initializers(file)) == 4


@pytest.mark.parametrize(
    "example",
    [X.tolist(), list(X), np.asfortranarray(X), X[::-1], X.astype(">f4"), pd.DataFrame(X), X > 0],
    ids=["list", "rows", "fortran", "reversed", "big-endian", "pandas", "booleans"],
)
def test_an_example_is_any_array_and_gives_the_input_its_dtype(exported, hp, example):
    dtype = np.asarray(example).dtype.newbyteorder("=")
    exported(hp.Dense(3, 2), example).check(normal(7, 3).astype(dtype))


def test_inputs_may_be_trees_numbers_and_settings_with_no_batch_axis(exported):
    def model(parts, scale, negate):
        return (parts["rows"] @ parts["matrix"]) * (-scale if negate else scale)

    def inputs(batch, scale):
        return {"rows": normal(batch, 4), "matrix": normal(4, 4)}, scale, True

    file = exported(model, inputs(4, 2.0), batch_axes=({"rows": 0, "matrix": None}, None, None))
    file.check(inputs(9, 0.5))
    assert {each.name: each.shape for each in file.session.get_inputs()} == {
        "input_0_rows": ["batch", 4],
        "input_0_matrix": [4, 4],
        "input_1": [],
    }


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"input_names": ["a"]}, ArgumentError, "`input_names` needs a name for each"),
        ({"output_names": ["a", "b"]}, ArgumentError, "`output_names` needs a name for each"),
        ({"input_names": ["a", "b"], "output_names": "a"}, ArgumentError, "names of their own"),
        ({"batch_axes": (0,)}, ArgumentError, "`batch_axes` must follow"),
        ({"batch_axes": 2}, ShapeError, "out of range"),
        ({"batch_axes": (0, 1)}, ShapeError, "one batch size"),
        ({"batch_axes": (0, None)}, ExportError, "batch of 4, but not a batch of 3"),
    ],
)
def test_keywords_are_checked(exported, options, error, message):
    with pytest.raises(error, match=message):
        exported(np.add, (X, X), **options)


def test_a_model_that_does_not_take_its_example_raises_as_it_would(exported, hp):
    with pytest.raises(ShapeError, match=r"\(4, 3\) by \(5, 2\)"):
        exported(hp.Dense(5, 2), X)
    with pytest.raises(ArgumentError, match="a model or a function"):
        exported(X, X)


def test_a_bad_token_is_an_error_in_the_runtime_too(exported, hp):
    file = exported(hp.Embedding(5, 2), np.int32([1, 2]))
    for token in (-1, 5):
        with pytest.raises(InvalidArgument, match="out of data bounds"):
            file.run(np.int32([token]))


SETTINGS = SimpleNamespace(limits={"rows": 5e4}, scales={333: 2}, most=20_000)


def is_large(rows):
    return rows > SETTINGS.limits["rows"]


@operation
def singling(x):
    return -x if 3 * len(x) == 999 else x


BY_BATCH = {
    "loop": (lambda x: np.stack([row * 2 for row in x]), "another for a batch of 3"),
    "branch": (lambda x: x if len(x) < 500 else -x, "another for a batch of 500"),
    "limit": (lambda x: x[:256], "another for a batch of 257"),
    "one size": (lambda x: -x if len(x) == 7 else x, "another for a batch of 7"),
    # Python 3.14 keeps a function's first literal apart too, and export would try that size.
    "a set of sizes": (lambda x: -x if len(x) in {0, 33, 35} else x, "looks up"),
    "a large size": (lambda x: -x if len(x) > 20000 else x, "another for a batch of 20001"),
    "a setting": (lambda x: -x if is_large(x.shape[0]) else x, "another for a batch of 50001"),
    "arithmetic": (lambda x: -x if 3 * len(x) == 21 else x, "another for a batch of 7"),
    "a remainder": (lambda x: -x if len(x) % 997 == 500 else x, "another for a batch of 500"),
    "a float": (lambda x: -x if 0.5 * len(x) == 166.5 else x, "another for a batch of 333"),
    "an element count": (lambda x: -x if np.size(x) == 999 else x, "another for a batch of 333"),
    "a lookup": (lambda x: x * SETTINGS.scales.get(len(x), 1), "looks up"),
    "in an operation": (lambda x: singling(x), "another for a batch of 333"),
    "a plain number": (lambda x: -x if np.int64(len(x)) == 77 else x, "another for a batch of 77"),
    "the last rows": (lambda x: x[-SETTINGS.most :], "another for a batch of"),
    "chunks": (lambda x: sum(x for _ in range(1 + len(x) // SETTINGS.most)), "another for a"),
    "capped": (lambda x: x / min(len(x), 5000), "another for a batch of 5001"),
    "logarithm": (lambda x: x * np.log(len(x)), "A constant"),
    "identity": (lambda x: np.eye(len(x)) @ x, "A constant"),
    "fixed": (lambda x: x.reshape(4, 3), "not a batch of 3"),
    "squeeze": (lambda x: x[:, :1].squeeze(), "give that an axis"),
}


@pytest.mark.parametrize("name", BY_BATCH)
def test_other_uses_of_the_batch_size_are_refused_but_export_for_one_size(exported, name):
    model, message = BY_BATCH[name]
    with pytest.raises(ExportError, match=f"(?s){message}.*batch_axes=None"):
        exported(model, X)
    exported(model, X, batch_axes=None).check(X)


def test_numbers_that_are_no_batch_size_refuse_nothing_and_allocate_little(exported):
    def model(x):
        return x * 16_000_000 + np.arange(3 * len(x), dtype=np.float32).reshape(-1, 3) + 2**40

    tracer = sys.gettrace()
    tracemalloc.start()
    try:
        file = exported(model, X)
        assert tracemalloc.get_traced_memory()[1] < 50_000_000
    finally:
        tracemalloc.stop()
    assert sys.gettrace() is tracer
    file.check(normal(7, 3))


def test_python_integers_beyond_a_dtype_compare_as_in_numpy(exported):
    x = np.uint8([1, 44, 255])
    exported(lambda x: [x < 300, x == 300, x > -1, x * np.uint64(1) * (2**64 - 3)], x).check(x)


@pytest.mark.parametrize("batch_axes", [0, None])
def test_a_model_that_changes_between_calls_is_refused(exported, batch_axes):
    calls, counter = [], itertools.count()
    with pytest.raises(ExportError, match="from call to call"):
        exported(lambda x: calls.append(x) or x + len(calls), X, batch_axes=batch_axes)
    with pytest.raises(TracingError, match=r"next\(counter\)"):
        exported(lambda x: x + next(counter), X, batch_axes=batch_axes)


@operation(opaque=True)
def mystery(x):
    return x


class Boxed:
    pass


class Boxes(Builtins):
    @instance(Boxed)
    class BoxedDeepLearning(DeepLearning):
        Data = Delta = float

        def forward(self, boxed):
            return Tape(1.0, lambda delta: None)


@pytest.mark.parametrize(
    ("model", "name"),
    [
        (lambda hp, x: mystery(x), "`mystery`.*opaque"),
        (lambda hp, x: mystery(hp.constant(x)), "`mystery`.*opaque"),
        (lambda hp, x: scan(lambda c, row: (mystery(c + row), None), x[0], x), "`mystery`"),
        (lambda hp, x: cond(x.sum() > 0, mystery, np.sin, x), "`mystery`"),
        (lambda hp, x: np.linalg.inv(x.T @ x), "`inv`.*LAPACK"),
        (lambda hp, x: x + hp.random.normal(x.shape), "`normal`.*random"),
        (lambda hp, x: nn.dropout(x, training=True), "`uniform`.*dropout"),
        (lambda hp, x: x * hp.DoubleLayer(Boxed()), "`Boxed`.*instance"),
        (lambda hp, x: x if hp.constant(x).sum() > 0 else -x, "evaluate a layer.*cond"),
        (lambda hp, x: hp.constant(x).sum().train(), "train"),
        (lambda hp, x: x * hp.DoubleWeight(2.0), "make a weight"),
    ],
)
def test_a_refusal_names_the_cause_and_the_line_and_keeps_the_old_file(tmp_path, model, name):
    hp, path = context(Boxes, machine="numpy"), tmp_path / "model.onnx"
    path.write_bytes(b"old")
    with pytest.raises(ExportError, match=name) as caught:
        export(lambda x: model(hp, x), X, path)
    assert f"{__file__}:{model.__code__.co_firstlineno}:" in str(caught.value)
    assert {each: each.read_bytes() for each in tmp_path.iterdir()} == {path: b"old"}


def test_python_cannot_branch_on_an_input(exported):
    with pytest.raises(TracingError, match="cond"):
        exported(lambda x: x if x.sum() > 0 else -x, X)


def test_more_than_a_file_holds_is_refused(exported):
    huge = np.broadcast_to(np.float32(1), (3, 2**28))
    with pytest.raises(ExportError, match=r"3\.00 GiB"):
        exported(lambda x: x @ huge, X)


class Counting(nn.Model):
    calls = State(0)

    def __init__(self, hp):
        self.body = nn.Sequential(hp.Dense(3, 3), hp.BatchNorm(3), hp.Dropout())

    def forward(self, x):
        self.calls += 1
        return self.body(x)


def test_exporting_changes_no_weight_state_or_stream(exported, hp, tmp_path):
    model = Counting(hp)
    model(X).predict()
    before, after = tmp_path / "before", tmp_path / "after"
    save(before, model)
    exported(model, X)
    save(after, model)
    np.testing.assert_equal(read_file(after), read_file(before))


def test_without_onnx_the_error_says_how_to_install_it(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(MissingExtraError, match="pip install onnx"):
        export(np.tanh, X, tmp_path / "model.onnx")


def test_importing_does_not_import_onnx():
    code = "import sys, dlplugins, dlplugins.onnx; print('onnx' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"
