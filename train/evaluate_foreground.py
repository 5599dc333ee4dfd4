"""Compare solvers and detectors on labelled clips. Run the same command again to resume.

    python train/evaluate_foreground.py solvers DATA [NAME ...]
    python train/evaluate_foreground.py detectors DATA [NAME ...]

DATA holds clips in CDnet's layout. `solvers` is the survey's comparison: each registered solver
splits a reduced grey clip, and the mask is a threshold on |A - L|. `detectors` runs on whole clips.
A name is a solver, "offline", "stream", "MOG2", "KNN", a pretrained model or a saved file.
MOG2 and KNN need OpenCV, and are left out without it.
"""

import argparse
import ctypes
import importlib
import importlib.util
import json
import math
import re
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

import torchlr
from torchlr.cli.common import load_model, positive_integer
from torchlr.core import Solver
from torchlr.data import CDnetDataset, LabelledClip
from torchlr.metrics import confusion, split_labels

VERSION = 1
THRESHOLDS = (10, 15, 20, 30, 40, 55)
"""On |A - L|, in 255ths. Each solver is scored at the one that gives it the best mean."""
PEERS = ("MOG2", "KNN")
Method = Callable[[Tensor], Tensor]
"""From frames (t, c, h, w) to a bool mask (t, h, w), or to a residual to threshold."""


