"""Callers' frames, which stay in the form in which they came until their pixels are needed."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchlr.core.images import as_image, as_images
from torchlr.video.colour import to_opponent
from torchlr.video.filters import shrink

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


def reduce(frames: Sequence[Frame], factor: int) -> Tensor:
    """The small copies (t, c, h, w), in opponent colours, on which all the work is done."""
    small = torch.stack([shrink(floats(frame), factor) for frame in frames])
    return to_opponent(as_images(small, "frames"))


def fingerprint(frame: Frame) -> int:
    """A hash of a grid of the frame's values, to tell that its buffer has been used again."""
    grid = tuple(slice(None, None, side // 16 + 1 if side > 3 else 3) for side in frame.shape)
    return hash(tuple(frame[grid].flatten().tolist()))
