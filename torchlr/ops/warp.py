"""Warps between one layer and the views in which it appears."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.functional import interpolate, pad

from torchlr.ops.flow import (
    Size,
    extent,
    invert_flow,
    lands_inside,
    pixel_grid,
    read,
    resize_flow,
    sample,
    size_of,
    unit_grid,
)
from torchlr.ops.modes import full_precision

SPLINE_LATTICE = 96
"""A spline is evaluated at this many points per side at most, and interpolated in between."""


@dataclass(frozen=True, eq=False)
class Warp(ABC):
    """Where each pixel of a layer appears in each of ``n`` views.

    ``shape`` is ``(n,)`` or ``(batch, n)``, written ``(..., n)`` below. A warp applies to images
    of any size, and is differentiable in the image and in its own tensors. Indexing selects along
    ``shape``. A new kind of warp is a dataclass with ``shape``, ``flow`` and ``inverse``.

    >>> shifts = torch.tensor([[0.0, 0.0], [2.0, 0.0]])
    >>> warp = HomographyWarp.translation(shifts, size=(8, 8))
    >>> warp.to_views(torch.rand(3, 16, 16)).shape
    torch.Size([2, 3, 16, 16])
    >>> warp.flow((16, 16))[1, :, 0, 0]
    tensor([4., 0.])
    """

    @property
    @abstractmethod
    def shape(self) -> torch.Size:
        """The leading axes, ``(..., n)``."""

    @abstractmethod
    def flow(self, size: Size | None = None) -> Tensor:
        """Pixels from each layer point to its place in each view, ``(..., n, 2, h, w)``, x first.

        ``size`` defaults to the size at which the warp was stated.
        """

    @abstractmethod
    def inverse(self) -> Self:
        """The warp with layer and views exchanged."""

    def to_layer(self, views: Tensor, mode: str = "bilinear", size: Size | None = None) -> Tensor:
        """Align views ``(..., n, c, h, w)`` with the layer: T in the CLORD paper.

        The result has the views' height and width, unless ``size`` gives others.
        """
        return sample(views, self.flow(size or size_of(views)), mode)

    def to_views(self, layer: Tensor, mode: str = "bilinear", size: Size | None = None) -> Tensor:
        """Show a layer ``(..., c, h, w)``, or one per view, as ``(..., n, c, h, w)``: T'."""
        if layer.ndim < len(self.shape) + 3:
            layer = layer.unsqueeze(-4)
        return self.inverse().to_layer(layer, mode, size)

    def valid(self, size: Size | None = None) -> Tensor:
        """Which of the layer's pixels each view shows, as booleans ``(..., n, 1, h, w)``.

        ``inverse().valid()`` tells which of each view's pixels the layer covers.
        """
        return lands_inside(self.flow(size))

    def dense(self, size: Size | None = None) -> "FlowWarp":
        """Both flows computed once, for a warp that will be applied many times."""
        return FlowWarp(self.flow(size), self.inverse().flow(size))

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """Change device or type, as ``Tensor.to`` does."""
        return self._map(lambda tensor: tensor.to(*args, **kwargs))

    def detach(self) -> Self:
        """The same warp, outside the autograd graph."""
        return self._map(Tensor.detach)

    def __getitem__(self, index: Any) -> Self:
        return self._map(lambda tensor: tensor[index])

    def _map(self, change: Callable[[Tensor], Tensor]) -> Self:
        tensors = {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}
        return replace(self, **{name: change(tensor) for name, tensor in tensors.items()})


