"""Whether two motions are a background and a reflection, and which is which."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import max_pool2d

from torchlr.reflection.filters import NOISE, blur, consensus
from torchlr.reflection.motion.peeling import Peeler, log_level, peel_both
from torchlr.reflection.motion.sweep import Surface
from torchlr.reflection.sampling import gather

MIN_EVIDENCE = 0.19
"""What the best hundredth of the picture must reach; scenes with no reflection stay near 0.1."""
MIN_GLINTS = 0.001
GLINT_CONTRAST = 0.15


class Verdict(NamedTuple):
    """The flows of the background and the reflection; equal if it shows only as glints."""

    flows: Tensor
    separated: Tensor


def judge(views: Tensor, band: Tensor, single: Surface, first: Surface, second: Surface) -> Verdict:
    """Weigh the evidence that `second` is a transparent layer over `first`.

    `single` is the best account of the views by one opaque surface.
    """
    peelers = first.peeler(), second.peeler()
    evidence = blur(second.confidence * (first.confidence / 0.3).clamp_max(1), 4.0)
    if first.claimed_by(second).max() > 0.5:
        # The second motion may be a part of one opaque scene: ask for places that need both.
        rivals = (*peelers, single.peeler())
        alone = torch.stack([log_level(band - peeler(band)) for peeler in rivals]).amin(0)
        one, other = peel_both(band, *peelers)
        gain = alone - log_level(band - one - other)
        gain = gain * math.prod(peeler.covered for peeler in rivals)
        evidence = evidence.minimum(blur(gather(gain, peelers[0].to_layer).mean(0), 4.0))
        evidence = evidence * (gain.mean() > -0.01)  # thin objects gain along their outlines alone
    followed = evidence.quantile(0.99) > MIN_EVIDENCE
    if not followed:
        glints = _glints(views, single)
        return Verdict(torch.stack([single.flow()] * 2), glints > MIN_GLINTS)
    flows = torch.stack([first.flow(), second.flow()])
    strengths = _strengths(band, *peelers) + _strengths(blur(views, 1.6) - blur(views, 5), *peelers)
    return Verdict(flows.flip(0) if strengths[1] > strengths[0] else flows, followed)


def _strengths(band: Tensor, first: Peeler, second: Peeler) -> Tensor:
    """How much light each layer carries: the log of the summed 16th powers of its edges.

    Only their dark sides count, since the faintest reflection has bright glints. The power weighs
    contrast above busy texture. The layer peeled first takes what both could explain, so each goes
    first once.
    """
    forward, backward = (
        torch.stack([layer[0] for layer in peel_both(band, *order)])
        for order in ((first, second), (second, first))
    )
    darkness = -(forward + backward.flip(0)).flatten(1)
    return (16 * darkness.clamp_min(NOISE / 10).log()).logsumexp(1)


def _glints(views: Tensor, surface: Surface) -> Tensor:
    """The share of pixels lit up in a view or two, by a reflection too fast to follow.

    Misalignment darkens as many pixels as it brightens; a reflection only adds light.
    """
    peeler = surface.peeler()
    aligned = views[:1].lerp(gather(views, peeler.to_layer), peeler.shown)
    usual = consensus(aligned, aligned[0])
    aligned = aligned - (aligned - usual).mean((2, 3), keepdim=True)
    trusted = blur(surface.confidence[:, 0], 3.0) > 0.3
    brighter, darker = (
        ((sign * aligned - max_pool2d(sign * usual, 3, 1, 1)).amax(1) > GLINT_CONTRAST) & trusted
        for sign in (1, -1)
    )
    return (brighter.sum() - 3 * darker.sum()) / brighter.numel()
