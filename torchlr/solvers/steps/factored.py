"""What the solvers of L = U V^T have in common.

Each iteration sets the outliers aside, which leaves a full-size correction to L, and then refits
the factors to L + correction. That sum is never formed unless a solver needs it.
"""

from typing import Any

import torch
from torch import Tensor

from torchlr import ops
from torchlr.core import Problem, Solver, WarmStart, trees
from torchlr.ops.linalg import MATRIX
from torchlr.solvers.steps.factors import distance
from torchlr.solvers.steps.rank import active_columns


def check_share(outliers: float | None) -> None:
    if outliers is not None and not 0 < outliers < 1:
        raise ValueError(f"outliers is a share between 0 and 1, not {outliers}")


class Factored(Solver):
    """A solver whose state has `factors`. `problem.setup` is 1 for the columns of them in use.

    Without `rank`, it is estimated; compile, export and vmap then pay for the largest possible.
    """

    takes_mask = True

    rank: int | None = None

    def prepare(self, problem: Problem) -> Tensor:
        return active_columns(problem, self.rank)

    def residual(self, problem: Problem, before: Any, after: Any) -> Tensor:
        return problem.relative(distance(before.factors, after.factors))

    def resume(self, problem: Problem, warm: WarmStart) -> Any:
        """Old factors are kept where they fit about as well as a fresh start, or better."""
        fresh = self.start(problem)
        old: Any = getattr(warm.variables, "factors", None)
        fits = old is not None and (len(old.left), old.left.shape[-2], old.right.shape[-2])
        if fits == problem.matrix.shape and old.left.shape[-1] != problem.setup.shape[-1]:
            return fresh  # the rank has changed
        state = super().resume(problem, warm)
        kept, new = (s.factors.misfit(problem).abs().sum(MATRIX) for s in (state, fresh))
        worse = (kept > 1.2 * new)[:, None, None]
        pairs = zip(trees.tensors(fresh), trees.tensors(state), strict=True)
        return trees.with_tensors(state, [torch.where(worse, *pair) for pair in pairs])


class Shrinking(Factored):
    """A `Factored` solver with a threshold that falls by `decay` per iteration."""

    decay: float = 0.5

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 <= self.decay < 1:
            raise ValueError(f"decay must be at least 0 and below 1, not {self.decay}")


class Alternating(Shrinking):
    """Alternating projections, whose state has a hard `threshold` and the `gap` that it leaves.

    They stop on `|A - L - S| / |A|`, so S ends up with any dense noise.
    """

    learnable = ("threshold", "step")
    continuation = ("pace", "threshold")
    symmetric = True

    def residual(self, problem: Problem, before: Any, after: Any) -> Tensor:
        return after.gap

    def parts(self, problem: Problem, state: Any) -> tuple[Tensor, Tensor]:
        low_rank = state.factors.product()
        misfit = problem.matrix - low_rank
        return low_rank, misfit - ops.within(misfit, state.threshold)
