"""Score reflection separation by NCC, beside the untouched view.

    python train/evaluate_reflection.py scores DATA [--sets ...] [--methods ...]
    python train/evaluate_reflection.py experiments [-o docs/images]

DATA holds any of:

    reflection/NAME/views/, background.png, reflection.png   bursts with photographed layers
    multiview/SCENE/view_1.png to view_5.png                 Middlebury 2006, mixed in pairs
    photos/                                                  photographs for synthetic bursts

A method is "untouched", "default", "paper", a pretrained model's name or a saved file.
"""

import argparse
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchlr.cli.reflect import load_separator
from torchlr.data import reflection_scene
from torchlr.io import list_pictures, read_frames, read_image
from torchlr.metrics import ncc

MIXED_PAIRS = ("Aloe+Midd1", "Rocks1+Bowling2", "Cloth3+Baby1", "Baby1+Rocks1", "Midd1+Cloth3")
EXPERIMENT_SIZE = (192, 256)


class Case(NamedTuple):
    name: str
    views: Tensor
    background: Tensor
    reflection: Tensor
    reference: int = 2


class Score(NamedTuple):
    background: float
    reflection: float
    seconds: float


def captured(options: argparse.Namespace) -> Iterator[Case]:
    """Real bursts whose layers were photographed separately."""
    for truth in sorted(options.data.glob("reflection/*/background.png")):
        views = read_frames(truth.with_name("views"))
        layers = read_image(truth), read_image(truth.with_name("reflection.png"))
        yield Case(truth.parent.name, views, *layers, reference=len(views) // 2)


def shuffled(options: argparse.Namespace) -> Iterator[Case]:
    """The same bursts, transposed and with the views in another order."""
    for name, views, background, reflection, reference in captured(options):
        order = Random(options.seed).sample(range(len(views)), len(views))
        yield Case(name, views[order].mT, background.mT, reflection.mT, order.index(reference))


def mixtures(options: argparse.Namespace) -> Iterator[Case]:
    """Two real multi-view scenes added together, the second moving the opposite way."""
    for pair in MIXED_PAIRS:
        folders = [options.data / "multiview" / scene for scene in pair.split("+")]
        if not all(folder.is_dir() for folder in folders):
            continue
        behind, mirrored = (
            read_frames([folder / f"view_{view}.png" for view in range(1, 6)])[..., :368, :408]
            for folder in folders
        )
        behind, mirrored = 0.72 * behind, 0.28 * mirrored.flip(0)
        grain = 0.004 * torch.randn(behind.shape, generator=torch.Generator().manual_seed(0))
        views = (behind + mirrored + grain).clamp(0, 1).mul(255).round().div(255)
        yield Case(pair, views, behind[2], mirrored[2])


def synthetic(options: argparse.Namespace) -> Iterator[Case]:
    """Hand-held bursts of photographs: layers 0.7 and 0.3, 15 pixels apart, JPEG 92."""
    if not (options.data / "photos").is_dir():
        return
    paths = list_pictures(options.data / "photos")
    for seed in range(options.seed, options.seed + options.scenes):
        pair = Random(seed).sample(paths, 2)
        photos = [read_image(path) for path in pair]
        scene = reflection_scene(seed, (288, 432), photos=photos, motion=15, jpeg_quality=92)
        yield Case("+".join(path.stem for path in pair), *scene[:3])


SETS = {source.__name__: source for source in (captured, shuffled, mixtures, synthetic)}


def scorer(method: str) -> Callable[[Case], Score]:
    separate = (
        None if method == "untouched" else load_separator(None if method == "default" else method)
    )

    @torch.no_grad()
    def score(case: Case) -> Score:
        start = time.perf_counter()
        background = reflection = case.views[case.reference]
        if separate is not None:
            out = separate(case.views, reference=case.reference)
            background, reflection = out.background, out.reflection
        seconds = time.perf_counter() - start
        return Score(
            ncc(background.double(), case.background).item(),
            ncc(reflection.double(), case.reflection).item(),
            seconds,
        )

    return score


def mean(scores: Sequence[Score]) -> Score:
    return Score(*torch.tensor(scores).mean(0).tolist())


def print_row(name: str, cells: Sequence[Score | str]) -> None:
    texts = (c if isinstance(c, str) else "{:.3f} / {:.3f} {:6.1f} s".format(*c) for c in cells)
    print(f"{name:22}", *(f"{text:26}" for text in texts), flush=True)


def scores(options: argparse.Namespace) -> None:
    """Print background / reflection NCC and seconds for each burst in a data folder."""
    scorers, found = [scorer(method) for method in options.methods], False
    for name in options.sets:
        rows: list[list[Score]] = []
        for case in SETS[name](options):
            if not rows:
                print_row(name, options.methods)
            rows.append([score(case) for score in scorers])
            print_row(f"  {case.name}", rows[-1])
        if rows:
            found = True
            print_row("  mean", [mean(column) for column in zip(*rows, strict=True)])
    if not found:
        raise SystemExit(f"{options.data} holds none of the data; --help shows the layout")


class Experiment(NamedTuple):
    """One of the paper's sweeps: the values of one quantity, and the scene options for each."""

    label: str
    values: tuple[float, ...]
    scene: Callable[[float], dict[str, Any]]


EXPERIMENTS = {
    "scene-distance": Experiment(
        "depth of the reflection / depth of the background",
        (4 / 8, 5 / 8, 6 / 8, 7 / 8, 1),
        lambda ratio: {"distance_ratio": ratio, "non_planarity": 0},
    ),
    "non-planarity": Experiment(
        "gap between two background objects / depth of the nearer",
        (0, 1 / 8, 2 / 8, 3 / 8, 4 / 8),
        lambda gap: {"non_planarity": (gap, 0), "depth_edges": True},
    ),
}


def experiments(options: argparse.Namespace) -> None:
    """Repeat the paper's sections 3.3 and 3.4 on drawn scenes, and plot them."""
    scorers = [scorer(method) for method in options.methods]
    seeds = range(options.seed, options.seed + options.scenes)
    options.output.mkdir(parents=True, exist_ok=True)
    for name, experiment in EXPERIMENTS.items():
        print_row(name, options.methods)
        rows = []
        for value in experiment.values:
            scene_options = experiment.scene(value)
            scenes = (
                reflection_scene(s, EXPERIMENT_SIZE, motion=10, **scene_options) for s in seeds
            )
            cases = [Case(name, *scene[:3]) for scene in scenes]
            rows.append([mean([score(case) for case in cases]) for score in scorers])
            print_row(f"  {value:.3f}", rows[-1])
        plot(experiment, options.methods, torch.tensor(rows), options.output / f"{name}.png")


def plot(experiment: Experiment, methods: Sequence[str], table: Tensor, path: Path) -> None:
    """``table`` is (values, methods, the fields of a score)."""
    from matplotlib.figure import Figure

    figure = Figure((8, 3), dpi=90, layout="constrained")
    for layer, axes in enumerate(figure.subplots(1, 2)):
        axes.plot(experiment.values, table[..., layer], marker="o", label=methods)
        axes.set(ylabel=f"{Score._fields[layer]} NCC", xticks=experiment.values)
        axes.grid(alpha=0.3)
    figure.axes[0].legend()
    figure.supxlabel(experiment.label, fontsize="medium")
    figure.savefig(path)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(required=True)
    table, sweep = (commands.add_parser(f.__name__, help=f.__doc__) for f in (scores, experiments))
    for command in (table, sweep):
        command.add_argument("--methods", nargs="+", default=["untouched", "paper", "default"])
        command.add_argument("--scenes", type=int, help="synthetic scenes per figure")
        command.add_argument("--seed", type=int, default=0)
    table.add_argument("data", type=Path)
    table.add_argument("--sets", nargs="+", choices=SETS, default=list(SETS))
    table.set_defaults(run=scores, scenes=10)
    sweep.add_argument("-o", "--output", type=Path, default="docs/images")
    sweep.set_defaults(run=experiments, scenes=2)
    options = parser.parse_args(argv)
    options.run(options)


if __name__ == "__main__":
    main()
