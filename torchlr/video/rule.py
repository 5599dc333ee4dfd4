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
from torchlr.video.filters import blur, dilate, enlarge, erode, shrink

DEVIATIONS = (2.4, 6.0)
"""Of each pixel's own noise, in brightness and in colour. Codecs give colour noise long tails."""
FAINTEST = (0.14, 0.13)
"""Of the scene's contrast, in brightness and in colour."""
SHADING = 0.2
"""Of the background's brightness: soft shadows and reflections."""
RELIGHTING = 0.8
"""More of it where the background's texture still shows, as in a shadow or a beam of light."""
HALO = ((0.03, 0.0), (0.01, 0.1))
"""How the squares of strong changes nearby spill into brightness and colour, by blur and codec."""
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
    halo = (frames.new_tensor(HALO) @ nearby.flatten(2)).view_as(nearby)
    light = (shrink(background[:, :1], 2) * (SHADING + RELIGHTING * likeness)).square()
    passing = enlarge(torch.cat([halo[:, :1] + light, halo[:, 1:]], 1), 2, size_of(frames))
    deviations, faintest = frames.new_tensor([DEVIATIONS, FAINTEST]).view(2, 2, 1, 1)
    lasting = deviations.square() * noise.variance + (faintest * noise.contrast).square()
    excess = squares / (passing + lasting)
    excess = excess[:, 0] + excess[:, 1]
    return Cues(difference, likeness, 16 * (_cohere(excess / (1 + excess)) - 0.53))


def _likeness(images: Tensor, background: Tensor) -> Tensor:
    """The fourth power of the local correlation of fine detail, where that is positive."""
    ours, theirs = images - blur(images, 2), background - blur(background, 2)
    shared, own, other = (
        blur(shrink(a * b, 2), 1) for a, b in ((ours, theirs), (ours, ours), (theirs, theirs))
    )
    return (shared.relu().square() / ((own + 1e-5) * (other + 1e-5))).square()


def _cohere(votes: Tensor) -> Tensor:
    """Votes (t, h, w) in [0, 1], with specks, holes and flicker evened out."""
    smooth = blur(votes, 1)
    grown = dilate(smooth, GAP)
    votes = votes.lerp(erode(grown, GAP), 0.5)
    if len(votes) == 1:
        return votes
    around = torch.cat([grown[1:2], grown, grown[-2:-1]])
    return votes.sub((smooth - around[:-2].maximum(around[2:])).relu(), alpha=FLICKER)
