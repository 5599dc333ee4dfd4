"""Long chains of entrywise steps on a large matrix, run on a few rows at a time.

Eager torch makes a pass over memory for each step. Within a band, those passes stay in the CPU's
cache, and no temporary has the matrix's size.
"""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec

from torch import Tensor

from torchlr.ops.modes import differentiating, eager

P = ParamSpec("P")

_BAND_ENTRIES = 2**18
_FEWEST_BANDS = 4
_FEWEST_ROWS = 16


def in_bands(function: Callable, *arguments: Any, sums: int = 0) -> Any:
    """`function(*arguments)`, for a function that treats each row on its own.

    The first argument is (..., m, n). Every tensor argument with m rows is cut into bands. The
    result is a tensor or a tuple, with m rows each; but the last `sums` are sums over the rows.

    >>> import torch
    >>> in_bands(lambda x: (x + 1, x.sum(-2)), torch.ones(2, 1), sums=1)
    (tensor([[2.],
            [2.]]), tensor([2.]))
    """
    first = arguments[0]
    if not (eager() and first.numel() >= _FEWEST_BANDS * _BAND_ENTRIES and _can_cut(first)):
        return function(*arguments)
    rows = first.shape[-2]
    height = max(rows * _BAND_ENTRIES // first.numel(), _FEWEST_ROWS)
    cut = [isinstance(x, Tensor) and x.shape[-2:-1] == (rows,) for x in arguments]
    results: list[Tensor] = []
    for top in range(0, rows, height):
        band = (..., slice(top, top + height), slice(None))
        found = function(*(x[band] if long else x for x, long in zip(arguments, cut, strict=True)))
        parts = (found,) if isinstance(found, Tensor) else found
        tall = len(parts) - sums
        if not results:
            if any(map(differentiating, parts)):  # each band's gradient would have the full size
                return function(*arguments)
            results = [x.new_empty((*x.shape[:-2], rows, x.shape[-1])) for x in parts[:tall]]
            results += [x.new_zeros(x.shape) for x in parts[tall:]]
        for result, part in zip(results[:tall], parts, strict=False):
            result[band] = part
        for total, part in zip(results[tall:], parts[tall:], strict=True):
            total += part
    return results[0] if isinstance(found, Tensor) else tuple(results)


def _can_cut(matrix: Tensor) -> bool:
    return (
        matrix.is_cpu
        and matrix.dim() > 1
        and matrix.shape[-2] >= 2 * _FEWEST_ROWS
        and matrix.stride(-1) == 1
        and not differentiating(matrix)
    )


def entrywise(function: Callable[P, Tensor]) -> Callable[P, Tensor]:
    """Decorate a function of tensors that broadcast against the first, to run it `in_bands`."""

    @functools.wraps(function)
    def banded(*arguments: P.args, **named: P.kwargs) -> Tensor:
        return function(*arguments, **named) if named else in_bands(function, *arguments)

    return banded
