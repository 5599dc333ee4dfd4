"""CLORD by default: both layers at once, coarse to fine."""

import dataclasses
from typing import Any

import torch
from torch import Tensor, nn
from tqdm import tqdm

from torchlr.core.loop import Iterative, Layer
from torchlr.ops.flow import Size, size_of
from torchlr.ops.warp import FlowWarp, Warp
from torchlr.reflection import alm
from torchlr.reflection.detail import Source, add_detail, final_layers
from torchlr.reflection.filters import resize, squared_length
from torchlr.reflection.inputs import check_views
from torchlr.reflection.level import Level, build_level
from torchlr.reflection.motion import Motion, ParallaxMotion
from torchlr.reflection.photometry import Tone, estimate_bend, match_exposure
from torchlr.reflection.refinement import refine_warps
from torchlr.reflection.result import Separation
from torchlr.reflection.sampling import gather, to_grid

COARSEST_PIXELS = 5_000
WHOLE_PIXELS = 200_000  # larger views are solved at half size or less
FINEST_PIXELS = 1_000_000
PHOTOMETRY_PIXELS = 80_000  # tone and exposure are settled on levels up to this area
REFINING_PIXELS = 20_000  # coarser levels have nothing to add to the motion estimate
DECAY = 0.75  # a level with four times the pixels takes a third of the iterations


