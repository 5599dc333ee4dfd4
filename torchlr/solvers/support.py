"""What is foreground in a matrix of frames: contiguous supports, and components to leave out."""

from torch import Tensor

from torchlr.core import Problem
from torchlr.ops import mrf
from torchlr.solvers import estimates

_LEAST_SPREAD = 0.6  # mean size over root mean square; 0.8 for a Gaussian vector


def background_rank(problem: Problem) -> Tensor:
    """The estimated rank, less the components that live on few entries: those are slow objects."""
    problem = problem._replace(matrix=problem.matrix.detach())
    left = estimates.spectral_start(problem, estimates.active_columns(problem)).left[..., 1:]
    spread = estimates.unit_columns(left).abs().sum(-2, keepdim=True) / problem.rows**0.5
    return 1 + (spread > _LEAST_SPREAD).long().cumprod(-1).sum(-1, keepdim=True)


def as_grid(matrix: Tensor, frame_shape: tuple[int, ...] | None) -> Tensor:
    """(batch, c, h, w, n). Without a frame shape, each entry is a picture with no neighbours."""
    if frame_shape is None:
        return matrix.flatten(1)[:, None, None, None]
    return matrix.reshape(len(matrix), *(1, *frame_shape)[-3:], -1)


def no_flows(matrix: Tensor, frame_shape: tuple[int, ...] | None) -> mrf.Flows:
    """The first `flows` of `contiguous_support`."""
    return mrf.no_flows(as_grid(matrix, frame_shape)[:, :1])


def contiguous_support(
    residual: Tensor,
    threshold: Tensor,
    gain: Tensor | float,
    smoothness: float,
    flows: mrf.Flows,
    frame_shape: tuple[int, ...] | None,
) -> tuple[Tensor, mrf.Flows]:
    """Labels in [0, 1] shaped as `residual` (batch, m, n), and the flows for the next call.

    A pixel costs 1 as foreground, and `(residual / threshold)^2` as background, averaged over its
    channels. Neighbours with different labels cost `smoothness`. `gain` multiplies the threshold.
    As few labels lie between 0 and 1, it learns through the gradient of a wide sigmoid instead.
    """
    fixed = gain.detach() if isinstance(gain, Tensor) else gain
    costs = as_grid((residual / (threshold * fixed)).square(), frame_shape)
    cost = costs if costs.shape[1] == 1 else costs.mean(1, keepdim=True)
    labels, flows = mrf.relaxed_cut(cost - 1, smoothness, flows)
    if isinstance(gain, Tensor) and gain.requires_grad:
        gate = (2 * cost.detach() * (fixed / gain) ** 2 - 2).sigmoid()
        labels = labels + (gate - gate.detach())
    return labels.expand_as(costs).reshape(residual.shape), flows
