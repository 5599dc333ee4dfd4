"""Robust matrix completion."""

from torchlr.solvers.completion.frmc import FRMC
from torchlr.solvers.completion.mamc import MAMC
from torchlr.solvers.completion.rbf import RBF
from torchlr.solvers.completion.rmc_mf import RMCMF
from torchlr.solvers.completion.rmc_sigma import RMCSigma
