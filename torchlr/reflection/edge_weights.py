"""Equation 17 of CLORD: which edges a layer may keep."""

from torch import Tensor

from torchlr.ops.image import image_gradient

FOREIGN_EDGE_WEIGHT = 5.0


def edge_weights(
    views: Tensor,
    other_layer: Tensor,
    threshold: float | Tensor = 0.05,
    dominance: float | Tensor = 1.2,
    softness: float = 0.0,
) -> Tensor:
    """The cost of each gradient of one layer, ``(..., n, c, 2, h, w)``.

    It is 0 on the layer's own edges, 5 on the other layer's and on phantom edges, and 1 elsewhere.

    Args:
        views: ``(..., n, c, h, w)``, aligned with this layer.
        other_layer: the other layer as it appears in those aligned views, of the same shape.
        threshold: the gradient above which there is an edge, tau in the paper.
        dominance: how many times stronger an edge is in the layer that owns it, alpha.
        softness: 0 gives the equation itself. Above 0, each comparison is a sigmoid whose width
            is this fraction of the threshold, so the weights are differentiable in all the rest.

    >>> import torch
    >>> step = torch.tensor([0.0, 0.0, 1.0]).expand(3, 1, 1, 3)
    >>> edge_weights(step, torch.zeros_like(step))[0, 0, 0]
    tensor([[1., 0., 1.]])
    """

    def positive(margin: Tensor, unit: float | Tensor = threshold) -> Tensor:
        return (margin / (softness * unit)).sigmoid() if softness else (margin > 0).to(margin.dtype)

    def either(first: Tensor, second: Tensor) -> Tensor:
        return first + second - first * second

    total, other = image_gradient(views), image_gradient(other_layer)
    total, own, other = total.abs(), (total - other).abs(), other.abs()
    edge = positive(total - threshold)
    votes = (edge * positive(own - dominance * other)).mean(-5, keepdim=True)
    phantom = (1 - edge) * either(positive(own - threshold), positive(other - threshold))
    foreign = edge * positive(other - dominance * own) + phantom
    return (1 - positive(votes - 0.5, 0.5)) * (1 + (FOREIGN_EDGE_WEIGHT - 1) * foreign)
