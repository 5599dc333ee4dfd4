"""Procedural pictures: a street to look at through a window, and a room to be mirrored in it."""

import colorsys
import math
from random import Random

import torch
from PIL import Image, ImageDraw
from torch import Tensor
from torch.nn.functional import interpolate

from torchlr.core.images import as_image
from torchlr.ops.flow import Size

Colour = tuple[int, ...]


def fractal_noise(size: Size, random: Random, cells: int = 3, octaves: int = 7) -> Tensor:
    """Clouds ``(h, w)`` in [0, 1]: ``cells`` bumps across, and ``octaves`` of finer detail."""
    generator = torch.Generator().manual_seed(random.getrandbits(32))
    noise = torch.zeros(1, 1, 1, 1)
    for octave in range(octaves):
        grid = [min(side, math.ceil(cells * 2**octave * side / max(size)) + 1) for side in size]
        noise = interpolate(noise, grid, mode="bicubic")
        noise += 0.65**octave * torch.randn(noise.shape, generator=generator)
    noise = interpolate(noise, size, mode="bicubic")[0, 0]
    return (noise - noise.min()) / (noise.max() - noise.min())


class _Canvas:
    """Draws with smooth edges, in units of the picture's height."""

    def __init__(self, size: Size, random: Random, colour: Colour) -> None:
        self.size, self.random, self.width = size, random, size[1] / size[0]
        self._oversampling = 3 if max(size) < 1000 else 1
        self._unit = size[0] * self._oversampling
        self._picture = Image.new("RGB", (size[1] * self._oversampling, self._unit), colour)
        self._draw = ImageDraw.Draw(self._picture, "RGBA")

    def colour(
        self, hue: tuple[float, float], chroma: tuple[float, float], value: tuple[float, float]
    ) -> Colour:
        hsv = (self.random.uniform(*limits) for limits in (hue, chroma, value))
        return tuple(round(255 * part) for part in colorsys.hsv_to_rgb(*hsv))

    def polygon(self, points: list[tuple[float, float]], colour: Colour) -> None:
        self._draw.polygon([(x * self._unit, y * self._unit) for x, y in points], colour)

    def box(self, x: float, y: float, width: float, height: float, colour: Colour) -> None:
        self.polygon([(x, y), (x + width, y), (x + width, y + height), (x, y + height)], colour)

    def blob(self, x: float, y: float, radius: float, colour: Colour, squash: float = 1) -> None:
        corners = x - radius, y - radius * squash, x + radius, y + radius * squash
        self._draw.ellipse([value * self._unit for value in corners], colour)

    def foliage(self, x: float, y: float, radius: float, hue: float) -> None:
        for leaf in range(70):
            dx, dy = (self.random.gauss(0, radius / 2.2) for _ in range(2))
            light = 0.2 + leaf / 170
            colour = self.colour((hue, hue + 0.08), (0.5, 0.85), (light, light + 0.2))
            self.blob(x + dx, y + dy, radius * self.random.uniform(0.1, 0.28), colour)

    def finish(self) -> Tensor:
        """The drawing ``(3, h, w)``, weathered so that no part of it is flat."""
        image = as_image(self._picture.reduce(self._oversampling))
        weathering = fractal_noise(self.size, self.random, cells=10)
        return (image * (0.75 + 0.45 * weathering)).clamp(0, 1)


def street(size: Size, random: Random) -> Tensor:
    """Painted houses, trees and cobbles under hills and clouds, ``(3, h, w)``."""
    canvas, between = _Canvas(size, random, (110, 170, 235)), random.uniform
    for _ in range(math.ceil(6 * canvas.width)):
        x, y = between(0, canvas.width), between(0, 0.3)
        for _ in range(24):
            dx, dy = random.gauss(0, 0.05), random.gauss(0, 0.01)
            canvas.blob(x + dx, y + dy, between(0.01, 0.04), (255, 255, 255, 80), 0.6)
    for level, haze in ((0.22, (105, 125, 165)), (0.32, (70, 115, 105))):
        ridge = fractal_noise((1, 160), random)[0].tolist()
        outline = [(canvas.width * i / 159, level + 0.16 * y) for i, y in enumerate(ridge)]
        canvas.polygon([*outline, (canvas.width, 1), (0, 1)], haze)
    canvas.box(0, 0.76, canvas.width, 0.24, (75, 70, 68))
    for _ in range(int(500 * canvas.width)):
        y, colour = between(0.76, 1), canvas.colour((0.04, 0.14), (0.05, 0.3), (0.35, 0.8))
        canvas.blob(between(0, canvas.width), y, 0.07 * (y - 0.62), colour, 0.45)
    x = -between(0, 0.1)
    while x < canvas.width:
        width = between(0.14, 0.24)
        _house(canvas, x, between(0.34, 0.52), width)
        x += width + between(0, 0.015)
    for _ in range(math.ceil(2 * canvas.width)):
        x, y = between(0, canvas.width), between(0.66, 0.72)
        canvas.box(x - 0.006, y, 0.012, 0.16, (60, 42, 30))
        canvas.foliage(x, y, between(0.05, 0.08), random.choice([0.05, 0.2, 0.27]))
    return canvas.finish()


