from typing import NamedTuple

import torch
from torch import Tensor

from torchlr import ops
from torchlr.core import Layer, Problem, register
from torchlr.solvers.tracking.subspace import Fit, SubspaceTracker, per_direction, turned

_FOREGROUND_WEIGHT = 0.2


class Labelled(NamedTuple):
    basis: Tensor
    foreground: Tensor  # (batch, 1, m), 1 at the last frame's outliers


@register("prost", family="Online")
class PROST(SubspaceTracker):
    """Robust online subspace tracking in a smoothed lp quasi-norm.

    Objective: `sum(c_i ((a - U w)_i^2 + mu)^(p / 2))` for each frame a, where c is small at the
    last frame's foreground. Conjugate gradients find w; then U takes one geodesic step.

    Reference: Seidel, Hage, Kleinsteuber, "pROST: a smoothed lp-norm robust online subspace
    tracking method for realtime background subtraction in video", 2014.

    Choose it: when objects are large or slow, and must not enter the background.

    Departures: U starts from a robust fit of the first frames, so its step is constant. Step
    lengths in w minimise a quadratic majoriser, in place of a line search. The threshold follows
    the noise level, and the foreground keeps a weight of 0.2 so that ghosts fade. Labels carry no
    gradient.

    Args:
        power: p, in (0, 1).
        threshold: Delta, in noise levels: residuals beyond it are foreground, and
            `mu = (1 - p) delta^2`.
        rate: The share of a small residual that one frame moves the background by, per dimension.
    """

    Model = Labelled
    learnable = ("threshold", "rate")

    power: float = 0.25
    threshold: float = 3.0
    rate: float = 0.2

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_positive("threshold", "rate")
        if not 0 < self.power < 1:
            raise ValueError(f"PROST: power must lie between 0 and 1, not {self.power}")

    def begin(self, basis: Tensor, values: Tensor, count: int) -> Labelled:
        return Labelled(basis, torch.zeros_like(basis[:, :1]))

    def start(self, problem: Problem) -> Fit:
        fit = super().start(problem)
        return fit._replace(extra=(torch.zeros_like(fit.weights),) * 2)

    def _curvature(self, frame: Problem, misfit: Tensor, gain: Tensor | float) -> Tensor:
        """The cost's slope over the residual, 1 for a small one in the background."""
        smoothing = (1 - self.power) * (frame.setup.level * (self.threshold * gain)) ** 2
        weight = 1 - (1 - _FOREGROUND_WEIGHT) * frame.setup.model.foreground
        return weight * ((misfit.square() / smoothing).add_(1).log() * (self.power / 2 - 1)).exp()

    def step(self, problem: Problem, state: Fit, layer: Layer) -> Fit:
        basis, (last_slope, direction) = problem.setup.model.basis, state.extra
        curvature = self._curvature(problem, state.misfit, layer.gain("threshold"))
        slope = (curvature * state.misfit).bmm(basis.mT)
        negligible = (1e-2 * problem.setup.level) ** 2
        conjugacy = ops.inner(slope, slope - last_slope).relu()
        direction = slope + direction * conjugacy / (ops.inner(last_slope, last_slope) + negligible)
        along = problem.observed(direction.bmm(basis))
        length = ops.inner(slope, direction) / (ops.inner(curvature * along, along) + negligible)
        misfit = state.misfit - length * along
        return Fit(state.weights + length * direction, misfit, state.sparse, (slope, direction))

    def split(self, frame: Problem, state: Fit) -> tuple[Tensor, Tensor]:
        sparse = ops.hard_threshold(state.misfit, self.threshold * frame.setup.level)
        return super().split(frame, state)[0], sparse

    def adapt(self, frame: Problem, state: Fit, count: int) -> Labelled:
        slope = self._curvature(frame, state.misfit, self.frame_gain("threshold")) * state.misfit
        rate = per_direction(self.rate, frame.setup.model.basis) * self.frame_gain("rate")
        move = slope * rate
        foreground = (state.misfit.abs() > self.threshold * frame.setup.level).to(move)
        return Labelled(turned(frame.setup.model.basis, state.weights, move), foreground)
