"""Convolutional parts for CLORD. Untrained, each leaves the solver as it is."""

import torch
from torch import Tensor, nn

from torchlr.core.component import Component
from torchlr.reflection.alm import edge_strength
from torchlr.reflection.filters import blur
from torchlr.reflection.level import Level


def _silent_network(inputs: int, width: int, outputs: int) -> nn.Sequential:
    """Three convolutions that start by returning zero."""
    last = nn.Conv2d(width, outputs, 3, padding=1)
    for parameter in last.parameters():
        nn.init.zeros_(parameter)
    return nn.Sequential(
        nn.Conv2d(inputs, width, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(width, width, 3, padding=2, dilation=2),
        nn.ReLU(),
        last,
    )


class ConvEdgeWeights(Component):
    """Learned factors on the edge weights W_b and W_r, which start at 1.

    It sees both layers' edges, how many views show each pixel, and how well the layers fit them.

    >>> import torchlr
    >>> net = torchlr.CLORD(edge_weights=ConvEdgeWeights()).unroll(4)
    """

    width: int = 12

    def __post_init__(self) -> None:
        self.require_positive("width")
        self.network = _silent_network(6, self.width, 2)

    def forward(self, level: Level, layers: Tensor) -> Tensor:
        """Factors `(batch, 2, 1, h, w)` for the layers `(batch, 2, c, h, w)`."""
        misfit = (level.residual(layers).square().mean(2, keepdim=True) * level.weight).mean(1)
        features = [
            (edge_strength(layers)[:, :, 0] / 0.03).log(),
            2 * layers.mean(2),
            (misfit / 1e-4 + 0.1).log() / 2,
            4 * (1 - level.weight.mean(1)),
        ]
        scores = self.network(torch.cat(features, 1).to(next(self.parameters()))).to(layers)
        return (3 * (scores / 3).tanh()).exp()[:, :, None]


class ConvPrior(Component):
    """A learned prior: a gradient costs its distance from a predicted one, which starts at 0.

    The same small network reads each colour channel, so it takes any number of them.

    >>> import torchlr
    >>> net = torchlr.CLORD(prior=ConvPrior()).unroll(4)
    """

    width: int = 8

    def __post_init__(self) -> None:
        self.require_positive("width")
        self.network = _silent_network(2, self.width, 2)

    def forward(self, layers: Tensor) -> Tensor:
        """Images shaped like the layers, `(batch, 2, c, h, w)`, with the expected gradients."""
        detail = 20 * (layers - blur(layers, 2.0)).transpose(1, 2)
        expected = self.network(detail.flatten(0, 1).to(next(self.parameters()))).to(layers)
        return expected.reshape(detail.shape).transpose(1, 2) / 20
