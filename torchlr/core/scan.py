"""A matrix as a tracker's frames, and the runs on them as one."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchlr.core.loop import Run
from torchlr.core.memory import Memory
from torchlr.core.problem import Problem, pose


class Scan(NamedTuple):
    low_rank: Tensor
    sparse: Tensor
    memory: Memory | None


def as_frames(problem: Problem) -> tuple[list[Problem], Tensor]:
    """Each column as a row at its own unit scale, and those scales (batch, 1, n)."""

    def rows(x: Tensor) -> Tensor:
        return x.permute(2, 0, 1)[:, :, None]

    def each(x: Tensor) -> tuple[Tensor, ...]:
        return x.unflatten(0, (problem.columns, -1)).unbind()

    mask = None if problem.mask is None else rows(problem.mask) > 0
    posed = pose(rows(problem.matrix), mask, None, problem.seed)
    masks = [None] * problem.columns if posed.mask is None else each(posed.mask)
    frames = [
        Problem(matrix, mask, scale * problem.scale, problem.frame_shape, problem.seed)
        for matrix, mask, scale in zip(each(posed.matrix), masks, each(posed.scale), strict=True)
    ]
    return frames, torch.cat(each(posed.scale), -1)


def joined(runs: list[Run], scales: Tensor, memory: Memory | None) -> Run:
    """One run over all the columns."""
    low_rank, sparse = (torch.cat([run.state[i] for run in runs], 1).mT * scales for i in (0, 1))
    iterations, converged, residual, dual = (
        torch.stack([getattr(run, name) for run in runs]) for name in Run._fields[1:5]
    )
    state = Scan(low_rank, sparse, memory)
    return Run(state, iterations.amax(0), converged.all(0), residual.amax(0), dual.amax(0))
