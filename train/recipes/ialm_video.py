"""The `ialm-video` model: four layers of IALM with a convolutional prox, on generated clips."""

import random
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchlr import io, losses, metrics
from torchlr.data import CHALLENGES, Generated, synthetic_clip
from torchlr.solvers import IALM, ConvolutionalThreshold
from torchlr.training import Recipe

CUTS = (0.03, 0.05, 0.08, 0.12, 0.18)
CHANCES = {"stopping": 0.35, "bootstrap": 0.35, "water": 0.3, "pan": 0.03, "zoom": 0.05}


class Item(NamedTuple):
    matrix: Tensor
    background: Tensor
    labels: Tensor
    frame_shape: tuple[int, ...]


def clip(photos: list[Tensor], seed: int) -> Item:
    dice = random.Random(seed)
    challenges = [name for name in CHALLENGES if dice.random() < CHANCES.get(name, 0.2)]
    length, size = dice.choice([(24, (48, 64)), (40, (48, 64)), (40, (48, 64)), (80, (36, 48))])
    made = synthetic_clip(challenges, length=length, size=size, photos=photos, seed=seed)
    frames, background = made.frames, made.background
    if dice.random() < 0.85:
        frames, background = frames.mean(1, keepdim=True), background.mean(1, keepdim=True)
    parts = frames, background, made.mask[:, None].expand_as(frames)
    matrix, background, labels = (part.flatten(1).T.contiguous() for part in parts)
    return Item(matrix, background, labels, tuple(frames.shape[1:]))


def best_cut(part: Tensor, labels: Tensor) -> tuple[float, float]:
    """The best F-measure of a threshold on `|part|`, and that threshold."""
    size = part.detach().abs()
    return max((metrics.f_measure(size > cut, labels), cut) for cut in CUTS)


def detection_loss(part: Tensor, labels: Tensor, cut: float) -> Tensor:
    """One minus a soft F-measure of `|part| > cut`."""
    energy = (part / cut).square().square()
    found = energy / (1 + energy)
    return 1 - (2 * (found * labels).sum() + 1) / (found.sum() + labels.sum() + 1)


def loss(net: IALM, item: Item) -> Tensor:
    out = net(item.matrix, frame_shape=item.frame_shape)
    rest = item.matrix - out.low_rank
    objects = (item.matrix - item.background) * item.labels
    misfit = (out.low_rank - item.background).abs().mean() + (out.sparse - objects).abs().mean()
    return (
        2 * detection_loss(rest, item.labels, best_cut(rest, item.labels)[1])
        + detection_loss(out.sparse, item.labels, 0.025)
        + 0.3 * misfit / (objects.abs().mean() + 0.01)
    )


def scores(net: IALM, item: Item) -> dict[str, float | Tensor]:
    out = net(item.matrix, frame_shape=item.frame_shape)
    return {
        "F of A - L": best_cut(item.matrix - out.low_rank, item.labels)[0],
        "F of S": best_cut(out.sparse, item.labels)[0],
        "background error": losses.relative_error(out.low_rank, item.background),
    }


def recipe(data: Path | None = None) -> Recipe:
    """`data` is a folder of photographs, which give the scenes their texture."""
    photos = [io.read_image(path, 160) for path in io.list_pictures(data)] if data else []
    net = IALM(growth=1.0, sparse_prox=ConvolutionalThreshold(layers=4)).unroll(4)
    prox: Any = net.sparse_prox
    # Thresholds start in the picture's units, since lambda's default shifts with the clip's length.
    prox.detachment.requires_grad_(False).fill_(1)
    net.log_gains["sparse_weight"].requires_grad_(False)
    # Left free, the last penalty grows until L takes in all the noise and has full rank.
    net.log_gains["penalty"].requires_grad_(False).copy_(torch.tensor([22, 2.7, 1.8, 2]).log())
    with torch.no_grad():
        prox.centring[0] = 1
        for name, bias in prox.named_parameters():
            if name.endswith("4.bias"):
                bias.fill_(-2.5)
    return Recipe(
        model=net,
        data=Generated(partial(clip, photos[len(photos) // 10 :]), range(100, 10**6)),
        validation=Generated(partial(clip, photos[: len(photos) // 10]), range(32), cache=True),
        loss=loss,
        metrics=scores,
        steps=2500,
        accumulate=2,
        learning_rate=0.005,
        gain_learning_rate=0.03,
        validate_every=500,
    )
