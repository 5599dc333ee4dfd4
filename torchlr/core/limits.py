"""A quick refusal of jobs that cannot fit, instead of a slow death by swapping."""

import os

import torch

from torchlr import ops


def require_memory(needed: float, advice: str, device: torch.device | None = None) -> None:
    """Raise MemoryError if `needed` bytes exceed the machine's; `advice` says what to lower.

    Accelerators refuse an allocation at once, so only the CPU's memory is checked.
    """
    if not ops.eager() or (device and device.type != "cpu") or not hasattr(os, "sysconf"):
        return
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if needed > installed:
        raise MemoryError(
            f"this needs about {needed / 1e9:.1f} GB of memory and the machine has "
            f"{installed / 1e9:.1f} GB: {advice}"
        )
