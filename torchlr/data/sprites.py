"""Random textures and animated shapes for synthetic clips."""

from __future__ import annotations

import math
import random
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Dice(random.Random):
    """Seeded numbers, smooth fields and textures, apart from the global random state."""

    def __init__(self, seed: int, photos: Sequence[Tensor] = ()) -> None:
        super().__init__(seed)
        self.generator = torch.Generator().manual_seed(seed)
        self.photos = photos

    def chance(self, probability: float) -> bool:
        return self.random() < probability

    def sign(self) -> int:
        return self.choice((-1, 1))

    def log_uniform(self, low: float, high: float) -> float:
        return low * (high / low) ** self.random()

    def rand(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self.generator)

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator)

    def colour(self) -> Tensor:
        """A colour (3, 1, 1). As in a street, most are close to grey."""
        tint = self.log_uniform(0.03, 0.6) * self.normal(3, 1, 1)
        return (self.uniform(0.03, 0.9) * tint.exp()).clamp(0, 1)

    def drift(self, length: int, count: int, period: float) -> Tensor:
        """Curves (length, count) of about unit size that forget their past in `period` frames."""
        knots = self.normal(1, count, math.ceil(length / period) + 1)
        return F.interpolate(knots, length, mode="linear", align_corners=True)[0].T

    def field(
        self,
        length: int,
        channels: int,
        cells: tuple[int, int],
        size: tuple[int, int],
        period: float = 1,
    ) -> Tensor:
        """Smooth noise (length, channels, *size) with about `cells` bumps down and across."""
        coarse = self.drift(length, channels * math.prod(cells), period)
        return F.interpolate(coarse.reshape(length, channels, *cells), size, mode="bicubic")

    def texture(self, side: int) -> Tensor:
        """A square (3, side, side) cut from a photo, or painted if there is none."""
        if not self.photos:
            return self._paint(side)
        photo = self.choice(self.photos)
        crop = round(min(photo.shape[1:]) * self.uniform(0.4, 1))
        top, left = (self.randint(0, extent - crop) for extent in photo.shape[1:])
        patch = photo[:, top : top + crop, left : left + crop].expand(3, -1, -1)
        patch = patch.float() if patch.is_floating_point() else patch / 255
        return F.interpolate(patch[None], (side, side), mode="bilinear", antialias=True)[0]

    def _paint(self, side: int) -> Tensor:
        canvas = self.colour().repeat(1, side, side)
        for _ in range(40):
            top, left = (self.randrange(side) for _ in range(2))
            height, width = (math.ceil(side * self.log_uniform(0.03, 0.5)) for _ in range(2))
            canvas[:, top : top + height, left : left + width] = self.colour()
        grain = sum(self.field(1, 1, (cells, cells), (side, side))[0] for cells in (4, 16, 48))
        return (canvas + 0.03 * grain).clamp(0, 1)


class Part(NamedTuple):
    """A rounded box that hangs from a joint at (x, y) and swings about it."""

    x: float
    y: float
    half_width: float
    half_height: float
    paint: int
    roundness: float = 1.0
    swing: float = 0.0
    tilt: float = 0.0


def _person(dice: Dice) -> list[Part]:
    girth, stride = dice.uniform(0.16, 0.28), dice.uniform(0.1, 0.45)
    legs = [Part(s * girth / 2, -0.05, girth / 2, 0.5, 0, swing=s * stride) for s in (-1, 1)]
    arms = [Part(s * girth, -0.62, 0.07, 0.36, dice.choice((1, 2)), swing=-s / 2) for s in (-1, 1)]
    head = [Part(0, -0.97, 0.12, 0.12, 3), Part(0.02, -0.9, 0.11, 0.14, 2)]
    return [*legs, Part(0, -0.67, girth, 0.42, 1, 0.6), *arms, *head]


def _vehicle(dice: Dice) -> list[Part]:
    half, tall = dice.uniform(0.45, 0.95), dice.uniform(0.18, 0.35)
    wheels = [Part(s * 0.6 * half, 2 * tall - 0.25, 0.15, 0.15, 3) for s in (-1, 1)]
    cabin = [Part(0, -0.5, 0.7 * half, 0.3, 0, 0.6), Part(0, -0.4, 0.58 * half, 0.14, 1, 0.4)]
    lamps = [Part(s * 0.75 * half, 0.05, 0.1, 0.05, 2) for s in (-1, 1)]
    return [*wheels, Part(0, -0.1, half, tall, 0, 0.5), *cabin, *lamps]


def _bundle(dice: Dice) -> list[Part]:
    return [
        Part(
            x=dice.uniform(-0.2, 0.2),
            y=dice.uniform(-0.2, 0.2),
            half_width=dice.log_uniform(0.1, 0.45),
            half_height=dice.uniform(0.15, 0.36),
            paint=dice.randrange(3),
            roundness=dice.random(),
            swing=dice.uniform(0, 0.2),
            tilt=dice.uniform(0, 2 * math.pi),
        )
        for _ in range(dice.randint(1, 5))
    ]


def draw_sprite(dice: Dice, path: Tensor, pixels: float, mimic: Tensor | None) -> Tensor:
    """An object as premultiplied RGBA (t, 4, s, s), about `pixels` wide.

    Its limbs swing as it follows `path` (t, 2), given in half-widths. Its colours stay close to
    `mimic` (3, 1, 1), if that is given.
    """
    side = min(max(round(pixels), 8), 64)
    axis = (torch.arange(side) + 0.5) * 2 / side - 1
    walked = path.diff(dim=0, prepend=path[:1]).norm(dim=1).cumsum(0)
    gait = (4 * walked + dice.uniform(0, 6)).sin().view(-1, 1, 1, 1)
    paints = []
    for index in range(4):
        colour = dice.colour() * (0.3 if index == 3 or dice.chance(0.25) else 1)
        if mimic is not None and dice.chance(0.7):
            colour = colour.lerp(mimic, dice.uniform(0.6, 0.92))
        pattern = dice.texture(side)
        pattern = pattern - pattern.mean((1, 2), keepdim=True)
        paint = (colour + dice.log_uniform(0.05, 0.9) * pattern).clamp(0, 1)
        paints.append(torch.cat([paint, torch.ones(1, side, side)]))
    sprite = torch.zeros(len(path), 4, side, side)
    for part in dice.choice((_person, _person, _vehicle, _bundle))(dice):
        angle = part.tilt + part.swing * gait
        x, y = axis - part.x, axis[:, None] - part.y
        across = x * angle.cos() + y * angle.sin()
        along = y * angle.cos() - x * angle.sin() - part.half_height
        corner = part.roundness * min(part.half_width, part.half_height)
        beyond_x = across.abs() - part.half_width + corner
        beyond_y = along.abs() - part.half_height + corner
        outside = (beyond_x.relu().square() + beyond_y.relu().square()).sqrt()
        distance = outside + beyond_x.maximum(beyond_y).clamp(max=0) - corner
        sprite = sprite.lerp(paints[part.paint], (0.5 - distance * side / 2).clamp(0, 1))
    return sprite
