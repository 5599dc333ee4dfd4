"""The camera's part: the tone curve under which the layers add, and each view's exposure."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from torchlr.ops.flow import size_of
from torchlr.ops.warp import Warp
from torchlr.reflection.filters import band_pass, blur
from torchlr.reflection.level import Level
from torchlr.reflection.motion.peeling import Peeler, log_level, peel_both

BENDS = [0.0, 0.3, 0.55]


class Tone(NamedTuple):
    """The curve `linear * v + quadratic * v^2` from stored values to light, one per batch item.

    Light adds, and cameras compress it, so a reflection looks weaker over a bright background.
    """

    linear: Tensor
    quadratic: Tensor

    @classmethod
    def bent(cls, bend: Tensor, views: Tensor) -> Self:
        """From straight at `bend` 0 to a square at 1, with slope 1 at the views' mean."""
        slope = 1 - bend + 2 * bend * views.mean((1, 2, 3, 4)).clamp_min(0)
        return cls((1 - bend) / slope, bend / slope)

    def _shaped(self, like: Tensor) -> tuple[Tensor, Tensor]:
        shape = (-1, *[1] * (like.ndim - 1))
        return self.linear.view(shape), self.quadratic.view(shape)

    def to_light(self, values: Tensor) -> Tensor:
        linear, quadratic = self._shaped(values)
        return torch.addcmul(linear, values.abs(), quadratic) * values

    def to_values(self, light: Tensor) -> Tensor:
        linear, quadratic = self._shaped(light)
        half = linear / 2
        return light / (half + torch.addcmul(half.square(), light.abs(), quadratic).sqrt())

    def slope(self, values: Tensor) -> Tensor:
        linear, quadratic = self._shaped(values)
        return linear + 2 * quadratic * values.abs()


class Exposure(NamedTuple):
    """The gain and offset, `(batch, n, c, 1, 1)`, that give each view the reference's exposure."""

    gain: Tensor
    offset: Tensor


@torch.no_grad()
def estimate_bend(views: Tensor, background: Warp, reflection: Warp, aligned: Tensor) -> Tensor:
    """The bend of `Tone`, `(batch,)`, under which two layers explain the views' edges best."""
    peelers = [Peeler(warp.dense(size_of(views))) for warp in (background, reflection)]
    weight = peelers[0].covered * peelers[1].covered * aligned[..., None, None, None]
    bends, brightness = views.new_tensor(BENDS), blur(views, 1.0)
    costs = []
    for bend in bends:
        tone = Tone.bent(bend, views)
        band = band_pass(tone.to_light(views))
        one, other = peel_both(band, *peelers)
        error = log_level((band - one - other) / tone.slope(brightness))
        costs.append((error * weight).mean((1, 2, 3, 4)) + 0.003 * bend)  # in doubt, straight
    return bends[torch.stack(costs).argmin(0)]


def match_exposure(level: Level, reflection: Tensor) -> Exposure:
    """The exposure under which each view has the mean and the contrast that the layers predict."""
    model = (level.views[:, 0] - reflection)[:, None] + level.reflected(reflection)
    views, model, shown = (x[..., ::2, ::2] for x in (level.views, model, level.weight))
    weight = shown

    def mean(x: Tensor) -> Tensor:
        return (weight * x).sum((3, 4), keepdim=True) / (weight.sum((3, 4), keepdim=True) + 1e-3)

    for _ in range(3):
        seen, wanted = mean(views), mean(model)
        spreads = (
            mean((x - centre).square()) + 1e-4 for x, centre in ((model, wanted), (views, seen))
        )
        gain = torch.div(*spreads).sqrt()
        offset = wanted - gain * seen
        error = (views * gain + offset - model).square().mean(2, keepdim=True)
        weight = shown / (1 + error / 0.02**2)
    return Exposure(gain / gain[:, :1], (offset - offset[:, :1]) / gain[:, :1])


def without_veil(layers: Tensor) -> Tensor:
    """The reflection, less a constant: no motion tells which layer that belongs to.

    Its darkest parts become black, or as far as the background allows, its dark parts grey.
    """
    values = layers[..., ::2, ::2].flatten(3)
    lowest = values.topk(values.shape[3] // 5 + 1, largest=False).values
    background_floor, floor = lowest[..., : values.shape[3] // 100 + 1].mean(3).unbind(1)
    tint = lowest[:, 1, :, -1] - floor
    room = (background_floor + floor).clamp_min(0)
    return (
        layers[:, 1] + ((tint.amax(1, keepdim=True) - tint).minimum(room) - floor)[..., None, None]
    )
