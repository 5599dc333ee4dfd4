"""Batch operations on nested tuples of tensors, such as a solver's problem and state."""

from typing import Any, TypeVar

from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_map_only, tree_unflatten

Tree = TypeVar("Tree")


def tensors(tree: Any) -> list[Tensor]:
    """All tensors in `tree`, in order."""
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def with_tensors(tree: Tree, replacements: list[Tensor] | tuple[Tensor, ...]) -> Tree:
    """`tree` with its tensors replaced, in the order of `tensors`."""
    leaves, structure = tree_flatten(tree)
    supply = iter(replacements)
    return tree_unflatten([next(supply) if isinstance(x, Tensor) else x for x in leaves], structure)


def select(tree: Tree, items: Tensor) -> Tree:
    """The given batch items."""
    return tree_map_only(Tensor, lambda leaf: leaf[items], tree)


def place(whole: Tree, items: Tensor, part: Tree) -> Tree:
    """`whole` with `part` at the given batch items."""

    def put(old: Any, new: Any) -> Any:
        return old.index_copy(0, items, new) if isinstance(new, Tensor) else new

    return tree_map(put, whole, part)
