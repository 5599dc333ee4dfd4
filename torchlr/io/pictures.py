"""Picture files and folders of them."""

import io
import os
import re
import struct
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError
from torch import Tensor

from torchlr.core.images import as_image
from torchlr.core.limits import require_memory

PathLike = str | os.PathLike[str]

HEIF_SUFFIXES = frozenset({".heic", ".heif", ".hif"})
PICTURE_SUFFIXES = HEIF_SUFFIXES | frozenset(
    {".apng", ".avif", ".bmp", ".gif", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg", ".mpo", ".pbm"}
    | {".pgm", ".png", ".pnm", ".ppm", ".tga", ".tif", ".tiff", ".webp"}
)
RAW_SUFFIXES = frozenset(
    {".arw", ".cr2", ".cr3", ".dng", ".nef", ".nrw", ".orf", ".pef", ".raf", ".rw2", ".srw"}
)
"""Pillow takes most of these for TIFF, and gives their thumbnail without a word."""
_DECODER_ERRORS = (OSError, ValueError, SyntaxError, EOFError, IndexError, TypeError, struct.error)
"""What Pillow raises for a damaged file; past the first page it no longer translates them."""


def list_pictures(folder: PathLike) -> list[Path]:
    """The pictures in a folder, with ``frame2`` before ``frame10``; hidden files are skipped."""
    files = [path for path in Path(folder).iterdir() if path.name[0] != "." and not path.is_dir()]
    pictures = [path for path in files if path.suffix.lower() in PICTURE_SUFFIXES]
    if not pictures:
        for path in files:
            _refuse_raw(path)
        raise ValueError(f"{folder} holds no pictures; for a video, give the file itself")
    return sorted(pictures, key=_natural_order)


def _refuse_raw(path: Path) -> None:
    if path.suffix.lower() in RAW_SUFFIXES:
        raise ValueError(f"{path} is a camera raw file: export it as JPEG, PNG or TIFF first")


def _natural_order(path: Path) -> tuple[list[int | str], str]:
    pieces = re.split(r"(\d+)", path.stem.casefold())
    return [int(piece) if index % 2 else piece for index, piece in enumerate(pieces)], path.name


def fit_within(width: int, height: int, max_side: int | None) -> tuple[int, int]:
    """Width and height, reduced in proportion so that neither exceeds ``max_side``."""
    if max_side is not None and max_side < 1:
        raise ValueError(f"max_side must be at least 1, not {max_side}")
    scale = min(1.0, max_side / max(width, height)) if max_side else 1.0
    return max(1, round(width * scale)), max(1, round(height * scale))


def read_image(path: PathLike, max_side: int | None = None) -> Tensor:
    """A picture as upright sRGB, ``(3, h, w)`` in [0, 1], reduced to fit ``max_side`` if given."""
    with open_picture(path) as picture:
        decoded = _decode(picture, path, max_side)
    return _as_tensor(decoded, path)


def probe_pages(path: Path) -> tuple[float | None, int]:
    """The frames per second of an animation, and its frames or the pages of a TIFF stack."""
    with open_picture(path) as picture:
        # The other pictures in a camera's JPEG or HEIC file are previews and depth maps.
        count = 1 if picture.format in ("MPO", "HEIF") else getattr(picture, "n_frames", 1)
        if picture.format == "WEBP" and count > 1:
            picture.load()  # which sets the duration
        milliseconds = picture.info.get("duration")
        return 1000 / milliseconds if milliseconds else None, count


def decode_pages(path: Path, max_side: int | None, wanted: Iterable[int]) -> Iterator[Tensor]:
    """The pages at the rising indices ``wanted``, each as from :func:`read_image`."""
    with open_picture(path) as picture:
        for index in wanted:
            picture.seek(index)
            yield _as_tensor(_decode(picture, path, max_side), path)


@contextmanager
def open_picture(path: PathLike) -> Iterator[Image.Image]:
    """The picture as it is stored. Within the block, a failure to decode it names the file."""
    _refuse_raw(Path(path))
    if Path(path).suffix.lower() in HEIF_SUFFIXES:
        try:
            import pillow_heif
        except ModuleNotFoundError:
            raise ValueError(f"to read {path}, run: pip install pillow-heif") from None
        pillow_heif.register_heif_opener()
    with open(path, "rb") as file:
        try:
            yield Image.open(file)
        except UnidentifiedImageError:
            hint = "; a video needs a usual suffix, such as .mp4"
            raise ValueError(
                f"{path} is not a picture in a format that Pillow reads"
                + hint * (Path(path).suffix.lower() not in PICTURE_SUFFIXES)
            ) from None
        except Image.DecompressionBombError:
            raise ValueError(
                f"{path} has more than {2 * (Image.MAX_IMAGE_PIXELS or 0) / 1e6:.0f} megapixels: "
                "reduce it, or in Python raise PIL.Image.MAX_IMAGE_PIXELS"
            ) from None
        except _DECODER_ERRORS as error:
            raise ValueError(f"cannot read {path}: {error}") from error


def _decode(picture: Image.Image, path: PathLike, max_side: int | None) -> Image.Image:
    """Upright 8-bit sRGB, or floats for deep grey, which a conversion to RGB would clip."""
    width, height = fit_within(*picture.size, max_side)
    require_memory(
        8 * picture.width * picture.height + 16 * width * height, f"reduce {path} (--max-side)"
    )
    picture.load()
    with suppress(SyntaxError, TypeError, struct.error):  # a malformed tag, met after the turn
        ImageOps.exif_transpose(picture, in_place=True)
    profile = picture.info.get("icc_profile")
    if picture.mode.startswith("I"):
        picture = Image.fromarray(np.asarray(picture, np.float32) / 65535)
    elif picture.mode not in ("RGB", "CMYK", "F"):
        picture = picture.convert("RGBA" if picture.mode == "P" else picture.mode).convert("RGB")
    if (size := fit_within(*picture.size, max_side)) != picture.size:
        picture = picture.resize(size, Image.Resampling.BOX)
    if profile and picture.mode != "F":
        with suppress(ImageCms.PyCMSError):  # Viewers too ignore a profile that does not fit.
            srgb = ImageCms.createProfile("sRGB")
            picture = (
                ImageCms.profileToProfile(picture, io.BytesIO(profile), srgb, outputMode="RGB")
                or picture
            )
    return picture.convert("RGB") if picture.mode == "CMYK" else picture


def _as_tensor(picture: Image.Image, path: PathLike) -> Tensor:
    pixels = torch.from_numpy(np.atleast_3d(np.array(picture))).permute(2, 0, 1)
    return as_image(pixels.expand(3, -1, -1), str(path))


def to_bytes(image: Tensor) -> np.ndarray:
    """An image or mask, ``(c, h, w)`` or ``(h, w)``, as 8-bit ``(h, w, 3)`` or grey ``(h, w)``."""
    if isinstance(image, Tensor) and image.dtype == torch.bool:
        image = image.to(torch.uint8) * 255
    elif not isinstance(image, Tensor) or image.dtype != torch.uint8:
        image = as_image(image).detach().clamp(0, 1).mul_(255).round_().to(torch.uint8)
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
