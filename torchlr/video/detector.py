"""The foreground detector."""

import copy
import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any, Self

import torch
from torch import Tensor

from torchlr.core import Component, Solver
from torchlr.core.images import as_image, as_images
from torchlr.core.limits import require_memory
from torchlr.solvers import get_solver
from torchlr.video import rule
from torchlr.video.refiner import features
from torchlr.video.result import Detection, FrameDetection, Verdict
from torchlr.video.watch import LIVE, OFFLINE, Watch

CHUNK, LARGE_CHUNK, LARGE_PIXELS = 16, 8, 2**18
"""Offline, frames are processed this many at a time; fewer if they are large, to save memory."""


class ForegroundDetector(Component):
    """Finds the objects in a video, as what a low-rank model of the scene cannot explain.

    It needs no clean frame, and follows a camera that shakes, pans or zooms. Call it on a clip in
    memory, `scan` a longer one, or `stream` live frames.

    Args:
        solver: A registered name or a solver module. It finds how the scene varies over the key
            frames, once their objects are left out.
        rank: The most modes of variation that are taken from the solver's low-rank part.
        bias: Added to the log odds. Higher finds fainter objects, and more that are none.
        reduction: The work is done on frames reduced by this factor: by default 1 below 135 rows,
            2 at 240, 3 at 480 and 4 at 1080. Lower it for objects of a few pixels.
        memory: Frames older than this are forgotten. An object that stops stays foreground for up
            to so long.
        refiner: A network that corrects the log odds, such as `torchlr.video.MaskRefiner`.

    >>> from torchlr.data import synthetic_clip
    >>> clip = synthetic_clip(length=24, size=(60, 80))
    >>> out = ForegroundDetector()(clip.frames)
    >>> out.background.shape, bool((out.mask == clip.mask).float().mean() > 0.98)
    (torch.Size([24, 3, 60, 80]), True)
    """

    solver: Any = None
    rank: int = 4
    bias: float = 1.0
    reduction: int | None = None
    memory: int = 1024
    refiner: Component | None = None

    def __post_init__(self) -> None:
        self.require_positive("rank", "reduction", "memory")
        if self.solver is None:
            self.solver = get_solver("fixed-rank", rank=self.rank + 1, max_iterations=4)
        elif isinstance(self.solver, str):
            self.solver = get_solver(self.solver)
        elif not isinstance(self.solver, Solver):
            raise TypeError(f"solver must be a name or a Solver, not {type(self.solver).__name__}")

    def unroll(self, layers: int, **options: Any) -> Self:
        """A new detector whose solver is `solver.unroll(layers, **options)`."""
        solver = self.solver.unroll(layers, **options)
        return dataclasses.replace(copy.deepcopy(self), solver=solver).train(self.training)

    def forward(self, frames: Any) -> Detection:
        """Split frames (t, c, h, w), grey or RGB, using the later ones as well as the earlier."""
        if isinstance(frames, Tensor):
            require_memory(20 * frames.numel(), "use scan, which holds few frames", frames.device)
        frames = as_images(frames, "frames")
        _check_channels(frames[0])
        single = frames.unbind()
        parts = [
            (verdict.background(), verdict.probability(), verdict.mask)
            for _, verdict in self._look_ahead(iter(single), iter(single))
        ]
        background, probability, mask = map(torch.cat, zip(*parts, strict=True))
        return Detection(background, frames - background, probability, mask)

    @torch.no_grad()
    def scan(self, frames: Iterable[Any]) -> Iterator[FrameDetection]:
        """The results of calling the detector, one frame at a time and in bounded memory.

        `frames` is read twice, so it is a sequence or a `torchlr.io.Frames`, not an iterator.
        """
        if isinstance(frames, Iterator):
            raise TypeError("scan reads its frames twice, which an iterator cannot do; use stream")
        for chunk, verdict in self._look_ahead(_checked(frames), _checked(frames)):
            yield from (FrameDetection(frame, verdict, i) for i, frame in enumerate(chunk))

    @torch.no_grad()
    def stream(self, frames: Iterable[Any], latency: int = 32) -> Iterator[FrameDetection]:
        """One result for each frame (c, h, w) of any iterable, in bounded memory.

        Frames are read `latency` at a time. Fewer answer sooner, and cost more for each frame.
        """
        if latency < 1:
            raise ValueError(f"latency must be at least 1 frame, not {latency}")
        source, watch = _checked(frames), None
        while chunk := list(islice(source, latency)):
            watch = watch or Watch(self, LIVE, chunk[0])
            with _full_precision(chunk[0]):
                small, first = watch.reduce(chunk), watch.count
                runs = watch.observe(chunk, small)
            for run in runs:
                span = slice(run.start - first, run.start - first + len(run.poses))
                with _full_precision(chunk[0]):
                    verdict = watch.judge(run, chunk[span], small[span])
                yield from (FrameDetection(f, verdict, i) for i, f in enumerate(chunk[span]))

    def _look_ahead(
        self, ahead: Iterator[Tensor], behind: Iterator[Tensor]
    ) -> Iterator[tuple[Sequence[Tensor], Verdict]]:
        """Observe many frames from `ahead`, then judge the same frames from `behind`."""
        if (first := next(ahead, None)) is None:
            return
        watch, ahead = Watch(self, OFFLINE, first), chain([first], ahead)
        length = CHUNK if first[0].numel() < LARGE_PIXELS else LARGE_CHUNK
        while True:
            runs, block = [], islice(ahead, min(OFFLINE.period, self.memory))
            with _full_precision(first):
                while chunk := list(islice(block, length)):
                    runs += watch.observe(chunk, watch.reduce(chunk))
            if not runs:
                return
            for run in runs:
                chunk = list(islice(behind, len(run.poses)))
                if len(chunk) < len(run.poses):
                    raise ValueError("frames ended early on their second reading; use stream")
                with _full_precision(first):
                    verdict = watch.judge(run, chunk, watch.reduce(chunk))
                yield chunk, verdict

    def decompose(self, images: Tensor) -> Tensor:
        """The solver's low-rank part of grey images (k, h, w)."""
        out = self.solver(images.flatten(1).T, frame_shape=tuple(images.shape[1:]))
        return out.low_rank.T.reshape(images.shape)

    def log_odds(self, evidence: rule.Evidence) -> Tensor:
        """The log odds (t, h, w) that each pixel of the evidence is foreground."""
        cues = rule.judge(evidence)
        odds = cues.log_odds if self.refiner is None else self.refiner(features(evidence, cues))
        return odds + self.bias


def _full_precision(like: Tensor) -> torch.autocast:
    return torch.autocast(like.device.type, enabled=False)


def _check_channels(frame: Tensor) -> None:
    if len(frame) not in (1, 3):
        raise ValueError(f"frames must be grey or RGB, but have {len(frame)} channels")


def _checked(frames: Iterable[Any]) -> Iterator[Tensor]:
    """Each frame as floats, copied, since cameras often reuse one buffer."""
    if isinstance(frames, str):
        raise TypeError("frames must hold images; to read a file, pass torchlr.io.Frames(path)")
    form: tuple[Any, ...] = ()
    for number, frame in enumerate(frames):
        # Floats like the last have their values checked once reduced, which is quicker.
        if not isinstance(frame, Tensor) or (frame.shape, frame.dtype) != form:
            frame = as_image(frame, f"frame {number}")
            _check_channels(frame)
            form = form or (frame.shape, frame.dtype)
            if frame.shape != form[0]:
                raise ValueError(f"frame {number} is {tuple(frame.shape)}, after {tuple(form[0])}")
        yield frame.to(form[1], memory_format=torch.contiguous_format, copy=True)
