"""Video files, one frame at a time."""

import functools
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from torch import Tensor

from torchlr.core.images import as_image
from torchlr.io.pictures import PathLike, fit_within, to_bytes

if TYPE_CHECKING:
    from av import Packet, VideoFrame, VideoStream
    from av.container import InputContainer
    from av.filter import Graph

DEFAULT_RATE = 25.0
KEPT_TONE_MAPS = 8
BT_601 = 6
"""FFmpeg's code for the matrix it converts RGB with; untagged, players assume BT.709 for HD."""
HDR_CURVES = (16, 18)
"""FFmpeg's codes for PQ and for HLG, which phones record by default."""
VIDEO_SUFFIXES = frozenset(
    {".3gp", ".asf", ".avi", ".dv", ".flv", ".gif", ".h264", ".m2ts", ".m4v", ".mjpeg", ".mjpg"}
    | {".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts", ".mxf", ".ogv", ".ts", ".vob", ".webm"}
    | {".wmv", ".y4m", ".264", ".265", ".3g2", ".dav", ".h265", ".hevc", ".lrv", ".m2v", ".qt"}
    | {".divx", ".f4v", ".mod", ".ogg", ".rm", ".rmvb"}
)


@contextmanager
def _open_video(path: Path) -> Iterator[tuple["InputContainer", "VideoStream"]]:
    import av

    try:
        # An absolute path, since FFmpeg reads "12:30.mp4" as a protocol and a name.
        with av.open(str(path.absolute())) as container:
            if not container.streams.video:
                raise ValueError(f"{path} holds no video")
            yield container, container.streams.video[0]
    except av.FFmpegError as error:
        raise ValueError(f"cannot read {path} as a video: {error.strerror}") from error
    except UnicodeDecodeError:
        raise ValueError(f"{path} has tags that are not UTF-8, which need PyAV 19") from None


def probe_video(path: Path) -> tuple[float, int | None]:
    """Frames per second, and the number of frames if the file states it or its duration."""
    with _open_video(path) as (container, stream):
        rate = float(stream.average_rate or stream.guessed_rate or DEFAULT_RATE)
        return rate, stream.frames or round((container.duration or 0) / 1e6 * rate) or None


def index_video(path: Path) -> tuple[int, dict[int, int]]:
    """The true number of frames, and the timestamp of each key frame by its index."""
    count, keys = 0, {}
    with _open_video(path) as (container, stream):
        for count, frame in enumerate(_intact_frames(path, container, stream), 1):
            if frame.key_frame and frame.pts is not None:
                keys[count - 1] = frame.pts
    return count, keys


def decode_video(
    path: Path, max_side: int | None, wanted: range | set[int], key: tuple[int, int] | None = None
) -> Iterator[Tensor]:
    """The frames whose indices are in ``wanted``, upright and all of the first frame's size.

    Decoding begins at ``key``, an item of :func:`index_video`'s key frames, if one is given.
    """
    first, timestamp = key or (0, None)
    with _open_video(path) as (container, stream):
        convert = None
        for index, frame in enumerate(_intact_frames(path, container, stream, timestamp), first):
            convert = convert or _Converter(frame, max_side)
            if index in wanted:
                yield convert(frame)
    if convert is None:
        raise ValueError(f"{path} holds no frames")


