"""Seeded synthetic surveillance clips with exact masks."""

from __future__ import annotations

import io
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from torchlr.data.sprites import Dice, draw_sprite

CHALLENGES = (
    "noise",
    "compression",
    "blur",
    "gain",
    "illumination",
    "water",
    "leaves",
    "snow",
    "shadows",
    "camouflage",
    "stopping",
    "bootstrap",
    "jitter",
    "pan",
    "zoom",
    "surf",
    "reflections",
    "smear",
    "crowd",
)


class Clip(NamedTuple):
    """Frames (t, 3, h, w) in [0, 1], their bool mask (t, h, w), and the frames without objects."""

    frames: Tensor
    mask: Tensor
    background: Tensor


def synthetic_clip(
    challenges: str | Iterable[str] = (),
    *,
    length: int = 48,
    size: tuple[int, int] = (120, 160),
    photos: Sequence[Tensor] = (),
    darkest_shadow: float = 0.7,
    seed: int = 0,
) -> Clip:
    """People, vehicles and other shapes that cross a scene, under any of `CHALLENGES`.

    Args:
        challenges: Names from `CHALLENGES`. The seed draws the strength of each.
        length: The number of frames.
        size: Their height and width.
        photos: Images (3, h, w), uint8 or in [0, 1], from which the scene and the objects take
            their texture. Without them, textures are generated.
        darkest_shadow: The largest share of the light that a shadow may take.
        seed: Equal seeds give equal clips.

    >>> clip = synthetic_clip(["shadows", "jitter"], length=8, size=(48, 64))
    >>> clip.frames.shape, clip.mask.shape
    (torch.Size([8, 3, 48, 64]), torch.Size([8, 48, 64]))
    """
    chosen = {challenges} if isinstance(challenges, str) else set(challenges)
    if unknown := chosen - set(CHALLENGES):
        raise ValueError(f"unknown challenges {sorted(unknown)}; choose from {CHALLENGES}")
    if length < 1 or min(size) < 8:
        raise ValueError(f"a clip needs a frame of 8x8 or more, not {length} of {size}")
    dice = Dice(seed, photos)
    points = _camera(dice, chosen, length, size)
    background = _scenery(dice, chosen, points)
    frames, cover = _populate(dice, chosen, points, background, darkest_shadow)
    light = _light(dice, chosen, points)
    frames, background = frames * light, background * light
    return Clip(_record(dice, chosen, frames), cover > 0.5, background.clamp(0, 1))


def _sample(images: Tensor, points: Tensor, padding: str = "reflection") -> Tensor:
    images = images.expand(len(points), -1, -1, -1)
    return F.grid_sample(images, points, padding_mode=padding, align_corners=False)


def _camera(dice: Dice, chosen: set[str], length: int, size: tuple[int, int]) -> Tensor:
    """Where each pixel looks, (t, h, w, 2). The longer side of a still view spans [-1, 1]."""
    time = torch.linspace(-1, 1, length)
    shift, angle, scale = torch.zeros(length, 2), torch.zeros(length), torch.ones(length)
    if "jitter" in chosen:
        shake = dice.log_uniform(0.004, 0.03)
        shift += shake * dice.normal(length, 2)
        angle += 0.3 * shake * dice.normal(length)
    if "pan" in chosen:
        shift += time[:, None] * torch.tensor([dice.sign() * dice.uniform(0.1, 0.4), 0.03])
    if "zoom" in chosen:
        scale = (dice.sign() * dice.uniform(0.08, 0.2) * time).exp()
    cos, sin = scale * angle.cos(), scale * angle.sin()
    rows = torch.stack([cos, -sin, shift[:, 0], sin, cos, shift[:, 1]], 1).view(-1, 2, 3)
    rows[..., :2] *= torch.tensor(size[::-1]) / max(size)
    return F.affine_grid(rows, [length, 1, *size], align_corners=False)


def _region(dice: Dice, points: Tensor) -> Tensor:
    """A soft mask (t, 1, h, w) of about half of the scene."""
    field = dice.field(1, 1, (4, 2), (32, 32))
    return _sample(torch.sigmoid(12 * (field - field.median() + dice.uniform(-0.4, 0.6))), points)


