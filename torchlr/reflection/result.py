"""What a reflection separation returns."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

from torch import Tensor

from torchlr.ops.warp import Warp
from torchlr.reflection.edge_weights import edge_weights

NOISE_LIMIT = 50 / 2000
"""The paper's lambda_1 / lambda_2: the part of a residual beyond this is a sparse error."""


@dataclass(frozen=True, eq=False, repr=False)
class Separation:
    """Two layers and their motions. ``...`` is the batch axis, if the views had one.

    ``sparse``, ``noise`` and the two edge weights are computed when first read. The views equal
    ``render() + sparse + noise``. Indexing selects batch items.

    Attributes:
        background: ``(..., c, h, w)``, as seen from the reference view.
        reflection: likewise; zero where ``separated`` is false.
        background_warp: T_b, of shape ``(..., n)``.
        reflection_warp: T_r.
        separated: ``(...)`` booleans; false where no parallax between two layers was found.
        aligned: ``(..., n)`` booleans; false for a view that could not be aligned.
        views: the input as floats, ``(..., n, c, h, w)``.
        gains: ``(..., n, c, 1, 1)``, each view's exposure, if the method estimates it.
        matched: ``(..., n, 2)`` booleans from the published algorithm, for T_b and T_r; false
            where the last update found too few matches and kept the previous warp.
        iterates: the result after each step, if ``keep_iterates`` asked for them.
    """

    background: Tensor
    reflection: Tensor
    background_warp: Warp
    reflection_warp: Warp
    separated: Tensor
    aligned: Tensor
    views: Tensor
    gains: Tensor | None = None
    matched: Tensor | None = None
    iterates: tuple["Separation", ...] = ()

    def render(self) -> Tensor:
        """The views as the two layers explain them, ``(..., n, c, h, w)``."""
        mixed = self.background_warp.to_views(self.background)
        mixed = mixed + self.reflection_warp.to_views(self.reflection)
        return mixed if self.gains is None else mixed * self.gains

    @cached_property
    def _residual(self) -> Tensor:
        return self.views - self.render()

    @cached_property
    def noise(self) -> Tensor:
        """N', the small part of what the layers leave unexplained, ``(..., n, c, h, w)``."""
        return self._residual.clamp(-NOISE_LIMIT, NOISE_LIMIT)

    @cached_property
    def sparse(self) -> Tensor:
        """E', the rest of it: occlusions, moving things, and what the reference does not show."""
        return self._residual - self.noise

    @cached_property
    def background_edge_weights(self) -> Tensor:
        """W_b of equation 17, ``(..., n, c, 2, h, w)``: 0 on its own edges, 5 on foreign ones."""
        return self._edge_weights(self.background_warp, self.reflection_warp, self.reflection)

    @cached_property
    def reflection_edge_weights(self) -> Tensor:
        """W_r, likewise."""
        return self._edge_weights(self.reflection_warp, self.background_warp, self.background)

    def _edge_weights(self, warp: Warp, other_warp: Warp, other_layer: Tensor) -> Tensor:
        views = self.views if self.gains is None else self.views / self.gains
        return edge_weights(warp.to_layer(views), warp.to_layer(other_warp.to_views(other_layer)))

    def __getitem__(self, index: Any) -> Self:
        if self.separated.ndim == 0:
            raise TypeError("only a batch can be indexed; read .background and .reflection")
        parts = {name: getattr(self, name) for name in self.__dataclass_fields__}
        iterates = tuple(iterate[index] for iterate in parts.pop("iterates"))
        chosen = {name: part[index] for name, part in parts.items() if part is not None}
        return replace(self, iterates=iterates, **chosen)

    def __repr__(self) -> str:
        return (
            f"Separation(layers of shape {tuple(self.background.shape)}, "
            f"separated={self.separated.tolist()}, aligned={self.aligned.tolist()})"
        )
