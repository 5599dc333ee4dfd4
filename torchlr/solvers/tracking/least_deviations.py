"""The l1 fit of a frame."""

from torchlr import ops
from torchlr.core import Layer, Problem
from torchlr.solvers.tracking.subspace import Fit, SubspaceTracker, refit


class LeastDeviations(SubspaceTracker):
    """Fits each frame in the l1 norm by ADMM; `extra` is the multiplier over the penalty.

    Args:
        threshold: One over the penalty, in noise levels.
    """

    learnable = ("threshold", "rate")

    threshold: float = 2.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_positive("threshold")

    def start(self, problem: Problem) -> Fit:
        fit = super().start(problem)
        return fit._replace(extra=fit.sparse)

    def step(self, problem: Problem, state: Fit, layer: Layer) -> Fit:
        threshold = problem.setup.level * (self.threshold * layer.gain("threshold"))
        sparse = ops.soft_threshold(state.misfit + state.extra, threshold)
        shift = state.extra - sparse
        weights, misfit = refit(problem, problem.matrix + shift)
        return Fit(weights, misfit, sparse, misfit + shift)
