"""Random draws that are a pure function of a seed.

They are the same on every device, repeat under checkpointing, can be traced, and leave the global
random state alone. Draw without the batch dimension and broadcast, so that a batch equals its
items solved alone.
"""

import functools
import math

import numpy as np
import torch
from torch import Tensor

_REMEMBERED = 2**12  # entries up to which seeding a generator costs more than drawing them


def seed_from(generator: torch.Generator | None) -> int:
    """One seed drawn from `generator`, or 0 without one."""
    if generator is None:
        return 0
    return int(torch.randint(2**62, (), generator=generator, device=generator.device))


def _values(law: str, shape: tuple[int, ...], key: tuple[int, ...]) -> np.ndarray:
    return getattr(np.random.default_rng(key), law)(shape)


_remembered = functools.lru_cache(maxsize=64)(_values)


def _generate(law: str, shape: list[int], key: list[int]) -> Tensor:
    if math.prod(shape) > _REMEMBERED:
        return torch.from_numpy(_values(law, tuple(shape), tuple(key)))
    return torch.from_numpy(_remembered(law, tuple(shape), tuple(key)).copy())


# The compiler cannot look into NumPy's generator, so to it the draw is one opaque operator.
_opaque = torch.library.custom_op("torchlr::generate", _generate, mutates_args=())
_opaque.register_fake(lambda law, shape, key: torch.empty(shape, dtype=torch.float64, device="cpu"))


def _draw(law: str, shape: tuple[int, ...], like: Tensor, key: tuple[int, ...]) -> Tensor:
    generate = _opaque if torch.compiler.is_dynamo_compiling() else _generate
    values = generate(law, list(shape), [len(key), *key]).to(like.dtype)
    return values.to(like.device, non_blocking=like.is_cuda)  # or each layer would wait for it


def normal(shape: tuple[int, ...], like: Tensor, *key: int) -> Tensor:
    """Standard normal values on `like`'s device and in its precision, the same for each `key`."""
    return _draw("standard_normal", shape, like, key)


def uniform(shape: tuple[int, ...], like: Tensor, *key: int) -> Tensor:
    """Values uniform on [0, 1], otherwise as `normal`."""
    return _draw("random", shape, like, key)
