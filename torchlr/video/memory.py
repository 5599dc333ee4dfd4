"""A bounded, evenly spread sample of the frames seen so far."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from torchlr.video.frames import Frame, eight_bit

CAPACITY = 48


class Run(NamedTuple):
    """Consecutive frames of one shot.

    Attributes:
        start: The number of the first frame.
        shot: The number of the first frame since the last cut.
        poses: (t, 3, 3), as in `torchlr.video.camera`.
    """

    start: int
    shot: int
    poses: Tensor


class Key(NamedTuple):
    """A remembered frame: `small` to fit the model to, and `full` in 8 bits for its detail."""

    number: int
    shot: int
    pose: Tensor
    small: Tensor
    full: Tensor


def new_keys(run: Run, frames: Sequence[Frame], small: Tensor) -> list[Key]:
    """The frames of a run that are worth remembering: all at first, later one in eight."""
    keys = []
    for offset, frame in enumerate(frames):
        number = run.start + offset
        age = number - run.shot
        if age % (1 if age < 8 else 2 if age < 48 else 4 if age < 128 else 8) == 0:
            full = eight_bit(frame)
            keys.append(Key(number, run.shot, run.poses[offset], small[offset].clone(), full))
    return keys


def thin(keys: list[Key], count: int) -> list[Key]:
    """At most `count` keys, evenly spread in time. The first and last of each shot stay longest."""
    keys = list(keys)

    def hole(index: int) -> tuple[bool, int]:
        before, after = keys[index - 1], keys[index + 1]
        return before.shot != after.shot, after.number - before.number

    while len(keys) > count:
        del keys[min(range(1, len(keys) - 1), key=hole)]
    return keys
