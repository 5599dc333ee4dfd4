"""The `foreground` model: the detector with an unrolled solver and a refiner, on generated clips.

Most steps train the refiner on stored crops of its input, which is far cheaper for each
scene. The others run the whole detector on a new clip, and so reach the solver as well.
"""

import random
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchlr import ForegroundDetector, io, losses, metrics
from torchlr.data import CHALLENGES, Generated, synthetic_clip
from torchlr.training import Recipe
from torchlr.video import MaskRefiner, rule
from torchlr.video.refiner import features
from torchlr.video.watch import LIVE, OFFLINE, Watch

LAYERS = 4
SCENES, CROPS_PER_SCENE, SIDE = 2400, 12, 64
BATCH, WHOLE_EVERY = 32, 150
CHANCES = {"shadows": 0.6, "camouflage": 0.45, "compression": 0.45, "blur": 0.45, "crowd": 0.5}
CHANCES |= {"pan": 0.03, "zoom": 0.03, "jitter": 0.07, "snow": 0.06, "surf": 0.1, "noise": 0.12}


class Clip(NamedTuple):
    frames: Tensor
    mask: Tensor


class Crops(NamedTuple):
    features: Tensor
    mask: Tensor


def clip(photos: list[Tensor], seed: int) -> Clip:
    dice = random.Random(-seed)
    challenges = [name for name in CHALLENGES if dice.random() < CHANCES.get(name, 0.2)]
    frames, mask, _ = synthetic_clip(
        challenges, length=32, size=(96, 128), photos=photos, darkest_shadow=0.85, seed=seed
    )
    if dice.random() < 0.5:  # Haze, dull cameras and dim rooms.
        contrast = dice.uniform(0.4, 1)
        frames = contrast * frames + (1 - contrast) * dice.uniform(0, 0.8)
    return Clip(frames.mean(1, keepdim=True) if dice.random() < 0.2 else frames, mask)


@torch.no_grad()
def crops(photos: list[Tensor], seed: int) -> Crops:
    """The refiner's input in the untrained detector, half of it cut around objects."""
    (frames, mask), dice = clip(photos, seed), random.Random(seed)
    watch = Watch(ForegroundDetector().unroll(LAYERS), dice.choice([OFFLINE, LIVE]), frames[0])
    small = watch.reduce(frames.unbind())
    run = max(watch.observe(frames.unbind(), small), key=lambda run: len(run.poses))
    span = slice(run.start, run.start + len(run.poses))
    scene = watch.scene_for(run, frames[span].unbind(), small[span])
    evidence, _ = scene.evidence(small[span], run.poses)
    maps = scene.to_frames(features(evidence, rule.judge(evidence)), run.poses)
    stack = torch.cat([maps, mask[span, None]], 1)
    objects, pieces = mask[span].nonzero(), []
    for number in range(CROPS_PER_SCENE):
        place = [dice.randrange(side) for side in mask[span].shape]
        if number % 2 and len(objects):
            place = objects[dice.randrange(len(objects))].tolist()
        top, left = (
            min(max(centre - dice.randrange(SIDE), 0), side - SIDE)
            for centre, side in zip(place[1:], mask.shape[1:], strict=True)
        )
        pieces.append(stack[place[0], :, top : top + SIDE, left : left + SIDE])
    cut = torch.stack(pieces)
    return Crops(cut[:, :-1].half(), cut[:, -1].bool())


def item(photos: list[Tensor], scenes: Generated, seed: int) -> Clip | Crops:
    if seed % WHOLE_EVERY == 0:
        return clip(photos, 10**6 + seed)
    dice, pieces = random.Random(seed), []
    for _ in range(BATCH):
        scene, index = scenes[dice.randrange(SCENES)], dice.randrange(CROPS_PER_SCENE)
        maps, mask = scene.features[index].float(), scene.mask[index]
        maps[2:4] *= torch.tensor(dice.choices((-1, 1), k=2)).view(2, 1, 1)  # Other hues.
        pieces.append((maps.flip(-1), mask.flip(-1)) if dice.random() < 0.5 else (maps, mask))
    return Crops(*map(torch.stack, zip(*pieces, strict=True)))


def loss(net: Any, batch: Clip | Crops) -> Tensor:
    if isinstance(batch, Clip):
        return 0.3 * losses.mask_loss(net(batch.frames).probability, batch.mask)
    with torch.autocast(batch.mask.device.type, torch.bfloat16):
        probability = net.refiner(batch.features).sigmoid()
    # In small groups, so that a large object does not drown the small ones.
    groups = zip(probability.split(2), batch.mask.split(2), strict=True)
    return torch.stack([losses.mask_loss(*group) for group in groups]).mean()


def scores(net: Any, scene: Clip) -> dict[str, float]:
    return {"F-measure": metrics.f_measure(net(scene.frames).mask, scene.mask)}


def recipe(data: Path | None = None) -> Recipe:
    """`data` is a folder of photographs, a tenth of which is kept for validation."""
    photos = [io.read_image(path, 320) for path in io.list_pictures(data)] if data else []
    unseen, seen = photos[: len(photos) // 10], photos[len(photos) // 10 :]
    scenes = Generated(partial(crops, seen), range(100, 100 + SCENES), cache=True)
    return Recipe(
        model=ForegroundDetector(refiner=MaskRefiner(), bias=0.0).unroll(LAYERS),
        data=Generated(partial(item, seen, scenes), range(10**6)),
        validation=Generated(partial(clip, unseen), range(1, 33), cache=True),
        loss=loss,
        metrics=scores,
        steps=16000,
        learning_rate=2e-3,
        gain_learning_rate=3e-3,
        validate_every=4000,
    )
