"""A quick refusal of jobs that cannot fit, instead of a slow death by swapping."""

import functools
import math
import os
from pathlib import Path

import torch

from torchlr import ops


def require_memory(needed: float, advice: str, device: torch.device | None = None) -> None:
    """Raise MemoryError if `needed` bytes exceed `memory_limit`; `advice` says what to lower.

    Accelerators refuse an allocation at once, so only the CPU's memory is checked.
    """
    if not ops.eager() or (device and device.type != "cpu"):
        return
    if needed > (limit := memory_limit()):
        raise MemoryError(
            f"this needs about {needed / 1e9:.1f} GB of memory and the limit here is "
            f"{limit / 1e9:.1f} GB: {advice}"
        )


@functools.cache
def memory_limit(root: Path = Path("/")) -> float:
    """The bytes that the machine has, or the lower limit of a container or a scheduler's job."""
    if not hasattr(os, "sysconf"):
        return math.inf  # Windows refuses an allocation that it cannot back.
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    groups, mount = root / "proc/self/cgroup", root / "sys/fs/cgroup"
    for line in groups.read_text().splitlines() if groups.exists() else ():
        _, controllers, name = line.split(":", 2)
        group = Path(name.lstrip("/"))
        # Versions 1 and 2 of control groups; the limit of any enclosing group holds too.
        file = "memory.limit_in_bytes" if controllers else "memory.max"
        for path in (mount / controllers / level / file for level in (group, *group.parents)):
            if os.access(path, os.R_OK) and (text := path.read_text().strip()).isdecimal():
                limits.append(int(text))
    return min(limits)
