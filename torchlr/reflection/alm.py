"""One linearised ALM step on both layers at once.

With the warps known, a rank-1 matrix is one image times a gain per view, so the unknowns are two
images. Writing K x for an image's x and y differences and its scaled values, the problem is

    min  sum_i huber(weight_i K (B + T_i R - F_i)) + |W_b D B| + |W_r D R|   with B, R >= 0.

Each term has a multiplier. Eliminating the split variables (E, N and C in the paper) turns each
soft threshold into a clamp of its multiplier, and one FFT solve then moves both layers.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import hardtanh, pad

from torchlr import ops
from torchlr.reflection.level import Level, frequencies
from torchlr.reflection.sampling import scatter

Triple = tuple[Tensor, Tensor, Tensor]

STIFFNESS = 0.8
"""Below the outlier threshold, the data term is a square with weight s / (1 - s)."""
FLOOR_PENALTY = 0.04
"""The ALM penalty on B, R >= 0; a larger one would slow the lowest frequencies."""
SUM_CURVATURE, DIFFERENCE_CURVATURE = 2.2, 2.0
"""Per view, how strongly the data can depend on B + R and on B - R."""
FAINT_EDGE, STRONG_EDGE = 0.005, 0.1


class Problem(NamedTuple):
    """A level, its `data_weights`, learned factors on W_b and W_r, and the expected layers."""

    level: Level
    weights: Triple
    factors: Tensor | None
    expected: Tensor | None


class State(NamedTuple):
    """The layers `(batch, 2, c, h, w)`, B first, and the multipliers of the data and the priors."""

    layers: Tensor
    data: Triple
    priors: Triple


class Settings(NamedTuple):
    """One step's hyperparameters; `CLORD` describes them."""

    outlier: Tensor | float
    smoothness: Tensor | float
    intensity: Tensor | float
    penalty: Tensor | float
    stride: Tensor | float


def start(level: Level, reflection: Tensor) -> State:
    """A state with this reflection, the background that it implies, and no multipliers yet."""
    layers = torch.stack([level.agreed_background(reflection), reflection], 1)
    data, priors = (_measure(torch.zeros_like(x), 1.0) for x in (level.views, layers))
    return State(layers, data, priors)


def data_weights(level: Level) -> Triple:
    """How far the x differences, the y differences and the values of each view count."""
    shown = level.weight
    across, down = (
        shown[..., 1:].minimum(shown[..., :-1]),
        shown[..., 1:, :].minimum(shown[..., :-1, :]),
    )
    return across, down, shown


def edge_strength(layers: Tensor) -> Tensor:
    """Each layer's gradient magnitude over all colours, `(batch, 2, 1, h, w)`; never zero."""
    across = layers.diff(dim=-1).square().mean(2, keepdim=True)
    down = layers.diff(dim=-2).square().mean(2, keepdim=True)
    return (pad(across, (0, 1)) + pad(down, (0, 0, 0, 1)) + FAINT_EDGE**2).sqrt()


def edge_costs(layers: Tensor) -> Tensor:
    """W_b and W_r, `(batch, 2, 1, h, w)`: a smooth form of equation 17 with one value per pixel.

    A gradient is cheap in the layer that has the stronger edge there, and dear in the other.
    """
    strength = edge_strength(layers)
    return 2 * strength.flip(1) / strength.sum(1, keepdim=True) / (1 + strength / STRONG_EDGE)


def advance(problem: Problem, state: State, settings: Settings) -> State:
    """Update the multipliers, then the layers."""
    level, weights, factors, expected = problem
    outlier, smoothness, intensity, penalty, _ = settings

    misfits = _measure(level.residual(state.layers) * STIFFNESS, intensity)
    across, down, values = (
        ops.clip(misfit.add_(multiplier, alpha=STIFFNESS), outlier * weight)
        for misfit, multiplier, weight in zip(misfits, state.data, weights, strict=True)
    )
    data = across, down, values

    cost = edge_costs(state.layers) * (smoothness / penalty)
    cost = cost if factors is None else cost * factors
    unexpected = state.layers if expected is None else state.layers - expected
    across, down = (unexpected.diff(dim=-1 - axis).add_(state.priors[axis]) for axis in (0, 1))
    values = state.layers * intensity + state.priors[2]
    priors = (
        ops.clip(across, cost[..., :-1]),
        ops.clip(down, cost[..., :-1, :]),
        hardtanh(values, -1.0, 0.0),  # with every multiplier bounded, a long stride cannot overflow
    )

    pull = _adjoint(*_extrapolate(state.data, data), intensity)
    across, down, values = _extrapolate(state.priors, priors)
    gradient = _adjoint(across * penalty, down * penalty, values, intensity * FLOOR_PENALTY)
    on_reflection = pull[:, 0] + scatter(pull[:, 1:], level.grid).sum(1)
    gradient = gradient + torch.stack([pull.sum(1), on_reflection], 1)
    return State(state.layers - _precondition(gradient, level, settings), data, priors)


def _extrapolate(old: Triple, new: Triple) -> Triple:
    """The augmented Lagrangian's gradient holds each new multiplier twice, less the old one."""
    return old[0].lerp(new[0], 2.0), old[1].lerp(new[1], 2.0), old[2].lerp(new[2], 2.0)


def _measure(images: Tensor, intensity: Tensor | float) -> Triple:
    return images.diff(dim=-1), images.diff(dim=-2), images * intensity


def _adjoint(across: Tensor, down: Tensor, values: Tensor, intensity: Tensor | float) -> Tensor:
    total = values * intensity
    total[..., 1:].add_(across)
    total[..., :-1].sub_(across)
    total[..., 1:, :].add_(down)
    total[..., :-1, :].sub_(down)
    return total


def _precondition(gradient: Tensor, level: Level, settings: Settings) -> Tensor:
    """Equation 15 for two layers: divide by a bound on the curvature at each frequency.

    Every view sees B + R. They see B - R only through parallax, so faintly at low frequencies,
    where this takes the long steps that alternating between the layers cannot.
    """
    count = level.views.shape[1]
    u, v = frequencies(gradient)
    edges, values = 4 - 2 * u.cos() - 2 * v.cos(), settings.intensity**2
    prior = settings.penalty * edges + FLOOR_PENALTY * values
    most = DIFFERENCE_CURVATURE * count
    seen = most * level.parallax / (most + level.parallax)
    first, second = gradient.unbind(1)
    total, difference = (
        torch.fft.irfft2(
            torch.fft.rfft2(part) * (settings.stride / 2 / (views * (edges + values) + prior)),
            part.shape[-2:],
        )
        for part, views in ((first + second, SUM_CURVATURE * count), (first - second, seen))
    )
    return torch.stack([total + difference, total - difference], 1)
