"""A low-rank model of a scene, fitted to key frames and applied to any frame.

All images here are reduced in size and in opponent colours.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from torchlr import ops
from torchlr.ops.flow import size_of
from torchlr.video.colour import deviation, energy
from torchlr.video.filters import blur, dilate, enlarge, erode, ranked, shrink
from torchlr.video.plate import Candidate, clean_plate, exposures

SOLVER_SIDE = 30
"""The solver sees key frames about this high: light varies slowly across a scene."""
FRAMES_PER_MODE = 4
"""With fewer key frames for each mode, the modes would fit objects and noise."""
SLIP = 0.015
"""The share of an edge's squared height that counts as noise, as no alignment is exact."""


class Noise(NamedTuple):
    """How far the empty scene strays from its model.

    Attributes:
        variance: (2, h, w), of each pixel's brightness and colour.
        crowding: (1, h, w), the share of the key frames in which an object hid the pixel.
        contrast: (), the scene's range of brightness, which sets the scale of any threshold.
    """

    variance: Tensor
    crowding: Tensor
    contrast: Tensor


class Lighting(NamedTuple):
    """All that sets the backgrounds of some frames apart.

    Attributes:
        mixture: (t, r), the weights of the modes.
        gain: (t, 1, h / 8, w / 8), the light that they leave unexplained.
    """

    mixture: Tensor
    gain: Tensor


