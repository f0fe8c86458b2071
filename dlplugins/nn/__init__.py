"""Functions and models for neural networks. Functions take layers or plain arrays."""

from dlplugins.nn.activations import (
    erf,
    log_softmax,
    logsumexp,
    one_hot,
    relu,
    sigmoid,
    softmax,
    softplus,
    tanh,
)
from dlplugins.nn.convolution import conv2d
from dlplugins.nn.losses import cross_entropy, mse_loss
from dlplugins.nn.model import Model, Sequential

__all__ = [
    "Model",
    "Sequential",
    "conv2d",
    "cross_entropy",
    "erf",
    "log_softmax",
    "logsumexp",
    "mse_loss",
    "one_hot",
    "relu",
    "sigmoid",
    "softmax",
    "softplus",
    "tanh",
]
