"""Callers' frames, which stay in the form in which they came until their pixels are needed."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchlr.core.images import as_image, as_images, as_pixels
from torchlr.video.colour import to_opponent
from torchlr.video.filters import block_sums, shrink

Frame = Tensor | np.ndarray
"""One image in any type and layout that `as_image` takes."""


def checked(frames: Iterable[Any]) -> Iterator[Frame]:
    """The frames, refused unless they are grey or RGB and of one size."""
    if isinstance(frames, str):
        raise TypeError("frames must hold images; to read a file, pass torchlr.io.Frames(path)")
    form = first = None
    for number, frame in enumerate(frames):
        name = f"frame {number}"
        frame = frame if isinstance(frame, Tensor | np.ndarray) else as_image(frame, name)
        # Frames like the last have their values checked once reduced, which is quicker.
        if (frame.shape, frame.dtype) != form:
            form, shape = (frame.shape, frame.dtype), tuple(as_image(frame, name).shape)
            first = first or shape
            if shape[0] not in (1, 3):
                raise ValueError(f"frames must be grey or RGB, but have {shape[0]} channels")
            if shape != first:
                raise ValueError(f"{name} is {shape}, after {first}")
        yield frame


def whole_clip(frames: Any) -> list[Frame]:
    """The `checked` frames of a clip in memory, without a copy."""
    stacked = isinstance(frames, Tensor | np.ndarray) and frames.ndim == 4
    if not (stacked or isinstance(frames, list | tuple)) or not len(frames):
        frames = as_images(frames, "frames")
    return list(checked(frames))


def copies(frames: Iterable[Any], held: int) -> Iterator[Frame]:
    """The `checked` frames, copied, since cameras often reuse one buffer.

    The last `held` are kept, so that each copy takes over the memory of an old one. Freed all
    together, it would go back to the system, and cost more to get again than the copying does.
    """
    recent: deque[Frame] = deque(maxlen=held)
    for frame in checked(frames):
        recent.append(frame.clone() if isinstance(frame, Tensor) else frame.copy())
        yield recent[-1]


def floats(frame: Frame) -> Tensor:
    """A checked frame as floats (c, h, w)."""
    if isinstance(frame, Tensor) and frame.dtype == torch.float32 and frame.ndim == 3:
        return frame.contiguous() if len(frame) in (1, 3) else as_image(frame, "frames")
    return as_image(frame, "frames")


def eight_bit(frame: Frame) -> Tensor:
    """A copy (c, h, w) of a checked frame, as uint8."""
    if (pixels := as_pixels(frame)).dtype == torch.uint8:
        return pixels.clone()
    levels = floats(frame).detach().mul(255).add_(0.5).clamp_(0, 255)
    return levels.short().byte()  # In two steps, which is twice as fast.


def reduce(frames: Sequence[Frame], factor: int) -> Tensor:
    """The small copies (t, c, h, w), in opponent colours, on which all the work is done."""
    small = torch.stack([_shrunk(frame, factor) for frame in frames])
    return to_opponent(as_images(small, "frames"))


def _shrunk(frame: Frame, factor: int) -> Tensor:
    pixels, white = as_pixels(frame), 255 * factor**2
    if pixels.dtype != torch.uint8 or not 255 < white < 2**15:
        return shrink(floats(frame), factor)
    sums = block_sums(pixels.short(), factor)  # Twice as fast as floats of the full size.
    return sums.to(torch.float32, memory_format=torch.contiguous_format).div_(white)


def fingerprint(frame: Frame) -> Tensor:
    """Checksums of each row and column of the frame's bits, to tell whether it has changed."""
    pixels = as_pixels(frame).detach()
    in_order = pixels.movedim(0, -1) if pixels.stride(0) == 1 else pixels
    integers = getattr(torch, f"int{8 * pixels.itemsize}")
    bits = in_order.reshape(pixels.shape[1], -1).view(integers)
    return torch.cat([bits.sum(dim, dtype=integers) for dim in (0, 1)])
