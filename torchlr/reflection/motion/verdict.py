"""Whether two motions are a background and a reflection, and which is which."""

import torch
from torch import Tensor
from torch.nn.functional import max_pool2d

from torchlr.reflection.filters import blur, consensus
from torchlr.reflection.motion.peeling import Peeler, log_level, peel_both
from torchlr.reflection.motion.sweep import Surface
from torchlr.reflection.sampling import gather

MIN_EVIDENCE = 0.19
"""What the best hundredth of the picture must reach; scenes with no reflection stay near 0.1."""
MIN_GLINTS = 0.001
GLINT_CONTRAST = 0.15


def judge(views: Tensor, band: Tensor, first: Surface, second: Surface) -> tuple[Tensor, Tensor]:
    """The flows of the background and the reflection, and whether there is a reflection."""
    peelers = first.peeler(), second.peeler()
    one, other = peel_both(band, *peelers)
    evidence = blur(second.confidence * (first.confidence / 0.3).clamp_max(1), 4.0)
    if first.claimed_by(second).max() > 0.5:
        # The second motion may be a part of one opaque scene: ask for places that need both.
        alone = torch.minimum(*(log_level(band - peeler(band)) for peeler in peelers))
        gain = (alone - log_level(band - one - other)) * peelers[0].covered * peelers[1].covered
        evidence = evidence.minimum(blur(gather(gain, peelers[0].to_layer).mean(0), 4.0))
    flows = torch.stack([first.flow(), second.flow()])
    found = evidence.quantile(0.99) > MIN_EVIDENCE
    if not found:
        return flows[[0, 0]], _glints(views, first, peelers[0]) > MIN_GLINTS
    # Fourth powers weigh contrast above busy texture.
    return flows.flip(0) if other[0].norm(4) > one[0].norm(4) else flows, found


def _glints(views: Tensor, surface: Surface, peeler: Peeler) -> Tensor:
    """The share of pixels lit up in a view or two, by a reflection too fast to follow.

    Misalignment darkens as many pixels as it brightens; a reflection only adds light.
    """
    aligned = views[:1].lerp(gather(views, peeler.to_layer), peeler.shown)
    usual = consensus(aligned, aligned[0])
    aligned = aligned - (aligned - usual).mean((2, 3), keepdim=True)
    trusted = blur(surface.confidence[:, 0], 3.0) > 0.3
    brighter, darker = (
        ((sign * aligned - max_pool2d(sign * usual, 3, 1, 1)).amax(1) > GLINT_CONTRAST) & trusted
        for sign in (1, -1)
    )
    return (brighter.sum() - 3 * darker.sum()) / brighter.numel()