class CLORD(Iterative):
    """Separate views taken through glass into a background and a reflection.

    The model is the paper's: two rank-1 layers under warps T_b and T_r, plus sparse errors and
    noise, with edges that belong to one layer or the other. Unlike `CLORD.paper()`, it finds the
    warps by plane sweeps, solves for both layers together from coarse to fine, and allows for
    occlusions, exposure and the camera's tone curve.

    Args:
        motion: A module that maps `(views, reference)` to a `Motion`; see `ParallaxMotion`.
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

    @staticmethod
    def paper(**options: Any) -> nn.Module:
        """The algorithm as published, which is called in the same way."""
        from torchlr.reflection.paper import PaperCLORD

        return PaperCLORD(**options)

    def step(self, problem: Level, state: alm.State, layer: Layer) -> alm.State:
        settings = (getattr(self, name) * layer.gain(name) for name in self.learnable)
        return alm.advance(problem, state, alm.edge_costs(state.layers), alm.Settings(*settings))

    def residual(self, problem: Level, before: alm.State, after: alm.State) -> Tensor:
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
        sizes = _pyramid_sizes(size_of(views), self.stages)
        with (
            torch.autocast(views.device.type, enabled=False),
            tqdm(total=len(sizes) + 2, desc="CLORD", leave=False, disable=not progress) as bar,
        ):
            given = warps is not None
            motion = _given_motion(warps, sizes[0]) if warps else self.motion(views, reference)
            bar.update()
            out = self._separate(views, reference, motion, sizes, not given, keep_iterates, bar)
        return out if batched else out[0]

    def _separate(
        self,
        views: Tensor,
        reference: int,
        motion: Motion,
        sizes: list[Size],
        refine: bool,
        keep_iterates: bool,
        bar: tqdm,
    ) -> Separation:
        count = views.shape[1]
        order = [(reference + i) % count for i in range(count)]  # the reference first
        warps = [_from_first_view(warp[:, order], sizes[0]) for warp in motion[:2]]
        aligned = motion.aligned[:, order]
        pyramid = [resize(views, sizes[0])[:, order]]
        for size in sizes[1:]:
            pyramid.insert(0, resize(pyramid[0], size))
        small = [pyramid[0], *(x for x in pyramid[1:] if _area(x) <= PHOTOMETRY_PIXELS)]
        tone = Tone.bent(estimate_bend(small[-1], *warps), small[0])

        reflection = torch.zeros_like(pyramid[0][:, 0])
        history: list[Tensor] = []
        for stage, images in enumerate(pyramid):
            level = build_level(tone.to_light(images), warps[0], warps[1], aligned)
            reflection = resize(reflection, size_of(images), "bicubic")
            if stage < len(small):
                gain, offset = match_exposure(level, reflection)
            level = level._replace(views=offset.addcmul(level.views, gain))
            layers = torch.stack([level.agreed_background(reflection), reflection], 1)
            share = min(1, COARSEST_PIXELS / _area(images)) ** DECAY
            run = self.run(
                level,
                alm.start(level, layers),
                stage=stage,
                limit=max(1, round(self.max_iterations * share)),
                keep_iterates=keep_iterates,
            )
            history += [past.state.layers for past in run.history]
            reflection = run.state.layers[:, 1]
            if refine and _area(images) > REFINING_PIXELS:
                warps = refine_warps(level, run.state.layers, *warps)
            bar.update()

        source = Source(views, order, tone, gain, offset, aligned)
        reflection = add_detail(source, _without_veil(run.state.layers), warps).clamp_min(0)
        background, reflection = final_layers(source, reflection, warps)
        back = [(i - reference) % count for i in range(count)]
        found = motion.separated.view(-1, 1, 1, 1)

        def result(background: Tensor, reflection: Tensor) -> Separation:
            return Separation(
                torch.where(found, background, views[:, reference]),
                reflection * found,
                warps[0][:, back],
                warps[1][:, back],
                motion.separated,
                motion.aligned,
                views,
                gains=1 / gain[:, back],
            )

        out = result(background, reflection)
        if not keep_iterates:
            return out
        steps = (resize(_without_veil(layers), size_of(views)) for layers in history[:-1])
        iterates = [result(tone.to_values(source.reference() - x), x) for x in steps]
        return dataclasses.replace(out, iterates=(*iterates, out))


def _area(images: Tensor) -> int:
    return images.shape[-2] * images.shape[-1]


def _pyramid_sizes(size: Size, most: int) -> list[Size]:
    """The sizes at which the layers are solved, finest first."""

    def halved(size: Size) -> Size:
        return max(4, (size[0] + 1) // 2), max(4, (size[1] + 1) // 2)

    if size[0] * size[1] > WHOLE_PIXELS:
        size = halved(size)
    while size[0] * size[1] > FINEST_PIXELS:
        size = halved(size)
    sizes = [size]
    while sizes[-1][0] * sizes[-1][1] > COARSEST_PIXELS and len(sizes) < most:
        sizes.append(halved(sizes[-1]))
    return sizes


def _given_motion(warps: tuple[Warp, Warp], size: Size) -> Motion:
    """The caller's warps. They align every view, and separate if they differ by a pixel."""
    background, reflection = (warp.dense(size) for warp in warps)
    between = (background.flow() - reflection.flow()).detach()
    separated = squared_length(between - between[:, :1]).amax((1, 2, 3, 4)) > 0.25
    return Motion(background, reflection, separated, separated.new_ones(background.shape))


def _from_first_view(warp: Warp, size: Size) -> Warp:
    """The same motion, for the layer as view 0 sees it, so that view 0 stands still."""
    there, back = warp.flow(size), warp.inverse().flow(size)
    start = back[:, :1].expand_as(back)
    return FlowWarp(
        start + gather(there, to_grid(start)), back + gather(there[:, :1], to_grid(back))
    )


def _without_veil(layers: Tensor) -> Tensor:
    """The reflection, less a constant: no motion tells which layer that belongs to.

    Its darkest parts become black, or as far as the background allows, its dark parts grey.
    """
    values = layers[..., ::2, ::2].flatten(3)
    lowest = values.topk(values.shape[3] // 5 + 1, largest=False).values
    background_floor, floor = lowest[..., : values.shape[3] // 100 + 1].mean(3).unbind(1)
    tint = lowest[:, 1, :, -1] - floor
    room = (background_floor + floor).clamp_min(0)
    return (
        layers[:, 1] + ((tint.amax(1, keepdim=True) - tint).minimum(room) - floor)[..., None, None]
    )
