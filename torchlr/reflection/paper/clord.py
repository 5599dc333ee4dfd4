"""Algorithm 1: the alternation between two layers and their warps."""

from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad
from tqdm import trange

from torchlr.core.limits import require_memory
from torchlr.ops.flow import size_of
from torchlr.ops.warp import FlowWarp, Warp
from torchlr.reflection.edge_weights import edge_weights
from torchlr.reflection.inputs import Burst, check_views
from torchlr.reflection.paper.matching import update_warp
from torchlr.reflection.paper.rank_one import LayerProblem, LayerState, RankOneALM
from torchlr.reflection.result import Separation

BYTES_PER_PIXEL = 300
"""Peak memory per pixel of each view, without gradients."""
MIN_PARALLAX = 0.5
"""The mean distance in pixels, in some view, from which two motions count as different."""


class Estimate(NamedTuple):
    """One layer: its aligned matrix ``(batch, n, c, h, w)``, its warp, and where that is new."""

    matrix: Tensor
    warp: FlowWarp
    matched: Tensor


class PaperCLORD(RankOneALM):
    """Coupled low-rank decomposition as published by Lai, Leow, Sim and Li; ``CLORD.paper()``.

    It starts from min/max layers, then alternates edge weights, Algorithm 2 on each colour channel,
    and warps from feature matches. Gradients reach the views, the caller's warps and the gains of
    ``.unroll(k)``, which gives each run of Algorithm 2 exactly k layers; matching is detached.

    The paper leaves these open. Multipliers start at 0 and mu at 20 lambda, rho is 1.2, and
    Algorithm 2 stops at a relative constraint violation of 1e-3 or after 60 iterations. Algorithm 1
    runs a fixed number of rounds. Where a view does not show a pixel, the reference stands in.
    Gradients across the frame's edge, which the FFT wraps around, have weight 0. The limits for
    matching are the constants of :mod:`torchlr.reflection.paper.matching`.

    It departs from the paper in its features, which are upright, with Hessian blobs and SIFT
    descriptors in place of SURF, and in smoothing its splines. A view with too few matches keeps
    its previous warp and is false in the result's ``matched``. The reflection's first warp is the
    background's, so a burst in which no second motion is ever matched is not ``separated``.

    Args:
        rounds: of Algorithm 1.
        edge_threshold, edge_dominance: tau and alpha of equation 17.
        edge_softness: above 0, use the smooth form of equation 17, which passes gradients.

    The other options are those of :class:`RankOneALM`.

    >>> from torchlr.data import reflection_scene
    >>> scene = reflection_scene(size=(48, 64), motion=4)
    >>> warps = scene.background_warp, scene.reflection_warp
    >>> PaperCLORD(rounds=1)(scene.views, warps=warps).background.shape
    torch.Size([3, 48, 64])
    """

    stages: ClassVar = 2  # the background's gains, then the reflection's

    rounds: int = 3
    edge_threshold: float = 0.05
    edge_dominance: float = 1.2
    edge_softness: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_positive("rounds", "edge_threshold", "edge_dominance")

    def forward(
        self,
        views: Any,
        reference: int | None = None,
        *,
        warps: tuple[Warp, Warp] | None = None,
        keep_iterates: bool = False,
        progress: bool = False,
    ) -> Separation:
        """Separate views ``(n, c, h, w)`` or ``(batch, n, c, h, w)``.

        Args:
            reference: the view to separate; the middle one by default.
            warps: T_b and T_r, the identity at the reference. They replace all matching.
            keep_iterates: also return the result after each round.
            progress: show a bar.
        """
        given = check_views(views, reference, warps)
        needed = BYTES_PER_PIXEL * given.views[:, :, 0].numel()
        require_memory(needed, "use smaller or fewer views", given.views.device)
        burst, background, reflection = _initialise(given)
        aligned, iterates = background.matched, []
        for number in trange(self.rounds, desc="CLORD", leave=False, disable=not progress):
            background = self._optimise(burst, background, reflection, stage=0)
            reflection = _rematch(burst, reflection, background)
            reflection = self._optimise(burst, reflection, background, stage=1)
            if number + 1 < self.rounds:  # A last update would leave B and R as they are.
                background = _rematch(burst, background, reflection)
            if keep_iterates or number + 1 == self.rounds:
                iterates.append(_result(given, background, reflection, aligned))
        result = replace(iterates[-1], iterates=tuple(iterates) if keep_iterates else ())
        return result if given.batched else result[0]

    def _optimise(self, burst: Burst, own: Estimate, other: Estimate, stage: int) -> Estimate:
        """Equation 17, then Algorithm 2, on each colour channel."""
        views = _align(burst.views, own.warp, burst.reference)
        foreign = _align(other.warp.to_views(other.matrix), own.warp, burst.reference)
        channels = []
        for channel in zip(views.split(1, 2), foreign.split(1, 2), strict=True):
            problem = self._layer_problem(*channel)
            channels.append(self.run(problem, LayerState.zeros(problem), stage=stage).state.layer)
        return own._replace(matrix=torch.stack(channels, 2))

    def _layer_problem(self, views: Tensor, foreign: Tensor) -> LayerProblem:
        weights = edge_weights(
            views, foreign, self.edge_threshold, self.edge_dominance, self.edge_softness
        )
        across, down = weights[:, :, 0].unbind(2)
        within_frame = pad(across[..., :-1], (0, 1)), pad(down[..., :-1, :], (0, 0, 0, 1))
        return LayerProblem((views - foreign)[:, :, 0], torch.stack(within_frame, 2))


