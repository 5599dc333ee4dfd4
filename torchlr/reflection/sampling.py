"""Sampling on a grid that is built once, its adjoint, and the inverse of a flow with jumps."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, grid_sample

from torchlr.ops.flow import extent, pixel_grid, size_of
from torchlr.ops.warp import FlowWarp, Warp
from torchlr.reflection.filters import blur, resize, squared_length


def to_grid(flow: Tensor) -> Tensor:
    """Where a flow `(..., 2, h, w)` points, from -1 to 1 across a frame of any size."""
    step = 2 / extent(size_of(flow), flow)
    return torch.addcmul((pixel_grid(size_of(flow), flow) + 0.5) * step - 1, flow, step)


def gather(images: Tensor, grid: Tensor, mode: str = "bilinear", padding: str = "border") -> Tensor:
    """Read `(..., c, H, W)` at `grid` `(..., 2, h, w)`, whose leading axes the images share."""
    flat = images.expand(*grid.shape[:-3], -1, -1, -1).flatten(0, -4)
    read = grid_sample(flat, _flatten(grid), mode, padding, align_corners=False)
    return read.view(*grid.shape[:-3], *read.shape[1:])


def scatter(images: Tensor, grid: Tensor) -> Tensor:
    """The adjoint of bilinear `gather` with zero padding: add each pixel where `grid` points."""
    return _Scatter.apply(images.flatten(0, -4), _flatten(grid)).view(images.shape)


def _flatten(grid: Tensor) -> Tensor:
    return grid.flatten(0, -4).permute(0, 2, 3, 1)


def _sampling_gradients(output: Tensor, images: Tensor, grid: Tensor, of_images: bool) -> Tensor:
    backward = torch.ops.aten.grid_sampler_2d_backward
    return backward(output, images, grid, 0, 0, False, [of_images, True])[0 if of_images else 1]


class _Scatter(torch.autograd.Function):
    """Torch has the adjoint as a backward kernel, which has no derivative of its own."""

    generate_vmap_rule = True

    @staticmethod
    def forward(images: Tensor, grid: Tensor) -> Tensor:
        return _sampling_gradients(images, images, grid, of_images=True)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None]:
        images, grid = ctx.saved_tensors
        of_grid = None
        if ctx.needs_input_grad[1]:
            of_grid = _sampling_gradients(images, gradient, grid, of_images=False)
        return grid_sample(gradient, grid, align_corners=False), of_grid


def within(grid: Tensor) -> Tensor:
    """1 where `grid` points into the frame, falling to 0 over the last pixel, `(..., 1, h, w)`."""
    margin = (1 - grid.abs()) * (extent(size_of(grid), grid) / 2)
    return (margin.amin(-3, keepdim=True) + 0.5).clamp(0, 1)


def round_trip(there: Tensor, back: Tensor, grid: Tensor) -> Tensor:
    """1 where `back` undoes `there`, whose grid is `grid`; near 0 at occlusions."""
    return (1 + squared_length(there + gather(back, grid))).reciprocal().square()


def two_way(flow: Tensor) -> FlowWarp:
    """A warp whose inverse stays right beside depth edges, where a fixed-point search fails."""
    carried = torch.cat([-flow, torch.ones_like(flow[..., :1, :, :])], -3)
    totals = scatter(carried, to_grid(flow)).flatten(0, -4)
    return FlowWarp(flow, _fill(totals).view(flow.shape))


def _fill(totals: Tensor) -> Tensor:
    """Sums over their weight, the last channel. Holes take the value of their surroundings."""
    sums, weight = totals[:, :-1], totals[:, -1:]
    if min(size_of(totals)) <= 4:
        around = sums.sum((2, 3), keepdim=True) / (weight.sum((2, 3), keepdim=True) + 1e-9)
    else:
        around = resize(_fill(avg_pool2d(totals, 4, ceil_mode=True)), size_of(totals))
    return sums.add(around, alpha=1e-3) / (weight + 1e-3)


def smooth_parallax(background: Warp, reflection: Warp) -> Tensor:
    """The way that depth moves a point in each view: along the motion between the two layers."""
    between = reflection.flow() - background.flow()
    coarse = avg_pool2d(between.flatten(0, -4), 8, ceil_mode=True)
    coarse = blur(coarse, 3.0).view(*between.shape[:-2], *size_of(coarse))
    return coarse * (squared_length(coarse).amax(-4, keepdim=True) + 1e-6).rsqrt()
