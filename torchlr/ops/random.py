"""Random draws that are a pure function of a seed.

They are the same on every device, repeat under checkpointing, are constants to the compiler, and
leave the global random state alone. Draw without the batch dimension and broadcast, so that a
batch equals its items solved alone.
"""

import numpy as np
import torch
from torch import Tensor


def seed_from(generator: torch.Generator | None) -> int:
    """One seed drawn from `generator`, or 0 without one."""
    if generator is None:
        return 0
    return int(torch.randint(2**62, (), generator=generator, device=generator.device))


@torch.compiler.assume_constant_result
def _draw(law: str, shape: tuple[int, ...], key: tuple[int, ...]) -> Tensor:
    return torch.from_numpy(getattr(np.random.default_rng(key), law)(shape))


def normal(shape: tuple[int, ...], like: Tensor, *key: int) -> Tensor:
    """Standard normal values on `like`'s device and in its precision, the same for each `key`."""
    return _draw("standard_normal", tuple(map(int, shape)), (len(key), *key)).to(like)


def uniform(shape: tuple[int, ...], like: Tensor, *key: int) -> Tensor:
    """Values uniform on [0, 1], otherwise as `normal`."""
    return _draw("random", tuple(map(int, shape)), (len(key), *key)).to(like)
