"""The one place where callers' images are checked and converted."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchlr import ops

MAX_CHANNELS_LAST = 4
MAX_MAGNITUDE = 4.0
"""Noise and highlights may leave [0, 1]; values beyond this are on another scale."""
_PILLOW_COLOUR = ("P", "PA", "RGBA", "RGBX", "CMYK", "YCbCr", "LAB", "HSV")


def as_image(image: Any, name: str = "image") -> Tensor:
    """One image as floats ``(c, h, w)``; also takes ``(h, w)``. See :func:`as_images`."""
    return _as_floats(as_pixels(image, name), name)


def as_pixels(image: Any, name: str = "image") -> Tensor:
    """One image as ``(c, h, w)`` in its own type, unchecked, and without a copy where possible."""
    tensor = _as_tensor(image, name)
    if tensor.ndim not in (2, 3):
        raise ValueError(f"{name} must have shape (c, h, w), not {tuple(tensor.shape)}")
    return _channels_first(tensor[None] if tensor.ndim == 2 else tensor)


def as_images(images: Any, name: str = "images", *, batched: bool = False) -> Tensor:
    """A stack of images as floats ``(n, c, h, w)``, float32 or wider, with white at 1.

    Takes a tensor or a NumPy array with channels first or last, or a list of tensors, arrays or
    Pillow images. Integers are scaled by their type's range. With ``batched``, ``(batch, n, c, h,
    w)`` passes too. The result may share memory with the input, so do not write to it.

    Raises:
        ValueError: for another shape, differing sizes, NaN, infinity or floats in 0-255. The
            message calls the input ``name``.

    >>> as_images(np.full((5, 8, 6, 3), 255, np.uint8)).mean((0, 2, 3))
    tensor([1., 1., 1.])
    """
    if isinstance(images, Sequence) and not isinstance(images, str):
        return _stack([as_image(image, f"{name}[{i}]") for i, image in enumerate(images)], name)
    tensor = _as_tensor(images, name)
    if tensor.ndim != 4 and not (batched and tensor.ndim == 5):
        shapes = "(n, c, h, w) or (batch, n, c, h, w)" if batched else "(n, c, h, w)"
        hint = "; grey images need a channel axis, as in x[:, None]" if tensor.ndim == 3 else ""
        raise ValueError(f"{name} must have shape {shapes}, not {tuple(tensor.shape)}{hint}")
    return _as_floats(_channels_first(tensor), name)


def _stack(images: list[Tensor], name: str) -> Tensor:
    if not images:
        raise ValueError(f"{name} is empty")
    for index, image in enumerate(images):
        if image.shape != images[0].shape:
            raise ValueError(
                f"{name} differ in size: {name}[0] is {tuple(images[0].shape)} but "
                f"{name}[{index}] is {tuple(image.shape)}"
            )
    return torch.stack(images)


def _as_tensor(data: Any, name: str) -> Tensor:
    if isinstance(data, Tensor):
        return data
    if (mode := getattr(data, "mode", None)) in _PILLOW_COLOUR:
        data = data.convert("RGBA" if mode == "P" else mode).convert("RGB")
    elif mode == "LA":
        data = data.convert("L")
    array = np.asarray(data)
    if array.dtype.kind not in "biuf":
        raise TypeError(
            f"{name} must be a tensor or an array of pixels, not {type(data).__name__}; "
            "torchlr.io reads files"
        )
    # Torch takes neither negative strides, foreign byte order nor read-only memory.
    return torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "W"]))


def _channels_first(images: Tensor) -> Tensor:
    channels_last = images.shape[-1] <= MAX_CHANNELS_LAST < images.shape[-3]
    return images.movedim(-1, -3) if channels_last else images


def _as_floats(images: Tensor, name: str) -> Tensor:
    if images.numel() == 0:
        raise ValueError(f"{name} is empty: its shape is {tuple(images.shape)}")
    if images.is_complex():
        raise TypeError(f"{name} must be real, not {images.dtype}")
    if images.is_floating_point():
        images = images.to(torch.promote_types(images.dtype, torch.float32))
        if ops.eager():
            _check_range(images, name)
        return images.contiguous()
    white = 1 if images.dtype == torch.bool else torch.iinfo(images.dtype).max
    floats = images.to(torch.float32, memory_format=torch.contiguous_format)
    if white > 2**16 and 0 < floats.max() < 2**16:
        raise ValueError(
            f"{name} would be black: {images.dtype} is scaled by its range, and the largest value "
            f"is {floats.max():.0f}; convert to uint8, or to floats in [0, 1]"
        )
    return floats.div_(white)


def _check_range(images: Tensor, name: str) -> None:
    low, high = torch.stack(images.detach().aminmax()).tolist()
    if not np.isfinite([low, high]).all():
        raise ValueError(f"{name} contains NaN or infinity")
    if max(-low, high) > MAX_MAGNITUDE:
        raise ValueError(
            f"float {name} must lie in [0, 1], but the values span {low:.4g} to {high:.4g}; "
            "divide by the value of white, such as 255"
        )