def _house(canvas: _Canvas, x: float, top: float, width: float) -> None:
    between, ground = canvas.random.uniform, 0.78
    canvas.box(x, top, width, ground - top, canvas.colour((0, 1), (0.25, 0.65), (0.7, 1)))
    gable = [(x - 0.01, top), (x + width / 2, top - between(0.05, 0.12)), (x + width + 0.01, top)]
    canvas.polygon(gable, canvas.colour((0, 0.07), (0.4, 0.8), (0.3, 0.7)))
    columns, floors = canvas.random.randint(2, 3), round((ground - top) / between(0.08, 0.12))
    bay, storey = width / columns, (ground - top) / floors
    for floor in range(floors):
        for column in range(columns):
            left, upper = x + bay * (column + 0.22), top + storey * (floor + 0.2)
            canvas.box(left, upper, 0.56 * bay, 0.6 * storey, (245, 240, 228))
            for pane in (0.05, 0.3):
                glass = canvas.colour((0.52, 0.66), (0.3, 0.7), (0.1, 0.55))
                height = between(0.3, 0.5) * storey
                canvas.box(left + pane * bay, upper + 0.55 * storey, 0.21 * bay, -height, glass)


def room(size: Size, random: Random) -> Tensor:
    """Shelves of books, plates and plants behind hanging lamps, ``(3, h, w)``."""
    canvas, between = _Canvas(size, random, (38, 28, 26)), random.uniform
    shelf = between(0.15, 0.3)
    while shelf < 1.25:
        x = -between(0, 0.05)
        while x < canvas.width:
            x += _shelf_item(canvas, x, shelf)
        canvas.box(0, shelf, canvas.width, 0.018, (190, 140, 90))
        shelf += between(0.22, 0.28)
    lamps = math.ceil(2 * canvas.width)
    for lamp in range(lamps):
        x, y = (lamp + between(0.2, 0.8)) * canvas.width / lamps, between(0.18, 0.5)
        for ring in range(10):
            canvas.blob(x, y, 0.05 + 0.007 * ring, (255, 220, 150, 16))
        canvas.box(x - 0.003, 0, 0.006, y, (220, 210, 190))
        canvas.blob(x, y, 0.05, (255, 248, 220))
    return canvas.finish()


def _shelf_item(canvas: _Canvas, x: float, shelf: float) -> float:
    """Draw one thing standing on a shelf, and return the width that it takes."""
    between, kind = canvas.random.uniform, canvas.random.random()
    colour = canvas.colour((0, 1), (0.2, 0.8), (0.45, 1))
    if kind < 0.08:
        canvas.foliage(x + 0.06, shelf - 0.11, 0.055, 0.25)
        canvas.box(x + 0.035, shelf - 0.055, 0.05, 0.055, colour)
        return 0.12
    if kind < 0.16:
        for radius, paint in ((0.07, (240, 235, 225)), (0.05, colour), (0.02, (240, 235, 225))):
            canvas.blob(x + 0.075, shelf - 0.07, radius, paint)
        return 0.15
    width, height = between(0.02, 0.05), between(0.1, 0.2)
    canvas.box(x, shelf - height, width, height, colour)
    for _ in range(2):
        label = canvas.colour((0.08, 0.16), (0, 0.5), (0.1, 1))
        y = shelf - height * between(0.3, 0.9)
        canvas.box(x + 0.15 * width, y, 0.7 * width, between(0.006, 0.03), label)
    return width + between(0.002, 0.012)
