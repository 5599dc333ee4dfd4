"""Gradient checkpointing for a sequence of layers."""

import ctypes
import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten
from torch.utils.checkpoint import checkpoint

from torchlr import ops

_LARGE = 2**16  # entries
_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def in_halves(advance: Callable, state: Any, segment: list) -> tuple[Any, list]:
    """`advance(state, segment)`, which gives a state and a list, in checkpoints within checkpoints.

    One level of them would keep too many states to save much.
    """
    leaves, structure = tree_flatten(state)
    if len(segment) <= 2:
        _release_freed_memory(leaves)
        return advance(state, segment)

    # An outer checkpoint frees only the tensors that an inner one takes as plain arguments.
    def through(half: list, *leaves: Any) -> tuple[Any, list]:
        return in_halves(advance, tree_unflatten(leaves, structure), half)

    results: list = []
    for half in (segment[: len(segment) // 2], segment[len(segment) // 2 :]):
        state, more = checkpoint(through, half, *leaves, use_reentrant=False)
        leaves = tree_flatten(state)[0]
        results = results + more
    return state, results


def _release_freed_memory(leaves: list) -> None:
    """The graph's small nodes pin the freed arrays in glibc's heap, which would undo the saving."""
    large = (isinstance(x, Tensor) and x.is_cpu and x.numel() >= _LARGE for x in leaves)
    if ops.eager() and _trim is not None and any(large):
        _trim(0)
