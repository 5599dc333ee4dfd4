"""Everything that decides the result of a training run."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn
from torch.utils.data import Subset

from torchlr.core import Component


@dataclasses.dataclass(kw_only=True)
class Recipe:
    """A model, its data and its loss, and how to train it with Adam under a cosine schedule.

    Attributes:
        model: Any module. Its parameters that require gradients are trained in place.
        data: A dataset with a length. It is shuffled anew on each pass.
        loss: `loss(model, batch)` runs the model and returns one number.
        validation: A dataset to score on, item by item, without gradients.
        metrics: `metrics(model, item)` gives named validation scores; by default, the loss.
        steps: The number of updates.
        batch_size: Items stacked into one batch. With None, `loss` gets one item as it is.
        accumulate: Batches per update in each process; the way to mix items of different shapes.
        learning_rate: The peak rate.
        gain_learning_rate: Another rate for the solvers' `log_gains`.
        clip: The largest norm of a gradient.
        warm_up: The first steps, over which each unrolled solver grows from one layer to all.
        validate_every: Steps between validations. One also runs first, and one last.
        seed: For the order of the data, and torch's random state during training.
        notes: Whatever else identifies the run. A checkpoint resumes only under equal notes.
    """

    model: nn.Module
    data: Any
    loss: Callable[[Any, Any], Tensor]
    validation: Any = ()
    metrics: Callable[[Any, Any], Mapping[str, Tensor | float]] | None = None
    steps: int = 300
    batch_size: int | None = None
    accumulate: int = 1
    learning_rate: float = 0.03
    gain_learning_rate: float | None = None
    clip: float = 1.0
    warm_up: int = 0
    validate_every: int = 50
    seed: int = 0
    notes: str = ""

    def __post_init__(self) -> None:
        rates = ("learning_rate", "gain_learning_rate")
        for name in ("steps", "batch_size", "accumulate", "clip", "validate_every", *rates):
            value = getattr(self, name)
            if value is not None and not value > 0:
                raise ValueError(f"{name} must be positive, not {value}")
        if not 0 <= self.warm_up < self.steps:
            raise ValueError(f"warm_up must be from 0 to {self.steps - 1}, not {self.warm_up}")
        if len(self.data) == 0:
            raise ValueError("the training data is empty")
        if not any(parameter.requires_grad for parameter in self.model.parameters()):
            raise ValueError(
                f"this {type(self.model).__name__} has nothing to learn: train .unroll(k) of a"
                " solver that iterates"
            )

    def rate_factor(self, step: int) -> float:
        """The share of the peak learning rate at a 0-based step: 1 until the warm-up ends."""
        return (
            1 + math.cos(math.pi * max(step - self.warm_up, 0) / (self.steps - self.warm_up))
        ) / 2

    def settings(self) -> dict[str, Any]:
        """What must stay the same for a run to resume."""
        plain = {
            name: value
            for name, value in vars(self).items()
            if isinstance(value, int | float | str)
        }
        parts = [
            f"{type(part).__name__}({part.extra_repr()})"
            for part in self.model.modules()
            if isinstance(part, Component)
        ]
        return plain | {"model": ", ".join(parts), "items": len(self.data)}


def hold_out(data: Any, most: int = 16) -> tuple[Subset, Subset]:
    """A dataset split for training and validation, which gets the last fifth, up to `most` items.

    >>> [len(part) for part in hold_out(range(10))]
    [8, 2]
    """
    cut = max(len(data) - min(math.ceil(len(data) / 5), most), 1)
    return Subset(data, range(cut)), Subset(data, range(cut, len(data)))
