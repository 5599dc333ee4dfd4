"""Direct fits of the layers' lowest frequencies, on which the ALM steps converge last.

Shading shows little parallax, so clean views determine it and flawed ones mislead: a ramp in the
reflection looks like an offset in each view. Hence several fits, each with its own doubts.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d

from torchlr.reflection.filters import blur, resize
from torchlr.reflection.level import Level
from torchlr.reflection.sampling import to_grid

CELLS, CELL_SIDE, WAVES = 32, 3, 14
"""Cells along each side of a frame of any shape, samples across a cell, and waves along a side."""
SAMPLES = (CELLS * CELL_SIDE,) * 2
OUTLIER = 0.03
WAVE_SPREAD, WAVE_DECAY, GAIN_SPREAD = 0.03, 1.5, 0.01
"""The corrections expected: of the longest wave, its fall with frequency, and of a view's gain."""
TRIAL_NOISE, TRIAL_OFFSET = 1e-3, 3e-4
DOUBTS = ((4, 0.3), (16, 0.6), (8, 10), (50, 2))
"""The noise and offsets that each fit allows for, as multiples of what a trial fit leaves."""
CLUES = 8
FLOOR = 1e-5


class Cells(NamedTuple):
    """A level's means over cells, each `(batch, n, channels, CELLS, CELLS)`."""

    share: Tensor
    misfit: Tensor
    views: Tensor
    grid: Tensor
    roughness: Tensor


class Fits(NamedTuple):
    """What to move from the background to the reflection, and what tells how far to trust it."""

    shadings: Tensor  # (batch, c, len(DOUBTS), CELLS, CELLS)
    unexplained: Tensor  # (batch, c, CELLS, CELLS)
    veil: Tensor  # (batch,): the offsets between views that no shading explains
    clues: Tensor  # (batch, CLUES), each near 0; the first is the motion's direction


def cell_means(samples: Tensor) -> Tensor:
    """Of images of size `SAMPLES`."""
    means = avg_pool2d(samples.flatten(0, -4), CELL_SIDE)
    return means.view(*samples.shape[:-2], CELLS, CELLS)


def to_cells(level: Level, layers: Tensor) -> Cells:
    """The means of the pixels that `layers`, `(batch, 2, c, h, w)`, explain to within `OUTLIER`."""
    residual = level.residual(layers)
    weight = level.weight / (1 + residual.detach().square().mean(2, keepdim=True) / OUTLIER**2)
    misfit, weight = resize(residual * weight, SAMPLES), resize(weight, SAMPLES) + 1e-6
    share, moved = cell_means(weight), resize(level.grid, SAMPLES)
    still = resize(to_grid(torch.zeros_like(level.grid[:, :1])), SAMPLES)
    views, grid = resize(level.views, SAMPLES), torch.cat([still, moved], 1)
    sums = misfit, views * weight, grid * weight, misfit.square().mean(2, keepdim=True) / weight
    return Cells(share, *(cell_means(x) / share for x in sums))


class _System(NamedTuple):
    """The views' misfit in each cell as a linear function of the waves, gains and offsets."""

    design: Tensor  # (batch, c, n * cells, unknowns)
    misfit: Tensor  # (batch, c, n * cells, 1)
    normal: Tensor
    slope: Tensor
    offset: Tensor  # (batch, c, n - 1)

    def solve(self, noise: Tensor, offset_spread: Tensor) -> Tensor:
        """The likeliest changes of the unknowns, for spreads `(batch,)`."""
        orders, ones = torch.arange(WAVES).to(noise), torch.ones_like(self.offset)
        frequency = orders[:, None].hypot(orders).flatten().clamp_min(1)
        waves = (WAVE_SPREAD * frequency**-WAVE_DECAY).expand(*ones.shape[:2], -1)
        spreads = torch.cat([waves, GAIN_SPREAD * ones, offset_spread[:, None, None] * ones], -1)
        damping = (noise[:, None, None] / spreads).square()
        expected = torch.cat([0 * waves, 0 * ones, -self.offset], -1)
        rounding = 1e-6 * self.normal.diagonal(dim1=-2, dim2=-1)
        pull = (damping * expected)[..., None] - self.slope
        factor = torch.linalg.cholesky_ex(self.normal + (damping + rounding).diag_embed())[0]
        return torch.cholesky_solve(pull, factor)[..., 0]


