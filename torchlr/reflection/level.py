"""One level of the pyramid: the views in the background's frame, and what each of them shows."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchlr.ops.flow import size_of
from torchlr.ops.warp import Warp
from torchlr.reflection.filters import consensus
from torchlr.reflection.sampling import gather, round_trip, to_grid, within


class Level(NamedTuple):
    """The data of `T_b(F) = B + T_b(T_r'(R)) + E + N`. View 0 is the reference.

    Attributes:
        views: T_b(F), `(batch, n, c, h, w)`.
        grid: Where each pixel of each of the other views finds R, `(batch, n - 1, 2, h, w)`.
        weight: From 0 to 1, whether the reference shows both layers' points, `(batch, n, 1, h, w)`.
        parallax: The squared phase between the layers, summed over the views, at each frequency.
    """

    views: Tensor
    grid: Tensor
    weight: Tensor
    parallax: Tensor

    def reflected(self, reflection: Tensor, mode: str = "bilinear") -> Tensor:
        """R, `(batch, c, h, w)`, as it lies over each view."""
        return torch.cat([reflection[:, None], gather(reflection[:, None], self.grid, mode)], 1)

    def residual(self, layers: Tensor, mode: str = "bilinear") -> Tensor:
        """The sum of the layers `(batch, 2, c, h, w)` in each view, less the view."""
        return self.reflected(layers[:, 1], mode).sub_(self.views).add_(layers[:, :1])

    def agreed_background(self, reflection: Tensor) -> Tensor:
        """The median of the views less `reflection`; the reference stands in for hidden parts."""
        cleaned = self.views - self.reflected(reflection)
        return consensus(torch.lerp(cleaned[:, :1], cleaned, (4 * self.weight).clamp_max(1)))


def build_level(views: Tensor, own: Warp, other: Warp, aligned: Tensor) -> Level:
    """Align `views` with the layer that moves by `own`."""
    size = size_of(views)
    (there, back), (other_there, other_back) = (
        (warp[:, 1:].flow(size), warp[:, 1:].inverse().flow(size)) for warp in (own, other)
    )
    to_view = to_grid(there)
    onward = gather(other_back, to_view)
    relative = there + onward
    grid = to_grid(relative)
    weight = within(to_view) * within(grid) * aligned[:, 1:, None, None, None]
    weight = weight * round_trip(there, back, to_view) * round_trip(onward, other_there, grid)
    return Level(
        torch.cat([views[:, :1], gather(views[:, 1:], to_view, "bicubic")], 1),
        grid,
        torch.cat([torch.ones_like(weight[:, :1]), weight], 1),
        _squared_phase(relative),
    )


def frequencies(like: Tensor) -> tuple[Tensor, Tensor]:
    """The angular frequencies along x and y of `rfft2(like)`."""
    height, width = size_of(like)
    x = torch.fft.rfftfreq(width, dtype=like.dtype, device=like.device)
    y = torch.fft.fftfreq(height, dtype=like.dtype, device=like.device)
    return 2 * math.pi * x, 2 * math.pi * y[:, None]


def _squared_phase(relative: Tensor) -> Tensor:
    x, y = relative[..., ::3, ::3].unbind(2)
    xx, xy, yy = (p.mean((2, 3)).sum(1).view(-1, 1, 1, 1) for p in (x * x, x * y, y * y))
    u, v = frequencies(relative)
    return xx * u * u + 2 * xy * u * v + yy * v * v + 0.05 * (xx + yy) * (u * u + v * v)
