"""How torch is running the code, which decides the shortcuts that are safe."""

import torch
from torch import Tensor
from torch.autograd import forward_ad


def eager() -> bool:
    """Whether Python may branch on tensor values: not under compile, export or `torch.func`."""
    return not (torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active())


def differentiating(tensor: Tensor) -> bool:
    """Whether a derivative may be taken through `tensor`, in reverse or forward mode."""
    if not eager():
        return True
    reverse = tensor.requires_grad and torch.is_grad_enabled()
    return reverse or forward_ad.unpack_dual(tensor).tangent is not None