def fit_waves(cells: Cells, offset: Tensor) -> Fits:
    """Least squares for the shading and for each view's exposure, with `offset` applied."""
    system = _pose(cells, offset)
    ones = torch.ones_like(offset[:, 0, 0, 0, 0])
    trial = system.solve(TRIAL_NOISE * ones, TRIAL_OFFSET * ones)
    left = (system.misfit + system.design @ trial[..., None]).unflatten(2, (-1, CELLS, CELLS))
    # Noise that neighbouring cells share does not average out, so that is what counts.
    shared = blur(left[..., 0], 1.5)
    noise, veil = _rms(shared), _rms(system.offset + trial[..., -system.offset.shape[-1] :])
    fits = torch.stack([system.solve(a * noise, b * veil) for a, b in DOUBTS], 2)
    waves = _waves((2 * torch.arange(CELLS).to(offset) + 1) / CELLS - 1)
    shadings = waves @ fits[..., : WAVES**2].unflatten(-1, (WAVES, WAVES)) @ waves.T

    shifts = (cells.grid - cells.grid[:, :1]) * cells.share
    x, y = (shifts.sum((3, 4)) / cells.share.sum((3, 4))).unbind(-1)
    across, down, both = (product.sum(1) for product in (x * x, y * y, x * y))
    reach = across + down + FLOOR**2
    sizes = [
        noise / 2e-4,
        veil / 3e-4,
        _rms(left) / 1e-3,
        _rms((cells.roughness * cells.share + FLOOR**2).sqrt()) / 3e-3,
        reach.sqrt() / 0.15,
        ((across * down - both**2) / reach**2 + 0.01).sqrt() / 0.25,
        ones * (offset.shape[1] - 1) / 4,
    ]
    clues = torch.stack([(across - down) / reach, *(size.log() for size in sizes)], 1)
    return Fits(shadings, (shared.square().mean(2) + FLOOR**2).sqrt(), veil, clues)


def _pose(cells: Cells, offset: Tensor) -> _System:
    # Views differ in sharpness, which would pass for a difference in gain.
    misfit, views, grid, share = (
        x.flatten(3).transpose(1, 2)[..., None]  # (batch, channels, n, cells, 1)
        for x in (cells.misfit, blur(cells.views, 1.0), cells.grid, cells.share)
    )

    def without_background(x: Tensor) -> Tensor:
        """Whatever all views share in a cell, the background can take up."""
        mean = (share * x).sum(2, keepdim=True) / share.sum(2, keepdim=True)
        return ((x - mean) * share.sqrt()).flatten(2, 3)

    waves = _waves(grid[:, 1:]).mT * _waves(grid[:, :1])
    own = torch.eye(views.shape[2]).to(views)[:, None, 1:]
    columns = [without_background(x) for x in (waves.flatten(-2), -views * own, -own)]
    design = torch.cat([x.expand(-1, views.shape[1], -1, -1) for x in columns], -1)
    offset = offset[:, 1:, :, 0, 0].mT
    misfit = without_background(misfit)
    return _System(design, misfit, design.mT @ design, design.mT @ misfit, offset)


def _waves(place: Tensor) -> Tensor:
    """Chebyshev polynomials at places from -1 to 1, along a new last axis; they hold a ramp."""
    angle = (0.97 * place).clamp(-0.999, 0.999).acos()
    return (angle[..., None] * torch.arange(WAVES).to(place)).cos()


def _rms(x: Tensor) -> Tensor:
    return (x.flatten(1).square().mean(1) + FLOOR**2).sqrt()
