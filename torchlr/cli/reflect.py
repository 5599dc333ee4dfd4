"""Separate photos, or a short video, taken through glass into a background and a reflection."""

import argparse
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from torchlr.cli.common import add_model_argument, check_outputs, load_model, positive_integer

if TYPE_CHECKING:
    from torch import Tensor

    from torchlr.io import Frames
    from torchlr.reflection.result import Separation

OUTPUT_NAMES = ("background.png", "reflection.png", "comparison.png")
MAX_VIEWS = 12
PICKED_VIEWS = 5
BYTES_PER_PIXEL = 64
"""Peak memory per pixel of each view."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "inputs", type=Path, nargs="+", metavar="INPUT", help="photos, a folder of them, or a video"
    )
    parser.add_argument(
        "-o", "--output", type=Path, required=True, metavar="DIR", help="where the pictures go"
    )
    parser.add_argument(
        "--reference",
        type=int,
        metavar="INDEX",
        help="the photo or frame to clean, counted from 0 (the middle one)",
    )
    parser.add_argument(
        "--views",
        type=positive_integer,
        metavar="N",
        help=f"use N sharp, well-spread frames (all of up to {MAX_VIEWS}, else {PICKED_VIEWS})",
    )
    parser.add_argument(
        "--max-side", type=positive_integer, metavar="PIXELS", help="reduce larger pictures to this"
    )
    add_model_argument(parser)


def run(arguments: argparse.Namespace) -> None:
    import torch

    from torchlr.io import Frames

    frames = Frames(arguments.inputs, arguments.max_side)
    outputs = prepare_outputs(arguments.output, frames.paths)
    separate = load_separator(arguments.model)
    indices, reference = _choose_views(frames, arguments.views, arguments.reference)
    views = _read_views(frames, indices)
    names = [frames.name(index) for index in indices]
    print(
        f"Separating {len(views)} views of {views.shape[-1]}x{views.shape[-2]}; "
        f"the reference is {names[reference]}",
        flush=True,
    )
    with torch.no_grad():
        out = separate(views, reference=reference)
    check_result(out, names)
    write_result(outputs, views[reference], out)


def load_separator(name: str | None) -> Callable[..., "Separation"]:
    from torchlr.reflection import CLORD
    from torchlr.reflection.paper import PaperCLORD

    return PaperCLORD() if name == "paper" else load_model(name, CLORD, PaperCLORD)


def prepare_outputs(folder: Path, inputs: Sequence[Path]) -> list[Path]:
    """The paths to write, checked but not yet created."""
    outputs = [folder / name for name in OUTPUT_NAMES]
    check_outputs(outputs, inputs)
    *layers, comparison = outputs
    if not comparison.exists() and (foreign := [path for path in layers if path.exists()]):
        raise ValueError(f"{foreign[0]} is not from an earlier run; choose another folder for -o")
    return outputs


def _choose_views(
    frames: "Frames", count: int | None, reference: int | None
) -> tuple[list[int], int]:
    """The indices of the frames to use, and the reference's position among them."""
    from tqdm import tqdm

    from torchlr.io import Frames
    from torchlr.reflection.selection import PREVIEW_SIDE, select_views

    total = frames.count or 0
    if total <= 2 * MAX_VIEWS:  # A video's own count is only an estimate.
        total = frames.index()
    if total < 2 or count == 1:
        raise ValueError("separation needs at least 2 views, taken from different places")
    if reference is not None and not 0 <= reference < total:
        raise ValueError(f"--reference must be from 0 to {total - 1}, not {reference}")
    if total <= (count or MAX_VIEWS):
        return list(range(total)), total // 2 if reference is None else reference
    count = count or PICKED_VIEWS
    _require_room(next(iter(frames)), count)  # before the pass over a video, which can be long
    previews = Frames(frames.paths, PREVIEW_SIDE)
    with tqdm(previews, "Picking frames", total, leave=False, unit="frame", delay=2) as progress:
        indices, reference = select_views(progress, count, reference)
    print("Picked frames", ", ".join(map(str, indices)))
    return indices, indices.index(reference)


def _require_room(view: "Tensor", count: int) -> None:
    from torchlr.core.limits import require_memory

    require_memory(BYTES_PER_PIXEL * count * view[0].numel(), "lower --max-side or --views")


def _read_views(frames: "Frames", indices: list[int]) -> "Tensor":
    for position, view in enumerate(frames.select(indices)):
        if position == 0:
            _require_room(view, len(indices))
            views = view.new_empty(len(indices), *view.shape)
        views[position] = view
    return views


def check_result(out: "Separation", names: Sequence[str]) -> None:
    """Name the views that could not be aligned, and fail if the layers were not separated."""
    lost = [name for name, aligned in zip(names, out.aligned.tolist(), strict=True) if not aligned]
    unaligned = f"could not align {', '.join(lost)}"
    if len(names) - len(lost) < 2:
        raise ValueError(f"{unaligned}; the views must show one scene from nearby places")
    if not out.separated:
        raise ValueError(
            (f"{unaligned}, and " if lost else "")
            + "found no parallax between two layers; either there is no reflection, or the camera "
            "must move sideways between the views, not just turn"
        )
    if lost:
        print(f"torchlr: {unaligned}; used the other views", file=sys.stderr)


def write_result(outputs: Sequence[Path], photo: "Tensor", out: "Separation") -> None:
    from torchlr.io import write_image
    from torchlr.reflection.comparison import comparison_picture

    outputs[0].parent.mkdir(parents=True, exist_ok=True)
    comparison = comparison_picture(photo, out.background, out.reflection)
    pictures = zip(outputs, (out.background, out.reflection, comparison), strict=True)
    for path, image in reversed([*pictures]):  # The comparison marks the others as results.
        write_image(path, image)
    print(f"Wrote {', '.join(OUTPUT_NAMES)} in {outputs[0].parent}")
