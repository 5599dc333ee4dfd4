"""Pictures of results, each in one call. Needs the `plot` extra (matplotlib)."""

import torch
from matplotlib import pyplot as plt
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from torch import Tensor, nn

from torchlr.core import Decomposition, Iterative


def decomposition(
    out: Decomposition, frame_shape: tuple[int, ...] | None = None, frame: int = 0, item: int = 0
) -> Figure:
    """The input beside its three parts.

    Args:
        out: A solver's result.
        frame_shape: (h, w) or (c, h, w), to show the column `frame` as a picture.
        frame: The column to show.
        item: The matrix to show, if the result is a batch.
    """
    parts = torch.stack([out.low_rank + out.sparse + out.noise, *out[:3]]).detach().cpu()
    parts = parts.reshape(4, -1, *parts.shape[-2:])[:, item]
    if frame_shape is not None:
        parts = parts[..., frame].reshape(4, -1, *frame_shape[-2:]).mean(1)
    low, high = float(parts[:2].min()), float(parts[:2].max())
    figure, panels = plt.subplots(1, 4, figsize=(11, 2.8), layout="constrained")
    titles = "input", "low rank", "sparse", "noise"
    for index, (panel, part, title) in enumerate(zip(panels, parts, titles, strict=True)):
        reach = float(part.abs().max()) or 1.0
        colours = ("gray", low, high) if index < 2 else ("RdBu_r", -reach, reach)
        picture = panel.imshow(part, colours[0], vmin=colours[1], vmax=colours[2])
        panel.set(title=title, xticks=[], yticks=[], aspect="equal" if frame_shape else "auto")
        figure.colorbar(picture, ax=panel, shrink=0.8)
    return figure


def convergence(out: Decomposition, truth: Tensor | None = None) -> Figure:
    """The residuals per iteration, and the low-rank part's error if its `truth` is given.

    `out` must come from a call with `keep_iterates=True`. A batch shows its worst item.
    """
    if not out.iterates:
        raise ValueError("the result has no iterates: call the solver with keep_iterates=True")
    curves = {
        "residual": [step.residual for step in out.iterates],
        "dual residual": [step.dual_residual for step in out.iterates],
    }
    if truth is not None:
        size = torch.linalg.matrix_norm
        curves["error"] = [size(step.low_rank - truth) / size(truth) for step in out.iterates]
    figure, panel = plt.subplots(figsize=(5, 3), layout="constrained")
    for label, values in curves.items():
        worst = [float(value.detach().max()) for value in values]
        panel.semilogy(range(1, len(worst) + 1), worst, ".-", label=label)
    panel.set_xlabel("iteration")
    panel.xaxis.set_major_locator(MaxNLocator(integer=True))
    panel.legend()
    return figure


def schedule(net: nn.Module) -> Figure:
    """The learned gain on each hyperparameter, layer by layer, for every solver inside `net`."""
    solvers = [(path, m) for path, m in net.named_modules() if isinstance(m, Iterative)]
    gains = {f"{path} {name}": g for path, m in solvers for name, g in m.schedule().items()}
    if not gains:
        raise ValueError("the module has no learned schedule: pass the result of .unroll(k)")
    figure, panel = plt.subplots(figsize=(5, 3), layout="constrained")
    for label, values in gains.items():
        panel.semilogy(range(1, len(values) + 1), values.cpu(), ".-", label=label.strip())
    panel.axhline(1, color="gray", linewidth=0.5)
    panel.set(xlabel="layer", ylabel="gain on the default")
    panel.xaxis.set_major_locator(MaxNLocator(integer=True))
    panel.legend()
    return figure
