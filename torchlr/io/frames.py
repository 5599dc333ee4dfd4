"""One reader for a video, a folder of pictures or a list of them."""

import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path

import torch
from torch import Tensor

from torchlr.io.pictures import PathLike, list_pictures, read_image
from torchlr.io.video import DEFAULT_RATE, VIDEO_SUFFIXES, decode_video, probe_video

Source = PathLike | Sequence[PathLike]


class Frames:
    """The frames of a source, decoded one at a time in constant memory, as often as asked.

    Args:
        source: a video file, a folder of pictures, or a list of pictures and folders.
        max_side: reduce larger frames to this many pixels on their longer side.

    Attributes:
        paths: the files that are read.
        is_video: whether they are one video rather than pictures.
        rate: frames per second; 25 for pictures.
        count: the number of frames. For a video it is the file's claim, or None without one.
    """

    def __init__(self, source: Source, max_side: int | None = None) -> None:
        given = [source] if isinstance(source, str | os.PathLike) else source
        self.paths: list[Path] = []
        for path in map(Path, given):
            if not path.exists():
                raise FileNotFoundError(f"{path} does not exist")
            self.paths += list_pictures(path) if path.is_dir() else [path]
        if not self.paths:
            raise ValueError("no files were given")
        self.max_side = max_side
        self.is_video = len(self.paths) == 1 and self.paths[0].suffix.lower() in VIDEO_SUFFIXES
        self.rate, self.count = (
            probe_video(self.paths[0]) if self.is_video else (DEFAULT_RATE, len(self.paths))
        )

    def __iter__(self) -> Iterator[Tensor]:
        return self._decode(range(sys.maxsize))

    def select(self, indices: Iterable[int]) -> Iterator[Tensor]:
        """Only the frames at ``indices``, in the source's order."""
        wanted = set(indices)
        return islice(self._decode(wanted), len(wanted))

    def name(self, index: int) -> str:
        """What to call a frame in a message."""
        return f"frame {index} of {self.paths[0]}" if self.is_video else str(self.paths[index])

    def _decode(self, wanted: range | set[int]) -> Iterator[Tensor]:
        if self.is_video:
            yield from decode_video(self.paths[0], self.max_side, wanted)
            return
        first = None
        for path in (path for index, path in enumerate(self.paths) if index in wanted):
            image = read_image(path, self.max_side)
            size = f"{image.shape[2]}x{image.shape[1]}"
            first = first or (path, size)
            if size != first[1]:
                raise ValueError(
                    f"pictures differ in size: {first[0]} is {first[1]} but {path} is {size}"
                )
            yield image


def read_frames(source: Source, max_side: int | None = None) -> Tensor:
    """All of :class:`Frames` as one tensor ``(n, 3, h, w)``."""
    return torch.stack(list(Frames(source, max_side)))
