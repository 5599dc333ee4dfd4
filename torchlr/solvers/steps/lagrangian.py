"""What the augmented Lagrangian solvers of A = L + S have in common."""

from typing import Any, ClassVar

from torch import Tensor

from torchlr import ops
from torchlr.core import Problem, Solver
from torchlr.ops.linalg import MATRIX


def pcp_weight(problem: Problem, weight: float | None = None) -> Tensor:
    """Lambda as (batch, 1, 1): `weight`, or else 1 / sqrt(max(m, n) * share observed)."""
    if weight is not None:
        return problem.constant(weight)
    return (max(problem.rows, problem.columns) * problem.share_observed()).rsqrt()


def balanced_penalty(problem: Problem) -> Tensor:
    """The constant penalty of Candes et al., 1 / (4 mean|A|)."""
    size = problem.matrix.abs().mean(MATRIX, keepdim=True) / problem.share_observed()
    return 0.25 / size.clamp_min(1e-3)


class Lagrangian(Solver):
    """A solver whose state has `low_rank`, `sparse`, the multiplier `dual` and a `penalty`.

    It stops on feasibility, `|A - L - S| / |A|`. A growing penalty can reach that before the
    optimum, which `dual_residual` then shows.
    """

    continuation: ClassVar[tuple[str, ...]] = ("penalty",)

    def residual(self, problem: Problem, before: Any, after: Any) -> Tensor:
        return problem.relative((problem.matrix - after.low_rank).sub_(after.sparse))

    def dual_residual(self, problem: Problem, before: Any, after: Any) -> Tensor:
        moved = before.penalty * ops.norm(after.low_rank - before.low_rank)
        return ops.divide(moved, ops.norm(after.dual))

    def pin(self, problem: Problem, state: Any) -> Any:
        return state._replace(penalty=balanced_penalty(problem))
