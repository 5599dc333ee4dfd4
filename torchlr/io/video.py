"""Video files, one frame at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING, Self

import numpy as np
import torch
from torch import Tensor

from torchlr.core.images import as_image
from torchlr.io.pictures import PathLike, fit_within, to_bytes

if TYPE_CHECKING:
    from av import VideoFrame, VideoStream
    from av.container import InputContainer

DEFAULT_RATE = 25.0
BT_601 = 6
"""FFmpeg's code for the matrix it converts RGB with; untagged, players assume BT.709 for HD."""
VIDEO_SUFFIXES = frozenset(
    {".3gp", ".asf", ".avi", ".dv", ".flv", ".gif", ".h264", ".m2ts", ".m4v", ".mjpeg", ".mjpg"}
    | {".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts", ".mxf", ".ogv", ".ts", ".vob", ".webm"}
    | {".wmv", ".y4m"}
)


@contextmanager
def _open_video(path: Path) -> Iterator[tuple["InputContainer", "VideoStream"]]:
    import av

    try:
        # An absolute path, since FFmpeg reads "12:30.mp4" as a protocol and a name.
        with av.open(str(path.absolute()), metadata_errors="ignore") as container:
            if not container.streams.video:
                raise ValueError(f"{path} holds no video")
            yield container, container.streams.video[0]
    except av.FFmpegError as error:
        raise ValueError(f"cannot read {path} as a video: {error.strerror}") from error


def probe_video(path: Path) -> tuple[float, int | None]:
    """Frames per second, and the number of frames if the file states it or its duration."""
    with _open_video(path) as (container, stream):
        rate = float(stream.average_rate or stream.guessed_rate or DEFAULT_RATE)
        return rate, stream.frames or round((container.duration or 0) / 1e6 * rate) or None


def decode_video(path: Path, max_side: int | None, wanted: range | set[int]) -> Iterator[Tensor]:
    """The frames whose indices are in ``wanted``, upright and all of the first frame's size."""
    with _open_video(path) as (container, stream):
        stream.thread_type = "AUTO"
        size = None
        for index, frame in enumerate(_intact_frames(path, container, stream)):
            size = size or fit_within(frame.width, frame.height, max_side)
            if index in wanted:
                rgb = frame.reformat(*size, format="rgb24", interpolation="AREA").to_ndarray()
                pixels = torch.from_numpy(rgb).permute(2, 0, 1)
                yield as_image(pixels.rot90(round(frame.rotation / 90), (1, 2)))
    if size is None:
        raise ValueError(f"{path} holds no frames")


def _intact_frames(
    path: Path, container: "InputContainer", stream: "VideoStream"
) -> Iterator["VideoFrame"]:
    """Every frame, then an error if the file stops short, which FFmpeg does not report."""
    seconds = 0.0
    for packet in container.demux():
        if packet.pts is not None and packet.time_base:
            seconds = max(seconds, float((packet.pts + (packet.duration or 0)) * packet.time_base))
        if packet.stream.index == stream.index:
            if packet.is_corrupt:
                raise ValueError(f"{path} is truncated or damaged at {seconds:.1f} s")
            yield from stream.decode(packet)
    stated = (container.duration or 0) / 1e6
    if 0 < seconds < 0.95 * stated - 0.5:
        raise ValueError(f"{path} is truncated: it ends at {seconds:.1f} s of {stated:.1f} s")


class VideoWriter:
    """Write H.264 frame by frame. Leaving the ``with`` block in any way leaves a playable file.

    Frames are as for :func:`write_image`. Players need even sides, so an odd side gains a copy of
    its last row or column.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder, VideoWriter(f"{folder}/a.mp4", 30) as video:
    ...     video.write(torch.rand(3, 48, 64))
    """

    def __init__(self, path: PathLike, rate: float = DEFAULT_RATE) -> None:
        import av

        self._container = av.open(str(Path(path).absolute()), "w")
        self._stream = self._container.add_stream(
            "libx264", Fraction(rate).limit_denominator(1001), {"crf": "20", "preset": "veryfast"}
        )
        self._stream.pix_fmt = "yuv420p"
        self._stream.colorspace = BT_601
        self._stream.thread_type = "AUTO"
        self._size: tuple[int, ...] | None = None

    def write(self, image: Tensor) -> None:
        """Append one frame."""
        import av

        pixels = np.atleast_3d(to_bytes(image))
        height, width, channels = pixels.shape
        if self._size is None:
            self._size = height, width
            self._stream.height, self._stream.width = height + height % 2, width + width % 2
        if (height, width) != self._size:
            raise ValueError(f"frames differ in size: {self._size}, then {(height, width)}")
        if height % 2 or width % 2 or channels == 1:
            pixels = np.pad(pixels, ((0, height % 2), (0, width % 2), (0, 3 - channels)), "edge")
        self._container.mux(self._stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))

    def close(self) -> None:
        """Encode the frames still held back, and finish the file."""
        if self._size is not None:
            self._size = None
            self._container.mux(self._stream.encode())
        self._container.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
