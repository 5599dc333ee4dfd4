"""A small network that corrects the fixed rule, from the same evidence."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchlr.core import Component
from torchlr.ops.flow import size_of
from torchlr.video.colour import energy
from torchlr.video.filters import enlarge, whole_blocks
from torchlr.video.rule import Cues, Evidence

FEATURES = 12
ODDS_SCALE = 8.0
BATCH_PIXELS = 3 * 2**17
"""The network takes this many at once, which bounds the memory of its layers."""


def features(evidence: Evidence, cues: Cues) -> Tensor:
    """The network's input (t, 12, h, w), of about unit size. The rule's log odds come first."""
    frames, background, (variance, crowding, contrast) = evidence
    difference = F.pad(cues.difference, (0, 0, 0, 0, 0, 3 - frames.shape[1]))
    spread = (variance + 1e-5).sqrt()
    ours, theirs = frames[:, :1], background[:, :1]
    maps = [
        cues.log_odds[:, None] / ODDS_SCALE,
        _squash(difference / contrast * difference.new_tensor([2, 6, 6]).view(3, 1, 1)),
        (energy(difference) / spread.square() + 1).log() / 4,
        _squash(2 * ((ours.relu() + 0.02) / (theirs.relu() + 0.02)).log()),
        4 * ours - 2,
        4 * theirs - 2,
        ((spread[:1] / contrast).log() / 2 + 1.5).expand_as(ours),
        (2 * crowding).expand_as(ours),
        2 * enlarge(cues.likeness, 2, size_of(ours)),
    ]
    return torch.cat(maps, 1)


def _squash(values: Tensor) -> Tensor:
    return 2 * F.softsign(values)


def _convolution(inputs: int, outputs: int, size: int = 3, stride: int = 1) -> nn.Sequential:
    layer = nn.Conv2d(inputs, outputs, size, stride, (size - 1) // 2)
    nn.init.kaiming_normal_(layer.weight)
    return nn.Sequential(layer, nn.ReLU(inplace=True))


class MaskRefiner(Component):
    """A U-Net from `features` (t, 12, h, w) to log odds (t, h, w). Untrained, it changes nothing.

    Args:
        widths: The channels at half size, and at each further halving.
        trust: The share of the correction that applies in evaluation mode. The network and the
            rule err in different places, so on scenes unlike the training data their mean wins.

    >>> evidence = torch.randn(2, FEATURES, 30, 40)
    >>> torch.equal(MaskRefiner()(evidence), evidence[:, 0] * ODDS_SCALE)
    True
    """

    widths: tuple[int, ...] = (16, 32, 48, 64)
    trust: float = 0.5

    def __post_init__(self) -> None:
        self.down = nn.ModuleList(
            nn.Sequential(_convolution(finer, width, 4, 2), _convolution(width, width))
            for finer, width in pairwise((FEATURES, *self.widths))
        )
        pairs = list(pairwise(self.widths))
        self.narrow = nn.ModuleList(nn.Conv2d(width, finer, 1) for finer, width in pairs)
        self.up = nn.ModuleList(_convolution(finer, finer) for finer, _ in pairs)
        # For each pixel of a 2 x 2 block: an offset, and a gain on the rule's log odds.
        self.head = nn.Conv2d(self.widths[0], 8, 3, padding=1)
        for parameter in self.head.parameters():
            nn.init.zeros_(parameter)

    def forward(self, maps: Tensor) -> Tensor:
        batches = maps.split(max(1, BATCH_PIXELS // maps[0, 0].numel()))
        return torch.cat([self._refine(batch) for batch in batches])

    def _refine(self, maps: Tensor) -> Tensor:
        height, width = size_of(maps)
        levels = [whole_blocks(maps, 2 ** len(self.widths)).to(self.head.weight.dtype)]
        levels[0] = levels[0].contiguous(memory_format=torch.channels_last)
        for stage in self.down:
            levels.append(stage(levels[-1]))
        merged = levels.pop()
        for narrow, stage in reversed(list(zip(self.narrow, self.up, strict=True))):
            merged = stage(levels.pop() + F.interpolate(narrow(merged), scale_factor=2.0))
        offset, gain = F.pixel_shuffle(self.head(merged), 2)[..., :height, :width].unbind(1)
        odds = maps[:, 0] * ODDS_SCALE
        refined = odds * (1 + gain.to(maps)) + 4 * offset.to(maps)
        return refined if self.training else odds.lerp(refined, self.trust)