@dataclass(frozen=True, eq=False)
class FlowWarp(Warp):
    """Dense flows ``(..., n, 2, h, w)`` in pixels. Give either or both; one implies the other.

    Args:
        forward: at each pixel of the layer, the way to its place in the view.
        backward: at each pixel of the view, the way to its place in the layer.

    >>> warp = FlowWarp(torch.ones(5, 2, 4, 4))
    >>> warp.inverse().flow((8, 8))[0, :, 0, 0]
    tensor([-2., -2.])
    """

    forward: Tensor | None = None
    backward: Tensor | None = None

    def __post_init__(self) -> None:
        if self._given.shape[-3:-2] != (2,):
            raise ValueError(f"a flow has shape (..., n, 2, h, w), not {tuple(self._given.shape)}")

    @classmethod
    def stack(cls, warps: Sequence[Warp], size: Size | None = None) -> Self:
        """Join warps of any kinds along a new first axis."""
        return cls(
            torch.stack([warp.flow(size) for warp in warps]),
            torch.stack([warp.inverse().flow(size) for warp in warps]),
        )

    @property
    def _given(self) -> Tensor:
        flow = self.backward if self.forward is None else self.forward
        if flow is None:
            raise ValueError("FlowWarp needs a forward or a backward flow")
        return flow

    @property
    def shape(self) -> torch.Size:
        return self._given.shape[:-3]

    def flow(self, size: Size | None = None) -> Tensor:
        flow = invert_flow(self._given) if self.forward is None else self.forward
        return resize_flow(flow, size or size_of(flow))

    def inverse(self) -> Self:
        return replace(self, forward=self.backward, backward=self.forward)


@dataclass(frozen=True, eq=False)
class HomographyWarp(Warp):
    """The motion of a plane.

    Args:
        matrix: ``(..., n, 3, 3)``, from the layer's pixels (x, y, 1) to the view's.
        size: the height and width of the frames that those pixels belong to.

    >>> image = torch.rand(1, 3, 5, 7)
    >>> torch.equal(HomographyWarp(torch.eye(3)[None], (5, 7)).to_layer(image), image)
    True
    """

    matrix: Tensor
    size: Size

    def __post_init__(self) -> None:
        if self.matrix.shape[-2:] != (3, 3):
            raise ValueError(f"homographies are (..., n, 3, 3), not {tuple(self.matrix.shape)}")

    @classmethod
    def translation(cls, shifts: Tensor, size: Size) -> Self:
        """The layer moved by ``shifts`` ``(..., n, 2)`` pixels, x first."""
        identity = torch.eye(3, dtype=shifts.dtype, device=shifts.device)
        return cls(identity + pad(shifts[..., None], (2, 0, 0, 1)), size)

    @property
    def shape(self) -> torch.Size:
        return self.matrix.shape[:-2]

    def flow(self, size: Size | None = None) -> Tensor:
        from kornia.geometry import transform_points

        size = size or self.size
        zoom = extent(size, self.matrix) / extent(self.size, self.matrix)
        points = ((pixel_grid(size, zoom) + 0.5) / zoom - 0.5).flatten(1).T
        matrices = self.matrix.reshape(-1, 3, 3)
        with full_precision(zoom.device):
            moved = transform_points(matrices, points.expand(len(matrices), -1, -1))
        return (moved - points).mT.reshape(*self.shape, 2, *size) * zoom

    def inverse(self) -> Self:
        return replace(self, matrix=torch.linalg.inv(self.matrix))


@dataclass(frozen=True, eq=False)
class AffineWarp(Warp):
    """Shift, zoom, roll and shear. It is the quickest kind to apply, since it needs no flow.

    Args:
        matrix: ``(..., n, 3, 3)``, from the layer's (x, y, 1) to the view's, in coordinates that
            run from -1 to 1 across each frame. Its last row is (0, 0, 1).
        size: the default height and width of its flow.

    >>> mirror = AffineWarp(torch.tensor([-1.0, 1, 1]).diag()[None], (1, 4))
    >>> mirror.to_layer(torch.arange(4.0).view(1, 1, 1, 4), size=(1, 2))
    tensor([[[[2.5000, 0.5000]]]])
    """

    matrix: Tensor
    size: Size

    def __post_init__(self) -> None:
        if self.matrix.shape[-2:] != (3, 3):
            raise ValueError(f"affine maps are (..., n, 3, 3), not {tuple(self.matrix.shape)}")

    @property
    def shape(self) -> torch.Size:
        return self.matrix.shape[:-2]

    def _targets(self, size: Size) -> Tensor:
        x, y, shift = self.matrix[..., :2, :, None, None].unbind(-3)
        down, across = (torch.arange(1 - n, n, 2, dtype=x.dtype, device=x.device) / n for n in size)
        return shift.addcmul(x, across) + y * down[:, None]

    def flow(self, size: Size | None = None) -> Tensor:
        size = size or self.size
        return (self._targets(size) - unit_grid(size, self.matrix)) * extent(size, self.matrix) / 2

    def inverse(self) -> Self:
        return replace(self, matrix=torch.linalg.inv(self.matrix))

    def to_layer(self, views: Tensor, mode: str = "bilinear", size: Size | None = None) -> Tensor:
        return read(views, self._targets(size or size_of(views)).to(views.dtype), mode)

    def valid(self, size: Size | None = None) -> Tensor:
        across, down = self._targets(size or self.size).detach().abs_().split(1, -3)
        return across.maximum(down) <= 1


