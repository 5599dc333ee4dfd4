"""Synthetic bursts through glass, with known layers and warps."""

import io
import math
from collections.abc import Sequence
from random import Random
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import interpolate

from torchlr.core.images import as_image
from torchlr.data.pictures import fractal_noise, room, street
from torchlr.io.pictures import to_bytes
from torchlr.ops.flow import Size, pixel_grid, size_of
from torchlr.ops.warp import FlowWarp, Warp

FLOW_SIDE = 128
"""The motion of a surface is smooth, so it is computed at this size and enlarged."""


class ReflectionScene(NamedTuple):
    """Views ``(n, 3, h, w)``, and the layers ``(3, h, w)`` that sum to the clean middle view."""

    views: Tensor
    background: Tensor
    reflection: Tensor
    background_warp: Warp
    reflection_warp: Warp
    gains: Tensor
    """Each view's exposure, ``(n, 1, 1, 1)``."""


def reflection_scene(
    seed: int = 0,
    size: Size = (192, 256),
    views: int = 5,
    *,
    photos: Sequence[Any] | None = None,
    strength: float = 0.3,
    motion: float | None = None,
    distance_ratio: float = 0.5,
    non_planarity: float | tuple[float, float] = 0.15,
    depth_edges: bool = False,
    hand_held: bool = True,
    exposure: float = 0.02,
    noise: float = 0.003,
    jpeg_quality: int | None = None,
) -> ReflectionScene:
    """A burst through glass. The reference is the middle view, ``views // 2``.

    A point moves by the camera's offset divided by its depth, and the nearest point of the
    background has depth 1. Equal arguments give equal scenes.

    Args:
        size: height and width.
        photos: the background and the reflection, as two images of any size; drawn by default.
        strength: the reflection's share of the light; the background has the rest.
        motion: pixels that depth 1 moves in the farthest view; 3% of the longer side by default.
        distance_ratio: the depth of the reflection's nearest point. At the default, the layers move
            ``motion`` pixels apart; at 1, not at all.
        non_planarity: how much deeper a layer's farthest point is than its nearest, as a fraction;
            one value for both layers, or one each. 0 is a plane.
        depth_edges: make a non-planar layer from two planes, one hiding parts of the other,
            instead of one smooth surface.
        hand_held: move the camera in all directions and turn it a little, instead of sliding it
            sideways in equal steps.
        exposure: the standard deviation of each view's log gain.
        noise: the standard deviation of the sensor's noise.
        jpeg_quality: compress each view at this quality.

    >>> scene = reflection_scene(seed=1, size=(48, 64), noise=0)
    >>> torch.allclose(scene.views[2], scene.background + scene.reflection)
    True
    """
    if views < 2 or min(size) < 8:
        raise ValueError(f"a scene needs 2 views of 8 pixels a side, not {views} of {size}")
    reliefs = non_planarity if isinstance(non_planarity, Sequence) else (non_planarity,) * 2
    if not 0 <= strength <= 1 or distance_ratio <= 0 or min(reliefs) < 0:
        raise ValueError("strength must be in [0, 1], distance_ratio > 0 and non_planarity >= 0")
    if photos is not None and len(photos) != 2:
        raise ValueError(f"photos must be a background and a reflection, not {len(photos)} images")

    random = Random(seed)
    motion = 0.03 * max(size) if motion is None else motion
    camera = _Camera.draw(views, motion, max(size), hand_held, random)
    # Layers extend beyond the frame, so that real content moves into the other views.
    margin = math.ceil(motion / min(distance_ratio, 1) + 0.03 * max(size) * hand_held) + 2
    canvas = size[0] + 2 * margin, size[1] + 2 * margin
    if photos is None:
        pictures = [draw(canvas, Random(random.random())) for draw in (street, room)]
    else:
        pictures = [_cover(as_image(photo, "photo").cpu().float(), canvas) for photo in photos]

    layers, warps = [], []
    frame = ..., slice(margin, -margin), slice(margin, -margin)
    for picture, share, depth, relief in zip(
        pictures, (1 - strength, strength), (1, distance_ratio), reliefs, strict=True
    ):
        film = _film_two_planes if depth_edges and relief else _film_surface
        seen, warp = film(picture, camera, depth, relief, Random(random.random()))
        layers.append(share * seen[frame].clamp(0, 1))
        warps.append(FlowWarp(warp.flow()[frame], warp.inverse().flow()[frame]))

    generator = torch.Generator().manual_seed(random.getrandbits(32))
    gains = (exposure * torch.randn(views, 1, 1, 1, generator=generator)).exp()
    gains[views // 2] = 1
    mixed = gains * (layers[0] + layers[1])
    mixed = (mixed + noise * torch.randn(mixed.shape, generator=generator)).clamp(0, 1)
    if jpeg_quality is not None:
        mixed = torch.stack([compress(view, jpeg_quality) for view in mixed])
    background, reflection = (layer[views // 2].clone() for layer in layers)
    return ReflectionScene(mixed, background, reflection, warps[0], warps[1], gains)


class _Camera(NamedTuple):
    offsets: Tensor
    """``(n, 2)``: how far depth 1 moves, in pixels."""
    turns: Tensor
    """``(n, 3, 3)``: the homography of each view's rotation, about the frame's centre."""

    @staticmethod
    def draw(views: int, motion: float, focal: float, hand_held: bool, random: Random) -> "_Camera":
        offsets, angles = torch.zeros(views, 2), torch.zeros(views, 3)
        offsets[:, 0] = torch.arange(views) - views // 2
        if hand_held:
            start = random.uniform(0, math.tau)
            for rank, view in enumerate(v for v in range(views) if v != views // 2):
                heading = start + math.tau * (rank + random.uniform(-0.3, 0.3)) / max(views - 1, 3)
                direction = torch.tensor([math.cos(heading), math.sin(heading)])
                offsets[view] = random.uniform(0.6, 1) * direction
                angles[view] = torch.tensor([random.uniform(-0.012, 0.012) for _ in range(3)])
        skew = torch.linalg.cross(angles[:, None], torch.eye(3)[None])
        lens = torch.tensor([focal, focal, 1.0])
        turns = torch.linalg.matrix_exp(skew) * (lens[:, None] / lens)
        return _Camera(offsets * motion / offsets.norm(dim=1).max(), turns)

    def warp(self, depth: Tensor, size: Size) -> FlowWarp:
        """The motion, in frames of ``size``, of a surface whose depth is given at reduced size."""
        whole = torch.tensor(size[::-1]).view(2, 1, 1)
        zoom = whole / torch.tensor(size_of(depth)[::-1]).view(2, 1, 1)
        points = (pixel_grid(size_of(depth), depth) + 0.5) * zoom - whole / 2
        shifted = points + self.offsets[..., None, None] / depth
        rays = torch.cat([shifted, torch.ones_like(shifted[:, :1])], 1)
        turned = torch.einsum("nij,njhw->nihw", self.turns, rays)
        return FlowWarp((turned[:, :2] / turned[:, 2:] - points) / zoom).dense(size)


def _film_surface(
    picture: Tensor, camera: _Camera, depth: float, relief: float, random: Random
) -> tuple[Tensor, FlowWarp]:
    """The views of a picture painted on a smooth surface, and their warp."""
    hills = fractal_noise((FLOW_SIDE, FLOW_SIDE), random, cells=1, octaves=2)
    warp = camera.warp(depth * (1 + relief * hills), size_of(picture))
    return warp.to_views(picture, "bicubic"), warp


def _film_two_planes(
    picture: Tensor, camera: _Camera, depth: float, relief: float, random: Random
) -> tuple[Tensor, FlowWarp]:
    """The views of a picture behind cut-outs of its mirror image, and their warp."""
    outline = fractal_noise(size_of(picture), random, cells=2, octaves=2)[None]
    cutout = (outline > outline.median()).float()
    near_views, near = _film_surface(picture.flip(-1), camera, depth, 0, random)
    far_views, far = _film_surface(picture, camera, depth * (1 + relief), 0, random)
    cover = near.to_views(cutout)
    forward = torch.where(cutout > 0.5, near.flow(), far.flow())
    backward = torch.where(cover > 0.5, near.inverse().flow(), far.inverse().flow())
    return torch.lerp(far_views, near_views, cover), FlowWarp(forward, backward)


def _cover(photo: Tensor, size: Size) -> Tensor:
    """The photo in RGB, scaled to cover ``size`` and cropped to it."""
    zoom = max(wanted / side for wanted, side in zip(size, size_of(photo), strict=True))
    scaled = [math.ceil(side * zoom) for side in size_of(photo)]
    photo = interpolate(photo[None, :3], scaled, mode="bicubic", antialias=True)[0].clamp(0, 1)
    top, left = (scaled[0] - size[0]) // 2, (scaled[1] - size[1]) // 2
    return photo[:, top : top + size[0], left : left + size[1]].expand(3, -1, -1)


def compress(view: Tensor, quality: int) -> Tensor:
    """A picture ``(3, h, w)`` after a round trip through JPEG."""
    file = io.BytesIO()
    Image.fromarray(to_bytes(view)).save(file, "JPEG", quality=quality)
    return as_image(Image.open(file))
