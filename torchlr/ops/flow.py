"""Dense flows ``(..., 2, h, w)``: displacements in pixels, x first."""

import torch
from torch import Tensor
from torch.nn.functional import grid_sample, interpolate

Size = tuple[int, int]
"""Height and width."""


def size_of(image: Tensor) -> Size:
    """The height and width of ``(..., h, w)``."""
    return image.shape[-2], image.shape[-1]


def pixel_grid(size: Size, like: Tensor) -> Tensor:
    """The x and y of every pixel, ``(2, h, w)``, with the type and device of ``like``."""
    rows, columns = (torch.arange(n, dtype=like.dtype, device=like.device) for n in size)
    return torch.stack(torch.meshgrid(columns, rows, indexing="xy"))


def extent(size: Size, like: Tensor) -> Tensor:
    """Width and height as ``(2, 1, 1)``, to scale a flow by."""
    return torch.linspace(size[1], size[0], 2, dtype=like.dtype, device=like.device).view(2, 1, 1)


def unit_grid(size: Size, like: Tensor) -> Tensor:
    """``pixel_grid`` in coordinates that run from -1 to 1 across the frame."""
    return (pixel_grid(size, like) + 0.5) * (2 / extent(size, like)) - 1


def read(image: Tensor, points: Tensor, mode: str = "bilinear") -> Tensor:
    """``image`` ``(..., c, h, w)`` at ``points`` ``(..., 2, H, W)``, given as in ``unit_grid``.

    Leading axes broadcast. Beyond the frame the border repeats.
    """
    batch = image.shape[:-3]
    if batch != points.shape[:-3]:
        batch = torch.broadcast_shapes(batch, points.shape[:-3])
    sampled = grid_sample(
        image.expand(*batch, -1, -1, -1).reshape(-1, *image.shape[-3:]),
        points.expand(*batch, -1, -1, -1).reshape(-1, *points.shape[-3:]).permute(0, 2, 3, 1),
        mode,
        padding_mode="border",
        align_corners=False,
    )
    return sampled.view(*batch, *sampled.shape[1:])


def sample(image: Tensor, flow: Tensor, mode: str = "bilinear") -> Tensor:
    """``image`` ``(..., c, h, w)`` read at each pixel plus its ``flow``; leading axes broadcast.

    The result has the size of the flow, whose frame spans the image's. Beyond the frame the border
    repeats. Where a flow of the image's size is zero, the result equals the image.

    >>> half_right = torch.tensor([0.5, 0.0]).view(2, 1, 1).expand(2, 1, 4)
    >>> sample(torch.arange(4.0).view(1, 1, 4), half_right)
    tensor([[[0.5000, 1.5000, 2.5000, 3.0000]]])
    """
    size, flow = size_of(flow), flow.to(image.dtype)
    sampled = read(image, torch.addcmul(unit_grid(size, flow), flow, 2 / extent(size, flow)), mode)
    if size != size_of(image):
        return sampled
    # Normalised coordinates are rounded. Undo that where nothing moves, keeping the derivatives.
    still = (flow[..., :1, :, :] == 0) & (flow[..., 1:, :, :] == 0)
    return torch.addcmul(sampled, image.detach() - sampled.detach(), still.to(image.dtype))


def lands_inside(flow: Tensor) -> Tensor:
    """Whether each pixel plus its flow lies in the frame, ``(..., 1, h, w)``."""
    size = size_of(flow)
    target = pixel_grid(size, flow) + flow.detach()
    return ((target >= -0.5) & (target <= extent(size, flow) - 0.5)).all(-3, keepdim=True)


def resize_flow(flow: Tensor, size: Size) -> Tensor:
    """The same motion for frames resized to ``size``."""
    old_size = size_of(flow)
    if old_size == tuple(size):
        return flow
    scaled = (flow * (extent(size, flow) / extent(old_size, flow))).reshape(-1, 2, *old_size)
    resized = interpolate(scaled, size, mode="bilinear", align_corners=False)
    return resized.view(*flow.shape[:-2], *size)


def invert_flow(flow: Tensor, iterations: int = 8) -> Tensor:
    """The flow that undoes ``flow``, by fixed-point iteration.

    It converges where neighbouring pixels' flows differ by less than a pixel.
    """
    inverse = -flow
    for _ in range(iterations):
        inverse = -sample(flow, inverse)
    return inverse
