"""The state of a run, in one versioned file that is read without running code."""

import io
import pickle
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from torchlr.pretrained import write_atomically
from torchlr.training.curves import Row

FORMAT = 1


def write_checkpoint(
    path: Path, settings: dict[str, Any], model: nn.Module, optimizer: Optimizer, rows: list[Row]
) -> None:
    """Save the run as it stands after the last of `rows`."""
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()["state"]}
    content = io.BytesIO()
    torch.save({"format": FORMAT, "settings": settings, "rows": rows, **state}, content)
    write_atomically(path, content.getvalue())


def resume(
    path: Path, settings: dict[str, Any], model: nn.Module, optimizer: Optimizer
) -> list[Row]:
    """Restore the model and the optimiser, and return the rows logged so far."""
    try:
        saved = torch.load(io.BytesIO(path.read_bytes()), "cpu", weights_only=True)
        version = int(saved["format"])
    except (
        RuntimeError,
        EOFError,
        pickle.PickleError,
        LookupError,
        TypeError,
        ValueError,
    ) as error:
        raise ValueError(f"{path} is damaged, or not a torchlr checkpoint") from error
    if version > FORMAT:
        raise ValueError(
            f"{path} has format {version}, and this torchlr reads up to {FORMAT}: upgrade torchlr"
        )
    for name in sorted(saved["settings"].keys() | settings.keys()):
        old, new = saved["settings"].get(name), settings.get(name)
        if old != new:
            raise ValueError(
                f"{path.parent} holds another run, with {name} {old!r} instead of {new!r};"
                " choose a new folder"
            )
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(optimizer.state_dict() | {"state": saved["optimizer"]})
    return saved["rows"]
