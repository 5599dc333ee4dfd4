"""Robust low-rank minimisation."""
from torchlr.solvers.minimization.decolor import DECOLOR