def _scenery(dice: Dice, chosen: set[str], points: Tensor) -> Tensor:
    length, height, width, _ = points.shape
    side = max(height, width)
    scene = dice.texture(side)[None]
    if dice.chance(0.6):  # Roads, floors and walls are nearly plain.
        plain = dice.colour() + dice.uniform(0.02, 0.25) * (dice.texture(side) - 0.5)
        scene = scene.lerp(plain, torch.sigmoid(30 * dice.field(1, 1, (3, 3), (side, side))))
    looked_at = points
    if "leaves" in chosen:
        boughs = dice.randint(6, 30)
        sway = dice.field(length, 2, (boughs, boughs), (height, width), dice.uniform(1, 4))
        sway = sway * _region(dice, points) * dice.log_uniform(0.005, 0.03)
        looked_at = points + sway.permute(0, 2, 3, 1)
    frames = _sample(scene, looked_at)
    if "water" in chosen:
        ripples = torch.zeros(length, 1, height, width)
        for _ in range(2):
            rows = dice.log_uniform(0.08, 0.7) * height
            cells = (math.ceil(rows) + 1, math.ceil(rows / dice.uniform(1, 5)) + 1)
            ripples += dice.field(length, 1, cells, (height, width), dice.log_uniform(1, 8))
        ripples += dice.uniform(-0.1, 0.4) * ripples.square()  # Foam and glints are bright.
        water = dice.colour() + dice.log_uniform(0.015, 0.1) * ripples * (0.7 + dice.colour() / 2)
        frames = frames.lerp(water, _region(dice, points) * dice.uniform(0.6, 1))
    if "surf" in chosen:
        cells = dice.randint(4, 14), dice.randint(2, 5)
        waves = dice.field(length, 1, cells, (height, width), dice.uniform(3, 12))
        froth = dice.field(length, 1, (height // 3, width // 6), (height, width), 2)
        foam = torch.sigmoid(dice.uniform(1, 6) * (waves + 0.3 * froth - 0.5))
        sea = dice.colour() + dice.log_uniform(0.05, 0.25) * foam * (1 + 0.2 * froth) + 0.02 * waves
        frames = frames.lerp(sea, _region(dice, points) if dice.chance(0.6) else 0.9)
    return frames.clamp(0, 1)


def _path(dice: Dice, chosen: set[str], length: int, radius: float, extent: Tensor) -> Tensor:
    """An object's centre in each frame, (t, 2)."""
    time = torch.arange(length)
    speed = torch.full((length,), dice.log_uniform(2, 9) / max(length, 24))
    passing = dice.randint(0, length - 1)
    if "bootstrap" in chosen and dice.chance(0.7):
        passing, speed = dice.randint(0, length // 8), 0.6 * speed
    if "stopping" in chosen and dice.chance(0.6):
        speed = 2 * speed * ((time - passing).abs() > dice.uniform(0.1, 0.35) * length)
    heading = dice.uniform(0, 2 * math.pi) + 0.3 * dice.drift(length, 1, 16)[:, 0]
    steps = speed[:, None] * torch.stack([heading.cos(), 0.6 * heading.sin()], 1)
    path = steps.cumsum(0) + 0.02 * radius * dice.drift(length, 2, 4)
    return path - path[passing] + extent * (1.6 * dice.rand(2) - 0.8)


def _populate(
    dice: Dice, chosen: set[str], points: Tensor, background: Tensor, darkest: float
) -> tuple[Tensor, Tensor]:
    """The frames with objects and their shadows, and the share of each pixel under an object."""
    length, height, width, _ = points.shape
    side = max(height, width)
    extent = torch.tensor([width, height]) / side
    typical = dice.log_uniform(0.06, 0.55)
    lean, reach = dice.uniform(-1.6, 1.6), dice.sign() * dice.uniform(0.15, 0.7)
    objects, shade = torch.zeros(length, 4, height, width), torch.zeros(length, 1, height, width)
    fewest = 3 + round(0.3 / typical) if "crowd" in chosen else 1
    gloss = dice.uniform(0.08, 0.35) if "reflections" in chosen else 0
    for _ in range(dice.randint(fewest, fewest + 1 + round(0.4 / typical))):
        radius = typical * dice.log_uniform(0.6, 1.5)
        path = _path(dice, chosen, length, radius, extent)
        mimic = "camouflage" in chosen and dice.chance(0.7)
        surroundings = _sample(background[:1], (path.median(0).values / extent).view(1, 1, 1, 2))
        sprite = draw_sprite(dice, path / radius, radius * side, surroundings[0] if mimic else None)
        local = (points - path[:, None, None]) / radius
        layer = _sample(sprite, local, "zeros")
        if "smear" in chosen:
            exposure = (path.diff(dim=0, prepend=path[:1]) / radius / 4).clamp(-0.04, 0.04)
            for turn in (-1, 1):
                layer += _sample(sprite, local + turn * exposure[:, None, None], "zeros")
            layer /= 3
        objects = layer + objects * (1 - layer[:, 3:])
        across, down = local.unbind(-1)
        foot = (
            float((sprite[0, 3].amax(1).sign() * torch.arange(sprite.shape[-1])).max())
            / sprite.shape[-1]
            * 2
            - 1
        )
        if gloss:
            mirrored = torch.stack([across, 2 * foot - down], -1)
            image = gloss * _sample(F.adaptive_avg_pool2d(sprite, 10), mirrored, "zeros")
            background = image[:, :3] + background * (1 - image[:, 3:])
        if "shadows" in chosen:
            above = (down - foot) / reach
            cast = torch.stack([across + lean * above, foot + above], -1)
            if abs(lean) < 0.5:  # Under a high light, the shadow lies beside and below the object.
                cast = 0.9 * local - torch.tensor([lean, 0.15])
            elif abs(lean) > 1.15:  # Under a low one, a deep object casts a long, wide band.
                stretch = 1 + 2 * abs(reach)
                cast = torch.stack([across / stretch - lean / 3, 1.8 * (down - foot) + 0.5], -1)
            outline = F.adaptive_avg_pool2d(sprite[:, 3:], dice.randint(5, 32))
            shade = shade.maximum(_sample(outline, cast, "zeros"))
    darkness = dice.uniform(0.12, darkest) * (1 + dice.uniform(0, 0.1) * torch.tensor([1, 0, -1]))
    ground = background * (1 - shade * darkness.view(3, 1, 1))
    return objects[:, :3] + ground * (1 - objects[:, 3:]), objects[:, 3]


def _light(dice: Dice, chosen: set[str], points: Tensor) -> Tensor:
    """What multiplies each frame."""
    length, height, width, _ = points.shape
    light = torch.zeros(length, 1, 1, 1)
    if "gain" in chosen:
        switch = dice.uniform(-0.3, 0.3) * (torch.arange(length) > dice.randint(0, length))
        exposure = dice.uniform(0.02, 0.15) * dice.drift(length, 1, 10) + switch[:, None]
        light = (exposure + 0.02 * dice.drift(length, 3, 16))[..., None, None]
    if "illumination" in chosen:
        sunlit = _region(dice, points) * (0.5 + _sample(dice.texture(height)[None, :1], points))
        sun = dice.uniform(0.05, 0.25) * dice.drift(length, 1, 16)[..., None, None]
        clouds = dice.field(length, 1, (3, 4), (height, width), 14)
        light = light + sun * sunlit + dice.uniform(0.01, 0.1) * clouds
    return light.exp()


def _record(dice: Dice, chosen: set[str], frames: Tensor) -> Tensor:
    """What the air, the lens, the sensor and the codec do to the frames."""
    length, _, height, width = frames.shape
    if "snow" in chosen:
        flakes = dice.field(length, 1, (height // 2, width // 2), (height, width), 1)
        frames = frames.lerp(torch.ones(()), (flakes - dice.uniform(1.8, 2.8)).clamp(0, 0.7))
    if "blur" in chosen:
        soft = F.avg_pool2d(F.pad(frames, (1, 1, 1, 1), mode="replicate"), 3, 1)
        focus = dice.uniform(0.2, 0.8) + dice.uniform(0, 0.4) * dice.drift(length, 1, 2)
        frames = frames.lerp(soft, focus.clamp(0, 1)[..., None, None])
    noise = dice.log_uniform(0.008, 0.04) if "noise" in chosen else dice.log_uniform(0.001, 0.006)
    grain = dice.normal(length, 1, height, width) + 0.5 * dice.normal(*frames.shape)
    levels = ((frames + noise * grain).clamp(0, 1) * 255).round().byte()
    if "compression" in chosen:
        quality = dice.randint(55, 95)
        levels = torch.stack([_jpeg(frame, quality) for frame in levels])
    return levels / 255


def _jpeg(frame: Tensor, quality: int) -> Tensor:
    file = io.BytesIO()
    Image.fromarray(frame.permute(1, 2, 0).numpy()).save(file, "JPEG", quality=quality)
    return torch.from_numpy(np.array(Image.open(file))).permute(2, 0, 1)
