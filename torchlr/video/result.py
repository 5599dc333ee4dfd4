"""What a foreground detector returns."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice
from typing import NamedTuple

import torch
from torch import Tensor

from torchlr.core.limits import require_memory
from torchlr.ops.flow import size_of
from torchlr.ops.modes import full_precision
from torchlr.video.background import Lighting
from torchlr.video.filters import enlarge
from torchlr.video.frames import Frame, fingerprint, floats
from torchlr.video.scene import Scene


def overlay(frames: Tensor, mask: Tensor) -> Tensor:
    """Grey or RGB frames (..., c, h, w) as RGB, tinted red under their mask (..., h, w).

    >>> import torch
    >>> overlay(torch.zeros(1, 1, 2), torch.tensor([[True, False]]))[0]
    tensor([[0.5000, 0.0000]])
    """
    red = frames.new_tensor([1, 0, 0]).view(3, 1, 1)
    return frames.lerp(red, mask.unsqueeze(-3).to(frames) / 2)


class Verdict(NamedTuple):
    """The masks (t, h, w) of consecutive frames, and the little from which all else follows."""

    log_odds: Tensor
    mask: Tensor
    scene: Scene
    lighting: Lighting
    poses: Tensor

    def probability(self, frames: slice) -> Tensor:
        return enlarge(self.log_odds[frames], self.scene.factor, size_of(self.mask)).sigmoid()

    def background(self, frames: slice) -> Tensor:
        lighting = Lighting(*(part[frames] for part in self.lighting))
        return self.scene.render(lighting, self.poses[frames])


class _Lazy:
    """A result whose fields are computed when first read, as they would have been at the call."""

    mask: Tensor

    def __init__(self) -> None:
        self._inference, self._grad = torch.is_inference_mode_enabled(), torch.is_grad_enabled()

    @contextmanager
    def _as_at_the_call(self) -> Iterator[None]:
        with (
            torch.inference_mode(self._inference),
            torch.set_grad_enabled(self._grad),
            full_precision(self.mask.device),
        ):
            yield


# DistributedDataParallel looks for a module's outputs only in containers and dataclasses.
@dataclass(init=False, repr=False, eq=False)
class Detection(_Lazy):
    """A clip split into its background and the objects in front of it.

    All but `mask` are computed when first read, with gradients if the call had them. It unpacks
    in the order below.

    Attributes:
        background: (t, c, h, w), each frame without its objects.
        foreground: (t, c, h, w), the frames less their background. Read it before changing them.
        probability: (t, h, w), that a pixel belongs to an object. It is differentiable.
        mask: (t, h, w) bool, where the probability is above one half.
    """

    _verdicts: list[Verdict]

    def __init__(self, frames: Sequence[Frame], verdicts: Iterable[Verdict]) -> None:
        super().__init__()
        self._frames, self._verdicts, self._fingerprints = frames, [], list[Tensor]()
        for verdict in verdicts:  # As they come: no mask is held twice, and frames are in cache.
            start = len(self._fingerprints)
            span = slice(start, start + len(verdict.mask))
            if not start:
                self.mask = verdict.mask.new_empty(len(frames), *size_of(verdict.mask))
            self._verdicts.append(verdict._replace(mask=self.mask[span].copy_(verdict.mask)))
            self._fingerprints += map(fingerprint, frames[span])

    def __iter__(self) -> Iterator[Tensor]:
        return iter((self.background, self.foreground, self.probability, self.mask))

    def __repr__(self) -> str:
        return f"Detection({len(self.mask)} frames of {size_of(self.mask)})"

    def _pieces(self) -> Iterator[tuple[Verdict, slice]]:
        step = max(1, 2**18 // self.mask[0].numel())  # What fits in the processor's cache.
        for verdict in self._verdicts:
            yield from ((verdict, slice(i, i + step)) for i in range(0, len(verdict.mask), step))

    def _joined(self, pieces: Iterator[Tensor]) -> Tensor:
        with self._as_at_the_call():
            first = next(pieces)
            advice = "use scan, which holds few frames"
            require_memory(len(self.mask) * first[0].nbytes, advice, first.device)
            if self._grad and any(verdict.log_odds.requires_grad for verdict in self._verdicts):
                return torch.cat([first, *pieces])
            whole, end = first.new_empty(len(self.mask), *first.shape[1:]), 0
            for piece in chain([first], pieces):
                whole[end : (end := end + len(piece))] = piece
            return whole

    @cached_property
    def probability(self) -> Tensor:
        return self._joined(verdict.probability(span) for verdict, span in self._pieces())

    @cached_property
    def background(self) -> Tensor:
        return self._joined(verdict.background(span) for verdict, span in self._pieces())

    @cached_property
    def foreground(self) -> Tensor:
        if not all(map(torch.equal, map(fingerprint, self._frames), self._fingerprints)):
            raise RuntimeError(
                "the frames have changed since the detector saw them: read foreground first"
            )
        backgrounds = (v.background(span) for v, span in self._pieces())
        frames = iter(self._frames)
        return self._joined(
            torch.stack([floats(frame) for frame in islice(frames, len(piece))]) - piece
            for piece in backgrounds
        )


class FrameDetection(_Lazy):
    """One frame of a stream, with the attributes of `Detection` less their first axis.

    `frame` is the input as floats. All but `mask` are computed when first read. Keep the tensors
    that you need rather than this object, which holds on to the model behind them.
    """

    def __init__(self, frame: Frame, verdict: Verdict, index: int) -> None:
        super().__init__()
        self.mask = verdict.mask[index]
        self._frame, self._verdict, self._span = frame, verdict, slice(index, index + 1)

    @cached_property
    def frame(self) -> Tensor:
        with self._as_at_the_call():
            return floats(self._frame).clone()  # The caller may draw on it.

    @cached_property
    def probability(self) -> Tensor:
        with self._as_at_the_call():
            return self._verdict.probability(self._span)[0]

    @cached_property
    def background(self) -> Tensor:
        with self._as_at_the_call():
            return self._verdict.background(self._span)[0]

    @cached_property
    def foreground(self) -> Tensor:
        with self._as_at_the_call():
            return floats(self._frame) - self._verdict.background(self._span)[0]
