"""A learned correction of the layers' broad shading, where most of the solver's error lies."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from torchlr.core.component import Component
from torchlr.ops.flow import size_of
from torchlr.reflection.filters import resize
from torchlr.reflection.level import Level
from torchlr.reflection.photometry import Exposure
from torchlr.reflection.sampling import gather
from torchlr.reflection.waves import (
    CELL_SIDE,
    CLUES,
    DOUBTS,
    SAMPLES,
    Cells,
    cell_means,
    fit_waves,
    to_cells,
)

FITS = len(DOUBTS)
MAPS = FITS + 9
FAINTEST = 0.004
THICKEST_VEIL = 0.12
"""Of the reflection's contrast. Views that differ by more say little about shading, and the network
would guess it from the habits of its training photographs; so the correction fades out."""


class Sketch(NamedTuple):
    """All that the network reads of a burst. The first maps are the fits, in units of `scale`."""

    maps: Tensor  # (batch, c, MAPS, CELLS, CELLS)
    clues: Tensor  # (batch, CLUES + 1)
    scale: Tensor  # (batch,): the reflection's contrast
    veil: Tensor  # (batch,): see `Fits`

    def transposed(self) -> "Sketch":
        """The sketch of the burst with its rows and columns exchanged."""
        direction, others = self.clues.split([1, CLUES], 1)
        return self._replace(maps=self.maps.mT, clues=torch.cat([-direction, others], 1))


def sketch(cells: Cells, layers: Tensor, offset: Tensor) -> Sketch:
    """Summarise a level, its layers, and its views' offsets."""
    samples = resize(layers, SAMPLES)
    fits, means = fit_waves(cells, offset), cell_means(samples)
    centred = means - means.mean((3, 4), keepdim=True)
    contrast = (centred.square().mean((2, 3, 4), keepdim=True) + FAINTEST**2).sqrt()
    scale = contrast[:, 1]
    blocks = samples.unflatten(4, (-1, CELL_SIDE)).unflatten(3, (-1, CELL_SIDE))
    detail = (blocks - means[..., None, :, None]) / contrast[..., None, None]
    texture = (detail.square().mean((4, 6)) + 0.02**2).sqrt()
    darkest = blocks[:, 1].amin((3, 5))
    maps = [
        *(fits.shadings / scale[..., None]).asinh().unbind(2),
        *(centred / contrast).unbind(1),
        *(texture / 0.15).log().unbind(1),
        detail.prod(1).mean((3, 5)) / texture.prod(1),
        ((darkest - darkest.amin((2, 3), keepdim=True)) / scale + 0.1).log(),
        (fits.unexplained / scale / 0.005).log(),
        4 * means[:, 0] - 1.5,
        (3 - 4 * cells.share[:, 1:].mean(1)).expand_as(darkest),
    ]
    clues = torch.cat([fits.clues, (scale[:, 0, 0] / 0.04).log()], 1)
    return Sketch(torch.stack(maps, 2), clues, scale.flatten(), fits.veil)


class ShadingCorrection(Component):
    """Moves broad shading from one layer to the other. Untrained, it moves none.

    Least squares fits the shading four times, from trusting the views to doubting them. A small
    U-Net reads the fits and both layers, and blends the fits with an estimate of its own. The same
    weights serve each colour channel, so it takes any number of them.

    Args:
        width: The channels of the U-Net's finest level.

    >>> import torchlr
    >>> net = torchlr.CLORD(shading=ShadingCorrection()).unroll(4)
    """

    width: int = 16

    def __post_init__(self) -> None:
        self.require_positive("width")
        self.widths = [self.width, self.width * 3 // 2, *[2 * self.width] * 2]
        fine, coarse = self.widths[:-1], self.widths[1:]
        self.reader = nn.Sequential(
            nn.Linear(CLUES + 1, 32), nn.SiLU(), nn.Linear(32, sum(self.widths) + FITS + 1)
        )
        self.down = nn.ModuleList(
            nn.Conv2d(before, after, 3, padding=1)
            for before, after in zip([2 * MAPS, *fine], self.widths, strict=True)
        )
        self.up = nn.ModuleList(
            nn.Conv2d(before, after, 3, padding=1)
            for before, after in zip(coarse, fine, strict=True)
        )
        self.whole = nn.Linear(coarse[-1], coarse[-1])
        self.head = nn.Conv2d(self.width, FITS + 1, 3, padding=1)
        for parameter in (*self.head.parameters(), *self.reader[-1].parameters()):
            nn.init.zeros_(parameter)

    def forward(self, level: Level, layers: Tensor, exposure: Exposure) -> tuple[Tensor, Exposure]:
        """Better layers, `(batch, 2, c, h, w)`, and the exposure that `level` needs with them."""
        cells = to_cells(level, layers)
        summary = sketch(cells, layers, exposure.offset)
        doubt = (summary.veil / summary.scale / THICKEST_VEIL) ** 4
        shading = self.predict(summary) / (1 + doubt.view(-1, 1, 1, 1))
        # The offsets stood in for the shading's parallax.
        moved = (gather(shading[:, None], cells.grid) - shading[:, None]) * cells.share
        offset = moved.sum((3, 4), keepdim=True) / cells.share.sum((3, 4), keepdim=True)
        exposure = exposure._replace(offset=exposure.offset + offset - offset[:, :1])
        shading = resize(shading, size_of(layers), "bicubic")
        return layers + torch.stack([-shading, shading], 1), exposure

    def predict(self, summary: Sketch) -> Tensor:
        """What each cell of the reflection lacks, `(batch, c, CELLS, CELLS)`."""
        colours, weights = summary.maps.shape[1], self.head.weight
        *biases, trust = (
            self.reader(summary.clues.to(weights))
            .repeat_interleave(colours, 0)[..., None, None]
            .split([*self.widths, FITS + 1], 1)
        )
        grey = summary.maps.mean(1, keepdim=True).expand_as(summary.maps)
        x = torch.cat([grey, 2 * (summary.maps - grey)], 2).flatten(0, 1)
        x = x.to(weights).contiguous(memory_format=torch.channels_last)
        skips: list[Tensor] = []
        for convolve, bias in zip(self.down, biases, strict=True):
            x = nn.functional.silu(convolve(nn.functional.avg_pool2d(x, 2) if skips else x) + bias)
            skips.append(x)
        # The colours share what they found, across the whole frame.
        shared = x.mean((2, 3)).unflatten(0, (-1, colours)).mean(1)
        x = x + self.whole(shared).repeat_interleave(colours, 0)[..., None, None]
        for convolve, skip in zip(self.up[::-1], skips[-2::-1], strict=True):
            x = nn.functional.silu(skip + resize(convolve(x), size_of(skip)))
        scores = self.head(x).to(summary.maps) + trust
        own, gates = scores.unflatten(0, (-1, colours)).split([1, FITS], 2)
        blend = (gates.tanh() * summary.maps[:, :, :FITS]).sum(2) + 0.2 * own[:, :, 0]
        return blend * summary.scale.view(-1, 1, 1, 1)
