"""Sub-pixel correction of both warps against the layers found so far."""

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, pad

from torchlr.ops.flow import size_of
from torchlr.ops.warp import FlowWarp, Warp
from torchlr.reflection.filters import blur, energy, resize
from torchlr.reflection.level import Level
from torchlr.reflection.sampling import gather, smooth_parallax, to_grid

DAMPING = 0.3


def refine_warps(level: Level, layers: Tensor, background: Warp, reflection: Warp) -> list[Warp]:
    """One Gauss-Newton step on each warp. The corrections carry no gradient."""
    size = size_of(layers)
    warps = background.dense(size), reflection.dense(size)
    with torch.no_grad():
        parallax = smooth_parallax(*warps)
        residual = level.residual(layers, "bicubic")
        residual = blur(residual, 2.0) - residual
        noise = energy(residual, 1.0)
        weight = level.weight / (noise + noise.flatten(1).mean(1).view(-1, 1, 1, 1, 1) / 3 + 1e-6)
        there = warps[1].flow()
        to_background = to_grid(there + gather(warps[0].inverse().flow(), to_grid(there)))
        moved = gather(torch.cat([residual, weight], 2), to_background, padding="zeros")
        changes = (
            _correction(residual, weight, layers[:, :1], parallax),
            _correction(moved[:, :, :-1], moved[:, :, -1:], layers[:, 1:], parallax),
        )
    return [_corrected(warp, change) for warp, change in zip(warps, changes, strict=True)]


def _corrected(warp: Warp, change: Tensor) -> Warp:
    back = warp.inverse().flow()
    return FlowWarp(warp.flow() + change, back - gather(change, to_grid(back.detach())))


def _correction(residual: Tensor, weight: Tensor, layer: Tensor, parallax: Tensor) -> Tensor:
    """A smooth flow per view, plus a sharper change of disparity that all views share."""
    edges = pad((layer - blur(layer, 2.0))[:, 0], (1, 1, 1, 1), mode="replicate")[:, None]
    x = (edges[..., 1:-1, 2:] - edges[..., 1:-1, :-2]) / 2
    y = (edges[..., 2:, 1:-1] - edges[..., :-2, 1:-1]) / 2
    products = (x * x, x * y, y * y, x * residual, y * residual)
    sums = _pool(torch.cat([p.mean(2, keepdim=True) * weight for p in products], 2), 2)

    wide = _pool(sums, 4)
    wide = blur(wide, 1.5) + 0.2 * resize(blur(_pool(wide, 4), 1.5), size_of(wide))
    xx, xy, yy, xr, yr = wide.unbind(2)
    xx, yy = xx + DAMPING / 10, yy + DAMPING / 10
    smooth = (
        torch.stack([xy * yr - yy * xr, xy * xr - xx * yr], 2) / (xx * yy - xy * xy)[:, :, None]
    )
    smooth = resize((smooth - smooth[:, :1]).clamp(-1, 1), size_of(sums))

    parallax = resize(parallax, size_of(sums))
    along_x, along_y = (parallax - parallax.mean(1, keepdim=True)).unbind(2)
    (xx, xy, yy, xr, yr), (u, v) = sums.unbind(2), smooth.unbind(2)
    slope = along_x * (xr + xx * u + xy * v) + along_y * (yr + xy * u + yy * v)
    curvature = xx * along_x**2 + 2 * xy * along_x * along_y + yy * along_y**2
    both = torch.stack([slope, curvature], 2).sum(1, keepdim=True)
    slope, curvature = (blur(both, 1.2) + 0.3 * blur(both, 4.0)).split(1, 2)
    disparity = (-slope / (curvature + DAMPING)).clamp(-1, 1)
    return resize(smooth + disparity * parallax, size_of(residual))


def _pool(images: Tensor, factor: int) -> Tensor:
    pooled = avg_pool2d(images.flatten(0, 1), factor, ceil_mode=True)
    return pooled.unflatten(0, images.shape[:2])
