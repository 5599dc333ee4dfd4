"""What the solvers share that refine factors of L under a changing model of the misfit."""

from typing import Any, ClassVar, NamedTuple

from torch import Tensor

from torchlr import ops
from torchlr.core import Problem, Solver, WarmStart
from torchlr.solvers.steps.deviations import misfit_level, winsorize
from torchlr.solvers.steps.factors import Factors, corrected, distance
from torchlr.solvers.steps.rank import active_columns, estimate_rank
from torchlr.solvers.steps.refits import laplace_weights, partial_svd, weighted_sweep
from torchlr.solvers.steps.starts import robust_fit

_NOISE_ALLOWANCE = 100  # at the default tolerance, a change of 1% of the noise is negligible


class Start(NamedTuple):
    """The robust fit that a solver starts from.

    Attributes:
        factors: With equally long columns on both sides.
        active: (batch, 1, r), 1 for the columns in use.
        size: (batch, 1, 1), the root mean square of the fit.
        noise: (batch, 1, 1), the robust deviation of its misfit.
        extra: Whatever else the solver prepares.
    """

    factors: Factors
    active: Tensor
    size: Tensor
    noise: Tensor
    extra: Any = None


class Refiner(Solver):
    """A solver that starts from a robust fit, and stops on the relative change of L.

    A subclass whose state is more than `Factors` gives `factors`.
    """

    takes_mask = True
    prunes: ClassVar[bool] = False  # whether `rank` is only a bound
    polishing: ClassVar[int] = 4  # l1 sweeps at the start, for losses that give up on a bad row

    rank: int | None = None
    tolerance: float = 1e-4

    def rank_bound(self) -> int | None:
        """The width of the start, if the data may well have a lower rank."""
        return self.rank if self.prunes else None

    def prepare(self, problem: Problem) -> Start:
        bound = self.rank_bound()
        rank = self.rank if bound is None else estimate_rank(problem).clamp_max(bound)
        factors = robust_fit(problem, rank)
        for _ in range(self.polishing):
            weights = laplace_weights(problem, factors.misfit(problem), 0.3)
            factors = weighted_sweep(problem, factors, weights)
        if bound is not None:
            # Columns beyond the estimated rank start too small to have taken in outliers.
            cleaned = corrected(factors, winsorize(factors.misfit(problem), 2.0))
            factors = partial_svd(cleaned, active_columns(problem, bound), problem.seed)
        left, right = factors
        lengths = ops.norm(left, -2), ops.norm(right, -2)
        values = lengths[0] * lengths[1]
        balance = ops.sqrt(ops.divide(*lengths))
        size = ops.norm(values) / (problem.rows * problem.columns) ** 0.5
        factors = Factors(ops.divide(left, balance), right * balance)
        noise = misfit_level(problem, factors.misfit(problem))
        return Start(factors, (values > 0).to(values), size.clamp_min(1e-3), noise)

    def start(self, problem: Problem) -> Any:
        return problem.setup.factors

    def factors(self, state: Any) -> Factors:
        """The factors of the state's L."""
        return state

    def outliers(self, problem: Problem, state: Any, misfit: Tensor) -> Tensor:
        """The part of A - L that counts as sparse; by default all."""
        return misfit

    def parts(self, problem: Problem, state: Any) -> tuple[Tensor, Tensor]:
        low_rank = self.factors(state).product()
        return low_rank, self.outliers(problem, state, problem.observed(problem.matrix - low_rank))

    def residual(self, problem: Problem, before: Any, after: Any) -> Tensor:
        return self.significance(problem, distance(self.factors(before), self.factors(after)))

    def significance(self, problem: Problem, change: Tensor) -> Tensor:
        """A change of L relative to L, discounted where the noise dwarfs it."""
        yardstick = problem.setup.size + _NOISE_ALLOWANCE * problem.setup.noise
        return problem.relative(change) / yardstick

    def resume(self, problem: Problem, warm: WarmStart) -> Any:
        fresh = self.start(problem)
        if type(warm.variables) is type(fresh):
            old, new = ([x.shape for x in self.factors(s)] for s in (warm.variables, fresh))
            if old != new and [shape[:2] for shape in old] == [shape[:2] for shape in new]:
                return fresh  # the rank has changed, so the old factors do not apply
        return super().resume(problem, warm)


class Centred(Refiner):
    """A solver of L = mean + a matrix of rank `rank`, with one mean for each row."""

    def rank_bound(self) -> int | None:
        return self.rank and self.rank + 1

    def centred_start(self, problem: Problem) -> tuple[Tensor, Factors]:
        """The mean (batch, m, 1), and factors of the rest, the left one orthonormal."""
        left, right = problem.setup.factors
        centre, basis = right.mean(-2, keepdim=True), ops.orthonormalize(left)
        scores = (right - centre) @ (left.mT @ basis)
        if self.rank is not None:
            rotation = ops.truncated_svd(scores, self.rank)[2]
            basis, scores = basis @ rotation, scores @ rotation
        return left @ centre.mT, Factors(basis, scores)
