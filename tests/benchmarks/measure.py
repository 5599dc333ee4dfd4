"""Time, peak memory and the machine's limit for one piece of work. Linux only."""

import multiprocessing
import re
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch
from torch.utils.flop_counter import FlopCounterMode

from torchlr import ops


class Job(NamedTuple):
    """`work` is timed beside `peer`, or else beside its products and `traffic(result)` bytes."""

    work: object
    peer: object = None
    peer_name: str = "limit"
    traffic: object = None


def best_time(work, budget=1.0):
    """The shortest of up to five runs; at least two unless one is long."""
    times = []
    while len(times) < 5 and sum(times) < (budget if len(times) > 1 else 2 * budget):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)


def machine():
    """Floating-point operations per second in a large product, and bytes per second in a sum."""
    tall, square = torch.rand(1, 25344, 256), torch.rand(1, 256, 256)
    a, b, c = torch.rand(3, 2**24)
    product = best_time(lambda: ops.product(tall, square))
    return 2 * 256 * tall.numel() / product, 3 * a.nbytes / best_time(
        lambda: torch.add(a, b, out=c)
    )


def _megabytes(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def measure(make, rates):
    """Seconds, megabytes beyond the input, and the seconds of the peer or the limit."""
    job = make()
    Path("/proc/self/clear_refs").write_text("5")  # restarts this process's peak
    before = _megabytes("VmRSS")
    seconds = best_time(job.work)
    memory = _megabytes("VmHWM") - before
    reference = None
    if job.peer:
        reference = best_time(job.peer)
    elif job.traffic:
        with FlopCounterMode(display=False) as counter:
            result = job.work()
        reference = counter.get_total_flops() / rates[0] + job.traffic(result) / rates[1]
    return seconds, memory, job.peer_name, reference


def alone(function, *arguments):
    """Call in a fork, so that no case inherits another's heap."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *arguments).result()
