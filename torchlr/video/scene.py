"""A background model in the coordinates of one view, and the way to and from other views."""

from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from torchlr.ops.flow import Size, size_of
from torchlr.ops.warp import AffineWarp
from torchlr.video import camera
from torchlr.video.background import Lighting, fit_background
from torchlr.video.colour import to_rgb
from torchlr.video.filters import enlarge, erode, shrink
from torchlr.video.memory import Key
from torchlr.video.plate import exposures
from torchlr.video.rule import Evidence

CANVAS = 1.25
"""The model of a moving camera's scene is this many times as wide and high as a frame."""
RIM = 3
"""Pixels at a frame's border that do not move with the scene, such as a digitiser's black lines."""


class Scene:
    """The background model of some key frames, as seen from the pose `view`.

    If `moving`, frames are warped onto a canvas around that view. Otherwise all have that pose.
    The keys' small copies are reduced by `factor`.
    """

    def __init__(
        self,
        keys: list[Key],
        view: Tensor,
        moving: bool,
        factor: int,
        decompose: Callable[[Tensor], Tensor],
        rank: int,
        rounds: int,
    ) -> None:
        self.keys, self.view, self.moving, self.factor = keys, view, moving, factor
        small = torch.stack([key.small for key in keys])
        self.size = size_of(small)
        self.canvas = self._canvas(self.size) if moving else self.size
        self._levels = self._brightness(small).aminmax()
        self.poses = torch.stack([key.pose for key in keys])
        aligned, seen = self._to_canvas(small, self.poses)
        self.model, self._empty = fit_background(aligned, seen, decompose, rank, rounds)
        self.known = None if seen is None else (seen.sum(0) / min(3, len(keys))).clamp(max=1)

    @staticmethod
    def _canvas(size: Size) -> Size:
        return round(size[0] * CANVAS), round(size[1] * CANVAS)

    def covers(self, poses: Tensor) -> bool:
        """Whether frames with these poses lie on the canvas."""
        if not self.moving:
            return bool((poses == self.view).all())
        return bool(camera.displacement(poses @ self.view.inverse()).max() < CANVAS - 1)

    def _brightness(self, small: Tensor) -> Tensor:
        return exposures(small, self.keys[0].small, None)

    def new_light(self, small: Tensor) -> float:
        """The factor by which these frames are brighter, or darker, than every key frame."""
        darkest, brightest = self._brightness(small).aminmax()
        return float(max(self._levels.min / darkest, brightest / self._levels.max))

    def new_view(self, poses: Tensor) -> float:
        """How far the strangest of these poses is from every key frame's, in half-frames."""
        if not self.moving:
            return 0.0
        between = (poses[:, None] @ self.poses.inverse()).flatten(0, 1)
        return float(camera.displacement(between).view(len(poses), -1).amin(1).max())

    def _warp(self, poses: Tensor) -> AffineWarp:
        """From the canvas to frames with these poses."""
        stretch = poses.new_tensor([CANVAS, CANVAS, 1])
        return AffineWarp(poses @ self.view.inverse() * stretch, self.canvas)

    def _to_canvas(self, images: Tensor, poses: Tensor) -> tuple[Tensor, Tensor | None]:
        if not self.moving:
            return images, None
        warp = self._warp(poses)
        seen = erode(warp.valid().to(images), min(RIM, min(self.size) // 16))
        return warp.to_layer(images, "bicubic", self.canvas), seen

    def to_frames(self, images: Tensor, poses: Tensor, size: Size | None = None) -> Tensor:
        """Images (t, c, H, W) on the canvas as the frames see them."""
        if not self.moving:
            return images
        return self._warp(poses).to_views(images, size=size or self.size)

    def evidence(self, small: Tensor, poses: Tensor) -> tuple[Evidence, Lighting]:
        """Frames and their backgrounds on the canvas; they agree wherever either is unknown."""
        aligned, seen = self._to_canvas(small, poses)
        if seen is not None and self.known is not None:
            seen = seen * self.known
        lighting = self.model.explain(aligned, seen)
        background = self.model.under(lighting)
        aligned = aligned if seen is None else background.lerp(aligned, seen)
        return Evidence(aligned, background, self.model.noise), lighting

    def render(self, lighting: Lighting, poses: Tensor) -> Tensor:
        """The frames' backgrounds, at their own size and in their colours."""
        size, background = size_of(self.keys[0].full), self.model.under(lighting)
        smooth = enlarge(to_rgb(self.to_frames(background, poses)), self.factor, size)
        if self.factor > 1:
            detail = self._detail.expand(len(poses), -1, -1, -1)
            smooth = smooth + self.to_frames(detail, poses, size)
        return smooth.clamp(0, 1)

    @cached_property
    def _detail(self) -> Tensor:
        """What the reduction took from the empty scene, averaged over the key frames."""
        size = size_of(self.keys[0].full)
        total = count = self.view.new_zeros(())
        for key, empty in zip(self.keys, self._empty.split(1), strict=True):
            full = key.full[None].to(self.view) / 255
            detail = full - enlarge(shrink(full, self.factor), self.factor, size)
            if self.moving:
                detail = self._warp(key.pose[None]).to_layer(detail, size=self._canvas(size))
            weight = torch.nn.functional.interpolate(empty, size_of(detail))
            total, count = total.addcmul(detail, weight), count + weight
        return total / (count + 0.1)
