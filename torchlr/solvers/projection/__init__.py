"""Fixed-rank methods by projection and gradient descent."""

from torchlr.solvers.projection.scaledgd import ScaledGD
