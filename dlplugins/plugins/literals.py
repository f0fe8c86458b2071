"""Instances for plain numbers and arrays, which have nothing to train."""

from typing import ClassVar

import numpy as np

from dlplugins.core.typeclass import DeepLearning, Tape, instance
from dlplugins.graph.arrays import snapshot
from dlplugins.plugins.tapes import Tapes


class Literal(DeepLearning):
    Data: ClassVar[object] = object
    Delta: ClassVar[object] = object

    def forward(self, literal: object, /) -> Tape:
        data = literal if np.isscalar(literal) else snapshot(literal)
        return Tape(data, lambda delta: None)


class FloatLiterals(Tapes):
    @instance(np.float32)
    class FloatDeepLearning(Literal):
        Data = Delta = np.float32


class DoubleLiterals(Tapes):
    @instance(float, int, complex, np.float64, np.integer, np.bool_)
    class DoubleDeepLearning(Literal):
        Data = Delta = float


class NDArrayLiterals(Tapes):
    @instance(np.ndarray, np.complexfloating)
    class NDArrayDeepLearning(Literal):
        Data = Delta = np.ndarray
