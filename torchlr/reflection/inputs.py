"""The arguments that both separation methods take, checked once."""

from typing import Any, NamedTuple

from torch import Tensor

from torchlr.core.images import as_images
from torchlr.ops.warp import Warp

MIN_SIDE = 8


class Burst(NamedTuple):
    """Float views ``(batch, n, c, h, w)``, a reference in ``range(n)``, warps ``(batch, n)``."""

    views: Tensor
    reference: int
    warps: tuple[Warp, Warp] | None
    batched: bool
    """Whether the caller gave a batch axis."""


def check_views(views: Any, reference: int | None, warps: tuple[Warp, Warp] | None) -> Burst:
    """Check a call's arguments and give them a batch axis. Warps ``(n,)`` serve every item."""
    views = as_images(views, "views", batched=True)
    batched = views.ndim == 5
    views = views if batched else views[None]
    batch, count, _, height, width = views.shape
    if count < 2:
        raise ValueError(f"separation needs at least 2 views, not {count}")
    if min(height, width) < MIN_SIDE:
        raise ValueError(f"views must be at least {MIN_SIDE} pixels a side, not {width}x{height}")
    reference = count // 2 if reference is None else reference
    if not -count <= reference < count:
        raise ValueError(f"reference must index one of the {count} views, not {reference}")
    if warps is not None:
        if isinstance(warps, Warp) or [isinstance(warp, Warp) for warp in warps] != [True, True]:
            raise TypeError(
                "warps must be (background_warp, reflection_warp), two torchlr.ops.Warp"
            )
        for warp in warps:
            if warp.shape not in ((count,), (batch, count)):
                raise ValueError(
                    f"a warp must have shape ({count},) or ({batch}, {count}) to match the views, "
                    f"not {tuple(warp.shape)}"
                )
        first, second = (
            warp if len(warp.shape) == 2 else warp[None][[0] * batch] for warp in warps
        )
        warps = first.to(views), second.to(views)
    return Burst(views, reference % count, warps, batched)
