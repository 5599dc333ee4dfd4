"""Baselines."""

from torchlr.solvers.basic.median import Median
from torchlr.solvers.basic.pca import PCA
from torchlr.solvers.basic.rsl import RSL