def _initialise(burst: Burst) -> tuple[Burst, Estimate, Estimate]:
    """Section 2.6. In the burst returned, the reference replaces any view that did not align."""
    views, reference = burst.views, burst.reference
    size = size_of(views)
    if burst.warps is None:
        still = views.new_zeros(*views.shape[:2], 2, *size)
        background_warp, aligned = _match(views, reference, FlowWarp(still, still))
        views = torch.where(aligned[..., None, None, None], views, views[:, reference, None])
        burst, reflection_warp = burst._replace(views=views), background_warp
    else:
        background_warp, reflection_warp = (warp.dense(size) for warp in burst.warps)
        aligned = views.new_ones(views.shape[:2], dtype=torch.bool)

    minima = _align(views, background_warp, reference).amin(1, keepdim=True)
    background = Estimate(minima.expand_as(views), background_warp, aligned)
    reflection = _rematch(burst, Estimate(views, reflection_warp, aligned), background)
    remainder = views - background_warp.to_views(minima)
    maxima = _align(remainder, reflection.warp, reference).amax(1, keepdim=True)
    return burst, background, reflection._replace(matrix=maxima.expand_as(views))


def _align(images: Tensor, warp: Warp, reference: int) -> Tensor:
    aligned = warp.to_layer(images)
    return torch.where(warp.valid(), aligned, aligned[:, reference, None])


def _rematch(burst: Burst, own: Estimate, other: Estimate) -> Estimate:
    """Section 2.4 on what the other layer leaves of the views."""
    if burst.warps is not None:
        return own
    with torch.no_grad():
        remainder = burst.views - other.warp.to_views(other.matrix)
    return Estimate(own.matrix, *_match(remainder, burst.reference, own.warp, other.warp))


def _match(
    images: Tensor, reference: int, previous: FlowWarp, other: FlowWarp | None = None
) -> tuple[FlowWarp, Tensor]:
    items = [
        update_warp(images[item], reference, previous[item], other and other[item])
        for item in range(len(images))
    ]
    warps, matched = zip(*items, strict=True)
    return FlowWarp.stack(warps), torch.stack(matched)


def _result(
    burst: Burst, background: Estimate, reflection: Estimate, aligned: Tensor
) -> Separation:
    parallax = (background.warp.flow() - reflection.warp.flow()).detach().norm(dim=2).mean((2, 3))
    separated = (parallax > MIN_PARALLAX).any(1)
    keep, reference = separated.view(-1, 1, 1, 1), burst.reference
    warps = burst.warps or (background.warp, reflection.warp)
    return Separation(
        background=torch.where(keep, background.matrix[:, reference], burst.views[:, reference]),
        reflection=torch.where(keep, reflection.matrix[:, reference], 0),
        background_warp=warps[0],
        reflection_warp=warps[1],
        separated=separated,
        aligned=aligned,
        views=burst.views,
        matched=torch.stack([background.matched, reflection.matched], -1),
    )
