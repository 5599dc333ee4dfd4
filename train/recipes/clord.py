"""The `clord` model: CLORD with learned gains, edge weights and prior, on generated bursts."""

import math
from functools import partial
from pathlib import Path
from random import Random
from typing import Any

import torch
from torch import Tensor

import torchlr
from torchlr.data import Generated, reflection_scene
from torchlr.data.scenes import ReflectionScene
from torchlr.io import list_pictures, read_image
from torchlr.metrics import ncc
from torchlr.ops import FlowWarp, Warp
from torchlr.ops.flow import size_of
from torchlr.reflection import ConvEdgeWeights, ConvPrior
from torchlr.reflection.filters import resize
from torchlr.reflection.sampling import two_way
from torchlr.training import Recipe

LAYERS, PASSES = 8, (30, 7, 3, 1, 1)
TRAINING_PASSES = (9, 5, 3, 1, 1)  # fewer, to keep each update cheap
TRAINING_SHARE = 2 / 3  # the last third of the photographs is left for evaluation


def burst(paths: list[Path], seed: int) -> ReflectionScene:
    """A small scene that stands for the coarse levels of a large one, with imperfect warps."""
    random = Random(seed)
    width = random.choice([96, 96, 104, 112, 176])
    scene = reflection_scene(
        seed,
        (width * 2 // 3, width),
        random.choice([4, 5, 5, 5]),
        photos=[read_image(path) for path in random.sample(paths, 2)] if paths else None,
        strength=random.uniform(0.12, 0.4),
        motion=width * math.exp(random.uniform(math.log(0.025), math.log(0.09))),
        non_planarity=random.uniform(0, 0.4),
        depth_edges=random.random() < 0.4,
        hand_held=random.random() < 0.65,
        noise=0.002,
    )
    generator = torch.Generator().manual_seed(seed)

    def perturbed(warp: Warp, pixels: float) -> FlowWarp:
        flow = warp.flow((width * 2 // 3, width))
        error = pixels * torch.randn((len(flow), 2, 5, 7), generator=generator)
        error[len(flow) // 2] = 0
        return two_way(flow + resize(error, size_of(flow), "bicubic"))

    return scene._replace(
        background_warp=perturbed(scene.background_warp, random.uniform(0, 0.04)),
        reflection_warp=perturbed(scene.reflection_warp, random.uniform(0, 0.15)),
    )


def scores(net: Any, scene: ReflectionScene) -> dict[str, Tensor]:
    out = net(scene.views, warps=(scene.background_warp, scene.reflection_warp))
    return {name: ncc(getattr(out, name), getattr(scene, name)) for name in scene._fields[1:3]}


def recipe(data: Path | None = None) -> Recipe:
    """`data` is a folder of photographs; without it the layers are drawn."""
    paths = list_pictures(data) if data else []
    scenes = partial(burst, paths[: round(len(paths) * TRAINING_SHARE)])
    torch.manual_seed(0)
    model = torchlr.CLORD(edge_weights=ConvEdgeWeights(), prior=ConvPrior(), passes=PASSES)
    net = model.unroll(LAYERS)
    net.log_gains["stride"].requires_grad_(False)  # longer steps diverge on some bursts

    def loss(wrapped: Any, scene: ReflectionScene) -> Tensor:
        net.passes = TRAINING_PASSES
        errors = 1.002 - torch.stack(list(scores(wrapped, scene).values()))
        net.passes = PASSES
        return errors.log().mean()  # so that easy and hard scenes count alike

    return Recipe(
        model=net,
        data=Generated(scenes, range(1000, 99_000)),
        validation=Generated(scenes, range(10)),
        loss=loss,
        metrics=scores,
        steps=320,
        learning_rate=0.005,
        gain_learning_rate=0.03,
        validate_every=80,
    )
