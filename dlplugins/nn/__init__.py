"""Functions and models for neural networks. Functions take layers or plain arrays."""

from dlplugins.nn import init
from dlplugins.nn.activations import (
    elu,
    erf,
    gelu,
    leaky_relu,
    log_softmax,
    logsumexp,
    mish,
    one_hot,
    relu,
    sigmoid,
    silu,
    softmax,
    softplus,
    sparsemax,
    tanh,
)
from dlplugins.nn.attending import attention
from dlplugins.nn.classification import accuracy, cross_entropy, nll_loss
from dlplugins.nn.convolution import conv1d, conv2d, conv_transpose2d
from dlplugins.nn.ctc import ctc_loss
from dlplugins.nn.losses import (
    binary_cross_entropy,
    binary_cross_entropy_with_logits,
    cosine_similarity,
    huber_loss,
    kl_div,
    l1_loss,
    mse_loss,
)
from dlplugins.nn.model import Model, Sequential
from dlplugins.nn.normalization import batch_norm, dropout, group_norm, layer_norm, rms_norm
from dlplugins.nn.pooling import (
    avg_pool1d,
    avg_pool2d,
    global_avg_pool,
    interpolate,
    max_pool1d,
    max_pool2d,
    upsample,
)
from dlplugins.nn.rotating import rotary

__all__ = [
    "Model",
    "Sequential",
    "accuracy",
    "attention",
    "avg_pool1d",
    "avg_pool2d",
    "batch_norm",
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
    "conv1d",
    "conv2d",
    "conv_transpose2d",
    "cosine_similarity",
    "cross_entropy",
    "ctc_loss",
    "dropout",
    "elu",
    "erf",
    "gelu",
    "global_avg_pool",
    "group_norm",
    "huber_loss",
    "init",
    "interpolate",
    "kl_div",
    "l1_loss",
    "layer_norm",
    "leaky_relu",
    "log_softmax",
    "logsumexp",
    "max_pool1d",
    "max_pool2d",
    "mish",
    "mse_loss",
    "nll_loss",
    "one_hot",
    "relu",
    "rms_norm",
    "rotary",
    "sigmoid",
    "silu",
    "softmax",
    "softplus",
    "sparsemax",
    "tanh",
    "upsample",
]
