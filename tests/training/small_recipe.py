"""A quick recipe that uses every source of state: shuffling, random draws, Adam and warm-up."""

import os
import signal
from functools import partial

import torch

import torchlr
from torchlr.data import Generated, planted_matrix
from torchlr.training import Recipe


def recipe(layers=3):
    calls = []

    def loss(net, item):
        calls.append(None)
        if str(len(calls)) == os.environ.get("KILL_AT_CALL"):
            os.kill(os.getpid(), signal.SIGKILL)
        noisy = item.matrix + 0.01 * torch.randn_like(item.matrix)
        return torchlr.losses.log_error(net(noisy).low_rank, item.low_rank)

    make = partial(planted_matrix, 16, 12)
    return Recipe(
        model=torchlr.get_solver("ialm", growth=1.5).unroll(layers),
        data=Generated(make, range(7)),
        validation=Generated(make, range(7, 10)),
        loss=loss,
        steps=8,
        batch_size=2,
        accumulate=2,
        warm_up=4,
        validate_every=2,
    )
