"""Steps that treat each row of a problem on its own."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from torchlr import ops
from torchlr.core import Problem


def by_rows(function: Callable, problem: Problem, *others: Any, sums: int = 0) -> Any:
    """`function(problem, *others)` through `ops.in_bands`; it may see only some of the rows."""

    def on_band(matrix: Tensor, mask: Tensor | None, *bands: Any) -> Any:
        whole = matrix is problem.matrix
        return function(problem if whole else problem._replace(matrix=matrix, mask=mask), *bands)

    return ops.in_bands(on_band, problem.matrix, problem.mask, *others, sums=sums)
