from typing import NamedTuple

import torch
from torch import Tensor

from torchlr import ops
from torchlr.core import Layer, Problem, Solver, register
from torchlr.solvers.steps.clipping import discounted
from torchlr.solvers.steps.deviations import robust_deviation, winsorize
from torchlr.solvers.steps.factors import Factors, corrected, largest_move
from torchlr.solvers.steps.rank import active_columns
from torchlr.solvers.steps.refits import partial_svd

_DEVIATIONS = 1.345
_CAUTION = 4.0
_DECAY = 0.7
_GROWTH_SHARE = 0.01


class State(NamedTuple):
    factors: Factors
    misfit: Tensor
    rank: Tensor
    threshold: Tensor


@register("fpcp", family="Principal component pursuit")
class FPCP(Solver):
    """Fast principal component pursuit: alternate a partial SVD with soft thresholding.

    The rank starts at 1, and grows while the last singular value is over 1% of the sum of the
    others. That count carries no gradient.

    Objective: `|A - L - S|^2 / 2 + lambda |S|_1` where observed, subject to `rank(L) <= rank`.

    Reference: Rodriguez, Wohlberg, "Fast principal component pursuit via alternating minimization",
    2013.

    Choose it: for a quick answer on video.

    Departures: The rank stops at an estimate, since on square matrices outliers pass the 1% rule.
    Lambda falls to 1.345 robust deviations of `A - L`. Each SVD is one warm-started subspace sweep,
    and the first is of the winsorized matrix.

    Args:
        rank: The largest rank; by default estimated.
        threshold: A fixed lambda, in the input's units.
    """

    learnable = ("threshold",)
    takes_mask = True

    tolerance: float = 3e-5
    rank: int | None = None
    threshold: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_positive("threshold")

    def prepare(self, problem: Problem) -> Tensor:
        return active_columns(problem, self.rank)

    def start(self, problem: Problem) -> State:
        batch, width = len(problem.matrix), problem.setup.shape[-1]
        factors = (problem.matrix.new_zeros(batch, n, width) for n in problem.matrix.shape[1:])
        return State(Factors(*factors), problem.matrix, problem.constant(1), problem.constant(0))

    def step(self, problem: Problem, state: State, layer: Layer) -> State:
        allowed = problem.setup
        index = torch.arange(allowed.shape[-1], device=allowed.device)
        # A - S is L plus what thresholding left of the misfit.
        rest = ops.clip(state.misfit, state.threshold)
        if layer.number == 0:  # no threshold yet, unless this is a warm start
            rest = torch.where(state.threshold == 0, winsorize(state.misfit), rest)
        target = corrected(state.factors, rest)
        active = allowed * (index < state.rank)
        factors = partial_svd(target, active, problem.seed, state.factors)
        values = ops.norm(factors.left.detach(), -2)
        last = (values * (index == state.rank - 1)).sum(-1, keepdim=True)
        rank = state.rank + (last > _GROWTH_SHARE * (values.sum(-1, keepdim=True) - last))
        misfit = factors.misfit(problem)
        if self.threshold is None:
            threshold = _DEVIATIONS * robust_deviation(misfit, problem.mask)
            # A row or column that is still far off needs a threshold that lets it move.
            move = largest_move(state.factors, factors, orthogonal=True)
            moving = (_CAUTION * move).minimum(state.threshold)
            threshold = threshold.maximum(moving).maximum(_DECAY * state.threshold)
        else:
            threshold = self.threshold / problem.scale
        return State(factors, misfit, rank, threshold.clamp_min(1e-6) * layer.gain("threshold"))

    def parts(self, problem: Problem, state: State) -> tuple[Tensor, Tensor]:
        return state.factors.product(), ops.soft_threshold(state.misfit, state.threshold)

    def residual(self, problem: Problem, before: State, after: State) -> Tensor:
        # A high threshold is still on its way down, and says nothing about the noise.
        noise = after.threshold.clamp_max(0.03)
        return discounted(problem.relative(after.misfit - before.misfit), noise)
