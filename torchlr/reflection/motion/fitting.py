"""Robust motion models of patch tracks: a plane, and a plane plus parallax."""

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from torchlr.ops.flow import Size, pixel_grid, size_of
from torchlr.reflection.motion.matching import Tracks, read_at

SAMPLES = 300
RIDGE = [0.01, 0.01, 0.01, 0.1, 0.1, 0.1, 3.0, 30.0, 30.0]
"""Damping of the six quadratic terms of the base flow, then the three affine ones of parallax."""


def fit_plane(tracks: Tracks, size: Size) -> Tensor:
    """The flow of the plane that holds the most tracks, by RANSAC.

    All views share each sample of patches, so that they settle on the same plane of the same layer.
    """
    scale = max(size) / 2
    source = _centred(tracks.points, size)
    target = source + tracks.flows / scale

    def support(homographies: Tensor) -> Tensor:
        error = ((_project(homographies, source) - target[:, None]) * scale).square().sum(-1)
        return (tracks.scores[:, None] / (1 + error).square()).nan_to_num(0)

    chances = (tracks.scores.mean(0).square() + 1e-6).expand(SAMPLES, -1).cpu()
    chosen = torch.multinomial(chances, 4, generator=torch.Generator().manual_seed(0))
    weights = support(_fit_homographies(source[chosen], target[:, chosen], source.new_ones(4)))
    weights = weights[:, weights.sum((0, 2)).topk(12).indices]
    for _ in range(4):
        homographies = _fit_homographies(
            source, target[:, None], weights * (weights.mean(0) + 0.05)
        )
        weights = support(homographies)
    pixels = _centred(pixel_grid(size, source).flatten(1).T, size)
    moved = _project(homographies[:, weights.sum((0, 2)).argmax()], pixels)
    return (
        ((moved - pixels) * scale).mT.unflatten(-1, size).nan_to_num(0).clamp(-4 * scale, 4 * scale)
    )


def find_parallax(tracks: Tracks, plane: Tensor) -> Tensor:
    """The track off `plane` of which most others are multiples, as a field like `plane`."""
    off = tracks.flows - read_at(plane, tracks.points)
    joint = off.transpose(0, 1).flatten(1)
    units = normalize(joint, dim=1)
    nearest = (joint @ units.T)[..., None] * units.view(len(joint), -1, 2).transpose(0, 1)[:, None]
    explained = _closeness(off[:, :, None] - nearest) - _closeness(off)[..., None]
    merit = (tracks.scores[..., None] * explained).sum(0).clamp_min(0).square().sum(0)
    return longest_to_one(off[:, merit.argmax()])[..., None, None].expand_as(plane)


def fit_parallax(tracks: Tracks, base: Tensor, direction: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Correct `base` and `direction` so that each track is `base + disparity * direction`.

    Across views, what the base leaves is of rank 1. Also returns the disparities of the inliers.
    """
    size = size_of(base)
    off = tracks.flows - read_at(base, tracks.points)
    given = read_at(direction, tracks.points)
    terms = _quadratic(_centred(tracks.points, size))
    ridge = off.new_tensor(RIDGE).diag()
    left, along, weights = off, given, tracks.scores
    for _ in range(8):
        for _ in range(2):
            disparity = (weights * (left * along).sum(-1)).sum(0)
            disparity = (disparity / ((weights * along.square().sum(-1)).sum(0) + 1e-4))[:, None]
            fit = _closeness(left - disparity * along, 0.5 + (0.03 * disparity[:, 0]).square())
            weights = tracks.scores * (fit * fit.mean(0)).square()
        design = torch.cat([terms, disparity * terms[:, :3]], 1)
        weighted = (design * weights[..., None]).mT
        change = torch.linalg.solve(weighted @ design + ridge, weighted @ (off - disparity * given))
        left, along = off - terms @ change[:, :6], given + terms[:, :3] @ change[:, 6:]
    everywhere = _quadratic(_centred(pixel_grid(size, off).flatten(1).T, size)).T
    base = base + (change[:, :6].mT @ everywhere).unflatten(-1, size)
    direction = direction + (change[:, 6:].mT @ everywhere[:3]).unflatten(-1, size)
    trust = weights.mean(0)
    return base, direction, disparity[trust >= 0.25 * trust.quantile(0.9), 0]


def longest_to_one(vectors: Tensor) -> Tensor:
    """Vectors `(n, 2)` scaled together, so that one unit of disparity is at most one pixel."""
    return vectors / vectors.norm(dim=1).max().clamp_min(1e-6)


def _closeness(error: Tensor, variance: Tensor | float = 0.5) -> Tensor:
    return 1 / (1 + error.square().sum(-1) / variance)


def _centred(points: Tensor, size: Size) -> Tensor:
    return (points - (points.new_tensor(size[::-1]) - 1) / 2) / (max(size) / 2)


def _quadratic(points: Tensor) -> Tensor:
    x, y = points.unbind(-1)
    return torch.stack([torch.ones_like(x), x, y, x * x, x * y, y * y], -1)


def _fit_homographies(source: Tensor, target: Tensor, weights: Tensor) -> Tensor:
    """Weighted least squares, damped towards the identity so that any sample has an answer."""
    x, y, u, v = torch.broadcast_tensors(*source.unbind(-1), *target.unbind(-1))
    one, zero = torch.ones_like(x), torch.zeros_like(x)
    across = torch.stack([x, y, one, zero, zero, zero, -u * x, -u * y], -1)
    down = torch.stack([zero, zero, zero, x, y, one, -v * x, -v * y], -1)
    design = torch.cat([across, down], -2)
    weighted = (design * torch.cat([weights, weights], -1)[..., None]).mT
    eye = torch.eye(8, dtype=x.dtype, device=x.device)
    moves = torch.cat([u - x, v - y], -1)[..., None]
    change = torch.linalg.solve_ex(weighted @ design + 1e-5 * eye, weighted @ moves)[0]
    return pad(change[..., 0], (0, 1)).unflatten(-1, (3, 3)) + eye[:3, :3]


def _project(homographies: Tensor, points: Tensor) -> Tensor:
    moved = points @ homographies[..., :2].mT + homographies[..., None, :, 2]
    return moved[..., :2] / moved[..., 2:].clamp_min(0.2)
