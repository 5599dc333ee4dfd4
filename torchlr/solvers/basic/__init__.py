"""Baselines."""

from torchlr.solvers.basic.median import Median