class _Converter:
    """Turns the frames of one video into upright sRGB floats, by the tags of its first."""

    def __init__(self, first: "VideoFrame", max_side: int | None) -> None:
        from av.video.reformatter import VideoReformatter

        self.size = fit_within(first.width, first.height, max_side)
        self.scaler = VideoReformatter()
        self.hdr = first.color_trc in HDR_CURVES
        # Not `rotation`, which takes a mirror image for a half turn.
        matrix: Any = first.side_data.get("DISPLAYMATRIX")
        a, b, _, c, d = (1, 0, 0, 0, 1) if matrix is None else np.frombuffer(matrix, np.int32)[:5]
        self.transposed = abs(b) > abs(a)
        signs = (b, c) if self.transposed else (d, a)
        self.flipped = [dim for dim, sign in enumerate(signs, 1) if sign < 0]

    def __call__(self, frame: "VideoFrame") -> Tensor:
        if self.hdr:
            source = frame.width, frame.height, frame.format.name
            tone_map, lock = _tone_maps(os.getpid())(source, self.size)
            with lock:
                tone_map.vpush(frame)
                rgb = tone_map.vpull()
        else:
            rgb = self.scaler.reformat(frame, *self.size, "rgb24", interpolation="AREA")
        pixels = torch.from_numpy(rgb.to_ndarray()).permute(2, 0, 1)
        pixels = pixels.mT if self.transposed else pixels
        return as_image(pixels.flip(self.flipped) if self.flipped else pixels)


@functools.cache
def _tone_maps(process: int) -> Callable[..., tuple["Graph", threading.Lock]]:
    """`_tone_map`, keeping the latest few, since a colour table takes seconds to build.

    A forked process can neither use nor free its parent's, whose threads it lacks.
    """
    return functools.lru_cache(KEPT_TONE_MAPS)(_tone_map)


def _tone_map(
    source: tuple[int, int, Any], size: tuple[int, int]
) -> tuple["Graph", threading.Lock]:
    """A filter from HDR to sRGB, and its lock. `reformat` would clip the highlights."""
    from av.filter import Graph

    graph, (width, height) = Graph(), size
    target = "out_transfer=bt709:out_primaries=bt709:intent=perceptual"
    graph.link_nodes(
        graph.add_buffer(None, *source, time_base=Fraction(1)),
        graph.add("scale", f"{width}:{height}:flags=area:{target}"),
        graph.add("format", "rgb24"),
        graph.add("buffersink"),
    ).configure()
    return graph, threading.Lock()


def _intact_frames(
    path: Path, container: "InputContainer", stream: "VideoStream", start: int | None = None
) -> Iterator["VideoFrame"]:
    """Every frame from the timestamp `start`, then an error if the file stops short.

    FFmpeg reports no truncation itself, and in some formats it seeks only to near a timestamp.
    """
    stream.codec_context.thread_type = "AUTO"
    for packet in _intact_packets(path, container, stream, start):
        for frame in stream.decode(packet):
            if start in (None, frame.pts):  # Earlier frames may be stored after a key frame.
                start = None
                yield frame


def _intact_packets(
    path: Path, container: "InputContainer", stream: "VideoStream", start: int | None
) -> Iterator["Packet | None"]:
    """The stream's packets from `start`, then None, which draws the decoder's last frames."""
    seconds, begun = 0.0, start is None
    for packet in container.demux():
        if packet.pts is not None and packet.time_base:
            seconds = max(seconds, float((packet.pts + (packet.duration or 0)) * packet.time_base))
        if packet.stream_index == stream.index and (begun := begun or packet.pts == start):
            if packet.is_corrupt:
                raise ValueError(f"{path} is truncated or damaged at {seconds:.1f} s")
            if packet.size:  # An empty one repeats a frame, but a decoder takes it for the end.
                yield packet
    yield None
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

        if not Path(path).parent.is_dir():
            raise FileNotFoundError(f"cannot write {path}: its folder does not exist")
        self._container = av.open(str(Path(path).absolute()), "w")
        self._stream = self._container.add_stream(
            "libx264", Fraction(rate).limit_denominator(1001), {"crf": "20", "preset": "veryfast"}
        )
        encoder = self._stream.codec_context
        encoder.pix_fmt, encoder.colorspace, encoder.thread_type = "yuv420p", BT_601, "AUTO"
        self._size: tuple[int, ...] | None = None

    def write(self, image: Tensor) -> None:
        """Append one frame."""
        import av

        pixels = np.atleast_3d(to_bytes(image))
        height, width, channels = pixels.shape
        if self._size is None:
            self._size, encoder = (height, width), self._stream.codec_context
            encoder.height, encoder.width = height + height % 2, width + width % 2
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