def majority(mask: Tensor, size: int) -> Tensor:
    """A median filter on masks (t, h, w)."""
    padded = F.pad(mask.to(torch.uint8), (size // 2,) * 4, mode="replicate")
    votes = padded.unfold(1, size, 1).sum(-1, dtype=torch.uint8).unfold(2, size, 1)
    return votes.sum(-1, dtype=torch.uint8) > size * size // 2


def residual(solver: Solver, frames: Tensor) -> Tensor:
    matrix = frames.flatten(1).T
    low_rank = solver(matrix, frame_shape=frames.shape[-2:]).low_rank
    return (matrix - low_rank).abs().T.reshape(frames[:, 0].shape)


def opencv(name: str, size: int, frames: Tensor) -> Tensor:
    """OpenCV's subtractor with its defaults, after one pass to warm it up."""
    subtractor = getattr(importlib.import_module("cv2"), "createBackgroundSubtractor" + name)()
    images = list((frames * 255).round().byte().permute(0, 2, 3, 1).contiguous().numpy())
    masks = [subtractor.apply(image) == 255 for image in images * 2][len(images) :]
    return majority(torch.from_numpy(np.stack(masks)), size)


def method(name: str, solvers: bool) -> Method:
    if name in PEERS:
        return partial(opencv, name, 3 if solvers else 5)
    if solvers and name in torchlr.list_solvers():
        return partial(residual, torchlr.get_solver(name))
    if name == "median":
        return lambda x: majority((x - torchlr.ops.median(x, 0)).abs().amax(1) > 30 / 255, 5)
    default = name in ("offline", "stream")
    others = [Solver] if solvers else []
    detector: Any = load_model(None if default else name, torchlr.ForegroundDetector, *others)
    if isinstance(detector, Solver):
        return partial(residual, detector)
    results = detector.stream if name == "stream" else detector.scan
    return lambda frames: torch.stack([result.mask for result in results(frames)])


def shorten(clip: LabelledClip, length: int) -> LabelledClip:
    """One grey frame from each of `length` stretches; a labelled one where there is any."""
    labelled = split_labels(clip.labels)[1].flatten(1).any(1).byte()
    stretches = torch.arange(len(labelled)).tensor_split(min(length, len(labelled)))
    chosen = torch.stack([stretch[labelled[stretch].argmax()] for stretch in stretches])
    return LabelledClip(clip.frames[chosen].mean(1, keepdim=True), clip.labels[chosen], clip.name)


def resident(field: str) -> float:
    """Megabytes, from Linux's account of this process."""
    status = Path("/proc/self/status").read_text()
    return int(re.findall(rf"{field}:\s+(\d+)", status)[0]) / 1024


@torch.no_grad()
def measure(find: Method, clip: LabelledClip) -> dict[str, Any]:
    """Both F-measures at each threshold, CPU seconds, and the growth of peak memory on Linux."""
    linux = sys.platform == "linux"
    if linux:
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # restarts the peak
    before, start = resident("VmRSS") if linux else math.nan, time.process_time()
    found = find(clip.frames)
    seconds = time.process_time() - start
    megabytes = resident("VmHWM") - before if linux else math.nan
    masks = (
        [found] if found.dtype == torch.bool else [majority(found > t / 255, 3) for t in THRESHOLDS]
    )
    counts = [confusion(mask, clip.labels) for mask in masks]
    return {
        "f": [count.f_measure for count in counts],
        "two_class": [count.two_class_f_measure for count in counts],
        "seconds": seconds,
        "megabytes": megabytes,
    }


def summarise(runs: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """One method's results on all clips, at its best threshold."""
    f, two_class = (np.array([run[key] for run in runs.values()]) for key in ("f", "two_class"))
    best = int(f.mean(0).argmax())
    return {
        "mean": f[:, best].mean(),
        "two_class": two_class[:, best].mean(),
        "clips": f[:, best],
        "seconds": statistics.mean(run["seconds"] for run in runs.values()),
        "megabytes": statistics.median(run["megabytes"] for run in runs.values()),
    }


def table(rows: dict[str, dict[str, Any]], clips: list[str]) -> str:
    def text(name: str) -> str:
        return re.sub(r"([\\`*|<\[])", r"\\\1", name)

    header = ["Method", "Mean F", "Two-class F", "CPU s", "MB", *map(text, clips)]
    lines = [header, ["---"] * len(header)]
    for name, row in rows.items():
        means = [f"{row[key]:.3f}" for key in ("mean", "two_class")]
        costs = [f"{row['seconds']:.2f}", f"{row['megabytes']:.0f}"]
        lines.append([text(name), *means, *costs, *(f"{f:.2f}" for f in row["clips"])])
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def plot(rows: dict[str, dict[str, Any]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 1 + 0.14 * len(rows)), layout="constrained")
    colours = ["C0" if name in torchlr.list_solvers() else "C1" for name in rows]
    labels = {"mean": "mean F-measure", "seconds": "CPU seconds per clip", "megabytes": "MB"}
    panels = figure.subplots(1, 3, sharey=True, width_ratios=(2, 1, 1))
    for panel, (key, label) in zip(panels, labels.items(), strict=True):
        values = [row[key] for row in rows.values()]
        panel.barh(range(len(rows)), values, color=colours, log=key == "seconds")
        panel.set(xlabel=label, ylim=(len(rows), -1))
    panels[0].set_yticks(range(len(rows)), list(rows), fontsize=7, parse_math=False)
    figure.savefig(path, dpi=100)


def evaluate(arguments: argparse.Namespace) -> None:
    solvers = arguments.comparison == "solvers"
    peers = PEERS if importlib.util.find_spec("cv2") else ()
    others = torchlr.list_solvers() if solvers else ["stream", "median"]
    names = arguments.names or ["offline", *others, *peers]
    methods = {name: method(name, solvers) for name in names}
    max_side = arguments.max_side or (80 if solvers else None)
    data, length = CDnetDataset(arguments.data, max_side=max_side), solvers and arguments.frames
    settings = {"version": VERSION, "data": str(data.root), "max_side": max_side, "frames": length}
    store = arguments.out / f"{arguments.comparison}.json"
    saved = json.loads(store.read_text()) if store.exists() else {"settings": settings, "runs": {}}
    if saved["settings"] != settings:
        raise ValueError(f"{store} comes from other data or settings; choose another folder for -o")
    store.parent.mkdir(parents=True, exist_ok=True)
    runs, clips = saved["runs"], []
    for index in tqdm(range(len(data)), unit="clip"):
        clip = shorten(data[index], length) if solvers else data[index]
        clips.append(clip.name)
        for name, find in methods.items():
            if clip.name not in runs.setdefault(name, {}):
                runs[name][clip.name] = measure(find, clip)
                store.with_suffix(".partial").write_text(json.dumps(saved))
                store.with_suffix(".partial").replace(store)
    rows = {name: summarise({clip: runs[name][clip] for clip in clips}) for name in names}
    rows = dict(sorted(rows.items(), key=lambda row: -row[1]["mean"]))
    store.with_suffix(".md").write_text(report := table(rows, clips))
    print(report)
    plot(rows, store.with_suffix(".png"))


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("comparison", choices=("solvers", "detectors"))
    parser.add_argument("data", type=Path)
    parser.add_argument("names", nargs="*", help="the methods to run (default: all)")
    parser.add_argument("-o", "--out", type=Path, default=Path("runs/foreground-evaluation"))
    parser.add_argument("--max-side", type=positive_integer, help="default: 80 for solvers")
    parser.add_argument("--frames", type=positive_integer, default=60, help="per clip, for solvers")
    try:
        evaluate(parser.parse_args(argv))
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("stopped; run the same command to resume")


if __name__ == "__main__":
    main()
