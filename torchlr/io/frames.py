"""One reader for a video, a folder of pictures or a list of them."""

import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path

import torch
from torch import Tensor

from torchlr.core.limits import require_memory
from torchlr.io.pictures import (
    PICTURE_SUFFIXES,
    PathLike,
    decode_pages,
    list_pictures,
    probe_pages,
    read_image,
)
from torchlr.io.video import DEFAULT_RATE, VIDEO_SUFFIXES, decode_video, index_video, probe_video

Source = PathLike | Sequence[PathLike]


class Frames:
    """The frames of a source, decoded one at a time in constant memory, as often as asked.

    Args:
        source: a video, animation or TIFF stack; or a folder or a list of pictures and folders.
        max_side: reduce larger frames to this many pixels on their longer side.

    Attributes:
        paths: the files that are read.
        is_video: whether they are one file of several frames, rather than pictures.
        rate: frames per second; 25 for pictures.
        count: the number of frames. For a video it is the file's claim, or None without one,
            until `index` is called.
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
        self.max_side, self._keys = max_side, dict[int, int]()
        suffixes = [path.suffix.lower() for path in self.paths]
        videos = [suffix in VIDEO_SUFFIXES - PICTURE_SUFFIXES for suffix in suffixes]
        if any(videos) and len(videos) > 1:
            raise ValueError(f"{self.paths[videos.index(True)]} is a video, so give it alone")
        rate: float | None = None
        self.count: int | None = len(self.paths)
        self._paged = False
        if videos[0]:
            rate, self.count = probe_video(self.paths[0])
        elif len(self.paths) == 1:
            rate, self.count = probe_pages(self.paths[0])
            self._paged = self.count > 1
        self.rate, self.is_video = rate or DEFAULT_RATE, videos[0] or self._paged

    def __iter__(self) -> Iterator[Tensor]:
        return self._decode(range(sys.maxsize))

    def index(self) -> int:
        """The true number of frames. It reads a video once, and then `select` skips ahead."""
        if self.is_video and not self._paged:
            self.count, self._keys = index_video(self.paths[0])
        return self.count or 0

    def select(self, indices: Iterable[int]) -> Iterator[Tensor]:
        """Only the frames at ``indices``, in the source's order."""
        wanted = set(indices)
        return islice(self._decode(wanted, min(wanted, default=0)), len(wanted))

    def name(self, index: int) -> str:
        """What to call a frame in a message."""
        return f"frame {index} of {self.paths[0]}" if self.is_video else str(self.paths[index])

    def _decode(self, wanted: range | set[int], lowest: int = 0) -> Iterator[Tensor]:
        if self.is_video and not self._paged:
            key = max((key for key in self._keys.items() if 0 < key[0] <= lowest), default=None)
            yield from decode_video(self.paths[0], self.max_side, wanted, key)
            return
        indices = [index for index in range(self.count or 0) if index in wanted]
        if self._paged:
            images = decode_pages(self.paths[0], self.max_side, indices)
        else:
            images = (read_image(self.paths[index], self.max_side) for index in indices)
        first = None
        for index, image in zip(indices, images, strict=True):
            name, size = self.name(index), f"{image.shape[2]}x{image.shape[1]}"
            first = first or (name, size)
            if size != first[1]:
                raise ValueError(
                    f"pictures differ in size: {first[0]} is {first[1]} but {name} is {size}"
                )
            yield image


def read_frames(source: Source, max_side: int | None = None) -> Tensor:
    """All of :class:`Frames` as one tensor ``(n, 3, h, w)``."""
    frames, images = Frames(source, max_side), []
    for image in frames:
        images.append(image)
        require_memory(
            2 * image.nbytes * max(len(images), frames.count or 0),
            "lower max_side, or take one frame at a time from torchlr.io.Frames",
        )
    return torch.stack(images)
