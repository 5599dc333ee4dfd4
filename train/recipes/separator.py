"""CLORD's gains, on generated bursts or on a `BurstFolder`."""

from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

import torchlr
from torchlr import losses
from torchlr.data import BurstFolder, Generated, reflection_scene
from torchlr.training import Recipe, hold_out


def recipe(data: Path | None = None, layers: int = 4, loss: str | None = None) -> Recipe:
    scenes = Generated(partial(reflection_scene, size=(96, 128)), range(9999))
    training, validation = hold_out(BurstFolder(data) if data else scenes, most=4)
    loss = loss or ("self" if training[0].background is None else "last")

    def objective(net: Any, item: Any) -> Tensor:
        out = net(item.views, keep_iterates=loss == "all")
        if loss == "self":
            return losses.reconstruction_loss(out)
        if item.background is None:
            raise ValueError(f"not every burst in {data} has its true layers: use --loss self")
        error = partial(
            losses.separation_loss, background=item.background, reflection=item.reflection
        )
        return losses.over_layers(out, error) if loss == "all" else error(out)

    model = torchlr.CLORD().unroll(layers)
    return Recipe(model=model, data=training, validation=validation, loss=objective, steps=200)
