from torch import Tensor

from torchlr import ops
from torchlr.core import Problem, register
from torchlr.solvers.estimates import Factors, completion_step, spectral_start
from torchlr.solvers.thresholded import Thresholded


@register("scaledgd", family="Projection methods")
class ScaledGD(Thresholded):
    """Gradient descent on both factors, scaled so that the condition number does not matter.

    Objective: `|A - U V^T - S|_F^2` where observed, with S sparse.

    Reference: Tong, Ma, Chi, "Accelerating ill-conditioned low-rank matrix estimation via scaled
    gradient descent", 2021, with the soft thresholds of Cai, Liu, Yin, "Learned robust PCA", 2021.

    Choose it: for large problems of low rank, and as the network to train.

    Departures: untrained thresholds follow the noise level and the last step's size. The start
    clips each entry by the scale of its row and column.

    Args:
        rank: The rank of L; estimated by default.
        threshold: The final threshold, in the input's units; by default from the noise level.
        decay: The least share of the threshold that one iteration keeps.
        step_size: Eta.

    >>> out = ScaledGD(rank=1)(torch.ones(50, 40) + 5 * torch.eye(50, 40))
    >>> int((out.sparse.abs() > 0.1).sum()), bool(out.converged)
    (40, True)
    """

    learnable = ("threshold", "step", "start_threshold")
    symmetric = stationary = True

    decay: float = 0.2
    step_size: float = 0.85

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_positive("step_size")

    def first_factors(self, problem: Problem) -> Factors:
        gain = self.log_gains["start_threshold"][0].to(problem.matrix).exp() if self.layers else 1.0
        return spectral_start(problem, problem.setup, gain)

    def refit(self, problem: Problem, factors: Factors, correction: Tensor) -> Factors:
        left, right = factors
        to_left = ops.product(correction, ops.pseudo_inverse(right).mT)
        to_right = (ops.pseudo_inverse(left) @ correction).mT
        # Both factors move at once, so they cannot take all of the longer step for missing entries.
        eta = self.step_size * completion_step(problem).rsqrt()
        return Factors(left.addcmul(to_left, eta), right.addcmul(to_right, eta))
