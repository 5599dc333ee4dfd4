"""A training loop that scales with `torchrun` and resumes to the same result."""

from torchlr.training.curves import plot_curves, read_curves
from torchlr.training.loop import fit
from torchlr.training.recipe import Recipe, hold_out
