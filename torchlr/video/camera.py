"""Follow a camera that shakes, pans or zooms.

A pose is a homography (3, 3) from the scene to a frame. Its coordinates run from -1 to 1 across
the frame, so that one pose serves every resolution.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from torchlr.ops.flow import Size, size_of
from torchlr.video.filters import blur, median, shrink

COARSEST_SIDE = 12
STILL_PIXELS = 0.1
"""A camera counts as still if the grey images move less than this."""
PROBES = 4
"""The frames of a chunk that are tested for motion. If they have moved, all are aligned."""
PIECE = 8
"""Frames that are aligned together, starting from the pose of the frame before them."""
REACH = 0.15
"""The displacement at which the anchor is replaced."""
RENEWAL = 0.25
"""The weight of new frames in the anchor, which so follows slow changes of the scene."""


def identity(like: Tensor) -> Tensor:
    """One unmoved pose for each of `like`'s images."""
    return torch.eye(3, dtype=like.dtype, device=like.device).expand(len(like), 3, 3)


def _points(size: Size, like: Tensor) -> Tensor:
    """Homogeneous coordinates (3, h * w) of the pixels' centres."""
    y, x = ((torch.arange(n).to(like) + 0.5) * 2 / n - 1 for n in size)
    return F.pad(torch.stack(torch.meshgrid(x, y, indexing="xy")).flatten(1), (0, 0, 0, 1), value=1)


def _project(poses: Tensor, points: Tensor) -> Tensor:
    moved = poses @ points
    return moved[:, :2] / moved[:, 2:].clamp_min(1e-3)


def warp(
    images: Tensor, poses: Tensor, size: Size, mode: str = "bilinear"
) -> tuple[Tensor, Tensor]:
    """Images (t, c, h, w) read where `poses` take each pixel of `size`; and 1 where inside."""
    grid = _project(poses, _points(size, images)).unflatten(2, size)
    sampled = F.grid_sample(images, grid.permute(0, 2, 3, 1), mode, "border", align_corners=False)
    reach = grid.abs()
    return sampled, (1 - reach[:, :1].maximum(reach[:, 1:])).sign().relu()


def displacement(poses: Tensor) -> Tensor:
    """How far each pose moves the frame's corners at most, in half-frames."""
    corners = poses.new_tensor([[-1, 1, -1, 1], [-1, -1, 1, 1], [1, 1, 1, 1]])
    return (_project(poses, corners) - corners[:2]).abs().amax((1, 2))


def _outline(images: Tensor) -> Tensor:
    """Fine structure with its contrast evened out, so that neither light nor one object rules."""
    detail = blur(images, 1) - blur(images, 4)
    return (detail / (detail.abs().mean((-2, -1), keepdim=True) + 1e-3)).tanh()


def _jacobian(reference: Tensor) -> Tensor:
    """Derivatives (n, 6, pixels) of a reference by the entries of an affine motion."""
    height, width = size_of(reference)
    down, across = torch.gradient(reference, spacing=(2 / height, 2 / width), dim=(-2, -1))
    slopes = torch.stack([across, down], 1).flatten(3)
    return (slopes * _points((height, width), reference)).flatten(1, 2)


def _step(seen: Tensor, reference: Tensor, jacobian: Tensor, inside: Tensor) -> Tensor:
    """One robust Gauss-Newton step: the poses to compose with, (t, 3, 3)."""
    error = (seen - reference).flatten(1)
    spread = 1.5 * error.abs().mean(1, keepdim=True) + 0.05
    weights = (1 + (error / spread).square()).square().reciprocal() * inside
    weighted = jacobian * weights[:, None]
    normal = weighted @ jacobian.mT
    damping = 1e-3 * normal.diagonal(dim1=1, dim2=2).mean(1, keepdim=True) + 1
    normal = normal + torch.diag_embed(damping.expand(-1, 6))
    change = torch.linalg.solve(normal, (weighted * error[:, None]).sum(2))
    return identity(seen) - F.pad(change.view(-1, 2, 3).clamp(-0.1, 0.1), (0, 0, 0, 1))


def align(images: Tensor, reference: Tensor, poses: Tensor) -> Tensor:
    """Improve `poses` from a grey `reference` (1, 1, h, w) to grey `images` (t, 1, h, w).

    This is inverse-compositional Lucas-Kanade, from coarse to fine.
    """
    for factor in (2, 1):
        size = images.shape[-2] // factor, images.shape[-1] // factor
        moving, target = (_outline(_resize(x, size)) for x in (images, reference))
        jacobian = _jacobian(target)
        for _ in range(8):
            seen, inside = warp(moving, poses, size)
            step = _step(seen, target, jacobian, inside.flatten(1))
            poses = poses @ step
            if displacement(step).max() * max(size) / 2 < STILL_PIXELS / 4 * factor:
                break
    return poses


def _resize(images: Tensor, size: Size) -> Tensor:
    return F.interpolate(images, size, mode="bilinear", antialias=True)


