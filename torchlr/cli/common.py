"""What the commands share: their options, the choice of model, and checks made before any work."""

import argparse
import os
from collections.abc import Iterable
from pathlib import Path
from typing import TypeVar, cast

Model = TypeVar("Model")


def positive_integer(text: str) -> int:
    """An argparse type."""
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, not {text!r}")
    return int(text)


def add_model_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", help="a pretrained model's name, or a file from torchlr.save")


def load_model(
    name: str | None, default: type[Model], *others: type, option: str = "--model"
) -> Model:
    """The model that the option names, which must be of one of the classes; else ``default()``."""
    import torchlr

    if name is None:
        return default()
    if name in torchlr.list_pretrained():
        model = torchlr.load_pretrained(name)
    elif Path(name).is_file():
        model = torchlr.load(name)
    else:
        known = ", ".join(torchlr.list_pretrained())
        raise ValueError(f"{option} {name} is neither a file nor a pretrained model ({known})")
    if not isinstance(model, (default, *others)):
        raise ValueError(f"{option} {name} holds {type(model).__name__}, not a {default.__name__}")
    return cast(Model, model)


def check_outputs(outputs: Iterable[Path], inputs: Iterable[Path]) -> None:
    """Refuse outputs, files or folders, that would replace an input or cannot be written."""
    sources = [path.resolve() for path in inputs]
    for output in outputs:
        target = output.resolve()
        for source in sources:
            if source.is_relative_to(target) or (target.is_file() and target.samefile(source)):
                raise ValueError(f"{output} would overwrite an input; choose another folder for -o")
        folder = next(parent for parent in target.parents if parent.exists())
        if not folder.is_dir() or not os.access(folder, os.W_OK):
            raise ValueError(f"cannot write {output}: {folder} is not a writable folder")
