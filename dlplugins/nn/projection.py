"""A linear map whose weight is in PyTorch's layout."""

from dlplugins.core.errors import ShapeError
from dlplugins.ops.elementwise import floating
from dlplugins.ops.products import matmul
from dlplugins.plugins.differentiable import Data, Output


def linear(input: Data, weight: Data, bias: Data | None = None) -> Output:
    """`input @ weight.T + bias`. Unlike a `Dense` model's, `weight` is (outputs, inputs)."""
    x, weight = floating(input), floating(weight)
    if weight.ndim not in (1, 2) or x.shape[-1:] != weight.shape[-1:]:
        raise ShapeError(
            f"linear needs an input of (..., inputs) and a weight of (outputs, inputs), not {x.shape} "
            f"and {weight.shape}. A `Dense` model's weight is the transpose of that."
        )
    out = matmul(x, weight.T)
    if bias is None:
        return out
    if (bias := floating(bias)).shape not in ((), (1,), weight.shape[:-1]):
        raise ShapeError(
            f"linear's bias must have the shape {weight.shape[:-1]}, not {bias.shape}."
        )
    return out + bias
