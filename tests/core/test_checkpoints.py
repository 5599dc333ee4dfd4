import platform
import subprocess
import sys

import pytest

STEP = """
import resource, sys, torch, torchlr
net = torchlr.get_solver("ialm").unroll(30, backward=sys.argv[1])
net(torch.rand(20, 10)).low_rank.sum().backward()
matrix = torchlr.data.planted_matrix(8000, 60).matrix
before = int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize() // 1024
net(matrix).low_rank.square().sum().backward()
print(int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) - before)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it measures glibc's heap")
def test_thirty_checkpointed_layers_need_a_third_of_the_resident_memory():
    unrolled, checkpointed = (
        int(subprocess.check_output([sys.executable, "-c", STEP, mode]))
        for mode in ("unrolled", "checkpoint")
    )
    assert checkpointed < unrolled / 3
