import torch
from torch import Tensor

from torchlr import ops
from torchlr.core import ClosedForm, Problem, register

_SQUARINGS = 16


@register("dmd", family="Other outlier models")
class DMD(ClosedForm):
    """Dynamic mode decomposition: the background is the modes that barely change in time.

    Objective: `|A[:, 1:] - T A[:, :-1]|_F` over linear maps T in the leading singular subspace. L
    is the first frame's slow modes, those with eigenvalues near 1, carried forward by T.

    Reference: Grosek, Kutz, "Dynamic mode decomposition for real-time background/foreground
    separation in video", 2014.

    Choose it: for a quick look at a video, or other columns in time order; if they are unrelated,
    no mode is slow and L is zero.

    Departures: The slow modes come from their spectral projector, not from eigenvectors, which
    keeps gradients finite at repeated eigenvalues. L is real, and negative parts of S stay in S.

    Args:
        rank: The number of modes, slow or not.
        cycles: A mode is slow if it changes less than one that oscillates this often in the clip.
    """

    rank: int | None = 20
    cycles: float = 0.25

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_positive("cycles")

    def fit(self, problem: Problem) -> Tensor:
        matrix, count = problem.matrix, problem.columns
        if count == 1:
            return matrix
        left, values, _ = ops.truncated_svd(matrix[..., :-1], self.rank)
        resolved = values > 1e-4 * values[..., :1]
        coordinates = ops.widen((left * resolved[..., None, :]).mT @ matrix)
        past, future = coordinates[..., :-1], coordinates[..., 1:]
        dynamics = future @ ops.pseudo_inverse(past.mT).mT
        slow = _projector_near_one(dynamics, min(2 * torch.pi * self.cycles / count, 0.5))
        course, leap = slow @ coordinates[..., :1], slow @ dynamics
        while course.shape[-1] < count:
            course, leap = torch.cat([course, leap @ course], -1), leap @ leap
        return left @ ops.unwiden(course[..., :count], left)


def _projector_near_one(square: Tensor, radius: float) -> Tensor:
    """The spectral projector onto the eigenvalues within `radius` of 1.

    With M = (square - I) / radius, it is the limit of (I + M^p)^-1, and each round doubles p.
    """
    eye = ops.identity(square.shape[-1], square)
    offset = (square - eye) / radius
    projector = torch.linalg.inv_ex(eye + offset @ offset).inverse
    for _ in range(_SQUARINGS):
        inside, outside = projector @ projector, (eye - projector) @ (eye - projector)
        projector = torch.linalg.solve_ex(inside + outside, inside).result
    return projector