class Background(NamedTuple):
    """The empty scene, as `mean` (c, h, w) plus a mixture of `modes` (r, c, h, w).

    The first modes change the gain, the black level and the white balance.

    Attributes:
        stiffness: (r,), the inverse of each mode's expected variance.
    """

    mean: Tensor
    modes: Tensor
    stiffness: Tensor
    noise: Noise

    def explain(self, images: Tensor, seen: Tensor | None) -> Lighting:
        """The lighting of images (t, c, h, w), from the pixels where `seen` is 1."""
        mixture = self._mixture(images, seen)
        grid = (..., slice(1), slice(None, None, 4), slice(None, None, 4))
        expected = _add_mixture(self.mean[grid], mixture, self.modes[grid])
        return Lighting(
            mixture, _local_light(images[grid], expected, None if seen is None else seen[grid])
        )

    def under(self, lighting: Lighting) -> Tensor:
        """The backgrounds (t, c, h, w) of frames with this lighting."""
        background = _add_mixture(self.mean, lighting.mixture, self.modes)
        return background.mul_(enlarge(lighting.gain, 8, size_of(background)))

    def _mixture(self, images: Tensor, seen: Tensor | None) -> Tensor:
        """Robust least squares on a grid of pixels, (t, r)."""
        gain = exposures(images, self.mean, seen).view(-1, 1) - 1
        step = max(1, min(size_of(images)) // 24)
        images, mean, modes, variance = (
            x[..., ::step, ::step].flatten(-2)
            for x in (images, self.mean, self.modes, self.noise.variance.detach())
        )
        trust = 1 / (variance[[0, 1, 1][: len(mean)]] + 1e-4)
        usable = trust if seen is None else trust * seen[..., ::step, ::step].flatten(-2)
        target, modes = images - mean, modes.flatten(1)
        pairs = (modes[:, None] * modes).flatten(0, 1)
        mixture = torch.nn.functional.pad(gain, (0, len(modes) - 1))
        for _ in range(3):
            error = target.flatten(1).addmm(mixture, modes, alpha=-1).view_as(target).detach()
            misfit = error.square_().mul_(trust).sum(1, keepdim=True)
            weights = (usable / (1 + misfit / (4 * ops.median(misfit, -1) + 4)).square()).flatten(1)
            normal = (weights @ pairs.T).unflatten(1, (len(modes), -1)) + self.stiffness.diag()
            mixture = torch.linalg.solve(normal, (weights * target.flatten(1)) @ modes.T)
        return mixture


def _add_mixture(base: Tensor, weights: Tensor, images: Tensor) -> Tensor:
    """`base` plus weighted sums (t, c, h, w) of images (r, c, h, w)."""
    return base.flatten().addmm(weights, images.flatten(1)).view(-1, *images.shape[1:])


def _local_light(images: Tensor, background: Tensor, seen: Tensor | None) -> Tensor:
    """A smooth gain for what the modes have not met yet, such as the shadow of a new cloud."""
    level = background.clamp_min(0) + 0.05
    change = (images + 0.05) / level - 1
    weights = (level / (1 + (change.detach() / 0.12).square())).square()
    weights = weights if seen is None else weights * seen
    sums = blur(shrink(torch.cat([weights * change, weights], 1), 2), 4)
    return 1 + sums[:, :1] / (sums[:, 1:] + 0.01)


def fit_background(
    keys: Tensor,
    seen: Tensor | None,
    decompose: Callable[[Tensor], Tensor],
    rank: int,
    rounds: int,
) -> tuple[Background, Tensor]:
    """The model of aligned key frames (k, c, h, w), and where they show no object (k, 1, h, w).

    Each round leaves out the objects found so far, so that those that linger stay out of the
    model. The solver then says how the scene varies in time, from small grey copies, and weighted
    least squares gives each pixel's part in that variation.

    Args:
        seen: (k, 1, h, w), 1 where each key frame shows the scene; None for everywhere.
        decompose: From grey images (k, h, w) to their low-rank part.
        rank: The most modes of variation besides those of the camera.
    """
    gain = exposures(keys, None, seen)
    even = keys / gain
    contrast = 0.1 + even[:, 0, ::4, ::4].detach().flatten(1).std(1, correction=0).mean() / 2
    plate = clean_plate(even, seen, 0.3 * contrast, rivals=3 * rounds)
    del even
    keys = keys if seen is None else (plate.picture * gain).lerp(keys, seen)
    fitted, squares = _compare(keys, gain.view(-1, 1), plate.picture[None])
    squares = squares.detach()
    variance = _first_variance(squares, seen, plate)
    # A change of exposure does not reach all pixels alike: the sky stays white under a cloud.
    slack = (4 * gain.log() * plate.picture[:1].detach()).square_()
    count = min(rank, len(keys) // FRAMES_PER_MODE)
    factor = max(1, min(size_of(keys)) // SOLVER_SIDE)
    start = shrink(plate.picture[0], factor) * gain[:, 0]
    for _ in range(rounds):
        empty = _empty(squares, variance.detach(), slack, contrast)
        del squares
        empty = empty if seen is None else empty * seen
        cleaned = shrink(fitted.lerp(keys[:, 0], empty[:, 0]), factor)
        courses = _courses(decompose(cleaned.relu()) - start, count)
        courses = torch.cat([gain.view(-1, 1), courses], 1)
        patterns = _regress(courses, keys.addcmul(gain, plate.picture, value=-1), empty)
        patterns[0] += plate.picture
        fitted, squares = _compare(keys, courses, patterns)
        freedom = len(keys) / max(len(keys) - count - 1, 1)
        # The earlier estimate counts as half a frame, for pixels that are never seen empty.
        variance = ((squares * empty).sum(0) + variance / 2) / (empty.sum(0) + 0.5)
        variance = freedom * blur(variance, 1)
        squares, slack = squares.detach(), torch.zeros_like(gain)

    mean = patterns[0]
    channels = ops.identity(len(mean), mean)[..., None, None]
    camera = torch.cat([mean[None], channels[:1].expand(1, *mean.shape), channels[1:] * mean[0]])
    stiffness = mean.new_tensor([10] + [1000] * len(mean) + [10] * count)
    if seen is not None:
        variance = variance + SLIP * energy((dilate(mean) - erode(mean))[None])[0]
    shown = len(keys) if seen is None else seen.sum(0)
    noise = Noise(variance, (shown - empty.sum(0)) / (shown + 1e-3), contrast)
    return Background(mean, torch.cat([camera, patterns[1:]]), stiffness, noise), empty


def _compare(keys: Tensor, courses: Tensor, patterns: Tensor) -> tuple[Tensor, Tensor]:
    """The brightness (k, h, w) of a fit to the keys, and the `energy` of their deviation from it.

    A few keys at a time, so that the fit never exists whole.
    """
    step, brightness, squares = max(1, 2**17 // keys[0, 0].numel()), [], []
    for some, weights in zip(keys.split(step), courses.split(step), strict=True):
        fitted = (weights @ patterns.flatten(1)).view_as(some)
        brightness.append(fitted[:, 0].clone())
        squares.append(energy(deviation(some, fitted)))
    return torch.cat(brightness), torch.cat(squares)


def _first_variance(squares: Tensor, seen: Tensor | None, plate: Candidate) -> Tensor:
    """The variance from a low quantile, which holds even where objects are the majority."""
    some = slice(None, None, max(1, len(squares) // 10))
    squares = squares[some] if seen is None else squares[some] + 0.003 * (1 - seen[some])
    low = blur(ranked(squares, len(squares) * 3 // 10).sqrt(), 2).square()
    gaussian_quantiles = low.new_tensor([0.15, 0.36]).view(2, 1, 1)
    calmest = 2 * enlarge(blur(plate.unrest, 2), 2, size_of(squares))
    return (low / gaussian_quantiles).minimum(calmest.square())


def _empty(squares: Tensor, variance: Tensor, slack: Tensor, contrast: Tensor) -> Tensor:
    """1 where no object is near, from a generous test at three standard deviations."""
    excess = squares[:, :1] / (slack + (9 * variance[0] + (0.22 * contrast) ** 2))
    excess.addcdiv_(
        squares[:, 1:], (9 * variance[1] + (0.08 * contrast) ** 2).add(slack, alpha=0.1)
    )
    return erode(blur(excess.add_(1).reciprocal_(), 2), 2).mul_(10).sub_(4.5).clamp_(0, 1)


def _courses(variation: Tensor, count: int) -> Tensor:
    """The leading time courses (k, count) of images (k, h, w), each of unit variance or none."""
    rows = variation.flatten(1)
    rows = rows - rows.mean(0)
    gram = ops.widen(rows @ rows.T) / rows.numel()
    values, vectors = torch.linalg.eigh(gram.detach())
    leading = slice(len(rows) - count, None)
    # One power step from the eigenvectors: their value, with a gradient that needs no gap.
    courses = gram @ vectors[:, leading] / (values[leading] + 1e-8)
    return ops.unwiden(courses, rows) * len(rows) ** 0.5


def _regress(courses: Tensor, images: Tensor, weights: Tensor) -> Tensor:
    """Each pixel's weighted ridge regression on the courses (k, r), as patterns (r, c, h, w)."""
    length, count = courses.shape
    ridge = courses.new_tensor([0.05] + [0.03 * length] * (count - 1)).diag()[..., None]
    pairs = (courses[:, :, None] * courses[:, None]).flatten(1)
    normal = (pairs.T @ weights.flatten(1)).view(count, count, -1) + ridge
    right = torch.stack([courses.T @ (weights * x).flatten(1) for x in images.split(1, 1)], 1)
    # Gaussian elimination on whole images; torch.linalg.solve would visit each pixel in turn.
    system, pivots = torch.cat([normal, right], 1), []
    for _ in range(count):
        pivots.append(system[0, 1:] / system[0, 0])
        system = system[1:, 1:].addcmul(system[1:, :1], pivots[-1], value=-1)
    patterns = right[:0]
    for solved, row in enumerate(reversed(pivots)):
        pattern = row[solved:] - (row[:solved, None] * patterns).sum(0)
        patterns = torch.cat([pattern[None], patterns])
    return patterns.view(count, *images.shape[1:])
