"""Find the moving objects in a video or a folder of frames, and write their masks."""

import argparse
import re
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from torchlr.cli.common import add_model_argument, check_outputs, load_model, positive_integer

if TYPE_CHECKING:
    from torchlr.core import Solver
    from torchlr.io import Frames
    from torchlr.video import FrameDetection

MASKS, OVERLAY, BACKGROUND, BACKGROUND_VIDEO = OUTPUT_NAMES = (
    "masks",
    "overlay.mp4",
    "background.png",
    "background.mp4",
)
MASK_NAME = re.compile(r"\d{6,}\.png")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("input", type=Path, metavar="INPUT", help="a video, or a folder of frames")
    parser.add_argument(
        "-o", "--output", type=Path, required=True, metavar="DIR", help="where the results go"
    )
    parser.add_argument(
        "--live", action="store_true", help="read the input once, and look only 32 frames ahead"
    )
    parser.add_argument(
        "--solver", help="in place of the detector's own: a solver's name, or a trained one's file"
    )
    parser.add_argument(
        "--background-video", action="store_true", help="also write each frame's background"
    )
    parser.add_argument(
        "--max-side", type=positive_integer, metavar="PIXELS", help="reduce larger frames to this"
    )
    add_model_argument(parser)


def run(arguments: argparse.Namespace) -> None:
    from torchlr.io import Frames
    from torchlr.video import ForegroundDetector

    frames, folder = Frames(arguments.input, arguments.max_side), arguments.output
    if not frames.is_video and frames.count == 1:
        raise ValueError(f"{frames.paths[0]} is one picture; give a video or a folder of frames")
    _check_folder(folder, frames)
    detector = load_model(arguments.model, ForegroundDetector)
    if arguments.solver:
        detector.solver = _load_solver(arguments.solver)
    results = (detector.stream if arguments.live else detector.scan)(frames)
    count = _write(results, frames, folder, arguments.background_video)
    print(f"Wrote {count} masks, {OVERLAY} and {BACKGROUND} in {folder}")


def _load_solver(name: str) -> "Solver":
    from torchlr import get_solver, list_pretrained
    from torchlr.core import Solver

    if name in list_pretrained() or name.endswith(".safetensors"):
        return load_model(name, Solver, option="--solver")
    return get_solver(name)


def _check_folder(folder: Path, frames: "Frames") -> None:
    """Refuse a folder in which anything but this command's own results would be lost."""
    outputs = [folder / name for name in OUTPUT_NAMES]
    check_outputs(outputs, frames.paths)
    if not frames.is_video and folder.resolve() == frames.paths[0].parent.resolve():
        raise ValueError(f"{folder} holds the input frames; choose another folder for -o")
    masks = sorted((folder / MASKS).glob("[!.]*"))
    if (folder / OVERLAY).exists() and (folder / MASKS).is_dir():
        foreign = [path for path in masks if not MASK_NAME.fullmatch(path.name)]
    else:
        foreign = masks + [path for path in outputs if path.is_file()]
    if foreign:
        raise ValueError(f"{foreign[0]} is not from an earlier run; choose another folder for -o")


def _clear(folder: Path) -> None:
    (folder / MASKS).mkdir(parents=True, exist_ok=True)
    stale = [path for path in (folder / MASKS).iterdir() if MASK_NAME.fullmatch(path.name)]
    for path in (*stale, folder / BACKGROUND, folder / BACKGROUND_VIDEO):
        path.unlink(missing_ok=True)


def _write(
    results: Iterable["FrameDetection"], frames: "Frames", folder: Path, backgrounds: bool
) -> int:
    """Write the results as they come, so that an interruption keeps them. Returns their count."""
    from tqdm import tqdm

    from torchlr.io import VideoWriter, write_image
    from torchlr.video import overlay

    with ExitStack() as files:
        bar = tqdm(results, total=frames.count, unit="frame", leave=False)
        progress = iter(files.enter_context(bar))
        result, count = next(progress, None), 0
        assert result is not None  # The reader refuses an input without frames.
        _clear(folder)  # Only now, when the input has proved readable.
        tinted = files.enter_context(VideoWriter(folder / OVERLAY, frames.rate))
        if backgrounds:
            empty = files.enter_context(VideoWriter(folder / BACKGROUND_VIDEO, frames.rate))
        write_image(folder / BACKGROUND, result.background)
        while result is not None:
            tinted.write(overlay(result.frame, result.mask))
            write_image(folder / MASKS / f"{count:06}.png", result.mask)
            if backgrounds:
                empty.write(result.background)
            result, count = next(progress, None), count + 1
    return count
