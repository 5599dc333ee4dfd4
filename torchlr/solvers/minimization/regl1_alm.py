from torch import Tensor

from torchlr.core import Problem, register
from torchlr.solvers.estimates import Factors, active_columns
from torchlr.solvers.factored_alm import (
    FactoredPursuit,
    procrustes_sweep,
)


@register("regl1-alm", family="Low-rank minimisation")
class RegL1ALM(FactoredPursuit):
    """Practical low-rank factorisation in the l1 norm, steadied by a slight nuclear norm.

    Objective: `|V|_* + lambda |A - U V^T|_1` where observed, subject to `U^T U = I`, with a large
    lambda.

    Reference: Zheng, Liu, Sugimoto, Yan, Okutomi, "Practical low-rank matrix approximation under
    robust L1-norm", 2012.

    Choose it: when the rank is known and entries are missing, as in structure from motion.

    Departures: it starts from the SVD of the winsorized matrix. The Gauss-Seidel sweeps are fixed
    in number, and S is updated once per iteration.

    Args:
        rank: The rank of L; estimated by default.
        sparse_weight: Lambda, the inverse of the paper's.
        growth: The factor on the penalty per iteration.
        sweeps: The updates of U and V per iteration.

    >>> import torch
    >>> out = RegL1ALM()(torch.ones(50, 40) + 5 * torch.eye(50, 40))
    >>> int((out.sparse.abs() > 1).sum())
    40
    """

    retries = 3

    sparse_weight: float | None = 1e3
    sweeps: int = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_positive("sweeps")

    def prepare(self, problem: Problem) -> Tensor:
        return active_columns(problem, self.rank)

    def refit(self, problem: Problem, old: Factors, correction: Tensor, shrink: Tensor) -> Factors:
        return procrustes_sweep(old, correction, shrink, self.sweeps)
