from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from torchlr import ops
from torchlr.core import Layer, Problem, register
from torchlr.ops.flow import extent, unit_grid
from torchlr.ops.warp import AffineWarp
from torchlr.solvers.tracking.grasta import GRASTA
from torchlr.solvers.tracking.paced import PacedSubspace
from torchlr.solvers.tracking.subspace import Fit, frame_level, ridge_solve


class Setup(NamedTuple):
    model: PacedSubspace
    level: Tensor
    start: Any
    span: Tensor  # (batch, r + 6, m): the basis, and the background's derivatives by the pose
    projector: Tensor


class Alignment(NamedTuple):
    pose: Tensor  # (batch, 3, 3), from the background to the frame, as in `AffineWarp`
    inside: Tensor  # (batch, 1, m), 1 where the frame shows the background
    dual: Tensor


@register("t-grasta", family="Online")
class TGRASTA(GRASTA):
    """GRASTA with each frame aligned to the subspace by an affine motion.

    Objective: `|s|_1` subject to `a o tau = U w + s` for each frame a, with U orthonormal. The
    parts are moved back into the frame's own coordinates.

    Reference: He, Zhang, Balzano, Tao, "Iterative Grassmannian optimization for robust image
    alignment", 2014.

    Choose it: for a camera that shakes about one view; give `frame_shape`, as without one nothing
    can move and it is `grasta`.

    Departures: Those of `grasta`. There is one subspace, not one per linearisation. Each iteration
    takes one ADMM step and warps again, with the Jacobian of the background. The l1 norm is
    reweighted against large residuals and strong edges, so that objects do not drag the alignment.
    The motion starts at the whole-pixel shift, up to a quarter of the frame, that correlates best;
    that start has no gradient.
    """

    takes_mask: ClassVar[bool] = False
    copies = 22

    def focus(self, frame: Problem, model: PacedSubspace) -> Any:
        if frame.frame_shape is None:
            return super().focus(frame, model)
        size, guess = _size(frame), frame.matrix.bmm(model.basis.mT).bmm(model.basis)
        shift = _best_shift(_pictures(frame, frame.matrix), _pictures(frame, guess))
        pose = ops.identity(3, shift) + F.pad(_in_units(frame, shift[..., None]), (2, 0, 0, 1))
        seen, inside = _moved(frame, frame.matrix, pose)
        first = super().focus(frame._replace(matrix=seen * inside, mask=inside), model)

        background = first.weights.bmm(model.basis)
        slopes = _slopes(_pictures(frame, background))
        places = F.pad(unit_grid(size, seen), (0, 0, 0, 0, 0, 1), value=1.0)
        jacobian = slopes[:, :, None] * places[:, None]
        span = torch.cat([model.basis, jacobian.flatten(3).flatten(1, 2)], 1)
        # Strong edges weigh less, or one object's outline would outvote the scene's texture.
        steepness = slopes.square().sum(1).view_as(seen)
        shown = span * (inside / (1 + steepness / (steepness.mean(-1, keepdim=True) + 1e-6)))
        ridge = F.pad(seen.new_full((6,), 0.1), (model.basis.shape[1], 0))
        projector = ridge_solve(shown.bmm(span.mT) + ridge.diag(), 0.0, shown)

        zero = torch.zeros_like(seen)
        start = Fit(first.weights, seen - background, zero, Alignment(pose, inside, zero))
        return Setup(model, first.level, start, span, projector)

    def start(self, problem: Problem) -> Fit:
        return super().start(problem) if problem.frame_shape is None else problem.setup.start

    def step(self, problem: Problem, state: Fit, layer: Layer) -> Fit:
        if problem.frame_shape is None:
            return super().step(problem, state, layer)
        setup, (pose, inside, dual), side = problem.setup, state.extra, max(_size(problem))
        bound = frame_level(state.misfit, None) * (self.threshold * layer.gain("threshold"))
        threshold = bound * inside / (1 + (state.misfit / (4 * bound)).square())
        target = ops.clip(state.misfit + dual, threshold)  # the misfit less s, plus dual
        change = target.bmm(setup.projector.mT)
        dual = (target - change.bmm(setup.span)) * inside
        motion = change[..., -6:].view(-1, 2, 3).clamp(-side / 8, side / 8)
        pose = pose - pose[..., :2] @ _in_units(problem, motion)
        seen, inside = _moved(problem, problem.matrix, pose)
        weights = state.weights + change[..., :-6]
        misfit = seen - weights.bmm(setup.model.basis)
        return Fit(weights, misfit, state.sparse, Alignment(pose, inside, dual))

    def split(self, frame: Problem, state: Fit) -> tuple[Tensor, Tensor]:
        background, sparse = super().split(frame, state)
        if frame.frame_shape is None:
            return background, sparse
        background, known = _moved(frame, background, torch.linalg.inv_ex(state.extra.pose).inverse)
        low_rank = frame.matrix.lerp(background, known)
        level = frame_level(state.misfit, state.extra.inside)
        return low_rank, ops.soft_threshold(frame.matrix - low_rank, self.threshold * level)

    def example(self, frame: Problem, state: Fit) -> Tensor:
        if frame.frame_shape is None:
            return frame.matrix
        background = state.weights.bmm(frame.setup.model.basis)
        return background.addcmul(state.misfit, state.extra.inside)

    def adapt(self, frame: Problem, state: Fit, count: int) -> PacedSubspace:
        if frame.frame_shape is not None:
            level = frame_level(state.misfit, state.extra.inside)
            frame = frame._replace(setup=frame.setup._replace(level=level))
            state = state._replace(extra=state.extra.dual)
        return super().adapt(frame, state, count)


