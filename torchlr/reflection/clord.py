"""CLORD by default: both layers at once, coarse to fine."""

import dataclasses
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from tqdm import tqdm

from torchlr.core.limits import require_memory
from torchlr.core.loop import Iterative, Layer
from torchlr.ops.flow import size_of
from torchlr.ops.modes import full_precision
from torchlr.ops.warp import Warp
from torchlr.reflection import alm
from torchlr.reflection.detail import Source, add_detail, final_layers
from torchlr.reflection.filters import resize
from torchlr.reflection.inputs import check_views
from torchlr.reflection.level import Level, build_level
from torchlr.reflection.motion import ParallaxMotion
from torchlr.reflection.photometry import (
    Exposure,
    Tone,
    estimate_bend,
    match_exposure,
    without_veil,
)
from torchlr.reflection.pyramid import (
    COARSEST_PIXELS,
    area,
    build_pyramid,
    from_first_view,
    given_motion,
)
from torchlr.reflection.refinement import refine_warps
from torchlr.reflection.result import Separation

PHOTOMETRY_PIXELS = 80_000  # tone and exposure are settled on levels up to this area
REFINING_PIXELS = 20_000  # coarser levels have nothing to add to the motion estimate
DECAY = 0.75  # a level with four times the pixels takes a third of the iterations


class _Solution(NamedTuple):
    """The finest level's result; `history` holds the layers after each step, on request."""

    layers: Tensor
    warps: list[Warp]
    tone: Tone
    exposure: Exposure
    history: list[Tensor]


