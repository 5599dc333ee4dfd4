"""Stable, quantised and block principal component pursuit."""

from torchlr.solvers.stable.asalm import ASALM
from torchlr.solvers.stable.bpcp import BPCP
from torchlr.solvers.stable.lag_spcp_qn import LagSPCPQN
from torchlr.solvers.stable.nsa import NSA
from torchlr.solvers.stable.pspg import PSPG
from torchlr.solvers.stable.qpcp import QPCP
