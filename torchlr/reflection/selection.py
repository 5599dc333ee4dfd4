"""Choosing a few sharp, well-spread views from a video."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d

from torchlr.core.images import as_image

PREVIEW_SIDE = 640
"""Frames of this size are enough to judge by."""
MAX_SHIFT = 0.12
"""How far a view may lie from the reference, as a fraction of the longer side."""
KEYFRAME_SHIFT = 0.1


def select_views(
    frames: Iterable[Tensor], count: int = 5, reference: int | None = None
) -> tuple[list[int], int]:
    """Pick ``count`` frames ``(c, h, w)`` in one pass that keeps three numbers for each.

    The reference, unless given, is a sharp frame near the middle of the camera's path. The others
    come from the stretch of video that overlaps it well: each in turn is the sharp frame farthest,
    in place and in time, from those already picked.

    Returns:
        The picked indices in order, and the reference's index, which is one of them.

    >>> select_views(torch.rand(3, 32, 32).expand(21, 3, 32, 32), count=3)
    ([0, 10, 20], 10)
    """
    sharpness, places = _survey(frames)
    total = len(places)
    if reference is None:
        reference = _best(_merit(sharpness) * _centrality(places))
    if not 0 <= reference < total:
        raise ValueError(f"the reference must be from 0 to {total - 1}, not {reference}")

    nearby = _stretch(places, reference, count)
    merit, track = _merit(sharpness[nearby]), _track(places[nearby])
    picked = [reference - nearby.start]
    while len(picked) < min(count, len(track)):
        gaps = (track[:, None] - track[picked]).norm(dim=-1).amin(1)
        picked.append(_best(merit * gaps))
    return sorted(nearby.start + index for index in picked), reference


def _survey(frames: Iterable[Tensor]) -> tuple[Tensor, Tensor]:
    """Each frame's sharpness ``(t,)``, and its place ``(t, 2)`` in units of the longer side."""
    sharpness, places = [], []
    keyframe, origin = None, torch.zeros(2)
    for frame in frames:
        grey = as_image(frame, "frame").detach().mean(0).float().cpu()
        sharpness.append(float(grey.diff(2, 0).square().mean() + grey.diff(2, 1).square().mean()))
        small = avg_pool2d(grey[None], max(1, round(max(grey.shape) / 320)))[0]
        rows, columns = (torch.hann_window(side) for side in small.shape)
        spectrum = torch.fft.fft2((small - small.mean()) * rows[:, None] * columns)
        keyframe = spectrum if keyframe is None else keyframe
        shift = _phase_shift(spectrum, keyframe)
        places.append((origin + shift).tolist())
        if shift.norm() > KEYFRAME_SHIFT:
            keyframe, origin = spectrum, origin + shift
    if not places:
        raise ValueError("there are no frames to pick from")
    return torch.tensor(sharpness), torch.tensor(places)


def _phase_shift(spectrum: Tensor, keyframe: Tensor) -> Tensor:
    cross = spectrum * keyframe.conj()
    # Half whitening: a sharp peak that noise and compression blocks do not dominate.
    correlation = torch.fft.ifft2(cross / cross.abs().sqrt().clamp_min(1e-12)).real
    size = torch.tensor(correlation.shape)
    peak = torch.tensor(divmod(_best(correlation), correlation.shape[1]))
    return ((peak + size // 2) % size - size // 2) / size.max()


def _best(scores: Tensor) -> int:
    return int(scores.argmax())


def _merit(sharpness: Tensor) -> Tensor:
    """1 for the sharpest tenth of the frames, and falling quickly with blur."""
    typical = sharpness.quantile(0.9).clamp_min(1e-12)
    return (sharpness / typical).clamp(0.01, 1) ** 3


def _track(places: Tensor) -> Tensor:
    """Place and time on one scale. Time counts since a camera can circle a subject held still."""
    span = (places.amax(0) - places.amin(0)).norm().clamp_min(0.02)
    return torch.cat([places / span, torch.linspace(0, 0.5, len(places))[:, None]], 1)


def _centrality(places: Tensor) -> Tensor:
    track = _track(places)
    return (-4 * (track - track.mean(0)).square().sum(1)).exp()


def _stretch(places: Tensor, reference: int, count: int) -> slice:
    """The frames around the reference that overlap it well, and at least ``count`` of them."""
    far = ((places - places[reference]).norm(dim=1) > MAX_SHIFT).nonzero()[:, 0].tolist()
    start = max((index + 1 for index in far if index < reference), default=0)
    stop = min((index for index in far if index > reference), default=len(places))
    if stop - start < count:
        start = max(0, min(reference - count // 2, len(places) - count))
        stop = start + count
    return slice(start, stop)
