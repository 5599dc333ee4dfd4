"""The training loop."""

import math
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_map_only
from tqdm import tqdm

from torchlr.core import Iterative
from torchlr.data.generated import collate
from torchlr.pretrained import PathLike, save
from torchlr.training.batches import batches, seed_torch
from torchlr.training.checkpoint import resume, write_checkpoint
from torchlr.training.curves import Row, write_curves
from torchlr.training.recipe import Recipe

_CHECKPOINT_SECONDS = 30
_PATIENCE = 10  # steps in a row without a finite gradient


def fit(
    recipe: Recipe,
    folder: PathLike | None = None,
    *,
    device: torch.device | str | None = None,
    workers: int = 0,
    progress: bool = True,
) -> list[Row]:
    """Train `recipe.model` in place, and return the curves: one row of named numbers per step.

    Once `torch.distributed` is initialised, the processes share the work. A step whose gradient is
    not finite changes nothing.

    Args:
        recipe: The model, data, loss and settings.
        folder: Receives `checkpoint.pt` and `curves.json` at each validation and every 30 seconds,
            and `model.safetensors` at the end. A run found there is resumed.
        device: Where to train; by default, where the model is.
        workers: Processes that load data ahead. They do not change the result.
        progress: Show a progress bar.

    >>> import torchlr
    >>> recipe = Recipe(
    ...     model=torchlr.get_solver("ialm").unroll(3),
    ...     data=[torchlr.data.planted_matrix(20, 20)],
    ...     loss=lambda net, item: torchlr.losses.log_error(net(item.matrix)[0], item.low_rank),
    ...     steps=5,
    ... )
    >>> rows = fit(recipe, progress=False)
    >>> rows[-1]["loss"] < rows[1]["loss"]
    True
    """
    trainer = _Trainer(recipe, device)
    model, leads = recipe.model, trainer.rank == 0
    settings = recipe.settings() | {"processes": trainer.processes}
    checkpoint = None if folder is None else Path(folder) / "checkpoint.pt"
    rows: list[Row] = []
    if checkpoint is not None and checkpoint.exists():
        rows = resume(checkpoint, settings, model, trainer.optimizer)
    elif checkpoint is not None and checkpoint.with_name("model.safetensors").exists():
        raise ValueError(f"{folder} already holds a trained model; choose a new folder")
    if trainer.processes > 1:
        distributed.barrier()  # all have looked for a checkpoint before one is written
    done, saved_at, scores = max(len(rows) - 1, 0), -math.inf, {}
    hidden = not (progress and leads)
    accelerators = [] if trainer.device.type == "cpu" else [trainer.device]
    with (
        torch.random.fork_rng(accelerators, device_type=trainer.device.type),
        tqdm(initial=done, total=recipe.steps, desc="training", disable=hidden) as bar,
    ):
        source = batches(recipe, done, trainer.rank, trainer.processes, workers)
        for step in range(len(rows), recipe.steps + 1):
            row: Row = {"step": step} | (trainer.update(step - 1, source) if step else {})
            due = step % recipe.validate_every == 0 or step == recipe.steps
            if due:
                scores = trainer.validate()
                row |= scores
            rows.append(row)
            _require_progress(rows)
            if checkpoint and leads and (due or time.monotonic() > saved_at + _CHECKPOINT_SECONDS):
                write_curves(checkpoint.parent, rows)
                write_checkpoint(checkpoint, settings, model, trainer.optimizer, rows)
                saved_at = time.monotonic()
            bar.set_postfix(({"loss": row["loss"]} if step else {}) | scores, refresh=False)
            bar.update(step > 0)
    model.eval()
    if checkpoint and leads:
        save(model, checkpoint.with_name("model.safetensors"))
    return rows


def _require_progress(rows: list[Row]) -> None:
    if not any(math.isfinite(row.get("gradient", 0)) for row in rows[-_PATIENCE:]):
        raise FloatingPointError(
            f"the gradient was not finite for {_PATIENCE} steps up to step {rows[-1]['step']};"
            " check the data and the loss, or lower the learning rate"
        )


