"""Section 2.4: a layer's warps from feature matches."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import grid_sample, interpolate

from torchlr.ops.flow import Size, size_of
from torchlr.ops.modes import full_precision
from torchlr.ops.warp import FlowWarp, HomographyWarp, SplineWarp, Warp

FEATURES = 1500
"""Per detector, at most."""
PIXELS_PER_FEATURE = 80
STRONGEST_SHARE = 0.2
"""Of the features, kept in the raw views, where it is the strongest that show the background."""
MIN_SIDE, MAX_SIDE = 256, 1200
"""Features are found on images enlarged or reduced to this range of longer sides."""
MAX_RATIO = 0.85
"""Of the best descriptor distance to the second best."""
INLIER_DISTANCE = 1.5
SAME_MOTION_DISTANCE = 2.0
MIN_MATCHES = 10
"""The smallest consistent set."""
SMOOTHING = 0.03
PATCH_SIDE = 24


class Features(NamedTuple):
    points: Tensor
    """``(k, 2)`` pixels, x first."""
    descriptors: Tensor


@torch.no_grad()
def update_warp(
    images: Tensor, reference: int, previous: FlowWarp, other: Warp | None = None
) -> tuple[FlowWarp, Tensor]:
    """The warp of the layer that dominates ``images`` ``(n, c, h, w)``, and where it is new.

    Matches that move with the ``other`` layer are removed first. A view with too few left keeps
    its ``previous`` warp, and is false in the ``(n,)`` flags.
    """
    size, share = size_of(images), STRONGEST_SHARE if other is None else 1.0
    # Building Kornia's modules draws from the global generator.
    with full_precision(images.device), torch.random.fork_rng(devices=[]):
        features = [detect_features(image, share) for image in images]
        warps: list[Warp] = [previous[view] for view in range(len(images))]
        matched = [view == reference for view in range(len(images))]
        for view in (view for view in range(len(images)) if view != reference):
            pairs = match_features(features[reference], features[view])
            if other is not None:
                pairs = pairs[~moves_with(pairs, other[view].flow(size))]
            # RANSAC branches on values throughout, and draws other samples on each device.
            if warp := fit_warp(pairs.cpu(), size):
                warps[view], matched[view] = warp.to(images), True
        return FlowWarp.stack(warps, size), torch.tensor(matched, device=images.device)


def detect_features(image: Tensor, share: float = 1.0) -> list[Features]:
    """SIFT's difference-of-Gaussian blobs and SURF's Hessian blobs, both with SIFT descriptors."""
    from kornia import feature

    height, width = size_of(image)
    zoom = min(max(height, width, MIN_SIDE), MAX_SIDE) / max(height, width)
    size = max(32, round(height * zoom)), max(32, round(width * zoom))
    grey = interpolate(image.mean(0)[None, None].float(), size, mode="bicubic", antialias=True)
    grey = (grey - grey.mean()) / (6 * grey.std()).clamp_min(0.01) + 0.5
    count = max(MIN_MATCHES, round(share * min(FEATURES, grey.numel() / PIXELS_PER_FEATURE)))
    describe = feature.LAFDescriptor(feature.SIFTDescriptor(PATCH_SIDE), PATCH_SIDE).to(grey.device)
    detectors = (
        feature.SIFTFeature(count, upright=True).detector,
        feature.MultiResolutionDetector(feature.BlobHessian(), count),
    )
    found = []
    for detect in detectors:
        frames, responses = detect.to(grey.device)(grey)
        real = responses[0] > 0  # Kornia pads to the count that was asked for.
        descriptors = describe(grey, frames)[0, real]
        scale = grey.new_tensor([width / size[1], height / size[0]])
        found.append(Features((frames[0, real, :, 2] + 0.5) * scale - 0.5, descriptors))
    return found


def match_features(reference: list[Features], view: list[Features]) -> Tensor:
    """Mutual nearest neighbours as ``(k, 2, 2)``: the point in the reference, then in the view."""
    from kornia.feature import match_smnn

    pairs = []
    for first, second in zip(reference, view, strict=True):
        _, indices = match_smnn(first.descriptors, second.descriptors, MAX_RATIO)
        pairs.append(torch.stack([first.points[indices[:, 0]], second.points[indices[:, 1]]], 1))
    return torch.cat(pairs)


def moves_with(pairs: Tensor, flow: Tensor) -> Tensor:
    """Which pairs a layer's flow ``(2, h, w)`` explains, ``(k,)``."""
    grid = (2 * pairs[:, 0] + 1) / pairs.new_tensor(size_of(flow)[::-1]) - 1
    expected = grid_sample(flow[None].to(pairs), grid[None, None], "nearest", "border", False)
    error = (pairs[:, 1] - pairs[:, 0] - expected[0, :, 0].T).norm(dim=1)
    return error < SAME_MOTION_DISTANCE * _pixel(size_of(flow))


def fit_warp(pairs: Tensor, size: Size) -> Warp | None:
    """Sequential RANSAC: a homography for one consistent set, a spline for several, else None."""
    from kornia.geometry import RANSAC

    ransac = RANSAC("homography", INLIER_DISTANCE * _pixel(size), max_iter=4, seed=0)
    matrices, consistent = [], []
    while len(pairs) >= MIN_MATCHES:
        matrix, inliers = ransac(pairs[:, 0], pairs[:, 1])
        if len(pairs[inliers, 0].div(4).round().unique(dim=0)) < MIN_MATCHES:
            break
        if _is_camera_motion(matrix, pairs[inliers], size):
            matrices.append(matrix)
            consistent.append(pairs[inliers])
        pairs = pairs[~inliers]
    if len(consistent) > 1:
        union = torch.cat(consistent)
        return SplineWarp(union[:, 0], union[:, 1], size, SMOOTHING)
    return HomographyWarp(matrices[0], size) if matrices else None


def _is_camera_motion(matrix: Tensor, pairs: Tensor, size: Size) -> bool:
    """False for the flips, collapses and horizons in the frame that chance matches produce."""
    corners = pairs.new_tensor([[x, y, 1] for x in (0, size[1]) for y in (0, size[0])])
    area_change = matrix.det() / (corners @ matrix[2]) ** 3
    return bool(((area_change > 0.5) & (area_change < 2)).all())


def _pixel(size: Size) -> float:
    """The unit of the distance limits: one pixel of the image in which features were found."""
    return max(1.0, max(size) / MAX_SIDE)
