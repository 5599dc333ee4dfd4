"""Taking a layer out of band-passed views, given its motion alone."""

import torch
from torch import Tensor

from torchlr.ops.warp import Warp
from torchlr.reflection.filters import NOISE, blur, consensus, energy
from torchlr.reflection.sampling import gather, round_trip, to_grid, within


class Peeler:
    """Finds what the views `(..., n, c, h, w)` agree on once `warp` aligns them."""

    def __init__(self, warp: Warp) -> None:
        forward, backward = warp.flow(), warp.inverse().flow()
        self.to_layer, self.to_views = to_grid(forward), to_grid(backward)
        self.shown = within(self.to_layer)
        self.covered = within(self.to_views) * round_trip(backward, forward, self.to_views)

    def layer(self, band: Tensor) -> Tensor:
        """The layer as view 0 sees it."""
        aligned = gather(band, self.to_layer, "bicubic")
        return consensus(torch.lerp(band[..., :1, :, :, :], aligned, self.shown))

    def __call__(self, band: Tensor) -> Tensor:
        """The layer as each view sees it."""
        return gather(self.layer(band).unsqueeze(-4), self.to_views, "bicubic") * (
            self.covered > 0.05
        )


def peel_both(band: Tensor, first: Peeler, second: Peeler) -> tuple[Tensor, Tensor]:
    """Both layers as each view sees them."""
    one = first(band - second(band - first(band)))
    return one, second(band - one)


def remainder(band: Tensor, layer: Tensor) -> Tensor:
    """`band - layer`, also allowing for a view in which the layer is sharper or brighter."""
    rest = band - layer
    leak = blur((rest * layer).mean(-3, keepdim=True), 3.0) / (energy(layer, 3.0) + 1e-5)
    return rest - layer * leak.clamp(-0.4, 0.4)


def log_level(residual: Tensor) -> Tensor:
    """The local log amplitude of what is left unexplained, `(..., 1, h, w)`."""
    return (energy(residual, 1.0) + NOISE**2).log() / 2
