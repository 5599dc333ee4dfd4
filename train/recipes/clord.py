"""The `clord` model: CLORD with learned gains and a learned shading, on generated bursts.

A step through the whole solver and its warps costs a hundred times one through the shading network
alone. So most steps train that network on kept sketches of bursts that the untrained solver has
separated, and one in `WHOLE_EVERY` trains everything end to end.
"""

from functools import partial
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

import torchlr
from torchlr.data import Generated
from torchlr.data.bursts import burst
from torchlr.data.scenes import ReflectionScene
from torchlr.io import list_pictures
from torchlr.metrics import ncc
from torchlr.reflection import ShadingCorrection
from torchlr.reflection.filters import resize
from torchlr.reflection.level import Level
from torchlr.reflection.photometry import Exposure
from torchlr.reflection.shading import Sketch, sketch
from torchlr.reflection.waves import SAMPLES, cell_means, to_cells
from torchlr.training import Recipe

LAYERS, PASSES = 3, (33, 16, 6, 2, 1)
TRAINING_SHARE = 2 / 3  # the last third of the photographs is left for evaluation
BURSTS, BATCH, WHOLE_EVERY = 2000, 16, 80
UNSEEN_ERROR = 0.005  # about what cells hide of 1 - NCC


class Solved(NamedTuple):
    """Bursts after the untrained solver. Layers are `(batch, 2, c, CELLS, CELLS)`."""

    sketch: Sketch
    found: Tensor
    truth: Tensor


class Sketcher(nn.Module):
    """Takes the place of the shading correction, and keeps what that would read."""

    def forward(self, level: Level, layers: Tensor, exposure: Exposure) -> tuple[Tensor, Exposure]:
        self.kept = sketch(to_cells(level, layers), layers, exposure.offset)
        return layers, exposure


def separate(net: Any, scene: ReflectionScene) -> tuple[Tensor, Tensor]:
    """The layers that `net` finds under the scene's warps, and the true ones."""
    out = net(scene.views, warps=(scene.background_warp, scene.reflection_warp))
    return torch.stack([out.background, out.reflection]), torch.stack(scene[1:3])


@torch.no_grad()
def solved(paths: list[Path], seed: int) -> Solved:
    net: Any = torchlr.CLORD(shading=Sketcher(), passes=PASSES).unroll(LAYERS)
    found, truth = (cell_means(resize(x[None], SAMPLES)) for x in separate(net, burst(paths, seed)))
    return Solved(net.shading.kept, found, truth)


def item(paths: list[Path], kept: Generated, seed: int) -> ReflectionScene | Solved:
    if seed % WHOLE_EVERY == 0:
        return burst(paths, seed)
    random = Random(seed)
    picked = [kept[random.randrange(len(kept))] for _ in range(BATCH)]
    summary, found, truth = tree_map(lambda *parts: torch.cat(parts), *picked)
    axes = [axis for axis in (-1, -2) if random.random() < 0.5]
    maps, found, truth = (x.flip(axes) for x in (summary.maps, found, truth))
    summary = summary._replace(maps=maps)
    if random.random() < 0.5:
        return Solved(summary.transposed(), found.mT, truth.mT)
    return Solved(summary, found, truth)


def loss(net: Any, batch: ReflectionScene | Solved) -> Tensor:
    """Errors count in proportion, so that easy and hard bursts weigh alike."""
    if isinstance(batch, ReflectionScene):
        return 0.2 * (1 + UNSEEN_ERROR - ncc(*separate(net, batch))).log().mean()
    with torch.autocast(batch.found.device.type, torch.bfloat16):
        shading = net.shading.predict(batch.sketch)
    corrected = batch.found + torch.stack([-shading, shading], 1)
    after, before = (1 + UNSEEN_ERROR - ncc(x, batch.truth) for x in (corrected, batch.found))
    return (after / before).mean()


def metrics(net: Any, scene: ReflectionScene) -> dict[str, Tensor]:
    return dict(zip(("background", "reflection"), ncc(*separate(net, scene)), strict=True))


def recipe(data: Path | None = None) -> Recipe:
    """`data` is a folder of photographs; without it the layers are drawn."""
    photos = list_pictures(data) if data else []
    paths = photos[: round(len(photos) * TRAINING_SHARE)]
    kept = Generated(partial(solved, paths), range(1000, 1000 + BURSTS), cache=True)
    net = torchlr.CLORD(shading=ShadingCorrection(), passes=PASSES).unroll(LAYERS)
    net.log_gains["stride"].requires_grad_(False)  # longer steps diverge on some bursts
    return Recipe(
        model=net,
        data=Generated(partial(item, paths, kept), range(10**5, 10**6)),
        validation=Generated(partial(burst, paths), range(24), cache=True),
        loss=loss,
        metrics=metrics,
        steps=7000,
        learning_rate=0.0015,
        gain_learning_rate=0.001,
        validate_every=3500,
    )
