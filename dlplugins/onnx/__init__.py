"""Writes models as ONNX files, for other runtimes to run."""

from dlplugins.onnx.exporting import export
from dlplugins.onnx.operators import ExportError

__all__ = ["ExportError", "export"]
