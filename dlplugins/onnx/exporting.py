"""`export`: from a model and an example to a file."""

import os
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from dlplugins.builtins import Builtins
from dlplugins.core.errors import ArgumentError
from dlplugins.core.extras import import_extra
from dlplugins.core.factory import Factory
from dlplugins.core.origins import current_origin
from dlplugins.graph.cell import Cell, refuse_if_traced
from dlplugins.graph.locking import exclusively, in_order
from dlplugins.graph.node import Node
from dlplugins.graph.op import input_node
from dlplugins.graph.program import flatten
from dlplugins.nn.model import Model
from dlplugins.onnx.covering import Exported, for_any_size, for_one_size
from dlplugins.onnx.operators import ExportError
from dlplugins.onnx.sampling import Sampler
from dlplugins.onnx.signature import DynamicAxes, Names, Signature, chosen_names
from dlplugins.onnx.tracing import lowered_as_it_is, trace, watched
from dlplugins.training.replacing import destination, replace_file

# A protocol buffer holds 2 GiB, and the graph needs some of that.
_LARGEST_DATA = 2**31 - 2**24


def export(
    model: Callable[..., object],
    example: object,
    path: str | os.PathLike[str],
    *,
    input_names: Names = None,
    output_names: Names = None,
    batch_axes: object = 0,
    dynamic_axes: DynamicAxes = None,
) -> None:
    """Writes what `model(example).predict()` computes, for any batch size, as an ONNX file.

    `model` is a model or a function of layers. `example` is its input, or a tuple of its arguments;
    only shapes and dtypes matter. `batch_axes` is the batch axis of every input, or a tuple with
    one for each argument. None stands for no batch axis. There is a name for each array, in order.
    `dynamic_axes` frees further axes, as in `{"tokens": {1: "length"}}`. Equal names mean equal
    extents.

    What a file cannot express raises `ExportError`, and leaves `path` as it was.
    """
    onnx = import_extra("onnx", "Exporting a model")
    from dlplugins.onnx.writing import Writer

    refuse_if_traced("export a model")
    if not callable(model):
        raise ArgumentError(f"`export` takes a model or a function of layers, not {model!r}.")
    target = destination(path)
    signature = Signature(example, batch_axes, dynamic_axes, input_names)

    def serialised() -> bytes:
        exported = _located(partial(_exported, model, signature))
        outputs = chosen_names("output_names", output_names, exported.output_names)
        if twice := [name for name, n in Counter(signature.names + outputs).items() if n > 1]:
            raise ArgumentError(f"Inputs and outputs need names of their own, but {twice} repeat.")
        return bytes(Writer(_paths(model)).model(exported, signature, outputs).SerializeToString())

    weights = model.weights().values() if isinstance(model, Model) else ()
    content = exclusively(in_order(weight.source.domain for weight in weights), serialised)
    onnx.checker.check_model(content, full_check=True)
    replace_file(target, content)


def _exported(model: Callable[..., object], signature: Signature, like: Node | None) -> Exported:
    traced = partial(trace, model, signature, like)
    example = traced(signature.example)
    inputs = [input_node(each.spec) for each in signature.inputs]
    roots = lowered_as_it_is(example, inputs)
    held = {id(x.source): x for x in flatten(roots).inputs if x.source is not None}
    if (data_size := sum(x.size * x.dtype.itemsize for x in held.values())) > _LARGEST_DATA:
        raise ExportError(
            f"The model holds {data_size / 2**30:.2f} GiB of weights and constants, and an "
            "ONNX file holds less than 2 GiB. Export it in parts.",
            current_origin(),
        )
    if not signature.example:
        return for_one_size(example, traced({}), inputs, roots)
    return for_any_size(
        Sampler(traced, partial(watched, model, signature, like)), signature, example
    )


def _located(attempt: Callable[[Node | None], Exported]) -> Exported:
    """Inputs are bare nodes, which plugins see no more than they see arrays. But only layers note
    their line, so a refusal that has none is sought again with layers.
    """
    try:
        return attempt(None)
    except ExportError as error:
        refusal = error
    if refusal.origin is None:
        with suppress(Exception):
            try:
                attempt(Factory(Builtins).new().constant(0))
            except ExportError as error:
                refusal = error if error.origin else refusal
    raise refusal


def _paths(model: object) -> dict[Cell, str]:
    """The path of each weight, `State` and shared variable, if `model` is a model or its method."""
    model = getattr(model, "__self__", model)
    if not isinstance(model, Model):
        return {}
    parts = {"": model} | {f"{path}.": part for path, part in model.models().items()}
    members = [(at + name, x) for at, part in parts.items() for name, x in vars(part).items()]
    members = [(path, x.source if isinstance(x, Node) else x) for path, x in members]
    weights = {weight.source: path for path, weight in model.weights().items()}
    return {cell: path for path, cell in members if isinstance(cell, Cell)} | weights
