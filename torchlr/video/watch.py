"""The state of one pass over a video: the camera, the key frames and the current model."""

from collections.abc import Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from torchlr.core.images import as_images
from torchlr.core.limits import require_memory
from torchlr.ops.flow import size_of
from torchlr.video import camera
from torchlr.video.colour import to_opponent
from torchlr.video.filters import enlarge, shrink
from torchlr.video.memory import CAPACITY, Key, Run, new_keys, thin
from torchlr.video.result import Verdict
from torchlr.video.scene import Scene

if TYPE_CHECKING:
    from torchlr.video.detector import ForegroundDetector

WORKING_FRAMES = 150
"""The peak memory of a pass, in frames of floats."""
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

    def __init__(self, detector: "ForegroundDetector", effort: Effort, first: Tensor) -> None:
        self.detector, self.effort, self.size = detector, effort, size_of(first)
        require_memory(
            WORKING_FRAMES * first.nbytes, "reduce the frames (--max-side)", first.device
        )
        self.factor = detector.reduction or max(1, round((min(self.size) / 60) ** 0.5))
        self.keys: list[Key] = []
        self.count = self.shot = self.fitted_at = 0
        self.anchor: camera.Anchor | None = None
        self.previous: Tensor | None = None
        self.scene: Scene | None = None

    def reduce(self, frames: Sequence[Tensor]) -> Tensor:
        """The small copies in opponent colours on which all the work is done."""
        small = torch.stack([shrink(frame, self.factor) for frame in frames])
        return to_opponent(as_images(small, "frames"))

    def observe(self, frames: Sequence[Tensor], small: Tensor) -> list[Run]:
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

    def judge(self, run: Run, frames: Sequence[Tensor], small: Tensor) -> Verdict:
        """Find the objects in a run that has been observed."""
        scene = self.scene_for(run, frames, small)
        evidence = scene.evidence(small, run.poses)
        odds = scene.to_frames(self.detector.log_odds(evidence)[:, None], run.poses)
        mask = enlarge(odds[:, 0].detach(), self.factor, self.size).clamp_min(0).bool()
        return Verdict(odds[:, 0], mask, scene, evidence.background, run.poses)

    def scene_for(self, run: Run, frames: Sequence[Tensor], small: Tensor) -> Scene:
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

    def _fit(self, run: Run, frames: Sequence[Tensor], small: Tensor) -> Scene:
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
