"""Baselines."""

from torchlr.solvers.basic.median import Median
from torchlr.solvers.basic.pca import PCA