def _cells(images: Tensor) -> Tensor:
    """Means over a grid of about 8 x 10 cells, (t, cells)."""
    return shrink(images, max(2, min(size_of(images)) // 8)).flatten(1)


def _pinned(outlines: Tensor, reference: Tensor) -> Tensor:
    """The share of each image that matches the reference to a fraction of a pixel."""
    error = outlines - reference
    pinned = _cells(error.square()) < 0.5 * _cells(reference.square())
    for slope in torch.gradient(reference, dim=(-2, -1)):
        pinned &= _cells(error * slope).abs() < STILL_PIXELS * _cells(slope.square())
    return pinned.float().mean(1)


def _gain(outlines: Tensor, reference: Tensor, poses: Tensor) -> Tensor:
    """The share of each image that `poses` explain better than a still camera, less the reverse.

    An object or a wave can drag an alignment with it, but then the fit worsens elsewhere.
    """
    seen, inside = warp(outlines, poses, size_of(outlines))
    still, moved, unrelated = (
        _cells((x - reference).square() * inside) for x in (outlines, seen, 0 * seen)
    )
    better, worse = moved < 0.8 * still.minimum(unrelated), still < 0.8 * moved.minimum(unrelated)
    return better.float().mean(1) - 2 * worse.float().mean(1)


def _shifts(outlines: Tensor, reference: Tensor) -> Tensor:
    """The translations by whole pixels that correlate best with the reference, as poses."""
    height, width = size_of(outlines)
    spectrum = torch.fft.rfft2(outlines) * torch.fft.rfft2(reference).conj()
    peak = torch.fft.irfft2(spectrum, s=(height, width)).flatten(1).argmax(1)
    shift = torch.stack([peak % width / width, peak // width / height], 1).to(outlines)
    return identity(outlines) + F.pad(2 * (shift - shift.round())[..., None], (2, 0, 0, 1))


class Anchor(NamedTuple):
    """A grey picture (1, 1, h, w) of the scene, its pose, and the last frame's pose from it."""

    picture: Tensor
    pose: Tensor
    last: Tensor


@torch.no_grad()
def follow(images: Tensor, anchor: Anchor | None) -> tuple[Tensor, Anchor]:
    """The poses of consecutive grey images (t, 1, h, w), and the anchor for those after them.

    While the camera rests, its poses are exactly equal.
    """
    still = identity(images)
    renewal = RENEWAL if anchor else 1.0
    anchor = anchor or Anchor(images[:1], still[0], still[0])
    if min(size_of(images)) < COARSEST_SIDE or not _has_moved(images, anchor):
        picture = anchor.picture.lerp(median(images[:: -(-len(images) // 5)]), renewal)
        return still @ anchor.pose, Anchor(picture, anchor.pose, still[0])
    poses = []
    for piece in images.split(PIECE):
        found, anchor = _track(piece, anchor)
        poses.append(found)
    return torch.cat(poses), anchor


def _locate(outlines: Tensor, images: Tensor, anchor: Anchor) -> Tensor:
    """Poses from the anchor to the images, searched around the last one."""
    expected = warp(_outline(anchor.picture), anchor.last.inverse()[None], size_of(images))[0]
    return align(images, anchor.picture, _shifts(outlines, expected) @ anchor.last)


def _has_moved(images: Tensor, anchor: Anchor) -> bool:
    """Judged by the last image and those least like the anchor, where a jolt would show."""
    unlike = (images - anchor.picture).abs().mean((1, 2, 3))
    unlike[-1] = torch.inf
    images = images[unlike.topk(min(PROBES, len(images))).indices]
    outlines, reference = _outline(images), _outline(anchor.picture)
    if _pinned(outlines, reference).min() > 0.15:
        return False
    if displacement(anchor.last[None]) * max(size_of(images)) / 2 > 1:
        return True
    gain = _gain(outlines, reference, _locate(outlines, images, anchor))
    return bool(gain.max() > 0.35 or (gain > 0.2).float().mean() >= 0.5)


def _track(images: Tensor, anchor: Anchor) -> tuple[Tensor, Anchor]:
    """`follow` for a camera that has moved."""
    (picture, pose, last), size, outlines = anchor, size_of(images), _outline(images)
    poses = _locate(outlines, images, anchor)
    # A frame that could not be aligned keeps the pose of the last one that could.
    found = _pinned(warp(outlines, poses, size)[0], _outline(picture)) > 0.05
    source = (torch.arange(1, len(images) + 1, device=found.device) * found).cummax(0).values
    poses = torch.cat([last[None], poses])[source]
    onward = poses @ poses[-1].inverse()
    rests = displacement(onward).max() * max(size) / 2 < STILL_PIXELS
    if (rests and len(images) > 1) or displacement(poses[-1:]) > REACH:
        picture = median(images[-1:].lerp(*warp(images, onward, size)))[None]
        return poses @ pose, Anchor(picture, poses[-1] @ pose, identity(images)[0])
    picture = picture.lerp(median(picture.lerp(*warp(images, poses, size))), RENEWAL)
    return poses @ pose, Anchor(picture, pose, poses[-1])


def overlapping(poses: Tensor) -> list[bool]:
    """Which poses keep part of the view in sight, at about the same scale."""
    return ((poses.det().abs().log().abs() < 0.3) & (displacement(poses) < 1.5)).tolist()


def lost(anchor: Anchor) -> bool:
    """Whether the camera has travelled so far that its poses must start afresh to stay precise."""
    return bool(torch.stack([anchor.pose, anchor.pose.inverse()]).abs().max() > 100)


def cuts(previous: Tensor, images: Tensor) -> list[int]:
    """The indices of the grey images that show another scene than the image before them."""
    cells = _cells(torch.cat([previous, images]))
    change = cells.diff(dim=0).abs().median(1).values
    # A cut stands out from its neighbours, unlike something large that passes close by.
    changed = change > 0.05 + (3 * change.median() if len(change) > 2 else 0)
    shapes = F.normalize(cells - cells.mean(1, keepdim=True), dim=1)
    unrelated = (shapes[1:] * shapes[:-1]).sum(1) < 0.5
    return (changed & unrelated).nonzero()[:, 0].tolist()
