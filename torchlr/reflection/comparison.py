"""A photo beside its two layers."""

import math

import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from torchlr.core.images import as_image
from torchlr.io.pictures import fit_within, to_bytes

MAX_BRIGHTENING = 4.0
GAP = 4


def comparison_picture(
    photo: Tensor, background: Tensor, reflection: Tensor, max_side: int = 800
) -> Tensor:
    """Three labelled panels ``(c, h, w)`` in a row, each reduced to ``max_side``.

    Each layer holds only part of the light, so it is brightened towards the photo's mean as far as
    its highlights allow, and its label gives the factor.

    >>> comparison_picture(*torch.rand(3, 3, 90, 120)).shape
    torch.Size([3, 90, 368])
    """
    width, height = fit_within(photo.shape[-1], photo.shape[-2], max_side)
    picture = Image.new("RGB", (3 * width + 2 * GAP, height), "white")
    draw, font = ImageDraw.Draw(picture), ImageFont.load_default(max(10, width // 26))
    panels = {"photo": photo, "background": background, "reflection": reflection}
    for index, (name, image) in enumerate(panels.items()):
        image = torch.nn.functional.adaptive_avg_pool2d(image.detach(), (height, width))
        gain = _brightening(image, photo.detach())
        left = index * (width + GAP)
        picture.paste(Image.fromarray(to_bytes((gain * image).clamp(0, 1))), (left, 0))
        label = f"{name} x{gain:.1f}" if gain >= 1.05 else name
        draw.text((left + 6, 4), label, "white", font, stroke_width=2, stroke_fill="black")
    return as_image(picture)


def _brightening(image: Tensor, photo: Tensor) -> float:
    highlights = image.flatten().kthvalue(math.ceil(0.99 * image.numel())).values
    gain = torch.minimum(
        photo.mean() / image.mean().clamp_min(1e-6), 1 / highlights.clamp_min(1e-6)
    )
    return float(gain.clamp(1, MAX_BRIGHTENING))
