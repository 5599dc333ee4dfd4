"""Generated bursts with the flaws of real ones, to train on."""

from pathlib import Path

import torch
from torch import Tensor

from torchlr.data.scenes import ReflectionScene, compress, reflection_scene
from torchlr.data.sprites import Dice
from torchlr.io import read_image
from torchlr.ops import FlowWarp, Warp
from torchlr.ops.flow import size_of
from torchlr.reflection.filters import blur, resize
from torchlr.reflection.sampling import to_grid, two_way


def detail_of(photo: Tensor, dice: Dice) -> Tensor:
    """Part of a photograph, turned and tinted, so that a few of them make many scenes."""
    for axis in (1, 2):
        whole = photo.shape[axis]
        side = round(whole * dice.uniform(0.5, 1))
        # Mirrored at its edges, so that the subject is not always in the middle.
        photo = torch.cat([photo, photo.flip(axis), photo], axis)
        photo = photo.narrow(axis, dice.randrange(2 * whole), side)
    tint = torch.tensor([dice.uniform(0.8, 1) for _ in photo]).view(-1, 1, 1)
    return tint * (photo.mT if dice.chance(0.3) else photo)


def with_flaws(scene: ReflectionScene, dice: Dice) -> Tensor:
    """The views with some of what lenses, hands and glass add; the middle one has none."""
    count, size = len(scene.views), size_of(scene.views)

    def per_view(low: float, high: float, *shape: int) -> Tensor:
        spread = dice.log_uniform(low, high) * dice.chance(0.6)
        values = spread * dice.normal(count, *shape)
        values[count // 2] = 0
        return values

    # Glass reflects more at a slant.
    light = scene.views + per_view(0.01, 0.08, 1, 1, 1) * scene.reflection_warp.to_views(
        scene.reflection
    )
    shaken = per_view(0.2, 0.6).abs().tolist()
    light = torch.stack(
        [blur(view, sigma + 0.1) for view, sigma in zip(light, shaken, strict=True)]
    )
    white_balance = per_view(0.003, 0.02, 3, 1, 1)
    uneven = resize(per_view(0.002, 0.015, 1, 3, 4), size, "bicubic")
    veil = per_view(0.001, 0.02, 1, 1, 1) + resize(per_view(3e-4, 3e-3, 1, 3, 4), size, "bicubic")
    return light * (white_balance + uneven).exp() + veil


def developed(light: Tensor, gamma: float, punch: float) -> Tensor:
    """The values that a camera stores, under an S-shaped curve of strength `punch`."""
    values = light.clamp(0, 1) ** (1 / gamma)
    return values.lerp(values.square() * (3 - 2 * values), punch)


def burst(paths: list[Path], seed: int) -> ReflectionScene:
    """A small burst of two of the photographs, or of drawn layers if there are none.

    Its warps are imperfect, as estimated ones are. Most bursts also have a camera's flaws.
    """
    dice = Dice(seed)
    width = dice.choice([160, 160, 168, 168, 176, 192, 208, 216, 240, 360])
    size, flawed = (width * 2 // 3, width), dice.chance(0.7)
    gamma = dice.uniform(1, 2.2) if flawed and dice.chance(0.75) else 1.0
    photos = None
    if paths:
        photos = [detail_of(read_image(path), dice) ** gamma for path in dice.sample(paths, 2)]
        if dice.chance(0.3):  # glass shows mostly the lamps and windows of a room
            photos[1] = (photos[1] / photos[1].max().clamp_min(0.1)) ** dice.uniform(1, 2.5)
        photos[1] = blur(photos[1], dice.log_uniform(0.3, 4 if flawed else 1))
    scene = reflection_scene(
        seed,
        size,
        dice.choice([2, 3, 4, 5, 5, 5, 5, 5, 5, 7]),
        photos=photos,
        strength=dice.uniform(0.07 if flawed else 0.12, 0.4),
        motion=width * dice.log_uniform(0.02, 0.12),
        non_planarity=dice.uniform(0, 0.4),
        depth_edges=dice.chance(0.4),
        hand_held=dice.chance(0.5),
        exposure=dice.uniform(0, 0.08 if flawed else 0.04),
        noise=0,
    )
    views, background = scene.views, scene.background
    if flawed:
        corner = to_grid(torch.zeros(2, *size)).square().mean(0)
        vignette = 1 - dice.uniform(0, 0.25) * dice.chance(0.5) * corner
        views, background = with_flaws(scene, dice) * vignette, background * vignette
        scene = scene._replace(reflection=scene.reflection * vignette)
    punch = dice.uniform(0, 0.6) * (gamma > 1)
    views, background = (developed(x, gamma, punch) for x in (views, background))
    grain = dice.log_uniform(0.001, 0.012) * dice.normal(*views.shape)
    views = (views + grain).clamp(0, 1)
    if dice.chance(0.6):
        quality = dice.randint(85, 98)
        views = torch.stack([compress(view, quality) for view in views])

    def estimated(warp: Warp, pixels: float) -> FlowWarp:
        flow = blur(warp.flow(size), dice.uniform(0.3, 2))  # depth edges are never found exactly
        error = pixels * dice.normal(len(flow), 2, 5, 7)
        error[len(flow) // 2] = 0
        return two_way(flow + resize(error, size, "bicubic"))

    return scene._replace(
        views=views,
        background=background,
        background_warp=estimated(scene.background_warp, dice.uniform(0, 0.04)),
        reflection_warp=estimated(scene.reflection_warp, dice.uniform(0, 0.3 if flawed else 0.1)),
    )
