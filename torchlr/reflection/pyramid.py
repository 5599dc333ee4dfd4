"""A burst prepared for the coarse-to-fine solve: its reduced views and its warps."""

from torch import Tensor

from torchlr.ops.flow import Size, size_of
from torchlr.ops.warp import FlowWarp, Warp
from torchlr.reflection.filters import resize, squared_length
from torchlr.reflection.motion import Motion
from torchlr.reflection.sampling import gather, to_grid

COARSEST_PIXELS = 5_000
WHOLE_PIXELS = 200_000  # larger views are solved at half size or less
FINEST_PIXELS = 1_000_000


def area(images: Tensor) -> int:
    """The pixels in each image of `(..., h, w)`."""
    return images.shape[-2] * images.shape[-1]


def build_pyramid(views: Tensor, order: list[int], most: int) -> list[Tensor]:
    """Up to `most` sizes of `views[:, order]` at which to solve, coarsest first."""
    size = size_of(views)
    if area(views) > WHOLE_PIXELS:
        size = _halved(size)
    while size[0] * size[1] > FINEST_PIXELS:
        size = _halved(size)
    levels = [resize(views, size)[:, order]]
    while area(levels[0]) > COARSEST_PIXELS and len(levels) < most:
        levels.insert(0, resize(levels[0], _halved(size_of(levels[0]))))
    return levels


def _halved(size: Size) -> Size:
    return max(4, (size[0] + 1) // 2), max(4, (size[1] + 1) // 2)


def given_motion(warps: tuple[Warp, Warp], size: Size) -> Motion:
    """The caller's warps. They align every view, and separate unless they move as one."""
    background, reflection = (warp.dense(size) for warp in warps)
    between = (background.flow() - reflection.flow()).detach()
    separated = squared_length(between - between[:, :1]).amax((1, 2, 3, 4)) > 0.25
    return Motion(background, reflection, separated, separated.new_ones(background.shape))


def from_first_view(warp: Warp, size: Size) -> Warp:
    """The same motion, for the layer as view 0 sees it, so that view 0 stands still."""
    there, back = warp.flow(size), warp.inverse().flow(size)
    start = back[:, :1].expand_as(back)
    return FlowWarp(
        start + gather(there, to_grid(start)), back + gather(there[:, :1], to_grid(back))
    )
