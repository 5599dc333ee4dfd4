"""The state of one pass over a video: the camera, the key frames and the current model."""

from collections.abc import Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from torchlr.core.limits import require_memory
from torchlr.ops.flow import size_of
from torchlr.video import camera
from torchlr.video.filters import enlarge, shrink
from torchlr.video.frames import Frame, floats, reduce
from torchlr.video.memory import CAPACITY, Key, Run, new_keys, thin
from torchlr.video.result import Verdict
from torchlr.video.scene import Scene

if TYPE_CHECKING:
    from torchlr.video.detector import ForegroundDetector

WORKING_FRAMES = 100
"""The peak memory of a pass, in frames of floats."""
CHUNK, LARGE_CHUNK, LARGE_PIXELS = 16, 8, 2**18
"""Offline, frames are read this many at a time; fewer if they are large, to save memory."""
CACHED_PIXELS = 3 * 2**17
"""The pixels that are worked on at once: more would leave the processor's cache."""
CAMERA_SIDE = 60
"""The camera is followed on grey frames about this high."""
NEW_LIGHT = 1.08
"""The model is fitted again when frames are brighter or darker than its keys by this factor."""
NEW_VIEW = 0.04
"""Or when they are this far, in half-frames, from the pose of every key."""


class Effort(NamedTuple):
    """The key frames and rounds of one fit, and the most frames that pass before the next."""

    keys: int
    rounds: int
    period: int


OFFLINE = Effort(keys=CAPACITY, rounds=2, period=512)
LIVE = Effort(keys=20, rounds=1, period=256)


class Watch:
    """Frames are first `observe`d, then judged, as far behind as the caller can wait."""

    def __init__(self, detector: "ForegroundDetector", effort: Effort, frame: Frame) -> None:
        first = floats(frame)
        self.detector, self.effort, self.size = detector, effort, size_of(first)
        require_memory(
            WORKING_FRAMES * first.nbytes, "reduce the frames (--max-side)", first.device
        )
        self.factor = detector.reduction or max(1, round((min(self.size) / 60) ** 0.5))
        self.dtype, self.device = first.dtype, first.device
        self.chunk = CHUNK if first[0].numel() < LARGE_PIXELS else LARGE_CHUNK
        self.keys: list[Key] = []
        self.count = self.shot = self.fitted_at = 0
        self.anchor: camera.Anchor | None = None
        self.previous: Tensor | None = None
        self.scene: Scene | None = None

    def reduce(self, frames: Sequence[Frame]) -> Tensor:
        """The small copies on which all the work is done."""
        return reduce(frames, self.factor).to(self.dtype)

    def observe(self, frames: Sequence[Frame], small: Tensor) -> list[Run]:
        """Follow the camera through the next frames and remember some. Cuts divide the runs."""
        grey = shrink(small[:, :1].detach(), max(1, round(min(size_of(small)) / CAMERA_SIDE)))
        cuts = camera.cuts(grey[:1] if self.previous is None else self.previous, grey)
        self.previous, runs = grey[-1:], []
        for first, end in pairwise(sorted({0, *cuts, len(frames)})):
            if first in cuts or (self.anchor and camera.lost(self.anchor)):
                self.shot, self.anchor = self.count, None
            poses, self.anchor = camera.follow(grey[first:end], self.anchor)
            runs.append(Run(self.count, self.shot, poses))
            self.keys += new_keys(runs[-1], frames[first:end], small[first:end])
            self.count += end - first
        recent = [key for key in self.keys if key.number >= self.count - self.detector.memory]
        self.keys = thin(recent or self.keys[-1:], CAPACITY)
        return runs

    def judge(self, run: Run, frames: Sequence[Frame], small: Tensor) -> list[Verdict]:
        """Find the objects in a run that has been observed, a few frames at a time."""
        scene = self.scene_for(run, frames, small)
        count = -(-len(small) // max(self.chunk, CACHED_PIXELS // small[0, 0].numel()))
        pieces = zip(small.tensor_split(count), run.poses.tensor_split(count), strict=True)
        return [self._verdict(scene, *piece) for piece in pieces]

    def observe_and_judge(self, frames: Sequence[Frame]) -> list[Verdict]:
        """Find the objects in the next frames, without waiting for more."""
        small, first, verdicts = self.reduce(frames), self.count, []
        for run in self.observe(frames, small):
            span = slice(run.start - first, run.start - first + len(run.poses))
            verdicts += self.judge(run, frames[span], small[span])
        return verdicts

    def _verdict(self, scene: Scene, small: Tensor, poses: Tensor) -> Verdict:
        evidence, lighting = scene.evidence(small, poses)
        odds = scene.to_frames(self.detector.log_odds(evidence)[:, None], poses)[:, 0]
        mask = odds.new_empty(len(odds), *self.size, dtype=torch.bool)
        step = max(1, CACHED_PIXELS // mask[0].numel())
        for found, part in zip(mask.split(step), odds.detach().split(step), strict=True):
            found.copy_(enlarge(part, self.factor, self.size).clamp_min(0))
        return Verdict(odds, mask, scene, lighting, poses)

    def scene_for(self, run: Run, frames: Sequence[Frame], small: Tensor) -> Scene:
        """The current model, fitted again if it does not suit this run."""
        if self.scene is None or self._outdated(self.scene, run, small):
            self.scene, self.fitted_at = self._fit(run, frames, small), self.count
        return self.scene

    def _outdated(self, scene: Scene, run: Run, small: Tensor) -> bool:
        if scene.keys[0].shot != run.shot or not scene.covers(run.poses):
            return True
        unused = self.count - self.fitted_at
        learned_from = min(self.fitted_at - run.shot, max(self.detector.memory // 4, 1))
        if unused >= min(self.effort.period, 2 * learned_from):
            return True
        return unused >= 16 and (
            scene.new_light(small) > NEW_LIGHT or scene.new_view(run.poses) > NEW_VIEW
        )

    def _fit(self, run: Run, frames: Sequence[Frame], small: Tensor) -> Scene:
        view = run.poses[len(run.poses) // 2]
        keys = [key for key in self.keys if key.shot == run.shot]
        if keys:
            near = camera.overlapping(torch.stack([key.pose for key in keys]) @ view.inverse())
            gone = {key.number for key, kept in zip(keys, near, strict=True) if not kept}
            keys = [key for key in keys if key.number not in gone]
            # Views that the camera has left make room for a closer sample of this one.
            self.keys = [k for k in self.keys if k.number >= run.start or k.number not in gone]
        resting = [key for key in keys if key.pose.equal(view)]
        moving = not (run.poses == view).all() or len(resting) < min(len(keys), 16)
        keys = keys if moving else resting
        if len(keys) < 8:
            own = new_keys(run._replace(shot=run.start), frames, small)
            by_number = {key.number: key._replace(shot=run.shot) for key in own + keys}
            keys = [by_number[number] for number in sorted(by_number)]
        keys, detector = thin(keys, self.effort.keys), self.detector
        return Scene(
            keys, view, moving, self.factor, detector.decompose, detector.rank, self.effort.rounds
        )
