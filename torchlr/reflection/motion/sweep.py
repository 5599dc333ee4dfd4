"""One layer's disparity map, by a plane sweep over all views and semi-global smoothing."""

from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, pad

from torchlr.ops.flow import size_of
from torchlr.reflection.filters import blur, resize, squared_length
from torchlr.reflection.motion.fitting import fit_parallax
from torchlr.reflection.motion.matching import track, vertex
from torchlr.reflection.motion.peeling import Peeler
from torchlr.reflection.sampling import gather, to_grid, two_way

MAX_LABELS = 64


class Surface(NamedTuple):
    """A layer whose flow `(n, 2, h, w)` is `base + disparity * direction`.

    `labels` are the disparities to try. `disparity` and `confidence` are `(1, 1, h, w)`.
    """

    base: Tensor
    direction: Tensor
    labels: Tensor
    disparity: Tensor
    confidence: Tensor

    @classmethod
    def flat(cls, base: Tensor, direction: Tensor, low: float, high: float) -> Self:
        """The base itself, with labels about a pixel apart from `low` to `high`."""
        count = min(MAX_LABELS, max(5, int(high - low) + 1))
        zero = torch.zeros_like(base[:1, :1])
        return cls(base, direction, torch.linspace(low, high, count).to(base), zero, zero)

    def flow(self) -> Tensor:
        return torch.addcmul(self.base, self.disparity, self.direction)

    def peeler(self) -> Peeler:
        return Peeler(two_way(self.flow()))

    def refit(self, features: Tensor, window: int) -> Self:
        """Correct each view's base and direction by tracking patches near the present flow."""
        tracks = track(features, self.flow(), window, radius=4, pooled=True)
        base, direction, _ = fit_parallax(tracks, self.base, self.direction)
        return self._replace(base=base, direction=direction)

    def sweep(self, features: Tensor) -> Tensor:
        """For each label, the mean correlation of all pairs of views, at half size."""
        count, channels = features.shape[:2]
        grid = to_grid(self.base[1:])
        step = to_grid(self.base[1:] + self.direction[1:]) - grid
        scores = []
        for label in self.labels.tolist():
            others = gather(features[1:], grid.add(step, alpha=label), padding="zeros")
            total = others.sum(0)
            # Pairs with view 0 count twice: it decides what is visible.
            products = total.add(features[0], alpha=4).mul_(total).sub_(others.square_().sum(0))
            scores.append(_halve(products.sum(0, keepdim=True)))
        return torch.cat(scores) / (channels * (count - 1) * (count + 2))

    def settle(
        self, scores: Tensor, slope: float, jump: float, guide: Tensor | None = None
    ) -> Self:
        """Choose a label at each pixel, paying `slope` for a step and `jump` for a depth edge.

        Depth edges are cheaper along the edges of the picture `guide`.
        """
        drift = 0.008 * (self.labels.abs() / 8).clamp_max(1)  # without evidence, stay on the base
        merit = (blur(scores, 0.8) - drift[:, None, None]).permute(2, 1, 0).contiguous()
        guide = torch.zeros_like(scores[:1]) if guide is None else resize(guide, size_of(scores))
        down, across = (
            jump * (0.3 + 0.7 * (guide.diff(dim=dim).abs().amax(0) / -0.05).exp()) for dim in (1, 2)
        )
        merit = _scan(_scan(merit, across.T, slope).transpose(0, 1) / 4, down, slope)
        merit = blur(merit.permute(2, 0, 1), 0.7)
        best = merit.max(0, keepdim=True).indices
        near = (merit.gather(0, (best + k).clamp(0, len(merit) - 1)) for k in (-1, 0, 1))
        disparity = self.labels[best] + (self.labels[1] - self.labels[0]) * vertex(*near)
        confidence = blur(scores.gather(0, best), 1.5).clamp_min(0)
        disparity, confidence = resize(torch.stack([disparity, confidence]), size_of(self.base))
        return self._replace(disparity=disparity[None], confidence=confidence[None])

    def nearness(self, other: Self) -> Tensor:
        """For each label, 1 where it would move as `other` does and 0 a few pixels away."""
        gap, step = _halve(self.base - other.flow()), _halve(self.direction)
        label = self.labels[:, None, None]
        slope, curvature = 2 * (gap * step).sum(1).mean(0), squared_length(step).mean(0)
        return ((squared_length(gap).mean(0) + label * slope + label**2 * curvature) / -2).exp()

    def claimed_by(self, other: Self) -> Tensor:
        """For each label, from 0 to 1, how much more `other` uses that motion than this layer."""
        label, on_axis = (x[..., ::2, ::2] for x in self._locate(other))
        theirs = self._usage(label, other.confidence[..., ::4, ::4], on_axis)
        ours = self._own_usage()
        return (2.5 * theirs / (theirs + ours + 0.003) - 0.5).clamp(0, 1) * (self.labels.abs() > 1)

    def beyond(self, other: Self) -> Tensor:
        """For each label and pixel, a penalty for moving more like `other` than like the base."""
        label, _ = self._locate(other)
        reached = (self.labels[:, None, None] - label / 2) * label.sign() > 0
        local = reached * (label.abs() > 5)
        return self._outwards(self.claimed_by(other))[:, None, None].maximum(2 * local)

    def _locate(self, other: Self) -> tuple[Tensor, Tensor]:
        """At half size, the label nearest to the motion of `other`, and from 0 to 1 how near."""
        gap, step = _halve(other.flow() - self.base), _halve(self.direction)
        label = (gap * step).sum((0, 1)) / step.square().sum((0, 1)).clamp_min(1e-6)
        return label, 1 / (1 + squared_length(gap - label * step).mean(0) / (8 + 0.02 * label**2))

    def _own_usage(self) -> Tensor:
        return self._usage(self.disparity[..., ::4, ::4], self.confidence[..., ::4, ::4], 1.0)

    def far_mode(self) -> float | None:
        """The most used label that a valley separates from the base, if it covers much."""
        usage = self._own_usage()
        height, index = (usage + 2 * self._outwards(-usage)).max(0)
        return float(self.labels[index]) if height > 0.03 else None

    def _outwards(self, values: Tensor) -> Tensor:
        """The running maximum of one value per label, from the base towards either end."""
        start = int(self.labels.abs().argmin())
        below = values[: start + 1].flip(0).cummax(0).values.flip(0)
        return torch.cat([below[:-1], values[start:].cummax(0).values])

    def _usage(self, disparity: Tensor, confidence: Tensor, weight: Tensor | float) -> Tensor:
        share = confidence.square() / confidence.square().sum().clamp_min(1e-9) * weight
        width = 1.5 * (self.labels[1] - self.labels[0])
        return (
            -0.5 * ((disparity.flatten() - self.labels[:, None]) / width) ** 2
        ).exp() @ share.flatten()


def _halve(images: Tensor) -> Tensor:
    return avg_pool2d(images, 2, ceil_mode=True)


def _scan(merit: Tensor, jumps: Tensor, slope: float) -> Tensor:
    """The best total merit of a path through each label, along the first of `(steps, lines, k)`."""
    totals = torch.cat([merit, merit.flip(0)], 1)
    floors = -torch.cat([jumps, jumps.flip(0)], 1)[..., None]
    padded = pad(totals[0], (1, 1), value=-torch.inf)
    lower, level, higher = padded[:, :-2], padded[:, 1:-1], padded[:, 2:]
    rows = totals.unbind()
    for previous, row, floor in zip(rows, rows[1:], floors.unbind(), strict=False):
        torch.sub(previous, previous.amax(1, keepdim=True), out=level)
        row += torch.maximum(lower, higher).sub_(slope).clamp_min_(level).clamp_min_(floor)
    forward, backward = totals.chunk(2, 1)
    return forward + backward.flip(0) - merit