def _size(frame: Problem) -> tuple[int, int]:
    assert frame.frame_shape is not None
    return frame.frame_shape[-2], frame.frame_shape[-1]


def _in_units(frame: Problem, pixels: Tensor) -> Tensor:
    """Displacements (batch, 2, k), x first, in coordinates that run from -1 to 1."""
    return pixels * (2 / extent(_size(frame), pixels)[:, 0])


def _pictures(frame: Problem, rows: Tensor) -> Tensor:
    return rows.reshape(len(rows), -1, *_size(frame))


def _moved(frame: Problem, rows: Tensor, pose: Tensor) -> tuple[Tensor, Tensor]:
    """Pictures read where `pose` takes each pixel, and 1 where that is inside them."""
    pictures = _pictures(frame, rows)
    warp = AffineWarp(pose, _size(frame))
    inside = warp.valid().expand_as(pictures).reshape(rows.shape).to(rows)
    return warp.to_layer(pictures).reshape(rows.shape), inside


def _slopes(pictures: Tensor) -> Tensor:
    """Central differences (batch, 2, c, h, w), x first."""
    padded = F.pad(pictures, (1, 1, 1, 1), mode="replicate")
    across = padded[..., 1:-1, 2:] - padded[..., 1:-1, :-2]
    return torch.stack([across, padded[..., 2:, 1:-1] - padded[..., :-2, 1:-1]], 1) / 2


def _best_shift(pictures: Tensor, backgrounds: Tensor) -> Tensor:
    """The shift (batch, 2), x first, at which the directions of most slopes agree."""
    slopes = torch.stack(
        [_slopes(x.detach().mean(1, keepdim=True)) for x in (pictures, backgrounds)]
    )
    pair = slopes / (slopes.square().sum(2, keepdim=True) + 1e-4).sqrt()
    height, width = pair.shape[-2:]
    y, x = (
        (torch.arange(n, device=pair.device).to(pair) + n // 2) % n - n // 2
        for n in (height, width)
    )
    seen, known = torch.fft.rfft2(pair)
    scores = torch.fft.irfft2((seen * known.conj()).sum((1, 2)), s=(height, width))
    near = (y.abs()[:, None] < height / 4) & (x.abs() < width / 4)
    # A shift must beat staying put by more than chance.
    margin = 3 * (height * width) ** 0.5 * ((y[:, None] != 0) | (x != 0))
    best = torch.where(near, scores - margin, -torch.inf).flatten(1).argmax(1)
    return torch.stack([x.index_select(0, best % width), y.index_select(0, best // width)], -1)