class CLORD(Iterative):
    """Separate views taken through glass into a background and a reflection.

    The model is the paper's: two rank-1 layers under warps T_b and T_r, plus sparse errors and
    noise, with edges that belong to one layer or the other. Unlike `CLORD.paper()`, it finds the
    warps by plane sweeps, solves for both layers together from coarse to fine, and allows for
    occlusions, exposure and the camera's tone curve.

    Args:
        motion: A module that maps `(views, reference)` to a `Motion`; see `ParallaxMotion`.
        edge_weights: Learned factors on the edge weights; see `ConvEdgeWeights`.
        prior: A learned prior on the layers' gradients; see `ConvPrior`.
        shading: A learned correction of the finest level's layers; see `ShadingCorrection`.
        passes: How often each of the five levels runs its iterations, coarsest first. The learned
            parts are evaluated before each pass.
        outlier: The difference between a view and the model from which it is a sparse error.
        smoothness: The cost of a gradient in either layer.
        intensity: The weight of pixel values in the data term, beside 1 for gradients.
        penalty: The ALM penalty on the layers' gradients, beside 1 for the data.
        stride: The length of each step; above 1 it may not converge.
        max_iterations: The limit at the coarsest level. Finer levels take fewer.
        tolerance: The mean change of the layers at which a level stops early.

    >>> from torchlr.data import reflection_scene
    >>> out = CLORD()(reflection_scene(0, (96, 128)).views)
    >>> out.background.shape, bool(out.separated)
    (torch.Size([3, 96, 128]), True)
    """

    learnable = alm.Settings._fields
    stages = 5

    motion: nn.Module = dataclasses.field(default_factory=ParallaxMotion)
    edge_weights: nn.Module | None = None
    prior: nn.Module | None = None
    shading: nn.Module | None = None
    passes: tuple[int, ...] = (1,) * stages
    outlier: float = 0.01
    smoothness: float = 0.007
    intensity: float = 0.3
    penalty: float = 0.3
    stride: float = 1.0
    max_iterations: int = 150
    tolerance: float = 1e-5

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_positive(*self.learnable)
        if len(self.passes) != self.stages or min(self.passes) < 1:
            raise ValueError(f"passes must be {self.stages} positive counts, not {self.passes}")

    @staticmethod
    def paper(**options: Any) -> nn.Module:
        """The algorithm as published, which is called in the same way."""
        from torchlr.reflection.paper import PaperCLORD

        return PaperCLORD(**options)

    def step(self, problem: alm.Problem, state: alm.State, layer: Layer) -> alm.State:
        settings = (getattr(self, name) * layer.gain(name) for name in self.learnable)
        return alm.advance(problem, state, alm.Settings(*settings))

    def residual(self, problem: alm.Problem, before: alm.State, after: alm.State) -> Tensor:
        change = after.layers[..., ::4, ::4] - before.layers[..., ::4, ::4]
        return change.abs().mean((1, 2, 3, 4))

    def forward(
        self,
        views: Any,
        reference: int | None = None,
        *,
        warps: tuple[Warp, Warp] | None = None,
        keep_iterates: bool = False,
        progress: bool = False,
    ) -> Separation:
        """Separate `views`, `(n, c, h, w)` or `(batch, n, c, h, w)`.

        Args:
            views: At least two pictures of a still scene, in any order.
            reference: The view whose layers are returned; the middle one by default.
            warps: T_b and T_r, to use as they are in place of the motion estimator's.
            keep_iterates: Also return the layers after every step of every level, at full size.
            progress: Show a progress bar.
        """
        views, reference, warps, batched = check_views(views, reference, warps)
        count = views.shape[1]
        working_bytes = views[:, 0].numel() * views.element_size() * (count + 10)
        require_memory(working_bytes, "pass fewer or smaller views", views.device)
        order = [(reference + i) % count for i in range(count)]  # the reference first
        with full_precision(views.device), ExitStack() as stack:
            pyramid = build_pyramid(views, order, self.stages)
            size = size_of(pyramid[-1])
            tick: Callable[[], Any] | None = None
            if progress:
                tick = stack.enter_context(
                    tqdm(total=len(pyramid), desc="CLORD", leave=False)
                ).update
            motion = self.motion(views, reference) if warps is None else given_motion(warps, size)
            aligned = motion.aligned[:, order]
            start = [from_first_view(warp[:, order], size) for warp in motion[:2]]
            found = self._solve(pyramid, start, aligned, warps is None, keep_iterates, tick)
            source = Source(views, reference, found.tone, *found.exposure, aligned)
            reflection = add_detail(source, without_veil(found.layers), found.warps)
            steps = [resize(without_veil(x), size_of(views)) for x in found.history[:-1]]
            pairs = [[found.tone.to_values(source.reference() - x), x] for x in steps]
            pairs.append(final_layers(source, reflection, found.warps))

        back = [(i - reference) % count for i in range(count)]
        t_b, t_r = (warp[:, back] for warp in found.warps)
        separated, gains = motion.separated.view(-1, 1, 1, 1), 1 / found.exposure.gain[:, back]
        results = [
            Separation(
                torch.where(separated, background, views[:, reference]),
                reflection * separated,
                *(t_b, t_r, motion.separated, motion.aligned, views, gains),
            )
            for background, reflection in pairs
        ]
        out = dataclasses.replace(results[-1], iterates=tuple(results) if keep_iterates else ())
        return out if batched else out[0]

    def _solve(
        self,
        pyramid: list[Tensor],
        warps: list[Warp],
        aligned: Tensor,
        refine: bool,
        keep_iterates: bool,
        tick: Callable[[], Any] | None,
    ) -> _Solution:
        small = [pyramid[0], *(x for x in pyramid[1:] if area(x) <= PHOTOMETRY_PIXELS)]
        tone = Tone.bent(estimate_bend(small[-1], warps[0], warps[1], aligned), small[0][:, :1])
        reflection = torch.zeros_like(pyramid[0][:, 0])
        history: list[Tensor] = []
        for stage, images in enumerate(pyramid):
            level = build_level(tone.to_light(images), warps[0], warps[1], aligned)
            reflection = resize(reflection, size_of(images), "bicubic")
            if stage < len(small):
                exposure = match_exposure(level, reflection)
            level = level._replace(views=exposure.offset.addcmul(level.views, exposure.gain))
            state, weights = alm.start(level, reflection), alm.data_weights(level)
            limit = self.max_iterations * min(1, COARSEST_PIXELS / area(images)) ** DECAY
            for _ in range(self.passes[stage]):
                run = self.run(
                    self._pose(level, weights, state.layers),
                    state,
                    stage=stage,
                    limit=max(1, round(limit)),
                    keep_iterates=keep_iterates,
                )
                state = run.state
                history += [past.state.layers for past in run.history]
            reflection = state.layers[:, 1]
            if refine and area(images) > REFINING_PIXELS:
                warps = refine_warps(level, state.layers, *warps)
            if tick is not None:
                tick()
        layers = state.layers
        if self.shading is not None:
            layers, exposure = self.shading(level, layers, exposure)
        return _Solution(layers, warps, tone, exposure, history)

    def _pose(self, level: Level, weights: alm.Triple, layers: Tensor) -> alm.Problem:
        factors = None if self.edge_weights is None else self.edge_weights(level, layers)
        expected = None if self.prior is None else self.prior(layers)
        return alm.Problem(level, weights, factors, expected)
