"""What a penalty is."""

from typing import ClassVar, NamedTuple

from torch import Tensor

from torchlr.core import Component, Problem
from torchlr.ops.prox import Threshold


class Context(NamedTuple):
    """What a solver tells a penalty.

    Attributes:
        level: The penalty's level or rank for each matrix, (batch, 1, 1), at the solver's scale.
        frame_shape: (h, w) or (c, h, w) of one column, if the caller said.
        layer: The iteration's 0-based number.
    """

    level: Tensor | None = None
    frame_shape: tuple[int, ...] | None = None
    layer: int = 0


ALONE = Context()


class Penalty(Component):
    """A function f of matrices (..., m, n). A subclass gives `value` and `prox`.

    Args:
        weight: The factor that the general model puts on f. Without one, it is 1 for the low-rank
            part, and `1 / sqrt(max(m, n) * share observed)` for the others.
    """

    convex: ClassVar[bool] = True
    takes_weights: ClassVar[bool] = False  # whether `prox` takes a threshold per entry
    gains: ClassVar[tuple[str, ...]] = ("weight",)  # which of "weight" and "level" can learn

    weight: float | None = None

    def __post_init__(self) -> None:
        self.require_positive("weight")

    def value(self, x: Tensor, context: Context = ALONE) -> Tensor:
        """f(x), without the weight, as (...)."""
        raise NotImplementedError

    def prox(self, x: Tensor, threshold: Threshold, context: Context = ALONE) -> Tensor:
        """The z that minimises `threshold * f(z) + |z - x|^2 / 2`."""
        raise NotImplementedError

    def level_for(self, problem: Problem) -> Tensor | None:
        """What the context's `level` should be for this problem."""
        return None

    def level_in(self, context: Context) -> Threshold:
        """The solver's level if there is one, and else the penalty's own."""
        return 1.0


class Levelled(Penalty):
    """A penalty that changes its behaviour at some size.

    Scaling x and the level alike scales f alike, so that no weight depends on the data's units.

    Args:
        level: That size, in the input's units. A solver derives it from the data by default.
    """

    level: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_positive("level")

    def default_level(self, problem: Problem) -> Tensor:
        """The level at unit scale: by default the root mean square of the matrix."""
        return problem.constant(1.0)

    def level_for(self, problem: Problem) -> Tensor:
        return self.default_level(problem) if self.level is None else self.level / problem.scale

    def level_in(self, context: Context) -> Threshold:
        return given(self, "level", context)


def given(penalty: Penalty, option: str, context: Context) -> Threshold:
    """The context's level, or else the penalty's own `option`."""
    level = getattr(penalty, option) if context.level is None else context.level
    if level is None:
        raise ValueError(f"{type(penalty).__name__} needs {option}= when used outside a solver")
    return level