class _Objective(nn.Module):
    """The loss as a module, so that a recipe sees its model and never the distributed wrapper."""

    def __init__(self, recipe: Recipe) -> None:
        super().__init__()
        self.model, self.loss = recipe.model, recipe.loss

    def forward(self, batch: list) -> Tensor:
        # Every parameter gets a gradient, even in layers that the warm-up has not reached.
        anchor = sum(p.sum() for p in self.model.parameters() if p.requires_grad)
        return self.loss(self.model, batch[0]) + 0 * anchor


class _Trainer:
    """One process's share of updating and validating."""

    def __init__(self, recipe: Recipe, device: torch.device | str | None) -> None:
        self.recipe, self.model = recipe, recipe.model.to(device)
        self.device = next(self.model.parameters()).device
        shared = distributed.is_available() and distributed.is_initialized()
        self.rank = distributed.get_rank() if shared else 0
        self.processes = distributed.get_world_size() if shared else 1
        self.objective: nn.Module = _Objective(recipe)
        if shared:
            self.objective = DistributedDataParallel(self.objective)
        named = [(name, p) for name, p in self.model.named_parameters() if p.requires_grad]
        self.rates = recipe.gain_learning_rate or recipe.learning_rate, recipe.learning_rate
        groups = ([p for n, p in named if ("log_gains." in n) == gains] for gains in (True, False))
        self.optimizer = torch.optim.Adam(
            [{"params": group} for group in groups], betas=(0.9, 0.99)
        )

    def update(self, step: int, source: Iterator[tuple[int, Any]]) -> Row:
        recipe, total = self.recipe, torch.zeros((), device=self.device)
        self.model.train().zero_grad()
        depth = min((step + 1) / recipe.warm_up, 1) if recipe.warm_up else 1
        for number, (position, batch) in enumerate(islice(source, recipe.accumulate), 1):
            seed_torch(recipe.seed, position, 0)
            defer = getattr(self.objective, "no_sync", nullcontext)
            with (
                _shortened(self.model, depth),
                defer() if number < recipe.accumulate else nullcontext(),
            ):
                loss = self.objective([self._moved(batch)]) / recipe.accumulate
                loss.backward()
            total += loss.detach()
        gradient = float(nn.utils.clip_grad_norm_(self.model.parameters(), recipe.clip))
        for group, rate in zip(self.optimizer.param_groups, self.rates, strict=True):
            group["lr"] = rate * recipe.rate_factor(step)
        if math.isfinite(gradient):
            self.optimizer.step()
        if self.processes > 1:
            distributed.all_reduce(total)
        return {"loss": float(total) / self.processes, "gradient": gradient}

    @torch.no_grad()
    def validate(self) -> Row:
        recipe, scores = self.recipe, defaultdict(list)
        measure = recipe.metrics or (lambda model, item: {"loss": recipe.loss(model, item)})
        self.model.eval()
        mine = []
        for index in range(self.rank, len(recipe.validation), self.processes):
            seed_torch(recipe.seed, index, 1)
            item = recipe.validation[index]
            item = self._moved(item if recipe.batch_size is None else collate([item]))
            mine += [(name, float(value)) for name, value in measure(self.model, item).items()]
        shares = [mine] * self.processes
        if self.processes > 1:
            distributed.all_gather_object(shares, mine)
        for share in shares:
            for name, value in share:
                scores[f"validation {name}"].append(value)
        return {name: sum(values) / len(values) for name, values in scores.items()}

    def _moved(self, batch: Any) -> Any:
        return tree_map_only(Tensor, lambda tensor: tensor.to(self.device), batch)


@contextmanager
def _shortened(model: nn.Module, share: float) -> Iterator[None]:
    """Run only the first `share` of the layers of each unrolled solver in `model`."""
    depths = {m: m.layers for m in model.modules() if isinstance(m, Iterative) and m.layers}
    try:
        for solver, layers in depths.items():
            solver.layers = math.ceil(share * layers)
        yield
    finally:
        for solver, layers in depths.items():
            solver.layers = layers