@dataclass(frozen=True, eq=False)
class SplineWarp(Warp):
    """A thin-plate spline through matched points. Its inverse is the spline fitted the other way.

    Args:
        layer_points: ``(..., n, k, 2)`` pixels (x, y), at least three and not all on a line.
        view_points: ``(..., n, k, 2)``, where they appear in each view.
        size: the height and width of the frames that those pixels belong to.
        smoothing: 0 passes through every point; 0.01 tolerates noisy and repeated points.

    >>> corners = torch.tensor([[[0.0, 0.0], [7.0, 0.0], [0.0, 7.0], [7.0, 7.0]]])
    >>> SplineWarp(corners, corners + 1, (8, 8)).flow()[0, :, 3, 3].round()
    tensor([1., 1.])
    """

    layer_points: Tensor
    view_points: Tensor
    size: Size
    smoothing: float = 0.0

    def __post_init__(self) -> None:
        shapes = tuple(self.layer_points.shape), tuple(self.view_points.shape)
        if shapes[0] != shapes[1] or shapes[0][-1] != 2 or shapes[0][-2] < 3:
            raise ValueError(f"a spline needs two (..., n, k, 2) point sets, k >= 3, not {shapes}")

    @property
    def shape(self) -> torch.Size:
        return self.layer_points.shape[:-2]

    def flow(self, size: Size | None = None) -> Tensor:
        from kornia.geometry import warp_points_tps

        size, unit = size or self.size, max(self.size)
        centres = self.layer_points.reshape(-1, *self.layer_points.shape[-2:]) / unit
        shifts = (self.view_points - self.layer_points).reshape(centres.shape)
        kernel_weights, affine_weights = _fit_spline(centres, shifts, self.smoothing)

        lattice = min(size[0], SPLINE_LATTICE), min(size[1], SPLINE_LATTICE)
        zoom = extent(size, centres) / extent(self.size, centres)
        spacing = (extent(size, centres) - 1) / (extent(lattice, centres) - 1).clamp_min(1)
        nodes = ((pixel_grid(lattice, centres) * spacing + 0.5) / zoom - 0.5).flatten(1).T / unit
        nodes = nodes.expand(len(centres), -1, -1)
        coarse = warp_points_tps(nodes, centres, kernel_weights, affine_weights)
        coarse = coarse.mT.reshape(-1, 2, *lattice) * zoom
        flow = interpolate(coarse, size, mode="bilinear", align_corners=True)
        return flow.view(*self.shape, 2, *size)

    def inverse(self) -> Self:
        return replace(self, layer_points=self.view_points, view_points=self.layer_points)


def _fit_spline(centres: Tensor, values: Tensor, smoothing: float) -> tuple[Tensor, Tensor]:
    """Kernel and affine weights as Kornia lays them out; its own fit has no smoothing term."""
    squared = (centres[:, :, None] - centres[:, None]).square().sum(-1)
    kernel = 0.5 * squared * squared.clamp_min(torch.finfo(squared.dtype).tiny).log()
    kernel = kernel + torch.diag_embed(torch.full_like(centres[..., 0], smoothing))
    affine = pad(centres, (1, 0), value=1.0)
    system = torch.cat([torch.cat([kernel, affine], -1), pad(affine.mT, (0, 3))], -2)
    weights = torch.linalg.solve(system, pad(values, (0, 0, 0, 3)))
    return weights[:, :-3], weights[:, -3:]
