"""The default motion estimator."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchlr.core.component import Component
from torchlr.ops.flow import resize_flow, size_of
from torchlr.ops.modes import full_precision
from torchlr.ops.warp import Warp
from torchlr.reflection.filters import band_pass, energy, fit_area, resize
from torchlr.reflection.motion.fitting import find_parallax, fit_parallax, fit_plane, longest_to_one
from torchlr.reflection.motion.matching import (
    align,
    equalize,
    search_shifts,
    search_similarity,
    track,
)
from torchlr.reflection.motion.peeling import Peeler, log_level, peel_both, remainder
from torchlr.reflection.motion.sweep import Surface
from torchlr.reflection.motion.verdict import Verdict, judge
from torchlr.reflection.sampling import gather, to_grid, two_way

MIN_SIDE = 96
MIN_CORRELATION = 0.3
"""A view whose features correlate less with the reference's after alignment is left out."""


class Motion(NamedTuple):
    """What a motion estimator returns: two warps `(batch, n)` and flags as in `Separation`."""

    background: Warp
    reflection: Warp
    separated: Tensor
    aligned: Tensor


class ParallaxMotion(Component):
    """Both layers' motions, each as a plane plus parallax: one disparity map, one offset per view.

    It aligns the layer that covers more of the picture, takes it out of the views, and looks for
    the second layer in what is left, using all pairs of views at once. Its choices are discrete, so
    the warps carry no gradient.

    Args:
        pixels: The area of the reduced views on which it works.

    >>> from torchlr.data import reflection_scene
    >>> motion = ParallaxMotion()(reflection_scene(0, (96, 128)).views[None], reference=2)
    >>> motion.background.shape, motion.separated
    (torch.Size([1, 5]), tensor([True]))
    """

    pixels: int = 56_000

    def __post_init__(self) -> None:
        self.require_positive("pixels")

    @torch.no_grad()
    def forward(self, views: Tensor, reference: int) -> Motion:
        """The motions in `views`, `(batch, n, c, h, w)`, from the view `reference` to each."""
        height, width = fit_area(size_of(views), self.pixels)
        small = resize(views, (max(height, MIN_SIDE), max(width, MIN_SIDE))).float()
        with full_precision(views.device):
            items = [_estimate(item.roll(-reference, 0)) for item in small]
        first, second, separated, aligned = (torch.stack(part) for part in zip(*items, strict=True))
        background, reflection = (two_way(f.roll(reference, 1)).to(views) for f in (first, second))
        return Motion(background, reflection, separated, aligned.roll(reference, 1))


class _Trial(NamedTuple):
    cost: float
    first: Surface
    second: Surface
    barred: Tensor  # the penalty on each of the first layer's labels
    other: Tensor  # the second layer's edges in each view


