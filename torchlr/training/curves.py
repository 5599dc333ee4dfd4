"""The logged curves of a run: one row of named numbers per step."""

import json
from pathlib import Path
from typing import TYPE_CHECKING

from torchlr.pretrained import PathLike, write_atomically

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FORMAT = 1
Row = dict[str, float]


def write_curves(folder: Path, rows: list[Row]) -> None:
    write_atomically(folder / "curves.json", json.dumps({"format": FORMAT, "rows": rows}).encode())


def read_curves(folder: PathLike) -> list[Row]:
    """The rows that `fit` logged in a run's folder."""
    path = Path(folder) / "curves.json"
    try:
        content = json.loads(path.read_bytes())
        if content["format"] <= FORMAT:
            return content["rows"]
    except (ValueError, LookupError, TypeError) as error:
        raise ValueError(f"{path} is damaged, or not a torchlr log") from error
    raise ValueError(f"{path} has format {content['format']}: upgrade torchlr")


def plot_curves(run: PathLike | list[Row]) -> "Figure":
    """A panel for the loss and each validation score, from a run's folder or `fit`'s result."""
    from matplotlib import pyplot

    rows = run if isinstance(run, list) else read_curves(run)
    scores = dict.fromkeys(name for row in rows for name in row if name.startswith("validation"))
    figure, panels = pyplot.subplots(
        1, 1 + len(scores), figsize=(3.6 * (1 + len(scores)), 2.8), squeeze=False, layout="tight"
    )
    for panel, name in zip(panels[0], ["loss", *scores], strict=True):
        logged = [row for row in rows if name in row]
        style = "-" if name == "loss" else ".-"
        panel.plot([row["step"] for row in logged], [row[name] for row in logged], style)
        panel.set_xlabel("step")
        panel.set_title(name, parse_math=False)
    return figure
