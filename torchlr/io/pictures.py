"""Picture files and folders of them."""

import io
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError
from torch import Tensor

from torchlr.core.images import as_image

PathLike = str | os.PathLike[str]

PICTURE_SUFFIXES = frozenset(
    {".avif", ".bmp", ".gif", ".heic", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg", ".pbm", ".pgm"}
    | {".png", ".pnm", ".ppm", ".tga", ".tif", ".tiff", ".webp"}
)


def list_pictures(folder: PathLike) -> list[Path]:
    """The pictures in a folder, with ``frame2`` before ``frame10``; hidden files are skipped."""
    pictures = [
        path
        for path in Path(folder).iterdir()
        if path.suffix.lower() in PICTURE_SUFFIXES and path.name[0] != "." and not path.is_dir()
    ]
    if not pictures:
        raise ValueError(f"{folder} holds no pictures")
    return sorted(pictures, key=_natural_order)


def _natural_order(path: Path) -> tuple[list[int | str], str]:
    pieces = re.split(r"(\d+)", path.stem.casefold())
    return [int(piece) if index % 2 else piece for index, piece in enumerate(pieces)], path.name


def fit_within(width: int, height: int, max_side: int | None) -> tuple[int, int]:
    """Width and height, reduced in proportion so that neither exceeds ``max_side``."""
    scale = min(1.0, max_side / max(width, height)) if max_side else 1.0
    return max(1, round(width * scale)), max(1, round(height * scale))


def read_image(path: PathLike, max_side: int | None = None) -> Tensor:
    """A picture as upright sRGB, ``(3, h, w)`` in [0, 1], reduced to fit ``max_side`` if given."""
    with open(path, "rb") as file:
        try:
            picture = _decode(file)
        except UnidentifiedImageError:
            raise ValueError(f"{path} is not a picture in a format that Pillow reads") from None
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            raise ValueError(f"cannot read {path}: {error}") from error
    size = fit_within(*picture.size, max_side)
    if size != picture.size:
        picture = picture.resize(size, Image.Resampling.BOX)
    pixels = torch.from_numpy(np.atleast_3d(np.array(picture))).permute(2, 0, 1)
    return as_image(pixels.expand(3, -1, -1), str(path))


def _decode(file: io.BufferedReader) -> Image.Image:
    """8-bit sRGB, or floats for deep grey, which Pillow's conversion to RGB would clip."""
    picture: Image.Image = Image.open(file)
    ImageOps.exif_transpose(picture, in_place=True)
    if picture.mode == "F":
        return picture
    if picture.mode.startswith("I"):
        return Image.fromarray(np.asarray(picture, np.float32) / 65535)
    profile = picture.info.get("icc_profile")
    if profile and picture.mode in ("RGB", "RGBA", "CMYK"):
        with suppress(ImageCms.PyCMSError):  # Viewers too ignore a profile that does not fit.
            srgb = ImageCms.createProfile("sRGB")
            picture = (
                ImageCms.profileToProfile(picture, io.BytesIO(profile), srgb, outputMode="RGB")
                or picture
            )
    return picture.convert("RGBA" if picture.mode == "P" else picture.mode).convert("RGB")


def to_bytes(image: Tensor) -> np.ndarray:
    """An image or mask, ``(c, h, w)`` or ``(h, w)``, as 8-bit ``(h, w, 3)`` or grey ``(h, w)``."""
    if image.dtype == torch.bool:
        image = image.to(torch.uint8) * 255
    elif image.dtype != torch.uint8:
        image = as_image(image.detach()).clamp(0, 1).mul_(255).round_().to(torch.uint8)
    if image.ndim != 2 and (image.ndim != 3 or len(image) not in (1, 3)):
        raise ValueError(f"a picture is (3, h, w), (1, h, w) or (h, w), not {tuple(image.shape)}")
    pixels = image if image.ndim == 2 else image.permute(1, 2, 0).squeeze(2)
    return pixels.cpu().contiguous().numpy()


def write_image(path: PathLike, image: Tensor, **options: Any) -> None:
    """Save ``(c, h, w)`` or ``(h, w)`` at 8 bits: floats clipped to [0, 1], uint8 or booleans.

    The suffix picks the format, and ``options`` go to Pillow. The file appears whole or not at all.
    """
    path = Path(path)
    options = {"compress_level": 1, "quality": 95} | options
    partial = path.with_name(f".partial-{path.name}")
    try:
        Image.fromarray(to_bytes(image)).save(partial, **options)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
