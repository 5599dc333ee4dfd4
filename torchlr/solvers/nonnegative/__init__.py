"""Robust non-negative factorisation."""

from torchlr.solvers.nonnegative.mahnmf import MahNMF
from torchlr.solvers.nonnegative.ranmf import RANMF
from torchlr.solvers.nonnegative.xray import XRay
