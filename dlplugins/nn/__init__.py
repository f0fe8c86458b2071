"""Functions and models for neural networks. Functions take layers or plain arrays."""

from dlplugins.nn.activations import log_softmax, relu, sigmoid, softmax, tanh
from dlplugins.nn.convolution import conv2d
from dlplugins.nn.losses import cross_entropy, mse_loss
from dlplugins.nn.model import Model, Sequential

__all__ = [
    "Model",
    "Sequential",
    "conv2d",
    "cross_entropy",
    "log_softmax",
    "mse_loss",
    "relu",
    "sigmoid",
    "softmax",
    "tanh",
]