def _estimate(views: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Both flows from view 0, whether they differ, and which views they cover."""
    rough, aligned = _align_roughly(views)
    flows = torch.zeros_like(rough).repeat(2, 1, 1, 1, 1)
    separated = aligned.new_zeros(())
    if aligned.sum() > 1:
        views, size = views[aligned], size_of(views)
        verdict = _two_layers(views, rough[aligned])
        if not verdict.separated:  # a blurred reflection has edges only at a coarser scale
            half = size[0] // 2, size[1] // 2
            verdict = _two_layers(resize(views, half), resize_flow(rough[aligned], half))
        flows[:, aligned], separated = resize_flow(verdict.flows, size), verdict.separated
    flows[:, 0] = 0
    return flows[0], flows[1], separated, aligned


def _two_layers(views: Tensor, rough: Tensor) -> Verdict:
    band = band_pass(views)
    features = equalize(band)
    plane = _first_layer(features, rough)
    scores = plane.sweep(features)
    strongest = _settle_first(plane, scores, views[0])  # it may stray onto the second layer
    return judge(views, band, strongest, *_find_layers(band, strongest, scores, views[0]))


def _align_roughly(views: Tensor) -> tuple[Tensor, Tensor]:
    """A homography per view, found at half size, and whether it aligns the view."""
    size = size_of(views)
    half = size[0] // 2, size[1] // 2
    features = equalize(band_pass(resize(views, half)))
    flow = search_similarity(features)
    for radius in (16, 8):
        tracks = track(features, flow, 16, radius)
        flow = fit_plane(tracks, half)
    tracks = track(features, flow, 16, 2)
    aligned = tracks.scores.quantile(0.8, dim=1) >= MIN_CORRELATION * tracks.scores[0].quantile(0.8)
    return resize_flow(flow, size), aligned


def _first_layer(features: Tensor, rough: Tensor) -> Surface:
    """The dominant plane, and the direction and range of the parallax around it."""
    tracks = track(features, rough, 16, 24)
    plane = fit_plane(tracks, size_of(rough))
    base, direction, disparities = fit_parallax(tracks, plane, find_parallax(tracks, plane))
    low, high = disparities.quantile(disparities.new_tensor([0.01, 0.99])).tolist()
    return Surface.flat(base, direction, min(low, 0) - 3, max(high, 0) + 3)


def _find_layers(
    band: Tensor, strongest: Surface, scores: Tensor, guide: Tensor
) -> tuple[Surface, Surface]:
    """Try each guess of the second layer, keep the pair that explains most, and polish it."""

    def explain(second: Surface, barred: Tensor) -> _Trial:
        first = _settle_first(strongest, scores - barred, guide)
        one, other = peel_both(band, first.peeler(), second.peeler())
        cost = log_level(band - one - other).mean() - 0.3 * second.confidence.quantile(0.98)
        # Views that keep their places can fit the traces of the first layer, and prove nothing.
        shifts = (second.base - first.base).mean((2, 3))
        cost -= 0.15 * (torch.pdist(shifts) > 2.5).float().mean()
        return _Trial(float(cost), first, second, barred, other)

    def attempt(guess: Surface) -> _Trial:
        apart = explain(guess, strongest.beyond(guess))
        if ((apart.first.disparity - strongest.disparity).abs() > 3).float().mean() < 0.02:
            return apart
        # The second layer may lie close to the first, or between its parts, if that explains more.
        between = explain(guess, strongest.claimed_by(guess)[:, None, None])
        return between if between.cost < apart.cost - 0.02 else apart

    trials = [attempt(guess) for guess in _guess_second(band, strongest)]
    _, first, second, barred, other = min(trials, key=lambda trial: trial.cost)

    features = equalize(band - other, 0.05 * energy(other))
    first = first.refit(features, 16)
    first = _settle_first(first, first.sweep(features) - barred, guide)
    features = _faint_features(band, first.peeler(), other)
    return first, _settle_second(second.refit(features, 24), features, first)


def _guess_second(band: Tensor, first: Surface) -> list[Surface]:
    """Candidates in what `first` leaves and, in case it strayed, in what its plane leaves."""
    direction = first.direction.mean((2, 3))
    leftovers = [_faint_features(band, Peeler(two_way(x))) for x in (first.flow(), first.base)]
    candidates = [
        (shifts, features)
        for features in leftovers
        for shifts in search_shifts(align(features, first.base), longest_to_one(direction))
    ]
    if (label := first.far_mode()) is not None:
        candidates.insert(0, (label * direction, leftovers[1]))
    tried: list[Tensor] = []
    guesses = []
    for shifts, features in candidates:
        reach = max(float(shifts.norm(dim=1).max()), 1.0)
        if any((shifts - known).norm(dim=1).max() < 1.5 + 0.2 * reach for known in tried):
            continue
        tried.append(shifts)
        shift = shifts[..., None, None].expand_as(first.base)
        base = shift + gather(first.base, to_grid(shift))
        guess = Surface.flat(base, (base - first.base) / reach, -0.7 * reach - 1, 0.6 * reach + 2)
        guesses.append(_settle_second(guess, features, first))
    return guesses


def _settle_first(surface: Surface, scores: Tensor, guide: Tensor) -> Surface:
    return surface.settle(scores, slope=0.15, jump=2.0, guide=guide)


def _settle_second(surface: Surface, features: Tensor, first: Surface) -> Surface:
    scores = surface.sweep(features) - 0.2 * surface.nearness(first)
    return surface.settle(scores, slope=0.1, jump=1.2).refit(features, 24)


def _faint_features(band: Tensor, peeler: Peeler, other: Tensor | float = 0.0) -> Tensor:
    """The views without the first layer, trusted less on its edges, where its traces remain."""
    layer = peeler(band - other)
    rest = remainder(band, layer)
    noise = energy(rest)[..., ::4, ::4].median()
    return equalize(rest, 0.05 * energy(layer, 1.5) + noise) * peeler.covered
