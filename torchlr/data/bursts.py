"""Generated bursts with the flaws of real ones, to train on."""

import math
from pathlib import Path
from random import Random

import torch
from torch import Tensor

from torchlr.data.scenes import ReflectionScene, compress, reflection_scene
from torchlr.io import read_image
from torchlr.ops import FlowWarp, Warp
from torchlr.ops.flow import size_of
from torchlr.reflection.filters import blur, resize
from torchlr.reflection.sampling import to_grid, two_way


def log_uniform(random: Random, low: float, high: float) -> float:
    return math.exp(random.uniform(math.log(low), math.log(high)))


def detail_of(photo: Tensor, random: Random) -> Tensor:
    """Part of a photograph, turned and tinted, so that a few of them make many scenes."""
    for axis in (1, 2):
        whole = photo.shape[axis]
        side = round(whole * random.uniform(0.5, 1))
        # Mirrored at its edges, so that the subject is not always in the middle.
        photo = torch.cat([photo, photo.flip(axis), photo], axis)
        photo = photo.narrow(axis, random.randrange(2 * whole), side)
    tint = torch.tensor([random.uniform(0.8, 1) for _ in photo]).view(-1, 1, 1)
    return tint * (photo.mT if random.random() < 0.3 else photo)


def with_flaws(scene: ReflectionScene, random: Random, generator: torch.Generator) -> Tensor:
    """The views with some of what lenses, hands and glass add; the middle one has none."""
    count, size = len(scene.views), size_of(scene.views)

    def per_view(low: float, high: float, *shape: int) -> Tensor:
        spread = log_uniform(random, low, high) * (random.random() < 0.6)
        values = spread * torch.randn((count, *shape), generator=generator)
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
    random, generator = Random(seed), torch.Generator().manual_seed(seed)
    width = random.choice([160, 160, 168, 168, 176, 192, 208, 216, 240, 360])
    size, flawed = (width * 2 // 3, width), random.random() < 0.7
    gamma = random.uniform(1, 2.2) if flawed and random.random() < 0.75 else 1.0
    photos = None
    if paths:
        photos = [detail_of(read_image(path), random) ** gamma for path in random.sample(paths, 2)]
        if random.random() < 0.3:  # glass shows mostly the lamps and windows of a room
            photos[1] = (photos[1] / photos[1].max().clamp_min(0.1)) ** random.uniform(1, 2.5)
        photos[1] = blur(photos[1], log_uniform(random, 0.3, 4 if flawed else 1))
    scene = reflection_scene(
        seed,
        size,
        random.choice([2, 3, 4, 5, 5, 5, 5, 5, 5, 7]),
        photos=photos,
        strength=random.uniform(0.07 if flawed else 0.12, 0.4),
        motion=width * log_uniform(random, 0.02, 0.12),
        non_planarity=random.uniform(0, 0.4),
        depth_edges=random.random() < 0.4,
        hand_held=random.random() < 0.5,
        exposure=random.uniform(0, 0.08 if flawed else 0.04),
        noise=0,
    )
    views, background = scene.views, scene.background
    if flawed:
        corner = to_grid(torch.zeros(2, *size)).square().mean(0)
        vignette = 1 - random.uniform(0, 0.25) * (random.random() < 0.5) * corner
        views, background = with_flaws(scene, random, generator) * vignette, background * vignette
        scene = scene._replace(reflection=scene.reflection * vignette)
    punch = random.uniform(0, 0.6) * (gamma > 1)
    views, background = (developed(x, gamma, punch) for x in (views, background))
    grain = log_uniform(random, 0.001, 0.012) * torch.randn(views.shape, generator=generator)
    views = (views + grain).clamp(0, 1)
    if random.random() < 0.6:
        quality = random.randint(85, 98)
        views = torch.stack([compress(view, quality) for view in views])

    def estimated(warp: Warp, pixels: float) -> FlowWarp:
        flow = blur(warp.flow(size), random.uniform(0.3, 2))  # depth edges are never found exactly
        error = pixels * torch.randn((len(flow), 2, 5, 7), generator=generator)
        error[len(flow) // 2] = 0
        return two_way(flow + resize(error, size, "bicubic"))

    return scene._replace(
        views=views,
        background=background,
        background_warp=estimated(scene.background_warp, random.uniform(0, 0.04)),
        reflection_warp=estimated(scene.reflection_warp, random.uniform(0, 0.3 if flawed else 0.1)),
    )
