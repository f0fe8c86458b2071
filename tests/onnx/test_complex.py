"""Complex values within a model are exported as their parts. At its borders they are refused."""

import numpy as np
import pytest

from dlplugins import nn
from dlplugins.onnx import ExportError

X = np.random.default_rng(0).normal(size=(3, 200)).astype(np.float32)


def test_a_spectral_model_with_real_borders_is_exported(exported):
    def function(x):
        filtered = np.fft.irfft(np.fft.rfft(x) * np.exp(1j * np.arange(101, dtype=np.float32)))
        return abs(nn.stft(filtered, 16, window=np.hanning(16)) * 1j)

    exported(function, (X,)).check(X[:2])


def test_complex_borders_are_refused_by_name(exported, hp):
    w = hp.NDArrayWeight(np.ones(200, np.complex64))
    for function, x in [
        (np.fft.fft, X),
        (lambda x: abs(x * w), X),
        (abs, X * 1j),
        (lambda z: z, X * 1j),
    ]:
        with pytest.raises(ExportError, match="complex"):
            exported(function, (x,))
