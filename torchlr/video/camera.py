"""Follow a camera that shakes, pans or zooms.

A pose is an affine map (3, 3) from the scene to a frame. Its coordinates run from -1 to 1 across
the frame, so that one pose serves every resolution.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from torchlr.ops.flow import Size, read, size_of, unit_grid
from torchlr.ops.warp import AffineWarp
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


def _aligned(images: Tensor, poses: Tensor) -> tuple[Tensor, Tensor]:
    """Images (t, c, h, w) brought back from their poses, and 1 where they show the scene."""
    warp = AffineWarp(poses, size_of(images))
    return warp.to_layer(images), warp.valid().to(images)


def displacement(poses: Tensor) -> Tensor:
    """How far each pose moves the frame's corners at most, in half-frames."""
    return (poses - identity(poses)).abs().sum(2).amax(1)


def _outline(images: Tensor) -> Tensor:
    """Fine structure with its contrast evened out, so that neither light nor one object rules."""
    detail = blur(images, 1) - blur(images, 4)
    return (detail / (detail.abs().mean((-2, -1), keepdim=True) + 1e-3)).tanh()


def _descend(images: Tensor, target: Tensor, poses: Tensor, enough: float) -> Tensor:
    """Robust Gauss-Newton steps, until they are below `enough` pixels."""
    size = height, width = size_of(target)
    down, across = torch.gradient(target[0], spacing=(2 / height, 2 / width), dim=(-2, -1))
    places = F.pad(unit_grid(size, target), (0, 0, 0, 0, 0, 1), value=1)
    points, slopes, wanted = (x.flatten(1) for x in (places, torch.cat([across, down]), target))
    jacobian = (slopes[:, None] * points).flatten(0, 1)
    pairs = (jacobian[:, None] * jacobian).flatten(0, 1)
    unit = torch.eye(6, dtype=target.dtype, device=target.device)
    for _ in range(8):
        moved = poses[:, :2] @ points
        error = read(images, moved[:, :, None]).flatten(1) - wanted
        spread = 1.5 * error.abs().mean(1, keepdim=True) + 0.05
        inside = (1 - torch.maximum(*moved.abs().unbind(1))).sign_().relu_()
        weights = inside / (error / spread).square_().add_(1).square_()
        normal = weights @ pairs.T
        damping = 1e-3 * normal[:, ::7].mean(1).view(-1, 1, 1) + 1
        right = (weights * error) @ jacobian.T
        change = torch.linalg.solve(normal.view(-1, 6, 6).addcmul(damping, unit), right)
        change = change.view(-1, 2, 3).clamp(-0.1, 0.1)
        poses = poses.baddbmm(poses[..., :2], change, alpha=-1)
        if float(change.abs().sum(2).max()) * max(size) / 2 < enough:
            break
    return poses


def align(images: Tensor, reference: Tensor, poses: Tensor) -> Tensor:
    """Improve `poses` from a grey `reference` (1, 1, h, w) to grey `images` (t, 1, h, w).

    This is inverse-compositional Lucas-Kanade, from coarse to fine.
    """
    both = torch.cat([reference, images])
    for factor in (2, 1):
        outlines = _outline(_resize(both, (both.shape[-2] // factor, both.shape[-1] // factor)))
        poses = _descend(outlines[1:], outlines[:1], poses, STILL_PIXELS / 4 * factor)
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
    seen, inside = _aligned(outlines, poses)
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
    expected = AffineWarp(anchor.last[None], size_of(images)).to_views(_outline(anchor.picture))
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
    found = _pinned(AffineWarp(poses, size).to_layer(outlines), _outline(picture)) > 0.05
    source = (torch.arange(1, len(images) + 1, device=found.device) * found).cummax(0).values
    poses = torch.cat([last[None], poses])[source]
    onward = poses @ poses[-1].inverse()
    rests = displacement(onward).max() * max(size) / 2 < STILL_PIXELS
    if (rests and len(images) > 1) or displacement(poses[-1:]) > REACH:
        picture = median(images[-1:].lerp(*_aligned(images, onward)))[None]
        return poses @ pose, Anchor(picture, poses[-1] @ pose, identity(images)[0])
    picture = picture.lerp(median(picture.lerp(*_aligned(images, poses))), RENEWAL)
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
