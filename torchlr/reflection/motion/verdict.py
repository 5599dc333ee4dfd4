"""Whether two motions are a background and a reflection, and which is which."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import max_pool2d

from torchlr.reflection.filters import blur, consensus
from torchlr.reflection.motion.peeling import log_level, peel_both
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
    one, other = peel_both(band, *peelers)
    evidence = blur(second.confidence * (first.confidence / 0.3).clamp_max(1), 4.0)
    if first.claimed_by(second).max() > 0.5:
        # The second motion may be a part of one opaque scene: ask for places that need both.
        rivals = (*peelers, single.peeler())
        alone = torch.stack([log_level(band - peeler(band)) for peeler in rivals]).amin(0)
        gain = alone - log_level(band - one - other)
        gain = gain * math.prod(peeler.covered for peeler in rivals)
        evidence = evidence.minimum(blur(gather(gain, peelers[0].to_layer).mean(0), 4.0))
        evidence = evidence * (gain.mean() > -0.01)  # thin objects gain along their outlines alone
    followed = evidence.quantile(0.99) > MIN_EVIDENCE
    if not followed:
        glints = _glints(views, single)
        return Verdict(torch.stack([single.flow()] * 2), glints > MIN_GLINTS)
    flows = torch.stack([first.flow(), second.flow()])
    return Verdict(flows.flip(0) if _strength(other[0]) > _strength(one[0]) else flows, followed)


def _strength(band: Tensor) -> Tensor:
    """How much light a layer carries, judged by its edges at two scales.

    Only their dark sides count, since the faintest reflection has bright glints. High powers weigh
    contrast above busy texture, and the factor keeps them from underflowing.
    """
    fine, broad = ((100 * edges).clamp_max(0).norm(8) for edges in (band, blur(band, 4.0)))
    return fine * broad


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
