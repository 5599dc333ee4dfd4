"""What a foreground detector returns."""

from functools import cached_property
from typing import NamedTuple

from torch import Tensor

from torchlr.ops.flow import size_of
from torchlr.video.filters import enlarge
from torchlr.video.scene import Scene


class Detection(NamedTuple):
    """A clip split into its background and the objects in front of it.

    Attributes:
        background: (t, c, h, w), each frame without its objects.
        foreground: (t, c, h, w), the frames less their background.
        probability: (t, h, w), that a pixel belongs to an object. It is differentiable.
        mask: (t, h, w) bool, where the probability is above one half.
    """

    background: Tensor
    foreground: Tensor
    probability: Tensor
    mask: Tensor


def overlay(frames: Tensor, mask: Tensor) -> Tensor:
    """Grey or RGB frames (..., c, h, w) as RGB, tinted red under their mask (..., h, w).

    >>> import torch
    >>> overlay(torch.zeros(1, 1, 2), torch.tensor([[True, False]]))[0]
    tensor([[0.5000, 0.0000]])
    """
    red = frames.new_tensor([1, 0, 0]).view(3, 1, 1)
    return frames.lerp(red, mask.unsqueeze(-3).to(frames) / 2)


class Verdict(NamedTuple):
    """The masks (t, h, w) of a run of frames, and the reduced images that they come from."""

    log_odds: Tensor
    mask: Tensor
    scene: Scene
    small_background: Tensor
    poses: Tensor

    def probability(self, frames: slice = slice(None)) -> Tensor:
        return enlarge(self.log_odds[frames], self.scene.factor, size_of(self.mask)).sigmoid()

    def background(self, frames: slice = slice(None)) -> Tensor:
        return self.scene.render(self.small_background[frames], self.poses[frames])


class FrameDetection:
    """One frame of a stream, with the attributes of `Detection` less their first axis.

    `frame` is the input as floats. All but it and `mask` are computed when first read. Keep the
    tensors that you need rather than this object, which holds on to the model behind them.
    """

    def __init__(self, frame: Tensor, verdict: Verdict, index: int) -> None:
        self.frame, self.mask = frame, verdict.mask[index]
        self._verdict, self._index = verdict, index

    @cached_property
    def probability(self) -> Tensor:
        return self._verdict.probability(slice(self._index, self._index + 1))[0]

    @cached_property
    def background(self) -> Tensor:
        return self._verdict.background(slice(self._index, self._index + 1))[0]

    @cached_property
    def foreground(self) -> Tensor:
        return self.frame - self.background
