"""Datasets from the seeded generators, and batches of their items."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_map
from torch.utils.data import Dataset

Item = TypeVar("Item")


class Generated(Dataset[Item]):
    """One item per seed, made when it is read.

    Args:
        make: Called as `make(seed=seed)`.
        seeds: Give training and validation ranges that do not overlap.
        cache: Keep each item, for those that are slow to make and read many times.

    >>> from torchlr.data import planted_matrix
    >>> matrices = Generated(lambda seed: planted_matrix(30, 20, seed=seed), range(100))
    >>> len(matrices), matrices[7].matrix.shape
    (100, torch.Size([30, 20]))
    """

    def __init__(
        self, make: Callable[..., Item], seeds: Sequence[int], cache: bool = False
    ) -> None:
        self.make, self.seeds, self.cache = make, seeds, cache
        self._kept: dict[int, Item] = {}

    def __len__(self) -> int:
        return len(self.seeds)

    def __getitem__(self, index: int) -> Item:
        seed = self.seeds[index]
        item = self._kept[seed] if seed in self._kept else self.make(seed=seed)
        if self.cache:
            self._kept[seed] = item
        return item


def collate(items: Sequence[Item]) -> Item:
    """Stack items into a batch; a `collate_fn` for `DataLoader` that also takes None and warps.

    Any other value is kept once if all items agree on it, and otherwise becomes a list.

    >>> collate([(torch.ones(3), None), (torch.ones(3), None)])[0].shape
    torch.Size([2, 3])
    """

    def join(*values: Any) -> Any:
        if not any(isinstance(value, Tensor) for value in values):
            return values[0] if all(value == values[0] for value in values) else list(values)
        shapes = {getattr(value, "shape", None) for value in values}
        if len(shapes) > 1:
            raise ValueError(f"items of different shapes cannot share a batch: {shapes}")
        return torch.stack(values)

    return tree_map(join, *items)
