"""Gradients of a fixed point by the implicit function theorem, in the memory of one step."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from torchlr.core import trees
from torchlr.core.trees import Tree


def attach(step: Callable[[Tree], Tree], fixed_point: Tree, tolerance: float, terms: int) -> Tree:
    """`fixed_point`, with its gradient in everything else that `step` depends on.

    The backward pass iterates at most `terms` times.
    """
    values = trees.tensors(fixed_point)
    probes = [x.detach().requires_grad_(x.is_floating_point()) for x in values]
    stepped = trees.tensors(step(trees.with_tensors(fixed_point, probes)))
    live = [i for i, x in enumerate(stepped) if x.requires_grad and probes[i].requires_grad]
    inputs, outputs = [probes[i] for i in live], [stepped[i] for i in live]
    for i, value in zip(
        live, _Adjoint.apply(inputs, outputs, (tolerance, terms), *outputs), strict=True
    ):
        values[i] = value
    return trees.with_tensors(fixed_point, values)


class _Adjoint(torch.autograd.Function):
    """Returns the fixed point; turns a gradient g into u = g + J^T u, by the Neumann series."""

    @staticmethod
    def forward(ctx: Any, inputs: list, outputs: list, stopping: tuple, *_: Tensor) -> tuple:
        ctx.inputs, ctx.outputs, (ctx.tolerance, ctx.terms) = inputs, outputs, stopping
        return tuple(x.detach() for x in inputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple:
        total = term = gradients
        negligible = max(ctx.tolerance, 10 * torch.finfo(term[0].dtype).eps) * _size(term)
        for _ in range(ctx.terms):
            previous = term
            term = torch.autograd.grad(
                ctx.outputs, ctx.inputs, term, retain_graph=True, materialize_grads=True
            )
            total = tuple(a + b for a, b in zip(total, term, strict=True))
            # Where the fixed point is not unique, a part that no input feels never decays.
            change = tuple(a - b for a, b in zip(term, previous, strict=True))
            if (_size(change) <= 0.1 * negligible).all():
                break
        return None, None, None, *total


def _size(parts: tuple[Tensor, ...]) -> Tensor:
    return torch.stack([x.reshape(len(x), -1).norm(dim=1) for x in parts]).norm(dim=0)
