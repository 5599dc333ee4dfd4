"""From frames and their backgrounds to the odds that each pixel is foreground.

A pixel's change is measured against a tolerance, the sum of the squares of all that can change a
pixel without an object. The constants below were fitted once, to real and generated clips.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from torchlr.ops.flow import size_of
from torchlr.video.background import Noise
from torchlr.video.colour import deviation, energy
from torchlr.video.filters import blur, dilate, enlarge, erode, shrink, whole_blocks

DEVIATIONS = (2.4, 6.0)
"""Of each pixel's own noise, in brightness and in colour. Codecs give colour noise long tails."""
FAINTEST = (0.14, 0.13)
"""Of the scene's contrast, in brightness and in colour."""
SHADING = 0.18
"""Of the background's brightness: soft shadows and reflections."""
RELIGHTING = 0.8
"""More of it where the background's texture still shows, as in a shadow or a beam of light."""
HALO = (0.03, 0.1)
"""How the squares of strong changes spill onto their neighbours, by blur and codec."""
GAP = 4
"""The radius of the holes that are closed, where an object happens to match its background."""
FLICKER = 0.25
"""The discount on evidence that neither the frame before nor the frame after supports."""


class Evidence(NamedTuple):
    """Consecutive frames and their backgrounds (t, c, h, w), reduced and in opponent colours."""

    frames: Tensor
    background: Tensor
    noise: Noise


class Cues(NamedTuple):
    """What the rule makes of the evidence.

    Attributes:
        difference: (t, c, h, w), the `deviation` of the frames.
        likeness: (t, 1, h / 2, w / 2), 1 where they have the background's texture.
        log_odds: (t, h, w), of foreground.
    """

    difference: Tensor
    likeness: Tensor
    log_odds: Tensor


def judge(evidence: Evidence) -> Cues:
    """Apply the fixed rule."""
    frames, background, noise = evidence
    difference = deviation(frames, background)
    squares = energy(difference)
    likeness = _likeness(frames[:, :1], background[:, :1])
    nearby = dilate(energy(blur(shrink(difference, 2), 1)), 2)
    halo = nearby * frames.new_tensor(HALO).view(2, 1, 1)
    halo[:, 1].add_(nearby[:, 0], alpha=HALO[1] / 10)
    light = (shrink(background[:, :1], 2) * (SHADING + RELIGHTING * likeness)).square()
    halo[:, :1] += light
    deviations, faintest = frames.new_tensor([DEVIATIONS, FAINTEST]).view(2, 2, 1, 1)
    lasting = deviations.square() * noise.variance + (faintest * noise.contrast).square()
    excess = squares.div_(enlarge(halo, 2, size_of(frames)).add_(lasting))
    excess = excess[:, 0] + excess[:, 1]
    return Cues(difference, likeness, _cohere(excess / (1 + excess)).sub_(0.53).mul_(16))


def _diagonals(images: Tensor) -> tuple[Tensor, Tensor]:
    """The differences along both diagonals of each block of 2 x 2 pixels."""
    images = whole_blocks(images, 2)
    upper, lower = images[..., ::2, :], images[..., 1::2, :]
    return upper[..., ::2] - lower[..., 1::2], upper[..., 1::2] - lower[..., ::2]


def _likeness(images: Tensor, background: Tensor) -> Tensor:
    """The fourth power of the local correlation of fine detail, where that is positive."""
    ours, theirs = _diagonals(images), _diagonals(background)
    shared, own, other = (
        blur((a[0] * b[0]).addcmul(a[1], b[1]), 1)
        for a, b in ((ours, theirs), (ours, ours), (theirs, theirs))
    )
    return (shared.relu().square() / ((own + 1e-4) * (other + 1e-4))).square()


def _cohere(votes: Tensor) -> Tensor:
    """Votes (t, h, w) in [0, 1], with specks, holes and flicker evened out."""
    smooth = blur(votes, 1)
    grown = dilate(smooth, GAP)
    votes = votes.lerp(erode(grown, GAP), 0.5)
    if len(votes) == 1:
        return votes
    around = torch.cat([grown[1:2], grown, grown[-2:-1]])
    return votes.sub((smooth - around[:-2].maximum(around[2:])).relu(), alpha=FLICKER)
