"""Algorithm 2: one aligned layer as a rank-1 matrix with weighted sparse gradients."""

import math
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from torchlr import ops
from torchlr.core import Iterative, Layer

MAX_GROWTH = 1e6
"""Of the penalty, which would otherwise overflow in a long run."""


class LayerProblem(NamedTuple):
    """One colour channel per batch item; each view is a column of the paper's matrices."""

    target: Tensor
    """F, ``(batch, n, h, w)``."""
    edge_weights: Tensor
    """W, ``(batch, n, 2, h, w)``."""


class LayerState(NamedTuple):
    """B, A, E, N, C and DB, then the multipliers of F = B + E + N, B = A and DB = C."""

    layer: Tensor
    rank_one: Tensor
    sparse: Tensor
    noise: Tensor
    edges: Tensor
    gradient: Tensor
    data_multiplier: Tensor
    rank_multiplier: Tensor
    edge_multiplier: Tensor

    @classmethod
    def zeros(cls, problem: LayerProblem) -> "LayerState":
        image, field = map(torch.zeros_like, problem)
        return cls(image, image, image, image, field, field, image, image, field)


class RankOneALM(Iterative):
    """The augmented Lagrangian method for problem 2. Weights are in units of 1 / sqrt(max(m, n)).

    Args:
        sparse_weight, noise_weight, gradient_weight: lambda_1, lambda_2 and lambda_3.
        penalty: the first mu.
        growth: rho.
    """

    learnable: ClassVar = ("sparse_weight", "noise_weight", "gradient_weight", "penalty")

    sparse_weight: float = 50.0
    noise_weight: float = 2000.0
    gradient_weight: float = 10.0
    penalty: float = 20.0
    growth: float = 1.2
    max_iterations: int = 60
    tolerance: float = 1e-3

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_positive(*self.learnable, "growth")

    def step(self, problem: LayerProblem, state: LayerState, layer: Layer) -> LayerState:
        f, weights = problem
        b, _, _, n, _, db, y1, y2, y3 = state
        unit = max(f.shape[1], f.shape[2] * f.shape[3]) ** -0.5
        lambda1, lambda2, lambda3, mu = (
            unit * getattr(self, name) * layer.gain(name) for name in self.learnable
        )
        mu = mu * math.exp(min(layer.number * math.log(self.growth), math.log(MAX_GROWTH)))
        data_pull, rank_pull, edge_pull = f + y1 / mu, y2 / mu, y3 / mu

        a = ops.project_rank((b + rank_pull).flatten(2), 1).view_as(b)
        e = ops.soft_threshold(data_pull - b - n, lambda1 / mu)
        c = ops.weighted_threshold(db + edge_pull, lambda3 / mu, weights)
        n = mu / (lambda2 + mu) * (data_pull - b - e)
        edge_term = ops.image_gradient_adjoint(c - edge_pull, periodic=True)
        b = ops.solve_screened_poisson(data_pull - e - n + a - rank_pull + edge_term)
        db = ops.image_gradient(b, periodic=True)
        y1 = y1 + mu * (f - b - e - n)
        y2 = y2 + mu * (b - a)
        y3 = y3 + mu * (db - c)
        return LayerState(b, a, e, n, c, db, y1, y2, y3)

    def residual(self, problem: LayerProblem, before: LayerState, after: LayerState) -> Tensor:
        """The largest violation of the three constraints, relative to F."""
        violations = (
            problem.target - after.layer - after.sparse - after.noise,
            after.layer - after.rank_one,
            after.gradient - after.edges,
        )
        largest = torch.stack([gap.flatten(1).norm(dim=1) for gap in violations]).amax(0)
        return ops.divide(largest, problem.target.flatten(1).norm(dim=1))
