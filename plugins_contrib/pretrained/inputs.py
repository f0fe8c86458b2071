"""Checks tokens, masks and images, as users hold them."""

from typing import Any

import numpy as np

from dlplugins import ArgumentError, DTypeError, ShapeError


def _array(given: Any, name: str) -> Any:
    if hasattr(given, "__array_function__") and given.dtype != object:  # An array or a layer.
        return given
    if hasattr(given, "keys") and "input_ids" in given:
        raise ArgumentError('Pass `encoded["input_ids"]` and `encoded["attention_mask"]` apart.')
    if any(hasattr(x, "type_ids") for x in (given[:1] if isinstance(given, list) else [given])):
        raise DTypeError("Pass a list of each encoding's `.ids`, and one of its `.attention_mask`.")
    try:
        array = np.asarray(given)
        return np.array(array.tolist()) if array.dtype == object else array
    except ValueError:
        raise ShapeError(
            f"The rows of `{name}` differ in length. Pad them and pass a mask, or use "
            "`Dataset(..., pad_value=0)`."
        ) from None


def as_tokens(given: Any, name: str, like: Any = None) -> Any:
    """`like` is the ids, if these are a mask or types for them."""
    tokens = _array(given, name)
    if 0 not in tokens.shape and tokens.dtype.kind not in ("iu" if like is None else "iub"):
        raise DTypeError(f"`{name}` must be integers, as a tokenizer gives, not {tokens.dtype}.")
    if tokens.ndim != 2 or not tokens.shape[1]:
        raise ShapeError(
            f"`{name}` must be (batch, length), with a token at least, not {tokens.shape}."
        )
    if like is not None and tokens.shape != like.shape:
        raise ShapeError(
            f"`{name}` must have the shape of `ids`, {like.shape}, not {tokens.shape}."
        )
    return tokens


def as_mask(given: Any, ids: Any) -> Any:
    if given is None:
        return None
    mask = _array(given, "mask")
    if mask.dtype != bool:
        if isinstance(mask, np.ndarray) and not np.all((mask == 0) | (mask == 1)):
            raise ArgumentError(
                "`mask` must be true or 1 on real tokens, and false or 0 on padding."
            )
        mask = mask != 0
    return as_tokens(mask, "mask", like=ids)


def as_images(given: Any, channels: int, size: tuple[int, int] | None = None) -> Any:
    images = _array(given, "images")
    height, width = size or ("height", "width")
    if images.ndim != 4 or images.shape[1] != channels or size not in (None, images.shape[2:]):
        raise ShapeError(
            f"This model takes images of shape (batch, {channels}, {height}, {width}), "
            f"and not {images.shape}."
        )
    if images.dtype.kind != "f":
        raise DTypeError(
            f"This model takes normalised floats, and not {images.dtype}. Divide by 255, subtract "
            "the mean that it was trained with, and divide by the standard deviation."
        )
    return images
