from typing import NamedTuple

import torch
from torch import Tensor

from torchlr import ops
from torchlr.core import Layer, Problem, register
from torchlr.solvers.tracking.subspace import Fit, SubspaceTracker, per_direction, refit, turned


class Subspace(NamedTuple):
    basis: Tensor


class Copies(NamedTuple):
    """Per partition, (batch, partitions, m): each entry's group, groups' sizes, a multiplier."""

    groups: Tensor
    sizes: Tensor
    dual: Tensor


@register("gosus", family="Online")
class GOSUS(SubspaceTracker):
    """Grassmannian online subspace updates with structured sparsity.

    Objective: `sum(mu_g |s_g|_2) + |a - U w - s|^2 / 2` over overlapping groups g of pixels, for
    each frame a, with U orthonormal. ADMM finds w and s; then U takes one geodesic step.

    Reference: Xu, Ithapu, Mukherjee, Rehg, Singh, "GOSUS: Grassmannian online subspace updates with
    structured-sparsity", 2013.

    Choose it: for live video in which objects cover blocks of pixels; give `frame_shape`.

    Departures: The groups are single entries and two staggered grids of square blocks, not
    superpixels; without `frame_shape`, only the former. Their weights follow the noise level. U
    starts from a robust fit of the first frames.

    Args:
        threshold: The sum of the weights that act on a uniform region, in noise levels.
        block: The side of a block, in pixels.
        rate: The share of the dense residual that one frame moves the background by, per dimension.
    """

    Model = Subspace
    learnable = ("threshold", "rate")
    copies = 23

    threshold: float = 2.0
    block: int = 4
    rate: float = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_positive("threshold", "block", "rate")

    def begin(self, basis: Tensor, values: Tensor, count: int) -> Subspace:
        return Subspace(basis)

    def _groups(self, frame: Problem) -> Tensor:
        groups = [torch.arange(frame.columns, device=frame.matrix.device)]
        if frame.frame_shape is not None:
            height, width = frame.frame_shape[-2:]
            for shift in (0, self.block // 2):
                row, column = ((groups[0][:n] + shift) // self.block for n in (height, width))
                groups.append((row[:, None] * width + column).expand(frame.frame_shape).flatten())
        return torch.stack(groups).expand(len(frame.matrix), -1, -1)

    def start(self, problem: Problem) -> Fit:
        setup, groups = problem.setup, self._groups(problem)
        sparse = ops.soft_threshold(setup.misfit, self.threshold * setup.level)
        dual = (setup.misfit - sparse).expand(groups.shape)
        sizes = dual.new_zeros(dual.shape).scatter_add(-1, groups, torch.ones_like(dual))
        return Fit(setup.weights, setup.misfit, sparse, Copies(groups, sizes.clamp_min(1), dual))

    def step(self, problem: Problem, state: Fit, layer: Layer) -> Fit:
        # With a penalty of 1 / partitions and mu_g = threshold sqrt(|g|) / partitions, each group
        # is shrunk by the threshold in its root mean square.
        groups, sizes, dual = state.extra
        threshold = problem.setup.level * (self.threshold * layer.gain("threshold"))
        shifted, zero = state.sparse + dual, torch.zeros_like(dual)
        energy = zero.scatter_add(-1, groups, shifted.square())
        kept = 1 - threshold * (energy / sizes).maximum(threshold**2).rsqrt()
        copies = shifted * kept.gather(-1, groups)
        wanted = problem.observed((copies - dual).mean(1, keepdim=True))
        weights, misfit = refit(problem, problem.matrix - wanted)
        sparse = (misfit + wanted) / 2
        return Fit(weights, misfit, sparse, Copies(groups, sizes, dual + sparse - copies))

    def adapt(self, frame: Problem, state: Fit, count: int) -> Subspace:
        rate = per_direction(self.rate, frame.setup.model.basis) * self.frame_gain("rate")
        move = (state.misfit - state.sparse) * rate
        return Subspace(turned(frame.setup.model.basis, state.weights, move))
